"""Writing a file whole or not at all."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def written_whole(path: Path) -> Iterator[BinaryIO]:
    """Where the file system allows it the draft has no name, so a kill leaves nothing behind."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    nameless = _open_nameless(path.parent)
    try:
        with open(draft if nameless is None else nameless, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless is not None:  # naming a folder makes Python call linkat, which can do this
                os.link(f"/proc/self/fd/{nameless}", draft, src_dir_fd=nameless)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _open_nameless(folder: Path) -> int | None:
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # NFS has none
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None
