"""Division and the other singular points."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, where

import numguard
from benchmarks.harness import Case, compiled, needing_gradients, on_inputs, with_backward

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
    "safe_exp": (1, numguard.safe_exp, torch.exp, lambda x: x < 88),
    "safe_logit": (1, numguard.safe_logit, torch.logit, lambda x: (x > 0) & (x < 1)),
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
    on_cpu = device.type == "cpu"
    millions = 4 if on_cpu else 64  # enough to fill a GPU
    large, size = millions * M, f"{millions}M"

    def draw(count: int, *shape: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        return [
            (torch.rand(shape or large, device=device) * 0.9 + 0.05).to(dtype) for _ in range(count)
        ]

    def aim(**targets: float) -> dict[str, float]:
        return {peer.replace("_", "-"): each for peer, each in targets.items()} if on_cpu else {}

    for op, (count, *_) in OPS.items():
        targets = aim(unguarded=0.95, hand_guarded=9) if op == "safe_div" else aim(unguarded=0.8)
        yield on_inputs(f"{op}, {size}", _functions(op), partial(draw, count), targets)
    for op, (count, *_) in OPS.items():
        targets = aim(hand_guarded=1) | (aim(unguarded=0.65) if op == "safe_div" else {})
        yield on_inputs(
            f"{op}, 8 elements", _functions(op, False), partial(draw, count, 8), targets
        )
    for name, count in (("1,000 elements", 1000), ("1M", M)):
        yield on_inputs(f"safe_div, {name}", _functions("safe_div", False), partial(draw, 2, count))

    def by_column() -> list[Tensor]:
        return draw(1, large // 4, 3) + draw(1, large // 4, 1)

    column = f"({millions // 4}M, 3) by ({millions // 4}M, 1)"
    trained: list[tuple[str, Callable[[], list[Tensor]], dict[str, float]]] = [
        ("8 elements", lambda: draw(2, 8), aim(unguarded=0.8)),
        (size, lambda: draw(2), {}),
        (column, by_column, {}),
    ]
    for name, make, targets in trained:
        functions = _functions("safe_div", fuse=name == size)
        yield on_inputs(
            f"safe_div, {name}, forward and backward",
            {peer: with_backward(function) for peer, function in functions.items()},
            partial(needing_gradients, make),
            targets,
        )
    for op in ("safe_exp", "safe_logit"):
        yield on_inputs(
            f"{op}, {size}, forward and backward",
            {peer: with_backward(function) for peer, function in _functions(op, False).items()},
            partial(needing_gradients, partial(draw, 1)),
            aim(unguarded=0.9),
        )
    variants: dict[str, Callable[[], list[Tensor]]] = {
        f"{size} float16": lambda: draw(2, dtype=torch.float16),
        f"{size} bfloat16": lambda: draw(2, dtype=torch.bfloat16),
        f"{size} float64": lambda: draw(2, dtype=torch.float64),
        f"{size} transposed": lambda: [x.t() for x in draw(2, large // 2048, 2048)],
        f"{size} channels-last": lambda: [
            x.permute(0, 3, 1, 2) for x in draw(2, large // 64**3, 64, 64, 64)
        ],
        column: by_column,
        f"{size} by a row of 256": lambda: draw(1, large // 256, 256) + draw(1, 256),
        f"{size} half bad": lambda: [*draw(1), draw(1)[0].round()],
        "40M": lambda: draw(2, 40 * M),
    }
    if not on_cpu:
        variants[f"{size} bfloat16 by float32"] = lambda: draw(1, dtype=torch.bfloat16) + draw(1)
    for variant, make in variants.items():
        yield on_inputs(f"safe_div, {variant}", _functions("safe_div"), make)
    yield on_inputs(
        f"safe_sqrt, {size} bfloat16",
        _functions("safe_sqrt", False),
        lambda: draw(1, dtype=torch.bfloat16),
    )
    if on_cpu:
        yield on_inputs(
            "safe_div, 4M one thread", _functions("safe_div", False), lambda: draw(2), threads=1
        )
