"""The dispatch mode: it sends each op to the parts of a trace that need to know of it.

The extension takes the ops that only need a scan: see csrc/bindings/watch.cpp.
"""

from __future__ import annotations

import functools
import os
import threading
import types
from typing import Any, NamedTuple

import torch
from torch import Tensor

from numguard._core import gateway
from numguard._torch import for_tracing as internals
from numguard._torch import seams
from numguard.reference.finite import has_floats
from numguard.tracing.capture.event_builder import EventBuilder
from numguard.tracing.capture.scanner import Scanner, Seen
from numguard.tracing.explain.walk_back import WalkBack
from numguard.tracing.harm.casts import Casts
from numguard.tracing.harm.checks import Checks
from numguard.tracing.harm.escapes import Escapes
from numguard.tracing.harm.failures import Failures
from numguard.tracing.harm.findings import Findings
from numguard.tracing.harm.passes import Passes
from numguard.tracing.origin import kind_of
from numguard.tracing.record import stacks
from numguard.tracing.record.elements import is_plain
from numguard.tracing.record.history import History
from numguard.tracing.record.models import Models, State
from numguard.tracing.record.operators import (
    ALLOCATES,
    ANY,
    NEEDS_CARE,
    Args,
    Kwargs,
    Operator,
    known_operators,
    learn_operator,
    tensors_in,
)
from numguard.tracing.record.sites import Sites

DEFAULT_MEMORY_LIMIT = 2**30


class Settings(NamedTuple):
    outputs: bool = False
    memory_limit: int = DEFAULT_MEMORY_LIMIT
    has_scaler: bool = False
    finds_models: bool = False  # and loss scalers, by itself
    first_step: int = 0

    def is_scaling(self) -> bool:
        return self.has_scaler or (self.finds_models and stacks.saw_scaler)


class Recorder(internals.DispatchMode):
    def __init__(self, settings: Settings, findings: Findings) -> None:
        super().__init__()
        self.findings = findings
        self.is_paused, self.thread = False, threading.get_ident()
        self.models = models = Models(watch_all=settings.finds_models)
        self.sites = sites = Sites(settings.first_step, seams.running_module())
        self.walk_back = WalkBack(models, findings.harms)
        self.history = history = History(settings.memory_limit, self.walk_back.summarise)
        self.checks = checks = Checks(models, history, self.walk_back, findings)
        self.builder = EventBuilder(sites, history, settings.is_scaling)
        self.scanner = scanner = Scanner(
            sites, history, self.builder, checks.check_write, settings.memory_limit
        )
        self.count = count = _Count(self._new_watch())
        self.escapes = Escapes(checks, findings, settings.outputs, count)
        self.casts = Casts(sites, checks, self.escapes)
        self.failures = Failures(models, sites, history, scanner.sift, checks, self.escapes)
        self.passes = Passes(models, sites, history, scanner.sift, checks, self.casts)

    def __enter__(self) -> Recorder:
        handler = self.count.watch.handler() if self.count.watch else Recorder.dispatch
        self.__torch_dispatch__ = types.MethodType(handler, self)  # type: ignore[method-assign]
        return super().__enter__()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        del self.__torch_dispatch__
        self.sites.forget_nodes()
        self.scanner.backlog.entries.clear()
        self.escapes.forget_sightings()

    def pause(self, is_paused: bool = True) -> None:
        self.is_paused = is_paused
        self.attend()

    def attend(self) -> None:
        """Tell the extension which ops to leave to Python now."""
        everything = self.is_paused or bool(self.casts)
        allocations = self.sites.scope.function is not None
        self.sites.attention = NEEDS_CARE | ANY * everything | ALLOCATES * allocations

    def watch(self, states: list[State]) -> None:
        """Note what is bad in parameters and buffers that are new. It must be `unobserved`."""

        def note(seen: Seen) -> None:
            self.models.note_bad_from_the_start(states[seen.place], seen.operand.values)

        self.scanner.look([state.values for state in states], note, first=True)

    def dispatch(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return func(*args, **kwargs)
        self.sites.note_new_nodes()
        operator = known_operators.get(id(func)) or learn_operator(func)
        if types and any(map(internals.is_wrapper_class, types)) and operator.arguments:
            return NotImplemented  # the wrapper runs, and its ops on plain tensors come here
        if operator.writes_nothing:
            if operator.reshapes_in_place:
                self.scanner.backlog.note_reshape(args[0])
            return operator.call(*args, **kwargs)
        if operator.is_composite and any(map(_may_index, tensors_in(args))):
            return internals.run_parts(self, func, args, kwargs)
        self.count.in_python += 1
        try:
            if self.casts:
                run = functools.partial(self._run, operator, args, kwargs)
                return self.casts.around(run, operator, args, kwargs)
            return self._run(operator, args, kwargs)
        except Exception as error:
            return self.recover(error, operator, args, kwargs)
        finally:
            if self.sites.attention & ANY or operator.is_cast:
                self.attend()

    def recover(self, error: Exception, operator: Operator, args: Args, kwargs: Any) -> Any:
        """An op has raised. If the backlog had the memory that it lacked, it runs again."""
        kwargs = kwargs or {}
        try:
            is_short = isinstance(error, torch.OutOfMemoryError) and self.scanner.backlog.entries
            if is_short and not operator.writes_in_place:
                self.scanner.catch_up()
                return self.dispatch(operator.op, (), args, kwargs)
            self.failures.note(error, operator, args, kwargs)
            raise error
        finally:
            del error  # its traceback holds this frame

    def examine(self, operator: Operator, args: Args, kwargs: Kwargs | None, result: Any) -> None:
        """For a result that the extension found bad, or could not read."""
        self.scanner.examine(operator, args, kwargs or {}, result)
        if isinstance(result, (float, complex)):
            self._note_number(args, result)

    def catch_up(self) -> None:
        self.scanner.catch_up()

    def note_escape(self, tensor: Tensor, what: str) -> None:
        """The program is reading the tensor's numbers, so it waits for a GPU in any case."""
        if self.sites.scope.function is not None:  # on their way to a kernel
            return
        with internals.unobserved():
            self.casts.note_escape(tensor, what)
            if has_floats(tensor) and self.scanner.bad_among([tensor]):
                self.escapes.note(self.history.snapshot(tensor), what, self.sites.here())

    def _run(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        rule = operator.rule
        if rule and self._is_users_call() and (violation := rule.violation(args, kwargs)):
            raise self.failures.refusal(operator, violation)
        if operator.is_collective:
            return self._run_collective(operator, args, kwargs)
        self._look_at_operands(operator, args, kwargs)
        result = self.scanner.run(operator, args, kwargs)
        if operator.is_cast:
            self._follow_cast(args[1] if operator.written else args[0], result)
        elif operator.name.startswith("linalg_"):
            self.failures.note_status(operator, args, result)
        elif isinstance(result, (float, complex)):
            self._note_number(args, result)
        if operator.traits & ALLOCATES and (function := self.sites.scope.function):
            function.allocated.update(x.untyped_storage() for x in [result] if is_plain(x))
        return result

    def _is_users_call(self) -> bool:
        """False in the backward of one of torch's ops, whose indices its forward had checked."""
        node = internals.running_node() if self.sites.in_backward else None
        return (
            node is None
            or bool(stacks.stack_here().inside_engine.user_frames)
            or (internals.is_python_node(node))
        )

    def _look_at_operands(self, operator: Operator, args: Args, kwargs: Kwargs) -> None:
        label = ""
        if operator.is_sampler:
            tensors = [args[1]]
        elif operator.spoiled_by or (operator.is_test and all(each is args[0] for each in args)):
            tensors = [args[0]]
        elif operator.is_repairing:
            tensors = tensors_in(args)
            label = operator.argument(operator.arguments.index("label"), args, kwargs)
        else:
            return
        with internals.unobserved():
            self.scanner.look(tensors, functools.partial(self._note_bad_operand, operator, label))

    def _note_bad_operand(self, operator: Operator, label: str, seen: Seen) -> None:
        operand, reader = seen.operand, seen.reader
        if operator.is_sampler:
            self.checks.require_finite(operand, "the sampling grid of grid_sample", reader)
        elif operator.spoiled_by:
            self.escapes.note(operand, operator.name, reader, operator.spoiled_by)
        elif operator.is_test:
            self.escapes.note_sighting(operand, "a test for NaN or inf", reader)
        else:
            self.checks.note_swallowed(label, operand, reader)

    def _note_number(self, args: Args, number: complex) -> None:
        if kind_of(number) and args and isinstance(args[0], Tensor):
            self.note_escape(args[0], "item()")

    def _follow_cast(self, source: Any, result: Tensor) -> None:
        is_lossy = isinstance(source, Tensor) and has_floats(source) and not has_floats(result)
        if is_lossy and result.dtype is not torch.bool:
            with internals.unobserved():
                if self.scanner.bad_among([source]):
                    self.casts.begin(result, self.history.snapshot(source))

    def _run_collective(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        with internals.unobserved():
            sent = list(map(self.history.snapshot, self.scanner.sift(tensors_in(args))))
        result = operator.op(*args, **kwargs)
        with internals.unobserved():
            self.builder.record_collective(operator, sent, operator.outputs(args, kwargs, result))
        return result

    def _new_watch(self) -> Any:
        if self.scanner.ring is None:
            return None
        given = types.SimpleNamespace(
            sites=self.sites,
            backlog=self.scanner.backlog.entries,
            ring=self.scanner.ring,
            learn=learn_operator,
            read_stack=stacks.read_stack,
            next_node_number=internals.next_node_number,
            running_node=internals.running_node,
        )
        return gateway.call("Watch", given)


class _Count:
    """How many ops that write numbers a trace has seen."""

    def __init__(self, watch: Any) -> None:
        self.watch, self.in_python = watch, 0

    def __call__(self) -> int:
        return self.in_python + (self.watch.ops if self.watch else 0)


def recorders() -> list[Recorder]:
    """Those of this thread, outermost first. There are none inside an op, or when unobserved."""
    modes = internals.active_modes()
    return [mode for mode in modes if type(mode) is Recorder and not mode.is_paused]


def drop_inherited() -> None:
    """For a forked child that never returns to the blocks that its parent was in."""
    internals.restore_modes([each for each in internals.drop_modes() if type(each) is not Recorder])


def _may_index(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.int32, torch.uint8)


def _pause_in_child() -> None:
    """Nobody would read its findings, and it must not touch its parent's GPU."""
    for recorder in recorders():
        recorder.pause()


os.register_at_fork(after_in_child=_pause_in_child)
