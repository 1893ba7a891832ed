"""Puts Note [Ties] of numguard/reference/ties.py on top of a decomposition's packed rows."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from numguard._core import registration
from numguard._core.math_op import saturated
from numguard._torch import for_ops as internals
from numguard._torch import versions
from numguard.errors import NumguardError
from numguard.ledger import Policy
from numguard.ops.linalg.matrices import without_autocast
from numguard.reference import ties as reference
from numguard.reference.outcome import arithmetic_type
from numguard.reference.spectral import Packing, Parts


def untie(
    row: Tensor, matrices: Tensor, near: Tensor | None, packing: Packing, policy: Policy
) -> Tensor:
    """`row` is the op's result for `matrices`. Only those that are `near` need more, if known."""
    forward_mode = internals.in_forward_ad()
    if near is None:
        return _untie_all(row, matrices, packing, policy, forward_mode)
    rows = row.reshape(-1, row.shape[-1])
    places = near.reshape(-1).nonzero()[:, 0]
    places = places[rows.detach()[places].any(-1)]  # a bad matrix has given zeros
    if len(places) == 0:
        return row
    chosen = matrices.reshape(-1, *matrices.shape[-2:]).index_select(0, places)
    moved = _untie_all(rows.index_select(0, places), chosen, packing, policy, forward_mode)
    return rows.index_copy(0, places, moved).reshape(row.shape)


def untie_as_kernels_do(row: Tensor, matrices: Tensor, packing: Packing, policy: Policy) -> Tensor:
    """For small matrices, whose op has moved the ties itself, and never in forward mode."""
    return _untie_all(row, matrices, packing, policy, forward_mode=False)


def _untie_all(
    row: Tensor, matrices: Tensor, packing: Packing, policy: Policy, forward_mode: bool
) -> Tensor:
    with without_autocast(row.device.type):
        before = _unpacked(row.detach(), packing)
        untied = reference.untie(before, forward_mode)
        if internals.is_compiling():
            follows = not internals.is_transformed()
        else:
            follows = "jvp" not in internals.derivative_levels()[1:]
            # A Hessian maps over backward, whose ops an older torch cannot map.
            is_mapped = forward_mode and internals.in_func_transform()
            follows = follows and (versions.has(versions.VMAP) or not is_mapped)
        if not follows:  # where an autograd.Function would be ignored, or give zeros
            _refuse(untied.dropped.any(), policy.label, _NESTED)
            return row
        function = _Untie if internals.is_compiling() else _UntieWithTangents
        result = function.apply(row, matrices, untied.parts.packed(), *untied[1:], packing, policy)
        if not forward_mode:
            return result
        with torch.no_grad():  # which tangents pass
            tame = torch.where(matrices.isfinite(), matrices, 0).to(before.values.dtype)
            tame = tame - tame.detach()
            missing = reference.missing_tangents(before.values, untied, tame)
        return _with_turn(result, missing, untied.parts, packing)


def _with_turn(row: Tensor, change: Parts, at: Parts, packing: Packing) -> Tensor:
    """Adds a `change` of the vectors as a turn of them, so that backward turns along with it."""
    parts = _unpacked(row, packing)

    def of(vectors: Tensor, change: Tensor, at: Tensor) -> Tensor:
        within = at.mT @ change
        return vectors + vectors @ within + (change - at @ within)

    moved = [of(*x) for x in zip(parts.vectors(), change.vectors(), at.vectors(), strict=True)]
    return Parts(moved[0], parts.values, *moved[1:]).packed().to(row.dtype)


def _unpacked(row: Tensor, packing: Packing) -> Parts:
    return packing.parts(row.to(arithmetic_type(row.dtype)))


class _Untie(torch.autograd.Function):
    """Gives the moved row. Its gradient goes on to the op's row, or straight to the matrices."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        row: Tensor, matrices: Tensor, moved: Tensor, unit: Tensor, turn: Tensor, dropped: Tensor,
        equal: Tensor, packing: Packing, policy: Policy,
    ) -> Tensor:  # fmt: skip
        return moved.to(row.dtype, copy=True)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        _, *tensors, ctx.packing, ctx.policy = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        matrices, moved, unit, turn, dropped, equal = ctx.saved_tensors
        dtype, is_compiled = gradient.dtype, internals.is_compiling()
        keeps_graph = not is_compiled and (torch.is_grad_enabled() or internals.in_forward_ad())
        with without_autocast(gradient.device.type):
            seen = _unpacked(moved.to(dtype), ctx.packing)
            by = _unpacked(gradient, ctx.packing)
            untied = reference.Untied(seen, unit, turn, dropped, equal)
            pulled = reference.pull_back(untied, by, torch.finfo(dtype).eps, keeps_graph)
            by_row = reference.turned(by._replace(values=pulled.by_values), turn.mT).packed()
        is_finite = gradient.isfinite().all(-1)
        weighs = pulled.weighs & is_finite  # the op knows what to do with an incoming NaN
        by_row = torch.where(by_row.isfinite(), by_row, gradient).to(dtype)
        by_matrix = torch.where(weighs[..., None, None], pulled.by_matrix, 0.0).to(matrices.dtype)
        by_matrix = saturated(by_matrix, is_finite[..., None, None], ctx.policy)
        if keeps_graph:
            by_matrix = by_matrix + _FirstOnly.apply(
                matrices, gradient, pulled.is_first_only, ctx.policy.label
            )
        return torch.where(weighs[..., None], 0.0, by_row), by_matrix, *[None] * 7


class _UntieWithTangents(_Untie):
    """Apart, since the compiler takes no `jvp`."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        _Untie.setup_context(ctx, inputs, output)
        ctx.save_for_forward(*inputs[1:7])

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        parts = reference.turned(_unpacked(tangent, ctx.packing), ctx.saved_tensors[3])
        return parts.packed().to(tangent.dtype)


class _FirstOnly(torch.autograd.Function):
    """Zeros, whose derivative raises if any flag is set."""

    generate_vmap_rule = True

    @staticmethod
    def forward(matrices: Tensor, gradient: Tensor, flags: Tensor, label: str) -> Tensor:
        return torch.zeros_like(matrices)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        matrices, _, flags, ctx.label = inputs
        ctx.save_for_backward(matrices, flags)
        ctx.save_for_forward(matrices, flags)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        _refuse(ctx.saved_tensors[1].any(), ctx.label, _SECOND)
        return None, None, None, None

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> Tensor:
        _refuse(ctx.saved_tensors[1].any(), ctx.label, _SECOND)
        return torch.zeros_like(ctx.saved_tensors[0])


_SECOND = (
    "a loss that uses equal values has only its first derivative here. For a second, start from a "
    "matrix whose values differ."
)
_NESTED = (
    "a matrix has equal values, where no derivative is taken of forward AD, or by a transform "
    "inside a compiled function. Use reverse mode, as `backward` and `torch.func.hessian` do."
)


def _raise_if(flag: Tensor, label: str, why: str) -> None:
    if flag:
        raise NumguardError(f"{label}: {why}")


# An op of its own, since a compiler or a transform cannot read a flag.
_refuse: Any = registration.define(
    "refuse_ties",
    "(Tensor flag, str label, str why) -> ()",
    _raise_if,
    lambda *_: None,
    checks=True,
    waits=True,
    vmap=lambda info, dims, flag, *words: (_refuse(flag.any(), *words), None),
)
