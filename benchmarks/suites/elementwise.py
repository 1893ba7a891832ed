"""Division, the other singular points, and norms."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, where

import numguard
from benchmarks.harness import Case, compiled, on_inputs, with_backward

M = 2**20


def _guarded(op: Callable[..., Tensor], is_fine: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The double `where`: the least that keeps both the value and the gradient finite."""

    def run(*inputs: Tensor) -> Tensor:
        fine = is_fine(*inputs)
        return where(fine, op(*inputs[:-1], where(fine, inputs[-1], 0.5)), 0)

    return run


# Each op's number of inputs, numguard's version, torch's, and where torch's is fine.
OPS: dict[str, tuple[int, Any, Any, Any]] = {
    "safe_div": (2, numguard.safe_div, torch.div, lambda a, b: b != 0),
    "safe_sqrt": (1, numguard.safe_sqrt, torch.sqrt, lambda x: x > 0),
    "safe_log": (1, numguard.safe_log, torch.log, lambda x: x > 0),
    "safe_acos": (1, numguard.safe_acos, torch.acos, lambda x: x.abs() < 1),
    "safe_asin": (1, numguard.safe_asin, torch.asin, lambda x: x.abs() < 1),
    "safe_atan2": (2, numguard.safe_atan2, torch.atan2, lambda y, x: (x != 0) | (y != 0)),
    "safe_pow": (2, numguard.safe_pow, torch.pow, lambda x, y: x > 0),
    "safe_pow(x, 0.4)": (1, lambda x: numguard.safe_pow(x, 0.4), lambda x: x**0.4, lambda x: x > 0),
    "safe_pow(x, 2)": (1, lambda x: numguard.safe_pow(x, 2), lambda x: x**2, Tensor.isfinite),
}


def _functions(op: str, fuse: bool = True) -> dict[str, Callable[..., Any]]:
    _, ours, plain, is_fine = OPS[op]
    functions = {"numguard": ours, "unguarded": plain, "hand-guarded": _guarded(plain, is_fine)}
    return functions | {"compile": compiled(functions["hand-guarded"])} if fuse else functions


def cases(device: torch.device) -> Iterator[Case]:
    def draw(count: int, *shape: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        return [
            (torch.rand(shape or 4 * M, device=device) * 0.9 + 0.05).to(dtype) for _ in range(count)
        ]

    on_cpu = device.type == "cpu"
    for op, (count, *_) in OPS.items():
        targets = {"unguarded": 0.9, "hand-guarded": 9} if op == "safe_div" else {"unguarded": 0.8}
        yield on_inputs(
            f"{op}, 4M", _functions(op), partial(draw, count), targets if on_cpu else {}
        )
    for op, (count, *_) in OPS.items():
        yield on_inputs(
            f"{op}, 8 elements",
            _functions(op, False),
            partial(draw, count, 8),
            {"hand-guarded": 1} if on_cpu else {},
        )

    def both_ways(functions: dict[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
        return {name: with_backward(function) for name, function in functions.items()}

    yield on_inputs(
        "safe_div, 4M, forward and backward",
        both_ways(_functions("safe_div")),
        lambda: [x.requires_grad_() for x in draw(2)],
    )
    variants: dict[str, Callable[[], list[Tensor]]] = {
        "4M float16": lambda: draw(2, dtype=torch.float16),
        "4M bfloat16": lambda: draw(2, dtype=torch.bfloat16),
        "4M float64": lambda: draw(2, dtype=torch.float64),
        "4M transposed": lambda: [x.t() for x in draw(2, 2048, 2048)],
        "4M channels-last": lambda: [x.permute(0, 3, 1, 2) for x in draw(2, 16, 64, 64, 64)],
        "(1M, 3) by (1M, 1)": lambda: draw(1, M, 3) + draw(1, M, 1),
        "4M half bad": lambda: [*draw(1), draw(1)[0].round()],
        "40M": lambda: draw(2, 40 * M),
    }
    for variant, make in variants.items():
        yield on_inputs(f"safe_div, {variant}", _functions("safe_div"), make)
    if on_cpu:
        yield on_inputs(
            "safe_div, 4M one thread", _functions("safe_div", False), lambda: draw(2), threads=1
        )

    def unit(x: Tensor) -> Tensor:
        return torch.nn.functional.normalize(x, dim=-1)

    for shape in ((M, 3), (16384, 256)):
        norms = {"numguard": numguard.safe_norm, "unguarded": lambda x: x.norm(dim=-1)}
        yield on_inputs(f"safe_norm, {shape}", norms, partial(draw, 1, *shape))
        units = {
            "numguard": numguard.safe_normalize,
            "F.normalize": unit,
            "compile": compiled(unit),
        }
        yield on_inputs(f"safe_normalize, {shape}", units, partial(draw, 1, *shape))
    softmaxes = {
        "numguard": lambda x: numguard.safe_softmax(x, 1),
        "unguarded": lambda x: x.softmax(1),
    }
    yield on_inputs("safe_softmax, (16384, 256)", softmaxes, lambda: draw(1, 16384, 256))
    yield on_inputs(
        "safe_softmax, forward and backward",
        both_ways(softmaxes),
        lambda: [draw(1, 16384, 256)[0].requires_grad_()],
    )
    samplers: dict[str, Any] = {
        "numguard": numguard.safe_grid_sample,
        "unguarded": partial(torch.nn.functional.grid_sample, align_corners=False),
    }
    yield on_inputs(
        "safe_grid_sample, (4, 16, 128, 128)",
        samplers,
        lambda: draw(1, 4, 16, 128, 128) + draw(1, 4, 128, 128, 2),
    )
