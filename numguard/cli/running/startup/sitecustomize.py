"""Python runs this as it starts, in each descendant of `numguard run --guard`.

Most of those never train, so it imports nothing until the first optimizer is made. It runs before
numguard is loaded, and so patches by hand.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from typing import Any

_MODULE = "torch.optim.optimizer"
_METHODS = "__init__", "__setstate__"


class _Finder:
    """Has `_MODULE` found as usual, and waits in its `Optimizer` once it is loaded."""

    def find_spec(self, name: str, *_: Any) -> Any:
        if name != _MODULE:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        load = spec.loader.exec_module

        def load_and_wait(module: Any) -> None:
            load(module)
            _wait_in(module.Optimizer)

        spec.loader.exec_module = load_and_wait
        return spec


def _wait_in(optimizer: type) -> None:
    originals = {name: vars(optimizer)[name] for name in _METHODS}
    has_begun = False

    def waiting(name: str) -> Any:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal has_begun
            was_first, has_begun = not has_begun, True
            # The guard wraps this method, so the first call comes through here once more.
            run = getattr(optimizer, name) if was_first and _begin() else originals[name]
            return run(self, *args, **kwargs)

        method.__wrapped__ = originals[name]  # type: ignore[attr-defined]
        return method

    for name in _METHODS:
        setattr(optimizer, name, waiting(name))


def _begin() -> bool:
    """Returns whether a guard has begun just now."""
    try:
        from numguard.cli.running import guarded
    except ImportError as error:
        print(f"numguard: {sys.executable} runs unguarded: {error}", file=sys.stderr)
        return False
    return guarded.begin_in_child()


def _run_hidden_namesake() -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [each for each in sys.path if each != folder]
    own = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    _run_hidden_namesake()
