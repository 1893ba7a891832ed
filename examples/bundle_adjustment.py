"""Bundle adjustment from the exact identity, with points on and behind a camera's plane."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

import numguard

FOCAL, CENTRE, SIZE = 500.0, (320.0, 240.0), (640, 480)
LENS = (-0.1, 0.0, 0.0, 0.0)
NEAR = 0.5

# From points, axis-angle vectors and positions: `[u, v, z]` in each camera, and which are in sight.
Projector = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def plain(points: Tensor, turns: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    angles = turns.norm(dim=-1)[:, None, None]
    cross = torch.linalg.cross(torch.eye(3)[None], turns[:, None]) / angles
    rotations = torch.eye(3) + angles.sin() * cross + (1 - angles.cos()) * cross @ cross
    local = (points - positions[:, None]) @ rotations.mT
    ray = local[..., :2] / local[..., 2:]
    pixels = ray * (1 + LENS[0] * ray.square().sum(-1, keepdim=True)) * FOCAL + torch.tensor(CENTRE)
    seen = ((pixels >= 0) & (pixels < torch.tensor(SIZE))).all(-1)
    return torch.cat([pixels, local[..., 2:]], -1), seen


def guarded(points: Tensor, turns: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    rotations = numguard.safe_axis_angle_to_matrix(turns)
    poses = torch.cat([rotations, -rotations @ positions[..., None]], -1)
    return numguard.safe_project(
        points[None],
        FOCAL,
        CENTRE,
        pose=poses,
        distortion=LENS,
        near=NEAR,
        image_size=SIZE,
        return_mask=True,
    )


def adjust(project: Projector, steps: int = 1200) -> tuple[float, float]:
    """The final mean error in pixels, and the largest error of a rotation in degrees."""
    torch.manual_seed(0)
    truth = torch.rand(200, 3) * 2 + torch.tensor([-1, -1, 4])
    true_turns = torch.tensor([[0, 0.02, 0], [0, 0.1, 0], [-0.1, 0, 0.1], [0.1, -0.1, -0.05]])
    true_positions = torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 0.7, 0], [-0.7, -0.5, 0.3]])
    observed, visible = plain(truth, true_turns, true_positions)

    points = truth + 0.2 * torch.randn_like(truth)
    points[:5, 2], points[5:10, 2] = 0, -1  # failed triangulations
    # The first two cameras fix the frame and the scale. The others start with no rotation.
    turns, positions = torch.zeros(2, 3), true_positions[2:] + 0.1
    optimizer = torch.optim.Adam([x.requires_grad_() for x in (points, turns, positions)], lr=0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        projected, seen = project(
            points, torch.cat([true_turns[:2], turns]), torch.cat([true_positions[:2], positions])
        )
        error = (projected - observed)[..., :2].norm(dim=-1)
        # A point that is out of sight has no pixel, so pull it towards the others.
        astray = (points - points.detach().mean(0)).norm(dim=-1)
        loss = torch.where(seen, error, 100 * astray)[visible].mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    worst_turn = (turns - true_turns[2:]).norm(dim=-1).max()
    return error[visible].mean().item(), worst_turn.rad2deg().item()


if __name__ == "__main__":
    for label, projector in (("plain torch", plain), ("numguard", guarded)):
        pixels, degrees = adjust(projector)
        print(f"{label}: mean error {pixels:.3f} px, rotations within {degrees:.3f} degrees")
    print("repaired on the way:", numguard.events())
