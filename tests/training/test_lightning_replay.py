"""Under both of Lightning's names, `GuardCallback` replays a bad step and logs its numbers."""

import csv
import linecache

import pytest
import torch
from torch import nn

from tests.training.runs import assert_identical, make_batch, make_model

pytest.importorskip("lightning")

from numguard.lightning import GuardCallback


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def package(request):
    return pytest.importorskip(request.param)


def fit(package, depths, callback, style, glitches=0, logger=False):
    """A depth of 2 is met by the glitches."""
    hooks = []

    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(make_model(), nn.Dropout(0.2))
            self.automatic_optimization, self.glitches = style != "manual", glitches
            self.seen, self.total = [], torch.zeros(())

        def on_after_backward(self):
            hooks.append("after backward")

        def on_before_optimizer_step(self, optimizer):
            hooks.append("before the step")

        def optimizer_step(self, *args, **kwargs):
            super().optimizer_step(*args, **kwargs)
            self.layers[0][0].weight.data.clamp_(-0.3, 0.3)

        def training_step(self, batch, batch_idx):
            index, depth = batch
            self.seen.append(index)
            self.total += 1
            if depth == 2 and self.glitches:
                self.glitches, depth = self.glitches - 1, 0
            loss = (self.layers(make_batch(index)[0]) / min(depth, 1)).square().mean()  # origin
            self.log("batches", 1.0, on_epoch=True, reduce_fx="sum", batch_size=1)
            if style == "manual":
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
                self.lr_schedulers().step()
            return {"loss": loss}

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.01, fused=True)
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1} if style == "summed" else {}
    quiet = dict.fromkeys(
        ("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = package.Trainer(
        accelerator="cpu", max_epochs=1, callbacks=callback, logger=logger, log_every_n_steps=2,
        **quiet, **options,
    )  # fmt: skip
    trainer.fit(module := Module(), torch.utils.data.DataLoader([*enumerate(depths)], None))
    counts = trainer.global_step, trainer.callback_metrics["batches_epoch"]
    counts += hooks, module.seen, module.total
    return module.state_dict(), trainer.optimizers[0].state_dict(), counts, torch.rand(2)


@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize("style", ["plain", "summed", "manual"])
@pytest.mark.parametrize("bad", [4, 8])
@pytest.mark.each_value_once
def test_a_replay_names_the_line_and_changes_nothing(package, style, defer, bad):
    depths, callback = [float(at != bad) for at in range(9)], GuardCallback(defer=defer)
    replayed = fit(package, depths, callback, style)
    assert_identical(replayed, fit(package, depths, GuardCallback(defer=defer, limit=0), style))
    (incident,) = callback.guard.incidents
    assert linecache.getline(incident.origin.filename, incident.origin.lineno).endswith("origin\n")


@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize("style", ["plain", "summed", "manual"])
@pytest.mark.each_value_once
def test_a_transient_fault_is_told_apart_and_stays_skipped(package, style, defer):
    depths, callback = [1.0] * 4 + [2.0] + [1.0] * 4, GuardCallback(defer=defer)
    unwatched = fit(package, depths, GuardCallback(defer=defer, limit=0), style, 1)
    assert_identical(fit(package, depths, callback, style, 1), unwatched)
    assert [each.reproduced for each in callback.guard.incidents] == [False]


def test_the_metrics_reach_the_logger(package, tmp_path):
    logger = package.loggers.CSVLogger(tmp_path)
    fit(package, [1.0, 1.0, 0.0, 1.0, 1.0], GuardCallback(), "plain", logger=logger)
    with open(logger.experiment.metrics_file_path) as file:
        rows = [row for row in csv.DictReader(file) if row["numguard/steps"]]
    logged = [(row["step"], row["numguard/skipped_steps"]) for row in rows]
    assert logged == [("1", "0.0"), ("3", "1.0"), ("4", "1.0")]
