"""Whether saved optimizer state fits the weights saved beside it, judged without the model."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from numguard.optimizer_state.matching import Slot, match_by_name
from numguard.optimizer_state.saved import SavedParameter, is_flattened, read_saved_parameters
from numguard.optimizer_state.shapes import Shape, ShapeRule, shape_of


@dataclass(frozen=True)
class WeightsFit:
    """`faults` are certain. `notes` say what could not be verified. Both are empty for a fit."""

    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def compare_with_weights(
    state: Mapping[str, Any], weights: Mapping[str, Any], apart: bool = False
) -> WeightsFit:
    """Compare an optimizer's `state_dict` with a model's. Values need only have a `.shape`.

    A weight without state is no fault: it may be a buffer, frozen, or another optimizer's.
    Weights that were saved `apart` may have been renamed, sorted or split on the way.
    Raises `OptimizerStateError` if `state` is malformed or of a later format.
    """
    saved = read_saved_parameters(state)
    shapes = {name: shape_of(value) for name, value in weights.items()}
    slots = [Slot((name,), shape) for name, shape in shapes.items() if shape is not None]
    if is_flattened(saved):
        return WeightsFit(notes=["LBFGS keeps flattened state, which names no weight"])
    if not any(parameter.entry for parameter in saved):
        return WeightsFit()
    # If no name matches they may be relative to a submodule, and shapes are all there is.
    if saved[0].name is not None and (match := match_by_name(saved, slots)).sources:
        unmatched = match.unmatched.items()
        misfits = [f"{slots[at].name}: {reason}" for at, reason in unmatched if at in match.sources]
        strays = [f"{old.label}: has state, but no weight" for old in match.dropped]
        if not apart:
            return WeightsFit(faults=misfits + strays)
        if misfits or not strays:
            return WeightsFit(faults=misfits)
    return _compare_shapes(saved, [slot.shape for slot in slots], apart)


def _compare_shapes(
    saved: Sequence[SavedParameter], shapes: Sequence[Shape], apart: bool
) -> WeightsFit:
    rule = ShapeRule((parameter.entry for parameter in saved), shapes)
    shaped = [parameter for parameter in saved if rule.demands(parameter.entry)]
    unclaimed = Counter(shapes)
    faults = []
    for old in shaped:
        left = (shape for shape, count in unclaimed.items() if count)
        shape = next((shape for shape in left if not rule.misfit(old.entry, shape)), None)
        key, found = rule.demands(old.entry)[0]
        if shape is not None:
            unclaimed[shape] -= 1
        elif not (apart and _take_slices(found, unclaimed)):
            faults.append(f"{old.label}: {key} has shape {found}, and no weight is left for it")
    if faults:
        return WeightsFit(faults=faults)
    for group in () if apart else sorted({parameter.group for parameter in shaped}):
        remaining = iter(shapes)
        for old in (each for each in shaped if each.group == group):
            if all(rule.misfit(old.entry, shape) for shape in remaining):
                # No fault: an optimizer may be given its parameters in any order.
                note = (
                    f"the state has no names, and from {old.label} on its shapes are not in "
                    "the weights' order; it fits only an optimizer that lists them the same way"
                )
                return WeightsFit(notes=[note])
    return WeightsFit(notes=["the shapes fit, but without names the order cannot be verified"])


def _take_slices(stack: Shape, unclaimed: Counter[Shape]) -> bool:
    """transformers trains a layer's experts as one tensor, and saves one to three for each."""
    for shape, count in unclaimed.items():
        if len(stack) > len(shape) >= 2 and not set(shape).isdisjoint(stack[1:]):
            needed, rest = divmod(math.prod(stack), math.prod(shape) or 1)
            if not rest and 0 < needed <= count and needed % stack[0] == 0:
                unclaimed[shape] -= needed
                return True
    return False
