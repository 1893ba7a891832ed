"""The private torch APIs that the ops need, each behind one name."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad

is_compiling = torch.compiler.is_compiling
in_func_transform = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing


def in_forward_ad() -> bool:
    """Dual tensors say `requires_grad=False`, so only the active level gives them away."""
    # Compiled code guards on the first test. Only the second sees a level that it entered itself.
    return forward_ad._current_level >= 0 or _has_dual_level()


def _has_dual_level() -> bool:
    return forward_ad._current_level >= 0


# What torch.compiler.assume_constant_result does, without its slow import of the compiler.
_has_dual_level._dynamo_marked_constant = True  # type: ignore[attr-defined]

# Dispatch keys that are off inside a mode. Without the first, reading a lazy zero crashes.
LAZY_KEYS = ("ZeroTensor", "Negative", "Conjugate")
_TRANSFORM_KEYS = (
    "FuncTorchDynamicLayerFrontMode",
    "FuncTorchDynamicLayerBackMode",
    "FuncTorchGradWrapper",
)


def in_mode_handler() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch.DispatchKey.ZeroTensor)


def as_outside_a_mode() -> contextlib.AbstractContextManager[None]:
    """For a kernel written in Python, which may use `torch.func` and lazy views."""
    return switched_on(LAZY_KEYS + _TRANSFORM_KEYS)


@contextlib.contextmanager
def switched_on(keys: tuple[str, ...]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for key in keys:
            guard = torch._C._SetExcludeDispatchKeyGuard(getattr(torch.DispatchKey, key), False)
            stack.enter_context(guard)
        yield


def is_observed() -> bool:
    """Whether a compiler, tracer or dispatch mode must see ops, so none may bypass torch."""
    return is_compiling() or _dispatch_modes() > 0 or _is_jit_tracing()


def is_transformed() -> bool:
    """Whether forward AD or `torch.func` is active, which only the reference can follow."""
    return in_func_transform() or in_forward_ad()


def is_plain_eager() -> bool:
    """Whether nothing is watching or transforming ops."""
    return not (is_observed() or is_transformed())


def has_values(tensor: torch.Tensor) -> bool:
    """False for a meta or fake tensor. Other subclasses hold real numbers."""
    return not (tensor.is_meta or is_fake(tensor))


def is_dtensor(tensor: torch.Tensor) -> bool:
    # Importing DTensor is slow, and none can exist until someone else has done so.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a COO tensor as they are stored, coalesced or not."""
    return tensor._indices(), tensor._values()


def wrapper_tensor(cls: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    """A CPU tensor of class `cls` that has a shape and a dtype and no storage."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))


def softmax_backward(gradient: torch.Tensor, output: torch.Tensor, dim: int) -> torch.Tensor:
    return torch._softmax_backward_data(gradient, output, dim, output.dtype)


def needs_derivative(tensor: torch.Tensor) -> bool:
    """`requires_grad`, seen through vmap's wrappers, or the presence of a tangent."""
    if is_compiling():
        return tensor.requires_grad
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    if torch._C._functorch.is_gradtrackingtensor(tensor):
        return in_forward_ad() and tensor.is_floating_point()
    return in_forward_ad() and forward_ad.unpack_dual(tensor).tangent is not None


def grid_sample_backward(gradient: torch.Tensor, image: torch.Tensor, *rest: Any) -> Any:
    aten = torch.ops.aten
    kernel = aten.grid_sampler_2d_backward if image.ndim == 4 else aten.grid_sampler_3d_backward
    return kernel(gradient, image, *rest)
