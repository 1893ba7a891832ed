"""What to try, for each kind of origin."""

from __future__ import annotations

import torch

from numguard._core.messages import dtype_name
from numguard.tracing.origin import Cause, Phase

_SINGULAR_POINTS = {
    ("div", "reciprocal", "addcdiv", "floor_divide"): (
        "The denominator is 0. Use numguard.safe_div(a, b), or numguard.safe_project for a "
        "division by depth, and find out why it is 0."
    ),
    ("sqrt",): "The root of a negative number, or its gradient at 0. Use numguard.safe_sqrt.",
    ("rsqrt",): "The operand is not positive. Use numguard.safe_pow(x, -0.5).",
    ("log", "log2", "log10", "log1p", "xlogy", "logit"): (
        "The logarithm of 0 or less. Use numguard.safe_log, or stay in log space with log_softmax "
        "or logsigmoid."
    ),
    ("pow",): "The power or its derivative is undefined here. Use numguard.safe_pow.",
    ("acos",): "The operand is at or beyond 1 in size. Use numguard.safe_acos.",
    ("asin",): "The operand is at or beyond 1 in size. Use numguard.safe_asin.",
    ("atan2", "angle"): "The angle is undefined at the origin. Use numguard.safe_atan2.",
    ("norm", "std", "cdist", "dist", "hypot"): (
        "The length of a zero vector has no derivative. Use numguard.safe_norm or "
        "numguard.safe_normalize."
    ),
    ("exp", "exp2", "expm1"): "The exponent is too large. Subtract its maximum, or use logsumexp.",
    ("nll_loss", "nll_loss2d", "cross_entropy_loss"): (
        "The mean is over nothing: every label is ignore_index, or their weights sum to 0. Skip "
        "such batches, as numguard.StepGuard does, or sum the loss and use numguard.safe_div."
    ),
    ("mean", "var", "mse_loss", "l1_loss"): (
        "There are too few elements to average: an empty selection, or the variance of one. Sum "
        "them and divide with numguard.safe_div."
    ),
}
_BY_OP = {op: hint for ops, hint in _SINGULAR_POINTS.items() for op in ops}
_BY_CAUSE = {
    "constant": "This line writes the value itself. If it is a mask, keep it out of the loss.",
    "mask": (
        "A constant infinity met 0 or another infinity here. Select the valid elements before "
        "this op, or mask with torch.finfo(dtype).min."
    ),
    "uninitialised": "Write every element before it is read, or allocate with torch.zeros.",
    "input": (
        "Check the data with numguard.CheckedDataset or numguard.check_finite_, or start tracing "
        "earlier. If the value marks missing data, index it out before any arithmetic."
    ),
    "rank": "The value was finite on this rank. Read the report of the rank that sent it.",
}
DISCARDED = (
    "Masking the result afterwards does not help: backward multiplies the bad value by a zero "
    "gradient, which gives NaN."
)


def hint_for(op: str, cause: Cause, phase: Phase, dtype: torch.dtype) -> str:
    if cause == "mask" and "softmax" in op:
        return "A whole row is masked with -inf. Use numguard.safe_softmax, which gives it zeros."
    if cause in _BY_CAUSE:
        return _BY_CAUSE[cause]
    if cause == "singular":
        otherwise = f"{op} is not finite at these operands. Keep them inside its domain."
        return _BY_OP.get(op, otherwise)
    hint = f"The result is beyond {dtype_name(dtype)}'s limit of {torch.finfo(dtype).max:.5g}. "
    if dtype is torch.float16:
        hint += "Run this part in float32 or bfloat16."
    else:
        hint += "Scale the operands down; if they grew during training, lower the learning rate."
    if phase == "backward":
        hint += " If a loss scaler is in use, pass it: trace(model, scaler=scaler)."
    return hint
