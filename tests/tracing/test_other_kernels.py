"""Kernels that torch's dispatcher does not see, and TorchScript."""

import pytest
import torch
from torch import nn

from numguard import trace
from tests.tracing.support import INF, NAN, DirtyMemory, blames, leaf, ops_on, raw_write

pytestmark = [
    pytest.mark.usefixtures("on_device"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated"),
]


class Splat(torch.autograd.Function):
    """Forward skips a splat that is not finite. Both passes divide by `x`."""

    @staticmethod
    def forward(ctx, x, allocate=torch.zeros_like, then=lambda out: out):
        ctx.save_for_backward(x)
        return then(raw_write(allocate(x), lambda: (x / x).masked_fill(x.isinf(), 0)))

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return raw_write(torch.empty_like(x), lambda: gradient * x / (x - 2)), None, None


splat = Splat.apply  # bound before any trace, as libraries do


@pytest.mark.parametrize("allocate", [torch.zeros_like, torch.empty_like, torch.clone])
@pytest.mark.parametrize("then", [lambda out: out, lambda out: out * 2, lambda out: out[None]])
def test_its_forward_is_blamed(allocate, then):
    with DirtyMemory(), blames("Splat") as traced:
        image = splat(leaf(1.0, 0.0), allocate, then)  # origin
        image.sum().backward()
    assert traced.harm.index[-1] == 1


def test_its_backward_is_blamed():
    with blames("Splat", "backward") as traced:
        image = splat(leaf(1.0, 2.0) * 1)  # origin
        image.sum().backward()
    assert ops_on(traced.harm)[:2] == ["Splat", "mul"]


def test_a_nan_that_passes_through_forward_keeps_its_origin():
    with blames("sqrt") as traced:
        roots = leaf(1.0, -1.0).sqrt()  # origin
        splat(roots).sum().backward()
    assert ops_on(traced.harm) == ["sqrt", "Splat", "sum"]


def test_one_that_passes_through_backward_keeps_its_origin():
    with blames("sqrt", "backward"):
        roots = (splat(leaf(1.0, 3.0)) * torch.tensor([1.0, 0.0])).sqrt()  # origin
        roots.sum().backward()


def test_one_that_forward_skips_and_backward_reads_keeps_its_origin():
    with blames("div"):
        means = leaf(1.0, 1.0) / torch.tensor([1.0, 0.0])  # origin
        splat(means).sum().backward()


def test_bad_data_that_a_function_only_reads_is_still_an_input():
    data = torch.tensor([1.0, NAN])

    class Weigh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * data  # origin

    with blames("input", "input"):
        Weigh.apply(leaf(1.0, 1.0)).sum().backward()


def test_a_mask_made_inside_a_function_is_still_a_mask():
    class Hide(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + torch.tensor([0.0, -INF])

    with trace() as traced:
        scores = Hide.apply(leaf(1.0, 1.0))
    assert traced.origin(scores).cause == "constant"


def spread(x):
    return (x * 2).sqrt() * 3 + 1


class Spread(nn.Module):
    def forward(self, x):
        return spread(x)


@pytest.mark.parametrize("warm_up", [0, 4])
@pytest.mark.parametrize("make", [lambda: spread, Spread])
def test_the_op_inside_a_torchscript_function_is_blamed(make, warm_up):
    scripted = torch.jit.script(make())
    for _ in range(warm_up):
        scripted(leaf(1.0, 2.0)).sum().backward()
    with blames("sqrt", "backward"):
        for value in (1.0, 1.0, 1.0, 0.0):
            result = scripted(leaf(1.0, value))  # origin
            result.sum().backward()
