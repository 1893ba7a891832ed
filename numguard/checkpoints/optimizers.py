"""Finds the optimizers in a file and the weights beside them, and has the two compared."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from numguard._trees import without_wrappers
from numguard.checkpoints.errors import MALFORMED
from numguard.checkpoints.findings import Finding
from numguard.checkpoints.tree import Node, Place, fields_of, walk
from numguard.errors import OptimizerStateError
from numguard.optimizer_state.saved import SavedParameter, is_optimizer_state, read_saved_parameters
from numguard.optimizer_state.shapes import shape_of
from numguard.optimizer_state.weights_fit import WeightsFit, compare_with_weights

Weights = dict[str, Any]

_NAME_OF_A_WEIGHT = re.compile(r"(weight|bias)$|(model|net|state_dict|weights)\.")
_WRAPPERS_STATE = re.compile(r"(?!model|net)\w+_state")
_QUANTIZED = "__bnb_optimizer_quant_state__"
NO_WEIGHTS = "there are no weights in this file to compare it with"


@dataclass
class Outline:
    """What is kept of a file once it is closed: shapes in place of its tensors."""

    models: dict[str, Weights] = field(default_factory=dict)
    # By name, the state of each optimizer whose weights are not in the file.
    lone_optimizers: dict[str, dict[str, Any]] = field(default_factory=dict)
    has_optimizer: bool = False


@dataclass
class SavedOptimizer:
    place: Place
    state_dict: dict[str, Any]
    # An optimizer that was pickled whole carries its own parameters.
    parameters: Weights | None = None


def find_optimizers(places: list[Place]) -> list[SavedOptimizer]:
    found: dict[int, SavedOptimizer] = {}
    for place in places:
        fields = fields_of(place.value)
        state, groups = fields.get("state"), fields.get("param_groups")
        # An object and the dict of its attributes show the same fields.
        if isinstance(state, Node) and isinstance(groups, list) and id(state) not in found:
            entries = {key: _as_entry(entry) for key, entry in state.fields().items()}
            state_dict = fields | {"state": entries, "param_groups": list(map(fields_of, groups))}
            if is_optimizer_state(state_dict):
                found[id(state)] = _with_own_parameters(SavedOptimizer(place, state_dict), state)
    return list(found.values())


def _as_entry(value: Any) -> Any:
    """A parameter's state. bitsandbytes saves its tensors in a dict within it."""
    entry = fields_of(value)
    return fields_of(entry.get(_QUANTIZED)) | entry if isinstance(value, Node) else value


def _with_own_parameters(optimizer: SavedOptimizer, state: Node) -> SavedOptimizer:
    """Where parameters are the keys of the state, name them and key it by those names."""
    groups = optimizer.state_dict["param_groups"]
    if all(shape_of(key) is None for group in groups for key in group["params"]):
        return optimizer
    entries = {id(key): _as_entry(entry) for key, entry in state.children}
    parameters: Weights = {}
    for number, group in enumerate(groups):
        members = enumerate(group["params"])
        named = {f"param_groups[{number}].params[{index}]": each for index, each in members}
        parameters |= named
        group["params"] = list(named)
    by_name = {name: entries.get(id(each), {}) for name, each in parameters.items()}
    return SavedOptimizer(optimizer.place, optimizer.state_dict | {"state": by_name}, parameters)


def state_owners(optimizers: list[SavedOptimizer]) -> dict[int, str | None]:
    """The `id` of everything in optimizer state, with its parameter's name if the file has it."""
    owners: dict[int, str | None] = {}
    for optimizer in optimizers:
        try:
            names = {each.key: each.name for each in read_saved_parameters(optimizer.state_dict)}
        except (OptimizerStateError, *MALFORMED):
            names = {}  # `check_optimizers` reports the cause
        for key, entry in optimizer.state_dict["state"].items():
            held = list(entry.values()) if isinstance(entry, dict) else entry
            owners |= {id(place.value): names.get(key) for place in walk(held)}
    return owners


def outline_of(optimizers: list[SavedOptimizer], places: list[Place]) -> Outline:
    return Outline(_find_models(places, optimizers), has_optimizer=bool(optimizers))


def check_optimizers(
    optimizers: list[SavedOptimizer], places: list[Place]
) -> tuple[list[Finding], Outline]:
    outline, findings = outline_of(optimizers, places), []
    for optimizer in optimizers:
        name, state = optimizer.place.name, optimizer.state_dict
        found = judge(name, state, outline.models, own=optimizer.parameters)
        if [finding.message for finding in found] == [NO_WEIGHTS]:
            entries = {key: _shapes_only(entry) for key, entry in state["state"].items()}
            outline.lone_optimizers[name] = state | {"state": entries}
        findings += found
    return findings, outline


def judge(
    name: str,
    state: dict[str, Any],
    models: dict[str, Weights],
    own: Weights | None = None,
    apart: bool = False,
) -> list[Finding]:
    """Against its `own` parameters, or else `models`, which are `apart` if in other files."""
    try:
        fit = _best_fit(state, models, apart) if own is None else compare_with_weights(state, own)
    except OptimizerStateError as error:
        fit = WeightsFit(notes=[f"cannot be verified: {error}"])
    except MALFORMED:
        fit = WeightsFit(notes=["cannot be verified: its param_groups are not torch's"])
    faults = [Finding("optimizer_mismatch", name, fault) for fault in fit.faults]
    return faults + [Finding("optimizer_unverified", name, note) for note in fit.notes]


def _shapes_only(entry: Any) -> Any:
    if not isinstance(entry, dict):
        return None
    return {key: Node(shape=shape_of(value)) for key, value in entry.items()}


def _find_models(places: list[Place], optimizers: list[SavedOptimizer]) -> dict[str, Weights]:
    """The tensors outside optimizers, by the name of the dict or pickled module that holds them."""
    optimizer_places = {optimizer.place for optimizer in optimizers}
    wrappers = {place.parent for place in optimizer_places}
    modules = {
        place.parent
        for place in places
        if isinstance(place.key, str) and place.key == "_parameters"
    }
    models: defaultdict[str, Weights] = defaultdict(dict)
    for place in places:
        if (shape := shape_of(place.value)) is None:
            continue
        if place.parent is None:
            models[place.name][place.name] = Node(shape=shape)
            continue
        around = list(place.parent.lineage())
        is_part_of_tensor = any(shape_of(outer.value) is not None for outer in around)
        is_state = not optimizer_places.isdisjoint(around) or _is_wrapper_state(around, wrappers)
        if not (is_part_of_tensor or is_state):
            holder = next((outer for outer in reversed(around) if outer in modules), place.parent)
            models[holder.name][place.name_within(holder)] = Node(shape=shape)
    return models


def _is_wrapper_state(around: list[Place], wrappers: set[Place | None]) -> bool:
    """Lookahead keeps its copy of the weights beside the optimizer, by parameter as that does."""
    if len(around) < 3 or around[2] not in wrappers or isinstance(around[0].key, str):
        return False
    table = around[1]
    is_named_so = isinstance(table.key, str) and _WRAPPERS_STATE.fullmatch(table.key)
    return isinstance(table.value, Node) and bool(is_named_so)


def _best_fit(state: dict[str, Any], models: dict[str, Weights], apart: bool) -> WeightsFit:
    """A file does not say which of its models an optimizer trains, and it may train several."""
    saved = [each for each in read_saved_parameters(state) if each.entry]
    everything = {
        f"{holder}.{name}": weight
        for holder, weights in models.items()
        for name, weight in weights.items()
    }
    if saved and not _has_weights(everything, saved):
        return WeightsFit(notes=[NO_WEIGHTS])
    # Weights that share a name with the state decide: shapes alone would excuse a mix-up.
    names = {without_wrappers(each.name) for each in saved if each.name}
    merged = {name: weight for weights in models.values() for name, weight in weights.items()}
    candidates = [
        weights
        for weights in (*models.values(), merged)
        if not names.isdisjoint(map(without_wrappers, weights))
    ]
    fits = [compare_with_weights(state, each, apart) for each in candidates or [everything]]
    return min(fits, key=lambda fit: (len(fit.faults), len(fit.notes)))


def _has_weights(tensors: Weights, saved: list[SavedParameter]) -> bool:
    """A loss history or a random generator's state beside an optimizer is no model."""
    state_shapes = {shape_of(value) for each in saved for value in each.entry.values()} - {()}
    return any(
        shape_of(tensor) in state_shapes or _NAME_OF_A_WEIGHT.search(name)
        for name, tensor in tensors.items()
    )
