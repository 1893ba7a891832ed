"""The structure of sparse tensors, for which there is no kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from numguard._core.arrays import dense_values
from numguard._core.messages import first_marked, unravel
from numguard._torch import for_ops as internals
from numguard.errors import SparseStructureError
from numguard.reference.finite import is_bad

_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
_BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)


def is_sparse(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and "sparse" in str(leaf.layout)


def _compressed_indices(tensor: Tensor) -> tuple[Tensor, Tensor]:
    if tensor.layout in _BY_ROW:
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
            *_compressed_indices(tensor),
            bad,
            tensor.shape,
            layout=tensor.layout,
            check_invariants=False,
        ).to_sparse_coo()
    indices, values = internals.sparse_parts(marks.coalesce())
    entry, *within = unravel(first_marked(values), values.shape)
    return (*indices[:, entry].tolist(), *within)


def check_structure(tensor: Tensor, label: str, check_index: Callable[..., Any]) -> None:
    check = _check_coo if tensor.layout is torch.sparse_coo else _check_compressed
    check(tensor, label, check_index)


def _check_coo(tensor: Tensor, label: str, check_index: Callable[..., Any]) -> None:
    indices, values = internals.sparse_parts(tensor)
    _require_length(label, "values", len(values), indices.shape[1])
    sizes = torch.tensor(tensor.shape[: len(indices)], dtype=torch.int64, device=indices.device)
    check_index(indices, sizes[:, None], name=f"{label}: indices")
    if tensor.is_coalesced() and len(indices):
        steps = indices.diff(dim=1)
        leading = steps.gather(0, (steps != 0).to(torch.uint8).argmax(0, keepdim=True))
        unordered = torch.nn.functional.pad(leading <= 0, (1, 0))
        _refuse(
            unordered,
            indices,
            f"{label}: indices",
            "is marked coalesced, but is repeated or out of order",
        )


def _check_compressed(tensor: Tensor, label: str, check_index: Callable[..., Any]) -> None:
    offsets, indices = _compressed_indices(tensor)
    values, batch = tensor.values(), offsets.ndim - 1
    block = values.shape[batch + 1 : batch + 3] if tensor.layout in _BLOCKED else (1, 1)
    rows, columns = tensor.shape[batch] // block[0], tensor.shape[batch + 1] // block[1]
    names, sizes = ("crow_indices", "col_indices"), (rows, columns)
    if tensor.layout not in _BY_ROW:
        names, sizes = ("ccol_indices", "row_indices"), (columns, rows)
    stored, where = indices.shape[-1], f"{label}: {names[0]}"
    _require_length(label, names[0], offsets.shape[-1], sizes[0] + 1)
    _require_length(label, "values", values.shape[batch], stored)
    check_index(offsets, stored + 1, name=where)
    place = torch.arange(offsets.shape[-1], device=offsets.device)
    _refuse((place == 0) & (offsets != 0), offsets, where, "must be 0")
    _refuse(
        offsets.diff(prepend=offsets[..., :1]) < 0, offsets, where, "is less than the one before it"
    )
    _refuse(
        (place == sizes[0]) & (offsets != stored),
        offsets,
        where,
        f"must be {stored}, the number of values",
    )
    check_index(indices, sizes[1], name=f"{label}: {names[1]}")
    starts = torch.zeros((*indices.shape[:-1], stored + 1), dtype=torch.bool, device=indices.device)
    starts.scatter_(-1, offsets.long(), True)
    unordered = (indices.diff(prepend=indices[..., :1]) <= 0) & ~starts[..., :-1]
    _refuse(
        unordered,
        indices,
        f"{label}: {names[1]}",
        "is repeated or out of order within its row or column",
    )


def _require_length(label: str, part: str, length: int, expected: int) -> None:
    if length != expected:
        message = f"{label}: {part} has {length} entries, but must have {expected}"
        raise SparseStructureError(message, value=length, position=(), size=expected, count=1)


def _refuse(marks: Tensor, values: Tensor, where: str, fault: str) -> None:
    if count := int(marks.sum()):
        position = unravel(first_marked(marks), marks.shape)
        value = int(values[position])
        raise SparseStructureError(
            f"{where}: {value} at position {list(position)} {fault} ({count} such)\n"
            "Build the tensor as COO and call coalesce(), which sorts and merges entries.",
            value=value,
            position=position,
            count=count,
        )
