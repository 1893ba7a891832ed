"""A guarded run with bad batches ends exactly where a plain run without them does."""

import functools
import math

import pytest
import torch
from torch import nn

from numguard import StepGuard
from tests.training.runs import (
    assert_identical,
    backward,
    guarded_step,
    kind,
    make_model,
    plain_step,
    snapshot,
)

pytestmark = pytest.mark.usefixtures("on_device")

POISONS = ["input", "loss", "gradient", "buffer"]
ALGORITHMS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9, dampening=0.1),
    "adam": functools.partial(torch.optim.Adam, lr=0.01, amsgrad=True),
    "adamw": functools.partial(torch.optim.AdamW, lr=0.01),
}
FORMS = {
    "plain": {"foreach": False},
    "foreach": {"foreach": True},
    "fused": {"fused": True},
    "deferred": {"fused": True},
}


def pair(algorithm, form, **options):
    """A plain model with its optimizer, and a guard over their twins."""
    models = make_model(), make_model()
    optimizers = [ALGORITHMS[algorithm](model.parameters(), **FORMS[form]) for model in models]
    guard = StepGuard(
        models[1], optimizers[1], defer=form == "deferred", check_loss=True, **options
    )
    return models[0], optimizers[0], guard


def assert_same_run(guard, model, optimizer):
    assert_identical(snapshot(guard.model, guard.optimizers[0]), snapshot(model, optimizer))


@pytest.mark.parametrize("poison", POISONS)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.each_value_once
def test_poisoned_batches_leave_no_trace(algorithm, form, poison):
    model, optimizer, guard = pair(algorithm, form)
    bad = {0, 3, 4, 8}
    results = []
    for index in range(9):
        results.append(guarded_step(guard, index, poison if index in bad else None))
        if index not in bad:
            plain_step(model, optimizer, index)
    assert_same_run(guard, model, optimizer)
    assert {index for index, result in enumerate(results) if result.skipped} == bad
    assert (guard.steps, guard.skipped_steps, guard.consecutive_skips) == (9, 4, 1)


@pytest.mark.parametrize("poison", POISONS)
@pytest.mark.parametrize("form", ["plain", "deferred"])
def test_one_bad_micro_batch_drops_its_whole_accumulation(form, poison):
    model, optimizer, guard = pair("adamw", form)
    for window in range(5):
        indices = range(3 * window, 3 * window + 3)
        bad = window in (0, 3)
        guard.model.zero_grad()
        losses = [
            backward(guard.model, at, poison if bad and at % 3 == 1 else None) for at in indices
        ]
        assert guard.step(losses).skipped == bad
        if not bad:
            model.zero_grad()
            for index in indices:
                backward(model, index)
            optimizer.step()
    assert_same_run(guard, model, optimizer)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(
    "algorithm", [torch.optim.SparseAdam, torch.optim.Adagrad, torch.optim.SGD]
)
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_gradients(algorithm, scaled):
    def build():
        torch.manual_seed(0)
        table = nn.Embedding(9, 3, sparse=True)
        scaler = torch.amp.GradScaler(kind(), init_scale=256.0, enabled=scaled)
        return table, algorithm(table.parameters(), lr=0.1), scaler

    def sparse_backward(table, scaler, index):
        table.zero_grad()
        loss = table(torch.tensor([index, 2, 2, 7])).square().sum()
        scaler.scale(loss).backward()
        return loss

    table, optimizer, scaler = build()
    guarded_table, guarded_optimizer, guarded_scaler = build()
    guard = StepGuard(guarded_table, guarded_optimizer, scaler=guarded_scaler)
    for index in range(6):
        loss = sparse_backward(guarded_table, guarded_scaler, index)
        if index in (0, 4):
            guarded_table.weight.grad._values()[-1, 1] = math.nan
            (bad,) = guard.step(loss).report.bad
            assert (bad.name, bad.first_index) == ("weight.grad", (7, 1))
        else:
            assert not guard.step(loss).skipped
            sparse_backward(table, scaler, index)
            scaler.step(optimizer)
            scaler.update()
    assert_same_run(guard, table, optimizer)


# 3e6 is no power of two, so it shows whether gradients are unscaled with torch's rounding; and it
# overflows float16 for the first few steps, as a scaler's first scale usually does.
@pytest.mark.parametrize("init_scale", [1024.0, 3e6])
@pytest.mark.parametrize("form", FORMS)
def test_a_healthy_float16_run_equals_the_unguarded_one(form, init_scale):
    scaler, guarded_scaler = (
        torch.amp.GradScaler(kind(), init_scale=init_scale, growth_interval=3) for _ in range(2)
    )
    model, optimizer, guard = pair("adamw", form, scaler=guarded_scaler)
    for index in range(16):
        plain_step(model, optimizer, index, scaler)
        guarded_step(guard, index, scaler=guarded_scaler)
        assert guarded_scaler.state_dict() == scaler.state_dict()
    assert_same_run(guard, model, optimizer)
    assert (guard.skipped_steps > 0) == (init_scale > 1e6)
    assert guard.skipped_steps < 12


@pytest.mark.parametrize("poison", ["input", "loss", "buffer"])
@pytest.mark.parametrize("form", FORMS)
def test_a_poisoned_float16_run_loses_nothing_not_even_its_scale(form, poison):
    scaler, guarded_scaler = (
        torch.amp.GradScaler(kind(), init_scale=64.0, growth_interval=3) for _ in range(2)
    )
    model, optimizer, guard = pair("sgd", form, scaler=guarded_scaler)
    for index in range(10):
        bad = index in (0, 4, 5)
        assert guarded_step(guard, index, poison if bad else None, guarded_scaler).skipped == bad
        if not bad:
            plain_step(model, optimizer, index, scaler)
    assert_same_run(guard, model, optimizer)
    assert guarded_scaler.state_dict() == scaler.state_dict()


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("form", ["plain", "fused", "deferred"])
def test_clipping_matches_torch_on_unscaled_gradients(form, scaled):
    scaler, guarded_scaler = (
        torch.amp.GradScaler(kind(), init_scale=64.0) if scaled else None for _ in range(2)
    )
    model, optimizer, guard = pair("sgd", form, scaler=guarded_scaler, max_grad_norm=0.1)
    for index in range(4):
        assert guarded_step(guard, 9, "input", guarded_scaler).skipped
        result = guarded_step(guard, index, scaler=guarded_scaler)
        model.zero_grad()
        backward(model, index, scaler=scaler)
        if scaled:
            for parameter in model.parameters():
                parameter.grad /= 64
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        assert norm > 0.1
        torch.testing.assert_close(result.grad_norm, norm)
    torch.testing.assert_close(guard.model.state_dict(), model.state_dict())
