"""`safe_grid_sample`, around torch's own kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from numguard._core import arguments, gateway
from numguard._core.policy import choose
from numguard._core.router import Call, GuardedOp, Inputs
from numguard._torch import for_ops as internals
from numguard.ledger import Counts
from numguard.ops.finite.check import is_clean_natively
from numguard.reference import grid_sample as reference
from numguard.reference.outcome import Outcome

_OP = "safe_grid_sample"
_MODES = ("bilinear", "nearest", "bicubic")
_PADDINGS = ("zeros", "border", "reflection")


class _GridSample(GuardedOp):
    """On the CPU, healthy data goes straight through torch. Anything else takes the reference."""

    unit = "sample"
    hint = "Interpolating these pixels overflows. Use a wider dtype."

    def allocate(self, call: Call, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        image, grid = inputs
        value = image.new_empty((*image.shape[:2], *grid.shape[1:-1]))
        return value, torch.empty_like(value, dtype=torch.bool) if call.with_mask else None

    def forward(self, call: Call, inputs: Inputs) -> tuple[Tensor, Tensor | None, Counts | None]:
        image, grid = inputs
        _require_tame(grid)
        value = torch.nn.functional.grid_sample(image, grid, *call.options)
        if not is_clean_natively(value):
            raise gateway.Unreadable
        return value, torch.ones_like(value, dtype=torch.bool) if call.with_mask else None, None

    def backward(
        self, call: Call, gradient: Tensor, inputs: Inputs
    ) -> tuple[list[Any], Counts | None]:
        image, grid = inputs
        mode, padding, corners = call.options
        _require_tame(grid)
        # Only bicubic weights can take a finite image's sample out of range.
        if not is_clean_natively(image) or (
            mode == "bicubic" and image.abs().max() > arguments.FLOATS[image.dtype] / 4
        ):
            raise gateway.Unreadable
        wanted = [call.wants(0), call.wants(1)]
        both = internals.grid_sample_backward(
            gradient, image, grid, _MODES.index(mode), _PADDINGS.index(padding), corners, wanted
        )
        found = [each if wants else None for each, wants in zip(both, wanted, strict=True)]
        if not all(is_clean_natively(each) for each in found if each is not None):
            raise gateway.Unreadable
        return found, None

    def reference(self, call: Call, inputs: Inputs) -> Outcome:
        return reference.grid_sample(inputs[0], inputs[1], *call.options)


def _require_tame(grid: Tensor) -> None:
    if (
        not (
            gateway.kernels_for(grid).on_host and type(grid) in gateway.PLAIN_TYPES and grid.numel()
        )
        or grid.element_size() < 4
    ):
        raise gateway.Unreadable
    lowest, highest = grid.aminmax()
    if not -reference.FARTHEST <= lowest.item() <= highest.item() <= reference.FARTHEST:
        raise gateway.Unreadable


_GRID_SAMPLE = _GridSample(
    "grid_sample", "Tensor image, Tensor grid", "str mode, str padding, bool corners", ["grid"]
)


def safe_grid_sample(
    input: Any,
    grid: Any,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
    *,
    on_bad: str = "fill",
    return_mask: bool = False,
    name: str | None = None,
) -> Any:
    """`torch.nn.functional.grid_sample`, but 0 where the coordinate or the sample is not finite."""
    policy = choose(_OP, on_bad, name)
    numpy = arguments.wants_numpy(input, grid)
    image = arguments.autocast_to_float32(
        arguments.as_floats(_OP, "input", input, numpy), ("cpu", "cuda")
    )
    grid = arguments.autocast_to_float32(
        arguments.as_floats(_OP, "grid", grid, numpy), ("cpu", "cuda")
    )
    arguments.require_same_device(_OP, input=image, grid=grid)
    if image.dtype is not grid.dtype:
        raise TypeError(f"{_OP}: input is {image.dtype}, but grid is {grid.dtype}")
    ndim = image.ndim
    if (
        ndim not in (4, 5)
        or grid.ndim != ndim
        or grid.shape[-1] != ndim - 2
        or grid.shape[0] != image.shape[0]
    ):
        raise ValueError(
            f"{_OP}: input {tuple(image.shape)} and grid {tuple(grid.shape)} must be (N, C, H, W) "
            "and "
            "(N, h, w, 2), or (N, C, D, H, W) and (N, d, h, w, 3)"
        )
    if mode not in _MODES or padding_mode not in _PADDINGS:
        raise ValueError(
            f"{_OP}: mode must be one of {_MODES}, and padding_mode one of {_PADDINGS}"
        )
    options = mode, padding_mode, bool(align_corners)
    return arguments.deliver(*_GRID_SAMPLE((image, grid), options, policy, return_mask), numpy)
