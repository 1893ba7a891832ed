"""`safe_norm` and `safe_normalize`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from numguard._core import arguments, gateway
from numguard._core.messages import HOW_TO_REPAIR
from numguard._core.policy import choose
from numguard._core.router import Call, GuardedOp, Inputs
from numguard.ledger import Counts
from numguard.reference import norm as reference
from numguard.reference.outcome import Outcome

Dims = int | Sequence[int] | None


def one_per_row(x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return x.new_empty(*x.shape[:dim], 1, *x.shape[dim + 1 :], dtype=dtype)


class _Norm(GuardedOp):
    """Works along one dimension, and keeps it."""

    unit = "vector"

    def __init__(self, stem: str, hint: str) -> None:
        super().__init__(stem, "Tensor x", "int dim", ["x"])
        self.normalizes, self.hint = stem == "normalize", hint

    def allocate(self, call: Call, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        (x,), (dim,) = inputs, call.options
        value = torch.empty_like(x) if self.normalizes else one_per_row(x, dim, x.dtype)
        return value, one_per_row(x, dim, torch.bool) if call.with_mask else None

    def forward(self, call: Call, inputs: Inputs) -> tuple[Tensor, Tensor | None, Counts | None]:
        value, mask = self.allocate(call, inputs)
        return value, mask, self._launch(call, inputs[0], None, value, mask)

    def backward(
        self, call: Call, gradient: Tensor, inputs: Inputs
    ) -> tuple[list[Any], Counts | None]:
        result = torch.empty_like(inputs[0])
        return [result], self._launch(call, inputs[0], gradient, result, None)

    def _launch(self, call: Call, x: Tensor, *tensors: Tensor | None) -> Counts | None:
        return gateway.kernels_for(x).run(
            "norm", call.policy, self.normalizes, x, *tensors, *call.options, bool(call.wanted)
        )

    def reference(self, call: Call, inputs: Inputs) -> Outcome:
        function = reference.normalize if self.normalizes else reference.norm
        return function(inputs[0], call.options[0], call.wanted)

    def reach(self, call: Call, marks: Tensor, inputs: Inputs, place: int) -> Tensor:
        return marks.any(call.options[0], keepdim=True)

    def run(
        self, x: Any, dim: Dims, keepdim: bool, on_bad: str, return_mask: bool, name: str | None
    ) -> Any:
        policy = choose(self.name, on_bad, name)
        numpy = isinstance(x, arguments.ARRAYS)
        x = arguments.as_floats(self.name, "x", arguments.autocast_to_float32(x), numpy)
        listed = range(x.ndim) if dim is None else dim if isinstance(dim, (list, tuple)) else [dim]
        dims = sorted([arguments.as_dim(self.name, each, x.ndim) for each in listed])
        if len(set(dims)) < len(dims) or (x.ndim and not dims):
            raise ValueError(f"{self.name}: dim={dim} must name one or more dimensions, each once")
        dims = dims if x.ndim else []
        if len(dims) == 1:
            value, mask = self((x,), (dims[0],), policy, return_mask)
        else:
            ends = list(range(x.ndim - len(dims), x.ndim))
            moved = x.movedim(dims, ends)
            rows = moved.flatten(ends[0]) if dims else moved[None]
            value, mask = self((rows,), (rows.ndim - 1,), policy, return_mask)
            if self.normalizes:
                value = value.reshape(moved.shape).movedim(ends, dims)
        if not self.normalizes or mask is not None:
            shape = [
                1 if k in dims else size
                for k, size in enumerate(x.shape)
                if keepdim or k not in dims
            ]
            value = value if self.normalizes else value.reshape(shape)
            mask = None if mask is None else mask.reshape(shape)
        return arguments.deliver(value, mask, numpy)


_NORM = _Norm("norm", f"The norm overflows, or is 0, where it has no gradient. {HOW_TO_REPAIR}")
_NORMALIZE = _Norm("normalize", f"A zero vector has no direction. {HOW_TO_REPAIR}")


def safe_norm(
    x: Any,
    *,
    dim: Dims = -1,
    keepdim: bool = False,
    on_bad: str = "fill",
    return_mask: bool = False,
    name: str | None = None,
) -> Any:
    """The L2 norm, with no under- or overflow inside, and zero derivatives at a zero vector.

    A norm too large for the dtype saturates. A vector with a NaN or inf gives 0.
    """
    return _NORM.run(x, dim, keepdim, on_bad, return_mask, name)


def safe_normalize(
    x: Any,
    *,
    dim: Dims = -1,
    on_bad: str = "fill",
    return_mask: bool = False,
    name: str | None = None,
) -> Any:
    """`x / |x|`, right for tiny and huge vectors. A zero or non-finite vector gives zeros.

    The mask has one entry a vector: the shape of `x` without `dim`.
    """
    return _NORMALIZE.run(x, dim, False, on_bad, return_mask, name)
