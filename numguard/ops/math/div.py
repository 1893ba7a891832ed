"""`safe_div`."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from numguard._core import arguments
from numguard._core.router import Call, Inputs, Result
from numguard._torch.versions import public_op
from numguard.ops.math.elementwise import ElementwiseOp
from numguard.reference import div as reference
from numguard.reference.outcome import Outcome, Settings
from numguard.typing import MaybeMasked, OnBad, Overflow, Rounding, Values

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


@public_op
def safe_div(
    a: Values | None = None,
    b: Values | None = None,
    *,
    rounding_mode: Rounding | None = None,
    eps: float = 0.0,
    overflow: Overflow = "saturate",
    on_bad: OnBad = "fill",
    fill: float = 0.0,
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
    **spelled: Any,
) -> MaybeMasked:
    """`torch.div(a, b)`, but `fill` where `|b| <= eps` or the quotient is NaN.

    An overflow saturates. The other elements are torch's, bit for bit. A replaced element passes
    no gradient.

    Args:
        a: the numerators. Also spelled `input`.
        b: the denominators. Also spelled `other`. The two broadcast and promote as in torch, or as
            in NumPy if they are arrays.
        rounding_mode: `"trunc"` or `"floor"`, as in torch.
        eps: the largest size of a denominator that counts as 0. It is never added to one.
        overflow: a result too large for the dtype becomes its largest number, with its sign. With
            `"fill"` it is replaced like the others.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        fill: the value of a replaced element.
        return_mask: also return a bool for each element, false where it was replaced.
        name: a label for the counts in `events()` and for messages.
        out: where to write the result.

    Returns:
        The quotients, in the common shape; with `return_mask`, `(quotients, mask)`.

    Example:
        >>> safe_div(torch.tensor([1.0, 2.0]), torch.tensor([4.0, 0.0]), return_mask=True)
        (tensor([0.2500, 0.0000]), tensor([ True, False]))
    """
    if spelled:
        a, b = arguments.respell("safe_div", spelled, input=a, other=b)
    if rounding_mode is None and out is None and not is_dynamo_compiling():
        result = _DIV.native(on_bad, return_mask, name, None, eps, fill, overflow, a, b)
        if result is not None:
            return result
    arguments.as_choice("safe_div", "rounding_mode", rounding_mode, (None, *_ROUNDED))
    op = _DIV if rounding_mode is None else _ROUNDED[rounding_mode]
    return op.run(out, on_bad, return_mask, name, None, eps, fill, overflow, a, b)
