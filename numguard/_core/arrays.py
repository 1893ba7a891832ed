"""Arrays and every kind of tensor as plain dense ones, without a copy."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from numguard._torch import for_ops as internals

Leaf = Tensor | np.ndarray | np.generic | float | complex


class ForeignArray(torch.Tensor):
    """An array that torch cannot alias: negatively strided, misaligned or byte-swapped.

    The kernels read `array` where it lies. Any torch op sees a copy, and `copy_` writes back.
    """

    array: np.ndarray
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, array: np.ndarray) -> ForeignArray:
        wrapper = internals.wrapper_tensor(cls, array.shape, torch_dtype(array.dtype))
        wrapper.array = array
        return wrapper

    def materialize(self) -> torch.Tensor:
        return torch.from_numpy(self.array.astype(self.array.dtype.newbyteorder("="), order="C"))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten.new_empty.default:
            return func(
                torch.empty(0, dtype=args[0].dtype, device="cpu"), *args[1:], **kwargs or {}
            )
        if func is torch.ops.aten.empty_like.default:
            return args[0].new_empty(args[0].shape, dtype=(kwargs or {}).get("dtype"))
        plain_args, plain_kwargs = tree_map_only(cls, cls.materialize, (args, kwargs or {}))
        result = func(*plain_args, **plain_kwargs)
        if func._schema.is_mutable and isinstance(args[0], cls):
            args[0].array[...] = result.numpy()
            return args[0]
        return result


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype.newbyteorder("="))).dtype


def from_array(array: np.ndarray | np.generic, argument: object) -> torch.Tensor:
    """A tensor over the memory of `array`. The caller must not write to a read-only one."""
    if internals.is_compiling():
        return torch.as_tensor(array)
    array = np.asarray(array)
    try:
        flags = array.flags
        if flags.aligned:
            try:
                return torch.from_numpy(array if flags.writeable else _writable_alias(array))
            except ValueError:  # strides or a byte order that torch has no words for
                pass
        return ForeignArray(array)
    except TypeError:
        raise TypeError(f"{argument} has dtype {array.dtype}, which is not supported") from None


def dense_values(leaf: Leaf, name: object = "") -> Tensor:
    """The strided tensor in which `leaf` keeps its numbers."""
    if type(leaf) is Tensor and leaf.layout is torch.strided and not leaf.is_nested:
        return leaf
    if isinstance(leaf, (np.ndarray, np.generic)):
        if isinstance(leaf, np.ma.MaskedArray):
            leaf = leaf.filled(0)
        if leaf.dtype.char in "gG":  # no torch dtype is this wide, and the sign keeps the class
            parts = np.where(np.isfinite(leaf.real), leaf.imag, leaf.real)
            leaf = np.where(np.isfinite(leaf), 0, parts).astype(np.float64)
        return from_array(leaf, name)
    if not isinstance(leaf, Tensor):
        dtype = torch.float64 if isinstance(leaf, float) else torch.cdouble
        return torch.tensor(leaf, dtype=dtype, device="cpu")
    if internals.is_dtensor(leaf):
        return leaf.to_local()  # type: ignore[attr-defined]
    if leaf.layout is torch.sparse_coo:
        return internals.sparse_parts(leaf)[1]
    if leaf.is_mkldnn:
        return leaf.to_dense()
    return leaf.values() if leaf.is_nested or leaf.layout is not torch.strided else leaf


def require_writable(leaf: Leaf, name: object) -> None:
    """Refuse what a torch in-place op would refuse, before anything is written."""
    if isinstance(leaf, np.ndarray):
        if not leaf.flags.writeable:
            raise ValueError(f"{name} is a read-only array, so it cannot be changed in place")
        if isinstance(leaf, np.ma.MaskedArray) or leaf.dtype.char in "gG":
            raise TypeError(f"{name} is a masked or long double array, which can only be read")
    elif not isinstance(leaf, Tensor):
        raise ValueError(f"{name} is a number, so it cannot be changed in place")
    elif leaf.is_mkldnn:
        raise TypeError(f"{name} is an mkldnn tensor, which can only be read")
    elif leaf.requires_grad and torch.is_grad_enabled():
        if internals.base_of(leaf).is_leaf:
            raise RuntimeError(
                f"{name} is a leaf that requires grad, or a view of one, so it cannot be changed "
                "in place. Call this under torch.no_grad()."
            )
    elif not internals.is_compiling() and leaf.is_inference():  # noqa: SIM102
        if not torch.is_inference_mode_enabled():
            raise RuntimeError(f"{name} can be changed in place only inside inference_mode")


def _writable_alias(array: np.ndarray) -> np.ndarray:
    # torch warns about a read-only array even when nothing will write to it.
    interface = dict(array.__array_interface__, data=(array.__array_interface__["data"][0], False))
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
