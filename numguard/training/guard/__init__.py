"""`StepGuard` and its parts."""

from numguard.training.guard.step_guard import StepGuard

__all__ = ["StepGuard"]
