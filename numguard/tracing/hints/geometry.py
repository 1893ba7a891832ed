"""Hints for formulas of 3D geometry, known by the name of the function that holds them."""

from __future__ import annotations

import re

from numguard.tracing.hints.circumstances import Circumstances
from numguard.tracing.hints.rules import Rule, singular

_ROTATION = re.compile(
    r"rotat|rodrigues|axis_?angle|angle_?axis|quat|so3|rotvec|rotmat|geodesic", re.I
)
_UNPROJECTION = re.compile(r"(un|back_?)project|undistort", re.I)
_FRAGILE = "sqrt rsqrt pow div true_divide reciprocal acos asin atan2 norm"


def _is_singular_in(seen: Circumstances, names: re.Pattern[str]) -> bool:
    # The nearest few, so that a helper counts and a distant caller does not.
    return singular(seen) and any(map(names.search, seen.functions[:2]))


RULES = (
    Rule(
        "rotation",
        _FRAGILE,
        lambda seen: _is_singular_in(seen, _ROTATION),
        "If this converts or compares rotations, its formula fails at the identity or at half a "
        "turn. Guarding this one op would give a finite gradient that is wrong. Replace the whole "
        "formula with numguard.safe_axis_angle_to_matrix, numguard.safe_matrix_to_axis_angle, "
        "numguard.safe_quaternion_to_matrix, numguard.safe_matrix_to_quaternion or "
        "numguard.safe_rotation_angle.",
    ),
    Rule(
        "unprojection",
        _FRAGILE,
        lambda seen: _is_singular_in(seen, _UNPROJECTION),
        "If this takes pixels to rays or points, its formula fails on the optical axis or where no "
        "ray reaches a pixel. Use numguard.safe_unproject with return_mask=True, which is exact on "
        "the axis, and leave out the pixels whose mask is false.",
    ),
)
