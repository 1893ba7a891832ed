"""Safetensors: the length of a JSON header, the header, then raw little-endian data.

The safetensors package is not needed. The tests hold what is refused here against what it refuses.
"""

from __future__ import annotations

import json
import math
import re
from typing import Any

from numguard._text import plural
from numguard._torch.versions import dtype_named
from numguard.checkpoints.errors import UnreadableError, reading
from numguard.checkpoints.spans import Span
from numguard.checkpoints.stored import Element, StoredTensor, checked_sizes, dense_strides
from numguard.checkpoints.tree import Node

_LONGEST_HEADER = 100_000_000

_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
# The bits of packed floats, which have no pattern for NaN or infinity.
_ALWAYS_FINITE = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


def is_safetensors(head: bytes) -> bool:
    opens_json = re.match(rb'[ \t\r\n]*\{\s*["}]', head[8:]) is not None
    return opens_json and int.from_bytes(head[:8], "little") <= _LONGEST_HEADER


def read_safetensors(span: Span) -> Node:
    header = span.part(8, span.integer(0, 8))
    data = span.after(8 + header.size)
    with reading("its safetensors header makes no sense"):
        entries = json.loads(header.read().decode())
        metadata = entries.pop("__metadata__", None)
        if metadata is not None and not all(type(each) is str for each in metadata.values()):
            raise UnreadableError("damaged: its metadata holds something other than text")
        tensors = [(name, _tensor(name, entry, data)) for name, entry in entries.items()]
    _require_tiling(entries, data.size)
    return Node(tensors)


def _tensor(name: str, entry: dict[str, Any], data: Span) -> StoredTensor | Node:
    start, end = checked_sizes(entry["data_offsets"])
    span, shape, code = data.part(start, end - start), checked_sizes(entry["shape"]), entry["dtype"]
    if code not in _DTYPES and code not in _ALWAYS_FINITE:
        return Node(shape=shape, unchecked=f"unknown dtype {code}")
    dtype = dtype_named(_DTYPES.get(code, ""))
    if code in _DTYPES and dtype is None:
        return Node(shape=shape, unchecked=f"this torch has no {_DTYPES[code]}")
    element = None if dtype is None else Element.of_torch(dtype)
    bits = 8 * element.carrier.itemsize if element else _ALWAYS_FINITE[code]
    if math.prod(shape) * bits != 8 * span.size:
        raise UnreadableError(f"damaged: the data of {name} does not have the size of its shape")
    if element is None:
        return Node(shape=shape)
    return StoredTensor.at(span, element, shape, dense_strides(shape, element.carrier.itemsize))


def _require_tiling(entries: dict[str, Any], size: int) -> None:
    """Each byte belongs to exactly one tensor, or no loader takes the file."""
    reached = 0
    for (start, end), name in sorted(
        (each["data_offsets"], name) for name, each in entries.items()
    ):
        if start != reached:
            fault = "follows a gap" if start > reached else "overlaps another tensor's"
            raise UnreadableError(f"damaged: the data of {name} {fault}")
        reached = end
    if rest := size - reached:
        amount = f"{rest:,} {plural(rest, 'byte follows', 'bytes follow')}"
        raise UnreadableError(f"damaged: {amount} its last tensor")
