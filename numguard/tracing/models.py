"""The modules that a trace knows: their names, and the parameters and buffers that it watches."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage, nn
from torch.nn.modules import module as module_hooks
from torch.utils.weak import WeakIdKeyDictionary

from numguard._torch import for_tracing as internals
from numguard.ops.finite.check import is_clean
from numguard.tracing.elements import first_of_each_kind, numbers_of


class State(NamedTuple):
    """One parameter or buffer."""

    module: nn.Module
    attribute: str
    values: Tensor
    is_buffer: bool


class Models:
    """Holds every module weakly, so that tracing keeps no model alive."""

    def __init__(self, given: Iterable[nn.Module], *, watch_all: bool) -> None:
        self._watch_all = watch_all
        # Each module whose name may head those of others, and whether the user named it.
        self._roots = WeakIdKeyDictionary()
        # The kinds of non-finite value that each parameter and buffer held when first seen.
        self._watched = WeakIdKeyDictionary()
        self._names = WeakIdKeyDictionary()
        self._by_storage: dict[int, list[tuple[weakref.ref[nn.Module], str]]] | None = None
        for model in given:
            self._roots[model] = True
            self._watch(model)

    @contextlib.contextmanager
    def following_changes(self) -> Iterator[None]:
        """Learn of parameters, buffers and submodules as they are assigned."""
        with (
            module_hooks.register_module_parameter_registration_hook(self._on_assignment),
            module_hooks.register_module_buffer_registration_hook(self._on_assignment),
            module_hooks.register_module_module_registration_hook(self._on_assignment),
        ):
            yield

    def meet(self, module: nn.Module) -> None:
        """Note a module that was called from outside any other."""
        if module not in self._roots:
            self._roots[module] = False
            self._names.clear()
            if self._watch_all:
                self._watch(module)

    def name_of(self, module: nn.Module) -> str:
        """Its dotted name in the outermost known model; the class name for that model itself."""
        return self._dotted_name(module) or type(module).__name__

    def name_of_state(self, state: State) -> str:
        return f"{self._dotted_name(state.module)}.{state.attribute}".lstrip(".")

    def name_of_parameter(self, tensor: Tensor) -> str | None:
        for root in self._outermost_first():
            for name, parameter in root.named_parameters():
                if parameter is tensor:
                    return name
        return None

    def held_from_the_start(self, state: State, kind: str) -> bool:
        return kind in self._watched[state.module].get(state.attribute, ())

    def all_state(self) -> Iterator[State]:
        for module in list(self._watched):
            yield from _own_state(module)

    def sharded_parameters(self) -> Iterator[Tensor]:
        """These are in no graph: they are given their gradients by hand, as backward ends."""
        for module in list(self._watched):
            for parameter in internals.own_parameters_and_buffers(module)[0].values():
                if internals.is_wrapper_class(type(parameter)):
                    yield parameter

    def state_in(self, storage: UntypedStorage) -> Iterator[State]:
        """The watched parameters and buffers that lie in this storage."""
        if self._by_storage is None:
            self._by_storage = {}
            for state in self.all_state():
                owners = self._by_storage.setdefault(id(state.values.untyped_storage()), [])
                owners.append((weakref.ref(state.module), state.attribute))
        for reference, attribute in self._by_storage.get(id(storage), ()):
            if (module := reference()) is not None:
                for state in _own_state(module):
                    if state.attribute == attribute and state.values.untyped_storage() is storage:
                        yield state

    def forget_storages(self) -> None:
        """`Module.to` and `tensor.data = ...` change storages without telling anyone."""
        self._by_storage = None

    def _dotted_name(self, module: nn.Module) -> str:
        if not self._names:
            for root in self._outermost_first():
                for name, member in root.named_modules():
                    self._names.setdefault(member, name)
        return self._names.get(module, "")

    def _outermost_first(self) -> list[nn.Module]:
        def rank(root: nn.Module) -> tuple[bool, int]:
            return self._roots[root], sum(1 for _ in root.modules())

        return sorted(self._roots, key=rank, reverse=True)

    def _watch(self, model: nn.Module) -> None:
        self.forget_storages()
        with internals.unobserved():
            for module in model.modules():
                if module not in self._watched:
                    states = _own_state(module)
                    self._watched[module] = {s.attribute: _kinds_in(s.values) for s in states}

    def _on_assignment(self, module: nn.Module, attribute: str, value: Any) -> None:
        if self._watch_all:
            self.meet(module)
        if module not in self._watched:
            return
        self.forget_storages()
        if isinstance(value, nn.Module):
            self._names.clear()
            self._watch(value)
        elif attribute not in self._watched[module]:
            with internals.unobserved():
                if (values := numbers_of(value)) is not None:
                    self._watched[module][attribute] = _kinds_in(values)


def _own_state(module: nn.Module) -> Iterator[State]:
    for is_buffer, members in enumerate(internals.own_parameters_and_buffers(module)):
        for attribute, tensor in list(members.items()):
            if (values := numbers_of(tensor)) is not None:
                yield State(module, attribute, values, bool(is_buffer))


def _kinds_in(values: Tensor) -> set[str]:
    return set() if is_clean(values) else set(first_of_each_kind(values))
