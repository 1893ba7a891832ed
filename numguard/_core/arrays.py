"""NumPy arrays as tensors, without a copy."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from numguard._torch import for_ops as internals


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


def from_array(array: np.ndarray | np.generic, argument: str) -> torch.Tensor:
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


def _writable_alias(array: np.ndarray) -> np.ndarray:
    # torch warns about a read-only array even when nothing will write to it.
    interface = dict(array.__array_interface__, data=(array.__array_interface__["data"][0], False))
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
