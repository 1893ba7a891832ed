"""A short speed table, measured on the spot."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

import numguard
from numguard.timing import compare, format_seconds
from numguard.typing import OnBadRead

TITLE = "Speed on this machine"


def _project(points: torch.Tensor, focal: torch.Tensor, centre: torch.Tensor) -> torch.Tensor:
    return torch.cat([points[:, :2] / points[:, 2:] * focal + centre, points[:, 2:]], 1)


def _divide(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.where(nonzero := b != 0, a / torch.where(nonzero, b, 1), 0)


def run() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gradients = [torch.randn(2 ** (10 + i % 10), device=device) for i in range(160)]
    points = torch.rand(1_000_000, 3, device=device) + 1
    a, b = torch.rand(2, 4_000_000, device=device)
    focal, centre = torch.full((2, 2), 500.0, device=device)
    rows = torch.randn(200_000, 32, device=device)
    index = torch.randint(200_000, (200_000,), device=device)
    few, logits = a[:8] + 1, torch.randn(16384, 256, device=device)

    def row(job: str, ours: Callable[[], object], peer: str, theirs: Callable[[], object]) -> None:
        timings = compare({"ours": ours, "theirs": theirs}, device, seconds=0.3)
        own, other = timings["ours"].median, timings["theirs"].median
        times = f"{format_seconds(own):>10}{format_seconds(other):>10}"
        print(f"{job:32}{times}{other / own:7.2f}x {peer}")

    where = f"{torch.get_num_threads()} CPU threads, {numguard.build_info()['cpu_isa']}"
    mode: OnBadRead = "raise"
    if device.type == "cuda":
        where, mode = torch.cuda.get_device_name(), "defer"  # like the plain op, neither waits
    print(f"{where:32}{'numguard':>10}{'torch':>10}")

    row(
        "check_finite_, 160 tensors",
        lambda: numguard.check_finite_(gradients),
        "an isfinite loop",
        lambda: all(each.isfinite().all() for each in gradients),
    )
    for count, cloud in (("1M", points), ("8", points[:8])):
        row(
            f"safe_project, {count} points",
            partial(numguard.safe_project, cloud, focal, centre),
            "the unguarded formula",
            partial(_project, cloud, focal, centre),
        )
    row("safe_div, 4M", lambda: numguard.safe_div(a, b), "the double where", lambda: _divide(a, b))
    row("safe_div, 4M", lambda: numguard.safe_div(a, b), "a / b", lambda: a / b)
    row("safe_div, 8 elements", lambda: numguard.safe_div(few, few), "a / b", lambda: few / few)
    row(
        "safe_softmax, 16k rows",
        lambda: numguard.safe_softmax(logits, 1),
        "softmax",
        lambda: logits.softmax(1),
    )
    for count, picked in (("200k", index), ("8", index[:8])):
        row(
            f"safe_index_select, {count} rows",
            partial(numguard.safe_index_select, rows, 0, picked, on_bad=mode),
            "index_select",
            partial(rows.index_select, 0, picked),
        )
