"""A step that is taken first and judged afterwards, as those of LBFGS and SAM must be."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from numguard._core import deferred
from numguard.ops.finite.clip import clip_grad_norm_
from numguard.ops.finite.report import FiniteReport
from numguard.optimizer_state.live_state import nonfinite_state
from numguard.optimizer_state.parameters import parameters_of
from numguard.training.guard.closures import situation_of
from numguard.training.guard.parts import Parts
from numguard.training.guard.result import Request, Terms, check_named, copied, loss_terms
from numguard.training.guard.skip_log import logger
from numguard.training.guard.state_copy import StateCopy
from numguard.training.guard.verdict import Flag, Verdict


class UndoableStep:
    """It runs behind a copy of the weights and the optimizers' state.

    A bad evaluation does not end the step, since a line search may try a point and turn back.

    Attributes:
        norms: with `max_norm`, the gradient norm of each evaluation.
        was_plain: whether it was watched, and could have been checked first after all.
    """

    def __init__(self, parts: Parts, request: Request, max_norm: float | None) -> None:
        if parts.scale is not None:
            raise ValueError("a scaler cannot serve an optimizer that evaluates the loss itself")
        self._parts, self._request, self._max_norm = parts, request, max_norm
        self.optimizers = [parts.gradients[at].optimizer for at in request.stepping]
        self._losses: list[Terms] = []
        self.norms: list[Tensor] = []
        self.was_plain = False

    def take(self, copy: StateCopy, raised: Sequence[Flag]) -> tuple[Verdict, FiniteReport]:
        """Step, decide with the other ranks, and go back if the step has ended badly."""
        parts = self._parts
        with torch.no_grad():
            copy.take([], [], self.optimizers)
        spoilt, verdict = self._run(copy), parts.new_verdict()
        with torch.no_grad():
            parts.buffers.refresh()
            terms = self._request.terms or next(iter(self._losses), [])
            loss = check_named(terms, verdict.flag(Flag.LOSS))
            buffers = parts.buffers.check(verdict.flag(Flag.BUFFER), may_wait=True)
            for flag in [*raised, *[Flag.STATE] * (not spoilt.ok)]:
                verdict.flag(flag).fill_(1.0)
            deferred.raise_flag(verdict.flag(Flag.DEFERRED))
            verdict.share()
            if verdict.decide().skip:
                copy.restore()
            parts.buffers.settle(verdict.decide().roll_back)
        return verdict, FiniteReport.merge(loss, buffers, spoilt)

    def _run(self, copy: StateCopy) -> FiniteReport:
        """Returns what the step has spoilt."""
        call, stepping, auditor = self._request.call, self._request.stepping, self._parts.auditor
        closure, moves, habits = call.closure, list[bool](), self._parts.habits
        situations = list(map(situation_of, self.optimizers))
        is_new = closure is not None and any(map(habits.is_new, situations))

        def evaluate() -> Any:
            assert closure is not None
            # One that has dropped the gradients has used them, if only for a climb of length 0.
            is_watched = is_new and not moves
            has_dropped = is_watched and situations != list(map(situation_of, self.optimizers))
            moves.append(has_dropped or (is_watched and copy.have_weights_moved()))
            loss = closure()
            call.returned = call.returned if self._losses else loss
            self._losses.append(copied(loss_terms(loss, passes_over_others=True)))
            self._clip(self.optimizers)
            return loss

        if closure is None:
            self._clip(self.optimizers)
        else:
            call.use_closure(evaluate)
        try:
            with self._parts.applying():
                for each in self.optimizers:
                    call(each)
        except Exception as error:
            # A solver or a line search may fail on the NaN before any weight has it.
            given = nonfinite_state({"arguments": (call.args, call.kwargs)})
            evaluated = check_named([term for each in self._losses for term in each])
            if (report := FiniteReport.merge(given, evaluated, auditor.check(stepping))).ok:
                raise
            logger.warning("the optimizer raised over a NaN or inf, and the run goes on: %r", error)
            return report
        if is_new and moves:
            self.was_plain = len(moves) == len(self.optimizers) and not any(moves)
            habits.learn(situations, self.was_plain)
        return auditor.check(stepping)

    def _clip(self, optimizers: Sequence[Optimizer]) -> None:
        if self._request.clip is not None:
            self._request.clip()
        if self._max_norm is not None:
            held = {id(x): x for each in optimizers for x in parameters_of(each)}
            self.norms.append(clip_grad_norm_(list(held.values()), self._max_norm))
