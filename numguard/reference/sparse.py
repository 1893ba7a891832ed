"""Reading sparse tensors, for which there is no kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from numguard._core.arrays import dense_values
from numguard._core.messages import first_marked, unravel
from numguard._torch import for_ops as internals
from numguard.reference.finite import is_bad

BY_ROW = (torch.sparse_csr, torch.sparse_bsr)


def is_sparse(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and "sparse" in str(leaf.layout)


def compressed_indices(tensor: Tensor) -> tuple[Tensor, Tensor]:
    if tensor.layout in BY_ROW:
        return tensor.crow_indices(), tensor.col_indices()
    return tensor.ccol_indices(), tensor.row_indices()


def first_bad_index(tensor: Tensor) -> tuple[int, ...]:
    """Where the first bad value of a sparse tensor stands in the dense one."""
    bad = is_bad(dense_values(tensor))
    if tensor.layout is torch.sparse_coo:
        indices = internals.sparse_parts(tensor)[0]
        marks = torch.sparse_coo_tensor(indices, bad, tensor.shape, check_invariants=False)
    else:
        marks = torch.sparse_compressed_tensor(
            *compressed_indices(tensor),
            bad,
            tensor.shape,
            layout=tensor.layout,
            check_invariants=False,
        ).to_sparse_coo()
    indices, values = internals.sparse_parts(marks.coalesce())
    entry, *within = unravel(first_marked(values), values.shape)
    return (*indices[:, entry].tolist(), *within)
