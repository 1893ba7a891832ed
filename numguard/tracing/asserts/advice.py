"""What to try about a bad value. Each hint states what was seen, and puts a guess behind "if"."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from numguard.tracing.asserts.demands import Bounds, Wording

_IndexHint = Callable[[Bounds, int, Tensor], str]
_COMMON_VOID_LABELS = (255, 65535)
_ROUNDING = 0.01  # more than one step of bfloat16 at 1


def _unless_cast(hint: _IndexHint) -> _IndexHint:
    def choose(bounds: Bounds, value: int, indices: Tensor) -> str:
        limits = torch.iinfo(indices.dtype)
        if value == -(2**31) or (limits.bits >= 32 and value in (limits.min, limits.max)):
            return (
                "A NaN or inf that is cast to an integer can become this number. If these were "
                "floats, cast them with numguard.to_index, which refuses such a value."
            )
        return hint(bounds, value, indices)

    return choose


def _counts_from_one(bounds: Bounds, indices: Tensor) -> bool:
    return int(indices.min()) >= 1 and int(indices.max()) == bounds.size


def _for_index(bounds: Bounds, value: int, indices: Tensor) -> str:
    if bounds.size == 0:
        return "There is nothing to index: find out why the tensor is empty."
    if -bounds.size <= value < 0:
        return (
            f"This op does not count from the end. If that was meant, pass index % {bounds.size}; "
            f"if {value} marks padding or a failed lookup, leave those entries out."
        )
    span = f"The indices run from {int(indices.min())} to {int(indices.max())}."
    if _counts_from_one(bounds, indices):
        return f"{span} If they count from 1, subtract 1."
    return f"{span} Check that they were made for this tensor, and not for a larger one."


def _for_row(bounds: Bounds, value: int, ids: Tensor) -> str:
    if value < 0:
        return (
            f"An embedding takes no negative index, even as padding. If {value} marks padding, "
            f"put a real row in its place: ids.masked_fill(ids == {value}, 0)."
        )
    return (
        f"These ids need a table of {int(ids.max()) + 1} rows. If they are tokens, resize the "
        "table to the tokenizer's length, added tokens included; if they are positions, shorten "
        "the sequence."
    )


def _for_class(bounds: Bounds, value: int, labels: Tensor) -> str:
    if value < 0:
        return (
            f"This op has no ignore_index. If {value} marks entries without a label, leave them "
            "out first."
        )
    needed = f"These labels need {int(labels.max()) + 1} classes."
    if _counts_from_one(bounds, labels):
        return f"{needed} If they count from 1, subtract 1."
    return needed


def _for_label(bounds: Bounds, value: int, labels: Tensor) -> str:
    if value < 0 or value in _COMMON_VOID_LABELS:
        guess = f"ignore_index is {bounds.ignored}. If {value} marks entries without a label"
        if labels.numel() == bounds.tensor.numel():
            return f"{guess}, pass ignore_index={value}."
        return f"{guess} too, pass target.masked_fill(target == {value}, {bounds.ignored})."
    return (
        f"{_for_class(bounds, value, labels)} The loss takes the number of classes from dimension "
        f"{bounds.dim} of its input."
    )


def _for_label_list(bounds: Bounds, value: int, labels: Tensor) -> str:
    if value < 0:
        return "A row lists its classes, and is padded with -1."
    return _for_class(bounds, value, labels)


def _for_transcript(bounds: Bounds, value: int, labels: Tensor) -> str:
    if value < 0:
        return f"If {value} is padding, target_lengths must not count it."
    return f"These labels need {int(labels.max()) + 1} classes, the blank included."


def _for_unpooling(bounds: Bounds, value: int, indices: Tensor) -> str:
    if value < 0:
        return ""
    return "If the indices come from pooling, pass the size of its input as output_size."


INDEX = Wording("index", "dimension {dim} with size {size}", _unless_cast(_for_index))
ELEMENT = Wording("index", "a tensor of {elements}", _unless_cast(_for_index))
ROW = Wording("index", "a table of {rows}", _unless_cast(_for_row))
CLASS = Wording("label", "{classes}", _unless_cast(_for_class))
LABEL = Wording("label", "{classes}", _unless_cast(_for_label))
LABEL_LIST = Wording("label", "{classes}", _unless_cast(_for_label_list))
TRANSCRIPT = Wording("label", "{classes}", _unless_cast(_for_transcript))
UNPOOLED = Wording("index", "an output of {places}", _unless_cast(_for_unpooling))


def _for_probability(guess: str) -> Callable[[float, Tensor], str]:
    def hint(value: float, values: Tensor) -> str:
        if math.isnan(value):
            return ""
        if values.min() >= -_ROUNDING and values.max() <= 1 + _ROUNDING:
            return f"All are within {_ROUNDING} of the range. If that is rounding, use clamp(0, 1)."
        return guess

    return hint


for_prediction = _for_probability("If these are logits, use binary_cross_entropy_with_logits.")
for_chance = _for_probability("If these are logits, pass their sigmoid.")


def for_binary_target(value: float, targets: Tensor) -> str:
    if targets.min() >= 0 and targets.max() == 255:
        return "If this is an image from 0 to 255, divide it by 255."
    if (targets.abs() == 1).all():
        return "The targets are -1 and 1: pass (target + 1) / 2."
    return _for_probability("")(value, targets)


def for_weight(value: float, weights: Tensor) -> str:
    if value < 0:
        return "If these are logits or log-probabilities, pass their softmax."
    return "If these come from exp, use softmax, which cannot overflow." if value > 0 else ""


def for_rate(value: float, rates: Tensor) -> str:
    return "If these are log-rates, pass their exp." if value < 0 else ""
