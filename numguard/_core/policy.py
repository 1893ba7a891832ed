"""`on_bad`: reading it, and acting on what a kernel or the reference found."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import torch

from numguard import ledger
from numguard._core import gateway
from numguard.errors import NumguardError
from numguard.ledger import Counts, Policy
from numguard.reasons import REASONS

MATH_MODES = ("fill", "warn", "raise")


def choose(op: str, on_bad: str, name: str | None, modes: tuple[str, ...] = MATH_MODES) -> Policy:
    """The policy of one call. Every way of repairing quietly is the mode "fill"."""
    if on_bad not in modes:
        raise ValueError(
            f"{op}: on_bad must be one of {', '.join(map(repr, modes))}, not {on_bad!r}"
        )
    if name is not None and not isinstance(name, str):
        raise TypeError(f"{op}: name must be a string, not {type(name).__name__}")
    if ledger.is_strict():
        on_bad = "raise"
    return Policy(op, name or op, on_bad if on_bad in ("raise", "warn") else "fill")


def settle(policy: Policy, counts: Counts, explain: Callable[[], NumguardError]) -> None:
    """Raise, warn or count, for a call that met faults."""
    if ledger.switches.muted:
        return
    if policy.mode == "raise":
        raise explain() from None  # not from the `Unreadable` that may have led here
    ledger.record(policy, counts)
    if policy.mode == "warn":
        ledger.warn(str(explain()))


def settle_codes(policy: Policy, codes: torch.Tensor, explain: Callable[[], NumguardError]) -> None:
    """`settle` for the reference's code of each element."""
    counts = torch.stack([(codes == code + 1).sum() for code in range(len(REASONS))])
    settle_tensor(policy, counts, explain)


def settle_tensor(
    policy: Policy, counts: torch.Tensor, explain: Callable[[], NumguardError]
) -> None:
    """`settle` for counts in a tensor. It waits for a device only to raise or warn."""
    if policy.mode == "fill":
        with contextlib.suppress(gateway.Unreadable):
            if not (kernels := gateway.kernels_for(counts)).on_host:
                kernels.run("add_counts", policy, counts)
                return
        if not counts.is_cpu:
            if not ledger.switches.muted:
                ledger.record_later(policy, counts)
            return
    gateway.refuse_capture(policy, counts.device)
    if any(numbers := counts.tolist()):
        settle(policy, numbers, explain)


def counts_of(code: int, count: torch.Tensor) -> torch.Tensor:
    """The counts of a call with one reason."""
    return torch.nn.functional.pad(count.reshape(1).long(), (code - 1, len(REASONS) - code))
