"""Registration with `torch.library`, through which compilers and dispatch modes see the ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from numguard._torch import for_ops as internals
from numguard.ledger import Policy

_library = torch.library.Library("numguard", "DEF")


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    checks: bool = False,
    vmap: Callable[..., Any] | None = None,
    autograd: tuple[Callable[..., Any], Callable[..., Any]] | None = None,
) -> Any:
    """Define `torch.ops.numguard.<name>`. `autograd` is `(setup_context, backward)`.

    An op that `checks` may raise or count, so a compiler must keep it when its result is unused.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.numguard, name).default
    _library.impl(name, _safe_inside_modes(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=_library)
    if vmap is not None:
        torch.library.register_vmap(op, vmap, lib=_library)
    if autograd is not None:
        torch.library.register_autograd(op, autograd[1], setup_context=autograd[0], lib=_library)
    if checks:
        torch.fx.node.has_side_effect(op)
    return op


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


def no_mask(like: torch.Tensor) -> torch.Tensor:
    """What an op returns in place of a mask that is not wanted."""
    return like.new_empty(0, dtype=torch.bool)


def pack_policy(policy: Policy | None) -> tuple[str, ...]:
    """As three strings of a schema. None, under which nothing is counted or raised, is empty."""
    return ("", "", "") if policy is None else tuple(policy)


def unpack_policy(strings: Sequence[str]) -> Policy | None:
    return Policy(*strings) if strings[0] else None
