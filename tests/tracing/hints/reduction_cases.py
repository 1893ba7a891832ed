"""Reductions, masks and linear algebra."""

import torch
import torch.nn.functional as F
from torch import linalg, nn

import numguard as ng
from numguard._torch.versions import ATTENTION_SPARES_MASKED_ROWS
from tests.tracing.hints.caller_cases import BATCHES, counted_as_0, each_batch, labelled, skipped
from tests.tracing.hints.support import (
    DOUBLE,
    Case,
    filled,
    indexed_out,
    is_regular,
    left_out,
    ridge,
    without_first,
)
from tests.tracing.support import INF, NAN

ONES = [[1, 1], [1, 1]]
MATRICES = [ONES, [[2, 1], [1, 4]]]
TIED = [[2, 0, 0], [0, 0, 0], [0, 0, 0]]


def masked(x):
    return x + torch.zeros_like(x).masked_fill(x < 0, -INF)


def has_open_entry(x):
    return (x > 0).flatten(1).any(1)


def mean_of_open_rows(x):
    rows, mask = ng.safe_logsumexp(masked(x), 1, return_mask=True)
    return ng.safe_mean(rows, mask=mask)


def weighted_by_class(x, **options):
    """Only class 1 has a weight."""
    weights = torch.arange(2, dtype=x.dtype)
    return F.cross_entropy(labelled(x)[0], (x > 0).long(), weights, **options)


def ctc(logits, **options):
    """Samples of one frame. One that starts with a negative number has two labels."""
    frames, lengths = logits.log_softmax(-1)[None], (1 + (logits[:, 0] < 0)).tolist()
    labels = torch.ones(len(logits), 2, dtype=torch.long)
    return F.ctc_loss(frames, labels, [1] * len(logits), lengths, reduction="none", **options)


def segment_maxima(x, *lengths):
    return torch.segment_reduce(x, "max", lengths=torch.tensor(lengths))


def spread_of_positives(x):
    return x[x > -1.5].std()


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
    """Keys that start with a negative number are padding."""
    attention = nn.MultiheadAttention(2, 1, bias=False, batch_first=True, dtype=x.dtype)
    with torch.no_grad():
        attention.in_proj_weight.copy_(torch.eye(2).repeat(3, 1))
        attention.out_proj.weight.copy_(torch.eye(2))
    return attention(x, x, x, key_padding_mask=x[..., 0] < 0, **options)[0]


def nearest_rotation(x, svd=torch.svd):
    u, _, v = svd(x)
    return u @ v.mT


def svd_as_torchs(x):
    u, s, vh = ng.safe_svd(x, full_matrices=False)
    return u, s, vh.mT


def polar_by_iteration(x):
    for _ in range(4):
        x = 1.5 * x - 0.5 * x @ x.mT @ x
    return x


def best_of_rank_one(x, svd=linalg.svd):
    u, s, vh = svd(x)
    return s[0] * torch.outer(u[:, 0], vh[0])


def leading_projector(x, eigh=linalg.eigh):
    values, vectors = eigh(x + x.T)
    vector = vectors[:, values.real.argmax()].real
    return torch.outer(vector, vector)


def projector_by_powers(symmetric):
    power = linalg.matrix_power(symmetric, 8)
    return power / power.trace()


def squares_of(decompose):
    """The sum of the squared values, by way of the vectors."""

    def squares(x):
        values, vectors = decompose(x)
        return (vectors * values).abs().square().sum()

    return squares


def cholesky_of(x, factor=lambda x: linalg.cholesky_ex(x)[0], **options):
    return factor((x + x.mT) / 2, **options)


def factored_again(factor):
    return factor @ factor.mT


def solved(x, solve=lambda x, b: linalg.solve_ex(x, b)[0], **options):
    return solve(x, x.new_tensor([1, 2]), **options)


def reflected(v, tau):
    return linalg.householder_product(F.pad(v, (1, 0), value=1)[:, None], tau)


def entropy_terms(log_p):
    return log_p.exp() * log_p


def unwritten_half(x, allocate, count=1):
    out = allocate(2)
    out[:count] = x[:count]
    return out


def noisy(x):
    """By the closed form for 2 x 2: its determinant and inverse."""
    (a, b), (c, d) = ridge(x, 0.01)
    return a * d - b * c, torch.stack([d, -b, -c, a]).view(2, 2) / (a * d - b * c)


SEQUENCES = [[[-1, 2], [-3, 1]], [[1, 2], [0.5, -1]]]
NEW = {"torch_from": (2, 14)}
# fmt: off
CASES = [
    Case("uninitialised", "Write every element", [3, 4], lambda x: unwritten_half(x, torch.empty),
         lambda x: unwritten_half(x, torch.empty, 2), torch.clone),
    Case("uninitialised", "torch.zeros", [3], lambda x: unwritten_half(x, torch.empty),
         lambda x: unwritten_half(x, torch.zeros), lambda x: F.pad(x, (0, 1))),
    indexed_out("constant NaN", [-1, 2], lambda x: x.masked_fill(x < 0, NAN).square(),
                lambda x: x >= 0, "index it out"),
    Case("constant NaN", "slogdet", [[-2, 1], [1, 3]], torch.logdet, lambda x: linalg.slogdet(x)[1],
         lambda x: x.det().abs().log()),
    without_first("constant infinity", "numguard.safe_mean", [-1, 2, 3], lambda x: masked(x).mean(),
                  lambda x: ng.safe_mean(masked(x), mask=x >= 0)),
    indexed_out("every key masked", SEQUENCES, attend, lambda x: has_open_entry(x[..., 0]),
                "Leave such sequences"),
    *[filled("every key masked", SEQUENCES, attend, lambda x: attend(x, need_weights=False),
             follows="need_weights=False")] * ATTENTION_SPARES_MASKED_ROWS,
    left_out("softmax of a masked row", BATCHES, lambda x: masked(x).softmax(1),
             lambda x, **options: ng.safe_softmax(masked(x), 1, **options)),
    filled("softmax of a masked row", BATCHES, lambda x: masked(x).softmax(1),
           lambda x: ng.safe_softmax(masked(x), 1)),
    indexed_out("log_softmax of a masked row", BATCHES,
                lambda x: F.cross_entropy(masked(x), torch.zeros(len(x), dtype=torch.long)),
                has_open_entry, "Index such rows"),
    without_first("logsumexp of a masked row", "numguard.safe_mean", BATCHES,
                  lambda x: masked(x).logsumexp(1)[has_open_entry(x)].mean(), mean_of_open_rows),
    without_first("logsumexp of a masked row", "Without the mask", BATCHES,
                  lambda x: masked(x).logsumexp(1).logsumexp(0),
                  lambda x: ng.safe_logsumexp(masked(x), 1).logsumexp(0)),
    indexed_out("mask", [-1, 1, 2], lambda x: entropy_terms(masked(x).log_softmax(0)),
                lambda x: x >= 0, "Select the valid"),
    filled("mask", [-1, 1, 2], lambda x: entropy_terms(masked(x).log_softmax(0)),
           lambda x: entropy_terms(x.masked_fill(x < 0, torch.finfo(x.dtype).min).log_softmax(0)),
           follows="a finite one"),

    skipped("mean of nothing", lambda x: x[x > 0].mean()),
    counted_as_0("mean of nothing", lambda x: x[x > 0].mean(),
                 lambda x: ng.safe_mean(x, mask=x > 0), "numguard.safe_mean"),
    skipped("loss of nothing", lambda x: F.mse_loss(x[x > 0], x[x > 0].sqrt())),
    counted_as_0("loss of nothing", lambda x: F.mse_loss(x[x > 0], x[x > 0].sqrt()),
                 lambda x: ng.safe_mean(F.mse_loss(x[x > 0], x[x > 0].sqrt(), reduction="none"))),
    skipped("statistic of nothing", lambda x: x[x > 0].median(), "leave this term out"),
    indexed_out("one sample", [[-2, 1], [3, 5]], each_batch(spread_of_positives),
                lambda x: (x > -1.5).sum(1) > 1, "Leave out such batches"),
    filled("one sample", [[-2, 1], [3, 5]], each_batch(spread_of_positives),
           each_batch(lambda x: ng.safe_std(x[x > -1.5])), follows="numguard.safe_std"),
    filled("one sample", [[-2, 1], [3, 5]], each_batch(lambda x: x[x > 0].var()),
           each_batch(lambda x: ng.safe_var(x[x > 0])), follows="numguard.safe_var"),
    indexed_out("too few samples", [[-1, 1, 3], [2, 4, 7]],
                each_batch(lambda x: x[x > 0].var(correction=2)), lambda x: (x > 0).sum(1) > 2,
                "Leave out such batches"),
    Case("too few samples", "lower the correction", [1, 3], lambda x: x.var(correction=2),
         torch.var, lambda x: (x[0] - x[1]).square() / 2),
    skipped("every label ignored", lambda x: F.cross_entropy(*labelled(x))),
    counted_as_0("every label ignored", lambda x: F.cross_entropy(*labelled(x)),
                 lambda x: ng.safe_div(F.cross_entropy(*labelled(x), reduction="sum"), sum(x > 0))),
    skipped("class weights sum to 0", weighted_by_class),
    counted_as_0("class weights sum to 0", weighted_by_class,
                 lambda x: ng.safe_div(weighted_by_class(x, reduction="sum"), sum(x > 0))),
    indexed_out("no alignment", BATCHES, ctc, lambda x: x[:, 0] > 0, "Leave such samples"),
    filled("no alignment", BATCHES, ctc, lambda x: ctc(x, zero_infinity=True),
           follows="zero_infinity"),
    Case("empty segment", "Leave empty segments", [-1, -2], lambda x: segment_maxima(x, 0, 2),
         lambda x: segment_maxima(x, 2), lambda x: x.max()[None]),
    Case("empty segment", "torch.where", [-1, -2], lambda x: segment_maxima(x, 0, 2),
         lambda x: torch.where(torch.tensor([0, 2]) > 0, segment_maxima(x, 0, 2), 0),
         lambda x: F.pad(x.max()[None], (1, 0))),
    filled("derivative of a length", [[0, 0], [3, 4]], slope_of(lambda x: x.norm(dim=1)),
           slope_of(ng.safe_norm), follows="numguard.safe_norm"),
    Case("weight of length 0", "zero the magnitude", [1, 2], lambda x: weight_normalised(x, 0, 0),
         lambda x: weight_normalised(x, 0.3, 0), lambda x: F.linear(x, x.new_zeros(1, 2))),
    Case("negative running variance", "reset_running_stats", [[1], [3]],
         lambda x: evaluated_norm(x, False), lambda x: evaluated_norm(x, True),
         lambda x: (x - x.mean().item()) / x.std().item()),
    Case("layer without eps", "1e-5", [[2, 2], [1, 5]], lambda x: F.layer_norm(x, [2], eps=0),
         lambda x: F.layer_norm(x, [2], eps=1e-5),
         lambda x: torch.cat([(x[:1] - x[0].mean()) / 1e-5**0.5, F.layer_norm(x[1:], [2], eps=0)])),

    Case("equal singular values", "numguard.safe_svd", TIED, best_of_rank_one,
         lambda x: best_of_rank_one(x, ng.safe_svd), lambda x: projector_by_powers(x @ x.T) @ x),
    Case("equal singular values", "In place of torch.svd", [[0, -1], [1, 0], [0, 0]],
         nearest_rotation, lambda x: nearest_rotation(x, svd_as_torchs), polar_by_iteration),
    Case("equal singular values", "safe_nearest_rotation", [[0, -1, 0], [1, 0, 0], [0, 0, 1]],
         nearest_rotation, ng.safe_nearest_rotation, polar_by_iteration),
    Case("derivative of a length", "dim=None", [[0, 0], [0, 0]], slope_of(torch.norm),
         slope_of(lambda x: ng.safe_norm(x, dim=None)), lambda x: x * 0),
    Case("equal singular values", "svdvals", [[1, 0], [0, 1]],
         lambda x: best_of_rank_one(x).sum(), lambda x: linalg.svdvals(x).square().sum(),
         lambda x: x.square().sum()),
    Case("equal eigenvalues", "numguard.safe_eigh", TIED, leading_projector,
         lambda x: leading_projector(x, ng.safe_eigh), lambda x: projector_by_powers(x + x.T)),
    Case("equal eigenvalues", "eigvalsh", TIED, squares_of(linalg.eigh),
         lambda x: linalg.eigvalsh(x).square().sum(), lambda x: x.square().sum()),
    Case("equal eigenvalues of a general matrix", "eigvals", TIED, squares_of(linalg.eig),
         lambda x: linalg.eigvals(x).square().sum().real, lambda x: (x @ x).trace()),
    Case("equal eigenvalues of a general matrix", "numguard.safe_eigh", TIED,
         lambda x: leading_projector(x, linalg.eig), lambda x: leading_projector(x, ng.safe_eigh),
         lambda x: projector_by_powers(x + x.T)),
    left_out("not definite", MATRICES, cholesky_of,
             lambda x, **options: cholesky_of(x, ng.safe_cholesky, **options)),
    Case("not definite", "Without the mask", ONES, lambda x: factored_again(cholesky_of(x)),
         lambda x: factored_again(cholesky_of(x, ng.safe_cholesky)), lambda x: (x + x.T) / 2,
         DOUBLE),
    left_out("singular matrix", MATRICES, lambda x: linalg.inv_ex(x)[0], ng.safe_inv),
    left_out("singular matrix", MATRICES, solved,
             lambda x, **options: solved(x, ng.safe_solve, **options)),
    # A matrix of rank 1 has that pseudo-inverse, so only changes that keep the rank are compared.
    Case("singular matrix", "pinv", [1, 2], lambda v: solved(v.outer(v)),
         lambda v: solved(v.outer(v), lambda x, b: linalg.pinv(x) @ b),
         lambda v: v * (v[0] + 2 * v[1]) / (v @ v) ** 2),
    Case("singular matrix", "its noise", ONES, lambda x: linalg.inv_ex(x)[0],
         lambda x: ridge(x, 0.01).inverse(), lambda x: noisy(x)[1], DOUBLE),
    indexed_out("determinant of 0", MATRICES, torch.logdet, is_regular, "such matrices out"),
    Case("determinant of 0", "its noise", ONES, torch.logdet, lambda x: ridge(x, 0.01).logdet(),
         lambda x: noisy(x)[0].log(), DOUBLE),
    indexed_out("root of a singular matrix", [[[0, 0], [0, 0]], [[2, 1], [0, 4]]],
                lambda x: linalg.polar(x)[0], is_regular, "such matrices out", **NEW),
    Case("root of a singular matrix", "its noise", [[4, 0], [0, 0]],
         lambda x: linalg.matrix_sqrth(x).trace(),
         lambda x: linalg.matrix_sqrth(ridge(x, 0.01)).trace(),
         lambda x: (ridge(x, 0.01).trace() + 2 * noisy(x)[0].sqrt()).sqrt(), **NEW),
    Case("rank-deficient factors", "dependent columns", [[3, 0], [4, 0]],
         lambda x: linalg.qr(x)[1].abs(), lambda x: linalg.qr(x[:, :1])[1].abs(),
         lambda x: x[:, :1].norm(dim=0, keepdim=True)),
    indexed_out("rank-deficient factors", [[[3, 0], [4, 0]], MATRICES[1]],
                lambda x: linalg.qr(x)[1].abs(), is_regular, "such matrices out"),
    Case("singular reflector", "tau = 2", [1], lambda v: reflected(v, torch.tensor([0.5])),
         lambda v: reflected(v, 2 / (1 + v**2)),
         lambda v: torch.stack([v**2 - 1, -2 * v]) / (1 + v**2)),
]
# fmt: on
