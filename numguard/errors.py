"""The exceptions and the warning that numguard raises."""

from __future__ import annotations

from typing import Any


class NumguardError(Exception):
    """Base of every numguard error.

    Each subclass can be built from a message alone, which is all that a `DataLoader` brings back
    from a worker. The details are plain attributes, so pickling keeps them.

    Example:
        >>> try:
        ...     safe_log(torch.zeros(1), on_bad="raise")
        ... except NumguardError as error:
        ...     print(type(error).__name__)
        NonFiniteError
    """


class NonFiniteError(NumguardError, FloatingPointError):
    """A NaN, an infinity, or a point at which an op has no finite result.

    Attributes:
        report: the `FiniteReport`, if a finite check raised it.
        origin: the `Origin` of the value, inside `trace`.

    Example:
        >>> try:
        ...     check_finite_({"loss": torch.tensor(torch.nan)})
        ... except NonFiniteError as error:
        ...     print(error.report.bad[0].name)
        loss
    """

    def __init__(self, message: str = "", *, report: Any = None, origin: Any = None) -> None:
        super().__init__(message)
        self.report = report
        self.origin = origin


class NonFiniteNormError(NonFiniteError, RuntimeError):
    """From `clip_grad_norm_`, whose namesake in torch raises a `RuntimeError`."""


class IndexOutOfBoundsError(NumguardError, IndexError):
    """An index that is out of range.

    Attributes:
        value, position: the first such index in row-major order, and where it lies.
        size: the bound that it must stay below.
        count: how many are bad.

    Example:
        >>> try:
        ...     check_index(torch.tensor([0, 5]), 3)
        ... except IndexOutOfBoundsError as error:
        ...     print(error.value, error.position, error.size)
        5 (1,) 3
    """

    def __init__(
        self,
        message: str = "",
        *,
        value: Any = None,
        position: tuple[int, ...] | None = None,
        size: int | None = None,
        count: int | None = None,
    ) -> None:
        super().__init__(message)
        self.value = value
        self.position = position
        self.size = size
        self.count = count


class SparseStructureError(IndexOutOfBoundsError, ValueError):
    """The index arrays of a sparse tensor are in bounds, but do not fit together.

    Example:
        >>> unsorted = torch.sparse_coo_tensor([[1, 0]], [1.0, 2.0], (2,), is_coalesced=True)
        >>> check_sparse(unsorted)
        Traceback (most recent call last):
        numguard.SparseStructureError: ...
    """


class BadOperandError(IndexOutOfBoundsError, RuntimeError):
    """Under `trace`, a bad index, label or probability for which torch raises `RuntimeError`."""


class MissingGradientError(NumguardError, RuntimeError):
    """An optimizer was about to step with no gradient at all.

    Attributes:
        missing: a `MissingGrad` for each parameter.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> try:
        ...     StepGuard(model, torch.optim.SGD(model.parameters())).step()
        ... except MissingGradientError as error:
        ...     print(error.missing[0].reason)
        no_backward
    """

    def __init__(self, message: str = "", *, missing: Any = ()) -> None:
        super().__init__(message)
        self.missing = list(missing)


class OptimizerStateError(NumguardError, RuntimeError):
    """Optimizer state does not fit its parameters, or is not finite.

    Attributes:
        report: the `FiniteReport`, if it is not finite.

    Example:
        >>> optimizer = torch.optim.Adam(nn.Linear(2, 1).parameters())
        >>> check_optimizer_state(nn.Linear(2, 1), optimizer)  # another model's
        Traceback (most recent call last):
        numguard.OptimizerStateError: ...
    """

    def __init__(self, message: str = "", *, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class TrainingStalledError(NumguardError, RuntimeError):
    """Too many steps were skipped. The weights are intact.

    Attributes:
        report: the `FiniteReport` of the last one.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> guard = StepGuard(model, torch.optim.SGD(model.parameters()), max_consecutive_skips=1)
        >>> model(torch.ones(2) / 0).backward()
        >>> guard.step()
        Traceback (most recent call last):
        numguard.TrainingStalledError: ...
    """

    def __init__(self, message: str = "", *, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class NumguardWarning(RuntimeWarning):
    """numguard repaired something, or cannot run at full speed.

    Example:
        >>> with warnings.catch_warnings(record=True) as caught:
        ...     _ = safe_div(torch.ones(1), 0, on_bad="warn")
        >>> caught[0].category is NumguardWarning
        True
    """
