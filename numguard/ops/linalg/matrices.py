"""The Python half of every op on a batch of matrices."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from numguard._core import arguments
from numguard._core.math_op import MathOp
from numguard._core.router import Call, Inputs, Options, Result
from numguard.ops.linalg import small
from numguard.reference.outcome import Outcome, arithmetic_type


class MatrixOp(MathOp):
    family, unit = "matrices", "matrix"
    inputs_schema = "Tensor A"
    options_schema = "float fill, bool flag, float amount"
    shown: Sequence[str] = ("diagonal",)
    is_square = True

    def __init__(self, name: str, hint: str = "") -> None:
        self.rule, self.hint = name.removeprefix("safe_"), hint
        super().__init__(name)

    def factored(self, call: Call, dtype: torch.dtype, *wide: Tensor) -> Outcome:
        """The reference, from inputs in the type of the arithmetic."""
        raise NotImplementedError

    def floats(self, argument: str, value: Any, numpy: bool) -> Tensor:
        return arguments.autocast_to_float32(
            arguments.as_floats(self.name, argument, value, numpy), ("cpu",)
        )

    def tidy(self, options: Options, inputs: Inputs) -> tuple[Options, Inputs]:
        x, (fill, flag, last) = self.matrices(inputs), options
        return (arguments.as_finite_fill(self.name, fill, x.dtype), bool(flag), last), [x]

    def matrices(self, inputs: Inputs) -> Tensor:
        argument = self.inputs_schema.split(",")[0].split()[1]
        x = self.floats(argument, inputs[0], arguments.wants_numpy(*inputs))
        if x.ndim < 2 or (self.is_square and x.shape[-1] != x.shape[-2]):
            form = "(..., n, n)" if self.is_square else "(..., m, n)"
            raise ValueError(
                f"{self.name}: {argument} must have shape {form}, not {tuple(x.shape)}"
            )
        return x

    def allocate(self, call: Call, inputs: Inputs) -> Result:
        value = inputs[0].new_empty(inputs[0].shape)
        is_by_rows = small.is_small(self.rule, value)  # and LAPACK's are by columns
        return self.with_mask(call, inputs, value if is_by_rows else value.mT)

    def with_mask(self, call: Call, inputs: Inputs, value: Tensor) -> Result:
        batch = self.lined_up(inputs).shape[:-2]
        return value, value.new_empty(batch, dtype=torch.bool) if call.with_mask else None

    def context(self, call: Call, inputs: Inputs) -> tuple[Sequence[int], Sequence[Any]]:
        matrices = self.lined_up(inputs)
        return matrices.shape[:-2], [matrices.diagonal(dim1=-2, dim2=-1)]

    def lined_up(self, inputs: Inputs) -> Tensor:
        """The matrices, over the batch of all inputs."""
        return inputs[0]

    def reference(self, call: Call, inputs: Inputs) -> Outcome:
        dtype = inputs[0].dtype
        with without_autocast(inputs[0].device.type):
            found = self.factored(call, dtype, *[x.to(arithmetic_type(dtype)) for x in inputs])
        return found._replace(value=found.value.to(dtype))

    def reach(self, call: Call, marks: Tensor, inputs: Inputs, place: int) -> Tensor:
        rows = marks.any(-1, keepdim=True)  # a decomposition has one
        return rows.any(-2, keepdim=True) if marks.ndim == inputs[0].ndim else rows[..., None]


def without_autocast(device: str) -> contextlib.AbstractContextManager[Any]:
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return contextlib.nullcontext()
