"""Small frozen parameters are restored as buffers are, unless an optimizer moves them."""

import math

import pytest
import torch
from torch import nn

from numguard import StepGuard
from numguard.training.guard import frozen
from tests.training.runs import assert_identical

pytestmark = pytest.mark.usefixtures("on_device")


class Averaging(nn.Module):
    def __init__(self, write="data"):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.other, self.write = nn.Linear(2, 2), nn.Linear(2, 2), write
        self.codes = nn.Parameter(torch.zeros(2), requires_grad=False)

    def forward(self, inputs):
        outputs = self.other(self.layer(inputs))
        with torch.no_grad():
            average = self.codes.lerp(outputs, 0.1)
            if self.write == "assigned":
                self.codes.data = average
            else:
                (self.codes.data if self.write == "data" else self.codes).copy_(average)
        return (outputs - average).square().sum()


@pytest.fixture(params=[False, True], ids=["host", "deferred"])
def guard_for(request):
    def make(model, parameters=None, **options):
        optimizer = torch.optim.SGD(parameters or model.parameters(), 0.1, fused=True)
        return StepGuard(model, optimizer, defer=request.param, **options)

    return make


def learn(guard, size=1.0):
    guard.model.zero_grad()
    (loss := guard.model(torch.full((2,), size))).backward()
    return guard.step(loss)


@pytest.mark.parametrize("write", ["data", "in place", "assigned"])
def test_a_bad_batch_leaves_no_trace_in_a_codebook(guard_for, write):
    guard, twin = guard_for(Averaging(write)), guard_for(Averaging(write))
    for size in guard.watch([math.nan, 1.0, 2.0, math.nan, 3.0]):
        learn(guard, size)
    for size in (1.0, 2.0, 3.0):
        learn(twin, size)
    assert_identical(guard.model.state_dict(), twin.model.state_dict())
    assert guard.skipped_steps == 2 and type(guard.model.codes) is nn.Parameter


def test_one_that_alone_goes_bad_is_named_and_restored(guard_for):
    guard = guard_for(Averaging())
    guard.model(torch.ones(2)).backward()
    guard.model.codes.data[0] = math.nan
    assert [bad.name for bad in guard.step().report.bad] == ["codes"]
    assert guard.model.codes.tolist() == [0, 0]


def test_what_the_loop_writes_through_data_survives_a_skip(guard_for):
    guard = guard_for(Averaging())
    learn(guard)
    guard.model.codes.data.fill_(7)  # as a teacher's weights are averaged after each step
    assert learn(guard, math.nan).skipped and guard.model.codes.tolist() == [7, 7]


def test_one_that_is_frozen_in_mid_run_is_restored_at_once(guard_for):
    model = Averaging()
    model.codes.requires_grad_(), model.register_buffer("epoch", torch.zeros(()))
    learn(guard := guard_for(model))
    model.codes.requires_grad_(False)
    before = model.codes.clone()
    assert learn(guard, math.nan).skipped and torch.equal(model.codes, before)


@pytest.mark.parametrize("calls_model", [True, False])
@pytest.mark.parametrize("pattern", ["ffTTx", "TTffx", "fTfx", "TfTfxTx", "ffTfx"])
def test_freezing_and_unfreezing_never_lets_a_skip_take_back_a_step(
    guard_for, pattern, calls_model
):
    def train(pattern):
        model = Averaging()
        model.other.requires_grad_(pattern[0] == "T")
        guard = guard_for(model)
        for letter in pattern:
            if letter != "x":
                model.other.requires_grad_(letter == "T")
            model.zero_grad()
            inputs = torch.full((2,), math.nan if letter == "x" else 1.0)
            (model if calls_model else model.forward)(inputs).backward()
            assert guard.step().skipped == (letter == "x")
        return model.state_dict()

    assert_identical(train(pattern), train(pattern.replace("x", "")))


def test_a_step_of_an_unguarded_optimizer_is_not_taken_back(guard_for):
    model = Averaging()
    guard = guard_for(model, list(model.layer.parameters()))
    critic = torch.optim.SGD(model.other.parameters(), 0.1)
    for size in (1.0, 1.0, math.nan):
        model.other.requires_grad_(False)
        model(torch.ones(2))  # the guard's step begins here, and it never sees the critic train
        model.other.requires_grad_(True)
        model(torch.ones(2)).backward()
        critic.step(), model.other.requires_grad_(False)
        stepped = model.other.weight.clone()
        assert learn(guard, size).skipped == math.isnan(size)
        assert torch.equal(model.other.weight, stepped)


def test_a_loaded_value_is_the_good_one(guard_for):
    learn(guard := guard_for(model := Averaging()))
    model.load_state_dict({"codes": torch.full((2,), 7.0)}, strict=False)
    model.forward(torch.full((2,), math.nan)).backward()
    assert guard.step().skipped and model.codes.tolist() == [7, 7]


def test_a_big_backbone_is_left_out_and_does_not_crowd_out_a_codebook(guard_for):
    model = Averaging()
    model.backbone = nn.Sequential(*(nn.LayerNorm(1) for _ in range(100))).requires_grad_(False)
    model.table = nn.Embedding(frozen.MOST_BYTES // 4 + 1, 1).requires_grad_(False)
    model.ignored = nn.Parameter(torch.zeros(1), requires_grad=False)
    guard = guard_for(model, ignore="ignored")
    assert [each.name for each in guard.parts.buffers] == ["codes"]


def test_a_function_transform_may_call_the_model(guard_for):
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1))
    guard = guard_for(model)
    torch.func.grad(lambda inputs: model(inputs).sum())(torch.ones(2)).sum().backward()
    assert not guard.step().skipped
