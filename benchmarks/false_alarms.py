"""`python -m benchmarks.false_alarms`: how often `spikes` skips a step of a healthy, noisy run."""

from __future__ import annotations

import argparse
import logging
import sysconfig
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from numguard.training import StepGuard

Task = tuple[nn.Module, Callable[[], Tensor]]


def language_model() -> Task:
    """Predicts the next byte of Python's standard library, from two snippets a step."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.tensor(list(b"".join(path.read_bytes() for path in files)))
    layers = nn.ModuleList([nn.Embedding(256, 48), nn.GRU(48, 64), nn.Linear(64, 256)])

    def loss() -> Tensor:
        tokens = text[torch.randint(len(text) - 33, (2,)) + torch.arange(33)[:, None]]
        logits = layers[2](layers[1](layers[0](tokens[:-1]))[0])
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[1:].flatten())

    return layers, loss


def radiance_field() -> Task:
    """Fits a field with sharp edges, from one of 100 views of differing difficulty a step."""
    model = nn.Sequential(
        nn.Linear(3, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
    )
    views = torch.randn(100, 3)

    def loss() -> Tensor:
        points = views[torch.randint(100, ())] + 0.3 * torch.randn(128, 3)
        return (model(points) - (2 * points).sin().sign()).square().mean()

    return model, loss


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.false_alarms", description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--spikes", type=float, default=6.0)
    arguments = parser.parse_args()
    logging.getLogger("numguard").setLevel(logging.ERROR)
    for task in (language_model, radiance_field):
        torch.manual_seed(0)
        model, loss_of_a_batch = task()
        guard = StepGuard(model, torch.optim.Adam(model.parameters()), spikes=arguments.spikes)
        for _ in range(arguments.steps):
            model.zero_grad()
            (loss := loss_of_a_batch()).backward()
            guard.step(loss)
        print(f"{task.__name__}: {guard.skipped_steps} of {guard.steps} steps skipped")


if __name__ == "__main__":
    main()
