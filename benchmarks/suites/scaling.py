"""The coordinate map at ten times the size. A ratio of 1 is linear growth."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import torch

from benchmarks.harness import Case
from benchmarks.suites.index import neighbours


def cases(device: torch.device) -> Iterator[Case]:
    small = neighbours(1_000_000, device).ours

    def ten_times() -> None:
        for _ in range(10):
            small()

    large = neighbours(10_000_000, device)
    yield dataclasses.replace(large, peers={"1M, ten times over": ten_times}, targets={})
