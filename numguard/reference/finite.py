"""Finite checks and gradient norms."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

# A first index is kept as this number less the index, so that a row of zeros means "clean" and
# kernels can combine rows by taking the maximum.
LAST_INDEX = 2**63 - 1


def has_floats(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def classify(tensor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Masks of NaN, +inf and -inf. A complex infinity has the sign of its first infinite part."""
    tensor = _widened(tensor.detach())
    if tensor.is_complex():
        real, imag = tensor.real, tensor.imag
        tensor = torch.where(real.isfinite() | imag.isnan(), imag, real)
    return tensor.isnan(), tensor == math.inf, tensor == -math.inf


def is_bad(tensor: Tensor) -> Tensor:
    return ~_widened(tensor.detach()).isfinite()


def is_mask(pieces: Iterable[Tensor]) -> Tensor:
    """Whether the pieces of a real tensor hold zeros, and nothing else but -inf. Never waits."""
    has_zero: Any = False
    nothing_else: Any = True
    for piece in pieces:
        zero = piece == 0
        has_zero = zero.any() | has_zero
        nothing_else = (zero | (piece == -math.inf)).all() & nothing_else
    return has_zero & nothing_else


def findings(tensor: Tensor) -> Tensor:
    """The row `[NaN, +inf, -inf, LAST_INDEX - first index]`."""
    if tensor.numel() == 0 or not has_floats(tensor):
        return torch.zeros(4, dtype=torch.int64, device=tensor.device)
    once = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    nan, posinf, neginf = classify(once)
    found, first = (nan | posinf | neginf).flatten().to(torch.uint8).max(0)
    if once.shape != tensor.shape:
        place, first = first, first * 0
        for dim, size in enumerate(once.shape):
            step = math.prod(tensor.shape[dim + 1 :])
            first = first + place // math.prod(once.shape[dim + 1 :]) % size * step
    counts = [each.sum() * (tensor.numel() // once.numel()) for each in (nan, posinf, neginf)]
    return torch.stack([*counts, found * (LAST_INDEX - first)])


def scaled(tensor: Tensor, factor: Tensor) -> Tensor:
    factor = factor.reshape(()).to(tensor.device)
    if tensor.is_complex():
        return torch.complex(tensor.real * factor, tensor.imag * factor)
    return _widened(tensor).clone() * factor


def scale_(tensor: Tensor, factor: Tensor) -> None:
    tensor.copy_(scaled(tensor, factor))


def fill_(tensor: Tensor, fill: float) -> None:
    tensor.copy_(_widened(tensor).masked_fill(is_bad(tensor), fill))


def total_norm(tensors: Sequence[Tensor], order: float) -> Tensor:
    """The norm of all elements together in float64, scaled so that no power overflows."""
    device = tensors[0].device
    if order == 0:  # as in torch, the number of tensors that are not all zero
        return torch.stack([(tensor != 0).any().to(device) for tensor in tensors]).double().sum()
    norms = [_norm(tensor, order).to(device) for tensor in tensors if tensor.numel()]
    return _norm(torch.stack(norms), order) if norms else torch.zeros((), device=device).double()


def _norm(tensor: Tensor, order: float) -> Tensor:
    size = tensor.to(torch.complex128 if tensor.is_complex() else torch.float64).abs()
    peak = size.max()
    unit = torch.where(peak.isfinite() & (peak > 0), peak, 1.0)
    scaled = torch.linalg.vector_norm(size / unit, order)
    return torch.where(
        peak.isfinite(), (scaled * unit).clamp(max=torch.finfo(unit.dtype).max), peak
    )


def _widened(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex64) if tensor.element_size() < 8 else tensor
    return tensor.float() if tensor.element_size() < 4 else tensor


def sharded_norms(
    gradients: list[Tensor], local_norm: Callable[[list[Tensor]], Tensor]
) -> list[Tensor]:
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
        DTensor.from_local(local_norm(shards)[None], *key, run_check=False).full_tensor()  # type: ignore[arg-type]
        for key, shards in groups.items()
    ]


def join_norms(norms: list[Tensor], order: float) -> Tensor:
    if len(norms) == 1 and norms[0].ndim == 0:
        return norms[0]
    return total_norm(norms, order or 1.0)
