"""Buffers that a forward pass has spoilt where no optimizer step follows to put them back."""

from __future__ import annotations

import torch

from numguard.training.guard.parts import Parts
from numguard.training.guard.skip_log import logger
from numguard.training.guard.verdict import Flag


@torch.no_grad()
def settle_buffers(parts: Parts, when: str) -> bool:
    """Keeps the buffers as the good ones, or goes back. Returns whether it went back.

    Each rank decides alone, since the others may take a step here. It waits for a GPU.
    """
    parts.follow_model()
    parts.buffers.refresh()
    report = parts.buffers.check(parts.new_verdict().flag(Flag.BUFFER), may_wait=True)
    # Any other infinity may be meant, as the start of a running minimum is.
    is_spoilt = any(bad.nan or bad.name.endswith("running_var") for bad in report.bad)
    if is_spoilt:
        logger.warning("%s, buffers were spoilt, and have been put back\n%s", when, report)
    if is_spoilt or report.ok:
        parts.buffers.settle(is_spoilt)
    return is_spoilt
