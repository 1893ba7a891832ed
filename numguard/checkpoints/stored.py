"""A tensor that still lies in its file, and how to read it in pieces of bounded size."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from numguard._core.messages import dtype_name
from numguard.checkpoints.errors import UnreadableError
from numguard.checkpoints.spans import PIECE_BYTES, Span

_MAX_DIMENSIONS = 64 if np.lib.NumpyVersion(np.__version__) >= "2.0.0" else 32

_NUMPY_FLOATS = {
    torch.float16: "f2",
    torch.float32: "f4",
    torch.float64: "f8",
    torch.complex64: "c8",
    torch.complex128: "c16",
}


@dataclass(frozen=True)
class Element:
    """An element type: NumPy reads it as `carrier`, then torch views that as `torch_dtype`."""

    name: str
    carrier: np.dtype
    can_be_nonfinite: bool
    torch_dtype: torch.dtype | None = None
    byte_order: str = "<"  # a carrier of single bytes forgets it, and a wider view will ask

    @staticmethod
    def of_torch(dtype: torch.dtype, byte_order: str = "<") -> Element:
        name = dtype_name(dtype)
        # Four-bit floats spend no bit pattern on NaN or infinity.
        floating = (dtype.is_floating_point or dtype.is_complex) and not name.startswith("float4")
        code = _NUMPY_FLOATS.get(dtype, f"i{dtype.itemsize}")
        return Element(name, np.dtype(byte_order + code), floating, dtype, byte_order)

    @staticmethod
    def of_numpy(dtype: np.dtype) -> Element:
        return Element(dtype.name, dtype, dtype.kind in "fc")


@dataclass(frozen=True)
class StoredTensor:
    """Equal instances are the same view of the same bytes, as tied weights are."""

    span: Span  # from the first element to the end of the last
    element: Element
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    negated: bool = False
    conjugated: bool = False

    @staticmethod
    def at(
        span: Span, element: Element, shape: Sequence[int], strides: Sequence[int], offset: int = 0
    ) -> StoredTensor:
        """The view that starts `offset` bytes into `span`, which must hold all of it."""
        shape, strides = checked_sizes(shape), checked_sizes(strides)
        if 0 in shape:
            return StoredTensor(span.part(0, 0), element, shape, strides)
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return StoredTensor(
            span.part(offset, last + element.carrier.itemsize), element, shape, strides
        )

    def without_repeats(self) -> StoredTensor:
        """This tensor with each expanded dimension cut to one element."""
        pairs = zip(self.shape, self.strides, strict=True)
        return replace(self, shape=tuple(size if step else min(size, 1) for size, step in pairs))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.element.carrier.itemsize

    def pieces(self) -> Iterator[tuple[tuple[int, ...], StoredTensor]]:
        """Boxes that tile the tensor, in file order, each with the index of its first element."""
        size = max(self.span.size, self.nbytes)
        divisible = [dim for dim, length in enumerate(self.shape) if length > 1]
        if size <= PIECE_BYTES or not divisible:
            yield (0,) * len(self.shape), self
            return
        dim = max(divisible, key=self.strides.__getitem__)
        length = self.shape[dim]
        step = max(length * PIECE_BYTES // size, 1)
        for start in range(0, length, step):
            shape = (*self.shape[:dim], min(step, length - start), *self.shape[dim + 1 :])
            box = self.at(self.span, self.element, shape, self.strides, start * self.strides[dim])
            for corner, piece in replace(self, span=box.span, shape=shape).pieces():
                yield (*corner[:dim], corner[dim] + start, *corner[dim + 1 :]), piece

    def load(self) -> torch.Tensor:
        """The values; a copy only if their byte order, alignment or type is not torch's."""
        carrier = self.element.carrier
        array: np.ndarray = np.ndarray(self.shape, carrier, self.span.view(), strides=self.strides)
        in_step = all(stride % carrier.itemsize == 0 for stride in self.strides)
        if not (carrier.isnative and array.flags.aligned and in_step):
            array = array.astype(carrier.newbyteorder("="))
        if carrier.char in "gG":
            array = _narrow_long_double(array)
        tensor = torch.from_numpy(array)
        if self.element.torch_dtype is not None:
            tensor = tensor.view(self.element.torch_dtype)
        if self.conjugated:
            tensor = tensor.conj_physical()
        return tensor.neg() if self.negated else tensor


@dataclass(frozen=True)
class ChunkedTensor(StoredTensor):
    """A tensor that several ranks saved, each a box of it. `span` gives only their total size."""

    chunks: tuple[tuple[tuple[int, ...], StoredTensor], ...] = ()

    def without_repeats(self) -> StoredTensor:
        return self

    def pieces(self) -> Iterator[tuple[tuple[int, ...], StoredTensor]]:
        for start, chunk in self.chunks:
            for corner, piece in chunk.pieces():
                yield tuple(map(operator.add, start, corner)), piece


def checked_sizes(sizes: Sequence[int]) -> tuple[int, ...]:
    """A shape or strides from a file, which could hold anything."""
    if len(sizes) > _MAX_DIMENSIONS or not all(
        type(size) is int and 0 <= size < 1 << 63 for size in sizes
    ):
        raise UnreadableError("damaged: a tensor has an impossible shape or stride")
    return tuple(sizes)


def dense_strides(shape: Sequence[int], itemsize: int, *, fortran: bool = False) -> tuple[int, ...]:
    sizes = checked_sizes(shape)
    return tuple(
        itemsize * math.prod(sizes[:dim] if fortran else sizes[dim + 1 :])
        for dim in range(len(sizes))
    )


def _narrow_long_double(array: np.ndarray) -> np.ndarray:
    """Torch has no long double, and a plain cast would overflow: keep only zero, finite or not."""
    with np.errstate(over="ignore", invalid="ignore"):
        classes = np.where(np.isfinite(array), array != 0, array)
        return classes.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
