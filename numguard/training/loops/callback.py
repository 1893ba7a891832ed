"""What the callbacks for Lightning and Hugging Face share."""

from __future__ import annotations

import contextlib
import functools
import os
import types
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from numguard import ledger
from numguard._torch import seams
from numguard._torch.for_training import never_compiled
from numguard.training.guard.closures import Invocation
from numguard.training.guard.options import kept_for_later
from numguard.training.guard.result import StepResult
from numguard.training.guard.step_guard import StepGuard
from numguard.training.loops.losses import LossObserver
from numguard.training.replay import generators, watch
from numguard.training.replay.replayer import Settings


class TrainerGuard:
    """Builds a guard when training starts, gives it each step's loss, and runs its replays.

    No hook of a trainer can cancel a step. So a callback takes over the methods that can, on the
    trainer's own objects and until `_release`.
    """

    def __init__(
        self, dump: str | os.PathLike[str] | None, limit: int, guard_options: dict[str, Any]
    ) -> None:
        self._folder, self._limit = watch.checked_options(dump, limit), limit
        self._guard_options = kept_for_later(guard_options)
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        running = "guard", "last_result", "_losses", "_logs", "_overrides", "_warned"
        return {key: value for key, value in vars(self).items() if key not in running}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy, as a spawning strategy makes, builds its own guard."""
        vars(self).update(state)
        self.guard: StepGuard | None = None
        self.last_result: StepResult | None = None
        self._losses: LossObserver | None = None
        self._logs: Any = None  # what is told each step's result, to drop a skipped one's logs
        self._overrides = contextlib.ExitStack()
        self._warned: set[str] = set()

    def _override(self, owner: object, method: str, replacement: Any) -> None:
        self._overrides.enter_context(seams.replaced(owner, method, replacement))

    def _stand_behind(self, optimizer: Optimizer, take: Callable[..., Any]) -> None:
        """Calls `take(plain step, its arguments)` for each step but the guard's own."""
        plain, guard = optimizer.step, self.guard
        assert guard is not None

        @functools.wraps(plain)  # a scheduler looks for its own mark there
        def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            is_over = self.guard is not guard or self._losses is None
            if is_over or guard.parts.is_applying:
                return plain(*args, **kwargs)
            return take(plain, *args, **kwargs)

        self._override(optimizer, "step", types.MethodType(step, optimizer))

    def _warn_unguarded(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            ledger.warn(f"{reason}, which GuardCallback cannot guard. Training goes on unguarded.")

    def _start_guard(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        counters: dict[str, Any] | None,
        drivers: Sequence[object],
        **options: Any,
    ) -> StepGuard:
        """A replay puts back the attributes of `drivers`, such as the trainer."""
        self._stop_guard()
        self.guard = None  # the old one must be gone before the new one claims the scaler
        options = {"lenient": True, **self._guard_options, **options}
        self.guard = guard = StepGuard(model, optimizers, **options)
        if counters:
            guard.load_state_dict(counters)
        self._losses = LossObserver(optimizers)
        guard.parts.observers.append(self._losses)
        own = generators.within_reach(None, model)
        guard.replayer.begin_loop(Settings(self._folder, self._limit, own, drivers))
        return guard

    @never_compiled
    def _guarded_step(
        self,
        optimizer: Optimizer,
        call: Invocation | None = None,
        clip: Callable[[], object] | None = None,
    ) -> Any:
        """Returns what the optimizer's `step` does."""
        guard, losses, call = self.guard, self._losses, call or Invocation((), {})
        assert guard is not None and losses is not None
        result = guard.carry_out(call, optimizer, lambda _: losses.take(optimizer), clip)
        if not guard.replaying:
            self.last_result = result
            self._logs.after_step(result)
        return call.returned

    def _replay_bad_step(self, is_last: bool) -> None:
        """If there was one. With `is_last`, it waits for a deferred verdict."""
        assert self.guard is not None
        if is_last:
            self.guard.flush()
        with contextlib.closing(self.guard.replayer.replays(is_last)) as replays:
            for batch, turn in replays:
                assert turn.run is not None
                turn.run(batch, self.guard.replayer.is_step_due)

    def _stop_guard(self) -> None:
        if self.guard is not None and self._losses is not None:
            self._losses.close()
            self._losses = None
            self.guard.replayer.end_loop()

    def _release(self) -> None:
        self._stop_guard()
        self._overrides.close()
