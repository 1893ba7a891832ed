"""The random number generators that a step may draw from."""

from __future__ import annotations

import contextlib
import inspect
import random
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from numguard._core import gateway
from numguard._torch import for_training as internals

States = dict[str, Any]
_KINDS = random.Random, np.random.RandomState, np.random.Generator, torch.Generator


class Generators:
    """The global ones of Python, NumPy and torch, and the program's `own` ones by name."""

    def __init__(self, own: Mapping[str, Any] | None = None) -> None:
        self._by_name = {f"own {name}": each for name, each in (own or {}).items()}
        self._by_name.update(python=random, numpy=np.random, torch=torch.default_generator)

    def save(self, only_torchs: bool = False) -> States:
        return {
            name: _state_of(each)
            for name, each in self._all().items()
            if not only_torchs or type(each) is torch.Generator
        }

    def restore(self, states: States) -> None:
        for name, generator in self._all().items():
            if name in states:
                _set_state(generator, states[name])

    def _all(self) -> dict[str, Any]:
        if not torch.cuda.is_initialized():
            return self._by_name
        # A process with one GPU can then take up what any rank has saved.
        current = torch.cuda.current_device()
        gpus = enumerate(torch.cuda.default_generators)
        named = {"cuda" if index == current else f"cuda:{index}": each for index, each in gpus}
        return self._by_name | named


def are_equal(one: Any, other: Any) -> bool:
    """For two results of `Generators.save`: whether nothing was drawn between them."""
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(are_equal(one[x], other[x]) for x in one)
    return np.array_equal(one, other) if hasattr(one, "shape") else one == other


def within_reach(frame: types.FrameType | None, model: nn.Module | None) -> dict[str, Any]:
    """Those in the frame's variables, in their attributes, and in the model's modules."""
    variables = {} if frame is None else {**frame.f_globals, **locals_of(frame)}
    modules = internals.all_modules(model) if model is not None else []
    owners = {**variables, **{f"module {place}": each for place, each in enumerate(modules)}}
    inner = [(f"{name}.{key}", each) for name in owners for key, each in _members(owners[name])]
    found = [(name, each) for name, each in (*variables.items(), *inner) if type(each) in _KINDS]
    return dict({id(each): (name, each) for name, each in reversed(found)}.values())


def locals_of(frame: types.FrameType) -> dict[str, Any]:
    """A copy. Before Python 3.13, `f_locals` would change the dict that `locals()` gave."""
    if gateway.extension is not None and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return dict(gateway.extension.frame_variables(frame))
    return dict(frame.f_locals)


def _members(owner: Any) -> Iterator[tuple[str, Any]]:
    if not issubclass(type(owner), (type, types.ModuleType)):
        with contextlib.suppress(AttributeError):  # asked so that no proxy wakes up
            attributes = list(object.__getattribute__(owner, "__dict__").items())
            yield from (each for each in attributes if type(each[1]) in _KINDS)


def _state_of(generator: Any) -> Any:
    if type(generator) is torch.Generator:
        return generator.get_state()
    if generator is random or type(generator) is random.Random:
        return generator.getstate()
    if type(generator) is np.random.Generator:
        return generator.bit_generator.state
    return generator.get_state(legacy=False)


def _set_state(generator: Any, state: Any) -> None:
    if generator is random or type(generator) is random.Random:
        generator.setstate(state)
    elif type(generator) is np.random.Generator:
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
