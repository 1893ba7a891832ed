"""`GuardCallback` under each of Lightning's two names."""

import math

import pytest
import torch

from tests import launching

PACKAGES = ["lightning.pytorch", "pytorch_lightning"]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("package", PACKAGES)
def test_a_bad_batch_is_skipped_and_the_run_resumes_by_name(package, tmp_path):
    pl = pytest.importorskip(package)
    from numguard.lightning import GuardCallback

    class Line(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            return self.weight * batch

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    path = tmp_path / "last.ckpt"
    for epochs in (1, 2):
        module, callback = Line(), GuardCallback()
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = pl.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=callback, **quiet)
        batches = torch.utils.data.DataLoader([1.0, math.nan, 2.0], batch_size=None)
        trainer.fit(module, batches, ckpt_path=path if path.exists() else None)
        trainer.save_checkpoint(path)
    assert (module.weight.item(), callback.guard.skipped_steps) == (-6, 2)
    assert callback.load_reports[0].verified


def test_pytorch_lightning_is_enough():
    pytest.importorskip("pytorch_lightning")
    code = """
import sys
sys.modules["lightning"] = None
import numguard.lightning, pytorch_lightning
print(isinstance(numguard.lightning.GuardCallback(), pytorch_lightning.Callback))"""
    assert launching.python("-c", code).stdout == "True\n"
