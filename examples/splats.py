"""Fits 2-D Gaussian splats to an image. One has collapsed to a point, and is found and pruned."""

from __future__ import annotations

import torch
from torch import Tensor, nn

import numguard

SIDE, SPLATS, STEPS, PRUNE_EVERY, COLLAPSED = 24, 60, 150, 25, 7
PIXELS = torch.cartesian_prod(*[(torch.arange(SIDE) + 0.5) / SIDE] * 2)
IMAGE = torch.stack([PIXELS[:, 0], PIXELS[:, 1], (PIXELS - 0.5).norm(dim=1)], dim=1)


def make_splats() -> dict[str, nn.Parameter]:
    generator = torch.Generator().manual_seed(0)
    variances = torch.full((SPLATS, 1), 0.01)
    variances[COLLAPSED] = 0
    means = torch.rand(SPLATS, 2, generator=generator)
    tensors = {"means": means, "variances": variances, "colours": torch.zeros(SPLATS, 3)}
    return {name: nn.Parameter(tensor) for name, tensor in tensors.items()}


def render(splats: dict[str, nn.Parameter]) -> Tensor:
    """A collapsed splat covers no pixel, so the image is finite. Its gradient is not."""
    distances = (splats["means"][:, None] - PIXELS).square().sum(-1)
    weights = torch.exp(-distances / (2 * splats["variances"].abs()))
    return weights.T @ splats["colours"]


def prune(
    splats: dict[str, nn.Parameter], optimizers: dict[str, torch.optim.Adam], keep: Tensor
) -> None:
    for name, old in splats.items():
        splats[name] = nn.Parameter(old.detach()[keep])
        numguard.remap_optimizer_rows(optimizers[name], old, splats[name], keep.nonzero()[:, 0])


def fit(guarded: bool) -> tuple[float, int]:
    """The last loss, and how many splats are left."""
    splats = make_splats()
    rates = {"means": 2e-3, "variances": 1e-4, "colours": 1e-2}
    optimizers = {name: torch.optim.Adam([splats[name]], rate) for name, rate in rates.items()}
    guard = numguard.StepGuard(splats, optimizers, rows="*")
    for step in range(1, STEPS + 1):
        loss = (render(splats) - IMAGE).square().mean()
        loss.backward()
        if guarded:
            guard.step(loss)
        for optimizer in optimizers.values():
            if not guarded:
                optimizer.step()
            optimizer.zero_grad()
        if guarded and step % PRUNE_EVERY == 0:
            bad = torch.stack([guard.bad_rows(name) for name in splats]).any(0)
            if bad.any():
                print(f"step {step}: pruning splat {bad.nonzero().flatten().tolist()}")
                prune(splats, optimizers, ~bad)
    return loss.item(), len(splats["means"])


if __name__ == "__main__":
    for way in ("plain", "guarded"):
        print("{}: loss {:.5f} with {} splats".format(way, *fit(way == "guarded")))
