"""`safe_grid_sample`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from numguard._core import arguments
from numguard._core.math_op import MathOp
from numguard._core.router import Call, Inputs, Options, Result
from numguard._torch.versions import public_op
from numguard.reference import grid_sample as reference
from numguard.reference.outcome import Outcome
from numguard.typing import Interpolation, MaybeMasked, OnBad, Padding, Values

_OP = "safe_grid_sample"
_MODES = ("bilinear", "nearest", "bicubic")
_PADDINGS = ("zeros", "border", "reflection")


class _GridSample(MathOp):
    family = "sample"
    inputs_schema = "Tensor image, Tensor grid"
    options_schema = "str mode, str padding, bool corners"
    unit, shown = "sample", ["grid"]
    hint = "Interpolating these pixels overflows. Use a wider dtype."

    def evaluate(self, call: Call, inputs: Inputs) -> Result:
        numpy = arguments.wants_numpy(*inputs)
        pair = [
            arguments.as_floats(_OP, *each, numpy)
            for each in zip(("input", "grid"), inputs, strict=True)
        ]
        # The CPU's autocast widens both, and CUDA's the narrower.
        devices = ("cpu",) if pair[0].dtype is pair[1].dtype else ("cpu", "cuda")
        return super().evaluate(call, [arguments.autocast_to_float32(x, devices) for x in pair])

    def tidy(self, options: Options, inputs: Inputs) -> tuple[Options, Inputs]:
        (mode, padding, corners), (image, grid) = options, inputs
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
                f"{_OP}: input {tuple(image.shape)} and grid {tuple(grid.shape)} must be "
                "(N, C, H, W) and (N, h, w, 2), or (N, C, D, H, W) and (N, d, h, w, 3)"
            )
        arguments.as_choice(_OP, "mode", mode, _MODES)
        arguments.as_choice(_OP, "padding_mode", padding, _PADDINGS)
        return (mode, padding, bool(corners)), inputs

    def allocate(self, call: Call, inputs: Inputs) -> Result:
        value = inputs[0].new_empty(self.context(call, inputs)[0])
        return value, torch.empty_like(value, dtype=torch.bool) if call.with_mask else None

    def context(self, call: Call, inputs: Inputs) -> tuple[Sequence[int], Sequence[Any]]:
        image, grid = inputs
        coordinates = grid[:, None].expand(*image.shape[:2], *grid.shape[1:])
        return coordinates.shape[:-1], [coordinates]

    def reference(self, call: Call, inputs: Inputs) -> Outcome:
        return reference.grid_sample(inputs[0], inputs[1], *call.options)


_GRID_SAMPLE = _GridSample(_OP)


@public_op
def safe_grid_sample(
    input: Values,
    grid: Values,
    mode: Interpolation = "bilinear",
    padding_mode: Padding = "zeros",
    align_corners: bool | None = None,
    *,
    on_bad: OnBad = "fill",
    return_mask: bool = False,
    name: str | None = None,
) -> MaybeMasked:
    """`F.grid_sample`, but 0 where the coordinate or the sample is not finite.

    Args:
        input: images `(N, C, H, W)`, or volumes `(N, C, D, H, W)`.
        grid: coordinates from -1 to 1, `(N, h, w, 2)` or `(N, d, h, w, 3)`.
        mode: how to interpolate, as in torch.
        padding_mode: what lies outside the image, as in torch.
        align_corners: whether -1 and 1 are the centres of the corner pixels.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        return_mask: also return a bool for each sample, false where it was replaced.
        name: a label for the counts in `events()` and for messages.

    Returns:
        Samples `(N, C, h, w)` or `(N, C, d, h, w)`; with `return_mask`, `(samples, mask)`.

    Example:
        >>> grid = torch.tensor([[[[0.0, 0.0], [torch.nan, 0.0]]]])
        >>> safe_grid_sample(torch.ones(1, 1, 2, 2), grid)
        tensor([[[[1., 0.]]]])
    """
    return _GRID_SAMPLE.enter(
        None, on_bad, return_mask, name, mode, padding_mode, align_corners, input, grid
    )
