"""Finds objects that pickle their numbers as bytes of their own, which no scan can read."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from numguard.checkpoints.findings import Finding
from numguard.checkpoints.tree import Node, Place

# Dates, digests and seeds are shorter.
_FEWEST_BYTES = 256
_NOT_TEXT = re.compile(rb"[\x00-\x08\x0e-\x1f\xf8-\xff]")
_TOKENIZER = re.compile(r"token|sentencepiece", re.IGNORECASE)


def packed_objects(places: list[Place], scanned: int) -> Iterator[Finding]:
    """Only where they outweigh what was `scanned`, so that the weights may be among them."""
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
