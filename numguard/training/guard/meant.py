"""Which non-finite buffers a lenient guard takes to be meant, since plain torch would train on."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor

from numguard._text import listing
from numguard._torch.for_ops import is_plain_eager
from numguard.ops.finite.check import all_finite
from numguard.ops.finite.report import FiniteReport
from numguard.training.guard.good_copies import STATISTICS, Buffer, unless_mask
from numguard.training.guard.result import check_named
from numguard.training.guard.verdict import Flag, Verdict

logger = logging.getLogger("numguard")


class MeantValues:
    """Sets `exempt` on buffers. Its methods return whether they have changed any."""

    def __init__(self) -> None:
        self._on_trial: list[Buffer] | None = []  # until a step is taken, and then None
        self._suspects: dict[Hashable, set[str]] = {}  # by the optimizers whose last step was bad
        self._early_look: tuple[Tensor, torch.cuda.Event] | None = None

    def look_early(self, written: Iterable[Buffer]) -> None:
        """At the loop's writes, before the forward pass, so that `excuse` need not wait for it."""
        values, self._early_look = list(_written_values(written).values()), None
        is_on_gpu = any(each.is_cuda for each in values)
        if is_on_gpu and is_plain_eager() and not torch.cuda.is_current_stream_capturing():
            stream = torch.cuda.current_stream((is_finite := all_finite(values)).device)
            self._early_look = is_finite.to("cpu", non_blocking=True), stream.record_event()

    def excuse(self, buffers: Iterable[Buffer], written: Iterable[Buffer]) -> bool:
        """Before a check: infinities that the loop wrote, or that the first step has made."""
        early, self._early_look = self._early_look, None
        if early is not None:
            early[1].synchronize()
        meant = [] if early and early[0] else _infinite(_written_values(written))
        if self._on_trial is not None:
            rest = (x for x in buffers if not (x.exempt or x.key in STATISTICS or x in meant))
            meant += (new := _infinite({x: x.values for x in rest if x.values is not None}))
            self._on_trial += new
        return _set_exempt(meant, True)

    def review(
        self, key: Hashable, buffers: Iterable[Buffer], verdict: Verdict, report: FiniteReport
    ) -> bool:
        """After a step of the optimizers that `key` stands for."""
        if not (verdict.decide().skip or verdict.decide().roll_back):
            self._on_trial = None
            self._suspects.pop(key, None)
            return False
        has_changed = False
        if self._on_trial:  # something else was bad too, so they may have come from the batch
            has_changed, self._on_trial = _set_exempt(self._on_trial, False), []
        before = self._suspects.pop(key, set())
        excused = {Flag.LOSS} if verdict.ranks_with(Flag.LOSS_EXCUSED) else set()
        if set(verdict.faults()) - excused != {Flag.BUFFER}:
            return has_changed
        self._suspects[key] = names = {bad.name for bad in report.bad}
        again = [each for each in buffers if each.name in names and each.name in before]
        if again:
            logger.warning(
                "these buffers are no longer checked, as they alone have made two steps in a row "
                "bad: %s. If that is meant, list them in ignore, and no step is lost.",
                listing([each.name for each in again]),
            )
        return _set_exempt(again, True) or has_changed


def _written_values(buffers: Iterable[Buffer]) -> dict[Buffer, Tensor]:
    written = {x: x.set_between[1] for x in buffers if x.set_between and not x.exempt}
    return {each: values for each, values in written.items() if values.is_floating_point()}


def _infinite(values: dict[Buffer, Tensor]) -> list[Buffer]:
    """Those with infinities and no NaN. A mask is no fault anyway, so it stays checked."""
    report = check_named([(each.name, tensor) for each, tensor in values.items()])
    names = {bad.name for bad in report.bad if not bad.nan}
    return [x for x in values if x.name in names and not all_finite(unless_mask(values[x]))]


def _set_exempt(buffers: list[Buffer], exempt: bool) -> bool:
    for each in buffers:
        each.exempt = exempt
    return bool(buffers)
