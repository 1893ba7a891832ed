"""The gateway to the extension. Every kernel is called through here, and nowhere else."""

from __future__ import annotations

import importlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch  # before the extension, so that both use one OpenMP runtime

from numguard import ledger
from numguard._core.arrays import ForeignArray
from numguard.ledger import Counts, Policy
from numguard.reasons import REASONS

REBUILD = (
    "To rebuild, run `pip install --force-reinstall --no-deps --no-cache-dir .` in a numguard "
    "checkout; for CUDA, with nvcc on PATH and TORCH_CUDA_ARCH_LIST naming your GPU."
)
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, ForeignArray)
OTHER_LABELS = Policy("safe_*", "(other labels)", "fill")


class Unreadable(Exception):
    """The kernels cannot take one of these tensors, and have done nothing. Use the reference."""


def bind(module: Any) -> Any:
    """Tell a build of the extension how to read tensors."""
    module.bind(torch.Tensor.__dlpack_c_exchange_api__, *PLAIN_TYPES, Unreadable)
    return module


class Kernels:
    """The kernels of one device."""

    on_host = True  # results can be read without waiting for anything

    def __init__(self, module: Any) -> None:
        self.module = module
        self.rules: dict[str, int] = module.RULES

    def run(self, kernel: str, policy: Policy | None, *arguments: Any) -> Any:
        """Run a kernel. Most return their counts, or None if they are zero or on the device."""
        # OpenMP hangs in a child whose parent has used it.
        return getattr(self.module, kernel)(1 if _forked else torch.get_num_threads(), *arguments)


class CudaKernels(Kernels):
    """The kernels of one GPU, and its ledger: fixed slots, since graph capture cannot allocate."""

    on_host = False

    def __init__(self, module: Any, device: torch.device) -> None:
        super().__init__(module)
        self.device = device
        self._index = device.index or 0
        self._slots: dict[Policy, int] = {OTHER_LABELS: 0}
        self._slot_lock = threading.Lock()
        self._drained = [0] * (module.LEDGER_SLOTS * len(REASONS))
        with self.selected():
            module.cuda_prepare(self._index)
        ledger.attach(self._drain)

    def selected(self) -> Any:
        return torch.cuda.device(self._index)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._index)

    def run(self, kernel: str, policy: Policy | None, *arguments: Any) -> Counts | None:
        sink: torch.Tensor | int | None
        if policy is None or ledger.switches.muted:
            sink = None
        elif policy.mode == "fill":
            sink = self._slot(policy)
        else:
            refuse_capture(policy, self.device)
            sink = torch.zeros(len(REASONS), dtype=torch.int64, device=self.device)
        with self.selected():
            getattr(self.module, kernel)((self._index, sink), *arguments)
        if isinstance(sink, torch.Tensor) and any(counts := sink.tolist()):
            return counts
        return None

    def _slot(self, policy: Policy) -> int:
        if policy not in self._slots:
            with self._slot_lock:
                if len(self._slots) < self.module.LEDGER_SLOTS:
                    self._slots.setdefault(policy, len(self._slots))
        return self._slots.get(policy, 0)

    def _drain(self) -> Iterator[tuple[Policy, Counts]]:
        # The counters only ever rise, so a kernel on another thread cannot lose a count to a reset.
        self.synchronize()
        with self.selected():
            totals = self.module.cuda_read_ledger(self._index)
        fresh = [now - before for now, before in zip(totals, self._drained, strict=True)]
        self._drained = totals
        for policy, slot in list(self._slots.items()):
            yield policy, fresh[slot * len(REASONS) : (slot + 1) * len(REASONS)]


def refuse_capture(policy: Policy, device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f'{policy.label} with on_bad="{policy.mode}" waits for the GPU, so a CUDA graph cannot '
            "capture it. Use a mode that repairs, outside strict(), and read numguard.events()."
        )


def kernels_for(tensor: torch.Tensor) -> Kernels:
    """The kernels of the tensor's device. Raises `Unreadable` where there are none."""
    if cpu is not None and tensor.is_cpu:
        return cpu
    kernels = device_kernels(tensor.device)
    if kernels is None:
        raise Unreadable
    return kernels


def device_kernels(device: torch.device) -> Kernels | None:
    """For any device but a CPU that has its kernels. The first call probes it."""
    if device not in _by_device:
        with _opening:
            if device not in _by_device:
                _open(device)
    return _by_device[device]


def build_info() -> dict[str, Any]:
    """What the extension was built with, and which CPU code it chose. Makes no CUDA call."""
    if extension is None:
        return {"native": False, "cpu_isa": None, "cpu_isas": [], "cuda_archs": [], "error": _error}
    return {
        "native": True,
        "cpu_isa": extension.cpu_isa(),
        "cpu_isas": extension.cpu_isas(),
        "cuda_archs": extension.CUDA_ARCHS.split(),
        "openmp": extension.OPENMP,
    }


def _open(device: torch.device) -> None:
    problem = None
    kernels = None
    if extension is None:
        problem = f"its extension did not load ({_error})"
    elif device.type == "cuda" and not extension.CUDA_ARCHS:
        problem = "it was built without CUDA"
    elif device.type == "cuda":
        try:
            kernels = CudaKernels(extension, device)
        except RuntimeError as error:
            problem = f"its kernels cannot run there ({error})"
    _by_device[device] = kernels
    if problem and device.type in ("cpu", "cuda"):
        ledger.warn(f"numguard uses slower plain-torch code on {device}: {problem}. {REBUILD}")


def _note_fork() -> None:
    global _forked
    _forked = True


_forked = False
_error = None
_opening = threading.Lock()
_by_device: dict[torch.device, Kernels | None] = {}
try:
    extension = bind(importlib.import_module("numguard._C"))
except ImportError as error:
    extension, _error = None, str(error)
cpu = None if extension is None else Kernels(extension)

if extension is not None and os.environ.get("NUMGUARD_CPU_ISA"):
    extension.set_cpu_isa(os.environ["NUMGUARD_CPU_ISA"])
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
