"""One buffer of a model, beside a copy of it from the last good step."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from numguard._core.arrays import dense_values
from numguard._torch import for_training as internals
from numguard._torch.for_ops import is_dtensor
from numguard.ops.finite.check import all_finite
from numguard.reference.finite import is_mask

STATISTICS = "running_mean", "running_var"  # BatchNorm's, which are never meant to be infinite


@dataclass(eq=False)
class Buffer:
    module: nn.Module
    key: str
    name: str
    live: Any = None  # what the module holds now
    values: Tensor | None = None  # where `live` keeps its numbers, if they can be copied
    good: Tensor | None = None  # a copy of them after the last good step
    was_none: bool = False  # whether the module held None after the last good step
    replaced: bool = False  # whether `live` has been assigned since then
    exempt: bool = False
    may_be_mask: bool = False
    writes: int = 0
    writes_when_settled: int = 0
    set_between: tuple[Any, Tensor] | None = None  # what it was when the step began, and a copy
    is_parameter: bool = False  # a frozen one. If it is replaced, so is this record.

    def held(self) -> Any:
        """What the module holds now, which `live` may have yet to follow."""
        own = internals.own_parameters if self.is_parameter else internals.own_buffers
        table = own(self.module)
        return table[self.key] if self.key in table else None  # noqa: SIM401 (TorchScript lacks get)

    @property
    def same_layout(self) -> bool:
        good, values = self.good, self.values
        if good is None or values is None:
            return good is values
        return _layout(good) == _layout(values)

    def move_like(self, values: Tensor | None) -> None:
        """After `model.to(...)`, the good copy takes the new device and dtype too."""
        if self.good is not None and values is not None and self.good.shape == values.shape:
            with torch.inference_mode(False):
                self.good = self.good.to(values)


def take_as_good(buffer: Buffer, tensor: Any, values: Tensor) -> None:
    """Make `values` the good ones, unless they would fail the check. Reads nothing back."""
    was_lent = tensor is not buffer.live and not buffer.replaced  # as by `functional_call`
    if was_lent:
        return
    buffer.move_like(values)
    if (good := buffer.good) is None or good.shape != values.shape:
        return
    sound = ~values.isnan().any() if buffer.exempt else all_finite(unless_mask(values))
    torch.where(sound, values, good, out=good)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def in_groups(buffers: Iterable[Buffer]) -> list[tuple[list[Tensor], list[Tensor]]]:
    """The good copies beside the live values, in groups that one kernel can take."""
    groups: dict[Any, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for buffer in buffers:
        if buffer.good is not None and buffer.values is not None:
            copies, values = groups[buffer.good.device, buffer.good.dtype]
            copies.append(buffer.good)
            values.append(buffer.values)
    return list(groups.values())


def copyable_values(buffer: Any) -> Tensor | None:
    """None for what is not a dense tensor with data: lazy, sparse, quantized, meta or wrapped."""
    if buffer is not None and is_dtensor(buffer):
        buffer = dense_values(buffer)
    if type(buffer) not in (Tensor, nn.Parameter) or buffer.layout is not torch.strided:
        return None
    return None if buffer.is_meta or buffer.is_quantized or buffer.is_nested else buffer


def overwrite(target: Tensor, values: Tensor) -> None:
    """`target.copy_(values)`, also for an expanded tensor or one from inference mode."""
    # What is expanded, as position ids often are, takes only one copy.
    for dim, stride in enumerate(target.stride() if target.layout is torch.strided else ()):
        if stride == 0 and target.shape[dim] > 1:
            target, values = target.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
    with torch.inference_mode() if target.is_inference() else contextlib.nullcontext():
        target.copy_(values)


def unless_mask(values: Tensor) -> Tensor:
    """`values`, or zeros if they hold both 0 and -inf and nothing else. Reads nothing back."""
    if not values.is_floating_point():
        return values
    return values.masked_fill(is_mask([values]), 0)
