"""Where a bad element came from, and the same for each group of an output's elements."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from numguard.tracing.elements import kind_of, value_at
from numguard.tracing.origin import Origin


class Lineage(NamedTuple):
    origin: Origin
    serial: int  # of the event at the origin; -1 for an input

    @property
    def is_mask(self) -> bool:
        """Whether the value is a constant infinity, still."""
        return self.origin.cause == "constant" and kind_of(self.origin.path[-1].value) != "NaN"


class Summary(NamedTuple):
    """For one output. Bad elements of one group and kind have the same origin."""

    groups: Tensor | None  # None if there is only group 0
    lineages: dict[tuple[int, str], Lineage]

    def lineage(self, position: int, value: Any) -> Lineage | None:
        group = 0 if self.groups is None else value_at(self.groups, position)
        in_group = {kind: each for (at, kind), each in self.lineages.items() if at == group}
        return in_group.get(kind_of(value) or "") or next(iter(in_group.values()), None)
