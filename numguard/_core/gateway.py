"""The gateway to the extension: each op's native entries, and the GPUs' ledgers."""

from __future__ import annotations

import functools
import importlib
import operator
import os
import threading
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch  # before the extension, so that both use one OpenMP runtime

from numguard import ledger
from numguard._core import rebuilding
from numguard._core.arrays import ForeignArray
from numguard._torch import for_ops as internals
from numguard.ledger import Counts, Policy
from numguard.reasons import REASONS

# In the order of `DType` in csrc/core/dtype.h, as far as the extension allocates them.
_DTYPES = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, None, None, None, None),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)


class Kernels:
    """One build of the extension. A GPU counts in fixed slots, since a graph cannot allocate."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.gpus: dict[int, bool] = {}  # whether each that was tried can run the kernels
        self.problems: dict[int, str] = {}  # why one cannot, and what will help
        self.slots: dict[Policy, int] = {Policy("safe_*", "(other labels)", "fill"): 0}
        self._drained: dict[tuple[int, int], Counts] = {}
        self._lock = threading.RLock()
        module.bind(
            SimpleNamespace(
                **internals.for_extension(),
                Tensor=torch.Tensor,
                Parameter=torch.nn.Parameter,
                ForeignArray=ForeignArray,
                Module=torch.nn.Module,
                dtypes=_DTYPES,
                open_device=self.open,
                switched=ledger.switched,
                read_switches=lambda: (ledger.is_strict(), ledger.switches.muted),
            )
        )

    def device(self, index: int) -> torch.device:
        return torch.device("cuda", index)

    def prepare(self, index: int) -> None:
        with torch.cuda.device(index):
            self.module.cuda_prepare(index)

    def capability(self, index: int) -> tuple[int, int]:
        return torch.cuda.get_device_capability(index)

    def synchronize(self, index: int) -> None:
        torch.cuda.synchronize(index)

    def open(self, index: int) -> bool:
        """Whether a GPU can run the kernels. The first call tries, and warns if not."""
        with self._lock:
            if index not in self.gpus:
                try:
                    if self.module.CUDA_ARCHS:
                        self.prepare(index)
                    else:
                        self.problems[index] = f"it was built without CUDA. {rebuilding.REBUILD}"
                except RuntimeError as error:
                    facts = str(error), self.module.CUDA_VERSION, self.capability(index)
                    self.problems[index] = rebuilding.for_gpu(*facts)
                self.gpus[index] = index not in self.problems
                if index in self.problems:
                    _warn_of_slow_code(f" on cuda:{index}: {self.problems[index]}")
                else:
                    ledger.attach(functools.partial(self._drain, index))
            return self.gpus[index]

    def slot(self, policy: Policy) -> int:
        policy = policy._replace(mode="fill")
        with self._lock:
            if len(self.slots) < self.module.LEDGER_SLOTS:
                self.slots.setdefault(policy, len(self.slots))
            return self.slots.get(policy, 0)

    def _drain(self, index: int) -> Iterator[tuple[Policy, Counts]]:
        # The counters only ever rise, so a kernel on another thread cannot lose a count to a reset.
        self.synchronize(index)
        slots, policies = self.module.read_ledger(index), list(self.slots)
        for slot, totals in slots.items():
            before = self._drained.get((index, slot), [0] * len(REASONS))
            self._drained[index, slot] = totals
            yield policies[slot], list(map(operator.sub, totals, before))


def register(op: Any) -> None:
    op.number = len(ops)
    ops.append(op)
    _connect(op)


def use(chosen: Kernels | None) -> None:
    """Have every op take these kernels, or none."""
    global kernels
    kernels = chosen
    for op in ops:
        _connect(op)


def call(function: str, *arguments: Any) -> Any:
    """A function of the extension that is no op's entry. None if it declines, or is not there."""
    return _decline() if kernels is None else getattr(kernels.module, function)(*arguments)


def build_info() -> dict[str, Any]:
    """What the extension was built with, and which CPU code it chose. Makes no CUDA call.

    Returns:
        A dict. `native` says whether the extension loaded, `cpu_isa` which of `cpu_isas` is in use,
        and `cuda_archs` for which GPUs it has code.

    Example:
        >>> build_info()["native"]
        True
    """
    if extension is None:
        return {"native": False, "cpu_isa": None, "cpu_isas": [], "cuda_archs": [], "error": _error}
    return {
        "native": True,
        "cpu_isa": extension.cpu_isa(),
        "cpu_isas": extension.cpu_isas(),
        "cuda_archs": extension.CUDA_ARCHS.split(),
        "cuda_version": extension.CUDA_VERSION or None,
        "openmp": extension.OPENMP,
    }


def _connect(op: Any) -> None:
    if kernels is None or not op.family:
        op.native = op.native_forward = op.native_backward = _decline
        return
    op.native, op.native_forward, op.native_backward, forward, backward = kernels.module.entries(op)
    if op.function is not None:
        op.function.forward = staticmethod(forward)
        internals.replace_engine_entry(op.function, backward)


def _decline(*_: Any) -> None:
    if extension is None and not _warned.is_set():
        _warned.set()
        _warn_of_slow_code(f": its extension did not load ({_error}). {rebuilding.REBUILD}")


def _warn_of_slow_code(why: str) -> None:
    ledger.warn(f"numguard uses slower plain-torch code{why}")


ops: list[Any] = []
_error = None
_warned = threading.Event()
try:
    extension: Any = importlib.import_module("numguard._C")
    kernels: Kernels | None = Kernels(extension)
except ImportError as error:
    extension, kernels, _error = None, None, str(error)

if extension is not None and os.environ.get("NUMGUARD_CPU_ISA"):
    extension.set_cpu_isa(os.environ["NUMGUARD_CPU_ISA"])
