"""The dispatch mode: it scans what every op writes, and does more only when that is bad."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from numguard._core.messages import dtype_name
from numguard._torch import for_tracing as internals
from numguard._torch.for_tracing import next_node_number
from numguard.errors import NonFiniteError
from numguard.ops.finite.check import is_clean
from numguard.reference.finite import has_floats
from numguard.tracing.blame import looks_like_a_mask
from numguard.tracing.elements import Geometry, kind_of, numbers_of
from numguard.tracing.events import Event, Operand
from numguard.tracing.history import History
from numguard.tracing.judge import Judge
from numguard.tracing.operators import (
    Args,
    Kwargs,
    Operator,
    known_operators,
    learn_operator,
    map_call,
    tensors_in,
    with_results,
)
from numguard.tracing.overflow import forgive
from numguard.tracing.sites import Context, Sites

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_NO_KWARGS: dict[str, Any] = {}
_Copies = dict[tuple[int, Geometry], Operand]

_forks = 0


class Recorder(internals.DispatchMode):
    def __init__(
        self, sites: Sites, history: History, judge: Judge, is_scaling: Callable[[], bool]
    ) -> None:
        super().__init__()
        self._sites, self._history, self.judge = sites, history, judge
        self._is_scaling = is_scaling
        self._forks = _forks

    @property
    def is_at_home(self) -> bool:
        """False in a forked child, such as a loader's worker, whose findings nobody would read."""
        return self._forks == _forks

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or _NO_KWARGS
        if self._forks != _forks:
            return func(*args, **kwargs)
        if next_node_number() > self._sites.next_node:
            self._sites.note_new_nodes()
        operator = known_operators.get(id(func)) or learn_operator(func)
        if types and any(map(internals.is_wrapper_class, types)) and operator.arguments:
            return NotImplemented  # the wrapper runs, and its ops on plain tensors come here
        if operator.writes_nothing:
            return func(*args, **kwargs)
        if not operator.is_ordinary:
            return self._run_with_care(operator, args, kwargs)
        result = func(*args, **kwargs)
        if not _is_finite(result):
            self._record(operator, args, kwargs, result, {})
        return result

    def _run_with_care(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        if operator.is_guard:
            return self._run_guard(operator, args, kwargs)
        if operator.is_collective:
            return self._run_collective(operator, args, kwargs)
        if operator.is_sampler:
            self._require_finite(args[1], "the sampling grid of grid_sample")
        result = self._run_in_place(operator, args, kwargs)
        if operator.is_cast and not has_floats(result) and result.dtype is not torch.bool:
            source = args[1] if operator.written else args[0]
            self._require_finite(source, f"a cast to {dtype_name(result.dtype)}")
        return result

    def _run_in_place(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        before: _Copies = {}
        targets = operator.targets(args, kwargs)
        for tensor in targets:
            if operator.is_singular_in_place or (
                operator.reads(tensor, args) and not _is_finite(tensor)
            ):
                with internals.unobserved():
                    if (values := numbers_of(tensor)) is not None:
                        before[_identity(values)] = self._history.copy_of(tensor)
        result = operator.op(*args, **kwargs)
        outputs = with_results(targets, result)
        if operator.written and torch.is_grad_enabled() and _rebases_a_view(outputs, args):
            self._sites.note_write_to_view(operator.name)
        if not _is_finite(outputs):
            self._record(operator, args, kwargs, result, before)
        elif before or (operator.only_overwrites and self._history):
            for values in map(numbers_of, outputs):
                if values is not None:
                    self._history.overwrite(values)
        return result

    def _run_guard(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        try:
            result = self._run_in_place(operator, args, kwargs)
        except NonFiniteError as error:
            with internals.unobserved():
                self.judge.explain_error(error, tensors_in(args))
            raise
        if operator.is_repairing and not _is_finite(args):
            label = operator.argument(operator.arguments.index("label"), args, kwargs)
            with internals.unobserved():
                self.judge.note_swallowed(label, tensors_in(args))
        return result

    def _run_collective(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        # Its results arrive later, so they are recorded unread, in case they turn out bad.
        with internals.unobserved():
            sent = [
                self._history.copy_of(each) for each in tensors_in(args) if not _is_finite(each)
            ]
        result = operator.op(*args, **kwargs)
        with internals.unobserved():
            context = self._sites.context(operator.name)._replace(op=operator.name)
            event = Event(operator, context, [], {}, sent)
            received = enumerate(map(numbers_of, operator.outputs(args, kwargs, result)))
            self._add(event, {output: each for output, each in received if each is not None})
        return result

    def _require_finite(self, tensor: Any, what: str) -> None:
        if not _is_finite(tensor):
            with internals.unobserved():
                self.judge.require_finite(tensor, lambda: what)

    def _record(
        self, operator: Operator, args: Args, kwargs: Kwargs, result: Any, before: _Copies
    ) -> None:
        context = self._sites.context(operator.name)
        written = []
        with internals.unobserved():
            for each_args, each_result in operator.separate_calls(args, result):
                written += self._record_call(
                    operator, context, each_args, kwargs, each_result, before
                )
            for values in written:
                self.judge.check_write(values)

    def _record_call(
        self,
        operator: Operator,
        context: Context,
        args: Args,
        kwargs: Kwargs,
        result: Any,
        before: _Copies,
    ) -> list[Tensor]:
        """Returns the tensors in which it left bad values in place."""
        targets = [numbers_of(each) for each in operator.targets(args, kwargs)]
        given = map(numbers_of, tensors_in([args, list(kwargs.values())]))
        storages = {id(each.untyped_storage()) for each in given if each is not None}
        bad = {}
        for output, values in enumerate(map(numbers_of, operator.outputs(args, kwargs, result))):
            if values is None or is_clean(values):
                continue
            is_view = output >= len(targets) and id(values.untyped_storage()) in storages
            if operator.is_import or not is_view:
                bad[output] = values
        if not bad or (operator.is_cast and targets and self._is_delivery(bad[0], args[1])):
            return []
        if operator.is_uninitialised or operator.is_import:
            event = Event(operator, context, [], {}, [])
            event.is_constant = operator.is_import and _is_literal(bad[0])
        else:
            lost = {_identity(each) for each in targets if each is not None}
            event = self._event_with_copies(operator, context, args, kwargs, before, lost)
        self._add(event, bad)
        return [values for output, values in bad.items() if output < len(targets)]

    def _is_delivery(self, target: Tensor, source: Tensor) -> bool:
        """Whether a copy merely ends a collective, from a buffer of the back end's own."""
        pending, values = self._history.latest_event(target), numbers_of(source)
        if pending is None or not pending.operator.is_collective or values is None:
            return False
        return self._history.latest_event(values) is None

    def _event_with_copies(
        self,
        operator: Operator,
        context: Context,
        args: Args,
        kwargs: Kwargs,
        before: _Copies,
        overwritten: set[tuple[int, Geometry]],
    ) -> Event:
        operands: list[Operand] = []
        literals: list[complex] = []

        def copy(value: Any) -> Any:
            if isinstance(value, (float, complex)):
                literals.append(value)
            if not isinstance(value, Tensor):
                return value
            values = numbers_of(value)
            identity = None if values is None else _identity(values)
            if identity in before:
                operand = before[identity]
            elif identity in overwritten:
                operand = Operand(Operand(value.detach()).healed(), is_lost=True)
            else:
                operand = self._history.copy_of(value)
            if operand not in operands:
                operands.append(operand)
            return operand

        event = Event(operator, context, *map_call(copy, args, kwargs), operands)
        event.is_constant = any(map(kind_of, literals))
        return event

    def _add(self, event: Event, outputs: dict[int, Tensor]) -> None:
        if self._is_scaling():
            forgive(event, outputs)
        self._history.add(event, outputs)


def _is_finite(value: Any) -> bool:
    if type(value) in _PLAIN_TYPES:
        return is_clean(value)
    if isinstance(value, (tuple, list)):
        return all(map(_is_finite, value))
    if not isinstance(value, Tensor):
        return True
    with internals.unobserved():
        values = numbers_of(value)
        return values is None or is_clean(values)


def _is_literal(values: Tensor) -> bool:
    """Whether numbers from outside torch are a constant in the code, rather than data."""
    return values.dim() == 0 or looks_like_a_mask(values)


def _identity(values: Tensor) -> tuple[int, Geometry]:
    return id(values.untyped_storage()), Geometry.of(values)


def _rebases_a_view(outputs: list[Tensor], args: Args) -> bool:
    if not outputs or internals.base_of(outputs[0]) is None or not has_floats(outputs[0]):
        return False
    return any(tensor.requires_grad for tensor in tensors_in(args))


def _note_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
