"""Noting what a program writes to tensors and containers, and writing the old values back."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from numguard._torch import for_tracing as internals
from numguard._torch import for_training, seams
from numguard.tracing.record.operators import known_operators, learn_operator, tensors_in
from numguard.training.guard.good_copies import overwrite
from numguard.training.replay.items import refill

_CONTAINERS = dict, list, set, collections.deque
_DEEPEST = 3
_WIDEST = 1024  # a longer container is put back too, but not the containers in it


class TensorWrites(internals.DispatchMode):
    """A dispatch mode that copies a tensor to the host before its first in-place write.

    A tensor that was made under the mode is left alone, since nothing earlier can depend on it.
    """

    def __init__(self, is_over: Callable[[], bool]) -> None:
        """`is_over` is asked before each op. Once it is true, ops just pass through."""
        super().__init__()
        self._is_over = is_over
        self._new_storages: set[int] = set()
        # `deepcopy` and `torch.load` get a storage with no op, and then `set_` a tensor to it.
        self._set_to_storages: dict[int, Tensor] = {}
        self._undoing: dict[Any, Callable[[], None]] = {}  # by what was written, oldest first

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs = known_operators.get(id(op)) or learn_operator(op), kwargs or {}
        if operator.aten_name == "set_":
            self._set_to_storages[id(args[0])] = args[0]
        if self._is_over() or operator.writes_nothing:
            return operator.call(*args, **kwargs)
        if operator.is_composite:
            return internals.run_parts(self, op, args, kwargs)
        for target in map(internals.unwrap, operator.targets(args, kwargs)):
            if target is not None:
                self._keep(target)
        # `torch.tensor` and `from_numpy` come as an op that returns its own argument.
        operands = [] if operator.is_import else tensors_in([args, [*kwargs.values()]])
        given = set(map(_storage_of, operands))
        result = operator.call(*args, **kwargs)
        self._new_storages.update(set(map(_storage_of, tensors_in(result))) - given)
        return result

    def data_assignments(self) -> seams.Seam:
        """While it is entered, `tensor.data = values`, which is no op, is noted too."""
        data: Any = Tensor.data

        def assign(tensor: Tensor, values: Tensor) -> None:
            if not self._is_over() and self._is_old(tensor):
                before = data.__get__(tensor)
                self._undoing.setdefault(id(tensor), lambda: data.__set__(tensor, before))
            data.__set__(tensor, values)

        return seams.replaced(Tensor, "data", property(data.__get__, assign))

    def undo(self) -> None:
        undoing, self._undoing = self._undoing, {}
        with internals.unobserved():
            for each in reversed(undoing.values()):
                each()

    def _is_old(self, tensor: Tensor) -> bool:
        return (storage := _storage_of(tensor)) != 0 and storage not in self._new_storages

    def _keep(self, target: Tensor) -> None:
        if not self._is_old(target) or id(target) in self._set_to_storages:
            return
        key = _storage_of(target), target.storage_offset(), target.shape, target.stride()
        if key in self._undoing:
            return
        with internals.unobserved():
            # Through `.data`, so that autograd does not count the undoing as a write.
            view, size = target.data, target.untyped_storage().nbytes()
            before = view.to("cpu", copy=True)

        def write_back() -> None:
            if view.untyped_storage().nbytes() >= size:  # FSDP frees what it has gathered
                overwrite(view, before)

        self._undoing[key] = write_back


class Contents:
    """What some dicts hold now, and the containers in them, to be put back later."""

    def __init__(self, roots: Iterable[Any], but_not: Iterable[Any] = ()) -> None:
        self._copies: list[tuple[Any, Any]] = []
        seen, pending = set(map(id, but_not)), [(each, 0) for each in roots]
        for container, depth in pending:
            if isinstance(container, _CONTAINERS) and id(container) not in seen:
                seen.add(id(container))
                copy: Any = dict(container) if isinstance(container, dict) else list(container)
                self._copies.append((container, copy))
                if depth < _DEEPEST and len(copy) <= _WIDEST:
                    members = copy.values() if isinstance(copy, dict) else copy
                    pending += [(each, depth + 1) for each in members]

    def put_back(self) -> None:
        for container, copy in self._copies:
            refill(container, copy)


def _storage_of(tensor: Tensor) -> int:
    """0 for a tensor with no numbers of its own to copy."""
    inner = internals.unwrap(tensor)
    if inner is None or inner.layout is not torch.strided or inner.is_nested or inner.is_meta:
        return 0
    return for_training.storage_id(inner) if internals.has_memory(inner) else 0
