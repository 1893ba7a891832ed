"""Modules that have moved. Pickles name a class or a function by its module, so these stay."""

from __future__ import annotations

import importlib
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each held a public name, or a part of a `StepGuard` or of a `StepResult`.
_NOW_AT = {
    "optimizer_state.names": "_trees",
    "training.names": "_trees",
    "native": "_core.gateway",
    "checkpoints.scan": "checkpoints.file_check",
    "training.optimizer_state": "optimizer_state.resume",
    "training.stored": "optimizer_state.saved",
    **{
        f"{old}.{name}": f"{new}.{name}"
        for old, new, names in [
            ("ops", "ops.finite", "clip report"),
            ("ops", "ops.math", "div norm singular softmax"),
            ("ops", "ops.geometry", "grid_sample project"),
            ("ops", "ops.index", "bounds coordinates sparse to_index"),
            (
                "training",
                "training.guard",
                "audit buffers good_copies gradients scaling skip_log step verdict",
            ),
            ("training", "training.loops", "protection"),
            ("training", "optimizer_state", "live_state parameters remap"),
        ]
        for name in names.split()
    },
}


class MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        return ModuleSpec(fullname, self) if package == "numguard" and name in _NOW_AT else None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        sys.modules[name] = importlib.import_module(f"numguard.{_NOW_AT[name.partition('.')[2]]}")
