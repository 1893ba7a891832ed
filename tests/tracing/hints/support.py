import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from numguard.tracing import hints

HALF, DOUBLE = torch.float16, torch.float64


class Case(NamedTuple):
    """`faulty(x)` must get the rule's hint, and `mended(x)` is what that hint says to write.

    `right` is the true result: numbers, or a function that gives it and its gradient in float64.
    """

    rule: str
    x: Any
    faulty: Callable
    mended: Callable
    right: Any
    gradient: Any = None
    dtype: torch.dtype = torch.float32
    differentiable: bool = True
    torch_from: tuple = (2, 4)


def rule_of(hint):
    """The name of the one rule that has these words."""
    words = hint.removesuffix(f" {hints.DISCARDED}")
    (name,) = (
        rule.name
        for rule in (*hints.RULES, hints.FALLBACK)
        if re.fullmatch(r"\S+".join(map(re.escape, re.split(r"{\w+}", rule.text))), words)
    )
    return name


def eps(x):
    return torch.finfo(x.dtype).eps


def ridge(x, amount=1e-3):
    return x + amount * torch.eye(len(x), dtype=x.dtype)
