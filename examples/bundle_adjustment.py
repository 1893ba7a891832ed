"""Bundle adjustment from a start with points on and behind a camera's plane."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

import numguard

FOCAL, CENTRE = torch.tensor([500.0, 500.0]), torch.tensor([320.0, 240.0])
LENS = torch.tensor([-0.1, 0.0, 0.0, 0.0])
NEAR = 0.5

Projector = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def plain(points: Tensor, poses: Tensor) -> tuple[Tensor, Tensor]:
    local = points @ poses[:, :, :3].mT + poses[:, None, :, 3]
    ray = local[..., :2] / local[..., 2:]
    pixels = ray * (1 + LENS[0] * ray.square().sum(-1, keepdim=True)) * FOCAL + CENTRE
    return torch.cat([pixels, local[..., 2:]], -1), torch.ones_like(local[..., 2], dtype=torch.bool)


def guarded(points: Tensor, poses: Tensor) -> tuple[Tensor, Tensor]:
    return numguard.safe_project(
        points[None], FOCAL[None], CENTRE, pose=poses, distortion=LENS, near=NEAR, return_mask=True
    )


def poses_at(positions: Tensor) -> Tensor:
    return torch.cat([torch.eye(3).expand(len(positions), 3, 3), -positions[..., None]], -1)


def adjust(project: Projector) -> tuple[float, int]:
    """The final mean error in pixels, and how many observations are still invalid."""
    torch.manual_seed(0)
    truth = torch.rand(200, 3) * 2 + torch.tensor([-1, -1, 3])
    positions = torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 1, 0], [-1, -1, 0.5]])
    observed = plain(truth, poses_at(positions))[0][..., :2]

    points = truth + 0.2 * torch.randn_like(truth)
    points[:5, 2], points[5:10, 2] = 0, -1  # failed triangulations
    moving = positions[2:] + 0.1  # the first two cameras fix the origin and the scale
    optimizer = torch.optim.Adam([points.requires_grad_(), moving.requires_grad_()], lr=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 600)
    for _ in range(600):
        projected, valid = project(points, poses_at(torch.cat([positions[:2], moving])))
        error = (
            numguard.safe_norm(projected[..., :2] - observed)
            if project is guarded
            else (projected[..., :2] - observed).norm(dim=-1)
        )
        # An invalid point keeps its depth and that depth's gradient, which pulls it back in front.
        loss = torch.where(valid, error, -100 * projected[..., 2]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return error.mean().item(), int((~valid).sum())


if __name__ == "__main__":
    for label, projector in (("plain torch", plain), ("numguard", guarded)):
        pixels, invalid = adjust(projector)
        print(f"{label}: mean error {pixels:.3f} px, {invalid} invalid observations")
    print("on the way:", numguard.events())
