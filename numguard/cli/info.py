"""`numguard info`."""

from __future__ import annotations

import argparse
import platform
import warnings

import numpy as np
import torch

import numguard
from numguard._core import gateway, rebuilding
from numguard._text import table

SUMMARY = "show versions, and which kernels this machine uses"


def main(argv: list[str]) -> int:
    argparse.ArgumentParser(prog="numguard info", description=SUMMARY).parse_args(argv)
    build = gateway.build_info()
    rows = {
        "numguard": numguard.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": torch.__version__,
        "numpy": np.__version__,
    }
    if build["native"]:
        threads = torch.get_num_threads() if build["openmp"] else "1 (built without OpenMP)"
        rows["CPU kernels"] = f"{build['cpu_isa']} (of {', '.join(build['cpu_isas'])})"
        rows["CPU threads"] = str(threads)
    else:
        rows["CPU kernels"] = f"none: {build['error']}"
    rows["CUDA kernels"] = ", ".join(build["cuda_archs"]) or "not built"
    if build.get("cuda_version"):
        rows["CUDA toolkit"] = build["cuda_version"]
    for index in range(torch.cuda.device_count()):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", numguard.NumguardWarning)  # printed below
            usable = gateway.kernels is not None and gateway.kernels.open(index)
        major, minor = torch.cuda.get_device_capability(index)
        path = "numguard's kernels" if usable else "plain torch"
        name = torch.cuda.get_device_name(index)
        rows[f"GPU {index}"] = f"{name} (sm_{major}{minor}), uses {path}"
    if not torch.cuda.device_count():
        rows["GPU"] = "none that torch can see"
    print(*table(list(rows.items()), gap="  "), sep="\n")
    if gateway.kernels is not None and gateway.kernels.problems:
        for index, problem in gateway.kernels.problems.items():
            print(f"\nnumguard uses plain torch on GPU {index}: {problem}")
    elif not build["cuda_archs"]:
        print(f"\n{rebuilding.REBUILD}")
    return 0
