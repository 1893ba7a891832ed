"""What each rank found in a step, and the one decision that all ranks draw from it."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from numguard.optimizer_state.names import listing


class Flag(enum.IntEnum):
    """The columns of the table of findings."""

    LOSS = 0
    GRADIENT = 1
    BUFFER = 2
    IDLE = 3  # an optimizer has no gradient at all
    HEADROOM = 4  # there is a loss scale, and it can still come down
    STATE = 5  # a parameter or optimizer state is not finite after the step
    DEFERRED = 6  # an op with on_bad="defer" has met a fault


class Decision(NamedTuple):
    """Python bools, or 0-dim bool tensors when the decision stays on the device."""

    skip: Any
    back_off: Any
    routine: Any  # only the loss scale was too high, which is how a scaler finds its level
    roll_back: Any

    @classmethod
    def from_flags(cls, raised: Any) -> Decision:
        # `^ True` is a "not" that means the same for bools and for tensors.
        beyond_scaling = raised[Flag.LOSS] | raised[Flag.BUFFER] | raised[Flag.IDLE]
        for flag in raised[Flag.DEFERRED :]:  # a result that was pickled in format 1 has none
            beyond_scaling = beyond_scaling | flag
        skip = beyond_scaling | raised[Flag.GRADIENT]
        back_off = raised[Flag.GRADIENT] & (raised[Flag.LOSS] ^ True)
        routine = back_off & raised[Flag.HEADROOM] & (beyond_scaling ^ True)
        return cls(skip, back_off, routine, roll_back=skip ^ routine)


class Verdict:
    """A table of flags with one row a rank. Each rank fills in its own, then they `share()`."""

    def __init__(self, device: torch.device, group: dist.ProcessGroup | None) -> None:
        self._group = group
        self.distributed = dist.is_available() and dist.is_initialized()
        self.distributed = self.distributed and dist.get_world_size(group) > 1
        self._ranks = [0]
        self.rank = 0
        if self.distributed:
            self._ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
            self.rank = dist.get_rank()
            if device.type == "cpu" and dist.get_backend(group) == "nccl":  # offloaded parameters
                device = torch.device("cuda", torch.cuda.current_device())
        self._table = torch.zeros((len(self._ranks), len(Flag)), dtype=torch.float32, device=device)
        self._own_row = self._table[self._ranks.index(self.rank)]
        self._copied: torch.cuda.Event | None = None
        self._rows: list[list[float]] | None = None

    def flag(self, flag: Flag) -> Tensor:
        """This rank's 0-dim cell, which can serve as a `found_inf`."""
        return self._own_row[flag]

    def raise_if(self, flag: Flag, condition: Tensor) -> None:
        cell = self.flag(flag)
        cell.masked_fill_(condition.reshape(()).to(cell.device), 1.0)

    def share(self) -> None:
        """The step's one collective."""
        if self.distributed:
            dist.all_reduce(self._table, dist.ReduceOp.MAX, self._group)

    def decide_on_device(self) -> Decision:
        """Decide without waiting, and start the copy that a later `decide()` will read."""
        decision = Decision.from_flags(self._table.any(0).unbind())
        if self._table.is_cuda:
            stream = torch.cuda.current_stream(self._table.device)
            on_host = torch.empty_like(self._table, device="cpu", pin_memory=True)
            self._table = on_host.copy_(self._table, non_blocking=True)
            self._copied = stream.record_event()
        return decision

    def decide(self) -> Decision:
        """Decide on the host, which waits for the checks."""
        return Decision.from_flags([any(column) for column in zip(*self._read(), strict=True)])

    def ranks_with(self, flag: Flag) -> list[int]:
        return [rank for rank, row in zip(self._ranks, self._read(), strict=True) if row[flag]]

    def where(self, flag: Flag) -> str:
        """` on rank 3`, to follow a statement of the fault; empty in a single process."""
        ranks = self.ranks_with(flag)
        if not self.distributed:
            return ""
        if len(ranks) == len(self._ranks):
            return " on all ranks"
        return f" on rank{'s' * (len(ranks) > 1)} {listing([str(rank) for rank in ranks])}"

    def _read(self) -> list[list[float]]:
        if self._rows is None:
            if self._copied is not None:
                self._copied.synchronize()
            self._rows = self._table.tolist()
        return self._rows
