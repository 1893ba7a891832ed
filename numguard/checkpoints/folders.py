"""Lists the files under a folder."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numguard.checkpoints import file_names
from numguard.checkpoints.readers import distributed


@dataclass(frozen=True)
class Target:
    path: str
    # False for a file that merely lies in a folder, under a name that promises nothing.
    must_be_checkpoint: bool = True
    error: str | None = None

    @property
    def name(self) -> str:
        return os.path.basename(self.path)


def files_under(top: str) -> Iterator[Target]:
    """With `epoch2` before `epoch10`. A torch.distributed.checkpoint folder counts as one file."""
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
        if shards := distributed.own_files(names):
            yield Target(folder)
        subfolders = []
        for name in (name for name in names if name not in shards):
            path = os.path.join(folder, name)
            if not os.path.isdir(path):
                yield Target(path, must_be_checkpoint=file_names.promises_checkpoint(name))
            elif name.startswith("."):
                yield Target(path, must_be_checkpoint=False, error="a hidden folder")
            else:
                subfolders.append(path)
        # A link such as `latest` goes last, so that what it points to keeps its own name.
        pending += sorted(subfolders, key=os.path.islink)[::-1]


def read_json(path: str, limit: int) -> Any:
    """None if it is too long or no regular file. Raises `ValueError` if it is no JSON."""
    if not os.path.isfile(path) or os.path.getsize(path) > limit:
        return None
    try:
        return json.loads(Path(path).read_text("utf-8"))
    except (OSError, RecursionError) as error:
        raise ValueError(getattr(error, "strerror", None) or error) from error


def _in_natural_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda run: run[0].zfill(20), name))
