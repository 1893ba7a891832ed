"""Two module lists swap places between saving and loading, and Adam's state stays behind."""

from __future__ import annotations

import copy
import textwrap
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from numguard.training import load_optimizer_state

TITLE = "Two module lists swapped places: can the run resume?"

OLD_ORDER = ("view", "position")
NEW_ORDER = ("position", "view")
_INPUTS = {"view": 64, "position": 4}
_STEPS = 5


class Renderer(nn.Module):
    """The same network whichever of its two lists is assigned first."""

    def __init__(self, order: Sequence[str]) -> None:
        super().__init__()
        for name in order:
            self.add_module(name, nn.Sequential(nn.Linear(_INPUTS[name], 8), nn.Linear(8, 3)))

    def forward(self, features: Tensor) -> Tensor:
        view, position = (
            self.get_submodule(at)(features[:, :size]) for at, size in _INPUTS.items()
        )
        return view.tanh() + position


def train(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    features = torch.arange(16 * 64.0).reshape(16, 64).sin()
    for _ in range(_STEPS):
        optimizer.zero_grad()
        (model(features) - 1).square().mean().backward()
        optimizer.step()


def run() -> None:
    torch.manual_seed(0)
    original, plain, repaired = Renderer(OLD_ORDER), Renderer(NEW_ORDER), Renderer(NEW_ORDER)
    optimizer = torch.optim.Adam(original.parameters())
    train(original, optimizer)
    weights, state = copy.deepcopy((original.state_dict(), optimizer.state_dict()))
    train(original, optimizer)
    print("A checkpoint is saved with plain torch; then two lines of __init__ change places.")

    print("\noptimizer.load_state_dict(state):")
    plain.load_state_dict(weights)
    optimizer = torch.optim.Adam(plain.parameters())
    optimizer.load_state_dict(copy.deepcopy(state))
    try:
        train(plain, optimizer)
    except RuntimeError as error:
        print(f"  loads without complaint, then step() fails:\n  RuntimeError: {error}")

    print("\nnumguard.load_optimizer_state(model, optimizer, state, saved_names=weights):")
    repaired.load_state_dict(weights)
    optimizer = torch.optim.Adam(repaired.parameters())
    report = load_optimizer_state(repaired, optimizer, state, saved_names=weights)
    train(repaired, optimizer)
    gap = max(
        (weight - original.get_parameter(name)).abs().max().item()
        for name, weight in repaired.named_parameters()
    )
    print(textwrap.indent(str(report), "  "))
    print(f"  {_STEPS} steps on, the largest difference from the run that never stopped is {gap}")
