"""Registration with `torch.library`, through which compilers and dispatch modes see the ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from numguard._torch import for_ops as internals
from numguard._torch import versions
from numguard.ledger import Policy

_library = torch.library.Library("numguard", "DEF")


def define(
    name: str,
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    checks: bool = False,
    waits: bool = False,
    vmap: Callable[..., Any] | None = None,
    autograd: tuple[Callable[..., Any], Callable[..., Any]] | None = None,
) -> Any:
    """Define `torch.ops.numguard.<name>`. `autograd` is `(setup_context, backward)`.

    A compiler must keep an op that `checks` when its result is unused, and must leave one that
    `waits` out of its CUDA graphs.
    """
    tags = [torch.Tag.pt2_compliant_tag, *(versions.WAITING_TAGS if waits else [])]
    _library.define(name + schema, tags=tags)
    stem, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.numguard, stem), overload or "default")
    _library.impl(name, _safe_inside_modes(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=_library)
    if vmap is not None:
        versions.register_vmap(op, vmap, _library)
    if autograd is not None:
        torch.library.register_autograd(op, autograd[1], setup_context=autograd[0], lib=_library)
    if checks:
        torch.fx.node.has_side_effect(op)
    return op


class ByPolicy:
    """An op whose last arguments are a label and a mode, with an overload for each kind of policy.

    Gradients take the one that is `quiet`: for the sake of a check in backward, a compiler would
    run the forward's check again.
    """

    def __init__(
        self,
        name: str,
        arguments: str,
        results: str,
        *kernels: Any,
        quiet: bool = False,
        **rules: Any,
    ) -> None:
        schema = f"({arguments}, str label, str on_bad) -> {results}"
        self.counting = define(name, schema, *kernels, checks=True, **rules)
        self.waiting = define(f"{name}.waiting", schema, *kernels, checks=True, waits=True, **rules)
        self.quiet = define(f"{name}.quiet", schema, *kernels, **rules) if quiet else self.counting

    def __call__(self, policy: Policy, *arguments: Any, waits: bool = False) -> Any:
        """`waits` if this call does so for a GPU, whatever the policy."""
        op = self.waiting if waits or policy.waits else self.counting
        op = op if policy.label or waits else self.quiet
        return op(*arguments, policy.label, policy.mode)


def _safe_inside_modes(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        if not internals.in_mode_handler():
            return kernel(*arguments)
        with internals.as_outside_a_mode():
            return kernel(*arguments)

    return run


def batch_first(tensor: torch.Tensor, dim: int | None, size: int) -> torch.Tensor:
    """For a vmap rule: the tensor with the mapped dimension in front."""
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def as_a_batch(op: Callable[[], Any]) -> Callable[..., Any]:
    """The vmap rule of `op()`, whose one tensor may have any leading dimensions."""

    def rule(info: Any, dims: Any, x: torch.Tensor, *options: Any) -> tuple[torch.Tensor, int]:
        return op()(batch_first(x, dims[0], info.batch_size), *options), 0

    return rule


def laid_out(tensor: torch.Tensor, promised: torch.Tensor) -> torch.Tensor:
    """A compiler relies on the strides that the fake kernel gave."""
    same = tensor.stride() == promised.stride() and tensor.storage_offset() == 0
    return tensor if same else promised.copy_(tensor)
