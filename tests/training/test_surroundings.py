"""`StepGuard` under anomaly mode and graph capture."""

import pytest
import torch

from numguard import NumguardWarning, StepGuard
from tests.training.runs import backward, guarded_step, make_guard, make_model


@pytest.mark.parametrize("built_inside", [False, True])
def test_anomaly_mode_is_warned_of_once(built_inside):
    guard = make_guard()
    with pytest.warns(NumguardWarning) as caught, torch.autograd.set_detect_anomaly(True):
        guard = make_guard() if built_inside else guard
        assert len(caught) == built_inside
        for index in range(2):
            guarded_step(guard, index)
    (warning,) = caught
    assert "anomaly mode" in str(warning.message)


@pytest.mark.filterwarnings("error")
def test_anomaly_mode_that_does_not_raise_is_fine():
    with torch.autograd.set_detect_anomaly(True, check_nan=False):
        assert guarded_step(make_guard(), 0, "input").skipped


def test_capture_is_refused_before_anything_changes(cuda_device):
    model = make_model().to(cuda_device)
    guard = StepGuard(model, torch.optim.Adam(model.parameters(), fused=True))
    loss = backward(model, 0)
    refusal = pytest.raises(RuntimeError, match=r"cannot capture StepGuard\.step")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), refusal:
        guard.step(loss)
    assert guard.steps == 0 and not guard.optimizers[0].state
    assert guarded_step(guard, 1, "input").skipped
