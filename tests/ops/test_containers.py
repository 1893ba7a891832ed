"""Walking what `check_finite_` is given: natively where it is plain, and in n log n at worst."""

import collections
import dataclasses
import mmap
import sys
import weakref

import numpy as np
import pytest
import torch

import numguard as ng
from numguard import _trees
from tests.ops.support import INF, NAN, kernel_log
from tests.ops.test_finite import findings


@dataclasses.dataclass
class Box:
    """Which only Python's walk can open."""

    held: object


def python_calls(run):
    count = 0

    def watch(*_):
        nonlocal count
        count += 1

    sys.setprofile(watch)
    try:
        run()
    finally:
        sys.setprofile(None)
    return count


def test_both_walks_give_the_same_report(device):
    def bad(*shape):
        return torch.full(shape, INF, device=device)

    shared = torch.nn.Linear(1, 2).to(device)
    model = torch.nn.ModuleDict(
        {"a": shared, "again": shared, "bn": torch.nn.BatchNorm1d(2).to(device)}
    )
    model.bn.bias = shared.bias
    shared.bias.data, shared.weight.grad, model.bn.running_var = bad(2), bad(2, 1), bad(2)
    ordered = collections.OrderedDict(x=bad(1), y=bad(3).half())
    ordered.move_to_end("x")
    twice = [bad(), torch.arange(2, device=device)]
    root = {
        "model": model,
        "ordered": ordered,
        (1, 2): twice,
        3: [twice, ("pair", bad(1)), 0.5, None],
        "views": [{"k": bad(1)}.values(), {"k": bad(1)}.items()],
    }
    native, by_python = (
        ng.check_finite_(each, on_bad="report") for each in ({"held": root}, Box(root))
    )
    assert (native.checked, native.bad) == (by_python.checked, by_python.bad)
    assert [each.name.removeprefix("held") for each in native.bad] == [
        ".model.a.weight.grad", ".model.a.bias", ".model.bn.running_var", ".ordered.y",
        ".ordered.x", "[(1, 2)][0]", "[3].pair", ".views[0][0]", ".views[1].k",
    ]  # fmt: skip


def test_a_report_keeps_no_tensor_and_outlives_its_container(device):
    batch = {"rays": torch.tensor([1, NAN], device=device)}
    alive = weakref.ref(batch["rays"])
    report = ng.check_finite_(batch, on_bad="report")
    batch.clear()
    assert alive() is None and (report.bad[0].name, report.bad[0].shape) == ("rays", (2,))


def test_a_thousand_healthy_tensors_cost_no_python_each():
    tensors = [torch.nn.Parameter(torch.ones(2)) for _ in range(1000)]
    for given in (
        tensors,
        dict(enumerate(tensors)),
        torch.nn.ParameterList(tensors),
        list(zip("a" * 1000, tensors, strict=True)),
    ):
        assert python_calls(lambda x=given: ng.check_finite_(x)) < 20
    with kernel_log() as log:
        assert ng.check_finite_(x for x in tensors).checked == 1000
    assert len(log) == 2


def test_nothing_is_named_until_there_is_a_fault(monkeypatch):
    monkeypatch.delattr("numguard._trees.spell")
    assert ng.check_finite_(Box([torch.ones(2), np.ones(2)]), on_bad="fill").checked == 2


@pytest.mark.parametrize("wrap", [lambda x: x, Box])
def test_a_graph_is_walked_once(wrap):
    side = 12
    nodes = {(i, j): {"x": torch.ones(1)} for i in range(side) for j in range(side)}
    for (i, j), node in nodes.items():
        node["next"] = [
            nodes[at] for at in ((i + 1, j), (i - 1, j), (i, j + 1), (i, j - 1)) if at in nodes
        ]
    assert ng.check_finite_(wrap(nodes[0, 0])).checked == side * side


def test_depth_has_a_limit_and_a_clear_refusal():
    nested = torch.tensor(NAN)
    for depth in range(1, 5001):
        nested = [nested]
        if depth == _trees.DEEPEST:
            assert findings(nested)[0][0] == "[0]" * depth
    with pytest.raises(ValueError, match="nested over 1000 deep"):
        ng.check_finite_(nested)


def test_filling_the_columns_of_a_matrix_is_not_quadratic():
    def work(count):
        columns = torch.full((3, count), NAN).unbind(1)
        return python_calls(lambda: ng.check_finite_(columns, on_bad="fill"))

    assert work(800) < 5 * work(200)
    matrix = torch.full((3, 40), NAN)
    with pytest.raises(ValueError, match=r"\[(7|40)\] and \[(7|40)\] overlap"):
        ng.check_finite_([*matrix.unbind(1), matrix[1:2, 7]], on_bad="fill")
    ng.check_finite_([*matrix.unbind(1), matrix[:, 3]], on_bad="fill", inv_scale=torch.ones(1))
    assert matrix.eq(0).all()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.not_on("reference", "emulated", "cuda")  # only a CPU's kernels read there
def test_a_tensor_at_an_odd_address_takes_the_kernels(device, dtype):
    x = torch.frombuffer(bytearray(1 + 5000 * dtype.itemsize), dtype=dtype, offset=1)
    x.copy_(torch.rand(5000) + 1)[[77, 4999]] = -INF
    with kernel_log() as log:
        assert findings(x, on_bad="fill", fill=4.0) == [("tensor", 0, 0, 2, (77,))]
        root = ng.safe_sqrt(x)
    assert [log[0], log[2], len(log)] == ["check_finite_", "safe_sqrt", 4]
    torch.testing.assert_close(root, x.clone().sqrt())


def test_memory_at_a_low_address_is_no_cause_for_a_closer_look():
    """Where the heap lies depends on how Python was built."""
    low = mmap.mmap(-1, 4096, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x40)  # MAP_32BIT
    x = torch.frombuffer(low, dtype=torch.float32)[8:]
    if x.data_ptr() >= 2**40:
        pytest.skip("this system has no low mappings")
    usual = torch.ones(8)
    assert python_calls(lambda: ng.check_finite_(x)) == python_calls(
        lambda: ng.check_finite_(usual)
    )
