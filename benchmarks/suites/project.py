"""Projection."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, where

import numguard
from benchmarks.harness import Case, compiled, on_inputs, with_backward

LENS = [0.1, -0.02, 0.003, -0.002, 0.01]


def _unguarded(points: Tensor, focal: Tensor, centre: Tensor) -> Tensor:
    return torch.cat([points[..., :2] / points[..., 2:] * focal + centre, points[..., 2:]], -1)


def _hand_guarded(points: Tensor, focal: Tensor, centre: Tensor) -> Tensor:
    z = points[..., 2:]
    fine = z.abs() > 1e-8
    return torch.cat([where(fine, points[..., :2] / where(fine, z, 1) * focal + centre, 0), z], -1)


def _through_a_lens(
    points: Tensor, focal: Tensor, centre: Tensor, pose: Tensor, lens: Tensor
) -> Tensor:
    x, y, z = (points @ pose[:, :3].T + pose[:, 3]).unbind(-1)
    k1, k2, p1, p2, k3 = lens
    x, y = x / z, y / z
    r2, xy2 = x * x + y * y, 2 * x * y
    radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
    u = (x * radial + p1 * xy2 + p2 * (r2 + 2 * x * x)) * focal[0] + centre[0]
    v = (y * radial + p1 * (r2 + 2 * y * y) + p2 * xy2) * focal[1] + centre[1]
    return torch.stack([u, v, z], -1)


def _functions(wrap: Callable[[Any], Any] = lambda function: function) -> dict[str, Any]:
    functions = {
        "numguard": numguard.safe_project,
        "unguarded": _unguarded,
        "hand-guarded": _hand_guarded,
        "compile": compiled(_hand_guarded),
    }
    return {name: wrap(function) for name, function in functions.items()}


def cases(device: torch.device) -> Iterator[Case]:
    on_cpu = device.type == "cpu"
    millions = 1 if on_cpu else 32  # enough to fill a GPU
    size = f"{millions}M"

    def draw(count: int = millions * 10**6, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        points = torch.rand(count, 3, device=device) + torch.tensor([-0.5, -0.5, 2], device=device)
        return [
            each.to(device, dtype)
            for each in (points, torch.tensor([1500, 1400]), torch.tensor([320, 240]))
        ]

    def changed(change: Callable[[Tensor], Tensor]) -> list[Tensor]:
        points, *camera = draw()
        return [change(points), *camera]

    focal, centre = draw(8)[1:]
    as_numbers = {
        "numguard": lambda points: numguard.safe_project(points, (1500, 1400), (320, 240)),
        "unguarded": lambda points: _unguarded(points, focal, centre),
    }
    yield on_inputs(
        "safe_project, 8 points, camera as tuples",
        as_numbers,
        lambda: draw(8)[:1],
        {"unguarded": 2.5} if on_cpu else {},
    )
    yield on_inputs(
        "safe_project, 6,890 points",
        _functions(),
        lambda: draw(6890),
        {"unguarded": 8, "hand-guarded": 8} if on_cpu else {},
    )
    targets: dict[str, float] = (
        {"unguarded": 8, "hand-guarded": 14, "compile": 1} if on_cpu else {"unguarded": 3}
    )
    yield on_inputs(f"safe_project, {size} points", _functions(), draw, targets)
    if not on_cpu:
        yield on_inputs("safe_project, 1M points", _functions(), lambda: draw(10**6), targets)
    yield on_inputs(
        f"safe_project, {size}, forward and backward",
        _functions(with_backward),
        lambda: changed(Tensor.requires_grad_),
        {"unguarded": 10} if on_cpu else {},
    )
    variants: dict[str, Callable[[], list[Tensor]]] = {
        f"{size} float16": lambda: draw(dtype=torch.float16),
        f"{size} bfloat16": lambda: draw(dtype=torch.bfloat16),
        f"{size} float64": lambda: draw(dtype=torch.float64),
        f"{size} transposed": lambda: changed(lambda points: points.t().contiguous().t()),
        f"{size} half bad": lambda: changed(
            lambda points: points * torch.rand_like(points[:, :1]).round()
        ),
        "10M": lambda: draw(10_000_000),
    }
    for variant, make in variants.items():
        yield on_inputs(f"safe_project, {variant}", _functions(), make)
    if on_cpu:
        eager = {name: function for name, function in _functions().items() if name != "compile"}
        yield on_inputs("safe_project, 1M one thread", eager, draw, threads=1)

    def ours(points: Any, focal: Any, centre: Any, pose: Any, lens: Any) -> Any:
        return numguard.safe_project(points, focal, centre, pose=pose, distortion=lens)

    def whole_camera() -> list[Tensor]:
        return [
            x.requires_grad_()
            for x in (*draw(), torch.eye(3, 4, device=device), torch.tensor(LENS, device=device))
        ]

    functions = {
        "numguard": ours,
        "unguarded": _through_a_lens,
        "compile": compiled(_through_a_lens),
    }
    yield on_inputs(
        f"safe_project, {size}, pose and lens, forward and backward",
        {name: with_backward(function) for name, function in functions.items()},
        whole_camera,
        {"unguarded": 10, "compile": 1} if on_cpu else {},
    )
    if on_cpu and importlib.util.find_spec("cv2"):
        import cv2

        points, matrix = (
            draw(100_000)[0].numpy(),
            np.array([[1500, 0, 320], [0, 1400, 240], [0, 0, 1.0]]),
        )
        pose, lens, still = np.eye(3, 4), np.array(LENS), np.zeros(3)
        yield Case(
            "safe_project, 100,000 points in NumPy, pose and lens",
            lambda: numguard.safe_project(
                points, matrix, pose=pose, distortion=lens, keep_depth=False
            ),
            {"cv2.projectPoints": lambda: cv2.projectPoints(points, still, still, matrix, lens)},
            points.nbytes * 5 // 3,
            {"cv2.projectPoints": 5},
        )
