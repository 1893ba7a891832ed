"""Turning what users pass into tensors, with errors that name the argument."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from numguard._core.arrays import from_array, require_writable
from numguard._core.messages import dtype_name
from numguard._torch import for_ops as internals

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)  # that math ops work in
ARRAYS = (np.ndarray, np.generic)
NUMBERS = (int, float, torch.SymInt, torch.SymFloat)


def wants_numpy(*values: Any) -> bool:
    """NumPy in, and no tensor, gives NumPy out."""
    return any(isinstance(value, ARRAYS) for value in values) and not _tensors_in(values)


def _tensors_in(values: Sequence[Any]) -> list[Tensor]:
    """A camera may be a sequence of them."""
    nested = [_tensors_in(each) for each in values if isinstance(each, (list, tuple))]
    return [each for each in values if isinstance(each, Tensor)] + [x for y in nested for x in y]


def snapshots(values: Sequence[Any], beside: Sequence[Any] = ()) -> Sequence[Any]:
    """With copies of the arrays if backward may read them, since autograd sees no write to one."""
    if not any(isinstance(x, np.ndarray) for x in values) or not torch.is_grad_enabled():
        return values
    is_recorded = any(x.requires_grad for x in _tensors_in([*values, *beside]))
    return [x.copy() if is_recorded and isinstance(x, np.ndarray) else x for x in values]


def respell(op: str, spelled: dict[str, Any], **given: Any) -> list[Any]:
    """The values of some arguments, each of which may have come by torch's name for it instead."""
    for key in spelled:
        if key not in given or given[key] is not None:
            fault = "multiple values for" if key in given else "an unexpected keyword"
            raise TypeError(f"{op}() got {fault} argument {key!r}")
    return [spelled.get(key, value) for key, value in given.items()]


def as_tensor(op: str, argument: str, value: Any) -> Tensor:
    """A dense tensor, which shares its memory with a tensor or an array."""
    if isinstance(value, Tensor):
        if value.layout is not torch.strided or value.is_nested:
            raise TypeError(f"{op}: {argument} must be a dense tensor")
        return value
    if isinstance(value, ARRAYS):
        if isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{op}: {argument} is a masked array, whose mask would be lost")
        return from_array(value, f"{op}: {argument}")
    if isinstance(value, (int, torch.SymInt)) and -(2**63) <= value < 2**63:
        return torch.scalar_tensor(value, dtype=torch.int64, device="cpu")
    if isinstance(value, NUMBERS):
        return number_tensor(value)
    raise TypeError(
        f"{op}: {argument} must be a tensor, an array or a number, not {type(value).__name__}"
    )


def number_tensor(value: Any) -> Tensor:
    return torch.scalar_tensor(float(value), dtype=torch.float64, device="cpu")


def require_real(op: str, argument: str, tensor: Tensor) -> None:
    if tensor.dtype not in FLOATS and (tensor.is_floating_point() or tensor.is_complex()):
        raise TypeError(
            f"{op}: {argument} is {dtype_name(tensor.dtype)}; use float64, float32, float16, "
            "bfloat16 or an integer type"
        )


def as_floats(op: str, argument: str, value: Any, numpy: bool) -> Tensor:
    """A tensor of floats. Integers become the default float type of torch, or of NumPy."""
    tensor = as_tensor(op, argument, value)
    if tensor.dtype in FLOATS and isinstance(value, (Tensor, *ARRAYS)):
        return tensor
    require_real(op, argument, tensor)
    return tensor.to(torch.float64 if numpy else torch.get_default_dtype())


def as_integers(op: str, argument: str, value: Any) -> Tensor:
    """A tensor of int32 or int64. Narrower integers are widened."""
    if isinstance(value, bool):  # torch would read it as a mask
        raise TypeError(f"{op}: {argument} must be int32 or int64, not bool")
    if isinstance(value, (list, tuple, range)):
        value = torch.tensor(value, device="cpu", dtype=None if len(value) else torch.int64)
    tensor = as_tensor(op, argument, value)
    if tensor.dtype is torch.int64 or tensor.dtype is torch.int32:
        return tensor
    if tensor.dtype in (torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32):
        return tensor.long()
    hint = "; numguard.to_index converts floats safely" if tensor.is_floating_point() else ""
    raise TypeError(
        f"{op}: {argument} must be int32 or int64, not {dtype_name(tensor.dtype)}{hint}"
    )


def as_int(op: str, argument: str, value: Any) -> int:
    if isinstance(value, (int, torch.SymInt)):
        number: Any = value
    elif hasattr(value, "__index__"):
        number = operator.index(value)
    else:
        raise TypeError(f"{op}: {argument} must be an integer, not {type(value).__name__}")
    if type(number) is int and not -(2**63) <= number < 2**63:
        raise ValueError(f"{op}: {argument}={number} does not fit an int64")
    return number


def as_dim(op: str, dim: Any, ndim: int) -> int:
    """From 0. As in torch, a 0-dim tensor counts as having one dimension."""
    dim, ndim = as_int(op, "dim", dim), max(ndim, 1)
    if not -ndim <= dim < ndim:
        raise ValueError(f"{op}: dim={dim} is not a dimension of a {ndim}-dim input")
    # A compiler may have made the number symbolic, and a comparison has it look at the value.
    return next(each for each in range(ndim) if each == dim % ndim)


def as_eps(op: str, eps: float) -> float:
    if not float(eps) >= 0:
        raise ValueError(f"{op}: eps must be 0 or more, not {eps}")
    return float(eps)


def as_finite_fill(op: str, fill: float, dtype: torch.dtype) -> float:
    if not abs(float(fill)) <= torch.finfo(dtype).max:
        raise ValueError(f"{op}: fill={fill} is not finite in {dtype_name(dtype)}")
    return float(fill)


def as_element(op: str, argument: str, value: Any, dtype: torch.dtype) -> Any:
    """A number that `dtype` can hold."""
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, (int, float, complex)):
        raise TypeError(f"{op}: {argument} must be a number, not {type(value).__name__}")
    if isinstance(value, complex):
        fits = dtype.is_complex
    elif dtype.is_floating_point or dtype.is_complex:
        fits = value == 0 or abs(value) == math.inf or not abs(value) > torch.finfo(dtype).max
    else:
        lowest, highest = (
            (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
        fits = lowest <= value <= highest and value == int(value)
        value = int(value) if fits else value
    if not fits:
        raise ValueError(f"{op}: {argument}={value} is not a value of {dtype_name(dtype)}")
    return value


def as_choice(op: str, argument: str, value: Any, choices: Sequence[Any]) -> Any:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{op}: {argument} must be one of {listed}, not {value!r}")
    return value


def as_overflow(op: str, overflow: str) -> str:
    return as_choice(op, "overflow", overflow, ("fill", "saturate"))


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """From the CPU to a GPU this never waits, and the source may change straight after."""
    if tensor.is_cpu and device.type == "cuda" and internals.is_plain_eager():
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"a CUDA graph cannot capture a copy from the CPU. Pass a tensor on {device}."
            )
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        return staged.copy_(tensor).to(device, non_blocking=True)
    return tensor.to(device, non_blocking=device.type == "cuda")


def require_same_device(op: str, **tensors: Tensor) -> None:
    (first_name, first), *others = tensors.items()
    for name, tensor in others:
        if tensor.device != first.device:
            raise ValueError(
                f"{op}: {first_name} is on {first.device}, but {name} is on {tensor.device}"
            )


def require_shape(
    op: str, argument: str, tensor: Tensor, endings: Sequence[tuple[int, ...]], hint: str = ""
) -> None:
    shape = tuple(tensor.shape)
    if not any(shape[-len(ending) :] == ending for ending in endings):
        forms = " or ".join(f"(..., {', '.join(map(str, ending))})" for ending in endings)
        raise ValueError(f"{op}: {argument} must have shape {forms}, not {shape}.{hint}")


def require_broadcast(op: str, names: Sequence[str], first: Tensor, last: Tensor) -> None:
    if broadcast(first.shape, last.shape) is None:
        raise ValueError(
            f"{op}: {names[0]} has shape {tuple(first.shape)} and {names[-1]} has "
            f"{tuple(last.shape)}, which do not broadcast"
        )


def broadcast(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...] | None:
    """The common shape, or None. `torch.broadcast_shapes` takes longer than a small op does."""
    extra = len(first) - len(second)
    first, second = (1,) * -extra + tuple(first), (1,) * extra + tuple(second)
    if any(a != b and a != 1 and b != 1 for a, b in zip(first, second, strict=True)):
        return None
    return tuple(b if a == 1 else a for a, b in zip(first, second, strict=True))


def autocast_to_float32(value: Any, devices: tuple[str, ...] = ("cuda",)) -> Any:
    """What autocast does to the input of an op that it runs in float32 on these devices."""
    if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16):
        device = value.device.type
        if device in devices and torch.is_autocast_enabled(device):
            return value.float()
    return value


def write_all(op: str, values: Sequence[Tensor], outs: Sequence[Any]) -> list[Any]:
    """As torch's `out=`, but written only once the op can no longer raise."""
    targets = [_target(op, value, out) for value, out in zip(values, outs, strict=True)]
    for target, value in zip(targets, values, strict=True):
        (target if target.shape == value.shape else target.resize_(value.shape)).copy_(value)
    return list(outs)


def _target(op: str, value: Tensor, out: Any) -> Tensor:
    if not isinstance(out, (Tensor, np.ndarray)):
        raise TypeError(f"{op}: out must be a tensor or an array, not {type(out).__name__}")
    target = as_tensor(op, "out", out)
    if value.requires_grad or (target.requires_grad and torch.is_grad_enabled()):
        raise RuntimeError(f"{op}: out= does not support autograd, but an argument requires grad")
    require_writable(out, f"{op}: out")
    require_same_device(op, result=value, out=target)
    # A narrower one could overflow, and so undo the guard unseen.
    if torch.promote_types(value.dtype, target.dtype) is not target.dtype:
        raise TypeError(
            f"{op}: out is {dtype_name(target.dtype)}, which cannot hold {dtype_name(value.dtype)}"
        )
    if target.shape != value.shape and target is not out:
        raise ValueError(f"{op}: out has shape {out.shape}, not {tuple(value.shape)}")
    return target


def deliver(value: Tensor, mask: Tensor | None, numpy: bool, op: str = "", out: Any = None) -> Any:
    """The value, with the mask if there is one; as arrays, or NumPy scalars, if `numpy`."""
    if out is not None:
        (result,) = write_all(op, [value], [out])
    else:
        result = _as_array(value) if numpy else value
    return result if mask is None else (result, _as_array(mask) if numpy else mask)


def _as_array(tensor: Tensor) -> Any:
    return tensor.numpy() if tensor.ndim else tensor.numpy()[()]
