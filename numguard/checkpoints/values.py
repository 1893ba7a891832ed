"""Counts the NaNs and infinities of stored values, and finds those that no scan can read."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

from numguard.checkpoints.findings import Finding
from numguard.checkpoints.stored import StoredTensor
from numguard.checkpoints.tree import Node, Place
from numguard.ops.finite.check import check_finite_
from numguard.ops.finite.report import BadTensor
from numguard.reference import finite

# A few bytes of strides can describe a view with more elements than any scan could visit.
_MOST_OVERLAP_BYTES = 1 << 30

# Dates, digests and seeds are shorter.
_FEWEST_BYTES = 256
_NOT_TEXT = re.compile(rb"[\x00-\x08\x0e-\x1f\xf8-\xff]")
_TOKENIZER = re.compile(r"token|sentencepiece", re.IGNORECASE)


def bytes_to_scan(tensor: StoredTensor) -> int:
    return tensor.without_repeats().nbytes if tensor.element.can_be_nonfinite else 0


def overlaps_absurdly(tensor: StoredTensor) -> bool:
    return bytes_to_scan(tensor) > tensor.span.size + _MOST_OVERLAP_BYTES


def count_bad(tensor: StoredTensor, advance: Callable[[int], None]) -> BadTensor | None:
    """None if all is finite. `advance` is told the size of each piece once it is done."""
    if not bytes_to_scan(tensor):
        return None
    distinct = tensor.without_repeats()
    found, firsts = [], []
    for corner, piece in distinct.pieces():
        for bad in check_finite_(piece.load(), on_bad="report").bad:
            found.append(bad)
            firsts.append(tuple(map(operator.add, corner, bad.first_index)))
        advance(piece.nbytes)
    if not found:
        return None
    repeats = tensor.nbytes // distinct.nbytes
    return BadTensor(
        name="",
        nan=repeats * sum(bad.nan for bad in found),
        posinf=repeats * sum(bad.posinf for bad in found),
        neginf=repeats * sum(bad.neginf for bad in found),
        first_index=min(firsts),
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


def packed_objects(places: list[Place], scanned: int) -> Iterator[Finding]:
    """Those whose own bytes outweigh what was `scanned`, so that the weights may be among them."""
    sizes: dict[Place, int] = {}
    for place in places:
        if size := sum(len(each) for each in _items(place.value) if _is_packed(each)):
            owners = (each for each in place.lineage() if getattr(each.value, "kind", None))
            owner = next(owners, None)
            if owner is not None and not _TOKENIZER.search(owner.value.kind):
                sizes[owner] = sizes.get(owner, 0) + size
    if sum(sizes.values()) > scanned:
        for owner, size in sizes.items():
            message = f"not checked: {owner.value.kind} packs {size:,} bytes in a way of its own"
            yield Finding("unchecked", owner.name, message)


def _items(container: Any) -> list[Any]:
    if isinstance(container, Node):
        return [value for _, value in container.children]
    return container if isinstance(container, list) else []


def _is_packed(value: Any) -> bool:
    is_long = isinstance(value, (bytes, bytearray)) and len(value) >= _FEWEST_BYTES
    return is_long and _NOT_TEXT.search(value) is not None
