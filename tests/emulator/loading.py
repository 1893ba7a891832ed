"""Loads the builds of the extension whose CUDA kernels run in the emulator, on CPU tensors."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import sysconfig

import torch

from numguard._core import deferred, gateway
from tests import native

SANITIZED = os.environ.get("NUMGUARD_TEST_SANITIZED") == "1"


@functools.cache
def load(variant="faithful"):
    if SANITIZED:  # the parent process has built it, and compilers should not run under ASan
        variant = f"sanitized_{variant}"
    else:
        native.build(variant)
    path = native.FOLDER / variant / f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"
    spec = importlib.util.spec_from_file_location(f"{variant}._C", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Meters(ctypes.Structure):
    """As in include/cuda_runtime.h."""

    NAMES = "launches waits blocks bytes accesses atomics swaps parameter_bytes"
    _fields_ = tuple((name, ctypes.c_int64) for name in NAMES.split())


class EmulatedKernels(gateway.Kernels):
    """The GPU's half of the gateway. It takes every tensor for one of GPU 0."""

    def __init__(self, module):
        super().__init__(module)
        module.emulate()
        find = ctypes.CDLL(module.__file__).emulator_meters
        find.restype = ctypes.POINTER(Meters)
        self.meters = find().contents

    def device(self, index):
        return torch.device("cpu")

    def prepare(self, index):
        self.module.cuda_prepare(index)

    def synchronize(self, index):
        """All work has run already."""


@functools.cache
def emulated(variant="faithful"):
    return EmulatedKernels(load(variant))


@functools.cache
def on_cpu(variant):
    """The CPU's code without intrinsics: `portable` as Arm gets it, or `wide`, at 16 lanes."""
    return gateway.Kernels(load(variant))


@contextlib.contextmanager
def using(kernels):
    """All ops take these kernels, or with None the reference."""
    before = gateway.kernels
    gateway.use(kernels)
    try:
        yield kernels
    finally:
        deferred.take()
        gateway.use(before)
