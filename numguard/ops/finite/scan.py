"""One pass over dense tensors that the native entry would not take all together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from numguard._core.policy import counts_of, settle_tensor
from numguard._core.router import Op
from numguard._torch import for_ops as internals
from numguard.ledger import Policy
from numguard.reasons import NONFINITE_INPUT
from numguard.reference import finite as reference

Finding = tuple[int, ...]  # place in the list, NaN, +inf, -inf, first flat index


class Effects(NamedTuple):
    """What a scan does besides looking. It fills if the policy says so, and never raises."""

    policy: Policy
    fill: float = 0.0
    found_inf: Tensor | None = None
    inv_scale: Tensor | None = None

    @property
    def writes(self) -> bool:
        return self.policy.mode == "fill" or self.inv_scale is not None


class Rows:
    """Findings in a tensor, with a row for each place, read as the extension's `Scan` is."""

    is_all_on_gpu = True

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows
        # The reader may be on another stream.
        waits = not internals.is_compiling() and rows.is_cuda and internals.has_values(rows)
        self._stream = torch.cuda.current_stream(rows.device) if waits else None

    def findings(self) -> list[Finding]:
        if self._stream is not None:
            self._stream.synchronize()
        rows = self.rows.tolist() if internals.has_values(self.rows) else []
        return [
            (place, *row[:3], reference.LAST_INDEX - row[3])
            for place, row in enumerate(rows)
            if row[3]
        ]


class Part(NamedTuple):
    places: Sequence[int]
    found: Any  # a `Scan` or `Rows`
    known: int  # how many elements the host knows to be bad, and has yet to count or defer


def scan(
    op: Op, tensors: Sequence[Tensor], effects: Effects, names: Sequence[str] | None = None
) -> list[Part]:
    """The parts that may hold a fault. A GPU needs `names` to defer one."""
    parts: list[Part] = []
    for device, places in by_device(tensors).items():
        flag, factor = effects.found_inf, effects.inv_scale
        if flag is not None and device.type != "cpu" and flag.device != device:
            flag = torch.zeros(1, dtype=torch.float32, device=device)
        factor = factor if factor is None or factor.is_cpu else factor.to(device)
        there = effects._replace(found_inf=flag, inv_scale=factor)
        parts += _halving(op, tensors, names, places, there)
        if flag is not effects.found_inf:
            raise_flag(effects.found_inf, flag != 0)  # type: ignore[arg-type]
    return parts


def _halving(
    op: Op, tensors: Sequence[Tensor], names: Any, places: list[int], effects: Effects
) -> list[Part]:
    """Halves a list that the entry declines, which keeps together what the kernels can read."""
    policy, *options = effects
    mode = policy.mode if policy.mode in ("fill", "defer") else "report"
    chosen = [tensors[k] for k in places], names and [names[k] for k in places]
    result = op.native_forward(0, mode, False, policy.label or ..., *chosen, *options)
    if result is not None:
        return [Part(places, *result[1:])] if result[1] else []
    if len(places) == 1:
        return [Part(places, *_by_reference(tensors[places[0]], effects))]
    halves = places[: len(places) // 2], places[len(places) // 2 :]
    return [part for half in halves for part in _halving(op, tensors, names, half, effects)]


def read(parts: Sequence[Part]) -> list[Finding]:
    return sorted((part.places[at], *rest) for part in parts for at, *rest in part.found.findings())


def as_rows(parts: Sequence[Part], count: int, device: torch.device) -> Tensor:
    """All findings as `Rows` has them, without waiting for a GPU."""
    if len(parts) == 1 and len(parts[0].places) == count and parts[0].found.is_all_on_gpu:
        return parts[0].found.rows
    rows = torch.zeros((count, 4), dtype=torch.int64, device=device)
    for part in parts:
        if part.found.is_all_on_gpu:
            for place, row in zip(part.places, part.found.rows, strict=True):
                rows[place] = row
            continue
        for place, *counts, first in read([part]):
            for column, number in enumerate([*counts, reference.LAST_INDEX - first]):
                rows[place, column].fill_(number)
    return rows


def by_device(tensors: Sequence[Tensor]) -> dict[torch.device, list[int]]:
    places: dict[torch.device, list[int]] = {}
    for place, tensor in enumerate(tensors):
        places.setdefault(tensor.device, []).append(place)
    return places


def raise_flag(found_inf: Tensor, bad: Tensor) -> None:
    # A 0-dim tensor on the CPU reaches a GPU's kernel as a number, with no copy to wait for.
    bad = bad.reshape(())
    found_inf.copy_(torch.where(bad if bad.is_cpu else bad.to(found_inf.device), 1.0, found_inf))


def count_filled(policy: Policy, rows: Tensor) -> None:
    settle_tensor(policy, counts_of(NONFINITE_INPUT, rows[..., :3].sum()), AssertionError)  # type: ignore[arg-type]


def _by_reference(tensor: Tensor, effects: Effects) -> tuple[Rows, int]:
    if effects.inv_scale is not None and reference.has_floats(tensor):
        reference.scale_(tensor, effects.inv_scale)
    row = reference.findings(tensor)
    if effects.found_inf is not None:
        raise_flag(effects.found_inf, row[3] != 0)
    if effects.policy.mode == "fill" and reference.has_floats(tensor):
        reference.fill_(tensor, effects.fill)
        if not tensor.is_meta:
            count_filled(effects.policy, row)
    rows = Rows(row[None])
    return rows, len(rows.findings()) if effects.policy.mode == "defer" else 0
