"""Builds and loads the CUDA emulator. `python -m tests.emulator.build` builds it ahead of time."""

import contextlib
import ctypes
import fcntl
import functools
import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

from numguard._core import gateway

SOURCE = Path(__file__).parent
SANITIZED = os.environ.get("NUMGUARD_TEST_SANITIZED") == "1"


@functools.cache
def build(sanitized):
    flavour = "sanitized" if sanitized else "plain"
    folder = SOURCE.parents[1] / "build" / f"emulator-{sys.implementation.cache_tag}-{flavour}"
    if SANITIZED:  # the parent process has built it, and compilers should not run under ASan
        return folder
    import pybind11  # only here, since a run on a real GPU builds no emulator

    folder.mkdir(parents=True, exist_ok=True)
    environment = dict(
        os.environ, PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    )
    options = [
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-DPYBIND11_INCLUDE={pybind11.get_include()}",
        f"-DSANITIZE={sanitized}",
    ]
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # against other test workers
        if not (folder / "build.ninja").exists():
            subprocess.run(
                ["cmake", "-S", SOURCE, "-B", folder, "-G", "Ninja", *options],
                check=True,
                env=environment,
            )
        subprocess.run(["ninja", "-C", folder, f"-j{os.cpu_count()}"], check=True, env=environment)
    return folder


@functools.cache
def load(variant="faithful"):
    path = build(SANITIZED) / variant / f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"
    spec = importlib.util.spec_from_file_location(f"{variant}._C", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return gateway.bind(module)


class EmulatedKernels(gateway.CudaKernels):
    """The GPU's half of the gateway, on CPU tensors."""

    def selected(self):
        return contextlib.nullcontext()

    def synchronize(self):
        pass

    def launches(self):
        return ctypes.CDLL(self.module.__file__).emulator_launches()


@functools.cache
def emulated(variant="faithful"):
    return EmulatedKernels(load(variant), torch.device("cpu"))


if __name__ == "__main__":
    build(False)
    build(True)
