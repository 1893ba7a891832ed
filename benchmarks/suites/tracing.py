"""A healthy training step under `trace`, against the same step untraced and under anomaly mode."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import numguard
from benchmarks.harness import Case
from numguard._torch.for_tracing import DispatchMode

PATIENCE = 5  # whole steps are slow and noisy, so they are timed this many times longer

_TARGET, _TARGET_FOR_TINY_OPS = 0.87, 0.5  # 1.15 and 2 times the untraced step


class Nerf(nn.Module):
    """The original NeRF network: ten octaves of encoding, eight layers of 256, and one skip."""

    def __init__(self) -> None:
        super().__init__()
        widths = [63, 256, 256, 256, 256, 256 + 63, 256, 256]
        self.layers = nn.ModuleList(nn.Linear(width, 256) for width in widths)
        self.head = nn.Linear(256, 4)

    def forward(self, points: Tensor) -> Tensor:
        octaves = 2.0 ** torch.arange(10, device=points.device)
        angles = (points[..., None] * octaves).flatten(-2)
        hidden = code = torch.cat([points, angles.sin(), angles.cos()], dim=-1)
        for depth, layer in enumerate(self.layers):
            hidden = layer(torch.cat([hidden, code], dim=-1) if depth == 5 else hidden).relu()
        raw = self.head(hidden)
        opacity = 1 - torch.exp(-F.softplus(raw[..., 3:]) / points.shape[1])
        weights = opacity * torch.cumprod(1 - opacity, dim=1)
        return (weights * raw[..., :3].sigmoid()).sum(dim=1)


class Block(nn.Module):
    """Attention is written out, so that every layer makes scores that hold -inf."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        length = x.shape[1]
        query, key, value = self.attend(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        future = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
        scores = (query @ key.mT / math.sqrt(key.shape[-1])).masked_fill(future, -math.inf)
        x = x + self.merge((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class _IdleMode(DispatchMode):
    """What torch charges for showing each op to Python, whatever is then done with it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def cases(device: torch.device) -> Iterator[Case]:
    torch.manual_seed(0)
    nerf = Nerf().to(device)
    points, colours = torch.rand(128, 64, 3, device=device), torch.rand(128, 3, device=device)
    yield _case("NeRF 8x256, 8,192 samples", nerf, lambda: F.mse_loss(nerf(points), colours))

    for width, layers, batch, length in ((256, 4, 8, 128), (64, 2, 8, 32)):
        yield _transformer_case(width, layers, batch, length, device)


def _transformer_case(
    width: int, layers: int, batch: int, length: int, device: torch.device
) -> Case:
    blocks = (Block(width, heads=4) for _ in range(layers))
    model = nn.Sequential(nn.Embedding(256, width), *blocks, nn.Linear(width, 256)).to(device)
    tokens = torch.randint(256, (batch, length + 1), device=device)

    def loss() -> Tensor:
        return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    case = _case(f"transformer {layers}x{width}, {batch}x{length} tokens", model, loss)
    if width < 128:  # here to show the fixed cost of an op, which no arithmetic hides at this size
        case.targets["untraced"] = _TARGET_FOR_TINY_OPS
    return case


def _case(name: str, model: nn.Module, loss: Callable[[], Tensor]) -> Case:
    # So small a rate that the work is the same in every round.
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-8)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    def traced_step() -> None:
        with numguard.trace(model):
            step()

    def anomaly_step() -> None:
        with torch.autograd.set_detect_anomaly(True):
            step()

    def idle_step() -> None:
        with _IdleMode():
            step()

    peers: dict[str, Callable[[], object]] = {
        "untraced": step,
        "anomaly mode": anomaly_step,
        "idle mode": idle_step,
    }
    return Case(f"trace: {name}", traced_step, peers, 0, {"untraced": _TARGET, "anomaly mode": 1})
