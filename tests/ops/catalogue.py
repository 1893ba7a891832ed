"""One healthy and one faulty call of every op, for the tests that hold for all of them."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch.nn import functional

import numguard as ng


class Entry(NamedTuple):
    """`x` is `(N, 3)`. `call(x, **options)` meets a fault exactly where `x` holds a NaN."""

    call: Callable
    plain: Callable
    repair: str = "fill"
    waits: bool = False  # for a GPU in every mode, as its namesake does


def rows(x):
    """Valid indices with duplicates, and 9999 for a row of `x` with a NaN."""
    return torch.where(
        x.detach().isnan().any(1), 9999, torch.arange(x.shape[0], device=x.device) // 2
    )


def spread(x):
    return rows(x)[:, None].expand(-1, 3)


def clean(x):
    return torch.where(x.isnan(), 1, x)


def camera(x):
    first = clean(x)[0]
    return {
        "camera": first[:2] + 1,
        "princpt": first[1:],
        "distortion": torch.cat([first, first[:1]]) * 0.01,
    }


def plain_project(x):
    parts = camera(x)
    k1, k2, p1, p2 = parts["distortion"]
    u, v = x[:, 0] / x[:, 2], x[:, 1] / x[:, 2]
    r2 = u * u + v * v
    radial = 1 + k1 * r2 + k2 * r2 * r2
    bent = [
        u * radial + 2 * p1 * u * v + p2 * (r2 + 2 * u * u),
        v * radial + p1 * (r2 + 2 * v * v) + 2 * p2 * u * v,
    ]
    return torch.cat([torch.stack(bent, 1) * parts["camera"] + parts["princpt"], x[:, 2:]], 1)


def plain_unproject(x):
    parts = camera(x)
    k1, k2, p1, p2 = parts["distortion"]
    bent = (x[:, :2] - parts["princpt"]) / parts["camera"]
    u, v = bent.unbind(1)
    for _ in range(7):  # each gains two digits
        r2 = u * u + v * v
        radial = 1 + k1 * r2 + k2 * r2 * r2
        u, v = (
            (bent[:, 0] - 2 * p1 * u * v - p2 * (r2 + 2 * u * u)) / radial,
            (bent[:, 1] - p1 * (r2 + 2 * v * v) - 2 * p2 * u * v) / radial,
        )
    return torch.stack([u * x[:, 2], v * x[:, 2], x[:, 2]], 1)


def eye(x):
    return torch.eye(3, dtype=x.dtype, device=x.device)


def last_two(x):
    return torch.arange(3, device=x.device) > 0


def outer(a, b):
    return a[:, :, None] * b[:, None]


def rodrigues(x):
    angle = x.square().sum(1, keepdim=True).sqrt()
    axis, cosine = x / angle, angle.cos()[..., None]
    a, b, c = (axis * angle.sin()).unbind(1)
    across = torch.stack([0 * a, -c, b, c, 0 * a, -a, -b, a, 0 * a], 1).unflatten(1, (3, 3))
    return cosine * eye(x) + across + (1 - cosine) * outer(axis, axis)


def quaternions(x):
    angle = x.square().sum(1, keepdim=True).sqrt()
    return torch.cat([(angle / 2).cos(), x / angle * (angle / 2).sin()], 1)


def marked(make, x):
    """`make(x)`, with the NaN of a row added last, so that `make` itself passes none backward."""
    value = make(clean(x))
    return value + torch.where(x.isnan().any(1), torch.nan, 0).to(x.dtype).view(
        -1, *[1] * (value.ndim - 1)
    )


def matrices(x):
    """Symmetric and positive definite, with eigenvalues far apart."""
    return marked(lambda x: outer(x, x) + eye(x) * eye(x).sum(0).cumsum(0).square(), x)


def large_matrices(x):
    """The same at 5 x 5, which torch factors."""

    def make(x):
        wide, places = torch.cat([x, x[:, :2]], 1), torch.arange(1, 6, device=x.device)
        return outer(wide, wide) + places.square().to(x.dtype).diag()

    return marked(make, x)


def inverse(make):
    return Entry(
        lambda x, **options: ng.safe_inv(make(x), **options) * 2,
        lambda x: torch.linalg.inv(make(x)) * 2,
    )


def decomposition(name, make):
    def invariant(*parts):  # to the signs of the vectors
        u, values, v = (parts[1], *parts) if name == "eigh" else (*parts[:2], parts[2].mT)
        return u * values[:, None] * v

    return Entry(
        lambda x, **options: invariant(*getattr(ng, f"safe_{name}")(make(x), **options)),
        lambda x: invariant(*getattr(torch.linalg, name)(make(x))),
        waits=make is large_matrices,
    )


def gather_by_coordinate(x, **options):
    table = ng.CoordinateMap(torch.arange(x.shape[0], device=x.device)[:, None])
    return table.gather(clean(x), rows(x)[:, None], **options)


def scatter(reduce):
    return Entry(
        lambda x, **options: ng.safe_scatter_(
            clean(x) * 0.9, 0, spread(x), clean(x).square(), reduce=reduce, **options
        ),
        lambda x: (x * 0.9).scatter_reduce(0, spread(x), x.square(), reduce),
        "drop",
    )


CATALOGUE = {
    "div": Entry(
        lambda x, **options: ng.safe_div(x, x[:, :1] + 1, **options), lambda x: x / (x[:, :1] + 1)
    ),
    "sqrt": Entry(ng.safe_sqrt, torch.sqrt),
    "log": Entry(ng.safe_log, torch.log),
    "acos": Entry(ng.safe_acos, torch.acos),
    "asin": Entry(ng.safe_asin, torch.asin),
    "pow": Entry(lambda x, **options: ng.safe_pow(x, 0.4, **options), lambda x: x**0.4),
    "atan2": Entry(
        lambda x, **options: ng.safe_atan2(x, x.flip(1), **options), lambda x: x.atan2(x.flip(1))
    ),
    "exp": Entry(ng.safe_exp, torch.exp),
    "logit": Entry(ng.safe_logit, torch.logit),
    "norm": Entry(ng.safe_norm, lambda x: x.square().sum(1).sqrt()),
    "normalize": Entry(ng.safe_normalize, lambda x: x / x.square().sum(1, keepdim=True).sqrt()),
    "softmax": Entry(lambda x, **options: ng.safe_softmax(x, 1, **options), lambda x: x.softmax(1)),
    "logsumexp": Entry(
        lambda x, **options: ng.safe_logsumexp(x, 1, **options), lambda x: x.logsumexp(1)
    ),
    "mean": Entry(lambda x, **options: ng.safe_mean(x, 1, **options), lambda x: x.mean(1)),
    "masked_mean": Entry(
        lambda x, **options: ng.safe_mean(x, 1, mask=last_two(x), **options),
        lambda x: x[:, 1:].mean(1),
    ),
    "var": Entry(lambda x, **options: ng.safe_var(x, 1, **options), lambda x: x.var(1)),
    "std": Entry(lambda x, **options: ng.safe_std(x, 1, **options), lambda x: x.std(1)),
    "axis_angle_to_matrix": Entry(ng.safe_axis_angle_to_matrix, rodrigues),
    "matrix_to_axis_angle": Entry(
        lambda x, **options: ng.safe_matrix_to_axis_angle(marked(rodrigues, x), **options),
        lambda x: x * 1,
    ),
    "quaternion_to_matrix": Entry(
        lambda x, **options: ng.safe_quaternion_to_matrix(marked(quaternions, x) * 2, **options),
        rodrigues,
    ),
    "matrix_to_quaternion": Entry(
        lambda x, **options: ng.safe_matrix_to_quaternion(marked(rodrigues, x), **options),
        quaternions,
    ),
    "nearest_rotation": Entry(
        lambda x, **options: ng.safe_nearest_rotation(
            marked(lambda x: rodrigues(x) * (x[:, None] + 1), x), **options
        ),
        rodrigues,
    ),
    "rotation_angle": Entry(
        lambda x, **options: ng.safe_rotation_angle(
            marked(rodrigues, x), marked(rodrigues, -x / 2), **options
        ),
        lambda x: 1.5 * x.square().sum(1).sqrt(),
    ),
    # Each is scaled, since torch's own op keeps its result for backward too.
    "inv": inverse(matrices),
    "large_inv": inverse(large_matrices),
    "solve": Entry(
        lambda x, **options: ng.safe_solve(matrices(x), x, **options) * 2,
        lambda x: (torch.linalg.inv(matrices(x)) * x[:, None]).sum(2) * 2,
    ),
    "large_solve": Entry(
        lambda x, **options: (
            ng.safe_solve(large_matrices(x), x[:, :1].expand(-1, 5), **options) * 2
        ),
        lambda x: torch.linalg.inv(large_matrices(x)).sum(2) * x[:, :1] * 2,
    ),
    "cholesky": Entry(
        lambda x, **options: ng.safe_cholesky(matrices(x), **options) * 2,
        lambda x: torch.linalg.cholesky(matrices(x)) * 2,
    ),
    "large_cholesky": Entry(
        lambda x, **options: ng.safe_cholesky(large_matrices(x), **options) * 2,
        lambda x: torch.linalg.cholesky(large_matrices(x)) * 2,
        waits=True,
    ),
    "svd": decomposition("svd", matrices),
    "eigh": decomposition("eigh", matrices),
    "large_svd": decomposition("svd", large_matrices),
    "large_eigh": decomposition("eigh", large_matrices),
    "unproject": Entry(
        lambda x, **options: ng.safe_unproject(x[:, :2], x[:, 2], **camera(x), **options),
        plain_unproject,
    ),
    "grid_sample": Entry(
        lambda x, **options: ng.safe_grid_sample(
            clean(x)[None, None], x[None, None, :, :2], **options
        ),
        lambda x: functional.grid_sample(x[None, None], x[None, None, :, :2], align_corners=False),
    ),
    "project": Entry(
        lambda x, **options: ng.safe_project(x, **camera(x), **options), plain_project
    ),
    "index_select": Entry(
        lambda x, **options: ng.safe_index_select(clean(x), 0, rows(x), **options),
        lambda x: x[rows(x)],
    ),
    "gather": Entry(
        lambda x, **options: ng.safe_gather(clean(x), 0, spread(x), **options), lambda x: x[rows(x)]
    ),
    "index": Entry(
        lambda x, **options: ng.safe_index(clean(x), rows(x), 1, **options), lambda x: x[rows(x), 1]
    ),
    "index_add_": Entry(
        lambda x, **options: ng.safe_index_add_(clean(x) * 2, 0, rows(x), clean(x), **options),
        lambda x: (x * 2).index_add(0, rows(x), x),
        "drop",
    ),
    "scatter_amax": scatter("amax"),
    "scatter_mean": scatter("mean"),
    "to_index": Entry(
        lambda x, **options: ng.to_index(x * 9, 9, **options) * clean(x),
        lambda x: (x * 9).long() * x,
    ),
    "coordinates": Entry(gather_by_coordinate, lambda x: x[rows(x)]),
}
each_op = pytest.mark.parametrize("name", CATALOGUE)


def healthy(count=6, device="cpu"):
    return (torch.rand(count, 3, dtype=torch.float64) * 0.6 + 0.3).to(device)


def faulty(count=6, device="cpu"):
    x = healthy(count)
    x[2, 1] = torch.nan
    return x.to(device)
