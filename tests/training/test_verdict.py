"""Which findings skip a step: a bad loss alone, a huge gradient, and the flags of the host."""

import logging
import math

import pytest
import torch
from torch import nn

import numguard
from numguard import StepGuard
from numguard.training.guard.step import Step
from numguard.training.guard.verdict import Flag, Verdict
from tests.training.runs import (
    assert_identical,
    backward,
    guarded_step,
    kind,
    make_batch,
    make_guard,
    plain_step,
    snapshot,
)

pytestmark = pytest.mark.usefixtures("on_device")

MODES = [{}, {"fused": True, "defer": True}]
BOUNDS = {
    torch.float32: 2.0**64,
    torch.bfloat16: 2.0**64,
    torch.float64: 2.0**512,
    torch.float16: 8096.0,
}


def state(guard):
    return snapshot(guard.model, guard.optimizers[0])


@pytest.mark.parametrize("mode", MODES)
def test_a_bad_loss_with_finite_gradients_is_stepped_counted_and_rarely_logged(mode, caplog):
    guard, twin = make_guard(**mode), make_guard(**mode)
    for index in range(9):
        assert guarded_step(guard, index, "loss").cause is None
        plain_step(twin.model, twin.optimizers[0], index)
    assert_identical(state(guard), state(twin))
    assert (guard.skipped_steps, guard.metrics()["bad_losses"]) == (0, 9)
    assert [each.getMessage().split()[1] for each in caplog.records] == ["1", "2", "4", "8"]
    assert "check_loss=True" in caplog.text and "1 +inf" in caplog.text


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("poison", ["gradient", "buffer", None])
def test_a_bad_loss_is_the_cause_beside_another_fault_or_if_asked_for(mode, poison):
    guard = make_guard(check_loss=poison is None, **mode)
    guarded_step(guard, 0)
    before = state(guard)
    assert guard.step(backward(guard.model, 1, poison) + math.inf).cause == "loss"
    assert_identical(state(guard), before)
    assert (guard.skipped_steps, guard.metrics()["bad_losses"]) == (1, 0)


def test_an_infinite_loss_is_no_spike():
    guard = make_guard(spikes=6.0)
    for _ in range(21):
        guarded_step(guard, 0)
    assert not guarded_step(guard, 0, "loss").skipped


def test_a_stored_verdict_without_the_later_columns_reads_as_it_did():
    stored = {"_ranks": [0], "rank": 0, "_rows": [[1.0] + [0.0] * 13]}
    assert Verdict.from_state(stored).cause() == "loss"


def learn(guard, index, count=1.0, depth=1.0):
    guard.model.zero_grad()
    loss = (guard.model(make_batch(index)[0]) / depth).square().mean()
    loss = loss + torch.tensor(0.0) / count
    loss.backward()
    guard.step(loss)


@pytest.mark.parametrize("mode", MODES)
def test_bad_losses_are_replayed_on_a_budget_of_their_own(mode):
    guard, twin = make_guard(**mode), make_guard(**mode)
    items = [(index, float(index in (0, 7)), float(index != 6)) for index in range(8)]
    for item in guard.watch(items, limit=2):
        learn(guard, *item)
    for item in items:
        learn(twin, *item)
    assert_identical(state(guard), state(twin))
    found = [(each.step, each.cause, each.origin.op) for each in guard.incidents]
    assert found == [(step, "loss", "div") for step in (2, 3, 7)]
    assert (guard.skipped_steps, guard.metrics()["bad_losses"]) == (1, 5)


def test_a_clean_replay_of_a_step_that_was_taken_blames_no_hardware():
    guard = make_guard()
    for index in guard.watch(range(2)):
        learn(guard, index, count=float(guard.replaying or index == 0))
    (incident,) = guard.incidents
    assert incident.reproduced is False and "was taken" in incident.note
    assert "weights" in incident.note and "hardware" not in incident.note


def step_with(value, dtype=torch.float32, make=torch.optim.Adam, place=(0, 0), **options):
    """A weight that is as large as several tiles, has an unaligned start, and is not the first."""
    weight = torch.zeros(40002, dtype=dtype)[1:-1].view(200, 200)
    model = nn.ParameterDict({"a": torch.zeros(0), "b": torch.zeros(3), "c": weight})
    scaler = options.get("scaler")
    guard = StepGuard(model, make(model.parameters()), ignore="c", **options)
    for each in model.values():
        each.grad = torch.zeros(each.numel() + 1, dtype=each.dtype)[1:].view(each.shape)
    model["c"].grad[place] = value
    if scaler is not None:
        model["c"].grad *= scaler.scale(torch.ones(()))
    return guard.step()


@pytest.mark.parametrize("place", [(0, 0), (100, 7), (199, 199)])
@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.each_isa
def test_a_gradient_is_huge_from_the_bound_of_its_dtype_up(dtype, place, caplog):
    bound = torch.tensor(BOUNDS[dtype], dtype=dtype, device="cpu")
    below = float(bound.nextafter(torch.zeros_like(bound)))
    assert not step_with(below, dtype, place=place).skipped
    for value in (BOUNDS[dtype], -torch.finfo(dtype).max):
        caplog.clear()
        result = step_with(value, dtype, place=place)
        assert result.cause == "gradient" and result.report.ok
        assert "too large: c.grad\n" in caplog.text and "overflow in the optimizer" in caplog.text
    assert "too large" not in str(step_with(math.inf, dtype, place=place).report)


def test_the_bound_of_float16_is_where_adam_overflows():
    weight = nn.Parameter(torch.zeros(2, dtype=torch.float16))
    weight.grad = torch.tensor([8092.0, 8096.0], dtype=torch.float16)
    (optimizer := torch.optim.Adam([weight])).step()
    assert optimizer.state[weight]["exp_avg_sq"].isinf().tolist() == [False, True]


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("scale", [48.0, 1.0])
def test_a_gradient_is_judged_unscaled_and_leaves_the_scale_alone(scale, fused):
    def adam(parameters):
        return torch.optim.Adam(parameters, fused=fused)

    for factor in (0.99, 1.01):
        scaler = torch.amp.GradScaler(kind(), init_scale=scale)
        cause = step_with(factor * 2.0**64, make=adam, scaler=scaler).cause
        assert (cause, scaler.get_scale()) == ("gradient" if factor > 1 else None, scale)


class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.base = inner

    def step(self):
        self.base.step()


def test_a_huge_gradient_is_no_fault_if_it_is_clipped_or_never_squared():
    for make in (torch.optim.SGD, torch.optim.ASGD, torch.optim.Rprop):
        assert not step_with(1e25, make=make).skipped
    assert not step_with(1e25, make=lambda each: Wrapper(torch.optim.SGD(each))).skipped
    assert step_with(1e25, make=lambda each: Wrapper(torch.optim.Adam(each))).skipped
    assert not step_with(1e25, max_grad_norm=1.0).skipped
    model = nn.Linear(1, 1)
    guard = StepGuard(model, [torch.optim.SGD([model.weight]), torch.optim.Adam([model.bias])])
    (model.weight * 1e25 + model.bias).sum().backward()
    assert not guard.step().skipped
    model.bias.grad.fill_(1e25)
    assert guard.step().skipped
    assert not guard.step(clip=lambda: nn.utils.clip_grad_value_(model.parameters(), 1)).skipped


@pytest.mark.parametrize("layout", ["sparse", "complex", "strided"])
def test_a_huge_gradient_of_any_layout_is_named(layout):
    gradient = torch.tensor([[0.0, 1e25, 0.0], [1.0, 0.0, 1.0]])
    forms = {"sparse": torch.Tensor.to_sparse, "complex": lambda x: x * 1j}
    gradient = forms.get(layout, lambda x: x.repeat_interleave(2, 1)[:, ::2])(gradient)
    model = nn.ParameterDict({"table": torch.zeros(2, 3, dtype=gradient.dtype)})
    guard = StepGuard(model, torch.optim.Adamax(model.parameters()))
    model["table"].grad = gradient
    assert str(guard.step().report).endswith("too large: table.grad")


@pytest.mark.parametrize("mode", MODES)
def test_a_replay_puts_a_huge_gradient_down_to_the_batch(mode):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters(), fused=mode.get("fused"))
    guard = numguard.protect(model, optimizer, defer=mode.get("defer", False), check_every=5)
    for size in guard.watch([1.0, 1e25, 1.0, 1.0, 1.0]):
        optimizer.zero_grad()
        model(torch.tensor([size, 1.0])).abs().sum().backward()
        optimizer.step()
    guard.remove()
    (incident,) = guard.incidents
    assert incident.reproduced and "the batch is the cause" in incident.note
    assert guard.skipped_steps == 1 and numguard.all_finite(optimizer)


@pytest.fixture
def raised(monkeypatch):
    """Flags that the host adds to each step."""
    flags, check = [], Step.check

    def with_flags(step, checks, *rest):
        return check(step, checks._replace(raised=checks.raised + flags), *rest)

    monkeypatch.setattr(Step, "check", with_flags)
    return flags


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("flag", "cause", "level", "run"),
    [(Flag.REPLAY, "replay", "DEBUG", 1), (Flag.STATE, "state", "WARNING", 2)],
)
def test_the_host_can_void_a_step(mode, flag, cause, level, run, raised, caplog):
    scaler = torch.amp.GradScaler(kind(), init_scale=8.0)
    guard = make_guard(scaler=scaler, **mode)
    guarded_step(guard, 0, scaler=scaler), guarded_step(guard, 1, "input", scaler), guard.flush()
    before = state(guard), scaler.state_dict()
    caplog.clear(), caplog.set_level(logging.DEBUG, "numguard")
    raised.append(flag)
    assert guarded_step(guard, 2, scaler=scaler).cause == cause
    assert (guard.skipped_steps, guard.consecutive_skips) == (2, run)
    assert [each.levelname for each in caplog.records] == [level]
    assert ("was undone" in caplog.text) == (flag is Flag.STATE)
    assert guarded_step(guard, 3, "gradient", scaler).cause == "gradient"
    assert_identical((state(guard), scaler.state_dict()), before)
