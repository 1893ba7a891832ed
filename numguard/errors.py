"""The exceptions and the warning that numguard raises."""

from __future__ import annotations

from typing import Any


class NumguardError(Exception):
    """Base of every numguard error.

    Each subclass can be built from a message alone, which is all that a `DataLoader` brings back
    from a worker. The details are plain attributes, so pickling keeps them.
    """


class NonFiniteError(NumguardError, FloatingPointError):
    """A NaN, an infinity or a singular point. May hold a `FiniteReport` or an `Origin`."""

    def __init__(self, message: str = "", *, report: Any = None, origin: Any = None) -> None:
        super().__init__(message)
        self.report = report
        self.origin = origin


class NonFiniteNormError(NonFiniteError, RuntimeError):
    """From `clip_grad_norm_`, whose namesake in torch raises a `RuntimeError`."""


class IndexOutOfBoundsError(NumguardError, IndexError):
    """A bad index: the first `value` in row-major order, its `position`, the bound and a count."""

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
    """The index arrays of a sparse tensor are in bounds, but do not fit together."""


class MissingGradientError(NumguardError, RuntimeError):
    """An optimizer was about to step with no gradient at all. `missing` has names and reasons."""

    def __init__(self, message: str = "", *, missing: Any = ()) -> None:
        super().__init__(message)
        self.missing = list(missing)


class OptimizerStateError(NumguardError, RuntimeError):
    """Optimizer state does not fit its parameters, or is not finite. May hold a `FiniteReport`."""

    def __init__(self, message: str = "", *, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class TrainingStalledError(NumguardError, RuntimeError):
    """Too many steps in a row were skipped. `report` is the last one's `FiniteReport`."""

    def __init__(self, message: str = "", *, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class NumguardWarning(RuntimeWarning):
    """numguard repaired something, or cannot run at full speed."""
