"""Counting skipped steps, and saying why they were skipped without flooding the log."""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Sequence

import torch.distributed as dist

from numguard import ledger
from numguard._text import MOST_LISTED, listing
from numguard.errors import TrainingStalledError
from numguard.ops.finite.report import FiniteReport
from numguard.training.guard.verdict import Flag, Measure, Verdict

logger = logging.getLogger("numguard")

_ALWAYS_WARNED = 4  # after this many in a row, only each doubling of the count is a warning
_RECENT_STEPS = 100
_CAUSES = {
    Flag.LOSS: "the loss is not finite",
    Flag.BUFFER: "a buffer is not finite",
    Flag.GRADIENT: "a gradient is not finite",
    Flag.HUGE: "a gradient is so large that it would overflow in the optimizer",
    Flag.STATE: "it met or made values that are not finite, and was undone",
}
_SPIKES = {
    Flag.LOSS_SPIKE: ("the loss", Measure.LOSS_LEVEL),
    Flag.NORM_SPIKE: ("the gradient norm", Measure.NORM_LEVEL),
}
_TRACE = (
    "To name the line that made the bad value, loop over guard.watch(loader), or run the step "
    "inside numguard.trace(model). "
)


class SkipLog:
    """The guard's counters. Each optimizer has its own run of skips, as they may take turns."""

    def __init__(
        self,
        optimizers: int,
        limit: int | None,
        max_rate: float | None,
        min_scale: float | None = None,
    ) -> None:
        self._limit, self.max_rate, self._min_scale = limit, max_rate, min_scale
        # The window holds ten skips at the highest rate allowed, since a few skips are no rate.
        self.window = max(_RECENT_STEPS, math.ceil(10 / (max_rate or 1)))
        self.skipped = self.last_step = 0
        self.bad_losses = 0  # steps that were taken in spite of one
        self.runs = [0] * optimizers
        self.recent: tuple[int, ...] = ()  # the latest skipped steps, but for routine ones
        self.loss_scale = 0.0
        self.is_watched = False  # whether a replay may name the line
        self.is_brief = False  # whether skips that are not in a row are logged more rarely too
        self.faults = 0

    def run_of(self, stepping: Sequence[int]) -> int:
        return max(self.runs[index] for index in stepping)

    def recent_skips(self) -> tuple[int, ...]:
        return tuple(step for step in self.recent if step > self.last_step - self.window)

    def metrics(self) -> dict[str, float]:
        metrics = {
            "skipped_steps": float(self.skipped),
            "consecutive_skips": float(max(self.runs)),
            "skip_rate": len(self.recent_skips()) / max(1, min(self.last_step, self.window)),
            "recovered_steps": 0.0,
            "bad_losses": float(self.bad_losses),
        }
        return {**metrics, "loss_scale": self.loss_scale} if self.loss_scale else metrics

    def _record_bad_loss(self, step: int, verdict: Verdict, report: FiniteReport) -> None:
        """It may come at every step, so only each doubling of the count is a warning."""
        self.bad_losses = count = self.bad_losses + 1
        level = logging.WARNING if count.bit_count() == 1 else logging.DEBUG
        if logger.isEnabledFor(level):
            logger.log(
                level,
                "step %d was taken, as its gradients are finite, but the loss is not finite%s "
                "(%d so far; the next warning is at %d)\n%s\n%sA mean over nothing, as of a batch "
                "with no label, does this.%s",
                step,
                verdict.where(Flag.LOSS),
                count,
                1 << count.bit_length(),
                _findings(verdict, report),
                "" if self.is_watched else _TRACE,
                "" if self.is_brief else " To skip such steps, pass check_loss=True.",
            )

    def record(
        self, step: int, stepping: Sequence[int], verdict: Verdict, report: FiniteReport
    ) -> TrainingStalledError | None:
        """Count and log one step. Returns the error to raise if training has stalled."""
        decision = verdict.decide()
        self.last_step, self.loss_scale = max(step, self.last_step), verdict.largest(Measure.SCALE)
        run = self.run_of(stepping)
        if not decision.skip:
            if run > 1:
                logger.info("step %d is good again, after %d skips in a row", step, run)
            for index in stepping:
                self.runs[index] = 0
            if verdict.ranks_with(Flag.LOSS):
                self._record_bad_loss(step, verdict, report)
            if decision.roll_back:  # only on a rank that decides alone
                logger.warning("step %d was taken, but its buffers were put back: %s", step, report)
            return None
        self.skipped += 1
        if verdict.cause() == "replay":
            logger.debug("step %d skipped to replay a bad batch", step)
            return None
        if decision.routine:
            if verdict.ranks_with(Flag.LOSS):  # a rank that decides alone follows the scaler
                logger.warning("step %d skipped: %s", step, _explain(verdict, report, ""))
            elif logger.isEnabledFor(logging.DEBUG):
                logger.debug("step %d skipped to lower the loss scale: %s", step, report)
            return None
        run += 1
        self.recent = (*self.recent_skips(), step)
        for index in stepping:
            self.runs[index] += 1
        self.faults += not verdict.ranks_with(Flag.REPLAY)
        # A run that nobody is to stop may lose a step in every twenty, for days.
        count = self.faults if self.is_brief else run
        loud = count <= _ALWAYS_WARNED or count.bit_count() == 1
        loud = loud and not verdict.ranks_with(Flag.REPLAY)
        level = logging.WARNING if loud else logging.DEBUG
        if logger.isEnabledFor(level):
            row = f" ({run} in a row)" if run > 1 else ""
            quieter = f"\nSkips before number {2 * count} are logged at debug level."
            tail = quieter if loud and count >= _ALWAYS_WARNED else ""
            why = _explain(verdict, report, "" if self.is_watched else _TRACE)
            logger.log(level, "step %d skipped%s: %s%s", step, row, why, tail)
        if self._limit is not None and run >= self._limit:
            stall = f"{run} steps in a row were skipped, and none of them changed the weights"
            option = "max_consecutive_skips"
        elif self.max_rate is not None and len(self.recent) / self.window > self.max_rate:
            option = "max_skip_rate"
            stall = (
                f"{len(self.recent)} of the last {min(step, self.window)} steps were skipped, "
                f"which is over max_skip_rate={self.max_rate}"
            )
        else:
            return None
        advice = _way_out(verdict, report, self._min_scale) or (
            f"If only the data is bad for so long, raise {option}, or pass {option}=None."
        )
        why = _explain(verdict, report, "" if self.is_watched else _TRACE)
        return TrainingStalledError(
            f"{stall}. At the last, step {step}, {why}\n{advice}",
            report=report,
        )


def _way_out(verdict: Verdict, report: FiniteReport, min_scale: float | None) -> str:
    """The option with which this run would go on, as it might without a guard."""
    cause, faults = verdict.cause(), verdict.faults()
    has_bad_gradient = Flag.GRADIENT in faults or Flag.HUGE in faults
    names = [bad.name.removesuffix(".grad") for bad in report.bad]
    if cause == "spike":
        return "To take such steps, pass spikes=None."
    if cause == "loss" and not has_bad_gradient and not verdict.ranks_with(Flag.LOSS_EXCUSED):
        return "Every gradient is finite. If such a loss is meant, pass check_loss=False."
    if cause == "buffer" and not has_bad_gradient and names:
        return f"Every gradient is finite. If that is meant, pass ignore={names[:MOST_LISTED]}."
    is_at_floor = verdict.largest(Measure.SCALE) and not verdict.ranks_with(Flag.HEADROOM)
    if faults[0] is Flag.GRADIENT and is_at_floor:
        if min_scale is not None:
            return (
                f"The loss scale is at min_scale={min_scale:g}. To go lower, pass min_scale=None."
            )
        return (
            "This is no overflow: the gradient is not finite even at the smallest loss scale. The "
            "scale has been put back."
        )
    few = all(
        bad.shape and 10 * (bad.nan + bad.posinf + bad.neginf) <= bad.shape[0] for bad in report.bad
    )
    if cause == "gradient" and names and few and not verdict.largest(Measure.SCALE):
        return (
            f"If each row is a point or splat of its own, pass rows={names[:MOST_LISTED]} to zero "
            "the bad rows and train the others."
        )
    return ""


def _findings(verdict: Verdict, report: FiniteReport) -> str:
    if not verdict.distributed:
        return str(report)
    is_sound = report.ok and not verdict.own(Flag.HUGE)
    return f"On this rank, {verdict.rank}, {'all is finite' if is_sound else report}"


def _explain(verdict: Verdict, report: FiniteReport, advice: str) -> str:
    found = [flag for flag in verdict.faults() if flag in _CAUSES]
    if not found:
        spikes = [
            f"{name} spiked to {verdict.largest(measure):.3g}{verdict.where(flag)}"
            for flag, (name, measure) in _SPIKES.items()
            if verdict.ranks_with(flag)
        ]
        return f"{'; '.join(spikes)}\nAll is finite. If such steps are meant, raise spikes."
    lines = ["; ".join(_CAUSES[flag] + verdict.where(flag) for flag in found)]
    if verdict.ranks_with(Flag.ALONE):
        lines[0] = f"on rank {dist.get_rank()}, {lines[0]}"
    if found == [Flag.STATE]:
        return f"{lines[0]}\n{_findings(verdict, report)}"
    lines.append(_findings(verdict, report))
    largest_first = Counter(ledger.events()).most_common()
    events = [f"{label} {reason} {count}" for (label, reason), count in largest_first]
    lines.append(f"Values that numguard's ops have repaired: {listing(events) or 'none'}.")
    if found[0] is Flag.LOSS:
        lines.append(f"{advice}If it came with the data, numguard.CheckedDataset names the sample.")
    elif found[0] is Flag.BUFFER:
        lines.append(f"{advice}If the buffer is meant to hold it, list it in ignore.")
    elif found[0] is Flag.HUGE:
        lines.append(
            "Adam and its kin keep each gradient's square. Look for an outlier in the batch, such "
            "as a sentinel value. To clip such a gradient and take the step, pass max_grad_norm."
        )
    elif verdict.ranks_with(Flag.ALONE):
        lines.append(f"{advice}It was made in backward, or came from another rank's batch.")
    else:
        lines.append(
            f"{advice}Backward often makes such a value from a sqrt, norm or division at zero."
        )
    return "\n".join(lines)
