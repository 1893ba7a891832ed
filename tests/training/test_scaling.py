"""How `StepGuard` drives a `GradScaler`."""

import logging
import math

import pytest
import torch
from torch import nn

from numguard import StepGuard, TrainingStalledError, protect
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


def regress(way, fused=None, steps=70, target=100.0, spoil=lambda step: 0.0, **options):
    """A float16 run whose scale, no power of two, settles below 1."""
    torch.manual_seed(0)
    model, scaler = nn.Linear(8, 1), make_scaler(1000.0, growth_interval=9)
    optimizer, guard = torch.optim.Adam(model.parameters(), 1.0, fused=fused), None
    if way == "guard":
        guard = StepGuard(model, optimizer, scaler=scaler, **options)
    elif way == "protect":
        guard = protect(model, optimizer, **options)
    scales, error = [], ""
    try:
        for step in range(steps):
            inputs = torch.randn(512, 8)
            optimizer.zero_grad()
            with torch.autocast(kind(), torch.float16):
                loss = (model(inputs).float() - target * inputs[:, :1]).square().sum()
            scaler.scale(loss).backward()
            model.bias.grad += spoil(step)
            if way == "guard":
                guard.step(loss)
            else:
                scaler.step(optimizer), scaler.update()
            scales.append(scaler.get_scale())
    except TrainingStalledError as stall:
        error = str(stall)
    if way == "protect":
        guard.remove()
    return model.state_dict(), [*scales, scaler.get_scale()], error


@pytest.mark.parametrize("way", ["guard", "protect"])
@pytest.mark.parametrize("mode", MODES)
def test_the_scale_falls_below_one_as_the_scalers_own_does(mode, way):
    expected = regress("plain", mode.get("fused"))
    assert min(expected[1]) < 0.5 and expected[0]["weight"][0, 0] > 20
    assert_identical(regress(way, **mode), expected)


@pytest.mark.parametrize("way", ["guard", "protect"])
def test_min_scale_is_a_floor_that_the_error_names(way):
    update = torch.amp.GradScaler.update
    _, scales, error = regress(way, min_scale=3.0)
    assert min(scales) == scales[-1] == 3 and "min_scale=3. To go lower" in error
    assert torch.amp.GradScaler.update is update


@pytest.mark.parametrize("way", ["guard", "protect"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.sample(3)
def test_a_gradient_that_no_scale_cures_stalls_and_gets_its_scale_back(mode, way):
    _, scales, error = regress(way, steps=200, spoil=lambda step: math.nan, **mode)
    assert "no overflow" in error and min(scales) < 1e-37 and scales[-1] == 1000


@pytest.mark.parametrize("way", ["guard", "protect"])
def test_the_scale_comes_back_from_the_bottom_once_the_gradients_do(way):
    def spoil(step):
        return math.nan if 30 <= step < 170 else 0.0

    weights, scales, error = regress(way, steps=190, spoil=spoil)
    assert not error and min(scales) < 1e-37 and min(scales[165:]) >= scales[29] / 4
    assert weights["weight"][0, 0] > regress(way, steps=30)[0]["weight"][0, 0] + 5


def test_a_loss_that_no_scale_cures_gets_its_scale_back_under_protect():
    _, scales, error = regress("protect", target=math.nan)
    assert "loss is not finite" in error and 0.1 < min(scales) < 1 and scales[-5:] == [1000] * 5


@pytest.mark.parametrize("fused", [None, True])
def test_a_gradient_that_a_small_scale_would_unscale_to_infinity_is_skipped(fused):
    model, scaler = nn.Linear(1, 1), make_scaler(2.0**-10)
    guard = StepGuard(model, torch.optim.SGD(model.parameters(), fused=fused), scaler=scaler)
    scaler.scale(model.weight.sum()).backward()
    model.weight.grad.fill_(2.0**118)
    assert guard.step().skipped and model.weight.isfinite()


def clip_in_place(parameter, scaler):
    parameter.grad.mul_(0.5)


def replace(parameter, scaler):
    parameter.grad = parameter.grad * 0.5


def backward_elsewhere(parameter, scaler):
    scaler.scale(torch.ones((), requires_grad=True)).backward()
    parameter.grad.mul_(0.5)


@pytest.mark.parametrize("between", [clip_in_place, replace, backward_elsewhere])
@pytest.mark.parametrize("unscales", ["first", "each in turn", "last one early", "never"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.each_value_once
def test_what_comes_between_two_optimizers_steps_never_changes_the_unscaling(
    mode, unscales, between
):
    def train(is_guarded):
        weights = nn.ParameterList(torch.zeros(1) for _ in range(3))
        optimizers = [torch.optim.SGD([each], 1, fused=mode.get("fused")) for each in weights]
        scaler = make_scaler(growth_interval=1)  # so the scale moves at each first step
        guard = is_guarded and StepGuard(weights, optimizers, scaler=scaler, defer="defer" in mode)
        for _ in range(3):
            weights.zero_grad()
            scaler.scale(sum(weights).sum()).backward()
            due = {"first": [[0, 1, 2], [], []], "each in turn": [[0], [1], [2]]}
            due["last one early"] = [[], [2], []]
            for place, optimizer in enumerate(optimizers):
                for index in due.get(unscales, [[]] * 3)[place]:
                    scaler.unscale_(optimizers[index])
                between(weights[place], scaler)
                guard.step(only=optimizer) if is_guarded else scaler.step(optimizer)
            if not is_guarded:
                scaler.update()
        return weights.state_dict(), scaler.state_dict()

    assert_identical(train(True), train(False))


@pytest.mark.parametrize("how", ["backward", "zeroed", "assigned", "scaled ahead"])
def test_optimizers_that_take_turns_are_unscaled_by_the_scale_of_their_own_pass(how):
    weights, scaler = (
        nn.ParameterList(torch.zeros(1) for _ in range(2)),
        make_scaler(growth_interval=1),
    )
    optimizers = [torch.optim.SGD([each], 1) for each in weights]
    guard = StepGuard(weights, optimizers, scaler=scaler)
    for _ in range(3):
        ahead = how == "scaled ahead" and scaler.scale([sum(weights).sum() for _ in weights])
        for place, optimizer in enumerate(optimizers):
            optimizer.zero_grad(set_to_none=how != "zeroed")
            loss = ahead[place] if ahead else scaler.scale(sum(weights).sum())
            if how == "assigned":
                (weights[place].grad,) = torch.autograd.grad(loss, weights[place])
            else:
                loss.backward()
            guard.step(only=optimizer)
    assert [each.item() for each in weights] == [-3, -3]


def test_a_scale_too_small_for_any_gradient_goes_back_once_the_trouble_is_over():
    scaler = torch.amp.GradScaler(kind(), 256.0)
    guard = make_guard(scaler=scaler)
    assert all(guarded_step(guard, 0, "gradient", scaler).skipped for _ in range(60))
    for index in range(3):
        guarded_step(guard, index, scaler=scaler)
    assert scaler.get_scale() == 256 and guard.model[0].weight.grad.any()
