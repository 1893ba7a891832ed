"""Optimizers that take a closure, or that cannot be checked before they move the weights."""

import math

import pytest
import torch
from torch import nn

import numguard
from numguard.training.guard.state_copy import StateCopy
from tests.training.closure_optimizers import GaussNewton, Polyak, Sharpness
from tests.training.runs import assert_identical, backward, make_batch, make_model, snapshot

pytestmark = pytest.mark.usefixtures("on_device")

OPTIMIZERS = {
    "LBFGS": lambda x: torch.optim.LBFGS(x, lr=0.1, max_iter=3, history_size=4),
    "line search": lambda x: torch.optim.LBFGS(x, max_iter=3, line_search_fn="strong_wolfe"),
    "Adam": torch.optim.Adam,
    "SAM": Sharpness,
    "Polyak": Polyak,
}


def train(name, way, steps, bad=()):
    model = make_model()
    optimizer, returned = OPTIMIZERS[name](model.parameters()), []
    guard = way and way(model, optimizer)
    for index in steps:

        def closure(index=index):
            optimizer.zero_grad()
            return backward(model, index, "input" if index in bad else None)

        if name == "SAM":
            closure()
        if way is numguard.StepGuard:
            guard.step(closure=closure)
        else:
            returned.append(optimizer.step(closure))
    inner = getattr(optimizer, "base_optimizer", optimizer)
    return guard, [snapshot(model, optimizer), inner.state_dict()], returned


@pytest.mark.parametrize("way", [numguard.StepGuard, numguard.protect])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("bad", [(), (0,), (2, 3)], ids=str)
def test_the_run_is_the_plain_one_without_its_bad_batches(name, way, bad):
    _, expected, losses = train(name, None, [each for each in range(6) if each not in bad])
    guard, state, returned = train(name, way, range(6), bad)
    assert_identical(state, expected)
    assert (guard.steps, guard.skipped_steps) == (6, len(bad))
    if way is numguard.protect:
        assert_identical([each for at, each in enumerate(returned) if at not in bad], losses)


@pytest.mark.parametrize(("name", "copies"), [("Adam", 0), ("Polyak", 2), ("SAM", 5), ("LBFGS", 5)])
def test_the_state_is_copied_only_where_it_must_be(name, copies, monkeypatch):
    taken, take = [], StateCopy.take
    monkeypatch.setattr(StateCopy, "take", lambda *given: taken.append(take(*given)))
    train(name, numguard.protect, range(5))
    assert len(taken) == copies


@pytest.mark.parametrize("lacks", ["gradients", "radius"])
def test_sam_is_not_taken_for_plain_when_its_first_step_does_not_climb(lacks):
    def fit(is_protected):
        optimizer = Sharpness((model := make_model()).parameters())
        if is_protected:
            numguard.protect(model, optimizer)
        for index in range(3):
            if lacks == "radius":
                optimizer.radius = 0.05 * index
                backward(model, index)
            optimizer.step(lambda index=index: backward(model, index))
        return model.state_dict()

    assert_identical(fit(True), fit(False))


def test_a_plain_optimizer_keeps_no_copy_and_gets_no_warning(caplog):
    optimizer = Polyak((model := make_model()).parameters())
    guard = numguard.StepGuard(model, optimizer, spikes=6.0)
    guard.step(closure=lambda: backward(model, 0))
    assert not list(guard._before_step.weights()) and not caplog.records


@pytest.mark.parametrize("refuses_nan", [False, True])
def test_a_solver_that_is_given_the_data_is_undone(refuses_nan, caplog):
    def fit(steps, is_protected):
        torch.manual_seed(0)
        optimizer = GaussNewton(model := nn.Linear(5, 2, bias=False), refuses_nan)
        guard = is_protected and numguard.protect(model, optimizer)
        for index in steps:
            inputs, targets = make_batch(index)
            optimizer.step(inputs * (math.nan if index in (0, 3) else 1), targets)
        return guard, [snapshot(model, optimizer), optimizer.loss]

    guard, state = fit(range(4), True)
    assert_identical(state, fit([1, 2], False)[1])
    assert (guard.skipped_steps, guard.last_result.cause) == (2, "state")
    assert ("the solver failed" in caplog.text) == refuses_nan


def test_a_line_search_may_try_a_bad_point_and_turn_back():
    class Backtracking(torch.optim.Optimizer):
        def step(self, closure):
            (weight,), size = self.param_groups[0]["params"], 8.0
            closure()
            start, slope = weight.detach().clone(), weight.grad.clone()
            while weight.data.copy_(start - size * slope) is None or closure().isnan():
                size /= 2

    weight = nn.Parameter(torch.ones(1))
    guard = numguard.StepGuard({"weight": weight}, Backtracking([weight], {}))

    def closure():
        weight.grad = None
        (loss := weight.sqrt().sum()).backward()
        return loss

    weight.data += 0.21
    assert not guard.step(closure=closure).skipped and weight.item() == pytest.approx(0.3009, 1e-3)


def test_an_error_that_no_nan_explains_is_raised():
    optimizer = torch.optim.LBFGS((model := make_model()).parameters())
    numguard.protect(model, optimizer)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)


def test_each_evaluation_is_clipped():
    def fit(guarded):
        optimizer = OPTIMIZERS["LBFGS"]((model := make_model()).parameters())

        def closure():
            optimizer.zero_grad()
            loss = backward(model, 0)
            if not guarded:
                numguard.clip_grad_norm_(model.parameters(), 0.1)
            return loss

        guard = numguard.StepGuard(model, optimizer, max_grad_norm=0.1)
        assert (guard.step(closure=closure).grad_norm if guarded else optimizer.step(closure)) > 0.1
        return snapshot(model, optimizer)

    assert_identical(fit(True), fit(False))


def test_watch_names_the_line_inside_a_closure():
    optimizer = OPTIMIZERS["LBFGS"]((model := make_model()).parameters())
    guard = numguard.StepGuard(model, optimizer)
    for index in guard.watch(range(3)):

        def closure(index=index):
            optimizer.zero_grad()
            (loss := model((make_batch(index)[0].abs() * (index != 1)).log()).sum()).backward()
            return loss

        guard.step(closure=closure)
    assert [(each.step, each.origin.op) for each in guard.incidents] == [(2, "log")]


@pytest.mark.parametrize("name", ["LBFGS", "Polyak"])
def test_a_step_is_not_blamed_for_the_loss_of_the_one_before(name):
    guard, *_ = train(name, numguard.protect, range(4), bad=(0,))
    assert guard.metrics()["bad_losses"] == 0
