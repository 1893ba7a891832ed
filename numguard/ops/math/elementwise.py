"""The Python half of every elementwise op: promotion, broadcasting, and the call to its rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from numguard._core import arguments, gateway, saturation
from numguard._core.arguments import FLOATS, is_dense_float
from numguard._core.arrays import torch_dtype
from numguard._core.policy import choose
from numguard._core.router import Call, GuardedOp, Inputs
from numguard.ledger import Counts
from numguard.reference.outcome import Outcome, arithmetic_type


class ElementwiseOp(GuardedOp):
    """Its options are the result's dtype, and then those of `reference`."""

    def __init__(
        self,
        stem: str,
        names: Sequence[str],
        reference: Callable[..., Outcome],
        hint: str,
        options: str = "",
        public: str = "",
    ) -> None:
        inputs = ", ".join(f"Tensor {name}" for name in names)
        super().__init__(stem, inputs, f"ScalarType dtype{options}", names, public)
        self._reference, self.hint = reference, hint

    def run(self, values: Sequence[Any], on_bad: str, return_mask: bool, name: str | None) -> Any:
        """The whole public function of an op that has no options."""
        policy = choose(self.name, on_bad, name)
        tensors, dtype, numpy = self.operands(values)
        return arguments.deliver(*self(tensors, (dtype,), policy, return_mask), numpy)

    def operands(self, values: Sequence[Any]) -> tuple[Sequence[Tensor], torch.dtype, bool]:
        """The values as tensors, the result's dtype, and whether the result is to be NumPy's."""
        first, last = values[0], values[-1]
        if is_dense_float(first):  # the common calls need no promotion and no closer look
            if last is first:
                return values, first.dtype, False
            if type(last) is float or type(last) is int:
                return (first, arguments.number_tensor(last)), first.dtype, False
            if (
                is_dense_float(last)
                and last.dtype is first.dtype
                and last.shape == first.shape
                and last.device == first.device
            ):
                return values, first.dtype, False
        numpy = arguments.wants_numpy(*values)
        tensors = [
            arguments.as_tensor(self.name, *each) for each in zip(self.shown, values, strict=True)
        ]
        for argument, tensor in zip(self.shown, tensors, strict=True):
            arguments.require_real(self.name, argument, tensor)
        self._require_compatible(tensors)
        if not numpy:
            return tensors, _promoted(values, tensors), False
        dtype = self.numpy_type(np.result_type(*values))
        return [x if x.ndim else x.to(dtype) for x in tensors], dtype, True

    def numpy_type(self, common: np.dtype) -> torch.dtype:
        return torch_dtype(np.result_type(common, np.float16))

    def _require_compatible(self, tensors: Sequence[Tensor]) -> None:
        first, last = tensors[0], tensors[-1]
        if first.ndim and last.ndim and arguments.broadcast(first.shape, last.shape) is None:
            raise ValueError(
                f"{self.name}: {self.shown[0]} has shape {tuple(first.shape)} and {self.shown[1]} "
                "has "
                f"{tuple(last.shape)}, which do not broadcast"
            )
        if not (is_host_number(first) or is_host_number(last)):
            arguments.require_same_device(self.name, **dict(zip(self.shown, tensors, strict=True)))

    def constants(self, call: Call, inputs: Inputs) -> tuple[float, float, float]:
        """The rule's `eps`, `fill` and `extra`."""
        return 0.0, 0.0, 0.0

    def converted(self, x: Tensor, place: int, dtype: torch.dtype) -> Tensor:
        """The input with the values that torch's own op would compute on."""
        # A kernel that loads a float into float32 or float64 rounds it as a cast would.
        return x if x.dtype in FLOATS and dtype.itemsize > 2 else x.to(dtype)

    def allocate(self, call: Call, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        value = empty_result(inputs, call.options[0])
        return value, torch.empty_like(value, dtype=torch.bool) if call.with_mask else None

    def forward(self, call: Call, inputs: Inputs) -> tuple[Tensor, Tensor | None, Counts | None]:
        value, mask = self.allocate(call, inputs)
        return value, mask, self._launch(call, value, mask, inputs, None)

    def backward(
        self, call: Call, gradient: Tensor, inputs: Inputs
    ) -> tuple[list[Any], Counts | None]:
        dtype = call.options[0]
        first = empty_result(inputs, dtype) if call.wanted & 1 else None
        second = empty_result(inputs, dtype) if call.wanted & 2 else None
        counts = self._launch(call, first, second, inputs, gradient)
        return [
            None if full is None else saturation.reduce_to(full, x.shape, x, call.policy)
            for x, full in zip(inputs, (first, second), strict=False)
        ], counts

    def _launch(
        self, call: Call, first: Any, second: Any, inputs: Inputs, gradient: Tensor | None
    ) -> Counts | None:
        kernels = gateway.kernels_for(second if first is None else first)
        dtype = call.options[0]
        a, b = inputs[0], inputs[1] if self.arity == 2 else None
        if a.dtype is not dtype:
            a = self.converted(a, 0, dtype)
        if b is not None and b.dtype is not dtype:
            b = self.converted(b, 1, dtype)
        rule, constants = kernels.rules[self.stem], self.constants(call, (a, b))
        return kernels.run(
            "elementwise",
            call.policy,
            rule,
            first,
            second,
            a,
            b,
            gradient,
            *constants,
            call.wanted,
            dtype is torch.float64,
        )

    def reference(self, call: Call, inputs: Inputs) -> Outcome:
        dtype, *options = call.options
        device = _device(inputs)
        wide = [
            self.converted(x, k, dtype).to(arithmetic_type(dtype)) for k, x in enumerate(inputs)
        ]
        # Adding a number to a tensor on the device moves it there without waiting.
        wide = [
            x if x.device == device else x + torch.full((), -0.0, dtype=x.dtype, device=device)
            for x in wide
        ]
        outcome = self._reference(*torch.broadcast_tensors(*wide), dtype, call.wanted, *options)
        return (
            outcome._replace(value=outcome.value.to(dtype))
            if outcome.value.is_floating_point()
            else outcome
        )

    def reach(self, call: Call, marks: Tensor, inputs: Inputs, place: int) -> Tensor:
        return marks.sum_to_size(inputs[place].shape) != 0


def is_host_number(tensor: Tensor) -> bool:
    """A 0-dim CPU tensor, which torch lets meet a tensor of any device."""
    return tensor.ndim == 0 and tensor.is_cpu


def _device(inputs: Inputs) -> torch.device:
    return inputs[-1].device if is_host_number(inputs[0]) else inputs[0].device


def empty_result(inputs: Inputs, dtype: torch.dtype) -> Tensor:
    """Laid out as the first input of the full shape is, so that channels-last stays so."""
    first, last = inputs[0], inputs[-1]
    if last is first or (first.ndim and (last.ndim == 0 or first.shape == last.shape)):
        shape, like = first.shape, first
    else:
        shape = arguments.broadcast(first.shape, last.shape)
        like = first if first.shape == shape else last if last.shape == shape else None
        if not shape:
            like = None
    if like is None:
        return torch.empty(shape, dtype=dtype, device=_device(inputs))
    return torch.empty_like(like) if like.dtype is dtype else torch.empty_like(like, dtype=dtype)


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
