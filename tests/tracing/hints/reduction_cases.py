"""Reductions, masks and linear algebra."""

import math

import torch
import torch.nn.functional as F
from torch import linalg, nn

import numguard as ng
from tests.tracing.hints.support import DOUBLE, Case, ridge
from tests.tracing.support import INF, NAN

LOG2 = math.log(2)
ONES = [[1, 1], [1, 1]]


def masked(x):
    return x + torch.zeros(2, 2).masked_fill(torch.tensor([[False, True], [True, True]]), -INF)


def labels(*values):
    return torch.tensor(values)


def summed_over(count, logits, targets, **options):
    return ng.safe_div(F.cross_entropy(logits, targets, reduction="sum", **options), count)


def ctc(logits, **options):
    """Two samples of one frame. The second has two labels."""
    frames = logits.log_softmax(-1)[None]
    return F.ctc_loss(frames, labels([1, 0], [1, 1]), (1, 1), (1, 2), reduction="none", **options)


def segment_maxima(x, **options):
    return torch.segment_reduce(x, "max", lengths=labels(2, 0), **options)


def slope_of(norm):
    return lambda x: torch.autograd.grad(norm(x).sum(), x, create_graph=True)[0]


def weight_normalised(x, direction, magnitude):
    layer = nn.Linear(2, 1, bias=False)
    nn.init.constant_(layer.weight, direction)
    layer = nn.utils.parametrizations.weight_norm(layer)
    nn.init.constant_(layer.parametrizations.weight.original0, magnitude)
    return layer(x)


def evaluated_norm(x, recalibrate):
    norm = nn.BatchNorm1d(1, momentum=None, eps=1e-9)
    norm.running_var.fill_(-1)
    if recalibrate:
        norm.reset_running_stats()
        norm(x)
    return norm.eval()(x)


def attend(x, **options):
    """With identities for weights, one key gives its own value."""
    attention = nn.MultiheadAttention(2, 1, bias=False, batch_first=True)
    with torch.no_grad():
        attention.in_proj_weight.copy_(torch.eye(2).repeat(3, 1))
        attention.out_proj.weight.copy_(torch.eye(2))
    return attention(x, x, x, key_padding_mask=torch.tensor([[False], [True]]), **options)[0]


def best_of_rank_one(x, svd=linalg.svd):
    u, s, vh = svd(x)
    return s[0] * torch.outer(u[:, 0], vh[0])


def leading_projector(x, eigh=linalg.eigh):
    vector = eigh(x)[1][:, -1]
    return torch.outer(vector, vector)


def regular_inverses(x):
    inverses, mask = ng.safe_inv(x, return_mask=True)
    return inverses[mask]


def reflected(v, tau):
    return linalg.householder_product(v, torch.tensor([tau]))


def factored_again(factor):
    return factor @ factor.mT


def entropy_terms(log_p):
    return log_p.exp() * log_p


def unwritten_half(x, allocate):
    out = allocate(2)
    out[0] = x[0]
    return out


# fmt: off
CASES = [
    Case("input", [1, NAN], torch.square, lambda x: x[x.isfinite()].square(), [1], [2, 0]),
    Case("uninitialised", [3], lambda x: unwritten_half(x, torch.empty),
         lambda x: unwritten_half(x, torch.zeros), [3, 0], [1]),
    Case("constant NaN", [1, -1], lambda x: x.masked_fill(x < 0, NAN).square(),
         lambda x: x[x >= 0].square(), [1], [2, 0]),
    Case("constant NaN", [[-2]], torch.logdet, lambda x: linalg.slogdet(x)[1], LOG2, [[-0.5]]),
    Case("constant infinity", ONES, masked, lambda x: masked(x)[0, 0], 1, [[1, 0], [0, 0]]),
    Case("every key masked", [[[1, 2]], [[3, 4]]], attend, lambda x: attend(x, need_weights=False),
         [[[1, 2]], [[0, 0]]], [[[1, 1]], [[0, 0]]]),
    Case("softmax of a masked row", ONES, lambda x: masked(x).softmax(1),
         lambda x: ng.safe_softmax(masked(x), 1), [[1, 0], [0, 0]]),
    Case("log_softmax of a masked row", ONES, lambda x: F.cross_entropy(masked(x), labels(0, 0)),
         lambda x: F.cross_entropy(masked(x)[:1], labels(0)), 0),
    Case("logsumexp of a masked row", ONES, lambda x: masked(x).logsumexp(1).logsumexp(0),
         lambda x: ng.safe_logsumexp(masked(x), 1).logsumexp(0),
         1, [[1, 0], [0, 0]]),
    Case("mask", [0, 0, 1], lambda x: entropy_terms(x.masked_fill(x > 0, -INF).log_softmax(0)),
         lambda x: entropy_terms(x.masked_fill(x > 0, torch.finfo(x.dtype).min).log_softmax(0)),
         [-LOG2 / 2, -LOG2 / 2, 0], [0, 0, 0]),
    Case("mask", [0, 1], lambda x: x.masked_fill(x > 0, INF).softmax(0),
         lambda x: x.masked_fill(x > 0, torch.finfo(x.dtype).max).softmax(0), [0, 1]),

    Case("mean of nothing", [1], lambda x: x[x < 0].mean(),
         lambda x: ng.safe_div(x[x < 0].sum(), x[x < 0].numel()), 0, [0]),
    Case("loss of nothing", [1], lambda x: F.mse_loss(x[x < 0], torch.ones(0)),
         lambda x: ng.safe_div(F.mse_loss(x[x < 0], torch.ones(0), reduction="sum"), 0), 0, [0]),
    Case("statistic of nothing", [1], lambda x: x + x[x < 0].median(),
         lambda x: x + (x[x < 0].median() if x[x < 0].numel() else 0), [1], [1]),
    Case("one sample", [3], torch.std, ng.safe_std, 0, [0]),
    Case("one sample", [[3], [4]], lambda x: x.var(1), lambda x: ng.safe_var(x, 1), [0, 0]),
    Case("too few samples", [1, 3], lambda x: x.var(correction=2), torch.var, 2, [-2, 2]),
    Case("every label ignored", ONES, lambda x: F.cross_entropy(x, labels(-100, -100)),
         lambda x: summed_over(0, x, labels(-100, -100)), 0, [[0, 0], [0, 0]]),
    Case("class weights sum to 0", ONES,
         lambda x: F.cross_entropy(x, labels(0, -100), torch.arange(2.0)),
         lambda x: summed_over(0, x, labels(0, -100), weight=torch.arange(2.0)),
         0, [[0, 0], [0, 0]]),
    Case("no alignment", ONES, ctc, lambda x: ctc(x, zero_infinity=True),
         [LOG2, 0], [[0.5, -0.5], [0, 0]]),
    Case("empty segment", [1, 2], segment_maxima, lambda x: segment_maxima(x, initial=0),
         [2, 0], [0, 1]),
    Case("derivative of a length", [[0, 0], [3, 4]], slope_of(lambda x: x.norm(dim=1)),
         slope_of(ng.safe_norm), [[0, 0], [0.6, 0.8]], [[0, 0], [0.032, -0.024]]),
    Case("weight of length 0", [1, 2], lambda x: weight_normalised(x, 0, 0),
         lambda x: weight_normalised(x, 0.3, 0), [0], [0, 0]),
    Case("negative running variance", [[1], [3]], lambda x: evaluated_norm(x, False),
         lambda x: evaluated_norm(x, True), [[-(0.5**0.5)], [0.5**0.5]]),
    Case("layer without eps", [2, 2], lambda x: F.layer_norm(x, [2], eps=0),
         lambda x: F.layer_norm(x, [2], eps=1e-5), [0, 0], [0, 0]),

    Case("equal singular values", [[2, 0, 0], [0, 0, 0], [0, 0, 0]], best_of_rank_one,
         lambda x: best_of_rank_one(x, ng.safe_svd),
         [[2, 0, 0], [0, 0, 0], [0, 0, 0]], [[1, 1, 1], [1, 0, 0], [1, 0, 0]]),
    Case("equal singular values", [[1, 0], [0, 1]], lambda x: best_of_rank_one(x).norm(),
         lambda x: linalg.svdvals(x)[0], 1),
    Case("equal eigenvalues", [[2, 0, 0], [0, 0, 0], [0, 0, 0]], leading_projector,
         lambda x: leading_projector(x, ng.safe_eigh),
         [[1, 0, 0], [0, 0, 0], [0, 0, 0]], [[0, 0.5, 0.5], [0.5, 0, 0], [0.5, 0, 0]]),
    Case("equal eigenvalues of a general matrix", [[0, 0, 0], [0, 0, 0], [0, 0, 2]],
         lambda x: leading_projector(x, linalg.eig).real,
         lambda x: leading_projector(x, ng.safe_eigh),
         [[0, 0, 0], [0, 0, 0], [0, 0, 1]], [[0, 0, 0.5], [0, 0, 0.5], [0.5, 0.5, 0]]),
    Case("singular matrix", [ONES, [[2, 0], [0, 4]]], lambda x: linalg.inv_ex(x)[0],
         regular_inverses, [[[0.5, 0], [0, 0.25]]],
         [[[0, 0], [0, 0]], [[-0.25, -0.125], [-0.125, -0.0625]]]),
    Case("not definite", ONES, lambda x: factored_again(linalg.cholesky_ex(x)[0]),
         lambda x: factored_again(ng.safe_cholesky(x)), ONES, dtype=DOUBLE),
    Case("singular matrix", ONES, lambda x: linalg.solve_ex(x, torch.ones(2))[0],
         lambda x: linalg.pinv(x) @ torch.ones(2), [0.5, 0.5]),
    Case("determinant of 0", ONES, torch.logdet, lambda x: ridge(x).logdet(),
         math.log(2.001e-3), dtype=DOUBLE),
    Case("root of a singular matrix", [[4, 0], [0, 0]], lambda x: linalg.matrix_sqrth(x).trace(),
         lambda x: linalg.matrix_sqrth(ridge(x, 0.01)).trace(), 4.01**0.5 + 0.1,
         [[0.5 / 4.01**0.5, 0], [0, 5]], torch_from=(2, 14)),
    Case("root of a singular matrix", [[0, 0], [0, 0]], lambda x: linalg.polar(x)[0][0, 1],
         lambda x: linalg.polar(ridge(x, 0.01))[0][0, 1], 0, [[0, 50], [-50, 0]],
         torch_from=(2, 14)),
    Case("rank-deficient factors", [[3, 0], [4, 0]], lambda x: linalg.qr(x)[1].abs(),
         lambda x: linalg.qr(x[:, :1])[1].abs(), [[5]], [[0.6, 0], [0.8, 0]]),
    Case("singular reflector", [[1], [1]], lambda v: reflected(v, 0.5),
         lambda v: reflected(v, 1.0), [[0], [-1]], [[0], [-1]]),
]
# fmt: on
