"""The private parts of torch that the ops rely on."""

import sys

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from numguard._torch import for_ops


def test_modes_and_transforms_are_seen():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    def state():
        return for_ops.is_observed(), for_ops.is_transformed()

    seen = [state()]
    with Watch():
        seen.append(state())
    with forward_ad.dual_level():
        seen.append(state())
    torch.vmap(lambda x: (seen.append(state()), x)[1])(torch.ones(2))
    assert seen == [(False, False), (True, False), (False, True), (False, True)]


def test_the_levels_that_differentiate_are_listed_outermost_first():
    seen, x = [for_ops.derivative_levels()], torch.ones(2)

    def look(x):
        seen.append(for_ops.derivative_levels())
        return x.sum()

    torch.func.jvp(torch.vmap(torch.func.grad(look)), (x,), (x,))
    assert seen == [[], ["jvp", "grad"]]


def test_a_mark_nests_and_travels_with_autograd():
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: seen.append(for_ops.is_marked("test")))
    with for_ops.marked("test"):
        with for_ops.marked("test"):
            pass
        x.sum().backward()
    x.sum().backward()
    assert seen == [True, False]


def test_marking_loses_no_reference():
    before = sys.getrefcount(True) + sys.getrefcount(False)
    for _ in range(1000):
        with for_ops.marked("test"):
            pass
    assert sys.getrefcount(True) + sys.getrefcount(False) > before - 500


def test_a_function_runs_without_its_python_wrappers():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)

    for_ops.replace_engine_entry(Twice, lambda ctx, gradient: gradient * 3)
    x = torch.ones(1, requires_grad=True)
    value = for_ops.bare_apply(Twice)(x)
    assert (value.item(), torch.autograd.grad(value, x)[0].item()) == (2, 3)
