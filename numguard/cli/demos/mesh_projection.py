"""A mesh regressor whose loader projects one vertex that lies on the camera plane."""

from __future__ import annotations

import textwrap
from collections.abc import Callable

import numpy as np
import torch

import numguard

TITLE = "One vertex with z = 0 turns every weight into NaN"

_VERTICES, _SAMPLES, _BAD_SAMPLE, _BAD_VERTEX = 6890, 32, 17, 4794
_FOCAL, _CENTRE = np.full(2, 1500, np.float32), np.full(2, 500, np.float32)
_TO_CROP = np.eye(2, dtype=np.float32) / 1000

Sample = dict[str, np.ndarray]


def _plain_projection(mesh: np.ndarray) -> np.ndarray:
    return mesh[:, :2] / mesh[:, 2:] * _FOCAL + _CENTRE


def _checked_projection(mesh: np.ndarray) -> np.ndarray:
    return numguard.safe_project(mesh, _FOCAL, _CENTRE, keep_depth=False, on_bad="raise")


class _Meshes(torch.utils.data.Dataset[Sample]):
    def __init__(self, project: Callable[[np.ndarray], np.ndarray]) -> None:
        random = np.random.default_rng(0)
        self.project = project
        self.poses = random.normal(size=(_SAMPLES, 4)).astype(np.float32)
        self.rest = random.uniform(-0.5, 0.5, (_VERTICES, 3)).astype(np.float32)
        self.blend = random.normal(0, 0.05, (_VERTICES, 3, 4)).astype(np.float32)

    def __len__(self) -> int:
        return _SAMPLES

    def __getitem__(self, index: int) -> Sample:
        mesh = self.rest + self.blend @ self.poses[index]
        # Outdated extrinsics put this one camera inside the body, level with a vertex.
        mesh[:, 2] += -mesh[_BAD_VERTEX, 2] if index == _BAD_SAMPLE else 5
        with np.errstate(all="ignore"):
            return {"pose": self.poses[index], "mesh": self.project(mesh) @ _TO_CROP}


def _train(guarded: bool) -> tuple[torch.nn.Module, list[float], set[str]]:
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 2 * _VERTICES)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    batches = list(torch.utils.data.DataLoader(_Meshes(_plain_projection), batch_size=8))
    losses, faults = [], set()
    for batch in batches * 40:
        if guarded and not (report := numguard.check_finite_({"targets": batch}, on_bad="report")):
            faults.add(str(report))
            continue
        loss = (model(batch["pose"]) - batch["mesh"].flatten(1)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model, losses, faults


def run() -> None:
    for label, guarded in (("plain torch", False), ("numguard", True)):
        model, losses, faults = _train(guarded)
        weights = "finite" if numguard.all_finite(list(model.parameters())) else "NaN"
        print(
            f"{label + ':':13}loss {losses[0]:.3g} -> {losses[-1]:.3g}; the weights are {weights}"
        )
        for fault in faults:
            print(textwrap.indent(f"check_finite_ held back one batch: {fault}", "  "))
    try:
        numguard.CheckedDataset(_Meshes(_checked_projection))[_BAD_SAMPLE]
    except numguard.NonFiniteError as error:
        print("With safe_project in the loader, the cause has a name:")
        print(textwrap.indent(str(error), "  "))
