"""Tracing beside numguard's own ops and `StepGuard`."""

import pytest
import torch
from torch import nn

import numguard
from numguard import NonFiniteError, trace
from tests.tracing.support import INF, blames, kind, leaf, ops_on, source_line

pytestmark = [
    pytest.mark.usefixtures("on_device"),
    pytest.mark.filterwarnings("ignore::numguard.NumguardWarning"),
]


@pytest.mark.parametrize(
    ("name", "guard"),
    [
        ("safe_div", lambda x: numguard.safe_div(x, 2.0)),
        ("safe_sqrt", lambda x: numguard.safe_sqrt(x)),
        ("safe_normalize", lambda x: numguard.safe_normalize(x)),
        ("safe_project", lambda x: numguard.safe_project(x)),
        ("safe_softmax", lambda x: numguard.safe_softmax(x, 0)),
        ("to_index", lambda x: numguard.to_index(x, on_bad="fill")),
    ],
)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_swallowed_nan_is_traced_once_and_counted_as_usual(name, guard, requires_grad):
    x = torch.tensor([1.0, -1.0, 4.0], requires_grad=requires_grad)
    numguard.events(reset=True)
    guard(x.sqrt() * 2)
    expected = {key: 3 * count for key, count in numguard.events(reset=True).items()}
    with trace() as traced:
        for _ in range(3):
            roots = x.sqrt()  # origin
            guard(roots * 2)
    (origin,) = traced.swallowed
    assert source_line(origin).endswith("# origin\n") and ops_on(origin) == ["sqrt", "mul"]
    assert f"ended in  {name} at" in str(origin)
    assert traced.harm is None and numguard.events(reset=True) == expected


def test_masks_and_repaired_singular_points_are_not_listed():
    x = leaf(0.0, 1.0)
    with trace() as traced:
        weights = numguard.safe_softmax(x.masked_fill(x == 0, -INF), 0)
        (weights + numguard.safe_div(1.0, x) + numguard.safe_sqrt(x)).sum().backward()
    assert traced.harm is None and traced.swallowed == []


def test_sampling_grid_of_the_safe_op_is_no_harm():
    image = torch.rand(1, 1, 4, 4, requires_grad=True)
    with trace() as traced:
        grid = torch.zeros(1, 2, 2, 2) / 0
        numguard.safe_grid_sample(image, grid, align_corners=False).sum().backward()
    assert traced.harm is None and [each.op for each in traced.swallowed] == ["div"]


def test_bad_gradient_is_followed_through_a_safe_op_without_counting_again():
    x = leaf(0.0, 1.0)
    numguard.events(reset=True)
    with blames("sqrt", "backward") as traced:
        ratio = numguard.safe_div(x, torch.tensor([1.0, 0.0]))
        ratio.sqrt().sum().backward()  # origin
    assert ops_on(traced.harm)[:2] == ["sqrt", "safe_div"]
    assert numguard.events(reset=True) == {("safe_div", "zero_denominator"): 1}


def test_nan_is_followed_through_a_checked_read():
    with trace() as traced:
        rows = numguard.safe_index_select(torch.arange(3.0).log(), 0, torch.tensor([2, 0]))
    assert traced.origin(rows).op == "log" and traced.swallowed == []


@pytest.mark.parametrize(
    "guard",
    [
        lambda x: numguard.check_finite_({"fine": torch.ones(1), "x": x}),
        lambda x: numguard.safe_sqrt(x, on_bad="raise"),
    ],
)
def test_error_from_a_guard_gains_the_origin(guard):
    with pytest.raises(NonFiniteError) as caught, trace():
        guard(torch.zeros(2).log() + 1)
    assert ops_on(caught.value.origin) == ["log", "add"]
    assert "log made -inf" in str(caught.value) and "numguard.trace(" not in str(caught.value)


def test_error_from_a_guard_over_a_mask_gains_its_origin_too():
    with pytest.raises(NonFiniteError) as caught, trace():
        numguard.check_finite_(torch.full((2,), -INF))
    assert (caught.value.origin.op, caught.value.origin.cause) == ("full", "constant")


def guarded_run(scaler, bad_step=None, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model.register_buffer("mask", torch.tensor([0.5, -INF]))
    optimizer = torch.optim.Adam(model.parameters(), **options)
    guard = numguard.StepGuard(model, optimizer, scaler=scaler, max_grad_norm=1.0)

    def train():
        for step in range(8):
            optimizer.zero_grad()
            x = torch.rand(4, 2) / (step != bad_step)  # origin
            with torch.autocast(kind(), torch.float16):
                loss = model(x).float()[0].square().sum()
            scaler.scale(loss).backward()
            guard.step(loss)
        return guard.skipped_steps, [each.tolist() for each in model.state_dict().values()]

    return model, train


@pytest.mark.parametrize("options", [{}, {"fused": True}])
@pytest.mark.parametrize("bad_step", [None, 6])
@pytest.mark.each_value_once
def test_step_guard_does_the_same_under_trace(options, bad_step):
    expected = guarded_run(torch.amp.GradScaler(kind(), 2.0**18), bad_step, **options)[1]()
    scaler = torch.amp.GradScaler(kind(), 2.0**18)
    model, train = guarded_run(scaler, bad_step, **options)
    with trace(model, scaler=scaler, raise_on_harm=False) as traced:
        assert train() == expected
    assert 0 < expected[0] < 8
    if bad_step is None:
        assert traced.harm is None
    else:
        assert source_line(traced.harm).endswith("# origin\n")


@pytest.mark.torch_from(2, 6)
def test_safe_ops_under_transforms_and_double_backward():
    def energy(x):
        return numguard.safe_div(numguard.safe_sqrt(x), x).sum()

    x = torch.tensor([[0.0, 4.0], [-1.0, 1.0]])
    per_sample = torch.func.vmap(torch.func.grad(energy))
    expected = per_sample(x), torch.autograd.functional.hessian(energy, x)
    with trace() as traced:
        results = per_sample(x), torch.autograd.functional.hessian(energy, x)
        per_sample(x.log())
    assert all(torch.equal(*pair) for pair in zip(results, expected, strict=True))
    assert traced.harm is None and {each.op for each in traced.swallowed} == {"log"}
