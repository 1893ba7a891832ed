"""Why a guard stepped in."""

from __future__ import annotations

# The order is that of `Reason` in csrc/core/ledger.h.
REASONS = (
    "nonfinite_input",
    "zero_denominator",
    "overflow",
    "domain",
    "behind_camera",
    "fold_back",
    "out_of_bounds",
    "missing_key",
    "saturated_gradient",
)

# The reference ops give each element a code: 0 where it is healthy, else its reason's place plus 1.
(
    NONFINITE_INPUT,
    ZERO_DENOMINATOR,
    OVERFLOW,
    DOMAIN,
    BEHIND_CAMERA,
    FOLD_BACK,
    OUT_OF_BOUNDS,
    MISSING_KEY,
    SATURATED_GRADIENT,
) = range(1, len(REASONS) + 1)
