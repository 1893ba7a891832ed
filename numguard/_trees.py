"""Finding everything that can hold a NaN inside nested Python data, and naming it on demand."""

from __future__ import annotations

import dataclasses
import enum
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence, Set
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch

from numguard._core.arrays import Leaf
from numguard._torch import for_ops as internals

DEEPEST = 1000
# What DistributedDataParallel, torch.compile, activation checkpointing and FSDP add to a name.
WRAPPER_PARTS = frozenset(
    {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
)
_LAZY = (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)  # no values yet
_NUMBERS = (float, complex, np.inexact)
_NO_FLOATS = (str, bytes, bytearray, int, range, os.PathLike, np.generic, torch.dtype, torch.device)


class Path:
    """The way to an item. As text it is a name such as `fc.weight.grad` or `rays[2]`."""

    def __init__(self, parent: Path | None, key: Any) -> None:
        self.parent, self.key = parent, key
        self.depth: int = 0 if parent is None else parent.depth + 1

    def __str__(self) -> str:
        keys, path = [], self
        while path.parent is not None:
            keys.append(path.key)
            path = path.parent
        return spell(keys[::-1]) or path.key


def spell(keys: Sequence[Any]) -> str:
    name = ""
    for key in keys:
        if isinstance(key, str):
            name += f".{key}" if name and key else key
        elif isinstance(key, torch.Tensor):  # as in `optimizer.state`
            name += f"[tensor {tuple(key.shape)}]"
        else:
            name += repr(key) if isinstance(key, list) else f"[{key!r}]"
    return name


def without_wrappers(name: str) -> str:
    """`module.encoder._orig_mod.weight` becomes `encoder.weight`."""
    *path, leaf = name.split(".")
    return ".".join([*(part for part in path if part not in WRAPPER_PARTS), leaf])


class NamePatterns:
    """An `ignore` argument: exact names, prefixes that end at a `.` or `[`, and `*` wildcards."""

    def __init__(self, patterns: str | Iterable[str], argument: str = "ignore") -> None:
        listed = [patterns] if isinstance(patterns, str) else list(patterns)
        for pattern in listed:
            if not isinstance(pattern, str):
                raise TypeError(f"{argument} must list names, but holds {pattern!r}")
        # In a name a bracket is an index, not the start of a character class.
        literal = [without_wrappers(pattern).replace("[", "[[]") for pattern in listed]
        self._globs = [glob + tail for glob in literal for tail in ("", ".*", "[[]*")]

    def __contains__(self, name: str) -> bool:
        return any(fnmatchcase(without_wrappers(name), glob) for glob in self._globs)


class Walk:
    """The leaves of `root` in order. A container that is met twice is looked into once."""

    def __init__(
        self, root: Any, on_unknown: Callable[[str, Any], None] | None = None, root_name: str = ""
    ) -> None:
        self.paths: list[Path] = []
        self.leaves: list[Leaf] = []
        self.holds_model_state = False
        self._on_unknown = on_unknown
        seen: dict[int, Any] = {}  # the values keep each id from being used again
        pending = [(Path(None, root_name), root)]
        while pending:
            path, item = pending.pop()
            if isinstance(item, (torch.Tensor, *_NUMBERS)) or (
                isinstance(item, np.ndarray) and item.dtype.kind not in "OV"
            ):
                if not isinstance(item, _LAZY) and (
                    not isinstance(item, np.ndarray) or item.dtype.kind in "fc"
                ):
                    self.paths.append(path)
                    self.leaves.append(item)
            elif item is None or (isinstance(item, _NO_FLOATS) and not isinstance(item, np.void)):
                pass
            elif _is_new(item, seen):
                if path.depth >= DEEPEST:
                    raise ValueError(
                        f"cannot look for NaN in containers that are nested over {DEEPEST} deep"
                    )
                pending += [(Path(path, key), child) for key, child in self._children(path, item)][
                    ::-1
                ]

    def _children(self, path: Path, item: Any) -> list[tuple[Any, Any]]:
        if isinstance(item, (torch.nn.Module, torch.optim.Optimizer)):
            self.holds_model_state = True
            return list(_module(item) if isinstance(item, torch.nn.Module) else _optimizer(item))
        if isinstance(item, Mapping):
            return list(item.items())
        if isinstance(item, tuple) and hasattr(item, "_fields"):
            return [(key, getattr(item, key)) for key in item._fields]
        if isinstance(item, (Sequence, Iterator, Set, MappingView)):
            return [_entry(place, value) for place, value in enumerate(item)]  # type: ignore[arg-type]
        if isinstance(item, (np.ndarray, np.void)) and item.dtype.names:
            return [(key, item[key]) for key in item.dtype.names]
        if isinstance(item, np.ndarray) and item.dtype.kind == "O":
            return [(list(index), value) for index, value in np.ndenumerate(item)]
        if isinstance(item, enum.Enum):
            return [("", item.value)]
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            return [
                (field.name, getattr(item, field.name, None)) for field in dataclasses.fields(item)
            ]
        if self._on_unknown is None:
            raise TypeError(
                f"cannot look for NaN in {path if path.depth else 'the argument'}, which is a "
                f"{type(item).__qualname__}. Pass its tensors, or leave it out."
            )
        self._on_unknown(str(path), item)
        return []


def named_leaves(
    root: Any, on_unknown: Callable[[str, Any], None] | None = None
) -> list[tuple[str, Leaf]]:
    """Each tensor, float array and float in `root`. Other objects go to `on_unknown`, or raise."""
    walk = Walk(root, on_unknown)
    return list(zip(map(str, walk.paths), walk.leaves, strict=True))


def _is_new(item: Any, seen: dict[int, Any]) -> bool:
    if internals.is_compiling():  # which has no id for what it has built itself
        key, is_new = len(seen), not any(item is other for other in seen.values())
    else:
        key, is_new = id(item), id(item) not in seen
    seen[key] = item
    return is_new


def _entry(place: int, value: Any) -> tuple[Any, Any]:
    is_named = type(value) is tuple and len(value) == 2 and isinstance(value[0], str)
    return value if is_named else (place, value)  # as from `named_parameters()`


def _module(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    for name, parameter in module.named_parameters():
        yield name, parameter
        yield f"{name}.grad", parameter.grad
    yield from module.named_buffers()


def _optimizer(optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, Any]]:
    names: dict[int, str] = {}
    for group in optimizer.param_groups:
        for place, parameter in enumerate(group["params"]):
            named = "param_names" in group
            names[id(parameter)] = group["param_names"][place] if named else f"state[{len(names)}]"
    for parameter, state in optimizer.state.items():
        yield names.get(id(parameter), "state"), state
