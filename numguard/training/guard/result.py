"""What a guarded step was asked to do, and what it did."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from numguard._trees import named_leaves
from numguard.errors import NumguardError
from numguard.ops.finite.check import check_finite_
from numguard.ops.finite.report import FiniteReport
from numguard.training.guard.closures import Invocation
from numguard.training.guard.verdict import Verdict

Terms = list[tuple[str, Any]]


def loss_terms(loss: Any, passes_over_others: bool = False) -> Terms:
    """The tensors and numbers in `loss`, with their names. A closure may return anything else."""
    if isinstance(loss, Tensor):
        return [("loss", loss)]
    on_unknown = (lambda name, item: None) if passes_over_others else None
    return [] if loss is None else named_leaves({"loss": loss}, on_unknown)


def check_named(
    named: Terms, found_inf: Tensor | None = None, inv_scale: Tensor | None = None
) -> FiniteReport:
    if not named:
        return FiniteReport(0, [])
    names, values = map(list, zip(*named, strict=True))
    return check_finite_(
        values, on_bad="report", found_inf=found_inf, inv_scale=inv_scale, names=names
    )


def copied(terms: Terms, remark: str = "") -> Terms:
    """For a later step, by when the caller may have changed the tensors."""
    return [
        (name + remark, term.detach().clone() if isinstance(term, Tensor) else term)
        for name, term in terms
    ]


def detached(terms: Terms) -> Terms:
    return [(name, term.detach() if isinstance(term, Tensor) else term) for name, term in terms]


class Request(NamedTuple):
    """The arguments of one call of `StepGuard.step`."""

    stepping: list[int]  # the places of the optimizers
    loss: Any
    terms: Terms
    clip: Callable[[], object] | None
    call: Invocation


class StepResult:
    """What `StepGuard.step` did. Reading `skipped`, `cause` or the report waits for a GPU.

    Attributes:
        step: the number of this step, from 1.
        report: this rank's findings in the loss, the buffers and the gradients.
        grad_norm: with `max_grad_norm`, the norm before clipping; meaningless if skipped.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> guard = StepGuard(model, optimizer)
        >>> (loss := model(torch.tensor([1.0, torch.nan]))).backward()
        >>> result = guard.step(loss)
        >>> result.step, result.cause, result.report.bad[0].name
        (1, 'loss', 'loss')
    """

    def __init__(
        self, step: int, verdict: Verdict, report: FiniteReport, grad_norm: Tensor | None
    ) -> None:
        self.step = step
        self.report = report
        self.grad_norm = grad_norm
        self._verdict = verdict

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_verdict": self._verdict.__getstate__()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["_verdict"], dict):
            self._verdict = Verdict.from_state(state["_verdict"])

    @property
    def verdict(self) -> Verdict:
        """For numguard's own adapters."""
        return self._verdict

    @property
    def skipped(self) -> bool:
        """The same on every rank."""
        return bool(self._verdict.decide().skip)

    @property
    def cause(self) -> str | None:
        """Why the step was skipped, such as "loss", or None. The same on every rank."""
        return self._verdict.cause()

    def __repr__(self) -> str:
        return f"StepResult(step={self.step}, skipped={self.skipped})"


class Taken(NamedTuple):
    """A step that has been taken or skipped, with what it takes to log or replay it."""

    result: StepResult
    stepping: list[int]
    verdict: Verdict
    idle: NumguardError | None  # this rank's error, if an optimizer had no gradient
