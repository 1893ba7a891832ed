"""Vetting writes in place, before any is made."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from numguard._core.arrays import ForeignArray

# Pairs are compared without looking at each element, but there are too many in a large group.
_MOST_PAIRED = 8


def require_distinct_elements(tensor: Tensor, name: object) -> None:
    if tensor.numel() == 0 or (type(tensor) is not ForeignArray and tensor.is_contiguous()):
        return
    reach = tensor.element_size()
    for stride, size in _steps(tensor):
        if stride < reach:
            raise ValueError(
                f"several elements of {name} share one place in memory, as after expand(), so it "
                "cannot be changed in place. Pass a clone."
            )
        reach += stride * (size - 1)


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    if isinstance(tensor, ForeignArray):
        strides = [abs(stride) for stride in tensor.array.strides]
    else:
        strides = [stride * tensor.element_size() for stride in tensor.stride()]
    return sorted(step for step in zip(strides, tensor.shape, strict=True) if step[1] > 1)


def find_repeats(tensors: Sequence[Tensor], names: Sequence[object]) -> set[int]:
    """The places of tensors that an earlier one already covers. Refuses any other overlap."""
    for tensor, name in zip(tensors, names, strict=True):
        require_distinct_elements(tensor, name)
    spans = sorted(
        (_Memory.of(tensor), place) for place, tensor in enumerate(tensors) if tensor.numel()
    )
    distinct: dict[_Memory, int] = {}
    repeats = {place for span, place in spans if distinct.setdefault(span, place) != place}
    groups: list[list[_Memory]] = []  # each of spans that reach into one another
    reach = None
    for span in distinct:
        if reach is None or (span.device, span.start) >= reach:
            groups.append([])
        groups[-1].append(span)
        reach = max(reach or (span.device, span.end), (span.device, span.end))
    for group in groups:
        if (pair := _overlap(group)) is not None:
            first, second = (names[distinct[span]] for span in pair)
            raise ValueError(
                f"{first} and {second} overlap in memory, so they cannot both be changed in "
                "place. Pass one of them."
            )
    return repeats


def _overlap(group: list[_Memory]) -> tuple[_Memory, _Memory] | None:
    if len(group) <= _MOST_PAIRED:
        return next(
            (pair for pair in itertools.combinations(group, 2) if pair[1].meets(pair[0])), None
        )
    starts = [span.run_starts() for span in group]
    owners = np.repeat(np.arange(len(group)), list(map(len, starts)))
    order = (everywhere := np.concatenate(starts)).argsort(kind="stable")
    everywhere, owners = everywhere[order], owners[order]
    ends = everywhere + np.array([span.steps[0][1] for span in group])[owners]
    clashes = np.flatnonzero(everywhere[1:] < ends[:-1])
    return (group[owners[clashes[0]]], group[owners[clashes[0] + 1]]) if len(clashes) else None


class _Memory(NamedTuple):
    """The bytes that a tensor covers. Equal for any two views of the same elements."""

    device: int
    start: int
    end: int
    dtype: str
    steps: tuple[tuple[int, int], ...]  # (stride in bytes, size), innermost first

    @classmethod
    def of(cls, tensor: Tensor) -> _Memory:
        if isinstance(tensor, ForeignArray):
            dims = zip(tensor.array.strides, tensor.shape, strict=True)
            start = tensor.array.ctypes.data + sum(min(step, 0) * (n - 1) for step, n in dims)
        else:
            start = tensor.data_ptr()
        steps = [(1, tensor.element_size())]
        for stride, size in _steps(tensor):
            inner_stride, inner_size = steps[-1]
            if stride == inner_stride * inner_size:
                steps[-1] = inner_stride, inner_size * size
            else:
                steps.append((stride, size))
        end = start + 1 + sum(stride * (size - 1) for stride, size in steps)
        return cls(tensor.get_device(), start, end, str(tensor.dtype), tuple(steps))

    def run_starts(self) -> np.ndarray:
        """The address of each unbroken run of bytes."""
        starts = np.array([self.start])
        for stride, size in self.steps[1:]:
            starts = (starts + stride * np.arange(size)[:, None]).ravel()
        return starts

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
