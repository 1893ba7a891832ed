"""`numguard run --fast`: a check at each optimizer step, and a trace from the first bad one on."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from numguard._text import counted
from numguard._torch import for_training as internals
from numguard._torch import seams, trials
from numguard.cli.running.batches import Batch, RecentBatches
from numguard.ops.finite.check import all_finite
from numguard.optimizer_state.parameters import parameters_of
from numguard.tracing.origin import Origin
from numguard.training.replay.generators import Generators, States, within_reach
from numguard.training.replay.items import KeptItem

_MOST_LOSSES = 1024
_PATIENCE = 8
_uncompiled = internals.never_compiled_method


class FastRun:
    """It checks from the moment that it is made.

    Args:
        begin_tracing: is called once, with the number of good steps.
        give_up: is called if tracing has nothing more to show.
    """

    def __init__(self, begin_tracing: Callable[[int], None], give_up: Callable[[], None]) -> None:
        self._begin_tracing, self._give_up = begin_tracing, give_up
        self.good_steps = 0
        self.finding = ""  # about the first bad step, for when the trace finds no harm
        self._pid, self._is_paused = os.getpid(), False
        self._is_tracing = self._is_replay = self._has_failed = False
        self._losses: list[Tensor] = []
        self._unscaled: list[Tensor] = []  # what the next backward pass starts from
        self._holds_scaled_gradients = False
        self._in_scaler = False
        self._order: list[int] = []  # the ids of the optimizers, as they first stepped
        self._latest = 0
        self._hidden: list[tuple[Tensor, Tensor]] = []
        self._bad_optimizer: Optimizer | None = None
        self._steps_since_bad = 0  # of that optimizer
        self._steps_to_hide = 0  # after the last batch that is handed out again
        self._remark = ""
        self._batches = RecentBatches()
        self._generators = Generators()
        self._at_start = self._generators.save()
        self._at_last_step: States | None = None
        self._seams = contextlib.ExitStack()
        self._seams.enter_context(
            trials.if_alive(seams.backward_passes, _uncompiled(self._backward))
        )
        self._seams.enter_context(trials.if_alive(seams.batches, _uncompiled(self._next_batch)))
        self._seams.enter_context(seams.wrapped(GradScaler, "step", _uncompiled(self._scaler_step)))
        self._seams.enter_context(seams.wrapped(GradScaler, "scale", _uncompiled(self._scale)))
        for register, hook in (
            (register_optimizer_step_pre_hook, self._before_step),
            (register_optimizer_step_post_hook, self._after_step),
        ):
            self._seams.callback(register(_uncompiled(hook, recursive=True)).remove)

    def pause(self, is_paused: bool = True) -> None:
        self._is_paused = is_paused

    def close(self) -> None:
        """Not inside a step, where torch is going through the hooks, nor inside a trace."""
        self._seams.close()

    @property
    def _is_active(self) -> bool:
        """A forked child has its own, if it is not a loader's worker."""
        return not self._is_paused and os.getpid() == self._pid

    def end_script(self, can_run_again: bool) -> bool:
        """Check what no step has. Returns whether the script is to run again, now traced."""
        if self._is_replay and self._batches.to_repeat:
            self.finding = self._too_late()
        if self.finding or all_finite(self._losses):
            return False
        if self._order or not can_run_again:
            self.finding = self._too_late()
            return False
        self.finding = "a loss was not finite, but the eager replay of the script was clean"
        self._generators.restore(self._at_start)
        self._trace()
        return True

    def end_early(self, has_failed: bool) -> None:
        """The script has raised, or called `sys.exit`."""
        self._has_failed = has_failed and not self.finding
        with contextlib.suppress(RuntimeError):  # the GPU may be dead
            self.end_script(can_run_again=False)
        if has_failed and self._steps_to_hide:  # as when another rank has found the origin
            self.finding = f"{self._bad_step} was bad, and the script failed during its replay"

    def dated(self, origin: Origin) -> Origin:
        """The steps of a replay changed no weight, so they do not count."""
        return dataclasses.replace(origin, step=self.good_steps) if self._is_replay else origin

    def unseen(self) -> list[str]:
        checked = f"checked {counted(self.good_steps, 'optimizer step')} untraced"
        is_unexplained = self._has_failed and not self.finding
        return [checked] + [f"to trace the script's failure, {self._advice()}"] * is_unexplained

    @property
    def _bad_step(self) -> str:
        return f"step {self.good_steps + 1:,}"

    def _too_late(self) -> str:
        return f"{self._bad_step} was bad, but the script ended: {self._advice()}"

    def _advice(self, earlier: int = 0) -> str:
        return f"run it with --start {max(self.good_steps - earlier, 0)} in place of --fast"

    def _backward(self, run: Any, roots: Any, create_graph: bool, accumulates: bool) -> Any:
        if self._is_active and not self.finding and not internals.is_in_backward():
            self._holds_scaled_gradients |= create_graph
            roots, self._unscaled = self._unscaled or roots, []
            if accumulates:
                tensors = (each for each in roots if isinstance(each, Tensor))
                self._losses += [each.detach() for each in tensors if each.numel() == 1]
                self._batches.end_pass()
            if len(self._losses) > _MOST_LOSSES:
                self._losses = [1 / all_finite(self._losses).float()]
        return run()

    def _next_batch(self, run: Callable[[], Any], iterator: Any) -> Any:
        dataset = seams.dataset_of(iterator)
        if not self._is_active or self.finding:
            if not self._is_active or (again := self._batches.again(dataset)) is None:
                return run()
            self._trace(is_replay=True)
            self._generators.restore(again.generators)
            return again.item.as_it_was()
        try:
            item = run()
        except StopIteration:
            self._batches.end_loader(dataset)
            raise
        self._batches.note(Batch(dataset, KeptItem(item), self._generators.save()))
        return item

    def _scale(self, run: Callable[[], Any], scaler: GradScaler, *given: Any) -> Any:
        """The product may overflow, which is the scale's fault and not the loss's."""
        if self._is_active and given and isinstance(given[0], Tensor):
            self._unscaled = [given[0].detach()]
        return run()

    def _scaler_step(self, run: Callable[[], Any], scaler: GradScaler, *given: Any) -> Any:
        """An overflow is routine, until the scale has fallen so far that it cannot be one."""
        if not (self._is_active and scaler.is_enabled() and given):
            return run()
        losses = [] if self._holds_scaled_gradients else self._losses
        if not self.finding and (not all_finite(losses) or scaler.get_scale() < 1):
            self._meet_bad_step(given[0])
        self._losses, self._in_scaler = [], True
        try:
            result = run()
        finally:
            self._in_scaler = False
        self._end_step(given[0])  # also if the scaler has skipped it
        return result

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if not self._is_active or seams.in_inner_step():
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._check(optimizer)
            return None

        def checked() -> Any:
            loss = closure()
            self._check(optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": checked}
        return (args[0], checked, *args[2:]), kwargs

    def _check(self, optimizer: Optimizer) -> None:
        """A step that is not to change the weights is shown no gradients."""
        parameters = parameters_of(optimizer)
        gradients = [each.grad for each in parameters]
        if not self.finding and not self._in_scaler:
            is_scaled = getattr(optimizer, "grad_scale", None) is not None
            losses, self._losses = self._losses, []
            if not all_finite(losses if is_scaled else losses + gradients):
                self._meet_bad_step(optimizer)
        if self.finding and (self._steps_to_hide or not self._is_tracing):
            for parameter, gradient in zip(parameters, gradients, strict=True):
                if gradient is not None:
                    self._hidden.append((parameter, gradient))
                    parameter.grad = None

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._is_active or seams.in_inner_step():
            return
        hidden, self._hidden = self._hidden, []
        for parameter, gradient in hidden:
            parameter.grad = gradient.detach().zero_()
        self.good_steps += not self.finding
        if not self._in_scaler:
            self._end_step(optimizer)

    def _end_step(self, optimizer: Optimizer) -> None:
        if id(optimizer) not in self._order:
            self._order.append(id(optimizer))
            frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
            own = [each for frame in frames for each in within_reach(frame, None).values()]
            self._generators = Generators({str(id(each)): each for each in own})
        # One that steps twice in a row has outlived those that came after it.
        is_last, self._latest = id(optimizer) in (self._order[-1], self._latest), id(optimizer)
        if not self.finding:
            self._holds_scaled_gradients = False
            if is_last:
                self._batches.end_step()
                self._at_last_step = self._generators.save()
        elif self._is_tracing:
            self._count_down(optimizer)
        else:
            self._steps_since_bad += optimizer is self._bad_optimizer
            # After a few more steps, no loader is going to be asked for a batch.
            if (is_last and not self._batches.to_repeat) or self._steps_since_bad > _PATIENCE:
                self._trace_on()

    def _meet_bad_step(self, optimizer: Optimizer) -> None:
        self._bad_optimizer, step = optimizer, self._bad_step
        self.finding = self._too_late()
        if not all_finite([each.detach() for each in parameters_of(optimizer)]):
            self.finding = f"the weights were bad before {step}: {self._advice(len(self._order))}"
            self._give_up()
        if not self._batches.repeat():
            self._remark = ", and its batch was changed in place, so it was not replayed"

    def _trace_on(self) -> None:
        """With no batch to hand out, the same random numbers are the best chance of the fault."""
        if self._at_last_step is not None:
            self._generators.restore(self._at_last_step)
        self._batches.to_repeat = []
        self._trace()

    def _trace(self, is_replay: bool = False) -> None:
        if self._is_tracing:
            return
        self._is_tracing, self._is_replay = True, is_replay
        if self._bad_optimizer is not None:
            self._steps_to_hide = 2 if is_replay else 0
            outcome = "its eager replay was clean" if is_replay else "the fault did not recur"
            self.finding = f"{self._bad_step} was bad{self._remark}, but {outcome}"
        self._begin_tracing(self.good_steps)

    def _count_down(self, optimizer: Optimizer) -> None:
        if self._steps_to_hide and not self._batches.to_repeat and optimizer is self._bad_optimizer:
            self._steps_to_hide -= 1
            if not self._steps_to_hide:
                self._give_up()
