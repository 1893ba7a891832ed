import math

import torch

import numguard as ng
from tests.tracing.hints.support import Case


def rotate(w, v):
    angle, across = w.square().sum().sqrt(), torch.linalg.cross(w, v)
    second = (1 - angle.cos()) / angle**2 * torch.linalg.cross(w, across)
    return v + angle.sin() / angle * across + second


def geodesic(matrix):
    # Not `clamp`, which from torch 2.14 on passes no gradient at its bound.
    return ((matrix.trace() - 1) / 2).acos()


def unproject_fisheye(pixels):
    angle = pixels.norm(dim=-1, keepdim=True)
    return torch.cat([pixels / angle * angle.sin(), angle.cos()], -1)


def visible_rays(pixels):
    rays, mask = ng.safe_unproject(pixels, model="fisheye", return_mask=True)
    return rays[mask]


# fmt: off
CASES = [
    Case("rotation", [0, 0, 0], lambda w: rotate(w, torch.eye(3)[0])[1],
         lambda w: ng.safe_axis_angle_to_matrix(w)[1, 0], 0, [0, 0, 1]),
    Case("rotation", [[1, 0, 0], [0, -1, 0], [0, 0, -1]], geodesic, ng.safe_rotation_angle,
         math.pi, [[0] * 3] * 3),
    Case("unprojection", [[0, 0]], unproject_fisheye, visible_rays, [[0, 0, 1]], [[1, 1]]),
]
# fmt: on
