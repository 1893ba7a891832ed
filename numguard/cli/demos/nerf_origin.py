"""A tiny NeRF whose loss turns NaN: anomaly mode's answer, and numguard's."""

from __future__ import annotations

import re
import textwrap
import warnings

import torch
from torch import Tensor, nn

from numguard.errors import NonFiniteError
from numguard.tracing import trace

TITLE = "A NeRF's loss is NaN: which line made it?"

_OCTAVES = 4


class TinyNerf(nn.Module):
    """Colours each sample from where it falls in a source view, and composites along the ray."""

    def __init__(self) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(4 * _OCTAVES, 32), nn.ReLU(), nn.Linear(32, 4))

    def forward(self, points: Tensor) -> Tensor:
        pixels = points[..., :2] / points[..., 2:]
        angles = (pixels[..., None] * 2.0 ** torch.arange(_OCTAVES)).flatten(-2)
        raw = self.mlp(torch.cat([angles.sin(), angles.cos()], dim=-1))
        weights = raw[..., 3:].softmax(dim=1)
        return (weights * raw[..., :3].sigmoid()).sum(dim=1)


def run() -> None:
    torch.manual_seed(0)
    model, points, colours = TinyNerf(), torch.rand(64, 16, 3) + 0.5, torch.rand(64, 3)
    points[41, 7, 2] = 0.0
    print("One of 1,024 samples lies in the source camera's plane: ray 41, sample 7, depth 0.")

    print("\ntorch.autograd.detect_anomaly():")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with torch.autograd.detect_anomaly():
                _train_step(model, points, colours)
        except RuntimeError as error:
            print(f"  {error}")
            print(textwrap.indent(_last_frame(str(caught[-1].message)), "  "))

    print("\nnumguard.trace(model):")
    try:
        with trace(model):
            _train_step(model, points, colours)
    except NonFiniteError as error:
        print(textwrap.indent(error.origin.format(), "  "))


def _train_step(model: nn.Module, points: Tensor, colours: Tensor) -> None:
    rendered = model(points)
    loss = (rendered - colours).square().mean()
    loss.backward()


def _last_frame(warning: str) -> str:
    """The forward line at which anomaly mode points."""
    frames = re.findall(r'  File ".*\n.*', warning)
    return next(frame for frame in reversed(frames) if __file__ in frame)
