"""A torch.distributed.checkpoint folder. torch's own reader would unpickle `.metadata`.

That file says in which `.distcp` file, and where, each chunk of each tensor lies. A chunk, or a
value that is no tensor, is a whole `torch.save` archive.
"""

from __future__ import annotations

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from numguard._text import counted, listing
from numguard.checkpoints.errors import UnreadableError, reading
from numguard.checkpoints.readers import formats, torch_files
from numguard.checkpoints.readers.opcodes import parse_pickle
from numguard.checkpoints.spans import Checksum, Span, path_span
from numguard.checkpoints.stored import ChunkedTensor, StoredTensor, checked_sizes
from numguard.checkpoints.tree import Node, fields_of

# A save without collectives leaves one for each rank.
_METADATA = re.compile(r"(__\d+)?\.metadata")

Corner = tuple[int, ...]


def own_files(names: Iterable[str]) -> set[str]:
    """Those of a folder's files that make it such a checkpoint."""
    return {name for name in names if _METADATA.fullmatch(name) or name.endswith(".distcp")}


def read_folder(folder: str) -> formats.Content:
    files = {name: os.path.join(folder, name) for name in os.listdir(folder)}
    indexes = [path for name, path in sorted(files.items()) if _METADATA.fullmatch(name)]
    if not indexes:
        raise UnreadableError(
            "its .metadata is missing: the save did not end, or a copy left it out"
        )
    kinds: dict[str, Any] = {}
    routes: dict[str, list[Any]] = {}
    locations: defaultdict[str, dict[Corner, dict[str, Any]]] = defaultdict(dict)
    with reading():
        for index in map(_read_metadata, indexes):
            kinds |= fields_of(index["state_dict_metadata"])
            routes |= fields_of(index.get("planner_data"))
            for key, location in index["storage_data"].children:
                item = fields_of(key)
                locations[item["fqn"]][checked_sizes(item.get("offset") or ())] = location.fields()
        named = {each["relative_path"] for item in locations.values() for each in item.values()}
        if missing := sorted(name for name in named if not os.path.isfile(files.get(name, ""))):
            raise UnreadableError(f"a shard is missing: {listing(missing)}")
        shards = {name: path_span(files[name]) for name in named}
        tree: dict[Any, Any] = {}
        checksums: list[Checksum] = []
        for name, kind in kinds.items():
            items = {corner: _read_item(at, shards) for corner, at in locations[name].items()}
            chunks = {corner: item.root for corner, item in items.items()}
            checksums += (checksum for item in items.values() for checksum in item.checksums)
            *outer, last = routes.get(name, [name])
            branch = tree
            for step in outer:
                branch = branch.setdefault(step, {})
            branch[last] = _joined(name, fields_of(kind).get("size"), chunks)
        return formats.Content("torch-distributed", _as_graph(tree), checksums)


def _read_metadata(path: str) -> dict[str, Any]:
    try:
        return fields_of(torch_files.rebuild_pickle(parse_pickle(path_span(path))))
    except UnreadableError as error:
        raise UnreadableError(f"{os.path.basename(path)}: {error}") from error


def _read_item(location: dict[str, Any], shards: dict[str, Span]) -> formats.Content:
    shard = location["relative_path"]
    try:
        if transforms := location.get("transform_descriptors"):
            raise UnreadableError(f"it was written through {listing(transforms)}")
        span = shards[shard].part(location["offset"], location["length"])
        if span.head(4) != b"PK\x03\x04":
            raise UnreadableError("damaged, or its tensors were not written by torch.save")
        return formats.read_zip(span)
    except UnreadableError as error:
        raise UnreadableError(f"{shard}: {error}") from error


def _joined(name: str, size: Any, chunks: dict[Corner, Any]) -> Any:
    if size is None:
        return chunks[()]
    shape = checked_sizes(size)
    stored, wanted = sum(math.prod(chunk.shape) for chunk in chunks.values()), math.prod(shape)
    if stored != wanted:
        raise UnreadableError(
            f"the shards hold {stored:,} of the {counted(wanted, 'value')} of {name}"
        )
    parts = list(chunks.values())
    if len(parts) == 1:
        return parts[0]
    if not parts or not all(isinstance(part, StoredTensor) for part in parts):
        return Node(list(enumerate(parts)), shape)
    span = replace(parts[0].span, size=sum(part.span.size for part in parts))
    return ChunkedTensor(span, parts[0].element, shape, (), chunks=tuple(chunks.items()))


def _as_graph(branch: Any) -> Any:
    """Saving turns a dict's keys into text, so what is keyed by numbers was a list."""
    if not isinstance(branch, dict):
        return branch
    if branch and all(isinstance(key, int) for key in branch):
        return [_as_graph(branch[key]) for key in sorted(branch)]
    return Node([(key, _as_graph(value)) for key, value in branch.items()])
