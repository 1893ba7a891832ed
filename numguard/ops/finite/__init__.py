"""Finite checks and gradient clipping."""

from numguard.ops.finite.check import all_finite, check_finite_

__all__ = ["all_finite", "check_finite_"]
