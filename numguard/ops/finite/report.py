"""The result of a finite check."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from numguard._core.messages import dtype_name
from numguard._text import plural, table

_MOST_LINES = 12


@dataclasses.dataclass(frozen=True)
class BadTensor:
    """One tensor that is not finite, as `FiniteReport.bad` lists it.

    Attributes:
        name: the way to it from what was checked, such as `targets.mesh`.
        nan, posinf, neginf: how many of each it holds.
        first_index: its first bad element, in row-major order.
        shape, dtype: the tensor's own.

    Example:
        >>> (bad,) = check_finite_({"x": torch.tensor([0, torch.nan])}, on_bad="report").bad
        >>> bad.name, bad.nan, bad.first_index
        ('x', 1, (1,))
    """

    name: str
    nan: int
    posinf: int
    neginf: int
    first_index: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: Any

    def columns(self) -> tuple[str, str, str, str]:
        kinds = (self.nan, "NaN"), (self.posinf, "+inf"), (self.neginf, "-inf")
        return (
            self.name,
            f"{dtype_name(self.dtype)} {self.shape}",
            ", ".join(f"{count} {kind}" for count, kind in kinds if count),
            f"first at {list(self.first_index)}" if self.first_index else "",
        )


class FiniteReport:
    """What `check_finite_` found. It is true if all was finite. Reading it waits for a GPU.

    Attributes:
        ok: whether all was finite.
        bad: a `BadTensor` for each tensor that was not.
        checked: how many tensors were looked at.

    Example:
        >>> report = check_finite_([torch.ones(2), torch.ones(2) / 0], on_bad="report")
        >>> report.ok, report.checked, report.bad[0].name
        (False, 2, '[1]')
    """

    def __init__(self, checked: int, bad: list[BadTensor] | Callable[[], list[BadTensor]]) -> None:
        self.checked = checked
        self._bad = bad

    @classmethod
    def merge(cls, *reports: FiniteReport) -> FiniteReport:
        """One report of all, in order."""
        checked = sum(report.checked for report in reports)
        return cls(checked, lambda: [bad for report in reports for bad in report.bad])

    @property
    def bad(self) -> list[BadTensor]:
        """The tensors that are not finite, in input order."""
        if callable(self._bad):
            self._bad = self._bad()
        return self._bad

    @property
    def ok(self) -> bool:
        return not self.bad

    def __bool__(self) -> bool:
        return self.ok

    def __reduce__(self) -> tuple[Any, ...]:
        return FiniteReport, (self.checked, self.bad)

    def __repr__(self) -> str:
        return f"FiniteReport(checked={self.checked}, bad={self.bad})"

    def __str__(self) -> str:
        checked = f"{self.checked} {plural(self.checked, 'tensor')}"
        if self.ok:
            return f"{checked} {plural(self.checked, 'is')} finite"
        lines = [f"{len(self.bad)} of {checked} {plural(len(self.bad), 'is')} not finite"]
        lines += [f"  {line}" for line in table([bad.columns() for bad in self.bad[:_MOST_LINES]])]
        if len(self.bad) > _MOST_LINES:
            lines.append(f"  and {len(self.bad) - _MOST_LINES} more, listed in the report's .bad")
        return "\n".join(lines)
