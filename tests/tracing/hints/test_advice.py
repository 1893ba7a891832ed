"""Each hint is given on its case, and doing as it says gives a finite, right result."""

import contextlib
import re

import pytest
import torch
from torch import nn

import numguard as ng
from numguard._torch.versions import ATTENTION_SPARES_MASKED_ROWS
from numguard.tracing import hints
from numguard.tracing.hints.refusals import FAILURES
from tests.tracing.hints import (
    caller_cases,
    elementwise_cases,
    geometry_cases,
    overflow_cases,
    reduction_cases,
)
from tests.tracing.hints.support import DOUBLE, HALF, rule_of
from tests.tracing.support import NAN, DirtyMemory, leaf

CASES = [
    *caller_cases.CASES,
    *elementwise_cases.CASES,
    *geometry_cases.CASES,
    *overflow_cases.CASES,
    *reduction_cases.CASES,
]
TOLERANCES = {HALF: 2e-3, torch.float32: 2e-5, DOUBLE: 1e-7}
pytestmark = [
    pytest.mark.filterwarnings("ignore:.*degrees of freedom"),
    pytest.mark.usefixtures("on_device"),
]


def traced_run(function, x):
    """The result. Raises if a NaN or inf reaches it or a gradient."""
    with ng.trace():
        result = function(x)
        (result.double().sum() + leaf(0.0).sum()).backward()
    return result.detach()


def hint_of(function, x):
    with pytest.raises(ng.NonFiniteError) as caught:
        traced_run(function, x)
    return caught.value.origin.hint


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(each, id=each.rule, marks=pytest.mark.torch_from(*each.torch_from))
        for each in CASES
    ],
)
def test_following_the_hint_mends_the_case(case):
    def start(dtype=case.dtype):
        return torch.tensor(case.x, dtype=dtype, requires_grad=case.differentiable)

    def assert_right(actual, expected):
        tolerance = TOLERANCES[case.dtype]
        expected = torch.as_tensor(expected, dtype=DOUBLE)
        torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=tolerance)

    with DirtyMemory() if case.rule == "uninitialised" else contextlib.nullcontext():
        assert rule_of(hint_of(case.faulty, start())) == case.rule

    if case.rule == "every key masked" and not ATTENTION_SPARES_MASKED_ROWS:
        assert "need_weights" not in hint_of(case.faulty, start())
        return
    x, right, gradient = start(), case.right, case.gradient
    if callable(right):
        right = right(wide := start(DOUBLE))
        gradient = torch.autograd.grad(right.sum(), wide)[0] if case.differentiable else None
    assert_right(traced_run(case.mended, x), right)
    if gradient is not None:
        assert_right(x.grad, gradient)


def test_every_rule_has_a_case():
    names = [rule.name for rule in hints.RULES]
    assert len(set(names)) == len(names)
    assert set(names) - {case.rule for case in CASES} == {"rank", "unseen"}  # which point elsewhere


def test_a_value_from_another_rank_points_there():
    seen = hints.Circumstances("allreduce", "input", "rank", torch.float32, NAN, "allreduce")
    assert rule_of(hints.hint_for(seen)) == "rank"


def test_hints_name_only_what_exists():
    texts = [rule.text for rule in (*hints.RULES, hints.FALLBACK, *FAILURES)]
    text = " ".join(each.replace("safe_{op}", "safe_acos") for each in texts)
    assert set(re.findall(r"numguard\.(\w+)", text)) <= set(ng.__all__)
    for path in re.findall(r"torch\.(\w+(?:\.\w+)?)", text):
        found = torch
        for part in path.split("."):
            found = getattr(found, part)
    assert all(
        "image_size and return_mask=True" in each for each in texts if "safe_project" in each
    )


@pytest.mark.parametrize(
    "divide",
    [
        lambda x: 1 / x,
        lambda x: (x + 1) / x,
        lambda x: x / x.sum(1, keepdim=True),
        lambda x: (x + 1).repeat(1, 2) / x[:, :1],
    ],
)
def test_depth_is_not_mentioned_where_it_does_not_fit(divide):
    assert "depth" not in hint_of(divide, leaf([0.0, 0.0]))


def test_an_optimizer_is_named_for_its_update_but_not_for_its_closure():
    weight = nn.Parameter(torch.zeros(2, dtype=HALF))
    optimizer = torch.optim.AdamW([weight])

    def step(loss):
        optimizer.zero_grad()
        return optimizer.step(lambda: loss(weight).sum().backward()) or weight

    assert rule_of(hint_of(step, lambda w: 1 / w)) == "division by 0"
    assert hint_of(step, torch.square).startswith("AdamW's eps is 0 in float16")


def test_an_overflow_of_the_gradient_is_forgiven_with_the_scaler():
    weight = leaf(1.0)
    scaler = torch.amp.GradScaler(weight.device.type)
    with pytest.raises(ng.NonFiniteError, match="scaler=scaler"):
        traced_run(lambda w: scaler.scale(w.half().float() * 2), weight)
    weight.grad = None
    with ng.trace(scaler=scaler) as traced:
        scaler.scale(weight.half().float().sum() * 2).backward()
    assert traced.harm is None


@pytest.mark.parametrize("kernel", [None, "zeros", "rasterize_backward"])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_an_unknown_op_gets_no_diagnosis(kernel, phase):
    seen = hints.Circumstances("Rasterize", phase, "singular", torch.float32, NAN, kernel)
    assert hints.hint_for(seen).startswith("numguard does not know why Rasterize gave NaN.")


def test_a_pole_met_in_place_is_not_called_an_overflow():
    hint = hint_of(lambda x: x.clone().lgamma_(), torch.zeros(1))
    assert rule_of(hint) in ("pole of gamma", "unknown")


def test_an_op_of_another_library_gets_no_diagnosis():
    @torch.library.custom_op("hints_test::render", mutates_args=())
    def render(x: torch.Tensor) -> torch.Tensor:
        return x / x

    assert rule_of(hint_of(render, torch.zeros(2))) == "unknown"
