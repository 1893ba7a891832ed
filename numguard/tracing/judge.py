"""Deciding when a NaN or inf has done harm."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from numguard._core.messages import dtype_name
from numguard._torch import for_tracing as internals
from numguard.errors import NonFiniteError
from numguard.ops.finite.check import is_clean
from numguard.tracing import terminal
from numguard.tracing.ancestry import Lineage
from numguard.tracing.elements import first_of_each_kind, kind_of, numbers_of
from numguard.tracing.events import Event
from numguard.tracing.history import History
from numguard.tracing.lineage import Genealogist, most_to_blame
from numguard.tracing.models import Models, State
from numguard.tracing.origin import Origin, number, short_place
from numguard.tracing.overflow import forgiven_in
from numguard.tracing.sites import Sites

_MOST_SWALLOWED = 64


class Judge:
    """Its methods expect to be `unobserved`, except `around_backward`."""

    def __init__(
        self,
        models: Models,
        sites: Sites,
        history: History,
        genealogist: Genealogist,
        on_harm: Callable[[Origin], None],
    ) -> None:
        self._models, self._sites, self._history = models, sites, history
        self._genealogist = genealogist
        self._on_harm: Callable[[Origin], None] | None = on_harm
        self._acquitted: weakref.WeakSet[Event] = weakref.WeakSet()
        self._guards_seen: set[tuple[object, ...]] = set()
        self._leaves: list[weakref.ref[Tensor]] = []
        self.swallowed: list[Origin] = []

    @property
    def is_judging(self) -> bool:
        return self._on_harm is not None

    def stop_judging(self) -> None:
        """From now on it only answers questions."""
        self._on_harm = None

    def lineage(self, values: Tensor, position: int) -> Lineage:
        source = self._history.source(values)
        return self._genealogist.lineage(source, values, position, self._sites.here())

    def lineages(self, tensor: Any, *, forgiving: bool = False) -> list[Lineage]:
        """One for each kind of bad value in the tensor."""
        values = numbers_of(tensor)
        if values is None or is_clean(values):
            return []
        forgiven = forgiven_in(self._history.source(values), values.device) if forgiving else None
        found = first_of_each_kind(values, None if forgiven is None else ~forgiven)
        return [self.lineage(values, position) for position in found.values()]

    def require_finite(self, tensor: Any, what: Callable[[], str]) -> None:
        if self.is_judging and (lineages := self.lineages(tensor, forgiving=True)):
            self._convict(most_to_blame(lineages), what())

    def check_write(self, values: Tensor) -> None:
        """An op has just left bad values in `values`, in place."""
        for state in self._models.state_in(values.untyped_storage()):
            self._check_state(state, in_place=True)

    def check_all_state(self) -> None:
        """For parameters and buffers that were replaced, and not written in place."""
        if self._history:
            for state in self._models.all_state():
                self._check_state(state, in_place=False)

    def note_swallowed(self, guard: str, tensors: Iterable[Tensor]) -> None:
        """A `safe_*` op is about to read these. Each line is traced once for each kind of value."""
        for values in map(numbers_of, tensors):
            if values is None or len(self.swallowed) >= _MOST_SWALLOWED or is_clean(values):
                continue
            site = self._sites.here()
            for kind, position in first_of_each_kind(values).items():
                if (site.line, guard, kind) not in self._guards_seen:
                    self._guards_seen.add((site.line, guard, kind))
                    lineage = self.lineage(values, position)
                    if not lineage.is_mask:
                        note = ("ended in", f"{guard} at {short_place(*site.line)}")
                        notes = (*lineage.origin.notes, note)
                        self.swallowed.append(dataclasses.replace(lineage.origin, notes=notes))

    def explain_error(self, error: NonFiniteError, tensors: Iterable[Tensor]) -> None:
        """A guard has raised on these tensors: add where their first bad value came from."""
        lineages = next(filter(None, map(self.lineages, tensors)), None)
        if lineages and error.origin is None:
            error.origin = most_to_blame(lineages).origin
            advice_taken = "numguard.trace("
            lines = [line for line in str(error).splitlines() if advice_taken not in line]
            error.args = ("\n".join([*lines, str(error.origin)]),)
            terminal.color_uncaught_errors()

    def around_backward(
        self, run: Callable[[], Any], roots: Any, create_graph: bool, accumulates: bool
    ) -> Any:
        """Run a backward pass between checks of what goes in and what comes out."""
        # The roots and results of an inner pass, such as a checkpoint's, are only intermediates.
        is_outermost = not self._sites.in_backward
        if is_outermost:
            self._leaves.clear()
            with internals.unobserved():
                for root in roots if accumulates else ():
                    self.require_finite(root, lambda: "the root of backward()")
                self.check_all_state()
        with self._sites.backward_pass(create_graph):
            results = run()
        if accumulates and self.is_judging:
            # Weakly, so that an inner pass's stand-ins for its inputs are gone by the end.
            self._leaves += map(weakref.ref, _leaves_behind(roots))
        if is_outermost:
            with internals.unobserved():
                self._models.forget_storages()
                self._check_gradients(results or ())
                self._history.end_backward_pass()
        return results

    def _check_gradients(self, results: Iterable[Any]) -> None:
        for place, result in enumerate(results):
            self.require_finite(result, lambda: f"result {place} of autograd.grad()")  # noqa: B023
        for leaf in (*(each() for each in self._leaves), *self._models.sharded_parameters()):
            if leaf is not None:
                self.require_finite(leaf.grad, functools.partial(self._gradient_name, leaf))

    def _gradient_name(self, leaf: Tensor) -> str:
        unnamed = f"a {dtype_name(leaf.dtype)} {tuple(leaf.shape)} leaf"
        return f"the gradient of {self._models.name_of_parameter(leaf) or unnamed}"

    def _check_state(self, state: State, *, in_place: bool) -> None:
        event = self._history.latest_event(state.values)
        if not self.is_judging or event is None or (event in self._acquitted and not in_place):
            return
        self._acquitted.add(event)

        def is_meant(lineage: Lineage) -> bool:
            cause, kind = lineage.origin.cause, kind_of(lineage.origin.path[-1].value) or ""
            if lineage.is_mask or (cause == "uninitialised" and not in_place):
                return True
            was_computed = cause in ("singular", "overflow", "mask")
            return not was_computed and self._models.held_from_the_start(state, kind)

        if faults := [each for each in self.lineages(state.values) if not is_meant(each)]:
            noun = "buffer" if state.is_buffer else "parameter"
            self._convict(most_to_blame(faults), f"the {noun} {self._models.name_of_state(state)}")

    def _convict(self, lineage: Lineage, what: str) -> None:
        value = number(lineage.origin.path[-1].value)
        place = short_place(*self._sites.here().line)
        harm = f"{value} reached {what}" + (f", at {place}" if place else "")
        if self._on_harm is not None:
            self._on_harm(dataclasses.replace(lineage.origin, harm=harm))


def _leaves_behind(roots: Iterable[Any]) -> Iterator[Tensor]:
    """The leaves of a graph, nearest the roots first. A root is a tensor or a `GradientEdge`."""
    nodes = []
    for root in roots:
        node = root.grad_fn if isinstance(root, Tensor) else root.node
        if node is None:
            yield root
        else:
            nodes.append(node)
    seen = set(nodes)
    for node in nodes:
        behind = node.next_functions
        if not behind and isinstance(leaf := getattr(node, "variable", None), Tensor):
            yield leaf
        for each, _ in behind:
            if each is not None and each not in seen:
                seen.add(each)
                nodes.append(each)
