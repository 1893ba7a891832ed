"""`numguard demo`."""

from __future__ import annotations

import argparse
import importlib

SUMMARY = "run real failures in plain torch and with numguard, then time the kernels"
DEMOS = {
    "projection": "mesh_projection",
    "origin": "nerf_origin",
    "index": "stale_index",
    "survive": "rare_fault",
    "gradients": "missing_gradients",
    "resume": "reordered_resume",
    "speed": "speed",
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="numguard demo", description=SUMMARY)
    parser.add_argument("only", nargs="?", choices=DEMOS, help="run just this one")
    only = parser.parse_args(argv).only
    for name in [only] if only else DEMOS:
        demo = importlib.import_module(f"numguard.cli.demos.{DEMOS[name]}")
        print(f"{demo.TITLE}\n{'-' * len(demo.TITLE)}")
        demo.run()
        print(flush=True)
    return 0
