"""`safe_div`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from numguard._core import arguments
from numguard._core.arrays import torch_dtype
from numguard._core.policy import choose
from numguard._core.router import Call, Inputs
from numguard.ops.math.elementwise import ElementwiseOp, is_host_number
from numguard.reference.div import div


class _Div(ElementwiseOp):
    def numpy_type(self, common: np.dtype) -> torch.dtype:
        return torch_dtype(common) if common.kind == "f" else torch.float64

    def converted(self, x: Tensor, place: int, dtype: torch.dtype) -> Tensor:
        # torch does not round a single denominator to 16 bits before it divides.
        if place == 1 and dtype.itemsize == 2 and x.numel() == 1 and x.is_cpu:
            return x.float()
        return super().converted(x, place, dtype)

    def constants(self, call: Call, inputs: Inputs) -> tuple[float, float, float]:
        _, eps, fill = call.options
        a, b = inputs
        if a.is_cuda and is_host_number(b) and math.isfinite(number := b.item()) and number:
            return eps, fill, 1 / number
        return eps, fill, 0.0


_DIV = _Div(
    "div",
    ("a", "b"),
    div,
    'If such denominators are expected, on_bad="fill" replaces the quotient, and return_mask=True '
    "says where.",
    ", float eps, float fill",
)


def safe_div(
    a: Any,
    b: Any,
    *,
    eps: float = 0.0,
    on_bad: str = "fill",
    fill: float = 0.0,
    return_mask: bool = False,
    name: str | None = None,
) -> Any:
    """`torch.div(a, b)`, bit for bit, but `fill` where `|b| <= eps` or the quotient is not finite.

    A replaced element passes no gradient. `a` and `b` broadcast and promote as in torch, or as in
    NumPy if they are arrays.
    """
    policy = choose("safe_div", on_bad, name)
    tensors, dtype, numpy = _DIV.operands((a, b))
    options = (
        dtype,
        arguments.as_eps("safe_div", eps),
        arguments.as_finite_fill("safe_div", fill, dtype),
    )
    return arguments.deliver(*_DIV(tensors, options, policy, return_mask), numpy)
