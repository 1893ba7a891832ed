"""A fault that comes once in a thousand steps: the run survives it, and its line is named."""

from __future__ import annotations

import logging
import textwrap
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

from numguard.training import StepGuard

TITLE = "One batch in a thousand ruins the run: survive it, and name the line"

_STEPS, _BAD_STEP = 1000, 731


def run() -> None:
    print(f"A network learns to turn directions. In step {_BAD_STEP}, one of them has length 0.")
    model, optimizer = _build()
    loss = _train(model, range(1, _STEPS + 1), lambda loss: optimizer.step())
    print(f"\noptimizer.step():\n  the last loss is {loss:.4f}")

    model, optimizer = _build()
    guard, logger = StepGuard(model, optimizer), logging.getLogger("numguard")
    level = logger.level
    logger.setLevel(logging.ERROR)  # the incident is printed below
    try:
        loss = _train(model, guard.watch(range(1, _STEPS + 1)), guard.step)
    finally:
        logger.setLevel(level)
    print("\nguard.step(loss), in a loop over guard.watch(...):")
    print(
        f"  the last loss is {loss:.4f}, with {guard.skipped_steps} of {guard.steps} steps skipped"
    )
    for incident in guard.incidents:
        lines = str(incident).replace(f"{Path(__file__).parent}/", "").splitlines()
        print(textwrap.indent("\n".join(lines), "  "))


def _build() -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = nn.Linear(3, 3)
    return model, torch.optim.Adam(model.parameters(), 0.01)


def _train(model: nn.Module, steps: Iterable[int], take_step: Callable[[Tensor], object]) -> float:
    for step in steps:
        rays = torch.randn(32, 3, generator=torch.Generator().manual_seed(step))
        rays[5] *= step != _BAD_STEP
        directions = rays / rays.norm(dim=1, keepdim=True)
        loss = (model(directions) - directions.roll(1, 1)).square().mean()
        model.zero_grad()
        loss.backward()
        take_step(loss)
    return loss.item()
