"""What is known of a call's first fault, and its words: what, where, which value and how many."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from numguard._text import plural
from numguard.ledger import Counts
from numguard.reasons import NONFINITE_INPUT, REASONS

HOW_TO_REPAIR = 'If that is expected, on_bad="fill" repairs it, and return_mask=True says where.'
_LONGEST_VECTOR = 8


class Fault(NamedTuple):
    counts: Counts
    shape: Sequence[int]  # of the elements, vectors or points among which it was counted
    position: tuple[int, ...]
    values: Sequence[Any]  # of the operands there: numbers, or lists of them
    context: Sequence[Any] = ()  # the operands themselves, unless the fault was deferred

    @classmethod
    def among(
        cls, context: Sequence[Any], counts: Counts, shape: Sequence[int], first: int
    ) -> Fault:
        """Each operand is a number, or a tensor whose leading dimensions are `shape`."""
        position = unravel(first, shape)
        values = [_numbers(x[position]) if isinstance(x, Tensor) else x for x in context]
        return cls(counts, tuple(shape), position, values, context)

    @property
    def bad(self) -> int:
        return sum(self.counts)

    @property
    def total(self) -> int:
        return math.prod(self.shape)


def dtype_name(dtype: torch.dtype | Any) -> str:
    return str(dtype).removeprefix("torch.")


def unravel(flat: int, shape: Sequence[int]) -> tuple[int, ...]:
    """The index of the element at row-major place `flat`."""
    return tuple(flat // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))


def first_marked(marks: Tensor) -> int:
    """The row-major place of the first true element."""
    return int(marks.reshape(-1).to(torch.uint8).argmax())


def describe(
    label: str, unit: str, fault: Fault, operands: Sequence[tuple[str, Any]], hint: str
) -> str:
    found = zip(REASONS, fault.counts, strict=True)
    causes = ", ".join(f"{count} {reason}" for reason, count in found if count)
    values = ", ".join(f"{name} = {_show(value)}" for name, value in operands)
    share = f"{fault.bad} of {fault.total} {plural(fault.total, unit)}"
    lines = [
        f"{label}: {share} {plural(fault.bad, 'is')} invalid ({causes})",
        f"  first at {list(fault.position)}: {values}",
    ]
    if fault.counts[NONFINITE_INPUT - 1]:
        lines.append(
            "To find the op that made the NaN or inf, run the step inside numguard.trace(model)."
        )
    if fault.bad > fault.counts[NONFINITE_INPUT - 1]:
        lines.append(hint)
    return "\n".join(lines)


def _numbers(values: Tensor) -> Any:
    return values[: _LONGEST_VECTOR + 1].tolist() if values.ndim else values.item()


def _show(value: Any) -> str:
    if not isinstance(value, list):
        return f"{value:.7g}"
    more = ", ..." if len(value) > _LONGEST_VECTOR else ""
    return f"({', '.join(map(_show, value[:_LONGEST_VECTOR]))}{more})"
