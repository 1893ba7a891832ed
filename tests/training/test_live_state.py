"""`check_optimizer_state` and `remap_optimizer_rows`."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

from numguard import (
    IndexOutOfBoundsError,
    OptimizerStateError,
    check_optimizer_state,
    remap_optimizer_rows,
)
from tests.training.matrices import EVERY_OPTIMIZER, REORDERABLE, build, make_optimizer, train
from tests.training.runs import assert_identical

COUPLES_ROWS = ("Adafactor", "Muon")


def trained(kind=torch.optim.Adam, **shapes):
    model = build(**shapes)
    optimizer = make_optimizer(model, kind)
    train(model, optimizer)
    return model, optimizer


def replace(model, optimizer, rows):
    old = model["d"].weight
    model["d"]["weight"] = new = nn.Parameter(old.detach()[torch.as_tensor(rows).long()])
    remap_optimizer_rows(optimizer, old, new, rows)
    return new


@pytest.mark.parametrize("kind", EVERY_OPTIMIZER)
def test_healthy_state_passes_and_a_nan_in_it_is_named(kind):
    model, optimizer = trained(kind)
    check_optimizer_state(model, optimizer)
    entry = optimizer.state[model["a"].weight]
    key = next(key for key, value in entry.items() if torch.is_tensor(value) and value.ndim)
    entry[key].view(-1)[0] = math.nan
    with pytest.raises(OptimizerStateError, match=rf"a\.weight\.{key}") as info:
        check_optimizer_state(model, [optimizer])
    assert info.value.report.bad[0].nan == 1


def test_state_that_plain_torch_loaded_out_of_order_is_found():
    model = build("abdc")
    optimizer = make_optimizer(model)
    optimizer.load_state_dict(trained()[1].state_dict())
    with pytest.raises(
        OptimizerStateError, match=r"d\.weight: exp_avg has shape \(2, 3\).*\(3, 4\)"
    ):
        check_optimizer_state(model, optimizer)


def test_checking_creates_no_state():
    model = build()
    optimizer = make_optimizer(model)
    check_optimizer_state(model, optimizer)
    assert not optimizer.state


@pytest.mark.parametrize(
    "kind", [each for each in REORDERABLE if each.__name__ not in COUPLES_ROWS]
)
def test_copied_rows_go_on_as_their_sources_would(kind):
    (model, optimizer), (twin, twin_optimizer) = trained(kind), trained(kind)
    rows = [2, 0, 2, 2]
    new = replace(model, optimizer, rows)
    check_optimizer_state(model, optimizer)
    train(model, optimizer)
    train(twin, twin_optimizer)
    torch.testing.assert_close(new, twin["d"].weight[rows])
    assert optimizer.param_groups[0]["params"][3] is new and len(optimizer.state) == 4


@pytest.mark.parametrize(
    ("kind", "key", "start"),
    [
        (torch.optim.Adam, "exp_avg_sq", 0),
        (torch.optim.Adagrad, "sum", 0.5),
        (torch.optim.Rprop, "step_size", 0.01),
        (torch.optim.ASGD, "ax", None),
    ],
)
def test_a_fresh_row_starts_as_the_optimizer_would_start_it(kind, key, start):
    model, optimizer = trained(kind)
    before = copy.deepcopy(optimizer.state[model["d"].weight])
    new = replace(model, optimizer, np.array([-1, 1]))
    entry = optimizer.state[new]
    assert_identical(entry[key][0], new[0] if start is None else torch.full((4,), float(start)))
    assert_identical([entry[key][1], entry["step"]], [before[key][1], before["step"]])


@pytest.mark.parametrize("shape", [(3,), (3, 4), (3, 4, 2), (1, 4)])
@pytest.mark.torch_from(2, 5)
def test_adafactor_keeps_its_factors_in_shape(shape):
    model, optimizer = trained(torch.optim.Adafactor, d=shape)
    before = copy.deepcopy(optimizer.state[model["d"].weight])
    entry = optimizer.state[replace(model, optimizer, [0, -1, 0, 0, -1])]
    check_optimizer_state(model, optimizer)
    for key in before.keys() - {"step"}:
        assert_identical(entry[key][0], before[key][0])
    train(model, optimizer)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_momentum():
    table = nn.Embedding(3, 2, sparse=True)
    optimizer = torch.optim.SGD(table.parameters(), momentum=0.9)
    table(torch.tensor([2])).sum().backward()
    optimizer.step()
    new = nn.Parameter(torch.zeros(2, 2))
    remap_optimizer_rows(optimizer, table.weight, new, [2, -1])
    assert optimizer.state[new]["momentum_buffer"].to_dense().tolist() == [[1, 1], [0, 0]]


def test_a_parameter_resized_through_data():
    model, optimizer = trained()
    weight = model["d"].weight
    before = optimizer.state[weight]["exp_avg"]
    weight.data = weight.data[[2]]
    remap_optimizer_rows(optimizer, weight, weight, torch.tensor([2], dtype=torch.int32))
    assert_identical(optimizer.state[weight]["exp_avg"], before[[2]])


def test_pruning_to_nothing_and_growing_again_and_remapping_before_any_step():
    model, optimizer = trained()
    empty = replace(model, optimizer, [])
    grown = nn.Parameter(torch.ones(2, 4))
    remap_optimizer_rows(optimizer, empty, grown, [-1, -1])
    assert_identical(optimizer.state[grown]["exp_avg"], torch.zeros(2, 4))
    model = build()
    optimizer = make_optimizer(model)
    assert replace(model, optimizer, [0]) is optimizer.param_groups[0]["params"][3]
    assert not optimizer.state


@pytest.mark.parametrize(
    ("new", "rows", "error", "cause"),
    [
        (nn.Parameter(torch.ones(2, 4)), [0, 3], IndexOutOfBoundsError, r"rows\[1\] is 3.*3 rows"),
        (nn.Parameter(torch.ones(2, 4)), [-2, 0], IndexOutOfBoundsError, "is -2"),
        (nn.Parameter(torch.ones(2, 4)), [0], ValueError, "each of the 2 rows"),
        (nn.Parameter(torch.ones(2, 4)), [True, False], TypeError, "mask"),
        (nn.Parameter(torch.ones(2, 4)), [0.0, 1.0], TypeError, "integers"),
        (nn.Parameter(torch.ones(2, 5)), [0, 1], ValueError, r"\(3, 4\) and \(2, 5\)"),
        (nn.Parameter(torch.ones(2, 4).double()), [0, 1], ValueError, "float64"),
        (torch.ones(2, 4), [0, 1], ValueError, "no gradient"),
        (None, [0, 1], TypeError, "new must be a tensor"),
    ],
)
def test_bad_arguments_change_nothing(new, rows, error, cause):
    model, optimizer = trained()
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(error, match=cause):
        remap_optimizer_rows(optimizer, model["d"].weight, new, rows)
    assert_identical(optimizer.state_dict(), before)
    check_optimizer_state(model, optimizer)


def test_parameters_and_state_that_cannot_be_remapped():
    model, optimizer = trained()
    a, b, new = model["a"].weight, model["b"].weight, nn.Parameter(torch.ones(3, 3))
    with pytest.raises(ValueError, match="old is not among"):
        remap_optimizer_rows(optimizer, new, a, [0, 1, 2])
    with pytest.raises(ValueError, match="new is already"):
        remap_optimizer_rows(optimizer, a, b, [0, 1, 2])
    with pytest.raises(OptimizerStateError, match="LBFGS"):
        remap_optimizer_rows(torch.optim.LBFGS([a]), a, new, [0, 1, 2])
    optimizer.state[a]["preconditioner"] = torch.ones(9, 9)
    with pytest.raises(OptimizerStateError, match="preconditioner"):
        remap_optimizer_rows(optimizer, a, new, [0, 1, 2])
    assert optimizer.param_groups[0]["params"][0] is a


def test_one_row_is_counted_in_the_singular():
    old, new = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.Adam([old])
    with pytest.raises(ValueError, match="for the one row of new"):
        remap_optimizer_rows(optimizer, old, new, [0, 0])
    with pytest.raises(IndexError, match=r"old has 1 row \(1 of 1 entry is out of range\)"):
        remap_optimizer_rows(optimizer, old, new, [1])
