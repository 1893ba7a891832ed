"""Fused guards against NaN, division by zero, bad indices and broken resumes in PyTorch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from numguard.errors import (
    IndexOutOfBoundsError,
    MissingGradientError,
    NonFiniteError,
    NumguardError,
    NumguardWarning,
    OptimizerStateError,
    TrainingStalledError,
)
from numguard.ledger import events, strict
from numguard.native import build_info
from numguard.ops.clip import clip_grad_norm_
from numguard.ops.finite import all_finite, check_finite_
from numguard.ops.report import BadTensor, FiniteReport

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    package = "tracing" if name in ("trace", "Origin") else "training"
    if name.startswith("_") or name in ("tracing", "training", "lightning", "cli", "checkpoints"):
        raise AttributeError(name)
    return getattr(importlib.import_module(f"numguard.{package}"), name)
