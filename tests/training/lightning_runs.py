"""A small `LightningModule`, and a quiet `Trainer` for it."""

import math

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.training.runs import make_batch, make_model


class Regression(pl.LightningModule):
    """A batch is an index and the name of a fault, or "none"."""

    def __init__(self, order=("body", "left", "right"), fused=None):
        super().__init__()
        parts = {"body": make_model(), "left": nn.Linear(2, 2), "right": nn.Linear(2, 2)}
        for name in order:
            self.add_module(name, parts[name])
        self.fused = fused
        self.poison = None
        self.seen_by_hook = []

    def loss(self, batch):
        index, self.poison = batch
        inputs, targets = make_batch(index)
        if self.poison == "input":
            inputs[0, 0] = math.nan
        outputs = self.right(self.left(self.body(inputs)).tanh()).float()
        if self.poison == "detached":
            outputs = outputs.detach().requires_grad_()
        loss = nn.functional.mse_loss(outputs, targets)
        if self.poison == "buffer":
            self.body[1].running_mean.data[0] = math.inf
        return loss + math.inf if self.poison == "loss" else loss

    def training_step(self, batch):
        return None if batch[1] == "declined" else self.loss(batch)

    def on_before_optimizer_step(self, optimizer):
        if self.left.bias.grad is not None:
            self.seen_by_hook.append(self.left.bias.grad.clone())
        if self.poison == "gradient":
            self.left.bias.grad[0] = math.inf

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01, fused=self.fused)


def fit(module, poisons, callback=None, checkpoint=None, epochs=1, scale=None, **options):
    """`poisons` has an entry for each batch; None leaves that batch out."""
    if scale is not None:
        scaler = torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=3)
        options["plugins"] = pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=callback,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    batches = [(index, poison) for index, poison in enumerate(poisons) if poison]
    trainer.fit(module, DataLoader(batches, batch_size=None), ckpt_path=checkpoint)
    return trainer
