"""Turns the paths on a command line into the files to check."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_CHECKPOINT_NAME = re.compile(r"\.(pt|pth|ckpt|safetensors|npy|npz)(\.tar)?$", re.IGNORECASE)


@dataclass(frozen=True)
class Target:
    path: str
    # False for a file that merely lies in a folder, under a name that promises nothing.
    must_be_checkpoint: bool = True
    error: str | None = None


def find_targets(path: str) -> list[Target]:
    """`path` itself, or every file under it, with `epoch2` before `epoch10`."""
    return list(_files_under(path)) if os.path.isdir(path) else [Target(path)]


def _files_under(top: str) -> Iterator[Target]:
    visited = set()
    pending = [top]
    while pending:
        folder = pending.pop()
        # Links to folders are followed, since runs often link to their storage; but only once.
        if (real := os.path.realpath(folder)) in visited:
            continue
        visited.add(real)
        try:
            names = _in_natural_order(os.listdir(folder))
        except OSError as error:
            yield Target(folder, error=error.strerror or str(error))
            continue
        subfolders = []
        for name in names:
            path = os.path.join(folder, name)
            if not os.path.isdir(path):
                yield Target(path, must_be_checkpoint=bool(_CHECKPOINT_NAME.search(name)))
            elif name.startswith("."):
                yield Target(path, must_be_checkpoint=False, error="a hidden folder")
            else:
                subfolders.append(path)
        pending.extend(reversed(subfolders))


def _in_natural_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda run: run[0].zfill(20), name))
