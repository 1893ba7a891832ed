"""Parameters whose rows are independent, so that one bad gradient row need not cost a step."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from numguard._text import counted, listing
from numguard._torch.for_ops import is_dtensor
from numguard._trees import NamePatterns, without_wrappers
from numguard.training.guard.gradients import Gradients
from numguard.training.guard.skip_log import logger
from numguard.training.guard.verdict import Measure, Verdict


class RowRepair:
    """Zeroes bad gradient rows, and remembers which they were. Nothing here reads a device."""

    def __init__(self, patterns: Sequence[str], optimizers: Sequence[Gradients]) -> None:
        self._patterns = NamePatterns(patterns, "rows")
        self._optimizers = optimizers
        self._matches: dict[str, bool] = {}
        # A mask is for the tensor that had the name then, which the guard must not keep alive.
        self._masks: dict[str, tuple[weakref.ref[Tensor], Tensor]] = {}
        self._found: list[tuple[str, Tensor, Tensor]] = []
        self._steps_with_any = 0
        self.zeroed = 0
        chosen = self._chosen(optimizers)
        for pattern in patterns:
            if not any(map(NamePatterns(pattern).__contains__, chosen)):
                held = [each.name for gradients in optimizers for each in gradients.held]
                raise ValueError(
                    f"rows names {pattern!r}, but no parameter with rows is called that. The "
                    f"optimizers hold {listing(held)}."
                )

    def zero_bad_rows(self, stepping: Sequence[Gradients], device: torch.device) -> Tensor:
        """Returns how many there were."""
        count, self._found = torch.zeros((), dtype=torch.float32, device=device), []
        for name, parameter in self._chosen(stepping).items():
            gradient = parameter.grad
            if gradient is None or gradient.layout is not torch.strided:
                continue
            bad = ~gradient.isfinite().unsqueeze(-1).flatten(1).all(1)
            gradient.masked_fill_(bad.reshape(-1, *[1] * (gradient.ndim - 1)), 0)
            count.add_(bad.sum().to(count.device))
            self._found.append((name, parameter, bad))
        return count

    def settle(self, skip: bool | Tensor) -> None:
        """A step that is skipped says nothing about rows, since a bad batch spoils them all."""
        found, self._found = self._found, []
        for name, parameter, bad in found if skip is not True else ():
            if isinstance(skip, Tensor):
                bad &= skip.to(bad.device) == 0
            self._masks[name] = weakref.ref(parameter), bad | self._mask(name, parameter)

    def record(self, step: int, verdict: Verdict) -> None:
        if verdict.decide().skip or not (count := int(verdict.largest(Measure.ZEROED_ROWS))):
            return
        self.zeroed += count
        self._steps_with_any += 1
        if self._steps_with_any.bit_count() == 1:
            logger.warning(
                "step %d went on with %s set to zero. guard.bad_rows(name) "
                "says which. So far %s had some; this is logged each time that doubles.",
                step,
                counted(count, "bad gradient row"),
                counted(self._steps_with_any, "step"),
            )

    def bad_rows(self, name: str, reset: bool) -> Tensor:
        chosen = self._chosen(self._optimizers)
        if name not in chosen:
            name = {without_wrappers(each): each for each in chosen}.get(name, name)
        if name not in chosen:
            raise ValueError(f"{name!r} is not among the guard's rows: {listing(list(chosen))}")
        mask = self._mask(name, chosen[name]).clone()
        if reset:
            self._masks.pop(name, None)
        return mask

    def _mask(self, name: str, parameter: Tensor) -> Tensor:
        if name in self._masks:
            owner, mask = self._masks[name]
            if owner() is parameter and len(mask) == len(parameter):
                return mask.to(parameter.device)
        return torch.zeros(len(parameter), dtype=torch.bool, device=parameter.device)

    def _chosen(self, optimizers: Iterable[Gradients]) -> dict[str, Tensor]:
        chosen = {}
        for held in (each for gradients in optimizers for each in gradients.held):
            if held.name not in self._matches:  # matching is slow, and this runs at every step
                self._matches[held.name] = held.name in self._patterns
            if self._matches[held.name] and held.tensor.ndim:
                if is_dtensor(held.tensor):
                    raise ValueError(f"rows names {held.name}, but cannot repair a DTensor")
                chosen[held.name] = held.tensor
        return chosen
