"""`clip_grad_norm_`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from numguard import ledger
from numguard._core import gateway, registration
from numguard._core.arrays import dense_values
from numguard._core.policy import require_no_capture
from numguard._core.router import Op
from numguard._torch import for_ops as internals
from numguard._torch.versions import increment_version, public_op
from numguard.errors import NonFiniteNormError
from numguard.ledger import Policy
from numguard.ops.finite import scan
from numguard.ops.finite.check import check_finite_
from numguard.reference import finite as reference

_OP = "clip_grad_norm_"
_TORCH_EPSILON = 1e-6  # torch's own clipping adds this to the norm
_SHRINK = 2.0**-100


@public_op
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, with a norm that finite gradients cannot overflow.

    If the norm is NaN or inf, the gradients are left as they were.

    Args:
        parameters: tensors whose gradients are scaled in place.
        max_norm: the largest norm of all gradients together.
        norm_type: the order of that norm.
        error_if_nonfinite: raise for a NaN or inf norm, and name the gradients.
        foreach: has no effect, since the kernel always takes all tensors at once.

    Returns:
        The norm before clipping, with no dimensions, in float32 or wider.

    Example:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([3e30, 4e30])
        >>> clip_grad_norm_(weight, 1.0), weight.grad
        (tensor(5.0000e+30), tensor([0.6000, 0.8000]))
    """
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    max_norm, order = float(max_norm), float(norm_type)
    if not error_if_nonfinite and not is_dynamo_compiling():
        norm = _CLIP.native("report", False, None, listed, max_norm, order)
        if norm is not None:
            return norm
    if not max_norm >= 0:
        raise ValueError(f"{_OP}: max_norm must be 0 or more, not {max_norm}")
    gradients = [each.grad for each in listed if each.grad is not None]
    policy = Policy(_OP, _OP, "raise" if error_if_nonfinite else "report")
    if not gradients:
        return torch.zeros(())
    with torch.no_grad():
        return _clip(gradients, max_norm, order, policy)


class _Clip(Op):
    family, modes = "clip", ("report",)


def _clip(gradients: list[Tensor], max_norm: float, order: float, policy: Policy) -> Tensor:
    norm = _norm(gradients, order, policy)
    finite = norm.isfinite()
    factor = torch.where(finite, (max_norm / (norm + _TORCH_EPSILON)).clamp(max=1), 1.0)
    values = [dense_values(each) for each in gradients]
    is_wide = any(each.dtype in (torch.float64, torch.complex128) for each in gradients)
    if is_wide:  # a norm past float64's range has saturated, so measure in a larger unit too
        shrunk = _norm([x * _SHRINK for x in gradients], order, Policy(_OP, _OP, "report"))
        is_saturated = norm == torch.finfo(norm.dtype).max
        factor = torch.where(is_saturated, (max_norm / shrunk * _SHRINK).clamp(max=1), factor)
    if internals.is_plain_eager() and gateway.call("scale", values, factor):
        increment_version(gradients)
    else:
        for place, tensor in enumerate(values):
            if not any(gradients[place] is earlier for earlier in gradients[:place]):
                reference.scale_(tensor, factor)
    dtype = torch.float64 if is_wide else torch.float32
    return torch.where(finite, norm.clamp(max=torch.finfo(dtype).max), norm).to(dtype)


def local_norm(gradients: Iterable[Tensor]) -> Tensor:
    """The 2-norm of what this rank holds of `gradients`, with no collective and no wait."""
    values = [dense_values(each.coalesce() if each.is_sparse else each) for each in gradients]
    return _norm_op(Policy(_OP, _OP, "report"), values, 2.0)


def _norm(gradients: list[Tensor], order: float, policy: Policy) -> Tensor:
    sharded = [each for each in gradients if internals.is_dtensor(each)]
    local = [
        dense_values(each.coalesce() if each.is_sparse else each)
        for each in gradients
        if not internals.is_dtensor(each)
    ]
    if not sharded:
        return _norm_op(policy, local, order)
    parts = reference.sharded_norms(sharded, lambda shards: _total_norm(shards, order))
    norm = reference.join_norms(parts + ([_total_norm(local, order)] if local else []), order)
    if policy.waits:
        _require_finite(norm, gradients)
    return norm


def _total_norm(tensors: list[Tensor], order: float, label: str = "", mode: str = "") -> Tensor:
    norms = []
    for places in scan.by_device(tensors).values():
        group = [tensors[place] for place in places]
        norm = gateway.call("total_norm", group, order)
        norms.append(reference.total_norm(group, order) if norm is None else norm)
    norm = reference.join_norms(norms, order)
    if mode == "raise":
        _require_finite(norm, tensors)
    return norm


def _require_finite(norm: Tensor, gradients: list[Tensor]) -> None:
    require_no_capture(Policy(_OP, _OP, "raise"), norm.device)
    if not norm.isfinite() and not ledger.switches.muted:
        report = check_finite_({"gradients": gradients}, on_bad="report")
        raise NonFiniteNormError(
            f"{_OP}: the total norm is {norm.item()}, so nothing was clipped. {report}\n"
            "To find the op that made them, run the step inside numguard.trace(model).",
            report=report,
        )


_CLIP = _Clip(_OP)
_norm_op: Any = registration.ByPolicy(
    "total_norm",
    "Tensor[] tensors, float order",
    "Tensor",
    _total_norm,
    lambda tensors, *_: tensors[0].new_empty((), dtype=torch.float64),
)
