"""Finding gradients that are finite, but too large for their optimizer: csrc/core/scan.h."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from numguard._core.arrays import dense_values
from numguard._text import listing
from numguard._torch import for_training as internals
from numguard.ops.finite.clip import local_norm
from numguard.ops.finite.report import FiniteReport
from numguard.training.guard.result import Terms

# The least magnitude whose square overflows. Adam weights a square by 0.001 before it is rounded to
# float16, so there the bound is higher than 256.
_ROOTS = {
    torch.float16: 8096.0,
    torch.bfloat16: 2.0**64,
    torch.float32: 2.0**64,
    torch.float64: 2.0**512,
}
_SQUARING_NOTHING = torch.optim.SGD, torch.optim.ASGD, torch.optim.Rprop


class Use(NamedTuple):
    """What an optimizer will do to its gradients."""

    squares: bool
    unscales: bool


class StepReport(FiniteReport):
    """A step's report, which also names the huge gradients. A stored one does not."""

    def __init__(self, report: FiniteReport, huge: Callable[[], list[str]]) -> None:
        super().__init__(report.checked, lambda: report.bad)
        self._huge = huge

    def __str__(self) -> str:
        names = self._huge()
        return super().__str__() + (f"\nFinite, but too large: {listing(names)}" if names else "")


def squares_gradients(optimizer: Optimizer, *wrappers: Optimizer) -> bool:
    """False only if it is known not to. A wrapper is judged by the optimizers that it holds."""
    if isinstance(optimizer, _SQUARING_NOTHING):
        return False
    if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):  # saves the search at every step
        return True
    known = optimizer, *wrappers
    held = [x for x in vars(optimizer).values() if isinstance(x, Optimizer) and x not in known]
    return not held or any(squares_gradients(each, *known) for each in held)


def find(gradients: Terms, use: Use, scale: Tensor | None) -> list[tuple[list[str], Tensor]]:
    """Groups of names, each beside a bool tensor that says which are huge. It never waits."""
    groups: dict[Any, dict[str, Tensor]] = defaultdict(dict)
    for name, gradient in gradients if any(use) else ():
        values = dense_values(gradient)
        values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
        if values.numel() and values.dtype in _ROOTS:
            groups[values.device, values.dtype][name] = values
    found = []
    for (device, dtype), group in groups.items():
        wide, tensors = torch.promote_types(dtype, torch.float32), list(group.values())
        ceiling: Any = _ROOTS[dtype]
        if use.unscales and scale is not None:
            ceiling = scale.to(device, wide) * ceiling * (1 if use.squares else ceiling)
        # On a CPU, the extension's norm is several times faster than torch's maximum.
        if device.type != "cpu" or not local_norm(tensors) < ceiling:
            largest = torch.stack(internals.largest_magnitudes(tensors)).to(wide)
            found.append((list(group), (largest >= ceiling) & largest.isfinite()))
    return found


def names_in(found: Iterable[tuple[list[str], Tensor]]) -> list[str]:
    pairs = (pair for names, marks in found for pair in zip(names, marks.tolist(), strict=True))
    return [name for name, is_huge in pairs if is_huge]
