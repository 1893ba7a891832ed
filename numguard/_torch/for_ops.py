"""The private torch APIs that the ops need, each behind one name."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad

from numguard._torch import versions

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


def derivative_levels() -> list[str]:
    """`"grad"` or `"jvp"` for each active transform that differentiates, outermost first."""
    kinds = (each.key().name.lower() for each in torch._C._functorch.get_interpreter_stack() or ())
    return [kind for kind in kinds if kind in ("grad", "jvp")]


# Dispatch keys that are off inside a mode. Without the first, reading a lazy zero crashes.
LAZY_KEYS = ("ZeroTensor", "Negative", "Conjugate")
_TRANSFORM_KEYS = (
    "FuncTorchDynamicLayerFrontMode",
    "FuncTorchDynamicLayerBackMode",
    "FuncTorchGradWrapper",
)


def in_mode_handler() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch.DispatchKey.ZeroTensor)


@contextlib.contextmanager
def as_outside_a_mode() -> Iterator[None]:
    """For a kernel written in Python, which may use `torch.func` and lazy views."""
    with contextlib.ExitStack() as stack:
        for key in LAZY_KEYS + _TRANSFORM_KEYS:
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
    kind = versions.dtensor_class()
    return kind is not None and isinstance(tensor, kind)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a COO tensor as they are stored, coalesced or not."""
    return tensor._indices(), tensor._values()


def wrapper_tensor(cls: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    """A CPU tensor of class `cls` that has a shape and a dtype and no storage."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))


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


def is_tracked(tensor: torch.Tensor) -> bool:
    """Whether it requires a gradient at any level of the transforms that wrap it."""
    while not tensor.requires_grad and torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """What a view is a view of, or the tensor itself."""
    return tensor if tensor._base is None else tensor._base


@contextlib.contextmanager
def marked(key: str) -> Iterator[None]:
    """Sets a mark in this thread, which autograd carries into the threads that run its backward."""
    was_marked = is_marked(key)
    _stash(key, True)
    try:
        yield
    finally:
        _stash(key, was_marked)  # torch 2.11 cannot remove one


def _stash(key: str, value: bool) -> None:
    # torch 2.11 releases a reference that it never took. Later, one too many harms no bool.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    torch._C._stash_obj_in_tls(key, value)


def is_marked(key: str) -> bool:
    return torch._C._is_key_in_tls(key) and torch._C._get_obj_in_tls(key)


def bare_apply(function: Any) -> Any:
    """An `autograd.Function`'s `apply`, without the Python that prepares for `torch.func`."""
    return super(torch.autograd.Function, function).apply


def replace_engine_entry(function: Any, method: Any) -> None:
    """The engine then calls `method(ctx, gradient)`. Compiled autograd still traces `backward`."""
    function._backward_cls.apply = method


def _holds_values(tensor: torch.Tensor) -> bool:
    """For a tensor whose data lies at its offset from null."""
    if tensor._is_zerotensor() or torch._is_functional_tensor(tensor):
        return False
    if tensor.untyped_storage().nbytes() == 0:
        raise ValueError("this tensor's storage has been freed, so it has no values to read")
    return True


# DLPack's code for each type.
TYPE_CODES = {
    dtype: code
    for code, names in {
        0: "int64 int32 int16 int8", 1: "uint64 uint32 uint16 uint8", 2: "float64 float32 float16",
        4: "bfloat16", 5: "complex128 complex64 complex32", 6: "bool", 10: "float8_e4m3fn",
        11: "float8_e4m3fnuz", 12: "float8_e5m2", 13: "float8_e5m2fnuz", 14: "float8_e8m0fnu",
    }.items()
    for dtype in filter(None, map(versions.dtype_named, names.split()))
}  # fmt: skip


def _for_stand_in() -> SimpleNamespace:
    """What csrc/bindings/stand_in.cpp calls. ROCm's tensors also say that they are CUDA's."""
    stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return SimpleNamespace(
        data_ptr=torch.Tensor.data_ptr,
        stride=torch.Tensor.stride,
        codes={dtype: code << 8 | 8 * dtype.itemsize for dtype, code in TYPE_CODES.items()},
        current_stream=stream if torch.version.cuda else None,
    )


def for_extension() -> dict[str, Any]:
    """What csrc/bindings/torch.h calls. All that a healthy call needs are C functions."""
    tensor = torch.Tensor
    public = (
        "empty_like is_grad_enabled is_inference_mode_enabled is_autocast_enabled get_num_threads "
        "linalg cat"
    )
    methods = "new_empty is_neg is_conj is_inference storage_offset"
    return {
        **{name: getattr(torch, name) for name in public.split()},
        **{name: getattr(tensor, name) for name in methods.split()},
        "table": versions.exchange_table,
        "stand_in": _for_stand_in(),
        "holds_values": _holds_values,
        "dispatch_modes": _dispatch_modes,
        "is_jit_tracing": _is_jit_tracing,
        "in_func_transform": in_func_transform,
        "forward_ad": forward_ad,
        "has_function_modes": torch._C._is_torch_function_mode_enabled,
        "without_function_modes": torch._C.DisableTorchFunction,
        "is_deterministic": torch._C._get_deterministic_algorithms,
        "increment_version": versions.increment_version,
        "exchange_device": torch.cuda._exchange_device,
        "restore_device": torch.cuda._maybe_exchange_device,
    }
