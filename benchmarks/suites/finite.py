"""Finite checks and clipping."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import numguard
from benchmarks.harness import Case, compiled, rotating
from numguard.typing import OnNonFinite

M = 2**20


def _case(
    name: str,
    make: Callable[[], list[Tensor]],
    device: torch.device,
    targets: dict[str, float] | None = None,
    threads: int | None = None,
    **extra: Callable[[Any], object],
) -> Case:
    size = sum(each.nbytes for each in make())
    inputs = rotating(make, size, device)
    found, one = torch.zeros(1, device=device), torch.ones(1, device=device)

    def amp(tensors: list[Tensor]) -> None:
        torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, one)

    peers: dict[str, Callable[[Any], object]] = {"isfinite loop": _loop, "AMP kernel": amp, **extra}
    # Like its peers, it leaves the verdict on the device.
    mode: OnNonFinite = "report" if device.type == "cuda" or "half bad" in name else "raise"
    return Case(
        f"check_finite_, {name}",
        lambda: numguard.check_finite_(inputs(), on_bad=mode),
        {peer: lambda call=call: call(inputs()) for peer, call in peers.items()},  # type: ignore[misc]
        size,
        targets or {},
        threads,
        fits_a_graph=True,
    )


def _loop(tensors: list[Tensor]) -> object:
    return [each.isfinite().all() for each in tensors]


def _gradients(device: torch.device) -> list[Tensor]:
    """160 tensors of 25M elements in all, with the sizes of a ResNet-50's parameters."""
    sizes = [
        64,
        256,
        512,
        2048,
        1024,
        128,
        16384,
        65536,
        262144,
        1024,
        512,
        256,
        589824,
        262144,
        1_300_000,
        512,
    ]
    return [torch.randn(size, device=device) for size in sizes * 10]


def cases(device: torch.device) -> Iterator[Case]:
    gpu = device.type == "cuda"

    def one(count: int = 32 * M, dtype: torch.dtype = torch.float32) -> Callable[[], list[Tensor]]:
        return lambda: [torch.rand(count, device=device).to(dtype)]

    def total(tensors: list[Tensor]) -> Tensor:
        return tensors[0].sum()

    fused = compiled(_loop)
    yield _case(
        "one tensor of 32M",
        one(),
        device,
        {} if gpu else {"sum": 0.95, "isfinite loop": 20},
        sum=total,
        compile=fused,
    )
    targets = {"AMP kernel": 1.8} if gpu else {"AMP kernel": 1.5, "isfinite loop": 15}
    yield _case("160 tensors, 25M in all", lambda: _gradients(device), device, targets)
    targets = {} if gpu else {"AMP kernel": 3, "isfinite loop": 50}
    yield _case(
        "1,000 tensors of 1,024",
        lambda: [torch.randn(1024, device=device) for _ in range(1000)],
        device,
        targets,
    )
    listed = [torch.randn(1024, device=device) for _ in range(1000)]
    named = {f"layers.{place}.weight": each for place, each in enumerate(listed)}
    mode: OnNonFinite = "report" if gpu else "raise"
    yield Case(
        "check_finite_, 1,000 tensors of 1,024 in a dict",
        lambda: numguard.check_finite_(named, on_bad=mode),
        {"the same in a list": lambda: numguard.check_finite_(listed, on_bad=mode)},
        targets={"the same in a list": 0.6},
    )
    yield _case("8 elements", one(8), device, sum=total)
    for dtype in ("float16", "bfloat16", "float64"):
        yield _case(
            f"32M {dtype}",
            one(dtype=getattr(torch, dtype)),
            device,
            sum=total,
            compile=compiled(_loop),
        )
    yield _case("32M transposed", lambda: [one()()[0].view(4096, -1).t()], device, sum=total)
    image = (32, 64, 128, 128)
    yield _case(
        "32M channels-last",
        lambda: [one()()[0].view(image).contiguous(memory_format=torch.channels_last)],
        device,
        sum=total,
    )
    yield _case("32M half bad", lambda: [(one()()[0] - 0.5).sqrt()], device, sum=total)
    if not gpu:
        yield _case("32M one thread", one(), device, threads=1, sum=total)
    yield _case("320M", one(320 * M), device, sum=total)

    parameters = [torch.nn.Parameter(each) for each in _gradients(device)]
    for parameter in parameters:
        parameter.grad = parameter.detach()
    yield Case(
        "clip_grad_norm_, 160 tensors, within the limit",
        lambda: numguard.clip_grad_norm_(parameters, 1e9),
        {"torch": lambda: torch.nn.utils.clip_grad_norm_(parameters, 1e9)},
        sum(each.nbytes for each in parameters),
        fits_a_graph=True,
    )
