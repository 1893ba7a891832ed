"""A whole training step with `StepGuard`, beside the same step without it."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from benchmarks.harness import Case
from numguard.training import StepGuard

PATIENCE = 5  # whole steps are slow and noisy, so they are timed this many times longer

_CLASSES = 1000
_TARGETS = {"unguarded": 0.98}


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            _convolution(inputs, outputs, 3, stride),
            nn.ReLU(),
            _convolution(outputs, outputs, 3, 1),
        )
        self.shortcut = _convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        return (self.body(images) + self.shortcut(images)).relu()


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


def resnet18() -> nn.Module:
    """11.7 million parameters in 62 tensors, and 60 buffers."""
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        _convolution(3, 64, 7, 2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        *map(Residual, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, _CLASSES),
    )


def transformer() -> nn.Module:
    """3.7 million parameters in 51 tensors: four layers of width 256."""
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(4))
    return nn.Sequential(nn.Embedding(_CLASSES, 256), *layers, nn.Linear(256, _CLASSES))


def cases(device: torch.device) -> Iterator[Case]:
    on_gpu = device.type == "cuda"
    tokens = torch.randint(_CLASSES, (64, 256) if on_gpu else (8, 64), device=device)
    images = torch.randn((128, 3, 224, 224) if on_gpu else (8, 3, 96, 96), device=device)
    labels = torch.randint(_CLASSES, (len(images),), device=device)
    for name, build, inputs, targets in (
        ("transformer", transformer, tokens, tokens.roll(1, 1).flatten()),
        ("ResNet-18", resnet18, images, labels),
    ):
        label = f"{name}, batch {'x'.join(map(str, inputs.shape))}"
        yield from _cases(label, build().to(device), inputs, targets)


def _cases(label: str, model: nn.Module, inputs: Tensor, targets: Tensor) -> Iterator[Case]:
    # Both sides share the model and the optimizer, so that they differ in nothing but the guard.
    # The tiny learning rate keeps the gradients from decaying into slow subnormal numbers.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-7, fused=True)
    guard = StepGuard(model, optimizer)

    def train(finish: Callable[[Tensor], object]) -> Tensor:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs).flatten(0, -2), targets)
        loss.backward()
        finish(loss)
        return loss

    def unguarded() -> Tensor:
        return train(lambda loss: optimizer.step())

    yield Case(f"step: {label}", lambda: train(guard.step), {"unguarded": unguarded}, 0, _TARGETS)

    # A whole step varies by more than the guard costs. This leaves out forward and backward, so
    # the difference between the two times is that cost, with little noise.
    loss = unguarded()
    yield Case(f"optimizer only: {label}", lambda: guard.step(loss), {"unguarded": optimizer.step})
