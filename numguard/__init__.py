"""Fused guards against NaN, division by zero, bad indices and broken resumes in PyTorch."""

from numguard.errors import (
    IndexOutOfBoundsError,
    MissingGradientError,
    NonFiniteError,
    NumguardError,
    NumguardWarning,
    OptimizerStateError,
    SparseStructureError,
    TrainingStalledError,
)
from numguard.ledger import events, strict
from numguard.native import build_info
from numguard.ops.bounds import check_index
from numguard.ops.clip import clip_grad_norm_
from numguard.ops.coordinates import CoordinateMap, sparse_add
from numguard.ops.div import safe_div
from numguard.ops.finite import all_finite, check_finite_
from numguard.ops.grid_sample import safe_grid_sample
from numguard.ops.index import (
    safe_gather,
    safe_index,
    safe_index_add_,
    safe_index_select,
    safe_scatter_,
)
from numguard.ops.norm import safe_norm, safe_normalize
from numguard.ops.project import safe_project
from numguard.ops.report import BadTensor, FiniteReport
from numguard.ops.singular import safe_acos, safe_asin, safe_atan2, safe_log, safe_pow, safe_sqrt
from numguard.ops.softmax import safe_softmax
from numguard.ops.sparse import check_sparse
from numguard.ops.to_index import to_index
from numguard.tracing import Origin, Trace, trace
from numguard.training import (
    CheckedDataset,
    LoadReport,
    MissingGrad,
    StepGuard,
    StepResult,
    check_optimizer_state,
    load_optimizer_state,
    missing_grads,
    optimizer_state_dict,
    remap_optimizer_rows,
)

__version__ = "0.1.0"

__all__ = [
    "BadTensor",
    "CheckedDataset",
    "CoordinateMap",
    "FiniteReport",
    "IndexOutOfBoundsError",
    "LoadReport",
    "MissingGrad",
    "MissingGradientError",
    "NonFiniteError",
    "NumguardError",
    "NumguardWarning",
    "OptimizerStateError",
    "Origin",
    "SparseStructureError",
    "StepGuard",
    "StepResult",
    "Trace",
    "TrainingStalledError",
    "all_finite",
    "build_info",
    "check_finite_",
    "check_index",
    "check_optimizer_state",
    "check_sparse",
    "clip_grad_norm_",
    "events",
    "load_optimizer_state",
    "missing_grads",
    "optimizer_state_dict",
    "remap_optimizer_rows",
    "safe_acos",
    "safe_asin",
    "safe_atan2",
    "safe_div",
    "safe_gather",
    "safe_grid_sample",
    "safe_index",
    "safe_index_add_",
    "safe_index_select",
    "safe_log",
    "safe_norm",
    "safe_normalize",
    "safe_pow",
    "safe_project",
    "safe_scatter_",
    "safe_softmax",
    "safe_sqrt",
    "sparse_add",
    "strict",
    "to_index",
    "trace",
]
