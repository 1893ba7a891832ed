"""Interleaved timing, shared by the demo and the benchmarks."""

from __future__ import annotations

import gc
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

_SAMPLE_SECONDS = 0.004  # long enough to swamp the clock, short enough to interleave often
_FEWEST_ROUNDS = 7


class Timing(NamedTuple):
    """Seconds a call: the quartiles of its samples."""

    low: float
    median: float
    high: float


def compare(
    contenders: Mapping[str, Callable[[], object]], device: torch.device, seconds: float
) -> dict[str, Timing]:
    """Time the contenders in shuffled rounds, so that drift and noise hit all of them alike."""
    calls = {}
    for name, contender in contenders.items():
        _sample(contender, 2, device)  # compiles, allocates and warms up
        calls[name] = max(1, int(_SAMPLE_SECONDS / _sample(contender, 1, device)))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    order, shuffler = list(contenders), random.Random(0)
    deadline = time.perf_counter() + seconds
    gc.disable()
    try:
        while len(samples[order[0]]) < _FEWEST_ROUNDS or time.perf_counter() < deadline:
            shuffler.shuffle(order)
            for name in order:
                samples[name].append(_sample(contenders[name], calls[name], device))
    finally:
        gc.enable()
    return {name: Timing(*statistics.quantiles(each, n=4)) for name, each in samples.items()}


def format_seconds(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= 0.9995 * scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds / 1e-6:.3g} us"


def _sample(contender: Callable[[], object], calls: int, device: torch.device) -> float:
    if device.type != "cuda":
        began = time.perf_counter()
        for _ in range(calls):
            contender()
        return (time.perf_counter() - began) / calls
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize(device)
    start.record()
    for _ in range(calls):
        contender()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / calls
