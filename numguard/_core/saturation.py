"""Keeping gradients finite outside the kernels: in sums over broadcasts, and in the reference."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from numguard._core import registration
from numguard._core.policy import counts_of, settle_tensor
from numguard._torch import for_ops as internals
from numguard.errors import NonFiniteError
from numguard.ledger import Policy
from numguard.ops.finite.check import is_clean
from numguard.ops.finite.leaves import dense_values
from numguard.reasons import SATURATED_GRADIENT
from numguard.reference import outcome

_HEADROOM = 2.0**64  # more than any tensor has elements


def saturation_error(policy: Policy, count: int) -> NonFiniteError:
    return NonFiniteError(
        f"{policy.label}: {count} gradient(s) overflowed in backward, from finite inputs and "
        "finite "
        "incoming gradients. An input is very close to a singular point. Raise eps, rescale the "
        'inputs, or use on_bad="fill" outside strict() to saturate them.'
    )


def saturated(gradient: Tensor, incoming_finite: Tensor, policy: Policy) -> Tensor:
    """The gradient made finite wherever the incoming one was, with the repairs counted."""
    gradient, repaired = outcome.saturate(gradient, incoming_finite)
    _count_op(dense_values(repaired).sum(), *policy)
    return gradient


def reduce_to(full: Tensor, shape: tuple[int, ...], like: Tensor, policy: Policy) -> Tensor:
    """The gradient of `like`, which took part with `shape` and was then broadcast and converted."""
    if full.shape == shape and full.dtype is like.dtype and full.device == like.device:
        return full if shape == like.shape else full.reshape(like.shape)
    if full.is_cpu and internals.is_plain_eager():
        total = full.sum_to_size(shape).to(like.dtype)
        if is_clean(total):
            return total.reshape(like.shape)
    # A partial sum may overflow where the whole does not. This one is finite if every term is.
    if full.dtype is torch.float64:
        wide = (full / _HEADROOM).sum_to_size(shape)
        plain = full.sum_to_size(shape)
        total = torch.where(plain.isfinite(), plain, wide * _HEADROOM)
    else:
        padded = (1,) * (full.ndim - len(shape)) + tuple(shape)
        dims = [dim for dim, size in enumerate(padded) if size != full.shape[dim]]
        total = wide = (
            full.sum(dims, keepdim=True, dtype=torch.float64) if dims else full
        ).reshape(shape)
    return (
        saturated(total.to(like.dtype), wide.isfinite(), policy).reshape(like.shape).to(like.device)
    )


def _count(count: Tensor, op: str, label: str, mode: str) -> Tensor:
    policy = Policy(op, label, mode)
    settle_tensor(
        policy, counts_of(SATURATED_GRADIENT, count), lambda: saturation_error(policy, int(count))
    )
    return count.new_zeros(())  # batched gradients can only pass through an op that has a result


def _count_vmap(info: Any, in_dims: Any, count: Tensor, *policy: str) -> tuple[Tensor, None]:
    return _count_op(count.sum(), *policy), None


_count_op = registration.define(
    "count_saturated(Tensor count, str op, str label, str mode) -> Tensor",
    _count,
    lambda count, *_: count.new_empty(()),
    checks=True,
    vmap=_count_vmap,
)
