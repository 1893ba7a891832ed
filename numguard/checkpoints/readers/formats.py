"""Tells a file's format from its content, never its name, and calls the reader."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

from numguard.checkpoints.errors import ForeignFileError, MissingContentError, reading
from numguard.checkpoints.readers import numpy_files, ply_files, safetensors_files, torch_files
from numguard.checkpoints.readers.archives import zip_members
from numguard.checkpoints.readers.opcodes import parse_pickle
from numguard.checkpoints.spans import Checksum, Span, file_span
from numguard.checkpoints.tree import Node, walk
from numguard.optimizer_state.shapes import shape_of

_HEAD_BYTES = 512
_PICKLE_STARTS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))

# What turns up under a checkpoint's name, by its first bytes in lower case.
_STAND_INS = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the data with `git lfs pull`",
    b"<!doctype html": "a web page; the download probably failed",
    b"<html": "a web page; the download probably failed",
    b"\x1f\x8b": "gzip data; unpack it first",
    b"bzh": "bzip2 data; unpack it first",
    b"\xfd7zxz": "xz data; unpack it first",
    b"(\xb5/\xfd": "Zstandard data; unpack it first",
    b'\x04"m\x18': "LZ4 data; unpack it first",
    b"7z\xbc\xaf": "a 7z archive; unpack it first",
}
_OTHER_FORMATS = {
    b"\x89hdf": "an HDF5 file, which numguard does not read",
    b"gguf": "a GGUF file, which numguard does not read",
}


class Content(NamedTuple):
    format: str
    root: Any  # a graph whose tensors are still in the file
    checksums: Sequence[Checksum] = ()


@reading()
def read_checkpoint(file: BinaryIO) -> Content:
    whole = file_span(file)
    head = whole.head(_HEAD_BYTES)
    if head.startswith(numpy_files.NPY_MAGIC):
        return Content("npy", numpy_files.read_npy(whole))
    # A safetensors file opens with a length, which can look like the start of a zip or a pickle.
    if safetensors_files.is_safetensors(head):
        return Content("safetensors", safetensors_files.read_safetensors(whole))
    if head.startswith(b"PK\x03\x04"):
        return read_zip(whole)
    if torch_files.is_legacy(head):
        return Content("torch-legacy", _read_pickles(whole))
    if head.startswith(_PICKLE_STARTS):
        root = _read_pickles(whole)
        if all(shape_of(place.value) is None for place in walk(root)):
            raise ForeignFileError("not a checkpoint: a pickle with no tensor or array in it")
        return Content("pickle", root)
    if ply_files.is_ply(head):
        return Content("ply", ply_files.read_ply(file, whole))
    if head[257:262] == b"ustar":
        return Content("torch-tar", torch_files.read_tar(file, whole))
    raise _refusal(head)


def read_zip(whole: Span) -> Content:
    members, checksums = zip_members(whole)
    folder = torch_files.torch_zip_folder(members)
    if folder is not None:
        return Content("torch-zip", torch_files.read_zip(members, folder), checksums)
    if any(name.endswith(".npy") for name in members):
        return Content("npz", numpy_files.read_npz(members), checksums)
    raise MissingContentError(
        "not a checkpoint: a zip archive from neither torch.save nor np.savez; unpack it first"
    )


def _read_pickles(span: Span) -> Any:
    """The object; or a list, where `pickle.dump` or the legacy `torch.save` wrote several."""
    roots: list[Any] = []
    while head := span.head(_HEAD_BYTES):
        if torch_files.is_legacy(head):
            root, span = torch_files.read_legacy(span)
        elif head.startswith(_PICKLE_STARTS):
            pickle = parse_pickle(span)
            root, span = torch_files.rebuild_pickle(pickle), pickle.rest
        else:
            return [*roots, Node.of_trailing(span.size)]
        roots.append(root)
    return roots[0] if len(roots) == 1 else roots


def _refusal(head: bytes) -> ForeignFileError:
    if not head:
        return MissingContentError("not a checkpoint: the file is empty")
    if not any(head):
        return MissingContentError("not a checkpoint: it starts with zeros, as after a crash")
    if any(magic.startswith(head) for magic in (b"PK\x03\x04", numpy_files.NPY_MAGIC, b"\x80")):
        return MissingContentError("cut off: it ends within its first bytes")
    for error, known in (MissingContentError, _STAND_INS), (ForeignFileError, _OTHER_FORMATS):
        for start, description in known.items():
            if head.lstrip().lower().startswith(start):
                return error(f"not a checkpoint: {description}")
    return ForeignFileError(
        f"not a checkpoint: no torch, safetensors, NumPy or PLY file starts with {head[:8]!r}"
    )
