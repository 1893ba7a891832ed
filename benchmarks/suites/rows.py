"""Norms, softmax, statistics and grid sampling."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import numguard
from benchmarks.harness import Case, compiled, needing_gradients, on_inputs, with_backward


def _both_ways(
    name: str, functions: dict[str, Any], make: Callable[[], list[Tensor]], **targets: float
) -> Iterator[Case]:
    yield on_inputs(name, functions, make)
    yield on_inputs(
        f"{name}, forward and backward",
        {peer: with_backward(function) for peer, function in functions.items()},
        partial(needing_gradients, make),
        targets,
    )


def cases(device: torch.device) -> Iterator[Case]:
    on_cpu = device.type == "cpu"
    scale = 1 if on_cpu else 16  # enough to fill a GPU
    vectors, rows, images = (2**20 * scale, 3), (16384 * scale, 256), (4 * scale, 64, 128, 128)

    def draw(*shape: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        return [(torch.rand(shape, device=device) * 0.9 + 0.05).to(dtype)]

    shape: tuple[int, ...]
    norms: dict[str, Any] = {"numguard": numguard.safe_norm, "unguarded": lambda x: x.norm(dim=-1)}
    for shape in ((8, 3), vectors, rows, (2**22,)):
        yield on_inputs(f"safe_norm, {shape}", norms, partial(draw, *shape))
    for shape, dim in ((vectors, -1), (rows, -1), (images, 1)):
        units: dict[str, Any] = {
            "numguard": partial(numguard.safe_normalize, dim=dim),
            "F.normalize": partial(functional.normalize, dim=dim),
        }
        name = f"safe_normalize, {shape}" + (", dim=1" if dim == 1 else "")
        fused = compiled(lambda x, dim=dim: functional.normalize(x, dim=dim))
        aims = {"compile": 0.95} if on_cpu and dim == 1 else {}
        yield on_inputs(name, units | {"compile": fused}, partial(draw, *shape), aims)
    yield on_inputs(
        f"safe_normalize, {images}, dim=1, forward and backward",
        {peer: with_backward(function) for peer, function in units.items()},
        partial(needing_gradients, partial(draw, *images)),
    )
    units = {
        "numguard": numguard.safe_normalize,
        "F.normalize": partial(functional.normalize, dim=-1),
    }
    units["compile"] = compiled(lambda x: functional.normalize(x, dim=-1))
    yield on_inputs(
        f"safe_normalize, {vectors}, forward and backward",
        {peer: with_backward(function) for peer, function in units.items()},
        partial(needing_gradients, partial(draw, *vectors)),
        {"compile": 1},
    )

    for op in ("logsumexp", "var", "std"):
        ours, theirs = getattr(numguard, f"safe_{op}"), getattr(torch, op)
        pair = {"numguard": partial(ours, dim=1), "unguarded": partial(theirs, dim=1)}
        for shape in (vectors, rows):
            yield from _both_ways(f"safe_{op}, {shape}", pair, partial(draw, *shape), unguarded=0.9)

    def with_mask(*shape: int) -> list[Tensor]:
        return [*draw(*shape), torch.rand(shape, device=device) < 0.7]

    for shape, along in (((64, 3), None), ((2**22 * scale,), None), (rows, 1), (vectors, 1)):
        means = {
            "numguard": lambda x, mask, dim=along: numguard.safe_mean(x, dim, mask=mask),
            "unguarded": lambda x, mask, dim=along: (x * mask).sum(dim) / mask.sum(dim),
        }
        name = f"safe_mean, {shape}, masked" + (", dim=1" if along else "")
        yield from _both_ways(name, means, partial(with_mask, *shape), unguarded=1)

    softmaxes = {
        "numguard": lambda x: numguard.safe_softmax(x, 1),
        "unguarded": lambda x: x.softmax(1),
    }
    level = {"unguarded": 0.95} if on_cpu else {}
    yield from _both_ways(f"safe_softmax, {rows}", softmaxes, partial(draw, *rows), **level)
    for shape in ((2, 4), (64 * scale, 50257), images):
        yield on_inputs(f"safe_softmax, {shape}", softmaxes, partial(draw, *shape))
    yield on_inputs(
        f"safe_softmax, {rows}, bfloat16", softmaxes, partial(draw, *rows, dtype=torch.bfloat16)
    )

    samplers = {
        "numguard": numguard.safe_grid_sample,
        "unguarded": partial(functional.grid_sample, align_corners=False),
    }
    batch = 4 * scale
    ahead = {"unguarded": 1} if on_cpu else {}

    def warp(*shape: int, layout: torch.memory_format = torch.contiguous_format) -> list[Tensor]:
        turn = torch.tensor([[0.95, 0.1, 0], [-0.1, 0.95, 0]], device=device)
        grid = functional.affine_grid(turn.expand(shape[0], 2, 3), list(shape), False)
        return [draw(*shape)[0].contiguous(memory_format=layout), grid]

    samples: dict[str, Callable[[], list[Tensor]]] = {
        f"({batch}, 16, 128, 128)": lambda: draw(batch, 16, 128, 128) + draw(batch, 128, 128, 2),
        f"({batch}, 3, 256, 256), rotated": lambda: warp(batch, 3, 256, 256),
        f"{images}, rotated, channels last": lambda: warp(*images, layout=torch.channels_last),
        "256 channels at 1,024 points": lambda: draw(1, 256, 64, 64) + draw(1, 32, 32, 2),
    }
    for name, inputs in samples.items():
        yield from _both_ways(f"safe_grid_sample, {name}", samplers, inputs, **ahead)
    if on_cpu:
        return

    # Shapes that are hard to spread over a GPU's threads.
    units = {
        "numguard": partial(numguard.safe_normalize, dim=1),
        "F.normalize": functional.normalize,
    }
    for shape in (16, 3, 1024, 1024), (2**23, 6):
        yield on_inputs(f"safe_normalize, {shape}, dim=1", units, partial(draw, *shape))
    yield on_inputs(f"safe_softmax, {(2**22, 10)}", softmaxes, partial(draw, 2**22, 10))
    for shape in (2**18, 197), (1024, 50257):
        make = partial(draw, *shape, dtype=torch.bfloat16)
        yield on_inputs(f"safe_softmax, {shape}, bfloat16", softmaxes, make)
