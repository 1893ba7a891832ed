"""What an op can demand of an operand's values, and the search for the first that fails.

A hint states what was seen, and puts a guess behind "if".
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from numguard._core.messages import first_marked, unravel
from numguard._text import plural
from numguard.errors import IndexOutOfBoundsError
from numguard.ops.index.bounds import CHECK

LONG = (torch.int64,)
INT_OR_LONG = (torch.int64, torch.int32)
_UNITS = ("element", "row", "class", "place")
_IF_CAST = (
    "A NaN or inf that is cast to an integer can become this number. If these were floats, cast "
    "them with numguard.to_index, which refuses such a value."
)


class Violation(NamedTuple):
    """The first bad value in row-major order. For a sum, `position` names the row, or is empty."""

    argument: str
    tensor: Tensor
    value: int | float
    position: tuple[int, ...]
    size: int | None  # the bound, for an index
    count: int  # type: ignore[assignment]
    text: str
    hint: str  # empty if there is nothing true to say
    torch_type: type[Exception]  # what torch raises on the CPU


class Wording(NamedTuple):
    noun: str
    bound: str  # may hold {size}, {dim}, and the size with a unit, as {rows} or {classes}
    hint: Callable[[Bounds, int, Tensor], str]  # given the bad value, and all that are read


@dataclasses.dataclass(slots=True)
class Bounds:
    """Indices lie in `[0, size)`, or in `[-size, size)` if they wrap."""

    argument: str
    tensor: Tensor
    size: int
    wording: Wording
    torch_type: type[Exception]
    dim: int = 0
    wraps: bool = False
    ignored: int | None = None
    read: Callable[[], Tensor] | None = None  # marks the ones that torch reads, if not all
    # These two are called only once an index is bad.
    is_reached: Callable[[], bool] | None = None
    given_shape: Callable[[], Sequence[int]] | None = None  # before torch reshaped the indices

    def holds(self) -> Tensor:
        # A check with no label marks the indices, and neither counts nor waits.
        marked = CHECK.native_forward(
            0, "fill", True, ..., (self.size,), self.wraps, None, None, self.tensor
        )
        if marked is None:
            index = self.tensor.long()
            inside = (index >= -self.size * self.wraps) & (index < self.size)
        else:
            inside = marked[1]
        if self.ignored is None and self.read is None:
            return inside
        return inside | ~self._counted()

    def violation(self, bad: Tensor) -> Violation | None:
        if self.is_reached and not self.is_reached():
            return None
        tensor = self.tensor.reshape(self.given_shape()) if self.given_shape else self.tensor
        position, count = unravel(first_marked(bad), tensor.shape), int(bad.sum())
        value = int(tensor[position])
        noun, bound, hint = self.wording
        amounts = {plural(2, unit): f"{self.size} {plural(self.size, unit)}" for unit in _UNITS}
        bound = bound.format(size=self.size, dim=self.dim, **amounts)
        text = f"{noun} {value}{_at(position)} is out of bounds for {bound}{_share(count, bad)}"
        limits = torch.iinfo(tensor.dtype)
        was_cast = value == -(2**31) or (limits.bits >= 32 and value in (limits.min, limits.max))
        advice = _IF_CAST if was_cast else hint(self, value, self.tensor[self._counted()])
        return Violation(
            self.argument, tensor, value, position, self.size, count, text, advice, self.torch_type
        )

    def counts_from_one(self, indices: Tensor) -> bool:
        return int(indices.min()) >= 1 and int(indices.max()) == self.size

    def _counted(self) -> Tensor:
        counted = self.read() if self.read else torch.ones_like(self.tensor, dtype=torch.bool)
        return counted if self.ignored is None else counted & (self.tensor.long() != self.ignored)


@dataclasses.dataclass(slots=True)
class Condition:
    """Each value passes a test. On the CPU, torch raises a `RuntimeError` for all of these."""

    argument: str
    tensor: Tensor
    test: Callable[[Tensor], Tensor]
    text: str  # with places for the `value`, where it is `at`, and the `size`
    hint: str | Callable[[float, Tensor], str] = ""
    size: int | None = None
    measure: Callable[[Tensor], Tensor] | None = None  # what is tested, if not the elements

    def holds(self) -> Tensor:
        return self.test(self._values())

    def violation(self, bad: Tensor) -> Violation:
        values = self._values()
        position, count = unravel(first_marked(bad), values.shape), int(bad.sum())
        value = values[position].item()
        text = self.text.format(value=_show(value), at=_at(position), size=self.size)
        text += _share(count, bad)
        hint = self.hint if isinstance(self.hint, str) else self.hint(value, values)
        return Violation(
            self.argument, self.tensor, value, position, self.size, count, text, hint, RuntimeError
        )

    def _values(self) -> Tensor:
        return self.measure(self.tensor) if self.measure else self.tensor


Demands = Sequence[Bounds | Condition]


def is_index_for(table: Tensor, index: Tensor, dtypes: Sequence[torch.dtype] = INT_OR_LONG) -> bool:
    return index.dtype in dtypes and index.device == table.device


def are_alike(first: Tensor, second: Tensor) -> bool:
    return first.dtype is second.dtype and first.device == second.device


def kernel_passes(demands: Demands) -> bool:
    """Whether one call of the index kernel, which no mode sees, finds that all of them hold.

    False also if it cannot tell. An op's indices all wrap and ignore alike.
    """
    sizes, tensors = [], []
    for each in demands:
        if type(each) is not Bounds or each.read:
            return False
        sizes.append(each.size)
        tensors.append(each.tensor)
        wraps, ignored = each.wraps, each.ignored
    try:
        done = CHECK.native_forward(0, "raise", False, None, sizes, wraps, ignored, None, *tensors)
    except IndexOutOfBoundsError:
        return False
    return done is not None


def first_violation(demands: Demands) -> Violation | None:
    """If there is none, this waits once for each device."""
    if any(each.tensor.layout is not torch.strided for each in demands):
        return None
    marks = [each.holds() for each in demands]
    verdicts: dict[torch.device, Tensor] = {}
    for each in marks:
        verdict = each.all()
        verdicts[each.device] = (
            verdicts[each.device] & verdict if each.device in verdicts else verdict
        )
    if all(verdicts.values()):
        return None
    failed = (pair for pair in zip(demands, marks, strict=True) if not pair[1].all())
    demand, holds = next(failed)
    return demand.violation(~holds)


def _at(position: tuple[int, ...]) -> str:
    return f" at position {list(position)}" if position else ""


def _share(count: int, bad: Tensor) -> str:
    return f" ({count} of {bad.numel()} {plural(count, 'is')})" if bad.ndim else ""


def _show(value: int | float) -> str:
    if not isinstance(value, float):
        return str(value)
    # A probability that is just over 1 must not be shown as 1.
    short = f"{value:.7g}"
    return repr(value) if short == "1" and value != 1 else short.replace("nan", "NaN")
