"""The three formats that `torch.save` has written over the years, TorchScript, and bare pickles."""

from __future__ import annotations

import re
import struct
import tarfile
from collections.abc import Callable
from typing import Any, BinaryIO

from numguard.checkpoints.errors import MissingContentError, UnreadableError
from numguard.checkpoints.readers import numpy_objects, torch_objects
from numguard.checkpoints.readers.opcodes import Pickle, parse_pickle
from numguard.checkpoints.readers.rebuild import Rebuilder, from_arguments
from numguard.checkpoints.readers.torch_objects import storage, storage_element
from numguard.checkpoints.spans import Span, memory_span
from numguard.checkpoints.stored import Element, StoredTensor
from numguard.checkpoints.tree import INLINE, Node

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_VERSION = 1001
_BYTE_ORDERS = {b"little": "<", b"big": ">"}
# torch.load parses each of these that the archive has.
_VERSION_RECORDS = ("version", ".data/version")
_NUMBER_RECORDS = (*_VERSION_RECORDS, ".storage_alignment", ".data/serialization_id")
_DEVICE = re.compile(r"[a-z]\w*(:\d+)?")


def _refuse_reference(_target: Any) -> Any:
    raise UnreadableError("its pickle points to data that is not in the file")


def rebuild_pickle(pickle: Pickle, follow: Callable[[Any], Any] = _refuse_reference) -> Any:
    return Rebuilder(_BUILDERS, follow).rebuild(pickle.root)


def torch_zip_folder(members: dict[str, Span]) -> str | None:
    """The one folder that holds a torch archive's records; its name is arbitrary."""
    folders = (name.rpartition("/") for name in members if name.count("/") == 1)
    found = [folder for folder, _, record in folders if record == "data.pkl"]
    return found[0] if len(found) == 1 else None


def read_zip(members: dict[str, Span], folder: str) -> Any:
    mark = members.get(f"{folder}/byteorder")
    byte_order = "<" if mark is None else _BYTE_ORDERS.get(mark.head(16))
    if byte_order is None:
        raise UnreadableError("damaged: its byte order is neither little nor big")
    if all(f"{folder}/{record}" not in members for record in _VERSION_RECORDS):
        raise UnreadableError("damaged: its version record is missing")
    for name in (f"{folder}/{record}" for record in _NUMBER_RECORDS):
        if name in members and not members[name].head(64).strip().isdigit():
            raise UnreadableError(f"damaged: {name} is not a number")

    def read_record(record: str) -> Any:
        def follow(target: list[Any]) -> StoredTensor:
            tag, storage_class, key, device, length = target
            _require_storage(tag, device)
            name = "/".join((folder, record, key))
            if name not in members:
                raise UnreadableError(f"damaged: the tensor data {name} is missing")
            return storage(members[name], storage_element(storage_class, byte_order), length)

        return rebuild_pickle(parse_pickle(members[f"{folder}/{record}.pkl"]), follow)

    if f"{folder}/constants.pkl" not in members:
        return read_record("data")
    return Node([(INLINE, read_record("data")), ("constants", read_record("constants"))])


def _require_storage(tag: Any, device: Any) -> None:
    if tag != "storage" or not _DEVICE.fullmatch(device):
        raise UnreadableError("damaged: a tensor's reference to its data makes no sense")


def is_legacy(head: bytes) -> bool:
    """The file opens with a pickled number, in binary or (protocols 0 and 1) in decimal."""
    opening = head.partition(b".")[0][:32]  # a short pickle may have come before it
    return _LEGACY_MAGIC.to_bytes(10, "little") in opening or b"%d" % _LEGACY_MAGIC in opening


def read_legacy(span: Span) -> tuple[Any, Span]:
    """The object, and what follows it in the file.

    There are three pickles of preamble, the object, the storages' keys, then each storage in turn.
    """
    magic = parse_pickle(span)
    version = parse_pickle(magic.rest)
    if (magic.root, version.root) != (_LEGACY_MAGIC, _LEGACY_VERSION):
        raise UnreadableError("damaged: it is in no known version of torch's format")
    system = parse_pickle(version.rest)
    rebuild_pickle(system)
    pickle = parse_pickle(system.rest)
    keys = parse_pickle(pickle.rest)
    elements: dict[str, Element] = {}
    for tag, *details in (reference.target for reference in pickle.references):
        if tag == "storage":
            elements.setdefault(details[1], storage_element(details[0]))
    storages, rest = {}, keys.rest
    for key in keys.root:
        storages[key], rest = _counted_storage(rest, elements[key])

    def follow(target: list[Any]) -> Any:
        if target[0] == "module":  # a class, with its source code
            return target[1]
        tag, _class, key, device, length, view = target
        _require_storage(tag, device)
        if (length,) != storages[key].shape:
            raise UnreadableError("damaged: a tensor's data does not have the length that it names")
        return storages[key] if view is None else _storage_view(storages[key], *view[1:])

    return rebuild_pickle(pickle, follow), rest


def _counted_storage(span: Span, element: Element) -> tuple[StoredTensor, Span]:
    """The storage at the start of `span`, which opens with its length; and what follows it."""
    data = storage(span.after(8), element, span.integer(0, 8))
    return data, span.after(8 + data.span.size)


def _storage_view(base: StoredTensor, offset: int, length: int) -> StoredTensor:
    return storage(base.span, base.element, length, offset)


def read_tar(file: BinaryIO, whole: Span) -> Any:
    """Torch's first format, in which some widely used ImageNet weights still come."""
    members = _tar_members(file, whole)
    objects: dict[int, StoredTensor] = {}

    count = parse_pickle(members["storages"])
    rest = count.rest
    for _ in range(count.root):
        header = parse_pickle(rest)
        key, _device, storage_class = header.root
        objects[key], rest = _counted_storage(header.rest, storage_element(storage_class))
    for key, base, offset, length in parse_pickle(rest).root:
        objects[key] = _storage_view(objects[base], offset, length)

    count = parse_pickle(members["tensors"])
    rest = count.rest
    for _ in range(count.root):
        header = parse_pickle(rest)
        key, base, _class = header.root
        ndim = header.rest.integer(0, 4)
        geometry = header.rest.part(8, 8 * (2 * ndim + 1))
        *sizes, offset = struct.unpack(f"<{2 * ndim + 1}q", geometry.view())
        objects[key] = torch_objects.tensor(objects[base], offset, sizes[:ndim], sizes[ndim:])
        rest = header.rest.after(8 + geometry.size)

    def follow(target: Any) -> Any:
        return target[0] if isinstance(target, list) else objects[int(target)]

    return rebuild_pickle(parse_pickle(members["pickle"]), follow)


def _tar_members(file: BinaryIO, whole: Span) -> dict[str, Span]:
    needed = {"pickle", "tensors", "storages"}
    members = {}
    file.seek(0)
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for entry in archive:
                if entry.name not in {*needed, "sys_info"}:
                    raise MissingContentError("not a checkpoint: a tar archive; unpack it first")
                members[entry.name] = whole.part(entry.offset_data, entry.size)
    except tarfile.TarError as error:
        raise UnreadableError(f"cut off or damaged: its tar archive has {error}") from error
    if not needed <= members.keys():
        raise UnreadableError("cut off: its tar archive ends early")
    return members


_BUILDERS = {
    **torch_objects.BUILDERS,
    **numpy_objects.BUILDERS,
    # Outside `torch.save`, a storage pickles itself as a whole legacy file.
    "torch.storage._load_from_bytes": from_arguments(
        lambda data: read_legacy(memory_span(data))[0]
    ),
}
