"""numguard for Hugging Face: `Trainer(callbacks=[GuardCallback()])`."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from numguard._torch import seams
from numguard.training.guard.options import kept_for_later
from numguard.training.guard.result import StepResult
from numguard.training.guard.step_guard import StepGuard
from numguard.training.replay import generators, watch

try:
    from transformers import Trainer, TrainerCallback
    from transformers.trainer_callback import ExportableState
except ImportError as error:
    raise ImportError(
        "numguard.huggingface needs transformers: pip install transformers accelerate"
    ) from error

__all__ = ["GuardCallback"]

_STEPS_BY_ITSELF = "DEEPSPEED", "MEGATRON_LM", "XLA"


class _MicroBatch(NamedTuple):
    """What `training_step` was given besides its inputs."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_last: bool


class GuardCallback(TrainerCallback, ExportableState):
    """Sends every optimizer step through a `StepGuard`, and replays a bad one to name its line.

    Args:
        dump, limit: as for `StepGuard.watch`.
        guard_options: the keyword arguments of `StepGuard`, other than `scaler`.

    Attributes:
        guard: the `StepGuard`, once training has started.
        last_result: the `StepResult` of the latest step.

    Example:
        >>> from transformers import Trainer, TrainingArguments
        >>> arguments = TrainingArguments("run", report_to=[])
        >>> trainer = Trainer(nn.Linear(2, 1), arguments, callbacks=[GuardCallback(spikes=6.0)])
    """

    def __init__(
        self, *, dump: str | os.PathLike[str] | None = None, limit: int = 3, **guard_options: Any
    ) -> None:
        if "scaler" in guard_options:
            raise TypeError("the scaler is the Trainer's: choose it with fp16=True")
        self._folder, self._limit = watch.checked_options(dump, limit), limit
        self._guard_options = kept_for_later(StepGuard, guard_options)
        self.guard: StepGuard | None = None
        self.last_result: StepResult | None = None
        self._losses: list[Tensor] = []
        self._overrides = contextlib.ExitStack()

    def state(self) -> dict[str, Any]:
        """For `trainer_state.json`."""
        options = {key: each for key, each in self._guard_options.items() if key != "process_group"}
        folder = self._folder and str(self._folder)
        stored = self.guard and self.guard.state_dict()
        args = {"dump": folder, "limit": self._limit, **options}
        return {"args": args, "attributes": {}, "guard": stored}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # No event can cancel a step, or is shown a batch or a loss. So this takes over the methods
        # that can, on these instances and until training ends.
        trainer = _calling_trainer()
        if (kind := trainer.accelerator.distributed_type.name) in _STEPS_BY_ITSELF:
            raise TypeError(f"{kind} steps in its own way, which GuardCallback cannot guard")
        self._overrides.close()
        self.guard, self._losses = None, []  # the old guard must give up the scaler
        self.guard = guard = StepGuard(trainer.model, trainer.optimizer, **self._guard_options)
        saved = state.stateful_callbacks.setdefault(type(self).__name__, {})
        if state.global_step and isinstance(saved, dict) and saved.get("guard"):
            guard.load_state_dict(saved["guard"])
        own = generators.within_reach(None, trainer.model)
        guard._open_replayer().begin_loop(self._folder, self._limit, own)
        learn = functools.partial(self._learn, guard, trainer.training_step)
        for owner, name, method in (
            (trainer, "training_step", functools.partial(self._note, guard, trainer, learn)),
            (trainer.optimizer, "step", self._guarded_step(guard, trainer, learn)),
            (trainer, "log", functools.partial(_log, guard, trainer.log)),
        ):
            self._overrides.enter_context(seams.replaced(owner, name, method))

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._overrides.close()
        if self.guard is not None:
            self.guard._open_replayer().end_loop()

    def __getstate__(self) -> dict[str, Any]:
        running = dict.fromkeys(("guard", "last_result"))
        return {**vars(self), **running, "_losses": [], "_overrides": contextlib.ExitStack()}

    def _note(
        self,
        guard: StepGuard,
        trainer: Any,
        learn: Any,
        model: Any,
        inputs: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        micro_batch = _MicroBatch(model, args, kwargs, trainer.accelerator.sync_gradients)
        guard._open_replayer().note(inputs, micro_batch)
        loss: Tensor = learn(inputs, micro_batch)
        return loss

    def _learn(
        self, guard: StepGuard, training_step: Any, inputs: Any, micro_batch: _MicroBatch
    ) -> Tensor:
        guard._begin_step()
        model, args, kwargs, _ = micro_batch
        self._losses.append(training_step(model, inputs, *args, **kwargs))
        return self._losses[-1]

    def _guarded_step(self, guard: StepGuard, trainer: Any, learn: Any) -> Callable[..., None]:
        plain, accelerator = trainer.optimizer.step, trainer.accelerator

        @functools.wraps(plain)  # a scheduler looks for its own mark there
        def step(*args: Any, **kwargs: Any) -> None:
            if guard._is_applying:
                plain(*args, **kwargs)
                return
            self._step(guard)
            with contextlib.closing(guard._open_replayer().replays(waits=True)) as micro_batches:
                for inputs, each in micro_batches:
                    again(inputs, each)

        def again(inputs: Any, micro_batch: _MicroBatch) -> None:
            model, is_last = micro_batch.model, micro_batch.is_last
            with contextlib.nullcontext() if is_last else accelerator.no_sync(model):
                learn(inputs, micro_batch)
            if is_last:
                if (max_norm := trainer.args.max_grad_norm) and max_norm > 0:
                    accelerator.clip_grad_norm_(model.parameters(), max_norm)
                self._step(guard)

        return step

    def _step(self, guard: StepGuard) -> None:
        losses, self._losses = self._losses, []
        self.last_result = guard.step(losses[0] if len(losses) == 1 else losses)


def _log(guard: StepGuard, log: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
    if "loss" in logs or "train_loss" in logs:
        logs = logs | {f"numguard/{name}": value for name, value in guard.metrics().items()}
    log(logs, *args, **kwargs)


def _calling_trainer() -> Any:
    """An event is not told which `Trainer` it comes from."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if isinstance(caller := generators.locals_of(frame).get("self"), Trainer):
            return caller
    raise RuntimeError("GuardCallback works only as a callback of a transformers.Trainer")
