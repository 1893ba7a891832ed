"""numguard for Lightning: `Trainer(callbacks=[GuardCallback()])`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from numguard._torch import for_training as internals
from numguard.optimizer_state.names import without_wrappers
from numguard.optimizer_state.parameters import parameters_of
from numguard.optimizer_state.resume import (
    LoadReport,
    load_optimizer_state,
    optimizer_state_dict,
)
from numguard.optimizer_state.saved import read_saved_parameters
from numguard.training.guard.skip_log import logger
from numguard.training.guard.step import StepResult
from numguard.training.guard.step_guard import StepGuard

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.plugins.precision import MixedPrecision, Precision
    from lightning.pytorch.strategies import Strategy
except ImportError as error:
    raise ImportError("numguard.lightning needs Lightning: pip install lightning") from error

__all__ = ["GuardCallback"]


class GuardCallback(Callback):
    """Sends every optimizer step through a `StepGuard`, and resumes optimizer state by name.

    Args:
        rename, on_mismatch: as for `load_optimizer_state`, when `fit` resumes from a checkpoint.
        guard_options: the keyword arguments of `StepGuard`, other than `scaler`.

    Attributes:
        guard: the `StepGuard`, once training has started.
        last_result: the `StepResult` of the latest step.
        load_reports: a `LoadReport` for each optimizer that was resumed.
    """

    def __init__(
        self,
        *,
        rename: Mapping[str, str] | None = None,
        on_mismatch: str = "raise",
        **guard_options: Any,
    ) -> None:
        if "scaler" in guard_options:
            raise TypeError("the scaler is the Trainer's: choose it with precision or plugins")
        self.guard: StepGuard | None = None
        self.last_result: StepResult | None = None
        self.load_reports: list[LoadReport] = []
        self._guard_options = guard_options
        self._rename = rename
        self._on_mismatch = on_mismatch
        self._counters: dict[str, Any] = {}
        self._losses: list[Tensor] = []
        self._losses_used = False
        self._overrides: contextlib.ExitStack | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # No callback hook can cancel a step or reach a loaded optimizer, so this takes over the
        # three methods that can, on these instances and until teardown.
        if stage != "fit":
            return
        plugin, strategy = trainer.precision_plugin, trainer.strategy
        if type(plugin).optimizer_step not in (
            Precision.optimizer_step,
            MixedPrecision.optimizer_step,
        ):
            raise TypeError(
                f"{type(plugin).__name__} steps the optimizer in its own way, which GuardCallback "
                "cannot guard. It supports Lightning's plain and mixed precision."
            )
        self._release()
        self._overrides = overrides = contextlib.ExitStack()
        note_loss = functools.partial(self._note_loss, plugin.pre_backward)
        overrides.enter_context(_overriding(plugin, "pre_backward", note_loss))
        overrides.enter_context(_overriding(plugin, "optimizer_step", self._step))
        if _stores_plain_state(strategy):
            resume = functools.partial(self._resume, trainer)
            overrides.enter_context(_overriding(strategy, "load_optimizer_state_dict", resume))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._build_guard(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.guard is not None:
            self.guard.flush()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._release()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._release()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if not _stores_plain_state(trainer.strategy):
            return
        states = checkpoint.get("optimizer_states", [])
        for index, optimizer in enumerate(trainer.optimizers[: len(states)]):
            if _can_be_named(pl_module, optimizer):
                states[index] = optimizer_state_dict(pl_module, optimizer)

    def state_dict(self) -> dict[str, Any]:
        return self._counters if self.guard is None else self.guard.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._counters, self.guard = dict(state_dict), None

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as a spawning strategy makes, takes the counters and builds its own guard."""
        running = dict.fromkeys(("guard", "last_result", "_overrides"))
        return {**vars(self), **running, "_losses": [], "_counters": self.state_dict()}

    def _release(self) -> None:
        self._losses = []
        if self._overrides is not None:
            self._overrides.close()
            self._overrides = None

    def _build_guard(self, trainer: Trainer) -> StepGuard:
        # The old guard must be gone before the new one claims the scaler.
        self._counters, self.guard = self.state_dict(), None
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        guard = StepGuard(
            trainer.lightning_module, trainer.optimizers, scaler=scaler, **self._guard_options
        )
        if self._counters:
            guard.load_state_dict(self._counters)
        self.guard = guard
        return guard

    def _note_loss(
        self, pre_backward: Callable[..., Tensor], loss: Tensor, module: LightningModule
    ) -> Tensor:
        if self._losses_used:
            self._losses, self._losses_used = [], False
        self._losses.append(loss)
        return pre_backward(loss, module)

    def _step(
        self, optimizer: Optimizer, model: LightningModule, closure: Callable[[], Any]
    ) -> Any:
        trainer, plugin = model.trainer, model.trainer.precision_plugin
        output = closure()
        # In manual optimization one backward pass may serve several optimizers' steps.
        losses, self._losses_used = self._losses, True
        if model.automatic_optimization:
            self._losses = []
            if not losses:  # training_step returned None, which is how it asks for no step
                return output
        if self.guard is None or optimizer not in self.guard.optimizers:
            self._build_guard(trainer)
        assert self.guard is not None
        scaler = getattr(plugin, "scaler", None)
        if scaler is not None and not internals.is_fused(optimizer):
            scaler.unscale_(optimizer)  # hooks expect true gradients

        # Clipping must wait for the check: by norm it spreads one NaN to every gradient, and by
        # value it hides an infinity.
        requests: list[Callable[[], object]] = []
        clip_gradients = plugin.clip_gradients

        def request_clip(
            optimizer: Optimizer, clip_val: float = 0.0, *rest: Any, **named: Any
        ) -> None:
            if clip_val > 0:
                requests.append(lambda: clip_gradients(optimizer, clip_val, *rest, **named))

        with _overriding(plugin, "clip_gradients", request_clip):
            _run_before_step_hooks(plugin, model, optimizer)
        self.last_result = self.guard.step(
            losses[0] if len(losses) == 1 else losses,
            only=optimizer,
            clip=(lambda: [request() for request in requests]) if requests else None,
        )
        return output

    def _resume(self, trainer: Trainer, checkpoint: Mapping[str, Any]) -> None:
        model, weights = trainer.lightning_module, checkpoint.get("state_dict", {})
        loads = [
            functools.partial(
                load_optimizer_state,
                model,
                optimizer,
                state,
                saved_names=weights if _has_changed(model, weights, optimizer, state) else None,
                rename=self._rename,
                on_mismatch=self._on_mismatch,
            )
            for optimizer, state in zip(
                trainer.optimizers, checkpoint["optimizer_states"], strict=False
            )
        ]
        for load in loads:  # all or nothing, also across optimizers
            load(dry_run=True)
        self.load_reports = [load() for load in loads]
        for report in self.load_reports:
            if report.moved or report.reset or report.dropped:
                logger.warning("on resuming, %s", report)


@contextlib.contextmanager
def _overriding(instance: object, method: str, replacement: Callable[..., Any]) -> Iterator[None]:
    own = vars(instance)
    before = {method: own[method]} if method in own else {}
    own[method] = replacement
    try:
        yield
    finally:
        del own[method]
        own.update(before)


def _run_before_step_hooks(plugin: Precision, model: LightningModule, optimizer: Optimizer) -> None:
    """`on_before_optimizer_step` and `configure_gradient_clipping`: the one private call."""
    plugin._after_closure(model, optimizer)


def _stores_plain_state(strategy: Strategy) -> bool:
    """False for strategies that shard optimizer state, and key it by name themselves."""
    methods = "optimizer_state", "load_optimizer_state_dict"
    return all(getattr(type(strategy), each) is getattr(Strategy, each) for each in methods)


def _has_changed(
    model: LightningModule,
    weights: Mapping[str, Any],
    optimizer: Optimizer,
    state: Mapping[str, Any],
) -> bool:
    """If not, key order is no evidence: an optimizer with an order of its own is right as it is."""
    saved_keys = dict.fromkeys(map(without_wrappers, weights))
    # A checkpoint may leave out frozen weights.
    keys = [key for key in map(without_wrappers, model.state_dict()) if key in saved_keys]
    count = len(read_saved_parameters(state))
    return keys != list(saved_keys) or count != len(parameters_of(optimizer))


def _can_be_named(model: LightningModule, optimizer: Optimizer) -> bool:
    """A checkpoint is worth more than its names, so an unusual optimizer is saved as it is."""
    known = set(map(id, model.parameters()))
    is_sharded = hasattr(optimizer, "consolidate_state_dict")
    return not is_sharded and all(id(each) in known for each in parameters_of(optimizer))
