"""The places that a trace borrows from torch are where it expects, and are given back."""

import contextlib
import itertools
import types

import pytest
import torch
from torch import nn
from torch.utils.data import _utils, dataloader

from numguard import protect, trace
from numguard._torch import seams


def test_both_ways_into_backward_are_seen_while_anybody_holds_the_seam():
    calls = []
    held = seams.Shared(
        lambda: seams.backward_passes(lambda run, roots, *flags: (calls.append(flags), run())[1])
    )
    x = torch.ones((), requires_grad=True)
    with held:
        with held:
            (x * 2).backward()
        assert torch.autograd.grad(x * 3, x, create_graph=True)[0] == 3
    (x * 2).backward()
    assert calls == [(False, True), (True, False)]


def test_what_somebody_else_puts_there_meanwhile_stays():
    owner = types.SimpleNamespace(value="torch's")
    with seams.replaced(owner, "value", "ours"):
        owner.value = "theirs"
    assert owner.value == "theirs"


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("start", [{}, {"value": "torch's"}])
def test_replacements_may_end_in_any_order(start, order):
    owner = types.SimpleNamespace(**start)
    stacks = [contextlib.ExitStack() for _ in order]
    for at, stack in enumerate(stacks):
        stack.enter_context(seams.replaced(owner, "value", [at]))
    for count, at in enumerate(order, 1):
        stacks[at].close()
        assert vars(owner) == ({"value": [max(order[count:])]} if order[count:] else start)


@pytest.mark.parametrize("made_inside", [False, True])
def test_a_guard_that_overlaps_a_trace_leaves_nothing_to_count_a_loss_twice(made_inside):
    engine, model = torch.autograd._engine_run_backward, nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def losses_of_one_pass(guard):
        optimizer.zero_grad()
        model(torch.ones(2)).backward()
        return torch.atleast_1d(torch.as_tensor(guard._losses.take(optimizer))).numel()

    earlier = None if made_inside else protect(model, optimizer)
    with trace():
        if earlier:
            earlier.remove()
        guard = protect(model, optimizer)
        assert losses_of_one_pass(guard) == 1
    assert losses_of_one_pass(guard) == 1
    guard.remove()
    assert torch.autograd._engine_run_backward is engine


def test_a_trace_leaves_torch_as_it_found_it():
    import torch._dynamo.eval_frame

    owners = [
        *(torch.Tensor, nn.Module, nn.modules.module, torch.autograd, torch.cuda.CUDAGraph),
        *(type(torch.autograd.Function), torch.autograd.function.BackwardCFunction),
        *(torch._C.ScriptFunction, torch._C.ScriptMethod, torch._dynamo.eval_frame),
        *(dataloader._BaseDataLoaderIter, dataloader._MultiProcessingDataLoaderIter),
        *(_utils.fetch._MapDatasetFetcher, torch.jit, torch.export),
    ]

    def state():
        members = [{name: id(each) for name, each in vars(owner).items()} for owner in owners]
        return members, torch._C._dispatch_dump("aten::one_hot")

    before = state()
    with contextlib.suppress(KeyError), trace():
        during = state()
        raise KeyError
    assert state() == before and during[1] != before[1]
    assert all(one != other for one, other in zip(before[0], during[0], strict=True))


def test_the_running_module_is_the_innermost():
    class Probe(nn.Module):
        def forward(self, _):
            return seams.running_module()

    probe = Probe()
    assert nn.Sequential(probe)(None) is probe and seams.running_module() is None
