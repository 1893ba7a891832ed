"""The checks of what goes into a backward pass, and of what comes out."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from numguard._torch import for_tracing as internals
from numguard.tracing.harm.casts import Casts
from numguard.tracing.harm.checks import Checks
from numguard.tracing.record.history import History
from numguard.tracing.record.models import Models
from numguard.tracing.record.operators import tensors_in
from numguard.tracing.record.sites import Sites

_ROOT = "the root of backward()"


class Passes:
    def __init__(
        self,
        models: Models,
        sites: Sites,
        history: History,
        sift: Callable[[list[Tensor]], list[Tensor]],
        checks: Checks,
        casts: Casts,
    ) -> None:
        self._models, self._sites, self._history = models, sites, history
        self._sift, self._checks, self._casts = sift, checks, casts
        self._leaves: list[weakref.ref[Tensor]] = []

    def around(
        self, run: Callable[[], Any], roots: Any, create_graph: bool, accumulates: bool
    ) -> Any:
        # The roots and results of an inner pass, such as a checkpoint's, are only intermediates.
        is_outermost = not self._sites.in_backward
        if is_outermost:
            self._leaves.clear()  # of a pass that raised
            with internals.unobserved():
                self._check_roots(tensors_in(roots) if accumulates else [])
        with self._sites.backward_pass(create_graph):
            results = run()
        if accumulates:
            # Weakly, so that an inner pass's stand-ins for its inputs are gone by the end.
            self._leaves += map(weakref.ref, internals.leaves_behind(roots))
        if is_outermost:
            with internals.unobserved():
                self._models.forget_storages()
                self._check_gradients(results or ())
                self._history.end_backward_pass()
            self._leaves.clear()  # torch refuses to swap a tensor that has a weak reference
        return results

    def _check_roots(self, roots: list[Tensor]) -> None:
        self._checks.begin_afresh()
        bad, reader = self._sift(roots), self._sites.here()
        for root in bad:
            self._checks.require_finite(self._history.reading(root), _ROOT, reader)
        for root in roots:
            self._casts.require_untainted(root, _ROOT)
        self._checks.check_all_state(reader)

    def _check_gradients(self, results: Iterable[Any]) -> None:
        named = {id(each): f"result {at} of autograd.grad()" for at, each in enumerate(results)}
        references = *self._leaves, *map(weakref.ref, self._models.sharded_parameters())
        pairs = [(each, getattr(internals.revive(each), "grad", None)) for each in references]
        leaf_of = {id(gradient): each for each, gradient in pairs}
        gradients = tensors_in([*results, *(gradient for _, gradient in pairs)])
        # Some leaves go only now, with the backlog that held them.
        bad, reader = self._sift(gradients), self._sites.here()
        for each in bad:
            if id(each) in named:
                self._checks.require_finite(self._history.reading(each), named[id(each)], reader)
            elif (leaf := internals.revive(leaf_of[id(each)])) is not None:
                self._checks.check_gradient(leaf, reader)
        for each in filter(self._casts.taints, gradients) if self._casts else ():
            if id(each) in named:
                self._casts.require_untainted(each, named[id(each)])
            elif (leaf := internals.revive(leaf_of[id(each)])) is not None:
                self._casts.require_untainted(each, self._checks.gradient_name(leaf))
