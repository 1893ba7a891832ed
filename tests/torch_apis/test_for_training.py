"""The private torch APIs behind `numguard._torch.for_training` still do what it relies on."""

import math

import pytest
import torch
from torch import nn

from numguard._torch import for_training as internals


def test_modules_with_buffers_agrees_with_torch():
    shared = nn.BatchNorm1d(2)
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(shared, nn.BatchNorm1d(2)), shared)
    model.add_module("absent", None)
    found = internals.modules_with_buffers(model)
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
    with internals.fused_inputs(optimizer, torch.tensor(skip), torch.tensor(4.0)):
        optimizer.step()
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
