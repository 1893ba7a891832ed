"""Behind `protect`, what plain torch finishes is not stopped, and what is spoilt is named."""

import gc
import math

import pytest
import torch
from torch import nn

import numguard
from numguard import MissingGradientError, OptimizerStateError
from tests import groups
from tests.training.closure_optimizers import Sharpness
from tests.training.runs import (
    assert_identical,
    backward,
    guarded_step,
    kind,
    make_guard,
    make_model,
    plain_step,
)

pytestmark = pytest.mark.usefixtures("on_device")


def warnings_in(caplog):
    return [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]


def with_frozen_warm_up(**options):
    model = make_model()
    optimizers = [torch.optim.Adam(model[at].parameters()) for at in (0, 3)]
    if options.pop("protected"):
        numguard.protect(model, optimizers, **options)
    for index in range(6):
        model[0].requires_grad_(index >= 3)
        model.zero_grad()
        backward(model, index)
        [each.step() for each in optimizers]
    return model.state_dict()


def test_an_idle_optimizer_is_one_warning(caplog):
    assert_identical(with_frozen_warm_up(protected=True), with_frozen_warm_up(protected=False))
    (message,) = warnings_in(caplog)
    assert "frozen (2): 0.weight, 0.bias" in message
    with pytest.raises(MissingGradientError):
        with_frozen_warm_up(protected=True, lenient=False)


def test_where_the_scaler_would_fail_for_no_gradient_the_guard_says_why():
    model, scaler = make_model(), torch.amp.GradScaler(kind())
    numguard.protect(
        model, optimizer := torch.optim.Adam(model[0].requires_grad_(False).parameters())
    )
    backward(model, 0, scaler=scaler)
    with pytest.raises(MissingGradientError, match="frozen"):
        scaler.step(optimizer)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize("good_steps", [0, 2])
def test_the_first_skip_names_a_bad_weight(value, defer, good_steps):
    guard = make_guard(fused=defer, defer=defer)
    for index in range(good_steps):
        guarded_step(guard, index)
    guard.model[0].weight.data[1, 2] = value
    with pytest.raises(OptimizerStateError, match=r"cannot help.*\n.*\n  0.weight .*\[1, 2\]"):
        guarded_step(guard, 5), guard.flush()
    assert guard.steps == good_steps + 1


def test_a_large_frozen_weight_that_a_batch_spoils_is_named():
    guard = make_guard()
    codes = guard.model.codes = nn.Parameter(torch.zeros(2**22), requires_grad=False)
    guarded_step(guard, 0)
    codes.data[5] = math.nan
    with pytest.raises(OptimizerStateError, match="No optimizer trains codes"):
        guarded_step(guard, 1, "input")


def test_values_with_which_steps_succeed_are_meant(caplog):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.transitions = nn.Parameter(torch.tensor([0.5, -math.inf, 1.0]))
            self.limit = nn.Parameter(torch.tensor([math.inf]))
            self.unused = nn.Parameter(torch.full((2,), math.nan))
            self.table = nn.Parameter(torch.full((2**22,), math.nan), requires_grad=False)

        def forward(self, scores):
            return (scores + self.transitions).minimum(self.limit).logsumexp(0)

    def train(way, batches):
        optimizer = torch.optim.Adam((model := Tagger()).parameters())
        way(model, optimizer)
        for each in batches:
            optimizer.zero_grad()
            model(each * torch.ones(3)).backward()
            optimizer.step()
        return model.transitions

    expected = train(lambda *_: None, [1, 2, 3])
    assert_identical(train(numguard.protect, [1, 2, 3]), expected)
    assert not warnings_in(caplog)
    assert_identical(train(numguard.protect, [1, math.nan, 2, 3]), expected)


def test_an_infinite_sentinel_in_the_state_is_no_fault():
    model = make_model()
    guard = numguard.protect(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
    optimizer.state[model[0].weight]["best"] = torch.tensor(math.inf)
    plain_step(model, optimizer, 0)
    assert (guard.steps, guard.skipped_steps) == (1, 0)


def test_the_state_inside_a_wrapper_is_audited():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    with groups.one_rank("gloo"), torch.device("cpu"):
        optimizer = ZeroRedundancyOptimizer((model := make_model()).parameters(), torch.optim.Adam)
        numguard.protect(model, optimizer, check_every=1)
        plain_step(model, optimizer, 0)
        optimizer.optim.state[model[0].bias]["exp_avg_sq"][0] = math.inf
        with pytest.raises(OptimizerStateError, match=r"0\.bias\.exp_avg_sq"):
            plain_step(model, optimizer, 1)


def test_weights_that_move_with_no_step_seen_are_one_warning(caplog):
    guard = numguard.protect(model := make_model(), sam := Sharpness(model.parameters()))
    for index in range(3):
        backward(model, index), sam.climb(), backward(model, index), sam.descend()
        (message,) = warnings_in(caplog)
    assert "2 backward passes and no call of step() on Sharpness" in message and guard.steps == 0


@pytest.mark.parametrize("steps", [False, True])
def test_passes_with_no_step_are_named_at_the_end(steps, caplog):
    gc.collect()
    caplog.clear()
    guard = numguard.protect(model := make_model(), torch.optim.Adam(model.parameters()))
    for index in range(40):  # a long accumulation is no cause for alarm
        backward(model, index)
    assert not warnings_in(caplog)
    if steps:
        guard.optimizers[0].step()
    guard.remove()
    assert ["40 backward passes" in each for each in warnings_in(caplog)] == [True] * (not steps)


def test_float16_weights_under_a_fused_optimizer_and_a_scaler_run_as_they_would(caplog):
    def train(way):
        torch.manual_seed(0)
        model, scaler = nn.Linear(3, 1).half(), torch.amp.GradScaler(kind(), 8.0)
        way(model, optimizer := torch.optim.SGD(model.parameters(), 0.1, fused=True))
        for _ in range(3):
            scaler.scale(model(torch.ones(3).half()).sum()).backward()
            scaler.step(optimizer), scaler.update()
        return model.state_dict()

    assert_identical(train(numguard.protect), train(lambda *_: None))
    assert ["are not guarded" in each for each in warnings_in(caplog)] == [True]


def test_a_step_that_goes_past_the_scaler_is_not_unscaled():
    def train(way):
        model, scaler = make_model(), torch.amp.GradScaler(kind(), 64.0)
        way(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
        for index in range(4):
            plain_step(model, optimizer, index, None if index % 2 else scaler)
        return model.state_dict()

    assert_identical(train(numguard.protect), train(lambda *_: None))


def test_a_step_that_the_compiler_has_wrapped_is_still_guarded():
    class Uncompiled(torch.optim.SGD):
        step = torch.compiler.disable(torch.optim.SGD.step)

    guard = numguard.protect(model := make_model(), optimizer := Uncompiled(model.parameters()))
    backward(model, 0, "input")
    optimizer.step()
    assert guard.skipped_steps == 1
