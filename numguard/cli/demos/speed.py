"""A short speed table, measured on the spot."""

from __future__ import annotations

from collections.abc import Callable

import torch

import numguard
from numguard.timing import compare, format_seconds

TITLE = "Speed on this machine"


def run() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gradients = [torch.randn(2 ** (10 + i % 10), device=device) for i in range(160)]
    points, (a, b) = (
        torch.rand(1_000_000, 3, device=device) + 1,
        torch.rand(2, 4_000_000, device=device),
    )
    focal, centre = torch.full((2, 2), 500.0, device=device)
    rows, index = (
        torch.randn(200_000, 32, device=device),
        torch.randint(200_000, (200_000,), device=device),
    )
    jobs: list[tuple[str, Callable[[], object], str, Callable[[], object]]] = [
        (
            "check_finite_, 160 tensors",
            lambda: numguard.check_finite_(gradients),
            "an isfinite loop",
            lambda: all(each.isfinite().all() for each in gradients),
        ),
        (
            "safe_project, 1M points",
            lambda: numguard.safe_project(points, focal, centre),
            "the unguarded formula",
            lambda: torch.cat([points[:, :2] / points[:, 2:] * focal + centre, points[:, 2:]], 1),
        ),
        (
            "safe_div, 4M",
            lambda: numguard.safe_div(a, b),
            "the double where",
            lambda: torch.where(nonzero := b != 0, a / torch.where(nonzero, b, 1), 0),
        ),
        (
            "safe_index_select, 200k rows",
            lambda: numguard.safe_index_select(rows, 0, index),
            "index_select",
            lambda: rows.index_select(0, index),
        ),
    ]
    where = (
        torch.cuda.get_device_name()
        if device.type == "cuda"
        else f"{torch.get_num_threads()} CPU threads, {numguard.build_info()['cpu_isa']}"
    )
    print(f"{where:32}{'numguard':>10}{'torch':>10}")
    for job, ours, peer, theirs in jobs:
        timings = compare({"ours": ours, "theirs": theirs}, device, seconds=0.4)
        own, other = timings["ours"].median, timings["theirs"].median
        print(
            f"{job:32}{format_seconds(own):>10}{format_seconds(other):>10}{other / own:7.1f}x "
            f"{peer}"
        )
