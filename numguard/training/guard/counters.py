"""The stored format of `StepGuard.state_dict`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numguard.optimizer_state.saved import FORMAT_KEY, FORMAT_VERSION, require_known_format

_COUNTERS = "steps", "skipped_steps", "consecutive_skips"


@dataclass
class Stored:
    """The counters, and the history that some options keep, which has a version of its own."""

    steps: int
    skipped_steps: int
    consecutive_skips: int
    recent_skips: list[int] = field(default_factory=list)
    levels: dict[str, list[float]] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        state = {FORMAT_KEY: FORMAT_VERSION, **{key: getattr(self, key) for key in _COUNTERS}}
        history = {key: value for key, value in vars(self).items() if key not in state and value}
        return {**state, "history": {FORMAT_KEY: FORMAT_VERSION, **history}} if history else state

    @classmethod
    def from_dict(cls, state: Mapping[str, Any]) -> Stored:
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a StepGuard's state_dict, not {type(state).__name__}")
        require_known_format(state, ValueError)
        for key in _COUNTERS:
            _require(isinstance(state.get(key), int) and state[key] >= 0, key, state.get(key))
        history = state.get("history", {})
        _require(isinstance(history, Mapping), "history", history)
        require_known_format(history, ValueError)
        skips = history.get("recent_skips", [])
        _require(_is_list_of(int, skips), "recent_skips", skips)
        levels = history.get("levels", {})
        fits = isinstance(levels, dict) and all(_is_list_of(float, x) for x in levels.values())
        _require(fits, "levels", levels)
        steps, skipped, consecutive = (state[key] for key in _COUNTERS)
        return cls(steps, skipped, consecutive, skips, levels)


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, kind) for each in value)


def _require(fits: bool, key: str, value: Any) -> None:
    if not fits:
        raise ValueError(f"this is not a StepGuard's state: {key} is {value!r}")
