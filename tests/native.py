"""Builds the targets of tests/CMakeLists.txt. `python -m tests.native TARGET...` does so ahead."""

import fcntl
import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "build" / f"tests-{sys.implementation.cache_tag}"


def folder_of(package):
    return Path(importlib.util.find_spec(package).origin).parent


@functools.cache
def build(*targets):
    FOLDER.mkdir(parents=True, exist_ok=True)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    run = functools.partial(subprocess.run, check=True, env={**os.environ, "PATH": path})
    options = [
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-DPYBIND11_INCLUDE={folder_of('pybind11') / 'include'}",
        f"-DSITE_PACKAGES={folder_of('torch').parent}",
    ]
    with open(FOLDER / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # against other test workers
        if not (FOLDER / "build.ninja").exists():
            run(["cmake", "-S", ROOT / "tests", "-B", FOLDER, "-G", "Ninja", *options], stdout=2)
        jobs = os.environ.get("MAX_JOBS") or os.cpu_count()
        run(["ninja", "--quiet", "-C", FOLDER, f"-j{jobs}", *targets], stdout=2)


if __name__ == "__main__":
    build(*sys.argv[1:])
