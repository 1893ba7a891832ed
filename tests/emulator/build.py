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

import pytest
import torch

from numguard._core import deferred, gateway

SOURCE = Path(__file__).parent
SANITIZED = os.environ.get("NUMGUARD_TEST_SANITIZED") == "1"
is_wanted = True


@functools.cache
def build(sanitized):
    if not is_wanted:
        pytest.skip("needs the emulator")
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
    return module


class Meters(ctypes.Structure):
    """As in include/cuda_runtime.h."""

    NAMES = "launches waits blocks bytes accesses atomics swaps parameter_bytes is_capturing"
    _fields_ = tuple((name, ctypes.c_int64) for name in NAMES.split())


class EmulatedKernels(gateway.Kernels):
    """The GPU's half of the gateway, on CPU tensors."""

    def __init__(self, module):
        super().__init__(module)
        find = ctypes.CDLL(module.__file__).emulator_meters
        find.restype = ctypes.POINTER(Meters)
        self.meters = find().contents

    def device(self, index):
        return torch.device("cpu")

    def prepare(self, index):
        self.module.cuda_prepare(index)

    def synchronize(self, index):
        self.meters.waits += 1


@functools.cache
def emulated(variant="faithful"):
    return EmulatedKernels(load(variant))


@contextlib.contextmanager
def using(kernels, as_gpu=False, divides_as_cuda=False, on_host=()):
    """All ops take these kernels. With `as_gpu`, an emulator's take every tensor but those
    `on_host` for a GPU's.
    """
    before = gateway.kernels
    if isinstance(kernels, EmulatedKernels):
        kernels.module.emulate(as_gpu, divides_as_cuda, {x.data_ptr() for x in on_host})
        gpus = kernels.gpus
        kernels.gpus = gpus if as_gpu else {}  # as the CPU's code, it has no GPU to ask for faults
    gateway.use(kernels)
    try:
        yield kernels
    finally:
        deferred.take()
        gateway.use(before)
        if isinstance(kernels, EmulatedKernels):
            kernels.gpus = gpus


if __name__ == "__main__":
    build(False)
    build(True)
