"""The names under which numguard's objects are pickled.

A pickle names each class and function by its module. A public one is given the module `numguard`,
so that its file can move. Files that hold the name of the defining module open through
`StoredModules`.
"""

from __future__ import annotations

import importlib
import importlib.abc
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# The modules that stored files name, and that hold no code.
_STORED_MODULES = {
    f"numguard.{package}{name}"
    for package, names in {
        "": "native",
        "ops.": "bounds clip coordinates div grid_sample norm project report singular softmax "
        "sparse to_index",
        "optimizer_state.": "names",
        "training.guard.": "gathered",
        "training.": "buffers good_copies live_state optimizer_state protection remap step verdict",
    }.items()
    for name in names.split()
}
_PRIVATE_CLASSES = {
    "NamePatterns": "numguard._trees",
    "Gathered": "numguard.optimizer_state.gathered",
    "Protection": "numguard.training.loops.protection",
    "Verdict": "numguard.training.guard.verdict",
    "Decision": "numguard.training.guard.verdict",
}


def name_publicly(namespace: Mapping[str, Any], module: str = "numguard") -> None:
    """For the globals of a package: has what its `__all__` lists pickle as `module.NAME`."""
    for name in namespace["__all__"]:
        if name in namespace:
            namespace[name].__module__ = module


class StoredPart:
    """Holds the attributes of a stored private object, for a migration to read.

    It can be called, and then does nothing, since a stored model may hold one as a hook.
    """

    def __call__(self, *_: Any) -> None:
        pass


class StoredModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in _STORED_MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _find_stored


def _find_stored(name: str) -> Any:
    if name in _PRIVATE_CLASSES:
        return getattr(importlib.import_module(_PRIVATE_CLASSES[name]), name)
    if name in ("BufferKeeper", "Buffer", "_AfterLoad"):
        return StoredPart
    if name not in sys.modules["numguard"].__all__:
        raise AttributeError(name)
    return getattr(sys.modules["numguard"], name)
