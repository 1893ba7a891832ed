"""Arrays of any NumPy dtype, and stand-ins for the functions that rebuild pickled ones."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from numguard.checkpoints.readers.rebuild import Builder, from_arguments, with_attributes
from numguard.checkpoints.spans import Span, memory_span
from numguard.checkpoints.stored import Element, StoredTensor, checked_sizes, dense_strides
from numguard.checkpoints.tree import INLINE, Node, fields_of


def dense_array(span: Span, dtype: np.dtype, shape: Sequence[int], fortran: bool) -> Any:
    strides = dense_strides(shape, dtype.itemsize, fortran=fortran)
    return _array(span, dtype, tuple(shape), strides, 0)


def _array(
    span: Span, dtype: np.dtype, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
) -> StoredTensor | Node:
    if dtype.subdtype is not None:
        base, inner = dtype.subdtype
        inner_strides = dense_strides(inner, base.itemsize)
        return _array(span, base, (*shape, *inner), (*strides, *inner_strides), offset)
    if dtype.names is not None:
        record = Node()
        for name in dtype.names:
            member, start = dtype.fields[name][:2]  # type: ignore[index]
            record.children.append((name, _array(span, member, shape, strides, offset + start)))
        return record
    stored = StoredTensor.at(span, Element.of_numpy(dtype), shape, strides, offset)
    if dtype.kind == "V":
        # This is how NumPy saves types that it does not know, such as JAX's bfloat16.
        reason = f"raw {dtype.itemsize}-byte elements; the file does not give their type"
        return Node(shape=shape, unchecked=reason)
    return stored


def _as_bytes(data: Any) -> bytes | bytearray:
    """Python 2's byte strings reach us as Latin-1 text."""
    if isinstance(data, str):
        return data.encode("latin-1")
    if not isinstance(data, (bytes, bytearray)):
        raise TypeError("expected bytes")
    return data


def _dtype(args: list[Any], state: list[Any]) -> np.dtype:
    code = args[0]
    _version, byte_order, subarray, names, fields, itemsize = state[:6]
    if subarray is not None:
        return np.dtype((_known_dtype(subarray[0]), checked_sizes(subarray[1])))
    if names is not None:
        members = [fields_of(fields)[name] for name in names]
        formats = [_known_dtype(member[0]) for member in members]
        offsets = [member[1] for member in members]
        return np.dtype(
            {"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize}
        )
    if isinstance(code, str) and re.fullmatch(r"[biufcmMOSUV]\d+", code):
        return np.dtype("O" if code[0] == "O" else code).newbyteorder(byte_order)
    return np.dtype(f"V{max(itemsize, 1)}")


def _known_dtype(dtype: Any) -> np.dtype:
    if not isinstance(dtype, np.dtype):
        raise TypeError("expected a dtype")
    return dtype


def _pickled_array(args: list[Any], state: Any) -> Any:
    if not (isinstance(state, list) and len(state) >= 5 and isinstance(state[2], np.dtype)):
        reason = "an array subclass with a layout of its own; only arrays inside it are checked"
        return Node([(INLINE, state)], kind=args[0].name, unchecked=reason)
    # Subclasses commonly append their attributes to the five items of an array's state.
    _version, shape, dtype, fortran, data, *attributes = state
    return with_attributes(_filled_array(shape, dtype, fortran, data), attributes or None)


def _filled_array(shape: list[int], dtype: np.dtype, fortran: bool, data: Any) -> Any:
    if isinstance(data, list):  # Python objects, in row-major order
        return data if shape else data[0]
    return dense_array(memory_span(_as_bytes(data)), dtype, shape, fortran)


def _masked_array(_args: list[Any], state: list[Any]) -> Any:
    """Masked elements are not data, and are often NaN on purpose."""
    shape, dtype, fortran, data, mask = state[1:6]
    if _known_dtype(dtype).kind in "fc":
        hidden = np.frombuffer(_as_bytes(mask), np.bool_)
        values = np.frombuffer(_as_bytes(data), dtype).copy()
        values[hidden] = 1
        data = values.tobytes()
    return _filled_array(shape, dtype, fortran, data)


def _from_buffer(
    data: Any, dtype: Any, shape: list[int], order: str, axis_order: list[int] | None = None
) -> Any:
    span, dtype = memory_span(_as_bytes(data)), _known_dtype(dtype)
    if axis_order is None:
        return dense_array(span, dtype, shape, order == "F")
    strides = dense_strides(shape, dtype.itemsize)
    permuted = tuple(shape[axis] for axis in axis_order)
    return _array(span, dtype, permuted, tuple(strides[axis] for axis in axis_order), 0)


def _scalar(dtype: Any, data: Any = None) -> Any:
    """A NumPy float counts as a Python one: `best = np.float32("inf")` is no fault."""
    if _known_dtype(dtype).hasobject or data is None:
        return data
    if dtype.kind == "f":
        (value,) = np.frombuffer(_as_bytes(data), dtype)
        # Only bad values matter, and a finite long double could overflow a Python float.
        return None if np.isfinite(value) else float(value)
    if dtype.kind in "iu":
        return np.frombuffer(_as_bytes(data), dtype).item()
    return dense_array(memory_span(_as_bytes(data)), dtype, (), False)


BUILDERS: dict[str, Builder] = {
    # Protocol 2 has no opcode for bytes, so an array's data comes through these.
    "_codecs.encode": from_arguments(lambda text, _encoding: _as_bytes(text)),
    "builtins.bytes": from_arguments(lambda data=b"": _as_bytes(data)),
    "builtins.bytearray": from_arguments(lambda data=b"", _encoding=None: _as_bytes(data)),
    "numpy.dtype": _dtype,
    "numpy._core._internal._convert_to_stringdtype_kwargs": lambda _args, _state: np.dtype("O"),
    "numpy._core.multiarray._reconstruct": _pickled_array,
    "numpy._core.multiarray.scalar": from_arguments(_scalar),
    "numpy._core.numeric._frombuffer": from_arguments(_from_buffer),
    "numpy.ma.core._mareconstruct": _masked_array,
}
