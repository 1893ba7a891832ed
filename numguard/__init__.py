"""Fused guards against NaN, division by zero, bad indices and broken resumes in PyTorch."""

import importlib
import sys
from typing import Any

from numguard import _pickles
from numguard._core.deferred import raise_deferred
from numguard._core.gateway import build_info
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
from numguard.ops.finite.check import all_finite, check_finite_
from numguard.ops.finite.clip import clip_grad_norm_
from numguard.ops.finite.report import BadTensor, FiniteReport
from numguard.ops.geometry.colmap import colmap_camera
from numguard.ops.geometry.grid_sample import safe_grid_sample
from numguard.ops.geometry.project import safe_project
from numguard.ops.geometry.rotation import (
    safe_axis_angle_to_matrix,
    safe_matrix_to_axis_angle,
    safe_matrix_to_quaternion,
    safe_nearest_rotation,
    safe_quaternion_to_matrix,
    safe_rotation_angle,
)
from numguard.ops.geometry.unproject import safe_unproject
from numguard.ops.index.access import (
    safe_gather,
    safe_index,
    safe_index_add_,
    safe_index_select,
    safe_scatter_,
)
from numguard.ops.index.bounds import check_index
from numguard.ops.index.coordinates import CoordinateMap, sparse_add
from numguard.ops.index.sparse import check_sparse
from numguard.ops.index.to_index import to_index
from numguard.ops.linalg.cholesky import safe_cholesky
from numguard.ops.linalg.decompositions import safe_eigh, safe_svd
from numguard.ops.linalg.systems import safe_inv, safe_solve
from numguard.ops.math.div import safe_div
from numguard.ops.math.mean import safe_mean
from numguard.ops.math.norm import safe_norm, safe_normalize
from numguard.ops.math.singular import (
    safe_acos,
    safe_asin,
    safe_atan2,
    safe_exp,
    safe_log,
    safe_logit,
    safe_pow,
    safe_sqrt,
)
from numguard.ops.math.softmax import safe_softmax
from numguard.ops.math.statistics import safe_logsumexp, safe_std, safe_var

__version__ = "0.1.0"

# The tools load on first use. They lean on more of torch's private parts, where a rename must not
# break the ops.
_TOOLS = {
    name: package
    for package, names in {
        "tracing": "Origin Trace trace",
        "training": "CheckedDataset Incident LoadReport MissingGrad StepGuard StepResult "
        "check_optimizer_state load_incident load_optimizer_state missing_grads "
        "optimizer_state_dict protect remap_optimizer_rows",
    }.items()
    for name in names.split()
}
# These are no entry points, but pickles of public objects hold them.
_PICKLED = {"Frame": "tracing", "Step": "tracing", "Protection": "training"}

# The public names are the tools, and each of numguard's classes and functions imported above.
_IMPORTED = [
    name
    for name, value in globals().items()
    if not name.startswith("_") and getattr(value, "__module__", "").startswith("numguard")
]
__all__ = sorted({*_IMPORTED, *_TOOLS})
_pickles.name_publicly(globals())
sys.meta_path.append(_pickles.StoredModules())


def __getattr__(name: str) -> Any:
    if name in ("tracing", "training"):
        return importlib.import_module(f"numguard.{name}")
    home = _TOOLS.get(name) or _PICKLED.get(name)
    if home is None:
        raise AttributeError(f"module 'numguard' has no attribute {name!r}")
    return globals().setdefault(name, getattr(__getattr__(home), name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext numguard` calls. It adds the cell magic `%%numguard`."""
    importlib.import_module("numguard.cli.notebook.magic").load(shell)
