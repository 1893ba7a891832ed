"""What a file says about the run that wrote it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numguard.checkpoints.save_names import Position
from numguard.checkpoints.stored import StoredTensor
from numguard.checkpoints.tree import fields_of

_COUNTER_TYPES = ("int32", "int64", "float32", "float64")
_POSITION_KEYS = {
    "epoch": ("epoch", "current_epoch"),
    "step": ("global_step", "step", "steps", "iteration", "iter", "iter_num", "num_updates"),
}


@dataclass(frozen=True)
class TrainerArguments:
    """From the `training_args.bin` of transformers' `Trainer`."""

    saves_only_model: bool
    # How many of them write into one folder, or 0 if that is not known.
    processes: int


@dataclass(frozen=True)
class RunFacts:
    position: Position = ()
    is_lightning_export: bool = False
    trainer: TrainerArguments | None = None
    # How many ranks DeepSpeed split the optimizer's state over, and the model.
    partitions: int = 0
    model_ranks: int = 0


def read_facts(root: Any) -> RunFacts:
    fields = fields_of(root)
    partitions = fields_of(fields.get("optimizer_state_dict")).get("partition_count")
    has_lightning_weights = {"pytorch-lightning_version", "state_dict"} <= fields.keys()
    return RunFacts(
        position=position_in(fields) or position_in(fields_of(fields.get("meta"))),
        is_lightning_export=has_lightning_weights and "optimizer_states" not in fields,
        trainer=_trainer_arguments(fields),
        partitions=max(map(_count, partitions), default=0)
        if isinstance(partitions, list)
        else _count(partitions),
        model_ranks=_count(fields.get("mp_world_size")),
    )


def position_in(fields: Mapping[Any, Any]) -> Position:
    position = []
    for unit, keys in _POSITION_KEYS.items():
        numbers = (_number(fields.get(key)) for key in keys)
        if (number := next((each for each in numbers if each is not None), None)) is not None:
            position.append((unit, number))
    return tuple(position)


def _number(value: Any) -> float | None:
    if type(value) is StoredTensor and value.shape == () and value.element.name in _COUNTER_TYPES:
        value = value.load().item()
    return value if type(value) in (int, float) else None


def _count(value: Any) -> int:
    return value if type(value) is int else 0


def _trainer_arguments(fields: Mapping[Any, Any]) -> TrainerArguments | None:
    if "save_only_model" not in fields:
        return None
    processes = _count(fields_of(fields.get("distributed_state")).get("num_processes"))
    is_split = fields.get("save_on_each_node") is True
    return TrainerArguments(fields["save_only_model"] is True, 0 if is_split else processes)
