"""`clip_grad_norm_`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from numguard import ledger
from numguard._core import gateway, registration
from numguard._torch import for_ops as internals
from numguard.errors import NonFiniteNormError
from numguard.ledger import Policy
from numguard.ops.finite import leaves, scan
from numguard.ops.finite.check import check_finite_
from numguard.reference import finite as reference

_OP = "clip_grad_norm_"
_TORCH_EPSILON = 1e-6  # torch's own clipping adds this to the norm


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, with a norm that finite gradients cannot overflow.

    Returns the norm before clipping, in float32 or wider. If it is NaN or inf the gradients are
    left as they were. `foreach` has no effect: the kernel always takes all tensors at once.
    """
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    gradients = [each.grad for each in listed if each.grad is not None]
    if not float(max_norm) >= 0:
        raise ValueError(f"{_OP}: max_norm must be 0 or more, not {max_norm}")
    if not gradients:
        return torch.tensor(0.0)
    dtypes = {each.dtype for each in gradients}
    dtype = torch.float64 if dtypes & {torch.float64, torch.complex128} else torch.float32
    with torch.no_grad():
        eager = internals.is_plain_eager()
        norm = _norm(gradients, float(norm_type), error_if_nonfinite, eager)
        finite = norm.isfinite()
        factor = torch.where(finite, (float(max_norm) / (norm + _TORCH_EPSILON)).clamp(max=1), 1.0)
        _scale(gradients, factor, eager)
        return torch.where(finite, norm.clamp(max=torch.finfo(dtype).max), norm).to(dtype)


def _norm(gradients: list[Tensor], order: float, must_be_finite: bool, eager: bool) -> Tensor:
    if eager and not must_be_finite:
        try:
            return _norm_natively(gradients, order)
        except gateway.Unreadable:
            pass
    sharded = [each for each in gradients if internals.is_dtensor(each)]
    local = [
        leaves.dense_values(each.coalesce() if each.is_sparse else each)
        for each in gradients
        if not internals.is_dtensor(each)
    ]
    if not sharded:
        return _norm_op(local, order, must_be_finite)
    parts = _sharded_norms(sharded, order) + ([_total_norm(local, order)] if local else [])
    norm = _join(parts, order)
    if must_be_finite:
        _require_finite(norm, gradients)
    return norm


def _sharded_norms(gradients: list[Tensor], order: float) -> list[Tensor]:
    """One norm for each mesh and placement, each from one exchange between the ranks."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    groups: dict[tuple[object, ...], list[Tensor]] = {}
    for gradient in gradients:
        assert isinstance(gradient, DTensor)
        whole = [Replicate() if each.is_partial() else each for each in gradient.placements]
        split = tuple(each if each.is_replicate() else Shard(0) for each in whole)
        shard = gradient.redistribute(placements=whole).to_local()
        groups.setdefault((gradient.device_mesh, split), []).append(shard)
    return [
        DTensor.from_local(_total_norm(shards, order)[None], *key, run_check=False).full_tensor()  # type: ignore[arg-type]
        for key, shards in groups.items()
    ]


def _join(norms: list[Tensor], order: float) -> Tensor:
    if len(norms) == 1 and norms[0].ndim == 0:
        return norms[0]
    return reference.total_norm(norms, order or 1.0)


def _norm_natively(tensors: Sequence[Tensor], order: float) -> Tensor:
    if order not in (1.0, 2.0, math.inf):
        raise gateway.Unreadable
    kernels = gateway.kernels_for(tensors[0])
    device = tensors[0].device
    norm = torch.empty((), dtype=torch.float64, device=device)
    scratch = None
    if not kernels.on_host:
        scratch = torch.zeros(kernels.module.NORM_SCRATCH, dtype=torch.float64, device=device)
    kernels.run("total_norm", None, tensors, order, norm, scratch)
    return norm


def _total_norm(tensors: list[Tensor], order: float, must_be_finite: bool = False) -> Tensor:
    norms = []
    for places in scan.by_device(tensors).values():
        group = [tensors[place] for place in places]
        try:
            norms.append(_norm_natively(group, order))
        except gateway.Unreadable:
            norms.append(reference.total_norm(group, order))
    norm = _join(norms, order)
    if must_be_finite:
        _require_finite(norm, tensors)
    return norm


def _require_finite(norm: Tensor, gradients: list[Tensor]) -> None:
    gateway.refuse_capture(Policy(_OP, _OP, "raise"), norm.device)
    if not norm.isfinite() and not ledger.switches.muted:
        report = check_finite_({"gradients": gradients}, on_bad="report")
        raise NonFiniteNormError(
            f"{_OP}: the total norm is {norm.item()}, so nothing was clipped. {report}\n"
            "To find the op that made them, run the step inside numguard.trace(model).",
            report=report,
        )


def _scale(gradients: list[Tensor], factor: Tensor, eager: bool) -> None:
    if eager and type(factor) is Tensor and factor.is_cpu and factor == 1:
        return
    values = [leaves.dense_values(each) for each in gradients]
    if eager:
        try:
            gateway.kernels_for(values[0]).run("scan", None, values, factor, None, None, None, None)
        except gateway.Unreadable:
            pass
        else:
            torch.autograd.graph.increment_version(gradients)
            return
    for place, tensor in enumerate(values):
        if not any(gradients[place] is earlier for earlier in gradients[:place]):
            reference.scale_(tensor, factor)


_norm_op = registration.define(
    "total_norm(Tensor[] tensors, float order, bool must_be_finite) -> Tensor",
    _total_norm,
    lambda tensors, *_: tensors[0].new_empty((), dtype=torch.float64),
    checks=True,
)
