"""`safe_softmax`, around torch's own kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from numguard._core import arguments, gateway, saturation
from numguard._core.policy import choose, settle_codes
from numguard._core.router import Call, GuardedOp, Inputs
from numguard._torch import for_ops as internals
from numguard.ledger import Counts
from numguard.ops.finite.check import is_clean_natively
from numguard.ops.math.norm import one_per_row
from numguard.reference import softmax as reference
from numguard.reference.outcome import Outcome


class _Softmax(GuardedOp):
    unit = "row"
    hint = 'Every entry of the row is masked. If that is expected, on_bad="fill" gives it zeros.'

    def allocate(self, call: Call, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        (x,), (dim,) = inputs, call.options
        return x.new_empty(x.shape), one_per_row(x, dim, torch.bool) if call.with_mask else None

    def _plain(self, call: Call, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """torch's result, and its bad rows, or None if it is known that there are none."""
        gateway.kernels_for(x)
        if type(x) not in gateway.PLAIN_TYPES or x.numel() == 0:
            raise gateway.Unreadable
        value = x.softmax(call.options[0])
        # One NaN in a row's sum spoils all of the row, so its first entry tells.
        first = value.narrow(call.options[0], 0, 1)
        return value, None if x.is_cpu and is_clean_natively(first) else first.isnan()

    def forward(self, call: Call, inputs: Inputs) -> tuple[Tensor, Tensor | None, Counts | None]:
        (x,), (dim,) = inputs, call.options
        value, bad = self._plain(call, x)
        if bad is None:
            return (
                value,
                one_per_row(x, dim, torch.bool).fill_(True) if call.with_mask else None,
                None,
            )
        settle_codes(call.policy, reference.row_codes(x, dim), lambda: self._error(call, inputs))
        return value.masked_fill_(bad, 0), ~bad if call.with_mask else None, None

    def backward(
        self, call: Call, gradient: Tensor, inputs: Inputs
    ) -> tuple[list[Any], Counts | None]:
        value, bad = self._plain(call, inputs[0])
        result = internals.softmax_backward(gradient, value, call.options[0])
        if bad is not None:
            result = result.masked_fill(bad, 0)
        if not (result.is_cpu and is_clean_natively(result)):
            result = saturation.saturated(
                result, ~self.reach(call, ~gradient.isfinite(), inputs, 0), call.policy
            )
        return [result], None

    def reference(self, call: Call, inputs: Inputs) -> Outcome:
        return reference.softmax(inputs[0], call.options[0])

    def reach(self, call: Call, marks: Tensor, inputs: Inputs, place: int) -> Tensor:
        return marks.any(call.options[0], keepdim=True)


_SOFTMAX = _Softmax("softmax", "Tensor x", "int dim", ["x"])


def safe_softmax(
    x: Any,
    dim: int,
    dtype: torch.dtype | None = None,
    *,
    on_bad: str = "fill",
    return_mask: bool = False,
    name: str | None = None,
) -> Any:
    """`torch.softmax`, but zeros for a row that is all -inf, or holds a NaN or +inf.

    -inf as a mask is no event. The returned mask has the shape of `x` without `dim`.
    """
    policy = choose("safe_softmax", on_bad, name)
    numpy = isinstance(x, arguments.ARRAYS)
    x = arguments.as_floats("safe_softmax", "x", x, numpy)
    x = arguments.autocast_to_float32(x) if dtype is None else x.to(dtype)
    dim = arguments.as_dim("safe_softmax", dim, x.ndim)
    value, mask = _SOFTMAX((x if x.ndim else x[None],), (dim,), policy, return_mask)
    return arguments.deliver(
        value if x.ndim else value[0], None if mask is None else mask.squeeze(dim), numpy
    )
