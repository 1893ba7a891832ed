"""Reducing whatever `check_finite_` is given to dense tensors, and vetting writes to them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from numguard._core.arrays import ForeignArray, from_array
from numguard._torch import for_ops as internals
from numguard.ops.finite.containers import Leaf
from numguard.ops.finite.report import dtype_name, unravel


def dense_values(leaf: Leaf, name: str = "") -> Tensor:
    """The strided tensor in which `leaf` keeps its numbers."""
    if type(leaf) is Tensor and leaf.layout is torch.strided and not leaf.is_nested:
        return leaf
    if isinstance(leaf, (np.ndarray, np.generic)):
        if isinstance(leaf, np.ma.MaskedArray):
            leaf = leaf.filled(0)
        if leaf.dtype.char in "gG":  # no torch dtype is this wide, and the sign keeps the class
            parts = np.where(np.isfinite(leaf.real), leaf.imag, leaf.real)
            leaf = np.where(np.isfinite(leaf), 0, parts).astype(np.float64)
        return from_array(leaf, name)
    if not isinstance(leaf, Tensor):
        return torch.tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else torch.cdouble)
    if internals.is_dtensor(leaf):
        return leaf.to_local()  # type: ignore[attr-defined]
    if leaf.layout is torch.sparse_coo:
        return internals.sparse_parts(leaf)[1]
    if leaf.is_mkldnn:
        return leaf.to_dense()
    return leaf.values() if leaf.is_nested or leaf.layout is not torch.strided else leaf


def first_sparse_index(tensor: Tensor, bad_values: Tensor) -> tuple[int, ...]:
    """Where the first of the marked values of a sparse tensor stands in the dense one."""
    if tensor.layout is torch.sparse_coo:
        indices = internals.sparse_parts(tensor)[0]
        marks = torch.sparse_coo_tensor(indices, bad_values, tensor.shape, check_invariants=False)
    else:
        marks = torch.sparse_compressed_tensor(
            *compressed_indices(tensor),
            bad_values,
            tensor.shape,
            layout=tensor.layout,
            check_invariants=False,
        ).to_sparse_coo()
    indices, values = internals.sparse_parts(marks.coalesce())
    entry, *within = unravel(int(values.flatten().byte().argmax()), values.shape)
    return (*indices[:, entry].tolist(), *within)


def compressed_indices(tensor: Tensor) -> tuple[Tensor, Tensor]:
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices()
    return tensor.ccol_indices(), tensor.row_indices()


def require_writable(leaf: Leaf, name: str) -> None:
    """Refuse what a torch in-place op would refuse, before anything is written."""
    if isinstance(leaf, np.ndarray):
        if not leaf.flags.writeable:
            raise ValueError(f"{name} is a read-only array, so it cannot be changed in place")
        if isinstance(leaf, np.ma.MaskedArray) or leaf.dtype.char in "gG":
            raise TypeError(f"{name} is a masked or long double array, which can only be read")
    elif not isinstance(leaf, Tensor):
        raise ValueError(f"{name} is a number, so it cannot be changed in place")
    elif leaf.is_mkldnn:
        raise TypeError(f"{name} is an mkldnn tensor, which can only be read")
    elif leaf.requires_grad and torch.is_grad_enabled():
        if (leaf if leaf._base is None else leaf._base).is_leaf:
            raise RuntimeError(
                f"{name} is a leaf that requires grad, or a view of one, so it cannot be changed "
                "in place. Call this under torch.no_grad()."
            )
    elif not internals.is_compiling() and leaf.is_inference():  # noqa: SIM102
        if not torch.is_inference_mode_enabled():
            raise RuntimeError(f"{name} can be changed in place only inside inference_mode")


def require_representable(fill: float, dtype: torch.dtype) -> None:
    if not abs(fill) <= torch.finfo(dtype).max:
        raise ValueError(f"fill={fill} is not finite in {dtype_name(dtype)}")


def require_distinct_elements(tensor: Tensor, name: str) -> None:
    if not _Memory.strides_are_distinct(tensor):
        raise ValueError(
            f"several elements of {name} share one place in memory, as after expand(), so it "
            "cannot be changed in place. Pass a clone."
        )


def find_repeats(tensors: Sequence[Tensor], names: Sequence[str]) -> set[int]:
    """The places of tensors that an earlier one already covers. Refuses any other overlap."""
    for tensor, name in zip(tensors, names, strict=True):
        require_distinct_elements(tensor, name)
    spans = sorted(
        (_Memory.of(tensor), place) for place, tensor in enumerate(tensors) if tensor.numel()
    )
    repeats: set[int] = set()
    open_spans: list[tuple[_Memory, int]] = []
    for span, place in spans:
        open_spans = [(other, at) for other, at in open_spans if span.starts_within(other)]
        for other, other_place in open_spans:
            if span == other:
                repeats.add(place)
            elif span.meets(other):
                raise ValueError(
                    f"{names[other_place]} and {names[place]} overlap in memory, so they cannot "
                    "both be changed in place. Pass one of them."
                )
        if place not in repeats:
            open_spans.append((span, place))
    return repeats


class _Memory(NamedTuple):
    """The bytes that a tensor covers. Equal for any two views of the same elements."""

    device: int
    start: int
    end: int
    dtype: str
    steps: tuple[tuple[int, int], ...]  # (stride in bytes, size), innermost first

    @staticmethod
    def _steps(tensor: Tensor) -> list[tuple[int, int]]:
        if isinstance(tensor, ForeignArray):
            strides = [abs(stride) for stride in tensor.array.strides]
        else:
            strides = [stride * tensor.element_size() for stride in tensor.stride()]
        return sorted(step for step in zip(strides, tensor.shape, strict=True) if step[1] > 1)

    @classmethod
    def strides_are_distinct(cls, tensor: Tensor) -> bool:
        if type(tensor) is not ForeignArray and tensor.is_contiguous():
            return True
        reach = tensor.element_size()
        for stride, size in cls._steps(tensor):
            if stride < reach:
                return tensor.numel() == 0
            reach += stride * (size - 1)
        return True

    @classmethod
    def of(cls, tensor: Tensor) -> _Memory:
        if isinstance(tensor, ForeignArray):
            dims = zip(tensor.array.strides, tensor.shape, strict=True)
            start = tensor.array.ctypes.data + sum(min(step, 0) * (n - 1) for step, n in dims)
        else:
            start = tensor.data_ptr()
        steps = [(1, tensor.element_size())]
        for stride, size in cls._steps(tensor):
            inner_stride, inner_size = steps[-1]
            if stride == inner_stride * inner_size:
                steps[-1] = inner_stride, inner_size * size
            else:
                steps.append((stride, size))
        end = start + 1 + sum(stride * (size - 1) for stride, size in steps)
        return cls(tensor.get_device(), start, end, str(tensor.dtype), tuple(steps))

    def starts_within(self, other: _Memory) -> bool:
        return self.device == other.device and self.start < other.end

    def meets(self, lower: _Memory) -> bool:
        # NumPy solves this exactly from addresses and strides, and never reads the memory.
        addresses = as_strided(
            np.empty(1, np.uint8), (max(self.end, lower.end) - lower.start,), (1,)
        )
        views = []
        for span in (self, lower):
            strides, shape = zip(*span.steps, strict=True)
            views.append(as_strided(addresses[span.start - lower.start :], shape, strides))
        return bool(np.shares_memory(views[0], views[1]))
