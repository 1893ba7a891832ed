"""`StepGuard` and the functions on optimizer state, over dicts of models and optimizers."""

import math

import pytest
import torch
from torch import nn

import numguard
from numguard import StepGuard, remap_optimizer_rows
from tests.training.runs import backward, make_model

pytestmark = pytest.mark.usefixtures("on_device")


@pytest.mark.parametrize("by_function", [False, True])
def test_replaced_parameters_keep_their_names(by_function):
    splats = {"means": nn.Parameter(torch.ones(4, 3)), "type": torch.ones(4, requires_grad=True)}
    optimizers = {name: torch.optim.Adam([tensor]) for name, tensor in splats.items()}
    guard = StepGuard((lambda: dict(splats)) if by_function else splats, optimizers)
    sum(each.sum() for each in splats.values()).backward()
    assert not guard.step().skipped
    old, splats["means"] = splats["means"], nn.Parameter(torch.ones(2, 3))
    remap_optimizer_rows(optimizers["means"], old, splats["means"], [0, 1])
    (splats["means"].sum() * math.nan).backward()
    assert [bad.name for bad in guard.step().report.bad] == ["means.grad"]
    assert not guard.step(only=optimizers["type"]).skipped


@pytest.mark.parametrize(
    ("gather", "prefix"),
    [
        (lambda model: {"net": model}, "net."),
        (lambda model: {"scene": {"net.fine": model}}, "scene.net.fine."),
        (lambda model: lambda: model, ""),
    ],
)
def test_gathered_modules_are_named_and_their_buffers_restored(gather, prefix):
    model = make_model()
    guard = StepGuard(gather(model), torch.optim.SGD(model.parameters()))
    names = {bad.name for bad in guard.step(backward(model, 0, "input")).report.bad}
    assert {f"{prefix}1.running_mean", f"{prefix}0.weight.grad"} <= names
    assert model[1].running_mean.tolist() == [0] * 8


@pytest.mark.parametrize(
    ("model", "cause"), [({"rate": 0.1}, "rate is a float"), (list, "not list")]
)
def test_what_is_no_model_is_refused(model, cause):
    with pytest.raises(TypeError, match=cause):
        StepGuard(model, torch.optim.SGD(make_model().parameters()))


@pytest.mark.parametrize("by_function", [False, True])
def test_optimizer_state_is_saved_loaded_and_checked_by_the_dicts_names(by_function):
    net, means, spare = nn.Linear(2, 2, bias=False), *(nn.Parameter(torch.ones(2, 2)) for _ in "ab")
    parts = {"net": net, "scene": {"means": means}, "spare": spare}
    model = (lambda: parts) if by_function else parts
    old, new = torch.optim.Adam([net.weight, means]), torch.optim.Adam([means, net.weight])
    (net.weight + 3 * means).sum().backward()
    old.step()
    report = numguard.load_optimizer_state(model, new, numguard.optimizer_state_dict(model, old))
    assert report.moved == ["scene.means", "net.weight"]
    assert torch.equal(new.state[means]["exp_avg"], old.state[means]["exp_avg"])
    assert [each.name for each in numguard.missing_grads(model, new)] == ["spare"]
    new.state[means]["exp_avg"][0] = math.nan
    with pytest.raises(numguard.OptimizerStateError, match=r"scene\.means\.exp_avg"):
        numguard.check_optimizer_state(model, new)
