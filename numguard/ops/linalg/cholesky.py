"""`safe_cholesky`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from numguard._core import arguments, messages, registration
from numguard._core.messages import Fault
from numguard._core.router import Call, Inputs, Options, Result
from numguard._torch import for_ops as internals
from numguard._torch.versions import public_op
from numguard.errors import NonFiniteError, NumguardError
from numguard.ops.linalg import small
from numguard.ops.linalg.matrices import MatrixOp
from numguard.reference import cholesky as reference
from numguard.reference.outcome import Outcome
from numguard.typing import MaybeMasked, OnBad, Values

_OP = "safe_cholesky"
# Rounding each entry of an n x n matrix a few times moves its eigenvalues by at most n times that.
_ROUNDINGS, _MOST_BY_DEFAULT = 8, 0.01


class _Cholesky(MatrixOp):
    inputs_schema = "Tensor x"
    options_schema = "float fill, bool upper, float? max_jitter"

    def waits(self, inputs: Inputs) -> bool:
        return not small.is_small(self.rule, inputs[0])

    def tidy(self, options: Options, inputs: Inputs) -> tuple[Options, Inputs]:
        (fill, upper, max_jitter), inputs = super().tidy(options, inputs)
        if max_jitter is None:
            return (fill, upper, None), inputs
        if not 0 <= float(max_jitter) < math.inf:
            raise ValueError(f"{_OP}: max_jitter must be finite and 0 or more, not {max_jitter}")
        return (fill, upper, float(max_jitter)), inputs

    def eagerly(self, call: Call, inputs: Inputs) -> Result:
        if (
            inputs[0].is_cuda
            and self.waits(inputs)
            and internals.has_values(inputs[0])
            and torch.cuda.is_current_stream_capturing()
        ):
            self.refuse_to_wait()
        return super().eagerly(call, inputs)

    def refuse_to_wait(self) -> None:
        raise RuntimeError(
            f"At this size {_OP} waits for the GPU, as torch.linalg.cholesky does, so a CUDA graph "
            "cannot capture it. Use torch.linalg.cholesky_ex with a fixed jitter."
        )

    def factored(self, call: Call, dtype: torch.dtype, *wide: Tensor) -> Outcome:
        (x,), (fill, upper, max_jitter) = wide, call.options
        if x.numel() == 0:
            value, sound = reference.attempt(x, upper)
            return Outcome(value, sound, torch.zeros_like(sound, dtype=torch.uint8))
        eps = torch.finfo(dtype).eps
        if small.is_small(self.rule, x):
            found = small.cholesky(x.detach(), upper, _or_default(max_jitter, x, eps))
            return reference.from_factors(x, *found, upper, fill)
        return reference.cholesky(x, _least_jitter(x.detach(), upper, max_jitter, eps), upper, fill)

    def context(self, call: Call, inputs: Inputs) -> tuple[Sequence[int], Sequence[Any]]:
        return inputs[0].shape[:-2], self.reference(call, inputs).context

    def explain(self, label: str, fault: Fault) -> NumguardError:
        diagonal, largest, jitter = fault.values
        if jitter > 0:
            advice = f'on_bad="fill" adds {jitter:.3g} to the diagonal of that one, which mends it'
        else:
            advice = (
                "That one is further from it than rounding explains, or than max_jitter if that is "
                "given, so check how it is built"
            )
        shown = [("diagonal", diagonal), ("largest entry", largest)]
        hint = f"A Cholesky factor needs a positive definite matrix. {advice}."
        return NonFiniteError(messages.describe(label, "factor", fault, shown, hint))


def _or_default(max_jitter: float | None, x: Tensor, eps: float) -> float:
    if max_jitter is not None:
        return max_jitter
    return min(_ROUNDINGS * int(x.shape[-1]) * eps, _MOST_BY_DEFAULT)


def _search(x: Tensor, upper: bool, max_jitter: float | None, eps: float) -> Tensor:
    return reference.least_jitter(x, upper, _or_default(max_jitter, x, eps)).contiguous()


# An op of its own, since a compiler or a transform cannot follow a search that reads values.
_least_jitter: Any = registration.define(
    "cholesky_jitter",
    "(Tensor x, bool upper, float? max_jitter, float eps) -> Tensor",
    _search,
    lambda x, *_: x.new_empty(x.shape[:-2]),
    waits=True,
    vmap=registration.as_a_batch(lambda: _least_jitter),
)
_CHOLESKY = _Cholesky(_OP)


@public_op
def safe_cholesky(
    x: Values | None = None,
    upper: bool = False,
    *,
    max_jitter: float | None = None,
    on_bad: OnBad = "fill",
    fill: float = 0.0,
    return_mask: bool = False,
    name: str | None = None,
    out: Any = None,
    **spelled: Any,
) -> MaybeMasked:
    """`torch.linalg.cholesky`, but a matrix that fails gets the least jitter that works.

    The other matrices of the batch keep torch's factor and gradient. Like torch's op, it reads one
    triangle. From 2 x 2 to 4 x 4 it never waits for a GPU, and at other sizes once if all is well.

    Args:
        x: symmetric matrices, `(..., n, n)`. Also spelled `input`.
        upper: read the upper triangle, and give the upper factor.
        max_jitter: the most to add to a diagonal, as a share of its largest entry. By default
            it is what rounding can explain: `8 * n` times the dtype's epsilon, up to 0.01.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        fill: every entry of the result for a matrix that is not finite, or that `max_jitter` does
            not mend. Its gradient is 0.
        return_mask: also return a bool for each matrix, false if it got jitter or was filled.
        name: a label for the counts in `events()` and for messages.
        out: where to write the factors.

    Returns:
        The factors, with the shape and dtype of `x`; with `return_mask`, `(factors, mask)`.

    Example:
        >>> factor = safe_cholesky(torch.ones(2, 2))  # singular, so torch raises
        >>> torch.allclose(factor @ factor.mT, torch.ones(2, 2))
        True
    """
    if spelled:
        (x,) = arguments.respell(_OP, spelled, input=x)
    return _CHOLESKY.enter(out, on_bad, return_mask, name, fill, upper, max_jitter, x)
