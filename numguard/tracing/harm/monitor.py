"""The one door to this folder: what a trace checks, and when."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from numguard._torch import for_tracing as internals
from numguard.tracing.harm.casts import Casts
from numguard.tracing.harm.checks import Checks
from numguard.tracing.harm.escapes import Escapes
from numguard.tracing.harm.failures import Failures, Sift
from numguard.tracing.record.events import Operand
from numguard.tracing.record.operators import Operator, tensors_in
from numguard.tracing.record.sites import Context

_ROOT = "the root of backward()"


class Monitor:
    """Checks the loss before a backward pass, the gradients after it, and the weights.

    Its parts take the other ways in which a bad value matters: it leaves torch (`escapes`), it is
    cast to an integer (`casts`), or something raises over it (`failures`).
    """

    def __init__(self, checks: Checks, sift: Sift, count_ops: Callable[[], int]) -> None:
        self.checks, self._sift = checks, sift
        self.escapes = Escapes(checks, count_ops)
        self.casts = Casts(checks, self.escapes)
        self.failures = Failures(checks, self.escapes, sift)
        self._leaves: list[weakref.ref[Tensor]] = []  # that the running pass gives gradients

    def around_backward(
        self, run: Callable[[], Any], roots: Any, create_graph: bool, accumulates: bool
    ) -> Any:
        self.escapes.forget_sightings()
        # The roots and results of an inner pass, such as a checkpoint's, are only intermediates.
        is_outermost = not self.checks.sites.in_backward
        if is_outermost:
            self._leaves.clear()  # of a pass that raised
            with internals.unobserved():
                self._check_roots(tensors_in(roots) if accumulates else [])
        with self.checks.sites.backward_pass(create_graph):
            results = run()
        if accumulates:
            # Weakly, so that an inner pass's stand-ins for its inputs are gone by the end.
            self._leaves += map(weakref.ref, internals.leaves_behind(roots))
        if is_outermost:
            with internals.unobserved():
                self.checks.models.forget_storages()
                self._check_gradients(results or ())
                self.checks.history.end_backward_pass()
            self._leaves.clear()  # torch refuses to swap a tensor that has a weak reference
        return results

    def note_hidden(self, op: Operator, label: str, operand: Operand, reader: Context) -> None:
        """An op has read a bad operand, and its result will not show it."""
        if op.is_sampler:
            self.checks.require_finite(operand, "the sampling grid of grid_sample", reader)
        elif op.spoiled_by:
            self.escapes.note(operand, op.name, reader, op.spoiled_by)
        elif op.is_test:
            self.escapes.note_sighting(operand, "a test for NaN or inf", reader)
        else:
            self.checks.note_swallowed(label, operand, reader)

    def _check_roots(self, roots: list[Tensor]) -> None:
        checks = self.checks
        checks.begin_afresh()
        bad, reader = self._sift(roots), checks.sites.here()
        for root in bad:
            checks.require_finite(checks.history.reading(root), _ROOT, reader)
        for root in roots:
            self.casts.require_untainted(root, _ROOT)
        checks.check_all_state(reader)

    def _check_gradients(self, results: Sequence[Any]) -> None:
        checks = self.checks
        named = {id(each): f"result {at} of autograd.grad()" for at, each in enumerate(results)}
        references = *self._leaves, *map(weakref.ref, checks.models.sharded_parameters())
        pairs = [(each, getattr(internals.revive(each), "grad", None)) for each in references]
        leaf_of = {id(gradient): each for each, gradient in pairs}
        gradients = tensors_in([*results, *(gradient for _, gradient in pairs)])
        # Some leaves go only now, with the backlog that held them.
        bad, reader = self._sift(gradients), checks.sites.here()
        for each in bad:
            if id(each) in named:
                checks.require_finite(checks.history.reading(each), named[id(each)], reader)
            elif (leaf := internals.revive(leaf_of[id(each)])) is not None:
                checks.check_gradient(leaf, reader)
        for each in filter(self.casts.taint_of, gradients) if self.casts else ():
            if id(each) in named:
                self.casts.require_untainted(each, named[id(each)])
            elif (leaf := internals.revive(leaf_of[id(each)])) is not None:
                self.casts.require_untainted(each, checks.gradient_name(leaf))
