"""Tells a file's format from its content, never its name, and calls the reader."""

from __future__ import annotations

from typing import Any, BinaryIO

from numguard.checkpoints.errors import (
    MALFORMED,
    ForeignFileError,
    NestedTooDeeplyError,
    UnreadableError,
)
from numguard.checkpoints.readers import numpy_files, safetensors_files, torch_files
from numguard.checkpoints.readers.archives import zip_members
from numguard.checkpoints.readers.opcodes import parse_pickle
from numguard.checkpoints.spans import Span, file_span
from numguard.checkpoints.tree import walk
from numguard.optimizer_state.shapes import shape_of

_PICKLE_STARTS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))

# What turns up under a checkpoint's name, by its first bytes in lower case.
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the data with `git lfs pull`",
    b"<!doctype html": "a web page; the download probably failed",
    b"<html": "a web page; the download probably failed",
    b"\x1f\x8b": "gzip data; unpack it first",
    b"\x89hdf": "an HDF5 file, which numguard does not read",
    b"gguf": "a GGUF file, which numguard does not read",
}


def read_checkpoint(file: BinaryIO) -> tuple[str, Any]:
    """The name of the format, and the content as a graph whose tensors are still in `file`."""
    try:
        return _read(file, file_span(file))
    except RecursionError as error:
        raise NestedTooDeeplyError from error
    except MALFORMED as error:
        raise UnreadableError("damaged: its records do not fit together") from error


def _read(file: BinaryIO, whole: Span) -> tuple[str, Any]:
    head = whole.head(512)
    if head.startswith(numpy_files.NPY_MAGIC):
        return "npy", numpy_files.read_npy(whole)
    # A safetensors file opens with a length, which can look like the start of a zip or a pickle.
    if safetensors_files.is_safetensors(head):
        return "safetensors", safetensors_files.read_safetensors(whole)
    if head.startswith(b"PK\x03\x04"):
        return _read_zip(zip_members(file, whole))
    if torch_files.is_legacy(head):
        return "torch-legacy", torch_files.read_legacy(whole)
    if head.startswith(_PICKLE_STARTS):
        return "pickle", _read_pickles(whole)
    if head[257:262] == b"ustar":
        return "torch-tar", torch_files.read_tar(file, whole)
    raise ForeignFileError(f"not a checkpoint: {_describe_foreign(head)}")


def _read_zip(members: dict[str, Span]) -> tuple[str, Any]:
    folder = torch_files.torch_zip_folder(members)
    if folder is not None:
        return "torch-zip", torch_files.read_zip(members, folder)
    if any(name.endswith(".npy") for name in members):
        return "npz", numpy_files.read_npz(members)
    raise ForeignFileError("not a checkpoint: a zip archive from neither torch.save nor np.savez")


def _read_pickles(span: Span) -> Any:
    roots = []
    while span.size:
        pickle = parse_pickle(span)
        roots.append(torch_files.rebuild_pickle(pickle))
        span = pickle.rest
    if all(shape_of(place.value) is None for place in walk(roots)):
        raise ForeignFileError("not a checkpoint: a pickle with no tensor or array in it")
    return roots[0] if len(roots) == 1 else roots


def _describe_foreign(head: bytes) -> str:
    if not head:
        return "the file is empty"
    for start, description in _LOOKALIKES.items():
        if head.lstrip().lower().startswith(start):
            return description
    return f"no torch, safetensors or NumPy file starts with {head[:8]!r}"
