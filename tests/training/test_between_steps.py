"""A skip undoes what its own step wrote to the buffers, and no more."""

import copy
import math

import pytest
import torch
from torch import nn

from numguard import StepGuard
from tests.training.runs import assert_identical, guarded_step, make_batch, make_model

pytestmark = pytest.mark.usefixtures("on_device")


@pytest.fixture(params=[False, True], ids=["host", "deferred"])
def guard(request):
    model = make_model()
    model.register_buffer("epoch", torch.tensor(0))
    model.register_buffer("average", torch.zeros(2))
    guard = StepGuard(
        model,
        torch.optim.Adam(model.parameters(), fused=True),
        defer=request.param,
        check_loss=True,
    )
    guarded_step(guard, 0)
    return guard


@pytest.mark.parametrize("evaluated", [False, True])
def test_writes_between_steps_survive_skips(guard, evaluated):
    model = guard.model
    for _ in range(2):
        if evaluated:
            with torch.no_grad():
                model.eval()(make_batch(0)[0])
            model.train()
        model.epoch += 1
        model.average = model.average + 0.5
        model[1].reset_running_stats()
        before = copy.deepcopy(model.state_dict())
        assert guarded_step(guard, 1, "input").skipped
        assert_identical(model.state_dict(), before)


def test_an_earlier_forward_pass_of_the_same_step_is_undone(guard):
    before = copy.deepcopy(guard.model.state_dict())
    with torch.no_grad():
        guard.model(make_batch(0)[0])
    guarded_step(guard, 1, "loss")
    assert_identical(guard.model.state_dict(), before)


def test_a_write_after_an_evaluation_in_training_mode_survives_a_skip(guard):
    model, before = guard.model, copy.deepcopy(guard.model.state_dict())
    for index in range(2):
        with torch.no_grad():
            model(make_batch(index)[0])
        model.epoch += 1
    assert guarded_step(guard, 1, "input").skipped and not model._forward_hooks
    assert_identical(dict(model.state_dict()), {**before, "epoch": before["epoch"] + 2})


def test_buffers_lent_to_a_functional_call_are_not_taken_for_writes(guard):
    torch.func.functional_call(guard.model, {"average": torch.ones(2)}, make_batch(0)[0])
    guarded_step(guard, 1, "loss")
    assert guard.model.average.tolist() == [0, 0]


@pytest.mark.parametrize("wrap", ["dict", "compiled"])
def test_the_step_begins_with_what_is_called(wrap):
    layer = nn.BatchNorm1d(1)
    called = torch.compile(layer, backend="eager", fullgraph=True) if wrap == "compiled" else layer
    model = nn.ModuleDict({"layer": layer}) if wrap == "dict" else called
    guard = StepGuard(model, torch.optim.SGD(layer.parameters()))
    layer.running_mean.fill_(7)
    called(torch.full((2, 1), math.nan)).sum().backward()
    assert guard.step().skipped
    assert (layer.running_mean.item(), layer.num_batches_tracked.item()) == (7, 0)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, inputs: torch.jit.script(model),
        lambda model, inputs: torch.jit.script(copy.deepcopy(model)),
        lambda model, inputs: torch.jit.trace(model, inputs),
        lambda model, inputs: torch.compile(model, backend="eager", fullgraph=True),
        lambda model, inputs: torch.export.export(model, (inputs,)).module(),
        lambda model, inputs: torch.fx.symbolic_trace(model),
    ],
)
def test_a_guarded_model_still_converts(guard, convert):
    inputs = make_batch(0)[0]
    guard.model.epoch += 1
    guard.model.eval()
    assert_identical(convert(guard.model, inputs)(inputs), guard.model(inputs))
