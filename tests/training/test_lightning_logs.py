"""A run with a skipped step logs what a run without its batches does."""

import pytest
import torch

import numguard
from tests.training.runs import assert_identical, guarded_step, kind, make_batch, make_guard

pl = pytest.importorskip("lightning.pytorch")
import torchmetrics  # noqa: E402

from numguard.lightning import GuardCallback  # noqa: E402
from numguard.training.guard.verdict import Verdict  # noqa: E402
from numguard.training.loops.lightning_logs import LightningLogs  # noqa: E402
from tests.training.lightning_runs import Regression, fit  # noqa: E402

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:lightning"),
    pytest.mark.filterwarnings("ignore::FutureWarning:lightning"),
]


class Logging(Regression):
    def __init__(self, is_manual=False):
        super().__init__(fused=True)
        self.automatic_optimization = not is_manual
        self.called = torchmetrics.MeanSquaredError()
        self.in_place = torchmetrics.MeanAbsoluteError()
        self.listed = torchmetrics.CatMetric(nan_strategy="disable")
        self.grouped = torchmetrics.MetricCollection(
            {"a": torchmetrics.MeanSquaredError(), "b": torchmetrics.MeanSquaredError(False)}
        )
        self.composed = torchmetrics.MeanSquaredError() * 2
        self.epochs = []

    def training_step(self, batch):
        loss = self.loss(batch)
        if not self.automatic_optimization:
            self.zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        pair = loss.detach().reshape(1), torch.ones(1)
        self.log("last", loss)
        for name in ("mean", "max", "sum"):
            self.log(
                name, loss, on_step=name == "mean", on_epoch=True, reduce_fx=name, batch_size=2
            )
        if batch[1] != "none":
            self.log("rare", loss, on_step=False, on_epoch=True, batch_size=1)
        self.called(*pair)
        self.log("called", self.called, on_epoch=True)
        self.composed(*pair)
        self.log("composed", self.composed, on_step=False, on_epoch=True)
        for metric in self.in_place, self.grouped:
            metric.update(*pair)
        self.listed.update(pair[0])
        return loss

    def on_train_epoch_end(self):
        own = [each.compute() for each in (self.in_place, self.listed, self.grouped)]
        self.epochs.append((dict(self.trainer.callback_metrics), own, self.in_place.update_count))


def without_bad_steps(poisons, size=1):
    steps = [poisons[at : at + size] for at in range(0, len(poisons), size)]
    return [each if set(step) == {"none"} else None for step in steps for each in step]


@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize("style", ["plain", "summed", "manual"])
@pytest.mark.parametrize("bad", [(), (0,), (2,), (2, 3, 4), (7,)], ids=str)
def test_what_a_skipped_step_logged_is_dropped(defer, style, bad):
    poisons = ["input" if at in bad else "none" for at in range(8)]
    size = 2 if style == "summed" else 1
    options = {"epochs": 2, "accumulate_grad_batches": size}
    guarded, clean = Logging(style == "manual"), Logging(style == "manual")
    fit(guarded, poisons, GuardCallback(defer=defer, limit=1), **options)
    fit(clean, without_bad_steps(poisons, size), **options)
    assert_identical(guarded.epochs, clean.epochs)


def test_a_scalers_routine_overflow_keeps_its_logs():
    guarded, plain, callback = Logging(), Logging(), GuardCallback(defer=True)
    fit(guarded, ["none"] * 8, callback, scale=3e6)
    fit(plain, ["none"] * 8, scale=3e6)
    assert callback.guard.skipped_steps > 1
    assert_identical(guarded.epochs, plain.epochs)


def test_a_deferred_verdict_is_not_read_before_the_next_step(monkeypatch):
    reads, read = [], Verdict._read

    def note(verdict):
        if verdict._rows is None and verdict is getattr(callback.last_result, "_verdict", None):
            reads.append((callback.last_result.step, module.batches))
        return read(verdict)

    class Counting(Logging):
        batches = 0

        def on_after_backward(self):
            self.batches += 1

    monkeypatch.setattr(Verdict, "_read", note)
    fit(module := Counting(), ["none"] * 5, callback := GuardCallback(defer=True))
    assert reads == [(2, 3), (3, 4), (4, 5), (5, 5)]


@pytest.mark.usefixtures("on_device")
def test_the_device_knows_a_bad_step_before_the_host_does():
    guard = make_guard(fused=True, defer=True)
    guarded_step(guard, 0)
    for poison in None, "input", None, "gradient":
        result = guarded_step(guard, 1, poison)
        is_bad = result.verdict.rolls_back_on_device()
        assert not result.verdict.is_read and is_bad.device.type == kind()
        assert is_bad.item() == result.skipped == bool(poison)


def test_a_monitor_finds_its_name_after_a_bad_first_step():
    class Monitored(Logging):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return [optimizer], [{"scheduler": scheduler, "interval": "step", "monitor": "last"}]

    stopping = pl.callbacks.EarlyStopping("mean", patience=9)
    trainer = fit(Monitored(), ["input", "none", "input"], [GuardCallback(), stopping], epochs=3)
    assert trainer.current_epoch == 3


def test_a_validation_inside_a_skipped_step_keeps_its_metrics():
    class Validating(Logging):
        def __init__(self):
            super().__init__()
            self.validations = torchmetrics.SumMetric()

        def val_dataloader(self):
            return torch.utils.data.DataLoader([make_batch(0)], batch_size=None)

        def validation_step(self, batch):
            self.validations.update(1.0)

    options = {"accumulate_grad_batches": 2, "val_check_interval": 1, "num_sanity_val_steps": 0}
    fit(module := Validating(), ["none", "none", "none", "input"], GuardCallback(), **options)
    assert (module.validations.compute(), module.in_place.update_count) == (4, 2)


class Gathering(torchmetrics.Metric):
    """Its state grows, so no device can choose between the old one and the new."""

    def __init__(self):
        super().__init__()
        self.add_state("seen", torch.zeros(0), "cat")

    def update(self, value):
        self.seen = torch.cat([self.seen, torch.tensor([value])])

    def compute(self):
        return self.seen


@pytest.mark.parametrize(("defer", "expected"), [(False, [0, 1, 3, 4]), (True, [0, 1, 4])])
def test_a_growing_tensor_also_loses_the_step_after_a_deferred_skip(defer, expected):
    class Module(Regression):
        def training_step(self, batch):
            self.indices.update(batch[0])
            return self.loss(batch)

    module = Module(fused=True)
    module.indices = Gathering()
    fit(module, ["none", "none", "input", "none", "none"], GuardCallback(defer=defer))
    assert module.indices.seen.tolist() == expected


def test_it_needs_no_callback():
    class Protected(Logging):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            self.guard, self.logs = numguard.protect(self, optimizer), LightningLogs(self)
            return optimizer

        def optimizer_step(self, *args):
            super().optimizer_step(*args)
            self.logs.after_step(self.guard.last_result)

    trainer = fit(guarded := Protected(), ["none", "input", "none"])
    guarded.guard.remove()
    guarded.logs.close()
    fit(clean := Logging(), ["none", None, "none"])
    assert_identical(guarded.epochs, clean.epochs)
    assert "on_batch_end" not in vars(trainer._logger_connector)
