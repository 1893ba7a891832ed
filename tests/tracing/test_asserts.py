"""Each rule finds its bad value, costs one wait, and leaves no trace."""

import math

import pytest
import torch
from torch import ones, tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import numguard
from numguard.tracing.asserts import rule_for
from tests.tracing.bad_calls import BAD_CALLS, HEALTHY_CALLS, NAN, UNCHECKED_BY_TORCH, pair, table
from tests.tracing.checking import ask, checked, raised_by

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def run(name, device, calls=None):
    call = calls[name] if calls else BAD_CALLS[name].call
    return checked(call, device, whole=BAD_CALLS[name].op == "one_hot")


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_value_is_found_and_a_good_one_passes(device, name):
    _, op, value, position, size = BAD_CALLS[name]
    mode = run(name, device)
    found, (seen, args, kwargs) = mode.violation, mode.calls[-1]
    assert seen._schema.name == f"aten::{op}"
    assert (found.value, found.position, found.size, found.count) == (value, position, size, 1)
    assert type(found.value) is type(value)
    with torch.sparse.check_sparse_tensor_invariants():
        guarded = rule_for(seen).guarded(args, kwargs)
    assert found.tensor.data_ptr() in [each.data_ptr() for each in guarded]
    if len(position) == found.tensor.ndim:
        assert found.tensor[position] == value
    healthy = run(name, device, HEALTHY_CALLS)
    assert healthy.calls and healthy.violation is None
    assert numguard.events() == {}


@pytest.mark.parametrize("name", sorted(BAD_CALLS.keys() - UNCHECKED_BY_TORCH))
def test_the_type_is_what_torch_raises_on_the_cpu(name):
    assert run(name, "cpu").violation.torch_type is raised_by(BAD_CALLS[name].call, "cpu")


@pytest.mark.parametrize(
    ("name", "argument", "text"),
    [
        (
            "embedding",
            "indices",
            "index 5 at position [1, 0] is out of bounds for a table of 5 rows (1 of 4 is)",
        ),
        (
            "x[mask, i]",
            "indices[1]",
            "index 5 at position [1] is out of bounds for dimension 2 with size 5 (1 of 2 is)",
        ),
        ("nll_loss of one sample", "target", "label -1 is out of bounds for 5 classes"),
        (
            "binary_cross_entropy",
            "input",
            "input 1.5 at position [1, 0] is outside the range from 0 to 1 (1 of 4 is)",
        ),
        (
            "multinomial of zeros",
            "input",
            "the row of probabilities at position [1] is all zeros (1 of 2 is)",
        ),
        ("masked_scatter", "mask", "the mask selects 10 elements, but the source has 7"),
        ("_assert_async", "self", "the assertion is false: {}"),
    ],
)
def test_the_words(name, argument, text):
    found = run(name, "cpu").violation
    assert (found.argument, found.text) == (argument, text)


def test_a_probability_just_over_one_is_not_shown_as_one():
    assert "1.0000001" in ask(aten.bernoulli.default, tensor([1 + 2**-23])).text


def test_a_nan_is_no_probability_and_gets_no_guess(device):
    values = pair(NAN).to(device)
    for found in (
        ask(aten.bernoulli.default, values),
        ask(aten.multinomial.default, values, 1),
        ask(aten.poisson.default, values),
        ask(aten.binary_cross_entropy.default, values, torch.ones_like(values)),
    ):
        assert math.isnan(found.value) and "NaN at position [1]" in found.text and not found.hint


def test_the_first_is_in_row_major_order_whatever_the_strides(device):
    ids = tensor([[0, 7], [8, 0], [9, 0]], device=device).t()
    found = ask(aten.embedding.default, table().to(device), ids)
    assert (found.value, found.position, found.count) == (8, (0, 1), 3)


def test_indices_may_lie_on_the_host(device):
    data, rows = table().to(device), pair(4).to(device)
    assert ask(aten.index.Tensor, data, [rows, pair(1)]) is None
    assert ask(aten.index.Tensor, data, [rows, pair(2)]).argument == "indices[1]"


def test_the_kernel_checks_indices_on_the_host_and_on_a_gpu_with_one_wait(mock_gpu):
    call = table().cuda(), [pair(4).cuda(), pair(1).cpu()]
    waits, work = cost_of(mock_gpu, aten.index.Tensor, call, {})
    assert (waits, work.count("numguard")) == (1, 1)


def test_strict_changes_nothing_and_no_random_number_is_drawn(device):
    op, args, kwargs = run("multinomial", device, HEALTHY_CALLS).calls[-1]
    state = torch.get_rng_state()
    with numguard.strict():
        assert ask(op, *args, **kwargs) is None
        assert run("bags in rows", device).violation.value == 5
        assert run("gather", device).violation.value == -1
    assert torch.equal(state, torch.get_rng_state())


def cost_of(recording, op, args, kwargs):
    """Its waits and its launches."""
    with recording() as journal:
        assert ask(op, *args, **kwargs) is None
    return journal.waits, journal.work


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_healthy_call_waits_once(mock_gpu, name):
    call = run(name, "cuda", HEALTHY_CALLS).calls[-1]
    with torch.sparse.check_sparse_tensor_invariants():
        assert cost_of(mock_gpu, *call)[0] == 1


@pytest.mark.parametrize("name", ["embedding", "x[i, j]", "scatter_add", "cross_entropy of images"])
def test_a_healthy_index_costs_one_launch_and_no_torch_op(mock_gpu, name):
    call = run(name, "cuda", HEALTHY_CALLS).calls[-1]
    assert cost_of(mock_gpu, *call) == (1, ["numguard", "copy to host"])


def test_nothing_is_checked_while_a_graph_is_captured(cuda_device):
    data, index, chances = (each.to(cuda_device) for each in (table(), pair(10), pair(2.0)))
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert ask(aten.take.default, data, index) is None
        assert ask(aten.bernoulli.default, chances) is None
        data.add_(1)


@pytest.mark.parametrize("name", ["embedding", "bags in rows", "multinomial", "five indices"])
def test_a_mode_below_sees_nothing_of_a_healthy_check(device, name):
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    seen, (op, args, kwargs) = [], run(name, device, HEALTHY_CALLS).calls[-1]
    with Log():
        assert ask(op, *args, **kwargs) is None
    assert seen == []


def test_what_holds_no_plain_numbers_is_left_alone():
    fake = FakeTensorMode().from_tensor
    nested = torch.nested.nested_tensor([pair(7), pair(7)])
    for data, ids in [
        (table().to("meta"), pair(7).to("meta")),
        (table().to("meta"), pair(7)),
        (fake(table()), fake(pair(7))),
        (fake(table()), pair(7)),
        (table(), fake(pair(7))),
        (table(), pair(7).to_sparse()),
        (table(), nested),
    ]:
        assert ask(aten.embedding.default, data, ids) is None
        assert ask(aten.index.Tensor, data, [ids]) is None
    for chances in (pair(2.0).to("meta"), fake(pair(2.0)), pair(2.0).to_sparse(), nested.float()):
        assert ask(aten.bernoulli.default, chances) is None


def test_lazy_tensors_are_read_as_their_values(device):
    data = table().to(device)
    zeros = torch._efficientzerotensor(2, dtype=torch.int64, device=device)
    assert ask(aten.embedding.default, data, zeros) is None
    assert ask(aten.embedding.default, data, torch._neg_view(pair(0).to(device))).value == -1


def test_a_sparse_tensor_that_torch_does_not_check_passes():
    parts = tensor([0, 1, 2]), pair(9), ones(2)
    assert checked(torch.sparse_csr_tensor, *parts, (2, 5)).violation is None


def test_a_malformed_call_guards_nothing():
    assert rule_for(aten.gather.default).guarded((table(), 9, pair(7)), {}) == []


def test_other_ops_have_no_rule():
    numguard.check_index(pair(0), 2)
    others = aten.add.Tensor, aten.bernoulli.p, aten.bernoulli_.float, torch.ops.prims.add.default
    assert not any(map(rule_for, (*others, torch.ops.higher_order.cond)))
