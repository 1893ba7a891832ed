"""`spikes=`: finite outliers are skipped, and healthy noise is not."""

import math
from pathlib import Path

import pytest
import torch
from torch import nn

from numguard import StepGuard
from numguard.training.guard.spikes import limit
from tests.mock_gpu.journal import no_wait
from tests.training.runs import (
    assert_identical,
    backward,
    guarded_step,
    kind,
    make_guard,
    plain_step,
    snapshot,
)

pytestmark = pytest.mark.usefixtures("on_device")


@pytest.fixture(params=[{}, {"fused": True, "defer": True}], ids=["host", "deferred"])
def mode(request):
    return request.param


def skips_among(losses, defer=False):
    model = nn.ParameterDict({"weight": torch.zeros(1)})
    guard = StepGuard(
        model,
        torch.optim.SGD(model.parameters(), fused=True),
        spikes=6,
        defer=defer,
        check_loss=True,
    )
    model["weight"].grad = torch.ones(1)
    results = [guard.step(loss) for loss in losses]
    return [index for index, result in enumerate(results) if result.skipped]


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("part", ["loss", "gradient norm"])
def test_a_spike_leaves_no_trace(mode, part, scaled, caplog):
    scaler, plain_scaler = (
        torch.amp.GradScaler(kind(), 8.0, growth_interval=5) if scaled else None for _ in range(2)
    )
    guard, plain = make_guard(spikes=6.0, scaler=scaler, **mode), make_guard(**mode)
    for index in range(30):
        if index == 25:
            guard.model.zero_grad()
            loss = backward(guard.model, 99, scaler=scaler)
            (loss.detach() if part == "loss" else guard.model[3].bias.grad).mul_(1e4)
            spike = guard.step(loss)
        guarded_step(guard, index, scaler=scaler)
        plain_step(plain.model, plain.optimizers[0], index, plain_scaler)
    assert (spike.cause, spike.report.ok, guard.skipped_steps) == ("spike", True, 1)
    assert f"step 26 skipped: the {part} spiked to" in caplog.text
    assert_identical(*(snapshot(each.model, each.optimizers[0]) for each in (guard, plain)))
    assert not scaled or scaler.state_dict() == plain_scaler.state_dict()


@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize(
    ("losses", "skips"),
    [
        ([1.0] * 30 + [50.0] * 30, [30, 31, 32]),
        ([-5.0] * 30 + [-1.0] * 30, [30, 31, 32]),
        ([50.0] * 30 + [1.0] * 30, []),
        (([1.0] * 15 + [9.0]) * 12, [31, 47]),
        ([1.0] * 30 + [math.nan] * 3 + [50.0], [30, 31, 32, 33]),
        ([0.0] * 30 + [1.0], []),
        ([1.0] * 19 + [50.0], []),
        ([None] * 30, []),
    ],
    ids=["rise", "negative", "fall", "periodic", "nan", "zeros", "early", "none"],
)
def test_which_levels_are_spikes(losses, skips, defer):
    assert skips_among(losses, defer) == skips


def test_optimizers_that_take_turns_are_judged_apart():
    model = nn.ParameterDict({"a": torch.zeros(1), "b": torch.zeros(1)})
    first, second = (torch.optim.SGD([each]) for each in model.parameters())
    guard = StepGuard(model, [first, second], spikes=6)
    (model["a"] + model["b"]).sum().backward()
    for _ in range(25):
        guard.step(1.0, only=first)
        guard.step(100.0, only=second)
    assert guard.skipped_steps == 0 and guard.step(100.0, only=first).cause == "spike"


@pytest.mark.parametrize("spread", [0.01, 0.3, 2.0])
def test_log_normal_noise_is_hardly_ever_a_spike(spread):
    levels = (torch.randn(5000) * spread).exp().tolist()
    alarms = [levels[at] > limit(levels[max(0, at - 100) : at], 6) for at in range(5000)]
    assert sum(alarms) <= 1


@pytest.mark.exhaustive(on=["reference", "emulated", "cuda"])
def test_a_noisy_healthy_run_skips_nothing(mode):
    guard = make_guard(spikes=6.0, **mode)
    for index in range(500):
        guarded_step(guard, index)
    assert guard.skipped_steps == 0


def test_the_stored_history_opens():
    stored = torch.load(Path(__file__).parent / "fixtures" / "history_1.pt", weights_only=True)
    guard = make_guard(spikes=6.0, max_skip_rate=0.5)
    guard.load_state_dict(stored)
    assert guard.state_dict() == stored and guard.metrics()["skip_rate"] == 0.1
    assert guard.step(backward(guard.model, 0) * 1e4).cause == "spike"
    assert guard.state_dict()["history"]["levels"] != stored["history"]["levels"]


@pytest.mark.parametrize("backend", ["cuda"])
def test_a_deferred_step_does_not_wait(on_device):
    guard = make_guard(fused=True, defer=True, spikes=6.0)
    for index in range(21):
        guarded_step(guard, index)
    loss = backward(guard.model, 0)
    with no_wait():
        result = guard.step([loss, 1e4])
    assert result.cause == "spike"


def test_levels_of_long_ago_are_forgotten():
    """Against the early losses, the last would be no spike."""
    assert skips_among([100.0] * 110 + [1.0] * 110 + [50.0]) == [220]
