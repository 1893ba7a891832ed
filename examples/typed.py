"""What a type checker knows about numguard's results. `make lint` holds this file to it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from typing_extensions import assert_type

import numguard
from numguard.typing import OnBad

Array = NDArray[Any]


def tensors_give_tensors(points: Tensor, weight: torch.nn.Parameter, on_bad: OnBad) -> None:
    assert_type(numguard.safe_div(points, 2.0, on_bad=on_bad), Tensor)
    assert_type(numguard.safe_div(1, points, overflow="saturate"), Tensor)
    assert_type(numguard.safe_sqrt(weight), Tensor)
    assert_type(numguard.safe_norm(points, ord=1), Tensor)
    assert_type(numguard.safe_svd(points).Vh, Tensor)
    assert_type(numguard.safe_index(points, torch.tensor([0]), on_bad="defer"), Tensor)
    assert_type(numguard.check_index(torch.tensor([0]), 3), Tensor)
    assert_type(numguard.safe_project(points, np.eye(3)), Tensor)


def arrays_give_arrays(points: Array) -> None:
    assert_type(numguard.safe_normalize(points), Array)
    assert_type(numguard.safe_div(points, 2), Array)
    assert_type(numguard.safe_log(points, return_mask=True), tuple[Array, Array])


def a_mask_makes_a_pair(points: Tensor) -> None:
    camera = numguard.colmap_camera("SIMPLE_PINHOLE", [500, 320, 240])
    pair = numguard.safe_project(points, 500, (320, 240), image_size=(640, 480), return_mask=True)
    assert_type(pair, tuple[Tensor, Tensor])
    assert_type(numguard.safe_unproject(points[:, :2], **camera), Tensor)
    (values, _), finite = numguard.safe_eigh(points.T @ points, return_mask=True)
    assert_type((values, finite), tuple[Tensor, Tensor])
    voxels = numguard.CoordinateMap([[0, 0]])
    assert_type(voxels.lookup(torch.tensor([[0, 0]]), return_mask=True), tuple[Tensor, Tensor])


def mistakes_are_caught(x: Tensor) -> None:
    """mypy fails on an `ignore` that is not needed."""
    numguard.safe_sqrt(x, on_bad="rise")  # type: ignore[call-overload]
    numguard.safe_sqrt(x, fill=1.0)  # type: ignore[call-overload]
    numguard.safe_index_add_(x, 0, x, x, on_bad="fill")  # type: ignore[call-overload]
    numguard.safe_sqrt(x, return_mask=True).sum()  # type: ignore[attr-defined]
    numguard.check_finite_(x, on_bad="drop")  # type: ignore[arg-type]


if __name__ == "__main__":
    cloud = torch.rand(5, 3) + 1
    tensors_give_tensors(cloud, torch.nn.Parameter(cloud), "raise")
    arrays_give_arrays(cloud.numpy())
    a_mask_makes_a_pair(cloud)
