"""Whether all the shards of a model are there, by their index, their names or their contents."""

from __future__ import annotations

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from numguard._text import listing, plural
from numguard.checkpoints.file_check import Examined
from numguard.checkpoints.file_names import RANK, SHARD
from numguard.checkpoints.findings import FileReport

_LONGEST_INDEX = 1 << 28
_WORLD_SIZE = re.compile(r"world_size[._-]?(\d+)")


def is_index(name: str) -> bool:
    """As `model.safetensors.index.json`, or diffusers' `model.bin.index.fp16.json`."""
    return name.endswith(".json") and ".index." in name and not name.startswith(".")


def check_index(path: str, files: Mapping[str, Examined], has_weights: bool) -> FileReport:
    """`files` are those of the same checkpoint, by their normalised paths."""
    report = FileReport(path, "shard-index")
    try:
        shards = _read_index(path)
    except (OSError, ValueError, RecursionError) as error:
        report.error = f"not a shard index: {getattr(error, 'strerror', None) or error}"
        return report
    # A name is only looked up among the files that were found, so it cannot lead anywhere else.
    folder = os.path.dirname(path)
    found = {name: files.get(os.path.normpath(os.path.join(folder, name))) for name in shards}
    if missing := [name for name in sorted(shards) if found[name] is None]:
        share = f"{len(missing)} of its {len(shards)} {plural(len(shards), 'shard')}"
        report.error = f"{share} {plural(len(missing), 'is')} missing: {listing(missing)}"
        # A download of one format often brings the other's index along.
        report.skipped = report.foreign = has_weights and len(missing) == len(shards)
        return report
    for name, shard in found.items():
        assert shard is not None
        if shard.report.skipped:
            report.error = f"its shard {name} is {shard.report.error}"
        elif shard.report.error is None:
            held = {key for weights in shard.outline.models.values() for key in weights}
            if lost := sorted(shards[name] - held):
                report.error = f"{name} lacks {listing(lost)}, which this index says it holds"
    return report


def _read_index(path: str) -> dict[str, set[str]]:
    if not os.path.isfile(path) or os.path.getsize(path) > _LONGEST_INDEX:
        raise ValueError("it is no regular file of at most 256 MiB")
    try:
        index = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"it is not valid JSON ({error})") from error
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not weight_map or not isinstance(weight_map, dict):
        raise ValueError('it has no "weight_map" of tensor names and file names')
    shards = defaultdict(set)
    for tensor, file in weight_map.items():
        if not isinstance(file, str):
            raise ValueError(f"the file of {tensor} is not given as text")
        shards[file].add(tensor)
    return shards


def missing_by_name(paths: list[str]) -> Iterator[FileReport]:
    """For shards such as `model-00001-of-00003.safetensors` that have no index."""
    present = defaultdict(set)
    for path in paths:
        if shard := SHARD.search(name := os.path.basename(path)):
            pattern = f"{name[: shard.start()]}*{name[shard.end(1) :]}"
            present[os.path.join(os.path.dirname(path), pattern), int(shard[2])].add(shard[1])
    for (pattern, count), numbers in present.items():
        if len(numbers) < count:
            error = f"a shard is missing: only {listing(sorted(numbers))} of {count} can be found"
            yield FileReport(pattern, error=error)


def missing_ranks(files: Iterable[Examined]) -> Iterator[FileReport]:
    """For files that each rank writes. Ranks count from 0, and a file may say how many."""
    present: defaultdict[str, set[int]] = defaultdict(set)
    stated: defaultdict[str, int] = defaultdict(int)
    for file in files:
        folder, name = os.path.split(file.report.path)
        if file.report.skipped or not (rank := RANK.search(name)):
            continue
        pattern = os.path.join(folder, f"{name[: rank.start(1)]}*{name[rank.end(1) :]}")
        present[pattern].add(int(rank[1]))
        count = file.facts.model_ranks if name.startswith("mp_rank") else file.facts.partitions
        stated[pattern] = max(stated[pattern], count, *map(int, _WORLD_SIZE.findall(name)))
    for pattern, ranks in present.items():
        # They may be of another kind, as in `lora_rank16`, or only every eighth rank may save.
        are_consecutive = 0 in ranks and math.gcd(*ranks) == 1
        count = max(stated[pattern], max(ranks) + 1 if are_consecutive else 0)
        if len(ranks) < count:
            found = listing([str(rank) for rank in sorted(ranks)])
            error = f"a rank is missing: only {found} of {count} can be found"
            yield FileReport(pattern, error=error)
