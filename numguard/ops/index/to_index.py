"""`to_index`."""

from __future__ import annotations

import math

import torch
from torch.compiler import is_dynamo_compiling

from numguard._core import arguments, messages
from numguard._core.messages import Fault
from numguard._core.router import Call, Inputs, Options, Result
from numguard._torch.versions import public_op
from numguard.errors import IndexOutOfBoundsError, NumguardError
from numguard.ops.index import bounds
from numguard.ops.math.elementwise import ElementwiseOp
from numguard.reference import index as reference
from numguard.typing import MaybeMasked, OnBadRead, Values

_OP = "to_index"


class _ToIndex(ElementwiseOp):
    """Its dtype option is that of the arithmetic, which holds the size and the fill exactly."""

    differentiable, modes = False, bounds.READ_MODES

    def evaluate(self, call: Call, inputs: Inputs) -> Result:
        (x, size), clips = inputs, call.policy.mode == "clip"
        x = arguments.as_tensor(_OP, "x", x).detach()
        fill = arguments.as_int(_OP, "fill", call.options[2])
        arguments.require_real(_OP, "x", x)
        if clips and size is None:
            raise ValueError(f'{_OP}: on_bad="clip" needs a size')
        if abs(fill) > 2**53:
            raise ValueError(f"{_OP}: fill must lie within 2**53 of zero, not {fill}")
        if size is None:
            limit = arguments.number_tensor(math.inf)
        else:
            limit = bounds.as_sizes(_OP, size, "x", x)
        sizes = [] if size is None else list(size) if isinstance(size, (list, tuple)) else [size]
        known = all(isinstance(each, int) for each in sizes)
        if clips and known and 0 in sizes:  # nothing to clip to
            call.policy = call.policy._replace(mode="raise")
        if x.is_floating_point():
            fits = x.element_size() < 8 and known and max([abs(fill), *sizes]) <= 2**24
            dtype = torch.float32 if fits else torch.float64
            call.options = dtype, 0.0, float(fill), "fill"
            limit = arguments.to_device(limit.to(dtype), x.device) if limit.ndim else limit.double()
            return self.route(call, [x, limit])
        # Not through a float, which would round a large integer.
        x, mask = x.long(), torch.ones_like(x, dtype=torch.bool)
        if size is not None:
            limit = arguments.to_device(limit.long(), x.device)
            mask = bounds.check([x], limit, False, None, call.policy, True)  # type: ignore[assignment]
        other = torch.where(x > 0, limit - 1, 0) if clips else fill
        return torch.where(mask, x, other), mask if call.with_mask else None

    def tidy(self, options: Options, inputs: Inputs) -> tuple[Options, Inputs]:
        return options, self.operands(inputs)

    def allocate(self, call: Call, inputs: Inputs, dtype: torch.dtype | None = None) -> Result:
        return super().allocate(call, inputs, torch.int64)

    def explain(self, label: str, fault: Fault) -> NumguardError:
        value, size = fault.values
        operands = [("x", value), ("size", size)][: 1 if size == math.inf else 2]
        return IndexOutOfBoundsError(
            messages.describe(label, self.unit, fault, operands, self.hint),
            value=value,
            position=fault.position,
            size=None if size == math.inf else int(size),
            count=fault.bad,
        )


_TO_INDEX = _ToIndex(
    _OP,
    ("x", "size"),
    reference.to_index,
    'These lie outside [0, size), or beyond int64. on_bad="fill" marks them with -1, for '
    "padding_idx=-1.",
)


@public_op
def to_index(
    x: Values,
    size: Values | None = None,
    *,
    on_bad: OnBadRead = "raise",
    fill: int = -1,
    return_mask: bool = False,
    name: str | None = None,
) -> MaybeMasked:
    """`floor(x)` as int64, where a NaN, an inf or a number out of range is caught.

    Args:
        x: coordinates, of any shape.
        size: valid is `0 <= x < size`. An int, or integers that broadcast against `x`, such as a
            grid's size on each axis. None allows all of int64.
        on_bad: `"raise"` raises `IndexOutOfBoundsError`. `"fill"` gives `fill` and counts, and
            `"warn"` also warns. `"clip"` uses the nearer end. `"defer"` fills without waiting for a
            GPU, and `raise_deferred()` raises.
        fill: the index for a bad number.
        return_mask: also return a bool for each element, false where it was replaced.
        name: a label for the counts in `events()` and for messages.

    Returns:
        int64, shaped as `x`; with `return_mask`, `(indices, mask)`.

    Example:
        >>> to_index(torch.tensor([1.7, torch.nan, 4.0]), 4, on_bad="fill")
        tensor([ 1, -1, -1])
    """
    given = on_bad, return_mask, name, None, 0.0, fill, "fill", x
    if type(fill) is int and (size is None or type(size) is int) and not is_dynamo_compiling():
        result = _TO_INDEX.native(*given, math.inf if size is None else size)
        if result is not None:
            return result
    return _TO_INDEX.run(None, *given, size)
