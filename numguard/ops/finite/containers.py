"""Finding, and naming, everything that can hold a NaN inside nested Python data."""

from __future__ import annotations

import dataclasses
import enum
import os
from collections.abc import Callable, Iterator, Mapping, MappingView, Sequence, Set
from typing import Any

import numpy as np
import torch

Leaf = torch.Tensor | np.ndarray | np.generic | float | complex

_LAZY = (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)  # no values yet
_NUMBERS = (float, complex, np.inexact)
_NO_FLOATS = (str, bytes, bytearray, int, range, os.PathLike, np.generic, torch.dtype, torch.device)


class Walk:
    """The leaves of `root` in order, with names such as `fc.weight.grad` and `rays[2]`."""

    def __init__(self, root: Any, on_unknown: Callable[[str, Any], None] | None = None) -> None:
        self.names: list[str] = []
        self.leaves: list[Leaf] = []
        self.holds_model_state = False
        self._on_unknown = on_unknown
        self._ancestors: list[Any] = []
        self._visit("", root)

    def _visit(self, name: str, item: Any) -> None:
        if isinstance(item, (torch.Tensor, *_NUMBERS)):
            if not isinstance(item, _LAZY):
                self._add(name, item)
        elif isinstance(item, np.ndarray) and item.dtype.kind not in "OV":
            if item.dtype.kind in "fc":
                self._add(name, item)
        elif item is None or (isinstance(item, _NO_FLOATS) and not isinstance(item, np.void)):
            pass
        elif not any(item is ancestor for ancestor in self._ancestors):
            self._ancestors.append(item)
            for child_name, child in self._children(name, item):
                self._visit(child_name, child)
            self._ancestors.pop()

    def _add(self, name: str, leaf: Leaf) -> None:
        self.names.append(name)
        self.leaves.append(leaf)

    def _children(self, name: str, item: Any) -> list[tuple[str, Any]]:
        if isinstance(item, (torch.nn.Module, torch.optim.Optimizer)):
            self.holds_model_state = True
            state = _module(item) if isinstance(item, torch.nn.Module) else _optimizer(item)
            return [(_member(name, key), value) for key, value in state]
        if isinstance(item, Mapping):
            return [(_member(name, key), value) for key, value in item.items()]
        if isinstance(item, tuple) and hasattr(item, "_fields"):
            return [(_member(name, key), getattr(item, key)) for key in item._fields]
        if isinstance(item, (Sequence, Iterator, Set, MappingView)):
            return [_entry(name, place, value) for place, value in enumerate(item)]  # type: ignore[arg-type]
        if isinstance(item, (np.ndarray, np.void)) and item.dtype.names:
            return [(_member(name, key), item[key]) for key in item.dtype.names]
        if isinstance(item, np.ndarray) and item.dtype.kind == "O":
            return [(f"{name}{list(index)}", value) for index, value in np.ndenumerate(item)]
        if isinstance(item, enum.Enum):
            return [(name, item.value)]
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            keys = [field.name for field in dataclasses.fields(item)]
            return [(_member(name, key), getattr(item, key, None)) for key in keys]
        if self._on_unknown is None:
            raise TypeError(
                f"cannot look for NaN in {name or 'the argument'}, which is a "
                f"{type(item).__qualname__}. Pass its tensors, or leave it out."
            )
        self._on_unknown(name, item)
        return []


def named_leaves(
    root: Any, on_unknown: Callable[[str, Any], None] | None = None
) -> list[tuple[str, Leaf]]:
    """Each tensor, float array and float in `root`. Other objects go to `on_unknown`, or raise."""
    walk = Walk(root, on_unknown)
    return list(zip(walk.names, walk.leaves, strict=True))


def _member(name: str, key: Any) -> str:
    if isinstance(key, torch.Tensor):  # as in `optimizer.state`
        return f"{name}[tensor {tuple(key.shape)}]"
    if not isinstance(key, str):
        return f"{name}[{key!r}]"
    return f"{name}.{key}" if name else key


def _entry(name: str, place: int, value: Any) -> tuple[str, Any]:
    is_pair = type(value) is tuple and len(value) == 2
    if is_pair and isinstance(value[0], str):  # as from `named_parameters()`
        return _member(name, value[0]), value[1]
    return f"{name}[{place}]", value


def _module(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    for name, parameter in module.named_parameters():
        yield name, parameter
        yield f"{name}.grad", parameter.grad
    yield from module.named_buffers()


def _optimizer(optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, Any]]:
    names: dict[int, str] = {}
    for group in optimizer.param_groups:
        for place, parameter in enumerate(group["params"]):
            if "param_names" in group:
                names[id(parameter)] = group["param_names"][place]
            else:
                names[id(parameter)] = f"state[{len(names)}]"
    for parameter, state in optimizer.state.items():
        yield names.get(id(parameter), "state"), state
