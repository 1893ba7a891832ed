"""A copy in host memory of weights, buffers and optimizer state, to go back to."""

from __future__ import annotations

import collections
import copy
import numbers
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from numguard._core.arrays import dense_values
from numguard._torch import for_training as internals
from numguard._torch.for_ops import is_dtensor
from numguard.optimizer_state.parameters import parameters_of
from numguard.training.guard.good_copies import overwrite
from numguard.training.guard.wrappers import state_of, with_inner

_SEQUENCES = list, tuple, collections.deque
_LAYOUT = "params", "param_names"
_DATA = Tensor, numbers.Number, torch.Generator, type(None)
_LEFT = object()  # stands for an attribute that is not copied
SCHEDULED = "lr", "momentum", "betas", "weight_decay"


class _Values(NamedTuple):
    on_host: Tensor
    source: weakref.ref[Tensor]
    device: torch.device
    template: Any  # for a DTensor: its mesh and placements, shape and strides


class _Weight(NamedTuple):
    """Stands for a parameter in the state. It is weak, so that a pruned one is freed."""

    live: weakref.ref[Tensor]


class _Container(NamedTuple):
    kind: Any  # an empty one of the same kind
    members: list[tuple[Any, Any]]


class _Helper(NamedTuple):
    """An object with tensors of its own, as a preconditioner or a projector is."""

    live: Any
    contents: Any  # its attributes, or a generator's state


class StateCopy:
    """It holds nothing on a device, and each `take` writes into the memory of the last.

    Args:
        left_alone: the entries of `param_groups` that `restore` does not write.
    """

    def __init__(self, left_alone: Collection[str] = ()) -> None:
        self._left_alone = *_LAYOUT, *left_alone
        self._weights: list[_Values] = []
        self._trained: list[tuple[weakref.ref[Tensor], torch.Size]] = []
        self._buffers: list[tuple[weakref.ref[nn.Module], Any]] = []
        self._optimizers: list[tuple[weakref.ref[Optimizer], Any, list[Any], Any]] = []
        self._met: set[int] = set()  # the ids of what several may hold, and is copied once
        self._in_use: list[Tensor] = []
        self._spare: dict[Any, list[Tensor]] = {}

    def take(
        self, weights: Sequence[Tensor], modules: Sequence[nn.Module], outer: Sequence[Optimizer]
    ) -> None:
        self._weights, self._buffers, self._optimizers = [], [], []
        for memory in self._in_use:
            self._spare.setdefault((memory.shape, memory.dtype), []).append(memory)
        self._in_use, optimizers = [], with_inner(outer)
        trained = [parameter for each in outer for parameter in parameters_of(each)]
        self._trained = [(weakref.ref(each), each.shape) for each in trained]
        known = {id(each): each for each in (*weights, *trained) if _has_values(each)}
        self._weights = list(map(self._values, known.values()))
        for module in modules:
            if buffers := dict(internals.own_buffers(module).items()):
                self._buffers.append((weakref.ref(module), self._kept(buffers, ())))
        seen = set()  # a wrapper may share its state with the optimizer inside it
        self._met = {id(x) for each in optimizers for x in (each.param_groups, state_of(each))}
        for each in optimizers:
            state = None if id(state_of(each)) in seen else self._kept(state_of(each), known)
            seen.add(id(state_of(each)))
            groups = [self._kept(self._settings(group), known) for group in each.param_groups]
            own = {x: value for x, value in _attributes(each).items() if id(value) not in self._met}
            attributes = {x: self._kept(own[x], known) if x in own else _LEFT for x in vars(each)}
            self._optimizers.append((weakref.ref(each), state, groups, attributes))
        self._spare = {}

    def fits(self, outer: Sequence[Optimizer]) -> bool:
        """False once a parameter has been replaced or resized, as by pruning."""
        held = {id(each): each.shape for optimizer in outer for each in parameters_of(optimizer)}
        return all(held.get(id(live())) == shape for live, shape in self._trained)

    def weights(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each parameter that is still alive, and what it held."""
        for values in self._weights:
            if (live := values.source()) is not None:
                yield live, values.on_host

    def have_weights_moved(self) -> bool:
        return not all(_plain(live).cpu().equal(before) for live, before in self.weights())

    def restore(self) -> None:
        for live, before in self.weights():
            if _plain(live).shape == before.shape:
                # Unseen by autograd, since another optimizer's graph may hold this weight.
                overwrite(_plain(live).data, before)
        for module_reference, kept in self._buffers:
            if (module := module_reference()) is not None:
                buffers = internals.own_buffers(module)
                for key, each in kept.members:
                    buffers[key] = _restored(each, None)
        for reference, state, groups, attributes in self._optimizers:
            if (optimizer := reference()) is None:
                continue
            if state is not None:
                _restored(state, state_of(optimizer))
            for group, kept in zip(optimizer.param_groups, groups, strict=False):
                _replace(group, self._settings(group), kept)
            _restore_attributes(optimizer, attributes, len(groups) == len(optimizer.param_groups))

    def _settings(self, group: Mapping[str, Any]) -> dict[str, Any]:
        return {key: each for key, each in group.items() if key not in self._left_alone}

    def _kept(self, value: Any, weights: Collection[int]) -> Any:
        if isinstance(value, Tensor):
            if id(value) in weights:
                return _Weight(weakref.ref(value))
            return self._values(value) if _has_values(value) else value
        if isinstance(value, dict):
            keys = (_Weight(weakref.ref(x)) if isinstance(x, Tensor) else x for x in value)
            kept = (self._kept(each, weights) for each in value.values())
            empty = copy.copy(value)
            empty.clear()
            return _Container(empty, list(zip(keys, kept, strict=True)))
        if type(value) in _SEQUENCES:
            members = [(at, self._kept(each, weights)) for at, each in enumerate(value)]
            return _Container(value * 0, members)
        if isinstance(value, torch.Generator):
            return _Helper(value, value.get_state())
        if id(value) not in self._met and _is_helper(value):
            self._met.add(id(value))
            return _Helper(value, self._kept(vars(value), weights))
        return value

    def _values(self, tensor: Tensor) -> _Values:
        plain = _plain(tensor)
        if type(plain) is not Tensor or plain.layout is not torch.strided:
            return _Values(plain.to("cpu", copy=True), weakref.ref(tensor), plain.device, None)
        spare = self._spare.get((plain.shape, plain.dtype))
        with torch.inference_mode(False):
            on_host = spare.pop() if spare else torch.empty_like(plain, device="cpu")
        self._in_use.append(on_host.copy_(plain))
        sharded: Any = tensor
        template = is_dtensor(tensor) and (
            sharded.device_mesh, sharded.placements, tensor.shape, tensor.stride()
        )  # fmt: skip
        return _Values(on_host, weakref.ref(tensor), plain.device, template or None)


def _attributes(optimizer: Optimizer) -> dict[str, Any]:
    """Some optimizers keep counts, slow weights or their last loss outside `state`.

    Private flags, and all that is private to torch's classes, are caches and notes for others.
    """
    is_torchs = type(optimizer).__module__.startswith("torch.")
    return {
        name: value
        for name, value in vars(optimizer).items()
        if not (name.startswith("_") and (is_torchs or isinstance(value, bool)))
        if name != "defaults" and all(isinstance(x, _DATA) for x in _leaves(value))
    }


def _restore_attributes(optimizer: Optimizer, kept: dict[str, Any], has_same_groups: bool) -> None:
    """One that holds anything but data, now or then, stays as it is."""
    owner, present = vars(optimizer), _attributes(optimizer)
    for name in present.keys() - kept.keys():
        del owner[name]
    for name, each in kept.items():
        # A container may have a member for each group.
        may_misfit = isinstance(each, _Container) and not has_same_groups
        if each is not _LEFT and not may_misfit and (name in present or name not in owner):
            owner[name] = _restored(each, owner.get(name))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict) or type(value) in _SEQUENCES:
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    else:
        yield value


def _is_helper(value: Any) -> bool:
    if callable(value) or isinstance(value, Optimizer) or not hasattr(value, "__dict__"):
        return False
    return any(isinstance(each, Tensor) for each in _leaves(vars(value)))


def _has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or nn.parameter.is_lazy(tensor))


def _plain(tensor: Tensor) -> Tensor:
    return (dense_values(tensor) if is_dtensor(tensor) else tensor).detach()


def _replace(owner: dict[str, Any], present: dict[str, Any], kept: _Container) -> None:
    for name in present:
        del owner[name]
    owner.update(_restored(kept, present))


def _restored(kept: Any, live: Any) -> Any:
    """In the very tensors and containers that were copied, since others may hold those."""
    if isinstance(kept, _Weight):
        return kept.live()
    if isinstance(kept, _Values):
        return _restored_tensor(kept)
    if isinstance(kept, _Helper):
        if isinstance(kept.live, torch.Generator):
            kept.live.set_state(kept.contents)
        else:
            _restored(kept.contents, vars(kept.live))
        return kept.live
    if not isinstance(kept, _Container):
        return kept
    is_alike = type(live) is type(kept.kind)
    if isinstance(kept.kind, dict):
        target = live if is_alike else copy.copy(kept.kind)
        members = ((_restored(key, None), each) for key, each in kept.members)
        contents = {key: _restored(each, target.get(key)) for key, each in members}
        target.clear()
        target.update(contents)
        return target
    items = [_restored(each, None) for _, each in kept.members]
    if isinstance(kept.kind, tuple):
        return tuple(items)
    target = live if is_alike else copy.copy(kept.kind)
    target.clear()
    target.extend(items)
    return target


def _restored_tensor(kept: _Values) -> Tensor:
    before, live = kept.on_host, kept.source()
    if live is not None and live.layout is torch.strided:
        plain = _plain(live)
        if (plain.shape, plain.dtype) == (before.shape, before.dtype):
            overwrite(plain.data, before)
            return live
    values = before.to(kept.device, copy=True)
    if kept.template is None:
        return values
    from torch.distributed.tensor import DTensor

    mesh, placements, shape, stride = kept.template
    return DTensor.from_local(values, mesh, placements, shape=shape, stride=stride)
