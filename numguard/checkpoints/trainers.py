"""What transformers' `Trainer` and Lightning need to resume, which shows even in a lone save."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from numguard.checkpoints.run_facts import RunFacts, TrainerArguments
from numguard.checkpoints.runs import Checkpoint
from numguard.checkpoints.save_names import read_name

TRAINER_STATE = "trainer_state.json"

_TRAINERS_FOLDER = re.compile(r"(tmp-)?checkpoint-\d+")
_SHARD = re.compile(r"(\w*model)-\d+-of-\d+\.(safetensors|bin)")


def hold_to_its_trainer(checkpoint: Checkpoint, facts: Sequence[RunFacts]) -> None:
    """Sets `is_export`, and corrects `lacks`."""
    names = {os.path.relpath(each.path, checkpoint.folder) for each in checkpoint.targets}
    lacks = {*checkpoint.lacks, *_missing_indexes(names)}
    if not checkpoint.has_optimizer:
        checkpoint.is_export = any(each.is_lightning_export for each in facts)
    arguments = next((each.trainer for each in facts if each.trainer), None)
    if arguments is not None and checkpoint.is_whole_folder and "training_args.bin" in names:
        is_named_so = _TRAINERS_FOLDER.fullmatch(
            os.path.basename(os.path.realpath(checkpoint.path))
        )
        has_state = any(read_name(name).is_state for name in names)
        if is_named_so or has_state or checkpoint.has_optimizer:
            if arguments.saves_only_model:
                lacks = {name for name in lacks if not read_name(name).is_state}
            lacks |= set(_needed(checkpoint, names, arguments)) - names
        else:
            checkpoint.is_export = TRAINER_STATE not in names  # as `save_model` leaves it
    checkpoint.lacks = sorted(lacks)


def _needed(checkpoint: Checkpoint, names: set[str], arguments: TrainerArguments) -> Iterator[str]:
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
