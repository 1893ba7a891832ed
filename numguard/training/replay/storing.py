"""Batches and generators' states as what `torch.load(weights_only=True)` reads, and back."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from numguard._core.arrays import dense_values
from numguard._torch.for_ops import is_dtensor
from numguard._trees import LISTS, fields_of

_KIND = "numguard_kind"
_HOME = "numguard_device"  # an attribute of a copy, which torch saves with it
_DEEPEST = 32


def stored(value: Any, depth: int = _DEEPEST) -> Any:
    """A copy on the host. What has no such form is kept as the name of its class."""
    if value is None or type(value) in (bool, int, float, complex, str, bytes):
        return value
    if isinstance(value, Tensor):
        plain = (dense_values(value) if is_dtensor(value) else value).detach()
        if type(plain) is not Tensor:
            plain = plain.as_subclass(Tensor)
        copy = plain.to("cpu", copy=True).requires_grad_(value.requires_grad)
        if not plain.is_cpu:
            setattr(copy, _HOME, str(plain.device))
        return copy
    if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
        contents = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        layout = {"dtype": np.lib.format.dtype_to_descr(value.dtype), "shape": value.shape}
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {_KIND: kind, "bytes": contents, **layout}
    fields = fields_of(value) if depth and not isinstance(value, np.ndarray) else None
    if fields is None:
        return f"<{type(value).__name__}, which could not be stored>"
    if isinstance(value, LISTS) and not hasattr(value, "_fields"):
        listed = [stored(each, depth - 1) for each in value]
        return tuple(listed) if isinstance(value, tuple) else listed
    members = {_key(key): stored(each, depth - 1) for key, each in fields}
    if isinstance(value, Mapping):
        return members
    return {_KIND: "named_tuple" if isinstance(value, tuple) else "record", "fields": members}


def loaded(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(map(loaded, value))
    if not isinstance(value, dict):
        return value
    kind = value.get(_KIND)
    if kind in ("array", "scalar"):
        dtype = np.lib.format.descr_to_dtype(value["dtype"])
        array = np.frombuffer(bytearray(value["bytes"].numpy()), dtype).reshape(value["shape"])
        return array if kind == "array" else array[()]
    if kind == "named_tuple":
        fields = loaded(value["fields"])
        return collections.namedtuple("Batch", fields, rename=True)(*fields.values())
    if kind == "record":
        return types.SimpleNamespace(**loaded(value["fields"]))
    return {key: loaded(each) for key, each in value.items()}


def home_of(tensor: Tensor) -> str | None:
    """The device that a stored tensor came from, unless that was the CPU."""
    return getattr(tensor, _HOME, None)


def sent_home(value: Any, device_for: Callable[[str], torch.device]) -> Any:
    """What `loaded` gave, with each tensor that came from a device on `device_for` that one."""
    if isinstance(value, Tensor) and (home := home_of(value)):
        return value.detach().to(device_for(home)).requires_grad_(value.requires_grad)
    if isinstance(value, (list, tuple)):
        return getattr(value, "_make", type(value))(sent_home(each, device_for) for each in value)
    if isinstance(value, dict):
        return {key: sent_home(each, device_for) for key, each in value.items()}
    if isinstance(value, types.SimpleNamespace):
        return types.SimpleNamespace(**sent_home(vars(value), device_for))
    return value


def _key(key: Any) -> Any:
    return key if key is None or type(key) in (bool, int, float, str, bytes) else str(key)
