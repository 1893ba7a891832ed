"""How `StepGuard` drives a `GradScaler`."""

import logging
import math

import pytest
import torch
from torch import nn

from numguard import StepGuard, TrainingStalledError
from tests.training.runs import assert_identical, backward, guarded_step, kind, make_guard

pytestmark = pytest.mark.usefixtures("on_device")

MODES = [{}, {"fused": True}, {"fused": True, "defer": True}]


def make_scaler(scale=8.0, **options):
    return torch.amp.GradScaler(kind(), init_scale=scale, **options)


@pytest.mark.parametrize("mode", MODES)
def test_overflows_are_routine_until_the_scale_reaches_its_minimum(mode, caplog):
    caplog.set_level(logging.DEBUG, "numguard")
    scaler = make_scaler(24.0)
    guard = make_guard(scaler=scaler, min_scale=4.0, max_consecutive_skips=2, **mode)
    guarded_step(guard, 0, scaler=scaler)
    history = []
    for _ in range(4):
        guarded_step(guard, 1, "gradient", scaler)
        history.append((scaler.get_scale(), guard.consecutive_skips))
    assert history == [(12, 0), (6, 0), (4, 0), (4, 1)]
    assert [each.levelname for each in caplog.records] == ["DEBUG"] * 3 + ["WARNING"]
    with pytest.raises(TrainingStalledError):
        guarded_step(guard, 1, "gradient", scaler)
        guard.flush()
    assert (scaler.get_scale(), guard.skipped_steps) == (4, 5)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("collapsed", [0.0, 1e-42])
def test_a_collapsed_scale_from_a_checkpoint_is_lifted_before_it_does_harm(mode, collapsed):
    scaler = make_scaler()
    guard = make_guard(scaler=scaler, **mode)
    guarded_step(guard, 0, scaler=scaler)
    scaler.load_state_dict({**scaler.state_dict(), "scale": collapsed})
    assert guarded_step(guard, 1, scaler=scaler).skipped
    assert scaler.get_scale() == 1
    assert not guarded_step(guard, 2, scaler=scaler).skipped
    assert all(parameter.isfinite().all() for parameter in guard.model.parameters())


def test_gradients_that_the_caller_has_unscaled_are_not_unscaled_twice():
    scalers = make_scaler(), make_scaler()
    guard, twin = (make_guard(torch.optim.SGD, scaler=scaler) for scaler in scalers)
    for index in range(2):
        guard.model.zero_grad()
        loss = backward(guard.model, index, scaler=scalers[0])
        scalers[0].unscale_(guard.optimizers[0])
        guard.step(loss)
        guarded_step(twin, index, scaler=scalers[1])
    assert_identical(guard.model.state_dict(), twin.model.state_dict())


def test_an_overflow_that_the_caller_has_clipped_away_still_skips():
    scaler = make_scaler()
    guard = make_guard(scaler=scaler)
    loss = backward(guard.model, 0, "gradient", scaler)
    scaler.unscale_(guard.optimizers[0])
    nn.utils.clip_grad_value_(guard.model.parameters(), 1.0)
    assert guard.step(loss).skipped
    assert scaler.get_scale() == 4


def test_a_parameter_that_two_optimizers_share_is_unscaled_once():
    model, scaler = nn.Linear(1, 1, bias=False), make_scaler()
    guard = StepGuard(model, [torch.optim.SGD(model.parameters()) for _ in range(2)], scaler=scaler)
    scaler.scale(model.weight.sum()).backward()
    guard.step()
    assert model.weight.grad.item() == 1


def test_without_a_loss_every_bad_gradient_backs_off():
    scaler = make_scaler()
    guard = make_guard(scaler=scaler)
    backward(guard.model, 0, "input", scaler)
    assert guard.step().skipped
    assert (scaler.get_scale(), guard.consecutive_skips) == (4, 1)
    assert guard.model[1].running_mean.isfinite().all()


def test_a_disabled_scaler_is_no_scaler():
    guard = make_guard(scaler=make_scaler(enabled=False))
    assert guarded_step(guard, 0, "gradient").skipped
    assert guard.consecutive_skips == 1


def test_forgetting_to_scale_the_loss_is_an_error():
    guard = make_guard(scaler=make_scaler())
    with pytest.raises(RuntimeError, match=r"scaler\.scale\(loss\)"):
        guarded_step(guard, 0)


def test_float16_gradients_are_refused_before_any_is_unscaled():
    model = nn.ParameterDict({"a": torch.ones(1), "b": torch.ones(1).half()})
    scaler = make_scaler()
    guard = StepGuard(model, torch.optim.SGD(model.parameters()), scaler=scaler)
    scaler.scale((model["a"] + model["b"]).sum()).backward()
    with pytest.raises(ValueError, match=r"b\.grad is float16"):
        guard.step()
    assert model["a"].grad.item() == 8


def test_one_guard_owns_a_scaler():
    scaler = make_scaler()
    guard = make_guard(scaler=scaler)
    with pytest.raises(ValueError, match="already owns"):
        make_guard(scaler=scaler)
    guard = StepGuard(guard.model, guard.optimizers, scaler=scaler)
    del guard
    assert not guarded_step(make_guard(scaler=scaler), 0, scaler=scaler).skipped


def test_the_scale_never_grows_to_infinity():
    model, scaler = nn.Linear(1, 1), make_scaler(2.0**127, growth_interval=1)
    guard = StepGuard(model, torch.optim.SGD(model.parameters()), scaler=scaler)
    scaler.scale(model.weight.sum() * 1e-30).backward()
    assert not guard.step().skipped
    assert math.isfinite(scaler.get_scale())


@pytest.mark.parametrize("mode", MODES)
def test_a_scale_that_overflows_inside_the_loss_comes_down(mode):
    model, scaler = nn.Linear(4, 1), make_scaler(2.0**16)
    optimizer = torch.optim.Adam(model.parameters(), fused=mode.get("fused"))
    guard = StepGuard(model, optimizer, scaler=scaler, defer=mode.get("defer", False))
    skipped = []
    for _ in range(10):
        optimizer.zero_grad()
        inputs = torch.randn(8, 4, requires_grad=True)
        with torch.autocast(kind(), torch.float16):
            score = model(inputs).float().sum()
        (slope,) = torch.autograd.grad(scaler.scale(score), inputs, create_graph=True)
        penalty = (slope / scaler.get_scale()).square().mean()
        scaler.scale(penalty).backward()
        skipped.append(guard.step(penalty).skipped)
    assert skipped == [True] * 3 + [False] * 7
    assert scaler.get_scale() == 2.0**15


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("overflowing", ["", "a", "b", "ab"])
def test_optimizers_that_share_a_backward_pass_move_the_scale_once(mode, overflowing):
    def train(is_guarded):
        model = nn.ParameterDict({name: torch.zeros(1) for name in "ab"})
        pair = [torch.optim.SGD([each], 1, fused=mode.get("fused")) for each in model.values()]
        scaler = make_scaler(growth_interval=2)
        guard = StepGuard(model, pair, scaler=scaler, defer=mode.get("defer", False))
        for step in range(6):
            model.zero_grad()
            scaler.scale(model["a"].sum() + model["b"].sum()).backward()
            for name in overflowing * (step == 3):
                model[name].grad.fill_(math.inf)
            for optimizer in pair:
                guard.step(only=optimizer) if is_guarded else scaler.step(optimizer)
            if not is_guarded:
                scaler.update()
        return model.state_dict(), scaler.state_dict()

    assert_identical(train(True), train(False))


@pytest.mark.parametrize("mode", MODES)
def test_a_loss_that_no_scale_cures_gets_its_scale_back(mode):
    scaler, scales = make_scaler(), []
    guard = make_guard(scaler=scaler, **mode)
    for poison in [None] + ["input"] * 10 + [None, "input", None]:
        guarded_step(guard, 0, poison, scaler)
        scales.append(scaler.get_scale())
    assert scales[:6] == [8, 8, 8, 4, 2, 1] and scales[8:] == [8] * 6
