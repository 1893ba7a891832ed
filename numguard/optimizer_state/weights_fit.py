"""Whether saved optimizer state fits the weights saved beside it, judged without the model."""

from __future__ import annotations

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


def compare_with_weights(state: Mapping[str, Any], weights: Mapping[str, Any]) -> WeightsFit:
    """Compare an optimizer's `state_dict` with a model's. Values need only have a `.shape`.

    A weight without state is no fault: it may be a buffer, frozen, or another optimizer's.
    Raises `OptimizerStateError` if `state` is malformed or of a later format.
    """
    saved = read_saved_parameters(state)
    shapes = {name: shape_of(value) for name, value in weights.items()}
    slots = [Slot((name,), shape) for name, shape in shapes.items() if shape is not None]
    if is_flattened(saved):
        return WeightsFit(notes=["LBFGS keeps flattened state, which names no weight"])
    if not any(parameter.entry for parameter in saved):
        return WeightsFit()
    if saved[0].name is not None:
        match = match_by_name(saved, slots)
        # If no name matches they may be relative to a submodule, and shapes are all there is.
        if match.sources:
            misfits = [
                f"{slots[position].name}: {reason}"
                for position, reason in match.unmatched.items()
                if position in match.sources
            ]
            strays = [f"{old.label}: has state, but no weight" for old in match.dropped]
            return WeightsFit(faults=misfits + strays)
    return _compare_shapes(saved, [slot.shape for slot in slots])


def _compare_shapes(saved: Sequence[SavedParameter], shapes: Sequence[Shape]) -> WeightsFit:
    rule = ShapeRule((parameter.entry for parameter in saved), shapes)
    shaped = [parameter for parameter in saved if rule.demands(parameter.entry)]
    unclaimed = Counter(shapes)
    faults = []
    for parameter in shaped:
        fitting = (
            shape
            for shape, count in unclaimed.items()
            if count and not rule.misfit(parameter.entry, shape)
        )
        if (shape := next(fitting, None)) is not None:
            unclaimed[shape] -= 1
        else:
            key, found = rule.demands(parameter.entry)[0]
            faults.append(
                f"{parameter.label}: {key} has shape {found}, and no weight is left for it"
            )
    if faults:
        return WeightsFit(faults=faults)
    for group in sorted({parameter.group for parameter in shaped}):
        remaining = iter(shapes)
        for parameter in shaped:
            if parameter.group == group and all(
                rule.misfit(parameter.entry, shape) for shape in remaining
            ):
                # No fault: an optimizer may be given its parameters in any order.
                note = (
                    f"the state has no names, and from {parameter.label} on its shapes are not in "
                    "the weights' order; it fits only an optimizer that lists them the same way"
                )
                return WeightsFit(notes=[note])
    return WeightsFit(notes=["the shapes fit, but without names the order cannot be verified"])
