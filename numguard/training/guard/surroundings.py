"""What the guard says about settings and layouts of a run that work against it."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from numguard import ledger
from numguard.training.guard.skip_log import logger
from numguard.training.guard.verdict import Measure, Verdict

_ROUNDING = 1e-3  # of a norm, between ranks that hold the same gradients
_advised = False


def warn_of_anomaly_mode() -> bool:
    """Whether there was anything to warn of."""
    raises = torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
    if raises:
        ledger.warn(
            "autograd's anomaly mode is on, so backward() raises at the first NaN, before "
            "StepGuard can skip the step. Turn it off, or pass it check_nan=False."
        )
    return raises


def suggest_fused(optimizers: Iterable[Optimizer]) -> None:
    """For a step that has had to wait for a GPU."""
    global _advised
    for optimizer in optimizers if not _advised else ():
        if type(optimizer) in (Adam, AdamW, SGD) and not optimizer.param_groups[0].get("fused"):
            _advised = True
            logger.warning(
                "StepGuard waits for the GPU at each step, since this %s cannot skip by itself. "
                "Build it with fused=True to avoid the wait, or pass defer=False to accept it.",
                type(optimizer).__name__,
            )
            return


def refuse_partial_norm(norm: Tensor, verdict: Verdict) -> None:
    """A collective. Replicas, and the shards of a `DTensor`, all come to the same norm."""
    verdict.flag(Measure.NORM_LEVEL).copy_(norm.detach().reshape(()))
    verdict.share()
    low, high = verdict.smallest(Measure.NORM_LEVEL), verdict.largest(Measure.NORM_LEVEL)
    if high - low > _ROUNDING * high:
        raise ValueError(
            f"max_grad_norm needs the norm of the whole model, but the ranks' gradients have norms "
            f"from {low:.4g} to {high:.4g}, so each holds another part, as the stages of a "
            "pipeline do. No step was taken. Clip with guard.step(clip=...) instead; or if these "
            "are separate models, give each guard a process_group of its own."
        )


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_capture() -> None:
    if is_capturing():
        raise RuntimeError(
            "a CUDA graph cannot capture StepGuard.step, which counts, logs and raises on the "
            "host. Capture the forward and backward passes, and call guard.step after each replay."
        )
