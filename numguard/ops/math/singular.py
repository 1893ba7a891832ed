"""Elementwise ops with a singular point. Where one steps in, the gradient is 0."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from numguard._core import arguments
from numguard._core.messages import HOW_TO_REPAIR
from numguard._core.router import Call, Inputs, Result
from numguard.ops.math.elementwise import ElementwiseOp
from numguard.reference import singular as reference


class _Pow(ElementwiseOp):
    def evaluate(self, call: Call, inputs: Inputs) -> Result:
        if not all(map(_is_integer, inputs)):
            return super().evaluate(call, inputs)
        base, exponent = inputs  # the result is an integer too, so never NaN
        if arguments.wants_numpy(*inputs):
            value = torch.as_tensor(np.power(base, exponent))
        else:
            is_number = not isinstance(exponent, torch.Tensor)
            value = torch.pow(
                arguments.as_tensor(self.name, "input", base) if is_number else base, exponent
            )
        return value, torch.ones_like(value, dtype=torch.bool) if call.with_mask else None


def _unary(stem: str, needs: str, autocasts: bool = True) -> ElementwiseOp:
    hint = f"{stem} needs {needs}. {HOW_TO_REPAIR}"
    return ElementwiseOp(f"safe_{stem}", ["x"], getattr(reference, stem), hint, autocasts=autocasts)


_SQRT = _unary("sqrt", "x >= 0, and its gradient x > 0", autocasts=False)
_LOG = _unary("log", "x > 0")
_ACOS = _unary("acos", "|x| <= 1, and its gradient |x| < 1")
_ASIN = _unary("asin", "|x| <= 1, and its gradient |x| < 1")
_ATAN2 = ElementwiseOp(
    "safe_atan2", ["y", "x"], reference.atan2, f"The origin has no angle. {HOW_TO_REPAIR}"
)
_POW = _Pow(
    "safe_pow",
    ["base", "exponent"],
    reference.pow,
    f"The power, or a derivative of it, is not finite there. {HOW_TO_REPAIR}",
    autocasts=True,
    numpy_integers=np.float64,
)


def safe_sqrt(
    input: Any,
    *,
    on_bad: str = "fill",
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
) -> Any:
    """`torch.sqrt`, but 0 where `input <= 0` or is not finite."""
    return _SQRT.enter(out, on_bad, return_mask, name, None, 0.0, 0.0, "fill", input)


def safe_log(
    input: Any,
    *,
    on_bad: str = "fill",
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
) -> Any:
    """`torch.log`, but the log of the smallest subnormal for `input <= 0`; 0 if not finite."""
    return _LOG.enter(out, on_bad, return_mask, name, None, 0.0, 0.0, "fill", input)


def safe_acos(
    input: Any,
    *,
    on_bad: str = "fill",
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
) -> Any:
    """`torch.acos`, but the value at the nearer end where `|input| >= 1`, and 0 for NaN or inf."""
    return _ACOS.enter(out, on_bad, return_mask, name, None, 0.0, 0.0, "fill", input)


def safe_asin(
    input: Any,
    *,
    on_bad: str = "fill",
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
) -> Any:
    """`torch.asin`, but the value at the nearer end where `|input| >= 1`, and 0 for NaN or inf."""
    return _ASIN.enter(out, on_bad, return_mask, name, None, 0.0, 0.0, "fill", input)


def safe_atan2(
    input: Any,
    other: Any,
    *,
    on_bad: str = "fill",
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
) -> Any:
    """`torch.atan2`, but 0 at the origin and for NaN."""
    return _ATAN2.enter(out, on_bad, return_mask, name, None, 0.0, 0.0, "fill", input, other)


def safe_pow(
    input: Any,
    exponent: Any,
    *,
    overflow: str = "fill",
    on_bad: str = "fill",
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
) -> Any:
    """`torch.pow`, but 0 where that is not finite. An undefined partial derivative is 0.

    With `overflow="saturate"`, a power that is too large becomes the dtype's largest number.
    """
    return _POW.enter(out, on_bad, return_mask, name, None, 0.0, 0.0, overflow, input, exponent)


def _is_integer(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return not (value.is_floating_point() or value.is_complex())
    return isinstance(value, int) or (
        isinstance(value, arguments.ARRAYS) and value.dtype.kind in "biu"
    )
