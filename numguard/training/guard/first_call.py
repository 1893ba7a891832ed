"""Noticing the call of the model with which a step begins."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from numguard._torch import for_training as internals


class OnTrainingCall(internals.UnlistedHook):
    """A forward pre-hook that gives a method the arguments, and keeps no object alive."""

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = weakref.WeakMethod(method)

    def __call__(self, module: nn.Module, *arguments: Any) -> None:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return
        is_evaluation = not (module.training or torch.is_grad_enabled())
        if not is_evaluation and (method := self._method()) is not None:
            method(*arguments)


def entry_points(model: nn.Module) -> Iterator[nn.Module]:
    """The model, or the members of one that has no `forward`, such as an `nn.ModuleDict`."""
    if isinstance(model, torch.jit.ScriptModule):
        return
    if "forward" in vars(model) or type(model).forward is not nn.Module.forward:
        yield model
    else:
        for child in model.children():
            yield from entry_points(child)
