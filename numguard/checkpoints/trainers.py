"""What a trainer needs to resume: the files that it always writes, and JSON files that parse."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from numguard.checkpoints.file_names import read_name
from numguard.checkpoints.folders import read_json
from numguard.checkpoints.run_facts import RunFacts, position_in
from numguard.checkpoints.runs import Checkpoint

TRAINER_STATE = "trainer_state.json"

_TRAINERS_FOLDER = re.compile(r"(tmp-)?checkpoint-\d+")
_SHARD = re.compile(r"(\w*model)-\d+-of-\d+\.(safetensors|bin)")

_BESIDE_PRETRAINED = ("config.json", "adapter_config.json", "generation_config.json")
_PRETRAINED = re.compile(r"\w*model\b.*\.(safetensors|bin)|training_args\.bin")
# A tokenizer's tables are larger, slow to parse, and not read by a resume.
_LONGEST_UNKNOWN = 1 << 20
_LONGEST_KNOWN = 1 << 30


def hold_to_its_trainer(checkpoint: Checkpoint, facts: Sequence[RunFacts]) -> None:
    """Sets `is_export` and corrects `lacks`, even in a lone save of `Trainer` or Lightning."""
    names = {os.path.relpath(each.path, checkpoint.folder) for each in checkpoint.targets}
    lacks = {*checkpoint.lacks, *_missing_indexes(names)}
    if not checkpoint.has_optimizer:
        checkpoint.is_export = any(each.is_lightning_export for each in facts)
    arguments = next((each for each in facts if each.saves_only_model is not None), None)
    if arguments is not None and checkpoint.is_whole_folder and "training_args.bin" in names:
        folder = os.path.basename(os.path.realpath(checkpoint.path))
        has_state = any(read_name(name).is_state for name in names)
        if _TRAINERS_FOLDER.fullmatch(folder) or has_state or checkpoint.has_optimizer:
            if arguments.saves_only_model:
                lacks = {name for name in lacks if not read_name(name).is_state}
            lacks |= set(_needed(checkpoint, names, arguments)) - names
        else:
            checkpoint.is_export = TRAINER_STATE not in names  # as `save_model` leaves it
    checkpoint.lacks = sorted(lacks)


def _needed(checkpoint: Checkpoint, names: set[str], arguments: RunFacts) -> Iterator[str]:
    yield TRAINER_STATE
    if arguments.saves_only_model:
        return
    if any(name.startswith("global_step") for name in names):
        yield "latest"  # DeepSpeed keeps the rest in the folder that this file names
    else:
        yield "scheduler.pt"
        if not checkpoint.has_optimizer:
            yield "optimizer.pt"
    if arguments.processes > 1:
        ranks = range(min(arguments.processes, len(names)))  # the count comes from a file
        yield from (f"rng_state_{rank}.pth" for rank in ranks)
    elif not any(name.startswith("rng_state") for name in names):
        yield "rng_state.pth"


def _missing_indexes(names: set[str]) -> Iterator[str]:
    """transformers finds shards only through their index, which it writes last."""
    for folder, name in map(os.path.split, names):
        if shard := _SHARD.fullmatch(name):
            index = os.path.join(folder, f"{shard[1]}.{shard[2]}.index.json")
            if index not in names:
                yield index


class SettingsCheck:
    """A JSON file must parse if its library reads it, or if it did in an earlier save."""

    def __init__(self) -> None:
        self._parsed_before: set[tuple[object, str]] = set()

    def read(self, checkpoint: Checkpoint) -> dict[str, str]:
        """The errors by path. The step in a trainer's state becomes the checkpoint's."""
        paths = [each.path for each in checkpoint.targets]
        pretrained = {os.path.dirname(p) for p in paths if _PRETRAINED.match(os.path.basename(p))}
        errors = {}
        for path in (each for each in paths if each.endswith(".json")):
            folder, name = os.path.split(path)
            is_known = name == TRAINER_STATE or (
                name in _BESIDE_PRETRAINED and folder in pretrained
            )
            key = (checkpoint.series, re.sub(r"\d+", "", os.path.relpath(path, checkpoint.folder)))
            try:
                settings = read_json(path, _LONGEST_KNOWN if is_known else _LONGEST_UNKNOWN)
            except ValueError as error:
                # A log with a record on each line parses while it has only one.
                is_log = getattr(error, "msg", "") == "Extra data"
                if is_known or (key in self._parsed_before and not is_log):
                    errors[path] = f"cut off or damaged: it is not valid JSON ({error})"
                continue
            self._parsed_before.add(key)
            if is_known and not isinstance(settings, dict):
                errors[path] = "damaged: it holds no JSON object"
            elif name == TRAINER_STATE:
                checkpoint.stored_position = position_in(settings)
        return errors
