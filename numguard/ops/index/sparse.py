"""`check_sparse`."""

from __future__ import annotations

from torch import Tensor

from numguard._torch.versions import public_op
from numguard.ops.index.bounds import check_index
from numguard.reference import sparse as reference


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
        reference.check_structure(tensor.detach(), name or "check_sparse", check_index)
    return tensor
