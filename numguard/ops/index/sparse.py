"""`check_sparse`."""

from __future__ import annotations

import torch
from torch import Tensor

from numguard._core.messages import first_marked, unravel
from numguard._torch import for_ops as internals
from numguard._torch.versions import public_op
from numguard.errors import SparseStructureError
from numguard.ops.index.bounds import check_index
from numguard.reference import sparse as reference

_BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)


@public_op
def check_sparse(tensor: Tensor, *, name: str | None = None) -> Tensor:
    """Raise unless a sparse tensor is in bounds and well formed.

    torch does not check this when it builds one, and its kernels then read or write anywhere.

    Args:
        tensor: in the COO, CSR, CSC, BSR or BSC layout.
        name: a label for the counts in `events()` and for messages.

    Returns:
        `tensor` itself.

    Example:
        >>> check_sparse(torch.eye(3).to_sparse()).shape
        torch.Size([3, 3])
    """
    if not reference.is_sparse(tensor):
        found = f"a {tensor.layout} tensor" if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"check_sparse: tensor must be sparse, not {found}")
    if not tensor.is_meta:
        check = _check_coo if tensor.layout is torch.sparse_coo else _check_compressed
        check(tensor.detach(), name or "check_sparse")
    return tensor


def _check_coo(tensor: Tensor, label: str) -> None:
    indices, values = internals.sparse_parts(tensor)
    _require_length(label, "values", len(values), indices.shape[1])
    sizes = torch.tensor(tensor.shape[: len(indices)], dtype=torch.int64, device=indices.device)
    where = f"{label}: indices"
    check_index(indices, sizes[:, None], name=where)
    if tensor.is_coalesced() and len(indices):
        steps = indices.diff(dim=1)
        leading = steps.gather(0, (steps != 0).to(torch.uint8).argmax(0, keepdim=True))
        unordered = torch.nn.functional.pad(leading <= 0, (1, 0))
        _refuse(unordered, indices, where, "is marked coalesced, but is repeated or out of order")


def _check_compressed(tensor: Tensor, label: str) -> None:
    offsets, indices = reference.compressed_indices(tensor)
    values, batch = tensor.values(), offsets.ndim - 1
    block = values.shape[batch + 1 : batch + 3] if tensor.layout in _BLOCKED else (1, 1)
    rows, columns = tensor.shape[batch] // block[0], tensor.shape[batch + 1] // block[1]
    names, sizes = ("crow_indices", "col_indices"), (rows, columns)
    if tensor.layout not in reference.BY_ROW:
        names, sizes = ("ccol_indices", "row_indices"), (columns, rows)
    stored, where = indices.shape[-1], f"{label}: {names[0]}"
    _require_length(label, names[0], offsets.shape[-1], sizes[0] + 1)
    _require_length(label, "values", values.shape[batch], stored)
    check_index(offsets, stored + 1, name=where)
    place = torch.arange(offsets.shape[-1], device=offsets.device)
    _refuse((place == 0) & (offsets != 0), offsets, where, "must be 0")
    falls = offsets.diff(prepend=offsets[..., :1]) < 0
    _refuse(falls, offsets, where, "is less than the one before it")
    is_wrong_end = (place == sizes[0]) & (offsets != stored)
    _refuse(is_wrong_end, offsets, where, f"must be {stored}, the number of values")
    where = f"{label}: {names[1]}"
    check_index(indices, sizes[1], name=where)
    starts = torch.zeros((*indices.shape[:-1], stored + 1), dtype=torch.bool, device=indices.device)
    starts.scatter_(-1, offsets.long(), True)
    unordered = (indices.diff(prepend=indices[..., :1]) <= 0) & ~starts[..., :-1]
    _refuse(unordered, indices, where, "is repeated or out of order within its row or column")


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
