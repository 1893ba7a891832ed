"""The guard of one optimizer, built on the modules that were found to own its parameters."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from numguard._torch import for_training as internals
from numguard._trees import NamePatterns
from numguard.errors import NumguardError
from numguard.training.guard.buffers import BufferKeeper
from numguard.training.guard.closures import Invocation, has_torchs_step
from numguard.training.guard.result import Taken
from numguard.training.guard.verdict import Alone, has_other_ranks
from numguard.training.loops.lightning_logs import LightningLogs
from numguard.training.loops.losses import LossObserver
from numguard.training.loops.stand_in import StandIn
from numguard.training.unasked import company
from numguard.training.unasked.looks import Looks, Moment
from numguard.training.unasked.tally import Tally

MOST_SKIPS = 1000
_UNSOUGHT = "the buffers of some models, if they have any, since there were too many to look for"
_ALONE = "some of the ranks that take part in them run without --guard"


class FoundGuard(StandIn):
    """Its optimizer holds it, and it does not hold its optimizer, which is freed as without it.

    Args:
        buffers: shared with the guards of the model's other optimizers.
        is_first: of those. The first also answers for the model's frozen weights.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        buffers: BufferKeeper,
        is_first: bool,
        logs: LightningLogs | None,
        shared: tuple[LossObserver, Looks, Tally],
        **options: Any,
    ) -> None:
        self._buffers, self._logs = buffers, logs
        self._losses, self._looks, self._tally = shared
        super().__init__(buffers.model, optimizer, max_consecutive_skips=MOST_SKIPS, **options)
        parts = self.parts
        parts.is_unasked, parts.group = True, Alone.ALONE
        parts.covers = lambda weight: is_first and not weight.requires_grad
        parts.auditor.forgives_state, parts.auditor.names_orphans = not options["rewind"], False
        self._log.is_brief = True
        self._has_met_ranks = self._has_unguarded_ranks = False
        self.may_miss_buffers = False  # if there was no time to look for its model
        self._moment: Moment | None = None
        self._unjudged: tuple[Taken, Moment] | None = None

    @property
    def optimizers(self) -> list[Optimizer]:
        return [each for reference in self._optimizers if (each := reference()) is not None]

    @optimizers.setter
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        self._optimizers = list(map(weakref.ref, optimizers))

    def _guarded(self, optimizer: Optimizer, call: Invocation) -> Any:
        is_first, self._has_met_ranks = not self._has_met_ranks, has_other_ranks()
        if not (is_first and self._has_met_ranks) or has_torchs_step(optimizer):
            return super()._guarded(optimizer, call)
        # It may send its gradients to the other ranks itself. Until that is known, no rank may
        # leave its step out.
        counts, call.must_undo = internals.collectives_by_group(), self.parts.scale is None
        returned = super()._guarded(optimizer, call)
        self._join(company.group_that_ran(counts))
        return returned

    def _begin_step(self, stepping: list[int]) -> tuple[int, bool]:
        self._moment = self._looks.begin_step(self, self._moment)
        self._judge()
        return super()._begin_step(stepping)

    def _end_step(self, taken: Taken, late: bool, audit: bool) -> Taken:
        self._tally.note_step(id(self), taken.verdict, late)
        super()._end_step(taken, late, audit)
        if self._logs is not None:
            self._logs.after_step(taken.result)
        assert self._moment is not None
        self._unjudged = taken, self._moment
        if not late:
            self._judge()
        self._looks.end_step(self, taken)
        return taken

    def _give_up(self, error: NumguardError) -> None:
        self._tally.gave_up = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        super()._give_up(error)
        self._tally.gave_up, self._tally.rewinds = "", self._tally.rewinds + 1

    def _read_last_step(self) -> None:
        if self._unread is not None:
            log = self._log
            log.faults, log.bad_losses = self._tally.logged
            super()._read_last_step()
            self._tally.logged, self._tally.last_row = (log.faults, log.bad_losses), max(log.runs)

    def _judge(self) -> None:
        if self._unjudged is not None:
            (taken, moment), self._unjudged = self._unjudged, None
            if taken.result.skipped:
                if self.may_miss_buffers:
                    self._tally.unguarded[_UNSOUGHT] = None
                self._looks.consider(self, taken, moment)

    def _join(self, group: company.Group | None) -> None:
        if group is not None:
            self._has_met_ranks = True
            self._has_unguarded_ranks = not company.is_all_guarded(group)
            self.parts.group = group

    def _obstacle(self, optimizer: Optimizer) -> str:
        if not self._has_met_ranks and has_other_ranks():
            self._join(company.group_of_shards(optimizer))
        return _ALONE if self._has_unguarded_ranks else super()._obstacle(optimizer)

    def _unguarded(self, optimizer: Optimizer, obstacle: str, run: Callable[[], Any]) -> Any:
        self._tally.unguarded[f"steps of {type(optimizer).__name__}, since {obstacle}"] = None
        return super()._unguarded(optimizer, obstacle, run)

    def _loss_of(self, optimizer: Optimizer) -> Any:
        return self._losses.take()

    def _new_buffers(self, ignore: NamePatterns, good: Mapping[str, Tensor | None]) -> BufferKeeper:
        return self._buffers

    def _claim_optimizers(self) -> None:
        """A guard of the script's own takes over."""
