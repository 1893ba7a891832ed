"""Noticing the call of the model with which a step begins."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from numguard._torch import for_training as internals


class OnTrainingCall(internals.UnlistedHook):
    """A forward pre-hook that gives a method the arguments, and keeps no object alive.

    If the method returns true for a call under `no_grad`, `after_no_grad` is run when that ends.
    """

    def __init__(
        self, method: Callable[..., object], after_no_grad: Callable[[], None] | None = None
    ) -> None:
        self._method = weakref.WeakMethod(method)
        self._after_no_grad = after_no_grad and weakref.WeakMethod(after_no_grad)

    def __call__(self, module: nn.Module, *arguments: Any) -> None:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return
        is_evaluation = not (module.training or torch.is_grad_enabled())
        if is_evaluation or (method := self._method()) is None or not method(*arguments):
            return
        if not torch.is_grad_enabled() and (after := self._after_no_grad and self._after_no_grad()):

            def once(*_: Any) -> None:
                handle.remove()
                after()

            handle = module.register_forward_hook(once, always_call=True)


def entry_points(model: nn.Module) -> Iterator[nn.Module]:
    """The model, or the members of one that has no `forward`, such as an `nn.ModuleDict`."""
    if isinstance(model, torch.jit.ScriptModule):
        return
    if "forward" in vars(model) or type(model).forward is not nn.Module.forward:
        yield model
    else:
        for child in model.children():
            yield from entry_points(child)
