"""Each op that can assert on a GPU, through the real tracer."""

import contextlib

import pytest
import torch

from numguard import IndexOutOfBoundsError, trace
from numguard.tracing.record.operators import familiar_name
from tests.tracing.bad_calls import BAD_CALLS, HEALTHY_CALLS, UNCHECKED_BY_TORCH
from tests.tracing.checking import raised_by


@pytest.mark.parametrize("name", BAD_CALLS)
def test_it_is_refused_before_it_runs_as_torchs_own_kind_of_error(device, name):
    case = BAD_CALLS[name]
    with pytest.raises(IndexOutOfBoundsError) as caught, trace():
        case.call(device)
    error = caught.value
    assert error.value == pytest.approx(case.value, nan_ok=True)
    assert (error.position, error.size) == (case.position, case.size)
    assert str(error).startswith(f"{familiar_name(case.op)}: ")
    assert error.origin.filename.endswith("bad_calls.py")
    if name not in UNCHECKED_BY_TORCH:
        assert isinstance(error, raised_by(case.call, "cpu"))


@pytest.mark.parametrize("name", BAD_CALLS)
def test_also_in_inference_mode_where_composite_ops_arrive_whole(device, name):
    with pytest.raises(IndexOutOfBoundsError) as caught, trace(), torch.inference_mode():
        BAD_CALLS[name].call(device)
    assert caught.value.value == pytest.approx(BAD_CALLS[name].value, nan_ok=True)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_the_same_calls_with_good_values_run(device, mode):
    with trace() as traced, mode():
        for call in HEALTHY_CALLS.values():
            call(device)
    assert traced.harms == [] and traced.ops > len(HEALTHY_CALLS)


def test_in_a_custom_backward(device):
    class Lookup(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient[torch.tensor([0, 2], device=device)]

    with pytest.raises(IndexOutOfBoundsError, match="index 2 at position"), trace():
        Lookup.apply(torch.ones(2, device=device, requires_grad=True)).sum().backward()
