"""Programs that are full of NaN and inf, and are right."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from numguard import trace
from tests.tracing.support import INF, NAN, DirtyMemory, kind

pytestmark = pytest.mark.usefixtures("on_device")


def causal_mask(x):
    future = torch.ones(4, 4, dtype=torch.bool).triu(1)
    return (x @ x.T).masked_fill(future, -INF).softmax(-1)


def additive_mask(x):
    return (x @ x.T + torch.full((4, 4), -INF).triu(1)).softmax(-1)


def mask_in_place(x):
    scores = x @ x.T
    scores[:, 2:] = -INF
    return scores.logsumexp(-1)


def causal_attention(x):
    heads = x[None, None]
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


def causal_attention_with_dropout(x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=True, dropout_p=0.5)


def overwritten_empty(x):
    rows = torch.empty(4, 4)
    for row in range(4):
        rows[row] = x[row]
    return rows


def missing_targets(x):
    targets = torch.tensor([1.0, NAN, 2.0, NAN]).expand(4, 4)
    known = ~targets.isnan()
    return (x[known] - targets[known]) ** 2


def ray_box_test(x):
    inverse = 1 / torch.tensor([0.0, 1.0, 0.5])
    near = torch.minimum(-1 * inverse, 2 * inverse).max()
    far = torch.maximum(-1 * inverse, 2 * inverse).min()
    return x * (far - near)


def nan_to_num_of_constants(x):
    return x + torch.nan_to_num(torch.zeros(4) / torch.zeros(4))


def padded_max_pool(x):
    return F.max_pool1d(F.pad(x, (1, 1), value=-INF), 3)


def nearest_other_point(x):
    distances = torch.cdist(x.detach(), x.detach()).fill_diagonal_(INF)
    return x[distances.argmin(1)]


def power_whose_backward_masks_its_own_log(x):
    return torch.zeros(4) ** (x.abs() + 1)


def comparison_and_cast_to_bool(x):
    ratio = torch.ones(4) / torch.zeros(4)
    return x * ratio.bool() * (ratio > 1).long()


def nan_gradient_that_a_hook_repairs(x):
    zeros = x * 0
    zeros.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
    return zeros.sqrt()


@pytest.mark.parametrize(
    "program",
    [
        causal_mask,
        additive_mask,
        mask_in_place,
        causal_attention,
        causal_attention_with_dropout,
        overwritten_empty,
        missing_targets,
        ray_box_test,
        nan_to_num_of_constants,
        padded_max_pool,
        nearest_other_point,
        power_whose_backward_masks_its_own_log,
        comparison_and_cast_to_bool,
        nan_gradient_that_a_hook_repairs,
    ],
)
def test_no_alarm_and_no_change(program):
    plain = torch.randn(4, 4, requires_grad=True)
    watched = plain.detach().clone().requires_grad_()
    torch.manual_seed(1)
    expected = program(plain).square().sum()
    expected.backward()
    torch.manual_seed(1)
    with DirtyMemory(), trace() as traced:
        loss = program(watched).square().sum()
        loss.backward()
    assert traced.harm is None and traced.origin(loss) is None
    assert torch.equal(loss, expected) and torch.equal(watched.grad, plain.grad)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 4)
        self.register_buffer("bias", torch.rand(4, 4) + torch.full((4, 4), -INF).triu(1))
        self.register_buffer("lowest", torch.full((4,), INF))
        self.register_buffer("unset", torch.tensor(NAN))
        self.register_buffer("cache", torch.zeros(4, 4))

    def forward(self, x):
        self.cache.fill_(-INF).triu_(1)
        self.lowest[:2] = x.detach().amin(0)[:2]
        self.bias = self.bias.clone()
        return (self.project(x) + self.bias + self.cache).softmax(-1)


def test_masks_and_markers_kept_in_buffers():
    model = Attention()
    saved = copy.deepcopy(model.state_dict())
    with trace(model) as traced:
        for _ in range(12):
            model(torch.randn(4, 4))[:, 0].sum().backward()
        model.load_state_dict(saved)
        model.double()
    assert traced.harm is None


def test_forbidden_transitions_kept_in_a_parameter():
    model = nn.Linear(3, 3, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    with trace(model) as traced:
        model.weight.data[0, 1] = -INF
        for _ in range(20):
            optimizer.zero_grad()
            model.weight.logsumexp(1).sum().backward()
            optimizer.step()
    assert traced.harm is None and model.weight[0, 1] == -INF


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("autocast", [False, True])
def test_training_is_bit_for_bit_the_same(options, autocast):
    def train():
        torch.manual_seed(2)
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)
        model = nn.Sequential(nn.Conv1d(6, 6, 3, padding=1), nn.BatchNorm1d(6), layer)
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        mask = nn.Transformer.generate_square_subsequent_mask(6)
        yield model
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast(kind(), enabled=autocast):
                loss = layer(model[:2](torch.randn(3, 6, 8)), mask).square().mean()
            loss.backward()
            optimizer.step()
        yield [*model.state_dict().values(), torch.get_rng_state()]

    _, expected = train()
    run = train()
    with trace(next(run)):
        results = next(run)
    assert all(torch.equal(*pair) for pair in zip(results, expected, strict=True))


def test_replaying_a_random_op_leaves_the_generators_alone():
    generator = torch.Generator(kind()).manual_seed(3)
    with trace() as traced:
        mean = torch.ones(8) / 0
        samples = torch.normal(mean, 1.0) + torch.normal(mean, 1.0, generator=generator)
        other = torch.normal(mean, 1.0, generator=generator)
    before = torch.get_rng_state(), generator.get_state()
    assert traced.origin(samples).op == traced.origin(other).op == "div"
    assert torch.equal(before[0], torch.get_rng_state())
    assert torch.equal(before[1], generator.get_state())
