"""Safetensors: the length of a JSON header, the header, then raw little-endian data."""

from __future__ import annotations

import json
import re
from typing import Any

import torch

from numguard.checkpoints.errors import MALFORMED, UnreadableError
from numguard.checkpoints.spans import Span
from numguard.checkpoints.stored import Element, StoredTensor, checked_sizes, dense_strides
from numguard.checkpoints.tree import Node

_LONGEST_HEADER = 100_000_000

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
# Packed floats of less than a byte, with no bit pattern for NaN or infinity.
_ALWAYS_FINITE = ("F4", "F6_E2M3", "F6_E3M2")


def is_safetensors(head: bytes) -> bool:
    opens_json = re.match(rb'\{\s*["}]', head[8:]) is not None
    return opens_json and int.from_bytes(head[:8], "little") <= _LONGEST_HEADER


def read_safetensors(span: Span) -> Node:
    header = span.part(8, span.integer(0, 8))
    data = span.after(8 + header.size)
    try:
        entries = json.loads(header.read())
        entries.pop("__metadata__", None)
        return Node([(name, _tensor(name, entry, data)) for name, entry in entries.items()])
    except MALFORMED as error:
        raise UnreadableError("damaged: its safetensors header makes no sense") from error


def _tensor(name: str, entry: dict[str, Any], data: Span) -> StoredTensor | Node:
    start, end = checked_sizes(entry["data_offsets"])
    span, shape, code = data.part(start, end - start), checked_sizes(entry["shape"]), entry["dtype"]
    if code in _ALWAYS_FINITE:
        return Node(shape=shape)
    if code not in _DTYPES:
        return Node(shape=shape, unchecked=f"unknown dtype {code}")
    element = Element.of_torch(_DTYPES[code])
    tensor = StoredTensor.at(span, element, shape, dense_strides(shape, element.carrier.itemsize))
    if tensor.nbytes != span.size:
        raise UnreadableError(f"damaged: {name} has more data than its shape allows")
    return tensor
