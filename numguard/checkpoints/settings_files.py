"""The JSON files beside the weights, which a resume reads too."""

from __future__ import annotations

import os
import re

from numguard.checkpoints.folders import read_json
from numguard.checkpoints.run_facts import position_in
from numguard.checkpoints.runs import Checkpoint
from numguard.checkpoints.trainers import TRAINER_STATE

_BESIDE_PRETRAINED = ("config.json", "adapter_config.json", "generation_config.json")
_PRETRAINED = re.compile(r"\w*model\b.*\.(safetensors|bin)|training_args\.bin")
# A tokenizer's tables are larger, slow to parse, and not read by a resume.
_LONGEST_UNKNOWN = 1 << 20
_LONGEST_KNOWN = 1 << 30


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
