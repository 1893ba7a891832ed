"""Finding single elements: in a tensor, by their row-major position, and in its storage."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from numguard._core.arrays import dense_values
from numguard._core.messages import unravel
from numguard._torch import for_tracing as internals
from numguard.reference.finite import classify, has_floats, is_mask
from numguard.tracing.origin import KINDS

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def numbers_of(tensor: Any) -> Tensor | None:
    """The plain strided tensor that holds the floats of `tensor`, if it has any to read."""
    if type(tensor) in _PLAIN_TYPES and is_plain(tensor):
        return tensor if has_floats(tensor) and tensor.numel() else None
    if not isinstance(tensor, Tensor) or torch.nn.parameter.is_lazy(tensor):
        return None
    inner = internals.unwrap(tensor)
    if inner is None or not has_floats(inner) or inner.is_meta or inner.is_mkldnn:
        return None
    values = dense_values(inner)
    # Sharded training frees the storage under a parameter between uses.
    return values if values.numel() and values.untyped_storage().nbytes() else None


def is_plain(tensor: Any) -> bool:
    """Whether it is an ordinary strided tensor with a storage of its own kind, of any dtype."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
        and internals.has_memory(tensor)
    )


def value_at(values: Tensor, position: int) -> Any:
    return values[unravel(position, values.shape)].item()


def position_of(index: tuple[int, ...], shape: tuple[int, ...]) -> int:
    if len(index) != len(shape) or any(not -n <= i < n for i, n in zip(index, shape, strict=True)):
        raise IndexError(f"origin: index {index} is not an element of a tensor of shape {shape}")
    return sum(i % shape[dim] * math.prod(shape[dim + 1 :]) for dim, i in enumerate(index))


def first_of_each_kind(values: Tensor, among: Tensor | None = None) -> dict[str, int]:
    """The position of the first NaN, +inf and -inf, for those that there are."""
    found = {}
    for kind, marks in zip(KINDS, classify(values), strict=True):
        flat = (marks if among is None else marks & among).reshape(-1)
        if flat.any():
            found[kind] = int(flat.view(torch.uint8).argmax())
    return found


def broadcast_position(position: int, shape: Sequence[int], source: Sequence[int]) -> int | None:
    """The position in shape `source` that broadcasts to `position` in `shape`, if it does."""
    lead = len(shape) - len(source)
    if lead < 0 or any(
        size not in (1, full) for size, full in zip(source, shape[lead:], strict=True)
    ):
        return None
    flat = 0
    for size, index in zip(source, unravel(position, shape)[lead:], strict=True):
        flat = flat * size + index % size
    return flat


class Geometry(NamedTuple):
    """Where a tensor's elements lie in its storage. Views meet through their byte addresses."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, values: Tensor) -> Geometry:
        return cls(tuple(values.shape), values.stride(), int(values.storage_offset()), values.dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """How many elements a storage needs to hold this view."""
        return self._place([size - 1 for size in self.shape]) + 1

    def address(self, position: int) -> int:
        return self._place(unravel(position, self.shape)) * self.dtype.itemsize

    def position(self, address: int) -> int | None:
        """The position of the element that covers the byte, if one does."""
        rest = address // self.dtype.itemsize - self.offset
        position = 0
        for dim in sorted(range(len(self.shape)), key=lambda dim: -self.strides[dim]):
            if rest > 0 and self.strides[dim] > 0:
                index = min(rest // self.strides[dim], self.shape[dim] - 1)
                rest -= index * self.strides[dim]
                position += index * math.prod(self.shape[dim + 1 :])
        return position if rest == 0 else None

    def view_of(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides, self.offset)

    def view_in(self, storage: torch.UntypedStorage) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)

    def _place(self, index: Sequence[int]) -> int:
        return self.offset + sum(i * step for i, step in zip(index, self.strides, strict=True))


def looks_like_a_mask(values: Tensor) -> bool:
    """For a tensor of unknown making: a lone infinity, or zeros and -inf and nothing else."""
    if values.is_complex() or values.element_size() == 1:
        return False
    if values.dim() == 0:
        return bool(values.isinf())
    return bool(is_mask([values]))
