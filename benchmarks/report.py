"""`python -m benchmarks.report`: redraw the docs' tables and chart from benchmarks/results."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.harness import describe_peers, describe_time, eager_and_replayed

ROOT = Path(__file__).parents[1]
RESULTS, PAGE, CHART = (
    ROOT / "benchmarks/results",
    ROOT / "docs/benchmarks.md",
    ROOT / "docs/speed.svg",
)
MARKER = "<!-- Everything below is written by `python -m benchmarks.report`. -->\n"
SUMMARY_MARKER = "<!-- This table is written by `python -m benchmarks.report`. -->\n"
# The first table's rows: what a user wants to do, in place of what, and the case and peer for it.
DECISIONS = [
    ("Guard every training step", "no guard", "step: ResNet-18, batch 8x3x96x96", "unguarded"),
    (
        "Keep a script alive with `--guard`",
        "`python`",
        "step under --guard: ResNet-18, batch 8x3x96x96",
        "unguarded",
    ),
    ("Trace a failing run", "no trace", "trace: transformer 4x256, 8x128 tokens", "untraced"),
    ("Trace a tiny model", "no trace", "trace: transformer 2x64, 8x32 tokens", "untraced"),
    (
        "Check all gradients",
        "a loop of `isfinite`",
        "check_finite_, 160 tensors, 25M in all",
        "isfinite loop",
    ),
    ("Divide large tensors", "`a / b`", "safe_div, 4M", "unguarded"),
    ("Divide 8 numbers", "`a / b`", "safe_div, 8 elements", "unguarded"),
    (
        "Project points, with backward",
        "the formula",
        "safe_project, 1M, forward and backward",
        "unguarded",
    ),
    (
        "Make rotations, with backward",
        "the formula",
        "safe_axis_angle_to_matrix, 1M, forward and backward",
        "unguarded",
    ),
    (
        "Invert small matrices, with backward",
        "`linalg.inv`",
        "safe_inv, 1,000,000 of 3 x 3, forward and backward",
        "torch",
    ),
    ("Read rows by index", "`index_select`", "safe_index_select, 200,000 rows of 32", "unchecked"),
]
# What a GPU runs in place of a case that is too small to fill it.
ON_A_GPU = {
    "step under --guard: ResNet-18, batch 8x3x96x96": (
        "step under --guard: ResNet-18, batch 128x3x224x224"
    ),
    "step: ResNet-18, batch 8x3x96x96": "step: ResNet-18, batch 128x3x224x224",
    "safe_div, 4M": "safe_div, 64M",
    "safe_project, 1M, forward and backward": "safe_project, 32M, forward and backward",
    "safe_axis_angle_to_matrix, 1M, forward and backward": (
        "safe_axis_angle_to_matrix, 16M, forward and backward"
    ),
}
# The chart's bars: a case, and the peer that it is held against.
HEADLINES = [
    ("check_finite_, 160 tensors, 25M in all", "isfinite loop"),
    ("check_finite_, 160 tensors, 25M in all", "AMP kernel"),
    ("safe_project, 1M points", "unguarded"),
    ("safe_project, 1M points", "compile"),
    ("safe_project, 1M, pose and lens, forward and backward", "unguarded"),
    ("safe_axis_angle_to_matrix, 1M, forward and backward", "unguarded"),
    ("safe_inv, 1,000,000 of 3 x 3, forward and backward", "torch"),
    ("safe_svd, 1,000,000 of 3 x 3, forward and backward", "torch"),
    ("safe_nearest_rotation, 1,000,000 of 3 x 3, forward and backward", "torch"),
    ("safe_grid_sample, (4, 16, 128, 128), forward and backward", "unguarded"),
    ("safe_div, 4M", "hand-guarded"),
    ("safe_div, 4M", "unguarded"),
    ("safe_softmax, (16384, 256), forward and backward", "unguarded"),
    ("safe_index_select, 200,000 rows of 32", "unchecked"),
    ("safe_scatter_ sum, 1,000,000 elements", "unchecked"),
    ("CoordinateMap, build 1M and look up 27 neighbours", "sort and searchsorted"),
]


def tables(name: str, results: dict[str, Any]) -> list[str]:
    where = results["environment"]
    hardware = where["gpu"] or f"{where['cpu']}, {where['threads']} threads, {where['cpu_isa']}"
    ceiling = where["copy_bytes_per_second"]
    lines = [
        f"\n## {hardware}\n",
        f"From `benchmarks/results/{name}`: torch {where['torch']}, Python {where['python']}, "
        "commit "
        f"{where['commit']}. A large `copy_` moves {ceiling / 1e9:.3g} GB/s here.",
    ]
    for suite, rows in results["suites"].items():
        lines += [
            f"\n### {suite}\n",
            "| Case | numguard | GB/s | Of copy | Peer's time over numguard's |",
            "|---|--:|--:|--:|---|",
        ]
        for row in (each for both in rows for each in eager_and_replayed(both)):
            rate = row["bytes_per_second"]
            rates = f"{rate / 1e9:.3g} | {rate / ceiling:.0%}" if rate >= 1e8 else " | "
            peers = describe_peers(row, aims=False)
            lines.append(f"| {row['name']} | {describe_time(row)} | {rates} | {peers} |")
    return lines


def summary(results: Iterable[dict[str, Any]]) -> list[str]:
    peers = {
        (bool(each["environment"]["gpu"]), row["name"]): row["peers"]
        for each in results
        for suite in each["suites"].values()
        for row in suite
    }
    lines = ["| To | In place of | CPU | GPU |", "|---|---|--:|--:|"]
    for task, instead, case, peer in DECISIONS:
        both = peers[False, case], peers[True, ON_A_GPU.get(case, case)]
        cpu, gpu = (float(f"{each[peer]['ratio']:.2g}") for each in both)
        lines.append(f"| {task} | {instead} | {cpu:g}x | {gpu:g}x |")
    return lines


def page() -> str:
    stored = {path.name: json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json"))}
    opening, rest = PAGE.read_text().split(MARKER)[0].split(SUMMARY_MARKER)
    lines = [
        opening + SUMMARY_MARKER,
        *summary(stored.values()),
        rest[rest.index("\n## ") :] + MARKER.rstrip(),
    ]
    for name, results in stored.items():
        lines += tables(name, results)
    return "\n".join(lines) + "\n"


def draw_chart(results: dict[str, Any]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    rows = {row["name"]: row for suite in results["suites"].values() for row in suite}
    ratios = [rows[case]["peers"][peer]["ratio"] for case, peer in HEADLINES]
    figure = Figure(figsize=(9, 6.4), layout="constrained")
    axes = figure.subplots()
    labels = [f"{case}\nagainst {peer}" for case, peer in HEADLINES]
    colours = ["#2a7ab0" if ratio >= 1 else "#c8742b" for ratio in ratios]
    bars = axes.barh(labels, ratios, color=colours, log=True)
    axes.set_xlim(0.5, 1.6 * max(ratios))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.bar_label(
        bars, [f"{ratio:.2f}x" if ratio < 3 else f"{ratio:.1f}x" for ratio in ratios], padding=3
    )
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.invert_yaxis()
    axes.tick_params(axis="y", labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    where = results["environment"]
    axes.set_xlabel(
        f"Peer's time over numguard's, log scale ({where['cpu']}, {where['threads']} threads, "
        f"{where['cpu_isa']})"
    )
    with matplotlib.rc_context({"svg.hashsalt": "numguard", "svg.fonttype": "none"}):
        figure.savefig(CHART, metadata={"Date": None})


if __name__ == "__main__":
    PAGE.write_text(page())
    draw_chart(json.loads((RESULTS / "cpu.json").read_text()))
