"""A detached output leaves every gradient None: a cryptic assertion, or nothing trains."""

from __future__ import annotations

import textwrap

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from numguard.errors import MissingGradientError
from numguard.training import StepGuard

TITLE = '"No inf checks were recorded for this optimizer": what is missing?'

_STEPS = 50


class Gan(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 8))
        self.discriminator = nn.Linear(8, 1)

    def generator_loss(self) -> Tensor:
        images = self.generator(torch.ones(2, 4)).detach()  # right only in the other half of a step
        return nn.functional.softplus(-self.discriminator(images)).mean()


def run() -> None:
    torch.manual_seed(0)
    gan = Gan()
    optimizer = torch.optim.Adam(gan.generator.parameters())
    print("A GAN's generator is trained on images that were detached by mistake.")

    print("\nscaler.step(optimizer):")
    scaler = GradScaler("cpu")
    scaler.scale(gan.generator_loss()).backward()
    try:
        scaler.step(optimizer)
    except AssertionError as error:
        print(f"  AssertionError: {error}")

    print("\noptimizer.step(), to get past the assertion:")
    start = nn.utils.parameters_to_vector(gan.generator.parameters())
    for _ in range(_STEPS):
        gan.generator_loss().backward()
        optimizer.step()
    changed = nn.utils.parameters_to_vector(gan.generator.parameters()) != start
    print(f"  no error; after {_STEPS} steps {changed.sum()} of {len(start)} weights have changed")

    print("\nguard.step(loss):")
    scaler = GradScaler("cpu")
    guard = StepGuard(gan.generator, optimizer, scaler=scaler)
    loss = gan.generator_loss()
    scaler.scale(loss).backward()
    try:
        guard.step(loss)
    except MissingGradientError as error:
        print(textwrap.indent(f"MissingGradientError: {error}", "  "))
