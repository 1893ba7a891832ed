"""What a file says about the run that wrote it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numguard.checkpoints.file_names import Position
from numguard.checkpoints.stored import StoredTensor
from numguard.checkpoints.tree import fields_of

_COUNTER_TYPES = ("int32", "int64", "float32", "float64")
_POSITION_KEYS = {
    "epoch": ("epoch", "current_epoch"),
    "step": ("global_step", "step", "steps", "iteration", "iter", "iter_num", "num_updates"),
}


@dataclass(frozen=True)
class RunFacts:
    position: Position = ()
    is_lightning_export: bool = False
    # From the `training_args.bin` of transformers' `Trainer`; None for any other file.
    saves_only_model: bool | None = None
    processes: int = 0  # how many of them write into one folder, if that is known
    # How many ranks DeepSpeed split the optimizer's state over, and the model.
    partitions: int = 0
    model_ranks: int = 0


def read_facts(root: Any) -> RunFacts:
    fields = fields_of(root)
    partitions = fields_of(fields.get("optimizer_state_dict")).get("partition_count")
    counts = partitions if isinstance(partitions, list) else [partitions]
    processes = fields_of(fields.get("distributed_state")).get("num_processes")
    has_lightning_weights = {"pytorch-lightning_version", "state_dict"} <= fields.keys()
    return RunFacts(
        position=position_in(fields) or position_in(fields_of(fields.get("meta"))),
        is_lightning_export=has_lightning_weights and "optimizer_states" not in fields,
        saves_only_model=fields["save_only_model"] is True if "save_only_model" in fields else None,
        processes=0 if fields.get("save_on_each_node") is True else _count(processes),
        partitions=max(map(_count, counts), default=0),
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
