"""numguard for Lightning: `Trainer(callbacks=[GuardCallback()])`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from numguard._core.arrays import dense_values
from numguard._torch import for_training as internals
from numguard._torch import seams
from numguard.optimizer_state.for_trainers import plan_resume, with_names
from numguard.optimizer_state.parameters import parameters_of
from numguard.optimizer_state.resume import LoadReport
from numguard.optimizer_state.saved import without_additions
from numguard.optimizer_state.schedulers import drives
from numguard.training.guard.closures import Invocation
from numguard.training.guard.skip_log import logger
from numguard.training.guard.step_guard import StepGuard
from numguard.training.loops.callback import TrainerGuard
from numguard.training.loops.lightning_logs import LightningLogs
from numguard.training.loops.stepless import settle_buffers
from numguard.typing import OnMismatch

__all__ = ["GuardCallback"]


def _import_packages() -> list[Any]:
    """Lightning comes under two names, each with classes of its own."""
    packages, failure = [], None
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            package = importlib.import_module(name)
        except Exception as error:  # an old install of one must not stand in the other's way
            failure = failure or error
        else:
            if hasattr(package.plugins, "MixedPrecision"):
                packages.append(package)
    if not packages:
        raise ImportError("numguard.lightning needs Lightning: pip install lightning") from failure
    return packages


_PACKAGES = _import_packages()

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.plugins.precision import Precision
    from lightning.pytorch.strategies import Strategy
else:
    Callback = type("Callback", tuple(package.Callback for package in _PACKAGES), {})


class GuardCallback(TrainerGuard, Callback):
    """Sends every optimizer step through a `StepGuard`, replays a bad one to name its line, and
    resumes optimizer state by name.

    Args:
        dump, limit: as for `StepGuard.watch`.
        rename, on_mismatch: as for `load_optimizer_state`, when `fit` resumes from a checkpoint.
        guard_options: the keyword arguments of `StepGuard`, other than `scaler`.

    Attributes:
        guard: the `StepGuard`, once training has started.
        last_result: the `StepResult` of the latest step.
        load_reports: a `LoadReport` for each optimizer that was resumed.

    Example:
        >>> import lightning
        >>> trainer = lightning.Trainer(callbacks=[GuardCallback(spikes=6.0)], logger=False)
    """

    def __init__(
        self,
        *,
        dump: str | os.PathLike[str] | None = None,
        limit: int = 3,
        rename: Mapping[str, str] | None = None,
        on_mismatch: OnMismatch = "raise",
        **guard_options: Any,
    ) -> None:
        if "scaler" in guard_options:
            raise TypeError("the scaler is the Trainer's: choose it with precision or plugins")
        super().__init__(dump, limit, guard_options)
        self.load_reports: list[LoadReport] = []
        self._rename = rename
        self._on_mismatch = on_mismatch
        self._counters: dict[str, Any] = {}  # the guard's, while there is none
        self._logged_at = 0
        self._steps_before = 0  # the guard's, as the present batch began

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        plugin, strategy = trainer.precision_plugin, trainer.strategy
        self._release()
        if not _steps_plainly(plugin):
            self._counters, self.guard = self.state_dict(), None
            self._warn_unguarded(f"{type(plugin).__name__} steps the optimizer in its own way")
            return
        self._logs = LightningLogs(pl_module)
        self._overrides.callback(self._logs.close)
        self._override(plugin, "optimizer_step", self._step)
        note = functools.partial(self._training_step, trainer, strategy.training_step)
        self._override(strategy, "training_step", note)
        clip = functools.partial(_clip_without_hiding, plugin.clip_grad_by_value)
        self._override(plugin, "clip_grad_by_value", clip)
        if _stores_plain_state(strategy):
            resume = functools.partial(self._resume, trainer, strategy.load_optimizer_state_dict)
            self._override(strategy, "load_optimizer_state_dict", resume)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if _steps_plainly(trainer.precision_plugin):
            self._build_guard(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self.guard is not None and self.guard.optimizers != trainer.optimizers:
            self._build_guard(trainer)
        if self.guard is not None:
            self.guard.parts.buffers.begin_step()
            self._steps_before = self.guard.steps

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self.guard is None or self._losses is None:
            return
        if self.guard.steps == self._steps_before and not self._losses.has_new:
            is_bad = settle_buffers(self.guard.parts, "in a batch that takes no step")
            self._logs.without_step(is_bad)
        self._replay_bad_step(
            trainer.is_last_batch or 0 <= trainer.max_steps <= trainer.global_step
        )
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if every and trainer.global_step > self._logged_at and trainer.global_step % every == 0:
            self._log(trainer, self.guard)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.guard is not None:
            self.guard.flush()
            self._stop_guard()
            self._log(trainer, self.guard)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.guard is not None:
            settle_buffers(self.guard.parts, "after the last step")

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
            states[index] = with_names(pl_module, optimizer, states[index])

    def state_dict(self) -> dict[str, Any]:
        return self._counters if self.guard is None else self.guard.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._counters, self.guard = dict(state_dict), None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_counters": self.state_dict()}

    def _log(self, trainer: Trainer, guard: StepGuard) -> None:
        """Not through `self.log`, which would copy each number to the GPU."""
        self._logged_at = trainer.global_step
        metrics = {f"numguard/{name}": value for name, value in guard.metrics().items()}
        for each in trainer.loggers:
            each.log_metrics(metrics, step=max(trainer.global_step - 1, 0))

    def _build_guard(self, trainer: Trainer) -> None:
        self._counters, self._logged_at = self.state_dict(), 0
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        module, optimizers = trainer.lightning_module, trainer.optimizers
        self._start_guard(module, optimizers, self._counters, [trainer], scaler=scaler)
        for each in optimizers:
            self._stand_behind(each, functools.partial(self._raw_step, each))
        hook = internals.never_compiled(functools.partial(self._note_other_step, WeakSet()))
        self._overrides.enter_context(register_optimizer_step_pre_hook(hook))

    def _note_other_step(self, seen: WeakSet[Optimizer], optimizer: Optimizer, *_: Any) -> None:
        if self.guard is None or self.guard.parts.is_applying or optimizer in seen:
            return
        seen.add(optimizer)
        own = set(map(id, self.guard.model.parameters()))
        unguarded = own - set(map(id, self.guard.parts.parameters()))
        if not unguarded.isdisjoint(map(id, parameters_of(optimizer))):
            self._warn_unguarded("the module steps an optimizer that configure_optimizers left out")

    def _training_step(
        self, trainer: Trainer, plain: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any
    ) -> Any:
        def again(batch: Any, is_step_due: bool) -> None:
            is_automatic = trainer.lightning_module.automatic_optimization
            with _replaying(trainer, accumulates=is_automatic and not is_step_due):
                output = plain(batch, *args, **kwargs)
                loss = output.get("loss") if isinstance(output, Mapping) else output
                if is_automatic and loss is not None:
                    share = loss / trainer.accumulate_grad_batches
                    trainer.strategy.backward(share, trainer.optimizers[0])
                if is_automatic and is_step_due:
                    self._guarded_step(trainer.optimizers[0])

        # A step that takes the loader's iterator would take new batches in a replay.
        if self.guard is not None and not isinstance(batch, Iterator):
            self.guard.replayer.note(batch, again)
        return plain(batch, *args, **kwargs)

    def _step(
        self,
        optimizer: Optimizer,
        model: LightningModule,
        closure: Callable[[], Any],
        **kwargs: Any,
    ) -> Any:
        trainer, plugin = model.trainer, model.trainer.precision_plugin
        if self.guard is None or optimizer not in self.guard.optimizers:
            self._build_guard(trainer)
        assert self.guard is not None
        scaler, outputs = getattr(plugin, "scaler", None), list[Any]()

        def evaluate() -> Any:
            """As Lightning's own closure, but the first evaluation may have been made below."""
            if outputs:
                return outputs.pop()
            output = closure()
            _run_before_step_hooks(plugin, model, optimizer)
            return output

        call = Invocation((), kwargs if scaler else {"closure": evaluate, **kwargs})
        if not self.guard.replaying and self.guard.parts.habits.must_undo([optimizer], call):
            return self._guarded_step(optimizer, call)
        outputs.append(output := closure())
        is_declined = model.automatic_optimization and output is None
        if is_declined and (scaler or all(x.grad is None for x in parameters_of(optimizer))):
            # training_step gave no loss. Lightning steps all the same, unless it has a scaler.
            _run_before_step_hooks(plugin, model, optimizer)
            with self.guard.parts.applying():
                return None if scaler else call(optimizer)
        if self.guard.replaying:
            self._guarded_step(optimizer)
            return output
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

        with seams.replaced(plugin, "clip_gradients", request_clip):
            _run_before_step_hooks(plugin, model, optimizer)
        clip = (lambda: [request() for request in requests]) if requests else None
        returned = self._guarded_step(optimizer, call, clip)
        return output if scaler else returned

    def _raw_step(
        self,
        optimizer: Optimizer,
        plain: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """A step that goes past Lightning, as with `self.optimizers(use_pl_optimizer=False)`."""
        assert self.guard is not None and self._losses is not None
        if self.guard.parts.scale is not None:
            # The module drives the scaler too, which has made its check by now.
            self._warn_unguarded("the module steps a raw optimizer under a gradient scaler")
            self._losses.take(optimizer)
            return None if self.guard.replaying else plain(*args, **kwargs)
        return self._guarded_step(optimizer, Invocation(args, kwargs, plain))

    def _resume(
        self, trainer: Trainer, plain: Callable[..., None], checkpoint: dict[str, Any]
    ) -> None:
        module, weights = trainer.lightning_module, checkpoint.get("state_dict", {})
        states, schedules = checkpoint["optimizer_states"], checkpoint.get("lr_schedulers", [])
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs][: len(schedules)]
        plans = []  # all before any is loaded
        for optimizer, state in zip(trainer.optimizers, states, strict=False):
            own = {at: each for at, each in enumerate(schedulers) if drives(each, optimizer)}
            pairs = [(each, schedules[at]) for at, each in own.items()]
            options = pairs, self._rename, self._on_mismatch
            plans.append((optimizer, own, plan_resume(module, optimizer, state, weights, *options)))
        with contextlib.ExitStack() as stack:
            for optimizer, own, (report, load) in plans:
                if load is not None:
                    load()
                    logger.warning("on resuming, %s", report)
                    # Lightning goes on to load both by position.
                    stack.enter_context(seams.replaced(optimizer, "load_state_dict", _nothing))
                    for at, each in own.items():
                        schedules[at] = each.state_dict()
            plain({**checkpoint, "optimizer_states": list(map(without_additions, states))})
        self.load_reports = [plan.report for _, _, plan in plans]


def _nothing(*_: Any, **__: Any) -> Any:
    return None


@contextlib.contextmanager
def _replaying(trainer: Trainer, accumulates: bool) -> Iterator[None]:
    """No hook runs and nothing is logged, since all that has been done once."""
    module, strategy = trainer.lightning_module, trainer.strategy
    with contextlib.ExitStack() as stack:
        stack.enter_context(seams.replaced(trainer, "callbacks", []))
        for method in ("log", "on_before_backward", "on_after_backward"):
            stack.enter_context(seams.replaced(module, method, _nothing))
        if accumulates and hasattr(strategy, "block_backward_sync"):
            stack.enter_context(strategy.block_backward_sync())
        yield


def _clip_without_hiding(clip: Callable[..., None], optimizer: Optimizer, clip_val: float) -> None:
    """Manual optimization clips before the check. A clamp hides an infinity, but keeps a NaN."""
    for parameter in parameters_of(optimizer):
        if parameter.grad is not None:
            dense_values(parameter.grad.detach()).nan_to_num_(math.nan, math.nan, math.nan)
    clip(optimizer, clip_val)


def _run_before_step_hooks(plugin: Precision, model: LightningModule, optimizer: Optimizer) -> None:
    """`on_before_optimizer_step` and `configure_gradient_clipping`: the one private call."""
    plugin._after_closure(model, optimizer)


def _steps_plainly(plugin: Precision) -> bool:
    return any(
        type(plugin).optimizer_step is plain.optimizer_step
        for package in _PACKAGES
        for plain in (package.plugins.Precision, package.plugins.MixedPrecision)
    )


def _stores_plain_state(strategy: Strategy) -> bool:
    """False for strategies that shard optimizer state, and key it by name themselves."""
    methods = "optimizer_state", "load_optimizer_state_dict"
    return any(
        all(getattr(type(strategy), each) is getattr(plain, each) for each in methods)
        for plain in (package.strategies.Strategy for package in _PACKAGES)
    )
