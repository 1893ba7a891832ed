"""The private torch APIs behind `numguard._torch.for_training` still do what it relies on."""

import copy
import math
import pickle
import types

import pytest
import torch
from torch import nn

from numguard._torch import for_training as internals


def test_all_modules_agrees_with_torch():
    shared = nn.BatchNorm1d(2)
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(shared, nn.BatchNorm1d(2)), shared)
    model.add_module("absent", None)
    found = internals.all_modules(model)
    buffers = [each for module in found for each in internals.own_buffers(module).values()]
    assert sorted(map(id, buffers)) == sorted(map(id, model.buffers()))


def test_copy_all_counts_as_a_write():
    targets = [torch.zeros(2), torch.zeros(3)]
    before = internals.write_count(targets[0])
    internals.copy_all(targets, [torch.ones(2), torch.ones(3)])
    assert torch.cat(targets).tolist() == [1] * 5
    assert internals.write_count(targets[0]) > before


@pytest.mark.parametrize(("skip", "expected"), [(0.0, -2.0), (1.0, 0.0)])
def test_a_fused_step_unscales_and_skips(skip, expected):
    weight = nn.Parameter(torch.zeros(1))
    weight.grad = torch.tensor([8.0])
    optimizer = torch.optim.SGD([weight], lr=1, fused=True)
    internals.step_plainly(
        optimizer, lambda each: each.step(), None, torch.tensor(skip), torch.tensor(4.0)
    )
    assert weight.item() == expected


def test_an_optimizer_that_loaded_unfused_groups_is_not_fused():
    weight = nn.Parameter(torch.zeros(1))
    fused, plain = torch.optim.Adam([weight], fused=True), torch.optim.Adam([weight])
    assert internals.is_fused(fused) and not internals.is_fused(plain)
    fused.load_state_dict(plain.state_dict())
    assert not internals.is_fused(fused)


def test_the_scalers_state():
    weight = nn.Parameter(torch.zeros(1))
    optimizer, scaler = torch.optim.SGD([weight]), torch.amp.GradScaler("cpu", init_scale=8.0)
    assert internals.scale_tensor(scaler) is None
    scaler.scale(weight.sum() * math.inf).backward()
    assert internals.unscale_findings(scaler, optimizer) is None
    scaler.unscale_(optimizer)
    (found_inf,) = internals.unscale_findings(scaler, optimizer)
    scale, tracker = internals.scale_tensor(scaler), internals.growth_tracker(scaler)
    internals.update_scale_(scaler, scale, tracker, found_inf)
    internals.update_scale_(scaler, scale, tracker, torch.zeros(()))
    internals.end_scaler_step(scaler)
    assert (scaler.get_scale(), scaler.state_dict()["_growth_tracker"]) == (4, 1)
    assert internals.unscale_findings(scaler, optimizer) is None


def test_a_scaler_that_is_switched_off_only_steps():
    weight = nn.Parameter(torch.zeros(1))
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=1)
    scaler.scale(weight.sum()).backward()
    inner = torch.optim.SGD([weight], lr=1)
    wrapper = types.SimpleNamespace(step=lambda: (scaler.step(inner), scaler.update()))
    internals.step_plainly(wrapper, lambda each: each.step(), scaler)
    assert (weight.item(), scaler.get_scale()) == (-8, 8)


@pytest.mark.parametrize(("found_inf", "scale"), [(0.0, 16), (1.0, 4)])
def test_the_scalers_update_acts_on_a_noted_step(found_inf, scale):
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=1)
    scaler.scale(torch.ones(()))
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))])
    internals.note_scaler_step(scaler, optimizer, torch.tensor(found_inf))
    scaler.update()
    assert scaler.get_scale() == scale


def test_a_backward_pass_is_told_from_the_outside():
    weight, seen = torch.ones(1, requires_grad=True), []
    weight.register_hook(lambda _: seen.append(internals.is_in_backward()))
    weight.sum().backward()
    assert seen == [True] and not internals.is_in_backward()


def test_accelerates_wrapper():
    accelerate = pytest.importorskip("accelerate")
    inner = torch.optim.SGD([nn.Parameter(torch.zeros(1))], fused=True)
    prepared = accelerate.Accelerator(cpu=True).prepare(inner)
    accelerate.state.AcceleratorState._reset_state(True)
    assert internals.innermost(prepared) is inner and not internals.is_fused(prepared)
    internals.tell_accelerate(prepared, skipped=True)
    assert prepared.step_was_skipped


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_an_unlisted_hook_runs_in_the_module_alone():
    class Doubling(internals.UnlistedHook):
        def __call__(self, module, arguments):
            return arguments[0] * 2

    module, one = nn.ReLU(), torch.ones(())
    handle = internals.add_unlisted_pre_hook(module, Doubling())
    others = copy.deepcopy(module), pickle.loads(pickle.dumps(module)), torch.jit.script(module)
    assert [each(one).item() for each in (module, *others)] == [2, 1, 1, 1]
    module.register_forward_pre_hook(lambda _, arguments: arguments[0] + 3)
    assert (module(one), copy.deepcopy(module)(one)) == (5, 4)
    handle.remove()
    assert module(one) == 4


def test_set_members_names_them():
    module = nn.Module()
    internals.set_members(module, {"a.b": nn.PReLU()}, {"type": torch.ones(1)})
    assert [name for name, _ in module.named_parameters()] == ["type", "a.b.weight"]
