"""`python -m benchmarks`: time numguard beside its peers."""

from __future__ import annotations

import argparse
import importlib
import json
import pkgutil
import platform
import subprocess
from pathlib import Path
from typing import Any

import torch

import numguard
from benchmarks import harness, suites

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]


def checked_out() -> str:
    try:
        command = ["git", "describe", "--always", "--dirty"]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def environment(device: torch.device, commit: str) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.split(": ")[1] for line in lines if line.startswith("model name")]
    return {
        "cpu": models[0] if models else platform.processor(),
        "cpu_isa": numguard.build_info()["cpu_isa"],
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "copy_bytes_per_second": harness.copy_bandwidth(device),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "numguard": numguard.__version__,
        "commit": commit,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--suite", action="append", choices=SUITES, help="default: all")
    parser.add_argument("--without", action="append", choices=SUITES, default=[])
    parser.add_argument("--match", default="", help="only cases whose name contains this")
    parser.add_argument("--seconds", type=float, default=1.5, help="time spent on each case")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--output", type=Path, help="write the results to this JSON file")
    parser.add_argument("--commit", help="the commit to record, in a copy without git")
    arguments = parser.parse_args()
    if arguments.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")

    where = environment(arguments.device, arguments.commit or checked_out())
    results: dict[str, Any] = {"environment": where, "suites": {}}
    for suite in (each for each in arguments.suite or SUITES if each not in arguments.without):
        torch.manual_seed(0)
        module = importlib.import_module(f"benchmarks.suites.{suite}")
        seconds = arguments.seconds * getattr(module, "PATIENCE", 1)
        for case in module.cases(arguments.device):
            if arguments.match not in case.name:
                continue
            if arguments.no_compile:
                case.peers.pop("compile", None)
            row = harness.measure(case, arguments.device, seconds)
            results["suites"].setdefault(suite, []).append(row)
            for each in harness.eager_and_replayed(row):
                rate = f"{each['bytes_per_second'] / 1e9:.3g} GB/s" if case.bytes_moved else ""
                time, peers = harness.describe_time(each), harness.describe_peers(each)
                print(f"{each['name']:58} {time:>14} {rate:>10}  {peers}", flush=True)
            if arguments.output:  # after every case, so that a time limit loses only the rest
                arguments.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
