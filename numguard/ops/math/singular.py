"""Elementwise ops with a singular point. Where one steps in, the gradient is 0."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from numguard._core import arguments
from numguard._core.messages import HOW_TO_REPAIR
from numguard._core.router import Call, Inputs, Result
from numguard._torch.versions import public_op
from numguard.ops.math.elementwise import ElementwiseOp
from numguard.reference import singular as reference
from numguard.typing import MaybeMasked, OnBad, Overflow, Values


class _Pow(ElementwiseOp):
    def evaluate(self, call: Call, inputs: Inputs) -> Result:
        if not all(map(_is_integer, inputs)):
            return super().evaluate(call, inputs)
        base, exponent = inputs  # the result is an integer too, so never NaN
        if arguments.wants_numpy(*inputs):
            value = torch.as_tensor(np.power(base, exponent), device="cpu")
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
_EXP = _unary("exp", "x below the log of the largest number of its dtype")
_LOGIT = _unary("logit", "0 < x < 1", autocasts=False)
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


@public_op
def safe_sqrt(
    input: Values,
    *,
    on_bad: OnBad = "fill",
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
) -> MaybeMasked:
    """`torch.sqrt`, but 0 with a gradient of 0 where `input <= 0` or is not finite.

    Args:
        input: of any shape.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        return_mask: also return a bool for each element, false where it was replaced.
        name: a label for the counts in `events()` and for messages.
        out: where to write the result.

    Returns:
        The roots, shaped as `input`; with `return_mask`, `(result, mask)`.

    Example:
        >>> x = torch.tensor([4.0, 0.0, -1.0], requires_grad=True)
        >>> torch.autograd.grad(safe_sqrt(x).sum(), x)[0]
        tensor([0.2500, 0.0000, 0.0000])
    """
    return _SQRT.enter(out, on_bad, return_mask, name, None, 0.0, 0.0, "fill", input)


@public_op
def safe_log(
    input: Values,
    *,
    on_bad: OnBad = "fill",
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
) -> MaybeMasked:
    """`torch.log`, but `input <= 0` gives the log of the dtype's least number, with gradient 0.

    Args:
        input: of any shape. NaN and inf give 0.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        return_mask: also return a bool for each element, false where it was replaced.
        name: a label for the counts in `events()` and for messages.
        out: where to write the result.

    Returns:
        The logarithms, shaped as `input`; with `return_mask`, `(result, mask)`.

    Example:
        >>> safe_log(torch.tensor([1.0, 0.0]))
        tensor([   0.0000, -103.2789])
    """
    return _LOG.enter(out, on_bad, return_mask, name, None, 0.0, 0.0, "fill", input)


@public_op
def safe_exp(
    input: Values,
    *,
    on_bad: OnBad = "fill",
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
) -> MaybeMasked:
    """`torch.exp`, but an overflow gives the dtype's largest number, with a gradient of 0.

    Args:
        input: of any shape. -inf gives 0 as in torch, +inf saturates, and NaN gives 0.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        return_mask: also return a bool for each element, false where it was replaced.
        name: a label for the counts in `events()` and for messages.
        out: where to write the result.

    Returns:
        The powers of e, shaped as `input`; with `return_mask`, `(powers, mask)`.

    Example:
        >>> safe_exp(torch.tensor([0.0, 12.0], dtype=torch.float16)).tolist()
        [1.0, 65504.0]
    """
    return _EXP.enter(out, on_bad, return_mask, name, None, 0.0, 0.0, "fill", input)


@public_op
def safe_logit(
    input: Values,
    eps: float | None = None,
    *,
    on_bad: OnBad = "fill",
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
) -> MaybeMasked:
    """`torch.logit`, but outside (0, 1) its value at the nearest number inside, with gradient 0.

    Args:
        input: probabilities, of any shape. NaN and inf give 0.
        eps: as in torch, first clamp to `[eps, 1 - eps]`. That is not counted.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        return_mask: also return a bool for each element, false where it was replaced.
        name: a label for the counts in `events()` and for messages.
        out: where to write the result.

    Returns:
        The log-odds, shaped as `input`; with `return_mask`, `(odds, mask)`.

    Example:
        >>> safe_logit(torch.tensor([0.0, 0.5, 1.0]))
        tensor([-103.2789,    0.0000,   16.6355])
    """
    return _LOGIT.enter(out, on_bad, return_mask, name, None, eps or 0.0, 0.0, "fill", input)


@public_op
def safe_acos(
    input: Values,
    *,
    on_bad: OnBad = "fill",
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
) -> MaybeMasked:
    """`torch.acos`, but from -1 and 1 outward its value at that end, with a gradient of 0.

    Args:
        input: cosines, of any shape. NaN and inf give 0.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        return_mask: also return a bool for each element, false where it was replaced.
        name: a label for the counts in `events()` and for messages.
        out: where to write the result.

    Returns:
        Angles from 0 to pi, shaped as `input`; with `return_mask`, `(result, mask)`.

    Example:
        >>> safe_acos(torch.tensor([0.0, 1.0000001]))
        tensor([1.5708, 0.0000])
    """
    return _ACOS.enter(out, on_bad, return_mask, name, None, 0.0, 0.0, "fill", input)


@public_op
def safe_asin(
    input: Values,
    *,
    on_bad: OnBad = "fill",
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
) -> MaybeMasked:
    """`torch.asin`, but from -1 and 1 outward its value at that end, with a gradient of 0.

    Args:
        input: sines, of any shape. NaN and inf give 0.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        return_mask: also return a bool for each element, false where it was replaced.
        name: a label for the counts in `events()` and for messages.
        out: where to write the result.

    Returns:
        Angles from -pi/2 to pi/2, shaped as `input`; with `return_mask`, `(result, mask)`.

    Example:
        >>> safe_asin(torch.tensor([0.0, 1.0000001]))
        tensor([0.0000, 1.5708])
    """
    return _ASIN.enter(out, on_bad, return_mask, name, None, 0.0, 0.0, "fill", input)


@public_op
def safe_atan2(
    input: Values,
    other: Values,
    *,
    on_bad: OnBad = "fill",
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
) -> MaybeMasked:
    """`torch.atan2`, but 0 with a gradient of 0 at the origin and for NaN.

    Args:
        input: the y coordinates.
        other: the x coordinates. The two broadcast.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        return_mask: also return a bool for each element, false where it was replaced.
        name: a label for the counts in `events()` and for messages.
        out: where to write the result.

    Returns:
        Angles from -pi to pi, in the common shape; with `return_mask`, `(result, mask)`.

    Example:
        >>> safe_atan2(torch.tensor([1.0, 0.0]), torch.tensor([1.0, 0.0]))
        tensor([0.7854, 0.0000])
    """
    return _ATAN2.enter(out, on_bad, return_mask, name, None, 0.0, 0.0, "fill", input, other)


@public_op
def safe_pow(
    input: Values,
    exponent: Values,
    *,
    overflow: Overflow = "saturate",
    on_bad: OnBad = "fill",
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
) -> MaybeMasked:
    """`torch.pow`, but 0 where that is NaN or divides by 0. An undefined partial derivative is 0.

    Args:
        input: the bases.
        exponent: a number, or a tensor that broadcasts with `input`.
        overflow: a result too large for the dtype becomes its largest number, with its sign. With
            `"fill"` it is replaced like the others.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        return_mask: also return a bool for each element, false where it was replaced.
        name: a label for the counts in `events()` and for messages.
        out: where to write the result.

    Returns:
        The powers, in the common shape; with `return_mask`, `(result, mask)`.

    Example:
        >>> safe_pow(torch.tensor([4.0, 0.0, -4.0]), -0.5)
        tensor([0.5000, 0.0000, 0.0000])
    """
    return _POW.enter(out, on_bad, return_mask, name, None, 0.0, 0.0, overflow, input, exponent)


def _is_integer(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return not (value.is_floating_point() or value.is_complex())
    return isinstance(value, int) or (
        isinstance(value, arguments.ARRAYS) and value.dtype.kind in "biu"
    )
