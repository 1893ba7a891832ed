"""Counts the NaNs and infinities of a stored tensor, one piece at a time."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace

from numguard.checkpoints.stored import StoredTensor
from numguard.ops.finite.check import check_finite_
from numguard.ops.finite.report import BadTensor
from numguard.reference import finite

# A few bytes of strides can describe a view with more elements than any scan could visit.
_MOST_OVERLAP_BYTES = 1 << 30


def bytes_to_scan(tensor: StoredTensor) -> int:
    return tensor.without_repeats().nbytes if tensor.element.can_be_nonfinite else 0


def overlaps_absurdly(tensor: StoredTensor) -> bool:
    return bytes_to_scan(tensor) > tensor.span.size + _MOST_OVERLAP_BYTES


def count_bad(tensor: StoredTensor, advance: Callable[[int], None]) -> BadTensor | None:
    """None if all is finite. `advance` is told the size of each piece once it is done."""
    if not bytes_to_scan(tensor):
        return None
    distinct = tensor.without_repeats()
    found = []
    for corner, piece in distinct.pieces():
        for bad in check_finite_(piece.load(), on_bad="report").bad:
            found.append(
                replace(bad, first_index=tuple(map(operator.add, corner, bad.first_index)))
            )
        advance(piece.nbytes)
    if not found:
        return None
    repeats = tensor.nbytes // distinct.nbytes
    return BadTensor(
        name="",
        nan=repeats * sum(bad.nan for bad in found),
        posinf=repeats * sum(bad.posinf for bad in found),
        neginf=repeats * sum(bad.neginf for bad in found),
        first_index=min(bad.first_index for bad in found),
        shape=tensor.shape,
        dtype=tensor.element.name,
    )


def count_bad_float(value: float) -> BadTensor | None:
    if math.isfinite(value):
        return None
    counts = (math.isnan(value), value == math.inf, value == -math.inf)
    nan, posinf, neginf = map(int, counts)
    return BadTensor("", nan, posinf, neginf, (), (), "float")


def is_mask(tensor: StoredTensor, bad: BadTensor) -> bool:
    """Whether it holds both 0 and -inf, and nothing else."""
    if bad.nan or bad.posinf or bad.dtype.startswith("complex"):
        return False
    return bool(finite.is_mask(piece.load() for _, piece in tensor.without_repeats().pieces()))
