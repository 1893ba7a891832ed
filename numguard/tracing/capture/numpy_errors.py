"""NumPy's own floating-point errors, with their lines. Healthy code pays nothing."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from numguard.tracing.origin import Cause
from numguard.tracing.record.sites import Site
from numguard.tracing.record.stacks import stack_here

_SETTINGS = {"divide by zero": "divide", "invalid value": "invalid", "overflow": "over"}
_SAFE_OPS = {
    "divide": ("The denominator is 0.", "safe_div"),
    "sqrt": ("The operand is negative.", "safe_sqrt"),
    "log": ("The operand is 0 or less.", "safe_log"),
    "power": ("The power is undefined here.", "safe_pow"),
    "arccos": ("The operand is beyond 1 in size.", "safe_acos"),
    "arcsin": ("The operand is beyond 1 in size.", "safe_asin"),
}
_OTHERWISE = "Repair or leave out this sample: numguard.CheckedDataset(on_bad='skip') skips it."


class NumpyError(NamedTuple):
    problem: str  # in NumPy's words
    op: str
    site: Site

    @property
    def cause(self) -> Cause:
        return "overflow" if self.problem == "overflow" else "singular"

    def can_make(self, kind: str) -> bool:
        """An infinity may turn into NaN later on, but not the reverse."""
        return kind == "NaN" or self.problem != "invalid value"

    @property
    def hint(self) -> str:
        if self.cause == "overflow" or self.op not in _SAFE_OPS:
            return _OTHERWISE
        reason, op = _SAFE_OPS[self.op]
        return f"{reason} Use numguard.{op}, which takes arrays too, or leave this sample out."


class NumpyErrors:
    """The first error at each line, for each row of a batch. Row None stands for any."""

    def __init__(self) -> None:
        self.row: int | None = None
        self.faults: dict[int | None, dict[NumpyError, None]] = {}
        self._modes = dict(np.geterr())

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        quiet = [key for key in _SETTINGS.values() if self._modes[key] in ("warn", "ignore")]
        is_free = np.geterrcall() is None
        modes: dict = {"call": self, **dict.fromkeys(quiet, "log")} if is_free else {}
        with np.errstate(**modes):
            yield

    def write(self, message: str) -> None:
        """NumPy calls this in place of warning."""
        message = message.removeprefix("Warning: ").strip()
        problem, _, op = message.partition(" encountered in ")
        fault = NumpyError(problem, op.removeprefix("scalar "), Site.of(stack_here().whole))
        self.faults.setdefault(self.row, {})[fault] = None
        if self._modes[_SETTINGS[problem]] == "warn":
            warnings.warn(message, RuntimeWarning, stacklevel=2)
