"""Why steps were skipped and how often: `cause`, `metrics` and `max_skip_rate`."""

import pytest
import torch

from numguard import TrainingStalledError
from numguard.training.guard.verdict import Verdict
from tests.mock_gpu.journal import no_wait
from tests.training.runs import backward, guarded_step, kind, make_guard

pytestmark = pytest.mark.usefixtures("on_device")


@pytest.fixture(params=[{}, {"fused": True, "defer": True}], ids=["host", "deferred"])
def mode(request):
    return request.param


def test_the_cause_is_the_finding_that_explains_the_rest(mode):
    guard = make_guard(**mode)
    results = [guarded_step(guard, 0, each) for each in (None, "input", "buffer", "gradient")]
    assert [result.cause for result in results] == [None, "loss", "buffer", "gradient"]


def test_a_routine_overflow_is_a_cause_but_no_part_of_the_rate(mode):
    scaler = torch.amp.GradScaler(kind(), init_scale=8.0)
    guard = make_guard(scaler=scaler, check_loss=True, **mode)
    results = [guarded_step(guard, 0, each, scaler) for each in (None, "gradient", None, "loss")]
    guard.flush()
    assert results[1].cause == "overflow"
    assert guard.metrics() == {
        "steps": 4,
        "skipped_steps": 2,
        "consecutive_skips": 1,
        "skip_rate": 0.25,
        "recovered_steps": 0,
        "bad_losses": 0,
        "loss_scale": 4,
    }


def test_metrics_never_read_a_deferred_verdict(monkeypatch):
    guard = make_guard(fused=True, defer=True, check_loss=True)
    assert set(guard.metrics().values()) == {0}
    for poison in (None, "loss", "loss"):
        guarded_step(guard, 0, poison)
    monkeypatch.delattr(Verdict, "_read")
    assert guard.metrics()["skipped_steps"] == 1
    assert {type(each) for each in guard.metrics().values()} == {float}


def test_frequent_skips_raise_also_across_a_checkpoint(mode):
    guard = make_guard(max_skip_rate=0.2, check_loss=True, **mode)
    with pytest.raises(TrainingStalledError, match="21 of the last 42 steps"):
        for index in range(44):
            guarded_step(guard, index, "loss" if index % 2 else None)
            if index == 30:
                state, guard = (
                    guard.state_dict(),
                    make_guard(max_skip_rate=0.2, check_loss=True, **mode),
                )
                guard.load_state_dict(state)


def test_skips_at_the_allowed_rate_go_on_for_ever():
    guard = make_guard(max_skip_rate=0.2, check_loss=True)
    for index in range(250):
        guarded_step(guard, index, None if index % 5 else "loss")
    assert guard.metrics()["skip_rate"] == 0.2


@pytest.mark.parametrize(
    ("history", "cause"),
    [
        ({"numguard_format": 2}, "Upgrade"),
        ({"recent_skips": [None]}, "recent_skips"),
        (1, "history"),
    ],
)
def test_a_foreign_history_is_refused_whole(history, cause):
    guard = make_guard()
    with pytest.raises(ValueError, match=cause):
        guard.load_state_dict({**guard.state_dict(), "steps": 7, "history": history})
    assert guard.steps == 0


@pytest.mark.parametrize("term", [0.5, torch.nan])
@pytest.mark.parametrize("backend", ["cuda"])
def test_a_number_among_the_terms_adds_no_wait_to_a_deferred_step(on_device, term):
    guard = make_guard(fused=True, defer=True, check_loss=True)
    guarded_step(guard, 0)
    loss = backward(guard.model, 1)
    with no_wait():
        result = guard.step({"data": loss, "prior": term})
    assert result.skipped == (term != 0.5)
