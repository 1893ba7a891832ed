"""Guards for the training loop: the step, the data and the optimizer's state."""

from numguard._pickles import name_publicly
from numguard.optimizer_state.live_state import check_optimizer_state
from numguard.optimizer_state.remap import remap_optimizer_rows
from numguard.optimizer_state.resume import (
    LoadReport,
    load_optimizer_state,
    optimizer_state_dict,
)
from numguard.training.dataset import CheckedDataset
from numguard.training.guard.result import StepResult
from numguard.training.guard.step_guard import StepGuard
from numguard.training.loops.protection import Protection, protect
from numguard.training.missing import MissingGrad, missing_grads
from numguard.training.replay.incident import Incident, load_incident

__all__ = [
    "CheckedDataset",
    "Incident",
    "LoadReport",
    "MissingGrad",
    "Protection",
    "StepGuard",
    "StepResult",
    "check_optimizer_state",
    "load_incident",
    "load_optimizer_state",
    "missing_grads",
    "optimizer_state_dict",
    "protect",
    "remap_optimizer_rows",
]
name_publicly(globals())
