"""From a scan's findings to the entries of a report, once the report is read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from numguard._core.arrays import dense_values
from numguard._core.messages import unravel
from numguard._torch.for_ops import TYPE_CODES
from numguard._trees import spell
from numguard.ops.finite import scan
from numguard.ops.finite.report import BadTensor, FiniteReport
from numguard.reference import sparse

# By DLPack's type code and the bytes of an element.
_DTYPES = {(code, dtype.itemsize): dtype for dtype, code in TYPE_CODES.items()}


def describe_scan(
    found: Any, name: str | None, findings: Sequence[scan.Finding] = ()
) -> list[BadTensor]:
    """For the extension's `Scan`. That of a deferred fault may be gone, and its names with it."""
    bad = []
    for place, nan, posinf, neginf, first in sorted(findings or found.findings()):
        if found is None:
            bad.append(BadTensor(f"item {place}, flattened", nan, posinf, neginf, (first,), (), ""))
            continue
        keys, shape, *dtype = found.describe(place)
        label, index = spell(keys) or name or "tensor", unravel(first, shape)
        bad.append(BadTensor(label, nan, posinf, neginf, index, shape, _DTYPES[tuple(dtype)]))
    return bad


class Reader:
    """For the parts of a scan in Python. A layout is a shape and a dtype, or a sparse tensor."""

    def __init__(self, parts: Sequence[scan.Part], layouts: Any, names: Sequence[Any]) -> None:
        self.parts, self.layouts, self.names = parts, layouts, names

    def __call__(self) -> list[BadTensor]:
        return [self._describe(*finding) for finding in scan.read(self.parts)]

    def _describe(self, place: int, nan: int, posinf: int, neginf: int, first: int) -> BadTensor:
        layout = self.layouts[place]
        if isinstance(layout, Tensor):
            shape, dtype, index = layout.shape, layout.dtype, sparse.first_bad_index(layout)
        else:
            (shape, dtype), index = layout, unravel(first, layout[0])
        return BadTensor(str(self.names[place]), nan, posinf, neginf, index, tuple(shape), dtype)


def report_of(
    parts: Sequence[scan.Part], originals: Sequence[Any], names: Sequence[Any]
) -> FiniteReport:
    """It keeps no leaf alive but a sparse one that is on a GPU, for its indices."""
    layouts = {place: _layout(originals[place]) for part in parts for place in part.places}
    reader = Reader(parts, layouts, names)
    is_pending = any(part.found.rows is not None for part in parts)
    return FiniteReport(len(originals), reader if is_pending else reader())


def _layout(leaf: Any) -> Any:
    if sparse.is_sparse(leaf):
        return leaf
    values = leaf if isinstance(leaf, (np.ndarray, np.generic)) else dense_values(leaf)
    return values.shape, values.dtype
