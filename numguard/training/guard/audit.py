"""The guard's occasional look at what finite gradients have done to weights and state."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from numguard._text import listing
from numguard._trees import NamePatterns
from numguard.errors import OptimizerStateError
from numguard.ops.finite.check import all_finite
from numguard.ops.finite.report import FiniteReport
from numguard.optimizer_state.live_state import nonfinite_state
from numguard.training.guard.gradients import Gradients
from numguard.training.guard.skip_log import logger
from numguard.training.guard.verdict import Flag, Verdict


class Auditor:
    """Knows when parameters and optimizer state are due for a check, and makes it."""

    def __init__(self, optimizers: Sequence[Gradients], every: int, ignore: NamePatterns) -> None:
        self._optimizers = optimizers
        self._every = every
        self._ignore = ignore
        self._due: set[int] = set()
        self._named_orphans: set[str] = set()
        self.make_due()

    def make_due(self) -> None:
        self._due = set(range(len(self._optimizers)))

    def is_due(self, step: int, stepping: Sequence[int]) -> bool:
        """Once due, an optimizer stays due until it has taken a step that was not skipped."""
        if step % self._every == 0:
            self.make_due()
        return not self._due.isdisjoint(stepping)

    def run(self, step: int, stepping: Sequence[int], verdict: Verdict) -> None:
        """Raise on every rank if any has a non-finite parameter or moment."""
        self._due.difference_update(stepping)
        report = FiniteReport.merge(*(self._check(self._optimizers[index]) for index in stepping))
        if not report.ok:
            verdict.flag(Flag.STATE).fill_(1.0)
        verdict.share()
        if not verdict.ranks_with(Flag.STATE):
            return
        lines = [
            f"after step {step}, parameters or optimizer state are not finite"
            f"{verdict.where(Flag.STATE)}, although every step taken had finite gradients."
        ]
        if not report.ok:
            lines.append(str(report))
        if any(bad.dtype is torch.float16 for bad in report.bad):
            lines.append(
                "float16 cannot hold Adam's eps or a squared gradient: keep the weights in "
                "float32 and use autocast."
            )
        else:
            lines.append(
                "A huge gradient or learning rate does this; max_grad_norm limits the first."
            )
        lines.append("Resume from the last good checkpoint.")
        raise OptimizerStateError("\n".join(lines), report=report)

    def _check(self, gradients: Gradients) -> FiniteReport:
        if _is_plainly_sound(gradients):
            return FiniteReport(0, [])
        gradients.rename()
        trained = [each for each in gradients.held if each.tensor.requires_grad]
        orphans = [
            each.name
            for each in trained
            if not each.model_names
            and each.tensor.grad is None
            and each.name not in self._named_orphans
        ]
        if orphans:
            self._named_orphans.update(orphans)
            logger.warning(
                "the optimizer holds %s, which the model does not, and which got no gradient. If "
                "a parameter was replaced, its successor is not training: see "
                "numguard.missing_grads.",
                listing(orphans),
            )
        state = gradients.optimizer.state
        checked = [each for each in trained if each.name not in self._ignore]
        return FiniteReport.merge(
            nonfinite_state({each.name: each.tensor for each in checked}),
            nonfinite_state({each.name: state.get(each.tensor) for each in checked}),
        )


def _is_plainly_sound(gradients: Gradients) -> bool:
    """One scan and no names, which would take milliseconds."""
    trained = (each for each in gradients.held if each.tensor.requires_grad)
    if any(each.tensor.grad is None for each in trained):
        return False
    entries = gradients.optimizer.state.values()
    state = [x for each in entries for x in (each.values() if type(each) is dict else [each])]
    are_tensors = all(issubclass(kind, torch.Tensor) for kind in set(map(type, state)))
    return are_tensors and bool(all_finite(gradients.parameters + state))
