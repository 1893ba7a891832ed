"""Elementwise ops with a singular point. Where one steps in, the gradient is 0."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from numguard._core import arguments
from numguard._core.arguments import autocast_to_float32
from numguard._core.arrays import torch_dtype
from numguard._core.messages import HOW_TO_REPAIR
from numguard._core.policy import choose
from numguard._core.router import Call, Inputs
from numguard.ops.math.elementwise import ElementwiseOp, is_host_number
from numguard.reference import singular as reference


class _Log(ElementwiseOp):
    def constants(self, call: Call, inputs: Inputs) -> tuple[float, float, float]:
        return 0.0, 0.0, reference.LOG_FLOOR[call.options[0]]


class _Pow(ElementwiseOp):
    def numpy_type(self, common: np.dtype) -> torch.dtype:
        return torch_dtype(common) if common.kind == "f" else torch.float64

    def constants(self, call: Call, inputs: Inputs) -> tuple[float, float, float]:
        exponent = inputs[1]
        return 0.0, 0.0, exponent.item() if is_host_number(exponent) else math.nan


_SQRT = ElementwiseOp(
    "sqrt", ["x"], reference.sqrt, f"sqrt needs x >= 0, and its gradient x > 0. {HOW_TO_REPAIR}"
)
_LOG = _Log("log", ["x"], reference.log, f"log needs x > 0. {HOW_TO_REPAIR}")
_ACOS = ElementwiseOp(
    "acos", ["x"], reference.acos, f"acos needs |x| <= 1, and its gradient |x| < 1. {HOW_TO_REPAIR}"
)
_ASIN = ElementwiseOp(
    "asin", ["x"], reference.asin, f"asin needs |x| <= 1, and its gradient |x| < 1. {HOW_TO_REPAIR}"
)
_POW = _Pow(
    "pow",
    ["base", "exponent"],
    reference.pow,
    f"The power, or a derivative of it, is not finite there. {HOW_TO_REPAIR}",
)
_ATAN2 = ElementwiseOp(
    "atan2", ["y", "x"], reference.atan2, f"The origin has no angle. {HOW_TO_REPAIR}"
)


def safe_sqrt(
    input: Any, *, on_bad: str = "fill", return_mask: bool = False, name: str | None = None
) -> Any:
    """`torch.sqrt`, but 0 where `input <= 0` or is not finite."""
    return _SQRT.run((input,), on_bad, return_mask, name)


def safe_log(
    input: Any, *, on_bad: str = "fill", return_mask: bool = False, name: str | None = None
) -> Any:
    """`torch.log`, but the log of the smallest subnormal for `input <= 0`; 0 if not finite."""
    return _LOG.run((autocast_to_float32(input),), on_bad, return_mask, name)


def safe_acos(
    input: Any, *, on_bad: str = "fill", return_mask: bool = False, name: str | None = None
) -> Any:
    """`torch.acos`, but the value at the nearer end where `|input| >= 1`, and 0 for NaN or inf."""
    return _ACOS.run((autocast_to_float32(input),), on_bad, return_mask, name)


def safe_asin(
    input: Any, *, on_bad: str = "fill", return_mask: bool = False, name: str | None = None
) -> Any:
    """`torch.asin`, but the value at the nearer end where `|input| >= 1`, and 0 for NaN or inf."""
    return _ASIN.run((autocast_to_float32(input),), on_bad, return_mask, name)


def safe_atan2(
    input: Any,
    other: Any,
    *,
    on_bad: str = "fill",
    return_mask: bool = False,
    name: str | None = None,
) -> Any:
    """`torch.atan2`, but 0 at the origin and for NaN."""
    return _ATAN2.run((input, other), on_bad, return_mask, name)


def safe_pow(
    input: Any,
    exponent: Any,
    *,
    on_bad: str = "fill",
    return_mask: bool = False,
    name: str | None = None,
) -> Any:
    """`torch.pow`, but 0 where that is not finite. An undefined partial derivative is 0."""
    if _is_integer(input) and _is_integer(exponent):  # the result is an integer too, so never NaN
        choose("safe_pow", on_bad, name)
        numpy = arguments.wants_numpy(input, exponent)
        base = (
            input
            if isinstance(exponent, torch.Tensor)
            else arguments.as_tensor("safe_pow", "input", input)
        )
        value = torch.as_tensor(np.power(input, exponent)) if numpy else torch.pow(base, exponent)
        return arguments.deliver(
            value, torch.ones_like(value, dtype=torch.bool) if return_mask else None, numpy
        )
    return _POW.run(
        (autocast_to_float32(input), autocast_to_float32(exponent)), on_bad, return_mask, name
    )


def _is_integer(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return not (value.is_floating_point() or value.is_complex())
    return isinstance(value, int) or (
        isinstance(value, arguments.ARRAYS) and value.dtype.kind in "biu"
    )
