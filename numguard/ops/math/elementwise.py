"""The Python half of every elementwise op: promotion, broadcasting and its reference."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from numguard._core import arguments
from numguard._core.arguments import FLOATS
from numguard._core.arrays import torch_dtype
from numguard._core.math_op import MathOp
from numguard._core.router import Call, Inputs, Options, Result
from numguard.reference.outcome import Outcome, Settings, arithmetic_type, moved, spared_by_half


class ElementwiseOp(MathOp):
    family = "elementwise"
    options_schema = "ScalarType dtype, float eps, float fill, str overflow"

    def __init__(
        self, name: str, shown: Sequence[str], reference: Callable[..., Outcome], hint: str,
        *, autocasts: bool = False, numpy_integers: Any = np.float16, stem: str = "",
    ) -> None:  # fmt: skip
        """NumPy's integers become the first float from `numpy_integers` up that holds them."""
        self.rule, self.shown, self.hint = name.removeprefix("safe_"), shown, hint
        self.inputs_schema = ", ".join(f"Tensor {each}" for each in shown)
        self.autocasts, self._reference, self._numpy_integers = autocasts, reference, numpy_integers
        super().__init__(name, stem)

    def evaluate(self, call: Call, inputs: Inputs) -> Result:
        # torch divides a number by a tensor through `reciprocal`, which autocast widens.
        if self.autocasts or (self.stem == "div" and isinstance(inputs[0], arguments.NUMBERS)):
            inputs = [arguments.autocast_to_float32(x) for x in inputs]
        return super().evaluate(call, inputs)

    def tidy(self, options: Options, inputs: Inputs) -> tuple[Options, Inputs]:
        dtype, eps, fill, overflow = options
        tensors = self.operands(inputs)
        if dtype is None and arguments.wants_numpy(*inputs):
            common = np.result_type(*inputs)
            dtype = torch_dtype(
                common if common.kind == "f" else np.result_type(common, self._numpy_integers)
            )
            tensors = [x if x.ndim or dtype is torch.float16 else x.to(dtype) for x in tensors]
        dtype = dtype or _promoted(inputs, tensors)
        tensors = [
            x if x.dtype in FLOATS else self.converted(x, k, dtype) for k, x in enumerate(tensors)
        ]
        eps = arguments.as_eps(self.name, eps)
        fill = arguments.as_finite_fill(self.name, fill, dtype)
        return (dtype, eps, fill, arguments.as_overflow(self.name, overflow)), tensors

    def operands(self, values: Inputs) -> list[Tensor]:
        named = {
            each: arguments.as_tensor(self.name, each, x)
            for each, x in zip(self.shown, values, strict=True)
        }
        for argument, tensor in named.items():
            arguments.require_real(self.name, argument, tensor)
        first, last = named[self.shown[0]], named[self.shown[-1]]
        arguments.require_broadcast(self.name, self.shown, first, last)
        if not (_is_host_number(first) or _is_host_number(last)):
            arguments.require_same_device(self.name, **named)
        return list(named.values())

    def converted(self, x: Tensor, place: int, dtype: torch.dtype) -> Tensor:
        """The input with the values that torch's own op would compute on."""
        # torch does not round a single denominator to 16 bits before it divides.
        is_denominator = self.rule == "div" and place == 1
        if is_denominator and dtype.itemsize == 2 and x.numel() == 1 and x.is_cpu:
            return x if x.dtype in FLOATS else x.float()
        if dtype is torch.float16 and _is_host_number(x):
            return spared_by_half(x)
        return x.to(dtype)

    def allocate(self, call: Call, inputs: Inputs, dtype: torch.dtype | None = None) -> Result:
        """Laid out as the first input of the full shape is, so that channels-last stays so."""
        shape = arguments.broadcast(inputs[0].shape, inputs[-1].shape) or ()
        dtype = dtype or call.options[0]
        like = [x for x in inputs if x.ndim and x.shape == shape]
        value = (
            torch.empty_like(like[0], dtype=dtype)
            if like
            else _lead(inputs).new_empty(shape, dtype=dtype)
        )
        return value, torch.empty_like(value, dtype=torch.bool) if call.with_mask else None

    def context(self, call: Call, inputs: Inputs) -> tuple[Sequence[int], Sequence[Any]]:
        shape = arguments.broadcast(inputs[0].shape, inputs[-1].shape) or ()
        return shape, [x.expand(shape) for x in inputs]

    def reference(self, call: Call, inputs: Inputs) -> Outcome:
        dtype, eps, fill, overflow = call.options
        device = _lead(inputs).device
        wide = [
            self.converted(x, k, dtype).to(arithmetic_type(dtype)) for k, x in enumerate(inputs)
        ]
        wide = [moved(x, device) for x in wide]
        saturates = overflow == "saturate" or call.policy.mode == "clip"
        outcome = self._reference(
            *torch.broadcast_tensors(*wide), Settings(dtype, call.wanted, eps, fill, saturates)
        )
        return outcome._replace(value=outcome.value.to(dtype)) if self.differentiable else outcome

    def reach(self, call: Call, marks: Tensor, inputs: Inputs, place: int) -> Tensor:
        return marks.sum_to_size(inputs[place].shape) != 0


def _is_host_number(tensor: Tensor) -> bool:
    """A 0-dim CPU tensor, which torch lets meet a tensor of any device."""
    return tensor.ndim == 0 and tensor.is_cpu


def _lead(inputs: Inputs) -> Tensor:
    return inputs[-1] if _is_host_number(inputs[0]) else inputs[0]


def _promoted(values: Sequence[Any], tensors: Sequence[Tensor]) -> torch.dtype:
    """torch's rule for a float result: tensors outrank 0-dim ones, which outrank numbers."""
    floats = [
        x
        for value, x in zip(values, tensors, strict=True)
        if x.dtype in FLOATS and isinstance(value, (Tensor, np.ndarray))
    ]
    deciding = [x for x in floats if x.ndim] or floats
    if not deciding:
        return torch.get_default_dtype()
    return torch.promote_types(deciding[0].dtype, deciding[-1].dtype)
