"""A model may change its device or dtype after its guard is made. A skip leaves it where it is."""

import copy
import math

import pytest
import torch

import numguard
from tests.training.runs import assert_identical, make_batch, make_model


def assign_data(model, target):
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() or target != torch.float64:
            tensor.data = tensor.data.to(target)


def learn(guard, index, depth=1.0, call=lambda model, x: model(x)):
    guard.model.zero_grad()
    inputs = make_batch(index)[0].to(guard.model[0].weight) / depth
    (loss := call(guard.model, inputs).square().mean()).backward()
    return guard.step(loss)


@pytest.fixture
def target(device):
    """Where a model that was made on the CPU goes."""
    return device if device.type == "cuda" else torch.float64


@pytest.mark.parametrize(
    "call", [lambda model, x: model(x), lambda model, x: model[1:](model[0](x))]
)
@pytest.mark.parametrize("move", [torch.nn.Module.to, assign_data])
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("defer", [False, True])
def test_a_skip_in_the_first_step_after_a_move(target, defer, steps_before, move, call):
    model = make_model()
    guard = numguard.StepGuard(model, torch.optim.SGD(model.parameters(), fused=True), defer=defer)
    for index in range(steps_before):
        learn(guard, index)
    model.zero_grad()
    move(model, target)
    expected = copy.deepcopy(model.state_dict())
    assert learn(guard, 2, math.nan, call).skipped
    assert_identical(model.state_dict(), expected)
    assert not learn(guard, 3).skipped and model[1].num_batches_tracked == steps_before + 1


def test_a_replay_of_the_step_that_moved_the_model(target):
    def train(items_of):
        model = make_model()
        guard = numguard.StepGuard(model, torch.optim.SGD(model.parameters()))
        moves = [target]
        for index in items_of(guard):
            if index == 0:
                model[1].running_mean.add_(1)  # from now on a replay puts this one back
            if index == 2 and moves:
                model.to(moves.pop())
            learn(guard, index, float(index != 2))
        return model.state_dict(), [each.origin.op for each in guard.incidents]

    state, origins = train(lambda guard: guard.watch(range(4)))
    assert_identical(state, train(lambda guard: range(4))[0])
    assert origins == ["div"]
