"""One pass over many dense tensors, on whichever kernels their devices have."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from numguard._core import gateway
from numguard._core.policy import counts_of, settle, settle_tensor
from numguard._torch import for_ops as internals
from numguard.ledger import Policy
from numguard.reasons import NONFINITE_INPUT, REASONS
from numguard.reference import finite as reference

Finding = tuple[int, int, int, int, int]  # place in the list, NaN, +inf, -inf, first flat index


class Effects(NamedTuple):
    """What a scan does besides looking."""

    found_inf: Tensor | None = None
    inv_scale: Tensor | None = None
    fill: float | None = None
    policy: Policy | None = None  # under which filled elements are counted


LOOK_ONLY = Effects()


class Rows:
    """Findings that are still in a tensor, one row for each of `places`."""

    def __init__(self, rows: Tensor, places: Sequence[int]) -> None:
        self.rows = rows
        self.places = places
        # The reader may be on another stream.
        self._stream = None
        if not torch.compiler.is_compiling() and rows.is_cuda and internals.has_values(rows):
            self._stream = torch.cuda.current_stream(rows.device)

    def read(self) -> list[Finding]:
        if self._stream is not None:
            self._stream.synchronize()
        if not internals.has_values(self.rows):
            return []
        return [
            (place, nan, posinf, neginf, reference.LAST_INDEX - first)
            for place, (nan, posinf, neginf, first) in zip(
                self.places, self.rows.tolist(), strict=True
            )
            if first
        ]


Findings = list[Finding] | Rows


def scan_natively(tensors: Sequence[Any], effects: Effects = LOOK_ONLY) -> Findings:
    """Scan tensors of one device. Raises `Unreadable`, having done nothing, if any is unfit."""
    kernels = gateway.kernels_for(tensors[0])
    found_inf, inv_scale, fill, policy = effects
    if kernels.on_host:
        found = kernels.run("scan", None, tensors, inv_scale, fill, None, None, None)
        if found and found_inf is not None:
            found_inf.fill_(1.0)
        if found and policy is not None:
            count = sum(sum(finding[1:4]) for finding in found)
            settle(policy, [count] + [0] * (len(REASONS) - 1), _never_raises)
        return found
    rows = torch.zeros((len(tensors), 4), dtype=torch.int64, device=tensors[0].device)
    kernels.run("scan", policy, tensors, inv_scale, fill, rows, found_inf, None)
    return Rows(rows, range(len(tensors)))


def scan(tensors: Sequence[Tensor], effects: Effects = LOOK_ONLY) -> list[Findings]:
    """Scan dense tensors of any devices."""
    results: list[Findings] = []
    for device, places in by_device(tensors).items():
        local = effects
        if effects.inv_scale is not None:
            local = local._replace(inv_scale=effects.inv_scale.to(device))
        if effects.found_inf is not None and effects.found_inf.device != device:
            local = local._replace(found_inf=torch.zeros(1, dtype=torch.float32, device=device))
        results += _scan_device(tensors, places, local)
        if effects.found_inf is not None and local.found_inf is not effects.found_inf:
            raise_flag(effects.found_inf, local.found_inf != 0)  # type: ignore[arg-type]
    return results


def read(results: Sequence[Findings]) -> list[Finding]:
    return sorted(
        finding
        for result in results
        for finding in (result.read() if isinstance(result, Rows) else result)
    )


def by_device(tensors: Sequence[Tensor]) -> dict[torch.device, list[int]]:
    places: dict[torch.device, list[int]] = {}
    for place, tensor in enumerate(tensors):
        places.setdefault(tensor.device, []).append(place)
    return places


def raise_flag(found_inf: Tensor, bad: Tensor) -> None:
    found_inf.masked_fill_(bad.reshape(()).to(found_inf.device), 1.0)


def count_filled(policy: Policy, rows: Tensor) -> None:
    settle_tensor(policy, counts_of(NONFINITE_INPUT, rows[..., :3].sum()), _never_raises)


def _scan_device(tensors: Sequence[Tensor], places: list[int], effects: Effects) -> list[Findings]:
    try:
        found = scan_natively([tensors[place] for place in places], effects)
    except gateway.Unreadable:
        if len(places) == 1:
            return [Rows(_scan_by_reference(tensors[places[0]], effects)[None], places)]
        # Halving keeps the tensors that the kernels can read together.
        half = len(places) // 2
        return _scan_device(tensors, places[:half], effects) + _scan_device(
            tensors, places[half:], effects
        )
    if isinstance(found, Rows):
        found.places = places
        return [found]
    return [[(places[at], nan, posinf, neginf, first) for at, nan, posinf, neginf, first in found]]


def _scan_by_reference(tensor: Tensor, effects: Effects) -> Tensor:
    if effects.inv_scale is not None and reference.has_floats(tensor):
        reference.scale_(tensor, effects.inv_scale)
    row = reference.findings(tensor)
    if effects.found_inf is not None:
        raise_flag(effects.found_inf, row[3] != 0)
    if effects.fill is not None and reference.has_floats(tensor):
        reference.fill_(tensor, effects.fill)
    if effects.policy is not None and not tensor.is_meta:
        count_filled(effects.policy, row)
    return row


def _never_raises() -> Any:
    raise AssertionError("a scan fills only in the mode that neither raises nor warns")
