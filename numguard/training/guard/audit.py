"""The guard's looks at weights and optimizer state, which finite gradients do not vouch for."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from numguard._text import listing
from numguard._trees import NamePatterns
from numguard.errors import OptimizerStateError
from numguard.ops.finite.check import all_finite
from numguard.ops.finite.report import BadTensor, FiniteReport
from numguard.optimizer_state.live_state import nonfinite_state
from numguard.training.guard.good_copies import copyable_values
from numguard.training.guard.gradients import Gradients
from numguard.training.guard.skip_log import logger
from numguard.training.guard.verdict import Flag, Verdict
from numguard.training.guard.wrappers import state_of, with_inner

_HOW_TO_GO_ON = "Resume from the last good checkpoint."


class Auditor:
    """Looks after the first good step, at every `every`-th, and at the first skip in a row.

    A value with which a step has succeeded is meant if it is in a frozen weight. For a lenient
    guard it is also meant in a weight with no gradient, and any infinity in a weight is.

    Attributes:
        forgives_state: whether bad optimizer state beside sound weights is only a warning.
        names_orphans: whether it warns of idle parameters that the model does not have.
    """

    def __init__(
        self, optimizers: Sequence[Gradients], every: int, ignore: NamePatterns, lenient: bool
    ) -> None:
        self._optimizers, self._every, self._ignore = optimizers, every, ignore
        self._is_lenient, self.forgives_state, self.names_orphans = lenient, False, True
        self._named_orphans: set[str] = set()
        self.start_afresh()

    def start_afresh(self) -> None:
        self._due = set(range(len(self._optimizers)))
        self._meant: set[str] = set()
        self.knows_frozen = False  # whether it has seen those weights beside a good step

    def is_due(self, step: int, stepping: Sequence[int]) -> bool:
        """Once due, an optimizer stays due until it has taken a step that was not skipped."""
        if step % self._every == 0:
            self._due = set(range(len(self._optimizers)))
        return not self._due.isdisjoint(stepping)

    def note_frozen(self, weights: Mapping[str, Tensor]) -> None:
        """After a good step."""
        frozen = {name: each for name, each in weights.items() if not each.requires_grad}
        self._meant.update(bad.name for bad in self._scan(frozen).bad)
        self.knows_frozen = True

    def after_good_step(
        self, step: int, stepping: Sequence[int], verdict: Verdict
    ) -> OptimizerStateError | None:
        """The error on every rank, if any has a non-finite parameter or moment."""
        self._due.difference_update(stepping)
        optimizers = (self._optimizers[index] for index in stepping)
        report = FiniteReport.merge(*(self._audit(step, each) for each in optimizers))
        if not verdict.ask(not report.ok):
            return None
        lines = [
            f"after step {step}, parameters or optimizer state are not finite"
            f"{verdict.where(Flag.STATE)}, although every step taken had finite gradients.",
            *[str(report)] * (not report.ok),
        ]
        if any(bad.dtype is torch.float16 for bad in report.bad):
            lines.append(
                "float16 cannot hold Adam's eps or a squared gradient: keep the weights in "
                "float32 and use autocast."
            )
        else:
            lines.append(
                "A huge gradient or learning rate does this; max_grad_norm limits the first."
            )
        return OptimizerStateError("\n".join([*lines, _HOW_TO_GO_ON]), report=report)

    def after_first_skip(
        self, step: int, weights: Mapping[str, Tensor], verdict: Verdict
    ) -> OptimizerStateError | None:
        """The error on every rank, if any has a weight with which no batch can be good."""
        found = self._scan(weights)
        report = _only(found, [bad for bad in found.bad if not self._may_be_meant(bad)])
        masks = [bad.name for bad in found.bad if bad.name not in self._meant]
        if not verdict.ask(not report.ok):
            if masks:
                logger.warning("these weights hold -inf, which may be why: %s", listing(masks))
            return None
        frozen = [bad.name for bad in report.bad if not weights[bad.name].requires_grad]
        lines = [
            f"step {step} was skipped, and the weights are not finite{verdict.where(Flag.STATE)}, "
            "so skipping cannot help.",
            *[str(report)] * (not report.ok),
            "They were loaded so, or were spoilt by an earlier step or by a write of the loop's.",
        ]
        if frozen:
            lines.append(
                f"No optimizer trains {listing(frozen)}. What the forward pass writes to a large "
                "frozen parameter is not taken back: make it a buffer."
            )
        lines.append(f"{_HOW_TO_GO_ON} If the values are meant, list the weights in ignore.")
        return OptimizerStateError("\n".join(lines), report=report)

    def check(self, stepping: Sequence[int]) -> FiniteReport:
        """What is bad after a step that can still be undone."""
        reports = []
        for gradients in (self._optimizers[index] for index in stepping):
            gradients.follow_parameters()
            found = self._scan({each.name: each.tensor for each in gradients.held})
            unmeant = [bad for bad in found.bad if not self._may_be_meant(bad)]
            inner = with_inner([gradients.optimizer])
            attributes = {type(each).__name__: _public_values(each) for each in inner}
            reports += [_only(found, unmeant), self._state(gradients)]
            reports.append(_without_sentinels(nonfinite_state(attributes)))
        return FiniteReport.merge(*reports)

    def _may_be_meant(self, bad: BadTensor) -> bool:
        return bad.name in self._meant or not (bad.nan or bad.posinf)

    def _scan(self, weights: Mapping[str, Tensor]) -> FiniteReport:
        readable = {
            name: each
            for name, each in weights.items()
            if each.requires_grad or copyable_values(each) is not None
            if not (each.is_meta or torch.nn.parameter.is_lazy(each))
        }
        if all_finite(list(readable.values())):  # matching names takes far longer
            return FiniteReport(len(readable), [])
        return nonfinite_state({x: each for x, each in readable.items() if x not in self._ignore})

    def _audit(self, step: int, gradients: Gradients) -> FiniteReport:
        if _is_plainly_sound(gradients):
            return FiniteReport(0, [])
        gradients.rename()
        self._name_orphans(gradients)
        trained = {each.name: each.tensor for each in gradients.held if each.tensor.requires_grad}
        weights, state = self._scan(trained), self._state(gradients)
        if self._is_lenient:
            spoilt = [x for x in weights.bad if x.nan and trained[x.name].grad is not None]
            self._meant.update(bad.name for bad in weights.bad if bad not in spoilt)
            weights = _only(weights, spoilt)
        if not (self.forgives_state and weights.ok):
            return FiniteReport.merge(weights, state)
        if not self._meant.issuperset(names := [bad.name for bad in state.bad]):
            self._meant.update(names)
            logger.warning(
                "after step %d, some weights may have stopped training. In the optimizer's state, "
                "%s", step, state,
            )  # fmt: skip
        return weights

    def _state(self, gradients: Gradients) -> FiniteReport:
        states = {id(state): state for state in map(state_of, with_inner([gradients.optimizer]))}
        held = [each for each in gradients.held if each.tensor.requires_grad]
        reports = (
            nonfinite_state({x.name: state.get(x.tensor) for x in held})
            for state in states.values()
        )
        found = FiniteReport.merge(*reports)
        found = _only(found, [bad for bad in found.bad if bad.name not in self._ignore])
        return _without_sentinels(found) if self._is_lenient else found

    def _name_orphans(self, gradients: Gradients) -> None:
        orphans = [
            each.name
            for each in gradients.held
            if each.tensor.requires_grad and each.tensor.grad is None
            if not each.model_names and each.name not in self._named_orphans
        ]
        if orphans and self.names_orphans:
            self._named_orphans.update(orphans)
            logger.warning(
                "the optimizer holds %s, which the model does not, and which got no gradient. If "
                "a parameter was replaced, its successor is not training: see "
                "numguard.missing_grads.",
                listing(orphans),
            )


def _public_values(optimizer: object) -> dict[str, object]:
    """An optimizer may keep its last loss outside `state`."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if not name.startswith("_") and isinstance(value, (Tensor, numbers.Number))
    }


def _only(report: FiniteReport, bad: list[BadTensor]) -> FiniteReport:
    return FiniteReport(report.checked, bad)


def _without_sentinels(report: FiniteReport) -> FiniteReport:
    """An optimizer may begin a running minimum, or a best loss, at an infinity."""
    return _only(report, [bad for bad in report.bad if bad.nan or bad.shape])


def _is_plainly_sound(gradients: Gradients) -> bool:
    """One scan and no names, which would take milliseconds."""
    trained = (each for each in gradients.held if each.tensor.requires_grad)
    if any(each.tensor.grad is None for each in trained):
        return False
    entries = (x for each in with_inner([gradients.optimizer]) for x in state_of(each).values())
    state = [x for each in entries for x in (each.values() if type(each) is dict else [each])]
    are_tensors = all(issubclass(kind, torch.Tensor) for kind in set(map(type, state)))
    return are_tensors and bool(all_finite(gradients.parameters + state))
