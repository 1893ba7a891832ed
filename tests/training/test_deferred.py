"""Fused optimizers skip on the device, and the host learns of it exactly one step later."""

import pytest
import torch

from numguard import MissingGradientError, StepGuard, TrainingStalledError
from numguard.training.guard.verdict import Verdict
from tests.mock_gpu.journal import no_wait
from tests.training.runs import backward, guarded_step, make_guard, make_model

pytestmark = pytest.mark.usefixtures("on_device")


@pytest.fixture
def reads(monkeypatch):
    """The verdicts whose flags the host has read."""
    read, original = set(), Verdict._read
    monkeypatch.setattr(Verdict, "_read", lambda self: read.add(self) or original(self))
    return read


@pytest.mark.parametrize("algorithm", [torch.optim.Adam, torch.optim.SGD, torch.optim.AdamW])
def test_flags_are_read_one_step_late_except_when_state_is_checked(algorithm, reads):
    guard = make_guard(algorithm, fused=True, defer=True, check_every=4)
    verdicts, waited = [], []
    for index in range(6):
        verdicts.append(guarded_step(guard, index)._verdict)
        assert reads.issuperset(verdicts[:-1])
        waited.append(verdicts[-1] in reads)
    assert waited == [True, False, False, True, False, False]


def test_a_parameter_that_gets_its_first_gradient_is_decided_on_the_host(reads):
    guard = make_guard(fused=True, defer=True, check_loss=True)
    late_starter = guard.model[3].weight.requires_grad_(False)
    guarded_step(guard, 0)
    late_starter.requires_grad_()
    assert guarded_step(guard, 1, "loss")._verdict in reads
    assert late_starter not in guard.optimizers[0].state


def test_the_log_and_the_error_come_at_the_next_step(caplog):
    guard = make_guard(fused=True, defer=True, max_consecutive_skips=1)
    guarded_step(guard, 0)
    guarded_step(guard, 1, "gradient")
    assert not caplog.records
    with pytest.raises(TrainingStalledError, match=r"(?s)step 2.*3\.weight\.grad"):
        guarded_step(guard, 2)
    assert "step 2 skipped" in caplog.text


def test_reading_counters_never_raises_and_does_not_lose_the_error():
    guard = make_guard(fused=True, defer=True, max_consecutive_skips=1, check_loss=True)
    guarded_step(guard, 0)
    assert guarded_step(guard, 1, "loss").skipped
    assert guard.state_dict()["skipped_steps"] == guard.consecutive_skips == 1
    with pytest.raises(TrainingStalledError):
        guard.flush()
    assert not guarded_step(guard, 2).skipped


def test_a_single_process_hears_of_missing_gradients_at_once():
    guard = make_guard(fused=True, defer=True)
    guarded_step(guard, 0)
    guard.model.zero_grad()
    with pytest.raises(MissingGradientError):
        guard.step()


def test_the_optimizer_is_left_fit_for_plain_steps():
    guard = make_guard(fused=True, defer=True)
    for poison in (None, "loss"):
        guarded_step(guard, 0, poison)
    before = guard.model[0].weight.clone()
    guard.optimizers[0].step()
    assert not torch.equal(guard.model[0].weight, before)


@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("backend", ["cuda"])
def test_a_step_on_cuda_does_not_sync(scaled, max_grad_norm):
    model = make_model()
    scaler = torch.amp.GradScaler("cuda", init_scale=8.0) if scaled else None
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    guard = StepGuard(model, optimizer, scaler=scaler, max_grad_norm=max_grad_norm)
    guarded_step(guard, 0, scaler=scaler)
    results = []
    for poison in (None, None, "input"):
        model.zero_grad()
        loss = backward(model, 1, poison, scaler)
        with no_wait():
            results.append(guard.step(loss))
    assert [result.skipped for result in results] == [False, False, True]


@pytest.mark.parametrize("backend", ["cuda"])
def test_a_buffer_on_the_host_costs_a_wait_only_when_a_step_writes_it():
    model = make_model()
    model.register_buffer("calls", torch.zeros((), device="cpu"))
    guard = StepGuard(model, torch.optim.Adam(model.parameters(), fused=True), check_loss=True)
    guarded_step(guard, 0)
    for poison in (None, "loss"):
        loss = backward(model, 1, poison)
        with no_wait():
            guard.step(loss)
    for poison in (None, "loss", None):
        loss = backward(model, 1, poison)
        model.calls += 1
        guard.step(loss)
    assert model.calls == 2 and guard.skipped_steps == 2


@pytest.mark.parametrize("backend", ["cuda"])
def test_frozen_parameters_and_the_loops_writes_never_make_a_lenient_step_wait_for_itself():
    model = make_model()
    model[0].requires_grad_(False)
    model.register_buffer("average", torch.zeros(2))
    guard = StepGuard(model, torch.optim.Adam(model.parameters(), fused=True), lenient=True)
    guarded_step(guard, 0), guarded_step(guard, 0)
    inputs = torch.ones(6, 5)
    model.average += 1
    outputs = model(inputs)
    torch.cuda.synchronize()  # a step may wait for what came before its forward pass
    outputs.sum().backward()
    with no_wait():
        guard.step()
    assert guard.skipped_steps == 0 and guard.parts.buffers.table is not None
