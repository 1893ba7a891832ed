"""`to_index`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from numguard._core import arguments, messages
from numguard._core.policy import choose
from numguard._core.router import Call, Inputs
from numguard.errors import IndexOutOfBoundsError, NumguardError
from numguard.ledger import Policy
from numguard.ops.index import bounds
from numguard.ops.index.access import READ_MODES
from numguard.ops.math.elementwise import ElementwiseOp, empty_result
from numguard.reference import index as reference

_OP = "to_index"


class _ToIndex(ElementwiseOp):
    """Its dtype option is that of the arithmetic, which holds the size and the fill exactly."""

    differentiable = False

    def allocate(self, call: Call, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        value = empty_result(inputs, torch.int64)
        return value, torch.empty_like(value, dtype=torch.bool) if call.with_mask else None

    def constants(self, call: Call, inputs: Inputs) -> tuple[float, float, float]:
        _, fill, clip = call.options
        return 0.0, fill, clip

    def explain(self, label: str, codes: Tensor, context: Sequence[Tensor]) -> NumguardError:
        position = messages.first_index(codes != 0)
        value, size = (each[position].item() for each in context)
        operands = list(zip(self.shown, context, strict=True))[: 1 if size == math.inf else 2]
        return IndexOutOfBoundsError(
            messages.describe(label, self.unit, codes, operands, self.hint),
            value=value,
            position=position,
            size=None if size == math.inf else int(size),
            count=int(codes.count_nonzero()),
        )


_TO_INDEX = _ToIndex(
    _OP,
    ("x", "size"),
    reference.to_index,
    'These lie outside [0, size), or beyond int64. on_bad="fill" marks them with -1, for '
    "padding_idx=-1.",
    ", int fill, bool clip",
    public=_OP,
)


def to_index(
    x: Any,
    size: Any = None,
    *,
    on_bad: str = "raise",
    fill: int = -1,
    return_mask: bool = False,
    name: str | None = None,
) -> Any:
    """`floor(x)` as int64. NaN, inf, and what lies beyond int64 or outside `[0, size)`, are bad.

    `size` is an int, or integers that broadcast against `x`, such as a grid's size on each axis.
    `on_bad` is "raise", "warn", "fill" or, with a size, "clip".
    """
    policy = choose(_OP, on_bad, name, READ_MODES)
    numpy = arguments.wants_numpy(x, size)
    x, fill = arguments.as_tensor(_OP, "x", x).detach(), arguments.as_int(_OP, "fill", fill)
    arguments.require_real(_OP, "x", x)
    if on_bad == "clip" and size is None:
        raise ValueError(f'{_OP}: on_bad="clip" needs a size')
    if abs(fill) > 2**53:
        raise ValueError(f"{_OP}: fill must lie within 2**53 of zero, not {fill}")
    limit = (
        arguments.number_tensor(math.inf)
        if size is None
        else arguments.as_integers(_OP, "size", size)
    )
    if arguments.broadcast(x.shape, limit.shape) != tuple(x.shape):
        raise ValueError(
            f"{_OP}: size {tuple(limit.shape)} does not broadcast to x {tuple(x.shape)}"
        )
    limit = limit.to(x.device, non_blocking=True) if limit.ndim else limit
    sizes = [] if size is None else list(size) if isinstance(size, (list, tuple)) else [size]
    known = all(isinstance(each, int) for each in sizes)
    if on_bad == "clip" and known and 0 in sizes:  # nothing to clip to
        policy = Policy(_OP, policy.label, "raise")
    if not x.is_floating_point():
        result = _from_integers(
            x.long(), None if size is None else limit, policy, fill, on_bad == "clip"
        )
        return arguments.deliver(result[0], result[1] if return_mask else None, numpy)
    fits_float32 = x.element_size() < 8 and known and max([abs(fill), *sizes]) <= 2**24
    options = torch.float32 if fits_float32 else torch.float64, fill, on_bad == "clip"
    return arguments.deliver(*_TO_INDEX((x, limit), options, policy, return_mask), numpy)


def _from_integers(
    x: Tensor, size: Tensor | None, policy: Policy, fill: int, clip: bool
) -> tuple[Tensor, Tensor]:
    """Not through a float, which would round a large integer."""
    if size is None:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    size = size.long().to(x.device, non_blocking=True)
    mask = bounds.check([x], size, False, None, policy, True)
    assert mask is not None
    return torch.where(mask, x, torch.where(x > 0, size - 1, 0) if clip else fill), mask
