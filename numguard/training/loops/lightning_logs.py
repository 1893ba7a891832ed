"""Dropping what a skipped step has logged under Lightning, which this file does not import."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from numguard._torch import for_training as internals
from numguard._torch import seams
from numguard.training.guard.result import StepResult
from numguard.training.loops.metric_values import Share, Values, mark_of, metrics_among, values_of


class LightningLogs:
    """Takes a skipped step out of `self.log`'s results, and out of the module's torchmetrics.

    Make one for a `LightningModule` that has its trainer, and call `after_step` after each guarded
    optimizer step. It follows the trainer's batches by itself, until `close` or the end of `fit`.

    A step's logs run from its first micro-batch to the end of the batch in which it is taken. They
    are dropped there if any optimizer has skipped, other than for a scaler's routine overflow.
    It issues no collective, and waits for a deferred verdict only at the end of an epoch or of a
    validation.
    """

    def __init__(self, module: Any) -> None:
        self._module, self._trainer = module, module.trainer
        self._own_metrics: list[Any] | None = None  # looked for once an epoch
        # By the metric's id: its values as the step began, and its mark after the latest batch.
        self._before: dict[int, Values] = {}
        self._marks: dict[int, tuple[Any, ...]] = {}
        self._touched: dict[int, Any] = {}  # the metrics that the step has changed
        self._shown: dict[str, Tensor] | None = None  # `callback_metrics` as the step began
        self._results: list[StepResult] = []
        self._is_dropped: bool | None = None  # of a batch without a step
        self._unread: tuple[list[StepResult], list[Share]] = [], []  # the last step, if deferred
        self._seams, self.is_closed = contextlib.ExitStack(), False
        for event, method in {
            "on_batch_start": self._begin_batch,
            "on_batch_end": self._end_batch,
            "epoch_end_reached": self._end_epoch,
            "teardown": self._end_fit,
        }.items():
            connector = internals.logger_connector(self._trainer)
            self._seams.enter_context(seams.wrapped(connector, event, method))

    @classmethod
    def if_in_training(cls, model: nn.Module) -> LightningLogs | None:
        """For any model: is it a `LightningModule` under `fit`, wrapped or not?"""
        modules = filter(internals.is_in_lightning_fit, internals.all_modules(model))
        return next(map(cls, modules), None)

    def after_step(self, result: StepResult) -> None:
        self._results.append(result)

    def without_step(self, is_bad: bool) -> None:
        """For a batch that leads to no step, and so stands alone."""
        self._is_dropped = is_bad

    def close(self) -> None:
        self.is_closed = True
        self._seams.close()
        self._read_last_step()

    def _metrics(self) -> list[Any]:
        if self._own_metrics is None:
            self._own_metrics = metrics_among(internals.all_modules(self._module))
        logged = list(internals.training_results(self._trainer).values())
        return [*logged, *self._own_metrics, *metrics_among(each.value for each in logged)]

    def _begin_batch(self, run: Callable[[], Any], *_: Any) -> Any:
        if self._trainer.training:
            if self._shown is None:
                self._shown = dict(internals.callback_metrics(self._trainer))
            # A metric that changed outside a batch, as in a validation, starts from there.
            for metric in self._metrics():
                if (mark := mark_of(metric)) != self._marks.get(id(metric)):
                    self._before[id(metric)], self._marks[id(metric)] = values_of(metric), mark
        return run()

    def _end_batch(self, run: Callable[[], Any], *_: Any) -> Any:
        if self._trainer.training:
            for metric in self._metrics():
                if (mark := mark_of(metric)) != self._marks.get(id(metric)):
                    self._touched[id(metric)], self._marks[id(metric)] = metric, mark
            if self._results or self._is_dropped is not None:
                self._end_step()
        return run()

    def _end_epoch(self, run: Callable[[], Any], *_: Any) -> Any:
        self._read_last_step()
        if self._trainer.training:
            self._own_metrics, self._shown = None, None
            self._before, self._marks, self._touched = {}, {}, {}
        return run()

    def _end_fit(self, run: Callable[[], Any]) -> Any:
        self.close()
        return run()

    def _end_step(self) -> None:
        self._read_last_step()  # the guard has, before it took this one
        shares = [Share(each, self._before.get(key)) for key, each in self._touched.items()]
        unread = [each for each in self._results if not each.verdict.is_read]
        if self._is_dropped or any(_is_bad(each) for each in self._results if each.verdict.is_read):
            self._show_earlier_values()
            self._take_out(shares)
        elif unread and shares:
            is_bad = functools.reduce(
                operator.or_, (x.verdict.rolls_back_on_device() for x in unread)
            )
            for share in shares:
                share.take_out_if(is_bad)
            self._unread = unread, shares
        for key in self._touched:
            del self._marks[key]
        self._results, self._is_dropped, self._touched, self._shown = [], None, {}, None

    def _read_last_step(self) -> None:
        (results, shares), self._unread = self._unread, ([], [])
        if any(map(_is_bad, results)):
            self._take_out(shares)
            for share in shares:
                if (copy := self._before.get(id(share.metric))) is not None:
                    share.take_out(copy)

    def _take_out(self, shares: list[Share]) -> None:
        for share in shares:
            share.take_out(vars(share.metric))
        # A name with nothing left would be 0 / 0. But other ranks may have values for it, and then
        # wait for this one's.
        for each in internals.training_results(self._trainer).values():
            source = each if each.is_tensor else each.value
            is_counted = internals.metric_defaults(source)  # unlike one that is made of others
            is_empty = is_counted and not getattr(source, internals.UPDATE_COUNT)
            if is_empty and self._trainer.world_size == 1:
                each.has_reset = True

    def _show_earlier_values(self) -> None:
        """A name with no earlier value keeps the step's, since a monitor raises if it is absent."""
        shown = internals.callback_metrics(self._trainer)
        results = internals.training_results(self._trainer)
        for name, value in results.metrics(on_step=True)["callback"].items():
            shown[name] = (self._shown or {}).get(name, value)


def _is_bad(result: StepResult) -> bool:
    return result.verdict.fault() not in (None, "overflow")
