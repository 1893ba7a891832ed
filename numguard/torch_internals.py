"""The private torch APIs that the ops need, each behind one name."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.autograd import forward_ad

is_compiling = torch.compiler.is_compiling
in_func_transform = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing


def in_forward_ad() -> bool:
    """Dual tensors say `requires_grad=False`, so only the active level gives them away."""
    return forward_ad._current_level >= 0


def is_observed() -> bool:
    """Whether a compiler, tracer or dispatch mode must see ops, so none may bypass torch."""
    return is_compiling() or _dispatch_modes() > 0 or _is_jit_tracing()


def is_plain_eager() -> bool:
    """Whether nothing is watching or transforming ops."""
    return not (is_observed() or in_func_transform() or in_forward_ad())


def is_dtensor(tensor: torch.Tensor) -> bool:
    # Importing DTensor is slow, and none can exist until someone else has done so.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a COO tensor as they are stored, coalesced or not."""
    return tensor._indices(), tensor._values()


def wrapper_tensor(cls: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    """A CPU tensor of class `cls` that has a shape and a dtype and no storage."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device="cpu")


def softmax_backward(gradient: torch.Tensor, output: torch.Tensor, dim: int) -> torch.Tensor:
    return torch._softmax_backward_data(gradient, output, dim, output.dtype)
