"""Hints for ops that raise on finite operands, where others would give a NaN."""

from __future__ import annotations

import re
from typing import NamedTuple

from numguard.tracing.hints.linalg import NOT_DEFINITE, SINGULAR_MATRIX


class Failure(NamedTuple):
    name: str
    ops: str  # a pattern, since the op that raises may be the one that checks the other's status
    message: str  # a pattern, since the same op also raises for a wrong shape
    text: str


_LINALG = r"linalg_\w+|cholesky\w*|inverse|lu_with_info"
FAILURES = (
    Failure("not definite", _LINALG, "not positive-definite", NOT_DEFINITE),
    Failure(
        "singular matrix",
        _LINALG,
        r"matrix is singular|is zero and using it on lu_solve|does not have full rank",
        SINGULAR_MATRIX,
    ),
    Failure(
        "no convergence",
        _LINALG,
        "failed to converge because the input matrix is ill-conditioned",
        "The iteration did not converge. Check the matrix with numguard.check_finite_. If it is "
        "finite, divide it by its largest entry and decompose it in float64.",
    ),
    Failure(
        "integer division by 0",
        "div|floor_divide|remainder|fmod",
        "ZeroDivisionError",
        "An integer divisor is 0. Replace it before the op, as with torch.where(b == 0, 1, b), and "
        "then choose what those elements should be.",
    ),
    Failure(
        "nothing to sample",
        "multinomial",
        "sum of probabilities <= 0",
        "A row of probabilities is all 0, as when every choice is masked or has underflowed. Leave "
        "one choice open, and take them from a softmax of the logits.",
    ),
    Failure(
        "negative probability",
        "multinomial",
        "element < 0|probability entry < 0",
        "multinomial takes finite weights of 0 or more. If these are logits, take their softmax.",
    ),
    Failure(
        "probability out of range",
        "bernoulli",
        "p_in >= 0|p to be in",
        "bernoulli takes probabilities from 0 to 1. If these are logits, take their sigmoid.",
    ),
    Failure(
        "logits as probabilities",
        "binary_cross_entropy",
        "elements of input should be between 0 and 1",
        "binary_cross_entropy takes probabilities from 0 to 1. If these are logits, use "
        "binary_cross_entropy_with_logits.",
    ),
    Failure(
        "target out of range",
        "binary_cross_entropy",
        "elements of target should be between 0 and 1",
        "binary_cross_entropy takes targets from 0 to 1. Divide a mask of 0 and 255 by 255, and "
        "index out labels that mean 'ignore'.",
    ),
    Failure(
        "negative deviation",
        "normal",
        "std >= 0",
        "normal takes a standard deviation of 0 or more. If a network predicts it, pass that "
        "through softplus or exp.",
    ),
)


def hint_for_failure(op: str, message: str) -> str | None:
    """What to try where `op` raised `message`, or None if that is not about its values."""
    for failure in FAILURES:
        if re.fullmatch(failure.ops, op) and re.search(failure.message, message):
            return failure.text
    return None
