"""The kernels of a step agree with the plain ops, and cost a GPU no more than they should."""

import itertools
import math
import random

import pytest
import torch
from torch import nn

from numguard import StepGuard
from numguard._core import gateway
from numguard.training.guard import surroundings
from numguard.training.guard.verdict import Decision, Flag, Measure
from tests.emulator.loading import using
from tests.emulator.test_costs import metered
from tests.training.runs import assert_identical, guarded_step, kind, make_guard

FLOATS = [torch.float32, torch.float64, torch.bfloat16]
SIZES = [1, 3, 17, 8191, 8193, 20000]
VIEWS = {"aten::select", "aten::as_strided", "aten::to", "aten::resolve_conj", "aten::resolve_neg"}


def laid_out(chance, dtype):
    size = chance.choice(SIZES)
    shifted = torch.zeros(2 * size + 1, dtype=dtype)[1:]
    transposed = torch.zeros(2, size, dtype=dtype).T
    return chance.choice([shifted, transposed, torch.zeros(size, dtype=dtype)])


def run(seed, is_fused):
    """What six steps with random tensors, faults and options leave behind."""
    chance, model = random.Random(seed), nn.Module()
    torch.manual_seed(seed)
    for place in range(chance.choice([1, 3, 20])):
        model.register_parameter(f"p{place}", nn.Parameter(laid_out(chance, chance.choice(FLOATS))))
        if chance.random() < 0.5:
            dtype = chance.choice([*FLOATS, torch.int64, torch.bool])
            model.register_buffer(f"b{place}", laid_out(chance, dtype))
    scaler = torch.amp.GradScaler(kind(), 6.0, 1.5, 0.25, 2, enabled=chance.random() < 0.6)
    options = {"max_grad_norm": chance.choice([None, 0.5, 1e9]), "spikes": chance.choice([None, 6])}
    options["check_loss"] = seed % 2 == 0
    guard = StepGuard(model, torch.optim.SGD(model.parameters(), 0.5), scaler=scaler, **options)
    assert (guard.parts.buffers.table is not None) == is_fused
    record = []
    for _ in range(6):
        losses = [scaler.scale(torch.rand(())), torch.rand(5, 2).T, 0.5]
        for parameter in model.parameters():
            parameter.grad = torch.empty_like(parameter).copy_(torch.randn(parameter.shape))
        for buffer in model.buffers():
            buffer.copy_(torch.rand(buffer.shape) * 4)
        tensors = [*losses[:2], *model.buffers(), *(each.grad for each in model.parameters())]
        for tensor in chance.choices(tensors, k=chance.choice([0, 0, 1, 3])):
            if tensor.is_floating_point():
                tensor *= chance.choice([0, 1])  # zeros and -inf make a mask
                index = tuple(chance.randrange(size) for size in tensor.shape)
                tensor[index] = chance.choice([math.nan, math.inf, -math.inf])
        result = guard.step(losses)
        exact = result.cause, result.report.bad, scaler.state_dict(), guard.metrics()
        close = [result.grad_norm, torch.tensor(result._verdict._read())] * (not result.skipped)
        record.append((exact, close, [each.clone() for each in model.buffers()]))
    return record, list(model.parameters())


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.usefixtures("on_device")
def test_any_layout_and_any_fault_gives_what_the_plain_ops_give(seed, backend):
    record, weights = run(seed, is_fused=backend != "reference")
    with using(None):
        expected, expected_weights = run(seed, is_fused=False)
    for ours, theirs in zip(record, expected, strict=True):
        assert ours[0] == theirs[0]
        torch.testing.assert_close(ours[1], theirs[1], rtol=1e-6, atol=0, equal_nan=True)
        assert_identical(ours[2], theirs[2])
    torch.testing.assert_close(weights, expected_weights)


@pytest.mark.not_on("reference")
@pytest.mark.usefixtures("on_device")
def test_the_kernel_decides_as_the_reference_does_on_any_flags(is_short):
    model = nn.ParameterDict({"weight": torch.zeros(1)})
    model.register_buffer("mark", mark := torch.zeros(()))
    guard = StepGuard(model, torch.optim.SGD(model.parameters()))
    table, gradients = guard.parts.buffers.table, [(["weight"], [torch.ones(1)], False, False)]
    subsets = list(itertools.product(*([0, 1 << flag] for flag in Flag)))
    for bits in map(sum, random.Random(0).sample(subsets, 500) if is_short else subsets):
        scale, tracker, before = torch.ones(()), torch.zeros((), dtype=torch.int32), mark.item()
        mark += 1
        checked = table.check([], gradients, [], 0, 1, bits, None, None, None)
        assert checked.settle(table, (scale, tracker, 2.0, 0.5, 100, 0.0))
        skip, lowers_scale = checked.memory[checked.outcome_at :][:2].tolist()
        raised = [bool(bits >> at & 1) for at in range(len(Flag) + len(Measure))]
        expected = Decision.from_flags(raised)._replace(routine=None)
        assert (skip, scale.item() < 1, lowers_scale, None, mark.item() == before) == expected, bits


def test_the_columns_are_those_of_the_kernels():
    assert len(Flag) + len(Measure) == gateway.extension.STEP_COLUMNS


@pytest.mark.usefixtures("on_device")
def test_the_norm_of_huge_doubles_does_not_overflow():
    model = nn.ParameterDict({"weight": torch.zeros(5000, dtype=torch.float64)})
    guard = StepGuard(model, torch.optim.SGD(model.parameters(), 1.0), max_grad_norm=1.0)
    model["weight"].grad = torch.full_like(model["weight"], 1e200)
    assert guard.step().grad_norm.item() == pytest.approx(1e200 * 5000**0.5)
    assert model["weight"].norm().item() == pytest.approx(1.0)


@pytest.mark.usefixtures("on_device")
@pytest.mark.exhaustive(on=["reference", "cuda"])
def test_more_tensors_than_one_launch_holds_are_all_seen():
    model = nn.Sequential(*(nn.BatchNorm1d(1) for _ in range(400)))
    guard = StepGuard(model, torch.optim.SGD(model.parameters(), 0.0), max_grad_norm=1e9)
    for parameter in model.parameters():
        parameter.grad = torch.ones(1)
    assert guard.step().grad_norm.item() == pytest.approx(800**0.5)
    for buffer in model.buffers():
        buffer.data += 2
    model[-1].bias.grad[0] = math.nan
    assert [bad.name for bad in guard.step().report.bad] == ["399.bias.grad"]
    assert [int(each) for each in model.buffers()] == [0, 1, 0] * 400


@pytest.mark.usefixtures("on_device")
def test_a_buffer_whose_memory_is_swapped_is_followed():
    guard = make_guard()
    guarded_step(guard, 0)
    guard.model[1].running_mean.data = torch.full((8,), 3.0)
    guarded_step(guard, 1)
    before = guard.model[1].running_mean.clone()
    assert guarded_step(guard, 2, "input").skipped
    assert before.min() > 2 and torch.equal(guard.model[1].running_mean, before)


def resnet_50_in_small(width=2):
    layers = ((nn.Linear(width, width, bias=False), nn.BatchNorm1d(width)) for _ in range(53))
    return nn.Sequential(*itertools.chain(*layers), nn.Linear(width, 1))


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("spikes", [None, 6.0])
@pytest.mark.parametrize("max_grad_norm", [None, 1e30])
@pytest.mark.each_value_once
def test_a_deferred_step_adds_few_launches_and_reads_the_gradients_once(
    gpu, max_grad_norm, spikes, scaled
):
    model, scaler = resnet_50_in_small(128), torch.amp.GradScaler("cpu", 2.0, enabled=scaled)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    options = {"max_grad_norm": max_grad_norm, "spikes": spikes}
    guard = StepGuard(model, optimizer, scaler=scaler, defer=True, **options)
    loss = model(torch.randn(4, 128)).mean() * 1e-12
    scaler.scale(loss).backward()
    guard.step(loss), guard.step(loss)
    optimizer.step = lambda: None
    with metered(gpu) as cost:
        result = guard.step(loss)
    # On a real GPU, the copy of the verdict to the host is one more.
    assert cost.kernels == ["memset", "check", "findings", "settle"] + ["scan"] * bool(
        max_grad_norm
    )
    assert cost.waits == 0 and cost.torch_ops <= VIEWS
    size = sum(each.grad.nbytes for each in model.parameters())
    passes = 1 + (scaled and bool(max_grad_norm or spikes))  # unscaling writes them back
    assert passes * size <= cost.bytes < (passes + 0.1) * size
    assert not result.skipped


def test_a_default_optimizer_is_advised_once_to_be_fused(monkeypatch, caplog):
    monkeypatch.setattr(surroundings, "_advised", False)
    weights = [nn.Parameter(torch.zeros(1))]
    surroundings.suggest_fused([torch.optim.RMSprop(weights), torch.optim.SGD(weights, fused=True)])
    assert not caplog.records
    for _ in range(2):
        surroundings.suggest_fused([torch.optim.AdamW(weights)])
    assert ["fused=True" in each.getMessage() for each in caplog.records] == [True]


def test_a_step_that_waits_for_a_gpu_gives_that_advice(monkeypatch, caplog, cuda_device):
    monkeypatch.setattr(surroundings, "_advised", False)
    with cuda_device:
        guarded_step(guard := make_guard(defer=None), 0), guarded_step(guard, 1)
    assert "fused=True" in caplog.text
