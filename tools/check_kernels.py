"""Reads the built extension's sm_90 code, and fails if a hot kernel has lost what makes it fast."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

LOAD, STORE = r"LDG\.E\S*\.128", r"STG\.E\S*\.128"
# Kernels, by demangled name, with the instructions that each must contain.
STREAMING = {
    r"scan_tiles|check_tiles|settle_step": [LOAD, STORE],
    r"sum_tiles": [LOAD],
    r"elementwise_stream": [LOAD, STORE],
    r"(held|short|streamed)_rows": [LOAD],
    r"fixed_rows|small_matrices": [LOAD, STORE],
    r"_rows<[\w:]+, numguard::(Softmax|EuclideanNorm<true)": [STORE],
    r"project_points<(float|double)": [LOAD, STORE],
    r"project_points<.*Tier\)0,": [LOAD, STORE],
    r"project_points<numguard::(Half|BFloat16),.*Tier\)[1-3],": [
        r"LDG\.E\S*\.64",
        r"STG\.E\S*\.64",
    ],
    r"elementwise_stream<.*BFloat16": [r"F2FP\.BF16"],
    r"(held|short|streamed)_rows<numguard::BFloat16, numguard::Softmax": [r"F2FP\.BF16"],
    r"move_rows<numguard::cuda::Packet<unsigned": [LOAD, STORE],
    r"move_rows<numguard::(Half|BFloat16), \(numguard::Move\)7": [r"REDG\.E\.ADD\.F32"],
    r"find_keys<\d, numguard::cuda::Packet": [LOAD, STORE],
}
# With 64 registers a thread, half of the GPU's threads are resident, which fills its memory bus.
MOST_REGISTERS = {
    r"scan_tiles|measure_tiles|check_tiles|sum_tiles|move_rows": 64,
    r"elementwise_stream<numguard::(Div|Sqrt), false": 64,
    r"project_points<float,.*Tier\)[01],": 64,
    r"_rows<(?!double)[\w:]+, numguard::EuclideanNorm<\w+, false": 64,
    r"fixed_rows<float": 64,
    r"small_matrices<float": 128,
    r"_rows<(?!double)[\w:]+, numguard::Softmax": 80,
}
# One thread for each camera finds roots here, in arrays that it indexes at run time.
MAY_USE_LOCAL_MEMORY = "fold_limits"


def dump(*options: str) -> str:
    wheels = Path(sysconfig.get_path("purelib"), "nvidia").glob("*/bin")
    path = os.pathsep.join([*map(str, wheels), os.environ["PATH"]])
    tool, spec = shutil.which("cuobjdump", path=path), importlib.util.find_spec("numguard._C")
    if tool is None or spec is None or spec.origin is None:
        raise SystemExit("this needs cuobjdump, nvdisasm and a build with CUDA: run `make kernels`")
    text = subprocess.check_output([tool, *options, spec.origin], env={**os.environ, "PATH": path})
    return subprocess.check_output(["c++filt"], input=text).decode()


def problems(kernels: dict[str, str], ptx: str) -> list[str]:
    found = [
        f"uses local memory: {name}"
        for name, code in kernels.items()
        if re.search(r"\b(LDL|STL)\b", code) and MAY_USE_LOCAL_MEMORY not in name
    ]
    found += [f"can trap: {name}" for name, code in kernels.items() if "BPT.TRAP" in code]
    for pattern, instructions in STREAMING.items():
        names = [name for name in kernels if re.search(pattern, name)]
        if not names:
            found.append(f"no kernel matches {pattern}")
        found += [
            f"lacks {each}: {name}"
            for name in names
            for each in instructions
            if not re.search(each, kernels[name])
        ]
    if ".entry" not in ptx:
        found.append("there is no PTX for newer GPUs")
    # In SASS a division is an anonymous call, so look for it a level higher.
    found += [
        f"divides in 64 bits: {entry.splitlines()[0]}"
        for entry in ptx.split(".entry ")[1:]
        if re.search(r"\b(div|rem)\.[su]64", entry)
    ]
    return found


def register_problems(usage: str) -> list[str]:
    registers = re.findall(r"Function (.*):\n\s+REG:(\d+)", usage)
    found = []
    for pattern, most in MOST_REGISTERS.items():
        matches = [(name, int(count)) for name, count in registers if re.search(pattern, name)]
        found += [f"has {count} registers: {name}" for name, count in matches if count > most]
        found += [] if matches else [f"no kernel matches {pattern}"]
    return found


def main() -> int:
    sections = dump("-sass", "-arch", "sm_90").split("Function : ")[1:]
    kernels = dict(section.split("\n", 1) for section in sections)
    found = problems(kernels, dump("-ptx"))
    found += register_problems(dump("-res-usage", "-arch", "sm_90"))
    print(*found, f"{len(kernels)} kernels read, {len(found)} problems", sep="\n")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
