"""numguard for Hugging Face: `Trainer(callbacks=[GuardCallback()])`."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from numguard._torch import for_training as internals
from numguard._torch import seams
from numguard.training.guard.step_guard import StepGuard
from numguard.training.loops.callback import TrainerGuard
from numguard.training.loops.layerwise import Layerwise
from numguard.training.loops.trainer_loss import TrainerLoss
from numguard.training.replay import generators

try:
    from transformers import Trainer, TrainerCallback
    from transformers.trainer_callback import ExportableState
except ImportError as error:
    raise ImportError(
        "numguard.huggingface needs transformers: pip install transformers accelerate"
    ) from error

__all__ = ["GuardCallback"]

_STEPS_BY_ITSELF = "DEEPSPEED", "MEGATRON_LM", "XLA"


class GuardCallback(TrainerGuard, TrainerCallback, ExportableState):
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
        super().__init__(dump, limit, guard_options)

    def state(self) -> dict[str, Any]:
        """For `trainer_state.json`."""
        options = {key: each for key, each in self._guard_options.items() if key != "process_group"}
        folder = self._folder and str(self._folder)
        stored = self.guard and self.guard.state_dict()
        args = {"dump": folder, "limit": self._limit, **options}
        return {"args": args, "attributes": {}, "guard": stored}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = _calling_trainer()
        self._release()
        saved = state.stateful_callbacks.setdefault(type(self).__name__, {})
        if name := _own_way(trainer):
            self._warn_unguarded(f"{name} steps in its own way")
            return
        counters = saved.get("guard") if state.global_step and isinstance(saved, dict) else None
        optimizer, options = trainer.optimizer, {}
        layers = getattr(internals.innermost(optimizer), "optimizer_dict", None)
        if layers and all(isinstance(each, Tensor) for each in layers):
            # By the time of the guard's step, good gradients have been used and are gone.
            optimizer, options = Layerwise(layers), {"allow_idle": True, "check_loss": False}
        guard = self._start_guard(trainer.model, [optimizer], counters, [trainer, state], **options)
        if isinstance(optimizer, Layerwise):
            self._overrides.enter_context(optimizer.checks(lambda: guard.replaying))
        self._logs = TrainerLoss(trainer)
        self._overrides.enter_context(self._logs.seam())
        note = functools.partial(self._training_step, guard, trainer, trainer.training_step)
        self._override(trainer, "training_step", note)
        self._stand_behind(trainer.optimizer, self._step)
        self._override(trainer, "log", functools.partial(_log, guard, trainer.log))

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._release()

    def _training_step(
        self,
        guard: StepGuard,
        trainer: Any,
        plain: Callable[..., Tensor],
        model: nn.Module,
        inputs: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        def prepare(run: Callable[[], Any], *_: Any) -> Any:
            """A trainer may draw its real batch here, as TRL's do from their rollouts."""
            return guard.replayer.fetch(trainer, run)

        def learn(batch: Any) -> Tensor:
            with seams.wrapped(trainer, "_prepare_inputs", prepare):
                return plain(model, batch, *args, **kwargs)

        def again(batch: Any, is_step_due: bool) -> None:
            with contextlib.nullcontext() if is_step_due else trainer.accelerator.no_sync(model):
                learn(batch)
            if is_step_due:
                self._end_step()

        guard.replayer.note(inputs, again)
        guard.parts.buffers.begin_step()
        return learn(inputs)

    def _step(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        assert self.guard is not None
        (optimizer,) = self.guard.optimizers
        if isinstance(optimizer, Layerwise):
            plain(*args, **kwargs)  # it moves nothing, but a scheduler looks for the call
        self._end_step()
        self._replay_bad_step(is_last=True)

    def _end_step(self) -> None:
        assert self.guard is not None
        (optimizer,) = self.guard.optimizers
        if isinstance(optimizer, Layerwise):
            optimizer.show_bad_gradient()
        self._guarded_step(optimizer)


def _own_way(trainer: Any) -> str | None:
    """The name of what moves the weights where no `optimizer.step` can be held back."""
    if (kind := trainer.accelerator.distributed_type.name) in _STEPS_BY_ITSELF:
        return str(kind)
    optimizer = internals.innermost(trainer.optimizer)
    return type(optimizer).__name__ if hasattr(optimizer, "fused_backward") else None  # LOMO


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
