"""Guards for the training loop: the step, the data and the optimizer's state."""

from numguard.training.dataset import CheckedDataset
from numguard.training.guard import StepGuard
from numguard.training.live_state import check_optimizer_state
from numguard.training.missing import MissingGrad, missing_grads
from numguard.training.optimizer_state import (
    LoadReport,
    load_optimizer_state,
    optimizer_state_dict,
)
from numguard.training.remap import remap_optimizer_rows
from numguard.training.step import StepResult

__all__ = [
    "CheckedDataset",
    "LoadReport",
    "MissingGrad",
    "StepGuard",
    "StepResult",
    "check_optimizer_state",
    "load_optimizer_state",
    "missing_grads",
    "optimizer_state_dict",
    "remap_optimizer_rows",
]
