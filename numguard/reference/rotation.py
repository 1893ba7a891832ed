"""Rotations, through quaternions (w, x, y, z). No matmul, which autocast and TF32 would round.

Inputs come in the type of the arithmetic. A matrix is first replaced by its nearest rotation, and
what has none by the identity.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from numguard.reasons import DOMAIN, NONFINITE_INPUT, OVERFLOW, ZERO_DENOMINATOR
from numguard.reference.outcome import Outcome, first_reason
from numguard.reference.trigonometry import angle_ratio, turn

_STEPS = {torch.float32: 6, torch.float64: 7}  # of Newton's iteration, for any matrix


def axis_angle_to_matrix(x: Tensor, wanted: int) -> Outcome:
    genuine = x.detach().square().sum(-1).isfinite()
    vector = torch.where(genuine[..., None], x, 0.0)
    cosine, sinc = turn(vector.square().sum(-1, keepdim=True) / 4)
    value = _matrix_of(torch.cat([cosine, vector * (sinc / 2)], -1))
    return _outcome(value, genuine, OVERFLOW, x)


def quaternion_to_matrix(x: Tensor, wanted: int) -> Outcome:
    unit, genuine = _unit(x)
    return _outcome(_matrix_of(unit), genuine, ZERO_DENOMINATOR, x)


def matrix_to_quaternion(x: Tensor, wanted: int) -> Outcome:
    rotation, genuine = _nearest(x)
    return _outcome(_unit(_pivoted(rotation))[0], genuine, DOMAIN, x.flatten(-2))


def matrix_to_axis_angle(x: Tensor, wanted: int) -> Outcome:
    rotation, genuine = _nearest(x)
    q = _unit(_pivoted(rotation))[0]
    w, vector = q[..., :1], q[..., 1:]
    value = 2 * angle_ratio(vector.square().sum(-1, keepdim=True), w) * vector
    return _outcome(value, genuine, DOMAIN, x.flatten(-2))


def rotation_angle(a: Tensor, b: Tensor, wanted: int) -> Outcome:
    a, b = torch.broadcast_tensors(a, b)
    if a.shape[-1] == 4:
        (first, has_first), (second, has_second) = _unit(a), _unit(b)
        genuine, q = has_first & has_second, _between_quaternions(first, second)
        reason, rows = ZERO_DENOMINATOR, (a, b)
    else:
        (first, has_first), (second, has_second) = _nearest(a), _nearest(b)
        genuine, q = has_first & has_second, _pivoted(_between_matrices(first, second))
        reason, rows = DOMAIN, (a.flatten(-2), b.flatten(-2))
    w, vector = q[..., 0], q[..., 1:]
    size = vector.detach().abs().amax(-1)
    turns = genuine & (size > 0)
    size = torch.where(turns, size, 1.0)
    scaled = torch.where(turns[..., None], vector, 1.0) / size[..., None]
    angle = 2 * torch.atan2(scaled.square().sum(-1).sqrt() * size, w.abs())
    smooth = turns & (w != 0)
    value = torch.where(smooth, angle, torch.where(turns, angle.detach(), 0.0))
    found = _outcome(value, genuine, reason, *rows)
    kink = genuine & ~smooth
    return found._replace(codes=torch.where(kink, DOMAIN, found.codes)) if wanted else found


def nearest_rotation(x: Tensor, svd: Callable[[Tensor], Sequence[Tensor]]) -> Outcome:
    """As csrc/core/procrustes.h. Each of Newton's steps doubles the orders of derivatives."""
    finite = x.isfinite().all(-1).all(-1)
    identity = torch.eye(3, dtype=x.dtype, device=x.device)
    x = torch.where(finite[..., None, None], x, identity)
    size = x.detach().abs().amax((-1, -2), keepdim=True)
    # A power of two, so that the SVD rounds as the kernel's does, and judges as it does.
    size = torch.where(size > 0, size / (2 * size.frexp()[0]), 1.0)
    scaled = x.detach() / size
    u, values, vh = svd(scaled)
    is_last = identity[2] > 0
    mirrors = _determinant(u) * _determinant(vh) < 0
    signs = torch.where(mirrors[..., None] & is_last, -1.0, 1.0)
    u, values = u * signs[..., None, :], values * signs
    spread = u[..., 1:].abs().sum(-1)[..., None] * vh[..., 1:, :].abs().sum(-2)[..., None, :]
    blur = 2 * torch.finfo(x.dtype).eps * (spread * scaled.abs()).sum((-1, -2))
    least = 2.0**-472 if x.dtype is torch.float64 else 2.0**-46
    genuine = finite & (values[..., 1] + values[..., 2] > blur + least)

    # In the basis of the vectors the matrix is diagonal, and its nearest rotation the identity.
    change = torch.where(genuine[..., None, None], x - x.detach(), 0.0) / size
    values = torch.where(genuine[..., None], values, 1.0)
    matrix, turned = values.diag_embed() + _product(u.mT, _product(change, vh.mT)), identity
    for _ in range(2):
        seen = _product(turned.mT, matrix)
        # Not the trace less the diagonal, in which two small values would be lost.
        own = seen.diagonal(0, -2, -1)
        system = torch.where(
            identity > 0, (own.roll(1, -1) + own.roll(-1, -1)).diag_embed(), -(seen + seen.mT) / 2
        )
        pull = (seen.mT - seen).roll((-1, -2), (-2, -1)).diagonal(0, -2, -1)
        units = system.detach().diagonal(0, -2, -1)
        system = system / units[..., None]
        step = (_cofactors(system) * (pull / units)[..., None]).sum(-2)
        step = step / _determinant(system)[..., None]
        quaternion = _unit(torch.cat([torch.ones_like(step[..., :1]), step / 2], -1))[0]
        turned = _product(turned, _matrix_of(quaternion))
    codes = first_reason(~genuine, DOMAIN, (~finite, NONFINITE_INPUT))
    return Outcome(_product(u, _product(turned, vh)), genuine, codes)


def _outcome(value: Tensor, genuine: Tensor, if_finite: int, *rows: Tensor) -> Outcome:
    finite = rows[0].isfinite().all(-1) & rows[-1].isfinite().all(-1)
    codes = first_reason(~genuine, if_finite, (~finite, NONFINITE_INPUT))
    return Outcome(value, genuine, codes)


def _unit(q: Tensor) -> tuple[Tensor, Tensor]:
    """The quaternion at unit length, and where it has one."""
    size = q.detach().abs().amax(-1, keepdim=True)
    exists = size.isfinite() & (size > 0)
    identity = (torch.arange(4, device=q.device) == 0).to(q.dtype)
    q = torch.where(exists, q, identity) / torch.where(exists, size, 1.0)
    return q / q.square().sum(-1, keepdim=True).sqrt(), exists[..., 0]


def _matrix_of(q: Tensor) -> Tensor:
    w, x, y, z = q.unbind(-1)
    rows = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
        [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
        [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
    ]
    return torch.stack([torch.stack(row, -1) for row in rows], -2)


def _pivoted(matrix: Tensor) -> Tensor:
    """Of the products 4 q_i q_j, the row with the largest square; with w >= 0."""
    m = matrix.flatten(-2).unbind(-1)
    ww, xx = 1 + m[0] + (m[4] + m[8]), 1 + m[0] - (m[4] + m[8])
    yy, zz = 1 - m[0] + (m[4] - m[8]), 1 - m[0] - (m[4] - m[8])
    wx, wy, wz = m[7] - m[5], m[2] - m[6], m[3] - m[1]
    xy, xz, yz = m[1] + m[3], m[2] + m[6], m[5] + m[7]
    products = (ww, wx, wy, wz), (wx, xx, xy, xz), (wy, xy, yy, yz), (wz, xz, yz, zz)
    rows = [torch.stack(row, -1) for row in products]
    row = torch.where(
        (torch.maximum(yy, zz) > torch.maximum(ww, xx))[..., None],
        torch.where((zz > yy)[..., None], rows[3], rows[2]),
        torch.where((xx > ww)[..., None], rows[1], rows[0]),
    )
    return torch.where(row[..., :1] < 0, -row, row)


def _nearest(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest rotation, and where there is one. csrc/core/nearest_rotation.h has the method."""
    limits, fixed = torch.finfo(matrix.dtype), matrix.detach()
    first, second, third = _scaled(fixed).unbind(-2)
    ahead, behind = second.roll(-1, -1) * third.roll(1, -1), second.roll(1, -1) * third.roll(-1, -1)
    terms = (first.abs() * (ahead.abs() + behind.abs())).sum(-1)
    exists = (first * (ahead - behind)).sum(-1) > 8 * limits.eps * terms + 64 * limits.tiny
    identity = torch.eye(3, dtype=matrix.dtype, device=matrix.device)
    x = torch.where(exists[..., None, None], matrix, identity)
    for _ in range(_STEPS[matrix.dtype]):
        x = _scaled(x)
        x = x + _scaled(_cofactors(x))
    x = x * (3 / x.square().sum((-1, -2), keepdim=True)).sqrt()
    # A rotation keeps its own digits.
    is_given = (x.detach() - fixed).abs().amax((-1, -2), keepdim=True) <= 8 * limits.eps
    return torch.where(is_given, fixed + (x - x.detach()), x), exists


def _scaled(matrix: Tensor) -> Tensor:
    matrix = matrix / matrix.detach().abs().amax((-1, -2), keepdim=True)
    return matrix * matrix.square().sum((-1, -2), keepdim=True).rsqrt()


def _cofactors(matrix: Tensor) -> Tensor:
    return torch.linalg.cross(matrix.roll(-1, -2), matrix.roll(1, -2))


def _determinant(matrix: Tensor) -> Tensor:
    return (matrix * _cofactors(matrix))[..., 0, :].sum(-1)


def _product(a: Tensor, b: Tensor) -> Tensor:
    return _between_matrices(a.mT, b)


def _between_matrices(a: Tensor, b: Tensor) -> Tensor:
    first, second, third = (a[..., :, :, None] * b[..., :, None, :]).unbind(-3)
    return first + second + third


def _between_quaternions(a: Tensor, b: Tensor) -> Tensor:
    """In an order in which equal ones cancel exactly."""
    p, q = a.unbind(-1), b.unbind(-1)
    vector = [
        (p[0] * q[i] - p[i] * q[0]) - (p[j] * q[k] - p[k] * q[j])
        for i, j, k in ((1, 2, 3), (2, 3, 1), (3, 1, 2))
    ]
    return torch.stack([(a * b).sum(-1), *vector], -1)
