"""`protect` guards a loop that calls only `optimizer.step()` or `scaler.step()`."""

import copy
import gc
import math
import threading

import pytest
import torch
from torch import nn

from numguard import protect
from tests.training.runs import (
    assert_identical,
    backward,
    kind,
    make_batch,
    make_model,
    plain_step,
    snapshot,
)

pytestmark = pytest.mark.usefixtures("on_device")


def build(fused=None):
    model = make_model()
    return model, torch.optim.Adam(model.parameters(), lr=0.01, fused=fused)


@pytest.mark.parametrize("poison", ["input", "loss", "buffer"])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("defer", [False, True])
def test_a_poisoned_run_ends_as_the_clean_one(poison, scaled, defer):
    (model, optimizer), clean = build(defer), build(defer)
    scalers = [torch.amp.GradScaler(kind(), 64.0) if scaled else None for _ in range(2)]
    guard = protect(model, optimizer, defer=defer, check_loss=True)
    for index in range(5):
        model.zero_grad()
        backward(model, index, poison if index == 2 else None, scalers[0])
        (scalers[0].step(optimizer), scalers[0].update()) if scaled else optimizer.step()
        if index != 2:
            plain_step(*clean, index, scalers[1])
    assert_identical(snapshot(model, optimizer), snapshot(*clean))
    assert (guard.steps, guard.skipped_steps, guard.last_result.step) == (5, 1, 5)
    assert not scaled or scalers[0].get_scale() == 64


def test_a_scaler_that_serves_another_optimizer_too_moves_as_it_would():
    (model, optimizer), (other, unguarded) = build(), build()
    scaler, scales = torch.amp.GradScaler(kind(), 64.0, growth_interval=2), []
    guard = protect(model, optimizer)
    for ours, theirs in [(None, None), ("gradient", None), (None, "gradient"), (None, "loss")] * 2:
        for each, poison in ((model, ours), (other, theirs)):
            each.zero_grad()
            backward(each, 0, poison, scaler)
        scaler.step(optimizer), scaler.step(unguarded), scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [64, 32, 16, 16, 32, 16, 8, 8]
    assert guard.skipped_steps == 2  # the other model's loss is not this guard's


def test_a_loss_that_the_loop_has_given_up_on_skips_nothing():
    model, optimizer = build()
    guard = protect(model, optimizer)
    backward(model, 0, "loss")
    plain_step(model, optimizer, 1)
    assert guard.skipped_steps == 0


@pytest.mark.parametrize("first", ["guard", "scheduler"])
def test_closures_schedulers_and_hooks_work(first, recwarn):
    model, optimizer = build()
    guard = protect(model, optimizer, check_loss=True) if first == "guard" else None
    scheduler, calls = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), []
    guard = guard or protect(model, optimizer, check_loss=True)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))

    def closure(poison):
        model.zero_grad()
        return backward(model, 0, poison)

    assert optimizer.step(lambda: closure(None)).isfinite()
    scheduler.step()
    assert optimizer.step(closure=lambda: closure("loss")) == math.inf
    assert (calls, guard.skipped_steps, recwarn.list) == ([1], 1, [])
    assert not guard.step(closure(None)).skipped and guard.steps == 3


def test_watch_names_the_line():
    model, optimizer = build()
    guard = protect(model, optimizer)
    for depth in guard.watch([1.0, 0.0, 1.0]):
        optimizer.zero_grad()
        (model(make_batch(0)[0]) / depth).mean().backward()
        optimizer.step()
    assert [(each.step, each.origin.op) for each in guard.incidents] == [(2, "div")]


def test_a_compiled_training_step_is_guarded():
    model, optimizer = build()
    guard = protect(model, optimizer, check_loss=True)

    @torch.compile(backend="eager")
    def train(inputs, offset):
        optimizer.zero_grad()
        (model(inputs).square().mean() + offset).backward()
        optimizer.step()

    for offset in (0.0, math.inf, 0.0):
        train(make_batch(0)[0], torch.tensor(offset))
    assert (guard.steps, guard.skipped_steps) == (3, 1)


@pytest.mark.parametrize("way", ["removed", "dropped"])
def test_nothing_is_left_behind(way):
    gc.collect()
    before = torch.amp.GradScaler.step, torch.autograd._engine_run_backward
    model, optimizer = build()
    guard = protect(model, optimizer)
    with pytest.raises(ValueError, match="protected already"):
        protect(model, optimizer)
    assert "step" not in vars(copy.deepcopy(guard).optimizers[0])
    if way == "removed":
        guard.remove(), guard.remove()
        assert "step" not in vars(optimizer)
    else:
        del guard, optimizer
        gc.collect()
    assert (torch.amp.GradScaler.step, torch.autograd._engine_run_backward) == before


def test_the_optimizer_keeps_an_unnamed_guard_alive():
    weights = nn.ParameterDict({"weight": torch.ones(2)})
    optimizer = torch.optim.SGD(weights.parameters(), 1.0)
    protect(weights, optimizer)
    gc.collect()
    (weights["weight"] * math.nan).sum().backward()
    optimizer.step()
    assert weights["weight"].tolist() == [1, 1]


def test_another_threads_loss_is_not_taken_for_its_own():
    model, other = nn.Linear(2, 1), torch.ones(1, requires_grad=True, device="cpu")
    guard = protect(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
    inside, go = threading.Event(), threading.Event()
    other.register_hook(lambda _: (inside.set(), go.wait(60), None)[2])
    (thread := threading.Thread(target=(other * math.nan).backward)).start()
    inside.wait(60)
    model(torch.ones(2)).backward()
    go.set(), thread.join()
    optimizer.step()
    assert guard.skipped_steps == 0
    guard.remove()


def test_a_loss_that_reaches_only_a_middle_parameter_is_seen():
    model = nn.ParameterList([torch.ones(2) for _ in range(3)])
    guard = protect(model, optimizer := torch.optim.SGD(model.parameters(), 0.1), check_loss=True)
    (model[1].sum() + math.inf).backward()
    optimizer.step()
    assert guard.last_result.cause == "loss"
    guard.remove()


def test_a_scaled_loss_that_the_loop_gives_up_on_is_not_the_steps():
    model, scaler = nn.Linear(2, 1), torch.amp.GradScaler(kind())
    guard = protect(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
    good = scaler.scale(model(torch.ones(2)).sum() * 1e-3)
    scaler.scale(model(torch.ones(2)).sum() * math.nan)
    good.backward()
    scaler.step(optimizer)
    assert guard.skipped_steps == 0
    guard.remove()
