"""A training step with `StepGuard`, `watch`, `run --fast` or `run --guard`, and their parts."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.harness import Case
from numguard.training import StepGuard
from numguard.training.loops.fast_run import FastRun
from numguard.training.unasked.every_optimizer import EveryOptimizer, Settings

PATIENCE = 5  # whole steps are slow and noisy, so they are timed this many times longer

_CLASSES = 1000
_TARGETS, _ADDED = {"unguarded": 0.98}, {"guarded": 0.99}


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


def tiny_resnet50() -> nn.Module:
    """ResNet-50's 161 parameters, 159 buffers and tree of modules, with two channels throughout."""

    def block(is_first: bool) -> nn.Module:
        layers = (
            layer for _ in range(3) for layer in (nn.Conv2d(2, 2, 1, bias=False), nn.BatchNorm2d(2))
        )
        return nn.Sequential(*layers, nn.ReLU(), *[_convolution(2, 2, 1, 1)] * is_first)

    stages = (nn.Sequential(*(block(at == 0) for at in range(count))) for count in (3, 4, 6, 3))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 2)
    return nn.Sequential(_convolution(2, 2, 1, 1), nn.ReLU(), *stages, *head)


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
        for is_fused in (True, False):
            yield from _script_case(label, build().to(device), inputs, targets, is_fused)
        yield from _cases(label, build().to(device), inputs, targets)
    yield from _host_cases(device)


def _script_case(
    label: str, model: nn.Module, inputs: Tensor, targets: Tensor, is_fused: bool
) -> Iterator[Case]:
    loader: Any = torch.utils.data.DataLoader(range(10**9), batch_size=None)  # type: ignore[arg-type]
    next_plainly, batches = iter(loader).__next__, iter(loader)
    guards = EveryOptimizer(Settings())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-7, fused=is_fused or None)

    def train(is_guarded: bool) -> None:
        guards.is_paused = not is_guarded
        next(batches) if is_guarded else next_plainly()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs).flatten(0, -2), targets).backward()
        optimizer.step()

    name = f"step under --guard{'' if is_fused else ', not fused'}: {label}"
    yield Case(name, lambda: train(True), {"unguarded": lambda: train(False)}, 0, _TARGETS)
    guards.close()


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

    watched = guard.watch(itertools.repeat((inputs, targets)))
    peers: dict[str, Callable[[], object]] = {"guarded": lambda: train(other_guard.step)}
    other_guard = StepGuard(model, optimizer)
    yield Case(
        f"step in watch: {label}", lambda: (next(watched), train(guard.step)), peers, 0, _ADDED
    )

    fast = FastRun(lambda _: None, lambda: None)
    batches = iter(torch.utils.data.DataLoader(range(10**9), batch_size=None))  # type: ignore[arg-type]

    def under_fast(is_on: bool) -> Tensor:
        fast.is_paused = not is_on
        next(batches)
        return unguarded() if is_on else train(guard.step)

    peers = {"guarded": lambda: under_fast(False)}
    yield Case(f"step under --fast: {label}", lambda: under_fast(True), peers, 0, _ADDED)
    fast.close()

    # With `rewind=100` one step in 201 makes a copy, so a copy that takes two steps adds 1%.
    rewinding = StepGuard(model, optimizer, rewind=1)
    peers = {"guarded": lambda: [train(guard.step) for _ in range(3)]}
    name = f"three steps and a copy for rewind: {label}"
    yield Case(name, lambda: [train(rewinding.step) for _ in range(3)], peers, 0, {"guarded": 0.6})

    # A whole step varies by more than the guard costs. This leaves out forward and backward, so
    # the difference between the two times is that cost, with little noise.
    loss = unguarded()
    yield Case(f"optimizer only: {label}", lambda: guard.step(loss), {"unguarded": optimizer.step})


def _host_cases(device: torch.device) -> Iterator[Case]:
    """What the guard adds to a deferred step, beside the optimizer's own part of it."""
    everything = {"max_grad_norm": 1e9, "spikes": 6.0, "scaler": True}
    for label, options, watches in (
        ("", {}, False),
        (", clipping", {"max_grad_norm": 1e9}, False),
        (", clipping, spikes and a scaler", everything, False),
        (", in watch", {}, True),
    ):
        yield _host_case(f"guard alone: 161 tiny tensors{label}", device, options, watches)


def _host_case(name: str, device: torch.device, options: dict[str, Any], watches: bool) -> Case:
    model, images = tiny_resnet50().to(device), torch.randn(4, 2, 2, 2, device=device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    scaler = torch.amp.GradScaler(
        device.type, 1.0, growth_interval=10**9, enabled="scaler" in options
    )
    loss = model(images).sum()
    scaler.scale(loss).backward()
    step = optimizer.step
    step()
    vars(optimizer)["step"] = lambda: None
    guard = StepGuard(model, optimizer, defer=True, **{**options, "scaler": scaler})
    items = itertools.repeat(images)
    batches = guard.watch(items) if watches else items

    def guarded() -> None:
        next(batches)
        guard.parts.buffers.begin_step()  # as the model's call would
        guard.step(loss)

    return Case(name, guarded, {"fused AdamW": step})
