"""`safe_div`."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from numguard._core import arguments
from numguard._core.router import Call, Inputs, Result
from numguard.ops.math.elementwise import ElementwiseOp
from numguard.reference import div as reference
from numguard.reference.outcome import Outcome, Settings

_HINT = (
    'If such denominators are expected, on_bad="fill" replaces the quotient, and return_mask=True '
    "says where."
)


class _RoundedDiv(ElementwiseOp):
    """In plain torch ops, on every route. Its gradient is 0, so nothing can need saturating."""

    family = ""

    def evaluate(self, call: Call, inputs: Inputs) -> Result:
        tensors = self.operands(inputs)
        if any(x.is_floating_point() for x in tensors):
            call.options, _ = self.tidy(call.options, inputs)
        else:
            _, eps, fill, overflow = call.options
            pair: Any = [x if isinstance(x, int) else tensors[k] for k, x in enumerate(inputs)]
            dtype, eps = torch.result_type(*pair), arguments.as_eps(self.name, eps)
            fill = arguments.as_element(self.name, "fill", fill, dtype)
            call.options = dtype, eps, fill, arguments.as_overflow(self.name, overflow)
        value, mask = self.without_kernels(call, tensors)
        return value, mask if call.with_mask else None

    def reference(self, call: Call, inputs: Inputs) -> Outcome:
        dtype, eps, fill, overflow = call.options
        settings = Settings(dtype, 0, eps, fill, overflow == "saturate")
        return reference.rounded(inputs[0], inputs[1], self.stem, settings)


_DIV = ElementwiseOp("safe_div", ("a", "b"), reference.div, _HINT, numpy_integers=np.float64)
_ROUNDED = {
    mode: _RoundedDiv("safe_div", ("a", "b"), reference.div, _HINT, stem=mode)
    for mode in ("trunc", "floor")
}


def safe_div(
    a: Any = None,
    b: Any = None,
    *,
    rounding_mode: str | None = None,
    eps: float = 0.0,
    overflow: str = "fill",
    on_bad: str = "fill",
    fill: float = 0.0,
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
    **spelled: Any,
) -> Any:
    """`torch.div(a, b)`, bit for bit, but `fill` where `|b| <= eps` or the quotient is not finite.

    A replaced element passes no gradient. `a` and `b`, also spelled `input` and `other`, broadcast
    and promote as in torch, or as in NumPy if they are arrays. With `overflow="saturate"`, a
    quotient that is too large becomes the dtype's largest number, with its sign.
    """
    if spelled:
        a, b = arguments.respell("safe_div", spelled, input=a, other=b)
    if rounding_mode is None and out is None and not is_dynamo_compiling():
        result = _DIV.native(on_bad, return_mask, name, None, eps, fill, overflow, a, b)
        if result is not None:
            return result
    if rounding_mode not in (None, "trunc", "floor"):
        raise ValueError(
            f"safe_div: rounding_mode must be None, 'trunc' or 'floor', not {rounding_mode!r}"
        )
    op = _DIV if rounding_mode is None else _ROUNDED[rounding_mode]
    return op.run(out, on_bad, return_mask, name, None, eps, fill, overflow, a, b)
