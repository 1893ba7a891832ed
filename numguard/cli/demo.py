"""`numguard demo`."""

from __future__ import annotations

import argparse

from numguard.cli.demos import (
    mesh_projection,
    missing_gradients,
    nerf_origin,
    rare_fault,
    reordered_resume,
    speed,
    stale_index,
)

SUMMARY = "run real failures in plain torch and with numguard, then time the kernels"
DEMOS = {
    "projection": mesh_projection,
    "origin": nerf_origin,
    "index": stale_index,
    "survive": rare_fault,
    "gradients": missing_gradients,
    "resume": reordered_resume,
    "speed": speed,
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="numguard demo", description=SUMMARY)
    parser.add_argument("only", nargs="?", choices=DEMOS, help="run just this one")
    only = parser.parse_args(argv).only
    for demo in [DEMOS[only]] if only else DEMOS.values():
        print(f"{demo.TITLE}\n{'-' * len(demo.TITLE)}")
        demo.run()
        print(flush=True)
    return 0
