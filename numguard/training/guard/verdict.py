"""What each rank found in a step, and the one decision that all ranks draw from it."""

from __future__ import annotations

import enum
import operator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from numguard._text import listing


class Flag(enum.IntEnum):
    """The columns of the table of findings, as in csrc/core/step.h. New ones go last."""

    LOSS = 0
    GRADIENT = 1
    BUFFER = 2
    IDLE = 3  # an optimizer has no gradient at all
    HEADROOM = 4  # there is a loss scale, and it can still come down
    STATE = 5  # a parameter or optimizer state is not finite after the step
    DEFERRED = 6  # an op with on_bad="defer" has met a fault
    PERSISTENT = 7  # so many steps in a row were skipped that the loss scale is a suspect
    LOSS_SPIKE = 8
    NORM_SPIKE = 9
    HUGE = 14  # a gradient is finite, but would overflow in its optimizer
    REPLAY = 15  # the step's batch only stands in for a bad one, which is being replayed
    LOSS_EXCUSED = 16  # a bad loss is no reason to skip, if gradients and buffers are sound
    ALONE = 17  # the rank cannot ask the others, which may hold replicas of its weights


class Measure(enum.IntEnum):
    """Further columns, which bring numbers to the host and to all ranks along with the flags."""

    SCALE = 10  # the loss scale that this step's gradients carried
    LOSS_LEVEL = enum.auto()
    NORM_LEVEL = enum.auto()
    ZEROED_ROWS = enum.auto()


_COLUMNS = len(Flag) + len(Measure)
_CAUSES = {
    Flag.IDLE: "missing_gradient",
    Flag.DEFERRED: "deferred",
    Flag.LOSS: "loss",
    Flag.BUFFER: "buffer",
    Flag.GRADIENT: "gradient",
    Flag.HUGE: "gradient",
    Flag.STATE: "state",
    Flag.LOSS_SPIKE: "spike",
    Flag.NORM_SPIKE: "spike",
    Flag.REPLAY: "replay",
}
_OWN = Flag.LOSS, Flag.BUFFER, Flag.REPLAY, Flag.LOSS_SPIKE, Flag.NORM_SPIKE
_causes_in = operator.itemgetter(*_CAUSES)


class Alone(enum.Enum):
    """In place of a process group, for a rank that cannot count on others to ask with it."""

    ALONE = enum.auto()


Company = dist.ProcessGroup | Alone | None  # the ranks that skip together; None is all of them


class Decision(NamedTuple):
    """Python bools, or 0-dim tensors on a device, where a kernel leaves only what is needed."""

    skip: Any
    back_off: Any = None
    lowers_scale: Any = None  # it backs off, and is not at its minimum
    routine: Any = None  # only the loss scale was too high, which is how a scaler finds its level
    roll_back: Any = None

    @classmethod
    def from_flags(cls, raised: Any) -> Decision:
        # `^ True` is a "not" that means the same for bools and for tensors.
        own_loss, own_buffer = (raised[each] & raised[Flag.ALONE] for each in _OWN[:2])
        raised = _shared(raised)
        bad_loss, is_void = _counts_loss(raised), raised[Flag.REPLAY] | raised[Flag.STATE]
        beyond_scaling = bad_loss | is_void | raised[Flag.BUFFER] | raised[Flag.IDLE]
        beyond_scaling = beyond_scaling | raised[Flag.DEFERRED]
        spike = raised[Flag.LOSS_SPIKE] | raised[Flag.NORM_SPIKE]
        skip = beyond_scaling | raised[Flag.GRADIENT] | raised[Flag.HUGE] | spike
        back_off = raised[Flag.GRADIENT] & ((bad_loss ^ True) | raised[Flag.PERSISTENT])
        back_off = back_off & (is_void ^ True)
        lowers_scale = back_off & raised[Flag.HEADROOM]
        routine = lowers_scale & (beyond_scaling ^ True)
        return cls(
            skip, back_off, lowers_scale, routine, (skip ^ routine) | (skip & own_loss) | own_buffer
        )


def _shared(raised: Any) -> list[Any]:
    """A rank that decides alone goes by what its replicas know too."""
    is_asking = raised[Flag.ALONE] ^ True
    return [each & is_asking if at in _OWN else each for at, each in enumerate(raised)]


def _counts_loss(raised: Any) -> Any:
    others = raised[Flag.GRADIENT] | raised[Flag.HUGE] | raised[Flag.BUFFER]
    return raised[Flag.LOSS] & (others | (raised[Flag.LOSS_EXCUSED] ^ True))


_GO_AHEAD = Decision.from_flags([False] * _COLUMNS)


def has_other_ranks(group: dist.ProcessGroup | None = None) -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1


def decides_together(company: Company) -> bool:
    return company is not Alone.ALONE and has_other_ranks(company)


def reachable_device(preferred: torch.device, backends: str) -> torch.device:
    """A device that a group with `backends`, such as "cpu:gloo,cuda:nccl", can reduce on.

    Parameters may be offloaded to the CPU, where NCCL does not reach under any of its names.
    """
    kinds = [pair.partition(":")[0] for pair in backends.split(",")]
    return preferred if preferred.type in kinds else torch.device(kinds[0])


class Verdict:
    """A table of flags with one row a rank. Each rank fills in its own, then they `share()`."""

    _decision: Decision | None = None

    def __init__(self, device: torch.device, company: Company) -> None:
        self._group = group = None if isinstance(company, Alone) else company
        self.distributed = decides_together(company)
        self._ranks = [0]
        self.rank = 0
        if self.distributed:
            self._ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
            self.rank = dist.get_rank()
            device = reachable_device(device, dist.get_backend_config(group))
        self.device = device
        self.place = self._ranks.index(self.rank), len(self._ranks)
        self._table: Any = None
        self._copied: torch.cuda.Event | None = None
        self._rows: list[list[float]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_ranks": self._ranks, "rank": self.rank, "_rows": self._read()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A stored verdict can only be read. The columns that it lacks were not raised."""
        self._ranks, self.rank = state["_ranks"], state["rank"]
        self._rows = [row + [0.0] * (_COLUMNS - len(row)) for row in state["_rows"]]
        self.distributed = len(self._ranks) > 1

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Verdict:
        verdict = cls.__new__(cls)
        verdict.__setstate__(state)
        return verdict

    def lie_in(self, memory: Tensor) -> None:
        """Take the start of a flat tensor, which a kernel has filled in, for the table."""
        self._table = memory.as_strided((len(self._ranks), _COLUMNS), (_COLUMNS, 1))

    def flag(self, flag: Flag | Measure) -> Tensor:
        """This rank's 0-dim cell, which can serve as a `found_inf`."""
        return self._whole()[self.place[0], flag]

    def raise_if(self, flag: Flag, condition: Tensor) -> None:
        cell = self.flag(flag)
        cell.masked_fill_(condition.reshape(()).to(cell.device), 1.0)

    def share(self) -> None:
        """The step's one collective. Other ranks' rows are zero, so a sum gathers them."""
        if self.distributed:
            dist.all_reduce(self._whole(), dist.ReduceOp.SUM, self._group)

    def ask(self, is_so: bool) -> list[int]:
        """A collective. Returns the ranks on which it is so, which then have `Flag.STATE`."""
        self.flag(Flag.STATE).fill_(is_so)
        self.share()
        return self.ranks_with(Flag.STATE)

    def decide_on_device(self) -> Decision:
        """Decide without waiting."""
        decision = Decision.from_flags(self._table.any(0).unbind())
        self.start_reading()
        return decision

    @property
    def is_read(self) -> bool:
        return self._rows is not None

    def rolls_back_on_device(self) -> Tensor:
        """After `start_reading`. This copy is queued behind the one to pinned memory."""
        table = self._table.to(self.device, non_blocking=True)
        return Decision.from_flags(table.any(0).unbind()).roll_back

    def start_reading(self) -> None:
        """Start the copy that a later `decide()` will read."""
        if self._table.is_cuda:
            stream = torch.cuda.current_stream(self._table.device)
            on_host = torch.empty_like(self._table, device="cpu", pin_memory=True)
            self._table = on_host.copy_(self._table, non_blocking=True)
            self._copied = stream.record_event()

    def decide(self) -> Decision:
        """Decide on the host, which waits for the checks."""
        if self._decision is None:
            raised = self._raised()
            self._decision = Decision.from_flags(raised) if any(_causes_in(raised)) else _GO_AHEAD
        return self._decision

    def faults(self) -> list[Flag]:
        """The findings on any rank that call for a skip, in the order of `cause`."""
        raised = self._raised()
        raised[Flag.LOSS] = _counts_loss(raised)
        return [flag for flag in _CAUSES if raised[flag]]

    def cause(self) -> str | None:
        """Why the step is skipped. Of several findings, the one that tends to explain the rest."""
        if not self.decide().skip:
            return None
        if self.decide().routine:
            return "overflow"
        return _CAUSES[self.faults()[0]]

    def fault(self) -> str | None:
        """As `cause`, but a bad loss is named even if the scale came down for it."""
        cause = self.cause()
        return "loss" if cause == "overflow" and self.ranks_with(Flag.LOSS) else cause

    def largest(self, measure: Measure) -> float:
        return max(row[measure] for row in self._read())

    def smallest(self, measure: Measure) -> float:
        return min(row[measure] for row in self._read())

    def own(self, column: Flag | Measure) -> float:
        return self._read()[self.place[0]][column]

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

    def _raised(self) -> list[bool]:
        return list(map(any, zip(*self._read(), strict=True)))

    def _whole(self) -> Tensor:
        if self._table is None:
            shape = len(self._ranks), _COLUMNS
            self._table = torch.zeros(shape, dtype=torch.float32, device=self.device)
        return self._table

    def _read(self) -> list[list[float]]:
        if self._rows is None:
            if self._copied is not None:
                self._copied.synchronize()
            self._rows = self._whole().tolist()
        return self._rows
