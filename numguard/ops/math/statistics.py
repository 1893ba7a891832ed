"""`safe_logsumexp`, `safe_var` and `safe_std`."""

from __future__ import annotations

import math
from typing import Any

from numguard._core.messages import HOW_TO_REPAIR
from numguard._torch.versions import public_op
from numguard.ops.math.rows import RowOp
from numguard.reference import statistics as reference
from numguard.typing import Dims, MaybeMasked, OnBad, Values

_LOGSUMEXP = RowOp(
    reference.logsumexp,
    "row",
    f"Every entry of the row is -inf, or the result overflows. {HOW_TO_REPAIR}",
)
_VAR = RowOp(
    reference.var,
    "row",
    f"There are no more samples than the correction, or the variance overflows. {HOW_TO_REPAIR}",
    autocasts=False,
)
_STD = RowOp(
    reference.std,
    "row",
    "There are no more samples than the correction, or the result overflows, or the samples are "
    f"all equal, where it has no gradient. {HOW_TO_REPAIR}",
    autocasts=False,
)


def _read_correction(
    op: str, dim: Any, unbiased: bool | None, correction: float | None
) -> tuple[Dims, float]:
    if isinstance(dim, bool):  # torch's `var(input, unbiased)`
        dim, unbiased = None, dim
    if correction is None:
        correction = 1.0 if unbiased is None or unbiased else 0.0
    elif unbiased is not None:
        raise TypeError(f"{op}: pass correction or unbiased, not both")
    elif isinstance(correction, str) or not -math.inf < correction < math.inf:
        raise ValueError(f"{op}: correction must be a finite number, not {correction!r}")
    return dim, correction


@public_op
def safe_logsumexp(
    input: Values,
    dim: Dims,
    keepdim: bool = False,
    *,
    on_bad: OnBad = "fill",
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
) -> MaybeMasked:
    """`torch.logsumexp`, but a row of only -inf gives the dtype's lowest number, and gradient 0.

    Args:
        input: of any shape. -inf as a mask is not counted. A row with NaN or +inf gives 0.
        dim: the dimensions of a row.
        keepdim: keep those dimensions, with size 1.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        return_mask: also return a bool for each row, false where it was replaced.
        name: a label for the counts in `events()` and for messages.
        out: where to write the result.

    Returns:
        One for each row, shaped as `input` without `dim`; with `return_mask`, `(result, mask)`.

    Example:
        >>> safe_logsumexp(torch.tensor([[0.0, -torch.inf], [-torch.inf, -torch.inf]]), 1)
        tensor([ 0.0000e+00, -3.4028e+38])
    """
    return _LOGSUMEXP.enter(out, on_bad, return_mask, name, dim, keepdim, 2.0, 0.0, "fill", input)


@public_op
def safe_var(
    input: Values,
    dim: Dims | bool = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    on_bad: OnBad = "fill",
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
) -> MaybeMasked:
    """`torch.var`, but too few samples give 0, and a variance too large for the dtype saturates.

    Args:
        input: of any shape. Samples that hold a NaN or inf give 0.
        dim: the dimensions of the samples. None takes all.
        unbiased: torch's older name for a `correction` of 1 or 0.
        keepdim: keep those dimensions, with size 1.
        correction: what is taken from the number of samples. It is 1 by default.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        return_mask: also return a bool for each result, false where it was replaced.
        name: a label for the counts in `events()` and for messages.
        out: where to write the result.

    Returns:
        The variances, shaped as `input` without `dim`; with `return_mask`, `(result, mask)`.

    Example:
        >>> safe_var(torch.tensor([3.0]))
        tensor(0.)
    """
    if correction is not None or unbiased is not None or isinstance(dim, bool):
        dim, correction = _read_correction("safe_var", dim, unbiased, correction)
    given = dim, keepdim, 1.0 if correction is None else correction, 0.0, "fill"
    return _VAR.enter(out, on_bad, return_mask, name, *given, input)


@public_op
def safe_std(
    input: Values,
    dim: Dims | bool = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    on_bad: OnBad = "fill",
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
) -> MaybeMasked:
    """`torch.std`, but too few samples give 0, equal ones have gradient 0, and nothing overflows.

    Args:
        input: of any shape. Samples that hold a NaN or inf give 0.
        dim: the dimensions of the samples. None takes all.
        unbiased: torch's older name for a `correction` of 1 or 0.
        keepdim: keep those dimensions, with size 1.
        correction: what is taken from the number of samples. It is 1 by default.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        return_mask: also return a bool for each result, false where it was replaced.
        name: a label for the counts in `events()` and for messages.
        out: where to write the result.

    Returns:
        The deviations, shaped as `input` without `dim`; with `return_mask`, `(result, mask)`.

    Example:
        >>> safe_std(torch.tensor([3e30, -3e30]), correction=0)
        tensor(3.0000e+30)
    """
    if correction is not None or unbiased is not None or isinstance(dim, bool):
        dim, correction = _read_correction("safe_std", dim, unbiased, correction)
    given = dim, keepdim, 1.0 if correction is None else correction, 0.0, "fill"
    return _STD.enter(out, on_bad, return_mask, name, *given, input)
