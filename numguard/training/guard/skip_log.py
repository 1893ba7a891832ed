"""Counting skipped steps, and saying why they were skipped without flooding the log."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from numguard import ledger
from numguard.errors import TrainingStalledError
from numguard.ops.finite.report import FiniteReport
from numguard.training.guard.verdict import Flag, Verdict

logger = logging.getLogger("numguard")

_ALWAYS_WARNED = 4  # after this many in a row, only each doubling of the count is a warning
_CAUSES = {
    Flag.LOSS: "the loss is not finite",
    Flag.BUFFER: "a buffer is not finite",
    Flag.GRADIENT: "a gradient is not finite",
}
_TRACE = "To find the op that made the bad value, run the step inside numguard.trace(model)"


class SkipLog:
    """The guard's counters. Each optimizer has its own run of skips, as they may take turns."""

    def __init__(self, optimizers: int, limit: int | None) -> None:
        self.skipped = 0
        self.runs = [0] * optimizers
        self._limit = limit

    def record(
        self, step: int, stepping: Sequence[int], verdict: Verdict, report: FiniteReport
    ) -> TrainingStalledError | None:
        """Count and log one step. Returns the error to raise if training has stalled."""
        decision = verdict.decide()
        run = max(self.runs[index] for index in stepping)
        if not decision.skip:
            if run > 1:
                logger.info("step %d is good again, after %d skips in a row", step, run)
            for index in stepping:
                self.runs[index] = 0
            return None
        self.skipped += 1
        if decision.routine:
            if logger.isEnabledFor(logging.DEBUG):
                logger.debug("step %d skipped to lower the loss scale: %s", step, report)
            return None
        run += 1
        for index in stepping:
            self.runs[index] += 1
        loud = run <= _ALWAYS_WARNED or run.bit_count() == 1
        level = logging.WARNING if loud else logging.DEBUG
        if logger.isEnabledFor(level):
            count = f" ({run} in a row)" if run > 1 else ""
            quieter = f"\nSkips before number {2 * run} are logged at debug level."
            tail = quieter if loud and run >= _ALWAYS_WARNED else ""
            logger.log(
                level, "step %d skipped%s: %s%s", step, count, _explain(verdict, report), tail
            )
        if self._limit is None or run < self._limit:
            return None
        return TrainingStalledError(
            f"{run} steps in a row were skipped, and none of them changed the weights. At the "
            f"last, step {step}, {_explain(verdict, report)}",
            report=report,
        )


def _explain(verdict: Verdict, report: FiniteReport) -> str:
    found = [flag for flag in _CAUSES if verdict.ranks_with(flag)]
    lines = ["; ".join(_CAUSES[flag] + verdict.where(flag) for flag in found)]
    here = f"On this rank, {verdict.rank}, " if verdict.distributed else ""
    lines.append(here + ("all is finite" if report.ok and here else str(report)))
    events = [f"{label} {reason} {count}" for (label, reason), count in ledger.events().items()]
    lines.append(f"Ledger: {', '.join(events) or 'no events'}.")
    if found[0] is Flag.LOSS:
        lines.append(
            f"{_TRACE}. If it came with the data, numguard.CheckedDataset names the sample."
        )
    elif found[0] is Flag.BUFFER:
        lines.append(f"{_TRACE}. If the buffer is meant to hold it, list it in ignore.")
    else:
        lines.append(f"{_TRACE}. Backward often makes one from a sqrt, norm or division at zero.")
    return "\n".join(lines)
