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
    few, few_rows, logits = a[:8] + 1, index[:8], torch.randn(16384, 256, device=device)
    mode: OnBadRead = (
        "defer" if device.type == "cuda" else "raise"
    )  # like the plain op, neither waits
    jobs: list[tuple[str, Callable[[], object], str, Callable[[], object]]] = [
        (
            "check_finite_, 160 tensors",
            lambda: numguard.check_finite_(gradients),
            "an isfinite loop",
            lambda: all(each.isfinite().all() for each in gradients),
        ),
        *(
            (
                f"safe_project, {count} points",
                partial(numguard.safe_project, cloud, focal, centre),
                "the unguarded formula",
                partial(_project, cloud, focal, centre),
            )
            for count, cloud in (("1M", points), ("8", points[:8]))
        ),
        (
            "safe_div, 4M",
            lambda: numguard.safe_div(a, b),
            "the double where",
            lambda: torch.where(nonzero := b != 0, a / torch.where(nonzero, b, 1), 0),
        ),
        ("safe_div, 4M", lambda: numguard.safe_div(a, b), "a / b", lambda: a / b),
        ("safe_div, 8 elements", lambda: numguard.safe_div(few, few), "a / b", lambda: few / few),
        (
            "safe_softmax, 16k rows",
            lambda: numguard.safe_softmax(logits, 1),
            "softmax",
            lambda: logits.softmax(1),
        ),
        (
            "safe_index_select, 200k rows",
            lambda: numguard.safe_index_select(rows, 0, index, on_bad=mode),
            "index_select",
            lambda: rows.index_select(0, index),
        ),
        (
            "safe_index_select, 8 rows",
            lambda: numguard.safe_index_select(rows, 0, few_rows, on_bad=mode),
            "index_select",
            lambda: rows.index_select(0, few_rows),
        ),
    ]
    where = (
        torch.cuda.get_device_name()
        if device.type == "cuda"
        else f"{torch.get_num_threads()} CPU threads, {numguard.build_info()['cpu_isa']}"
    )
    print(f"{where:32}{'numguard':>10}{'torch':>10}")
    for job, ours, peer, theirs in jobs:
        timings = compare({"ours": ours, "theirs": theirs}, device, seconds=0.3)
        own, other = timings["ours"].median, timings["theirs"].median
        print(
            f"{job:32}{format_seconds(own):>10}{format_seconds(other):>10}{other / own:7.2f}x "
            f"{peer}"
        )
