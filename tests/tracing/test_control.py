"""`harms`, `ignore`, the step number, `to_dict`, and traces in several threads."""

import json
import sys
import threading

import pytest
import torch
from torch import nn

from numguard import NonFiniteError, trace
from tests.tracing.support import blames, leaf

pytestmark = pytest.mark.usefixtures("on_device")


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


ROOT_LINE = Root.forward.__code__.co_firstlineno + 1


def test_each_line_that_does_harm_is_listed_once_in_order():
    with trace(raise_on_harm=False) as traced:
        for _ in range(3):
            leaf(0.0).log().sum().backward()
            roots = leaf(0.0).sqrt()
            angles = leaf(1.0).acos()
            (roots + angles).sum().backward()
    assert [each.op for each in traced.harms] == ["log", "sqrt", "acos"]
    assert traced.harm is traced.harms[0]


def test_a_run_whose_weights_are_spoilt_goes_on_with_one_harm():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4)))
    optimizer = torch.optim.Adam(model.parameters())
    with trace(model, raise_on_harm=False) as traced:
        for step in range(5):
            optimizer.zero_grad()
            model(torch.ones(2) / (step != 2)).sum().backward()
            optimizer.step()
    assert [(each.op, each.step) for each in traced.harms] == [("div", 2)] and traced.steps == 5
    assert "step      after 2 optimizer steps" in str(traced.harm)


@pytest.mark.parametrize(
    ("pattern", "is_ignored"),
    [
        ("head.0", True),
        ("head", True),
        ("*.0", True),
        ("hea", False),
        (f"test_control.py:{ROOT_LINE}", True),
        (f"tracing/test_control.py:{ROOT_LINE}", True),
        (f"{__file__}:{ROOT_LINE}", True),
        ("test_c*.py:*", True),
        ("test_control.py", True),
        (f"control.py:{ROOT_LINE}", False),
        (f"test_control.py:{ROOT_LINE}0", False),
    ],
)
def test_ignore(pattern, is_ignored):
    model = nn.ModuleDict({"head": nn.Sequential(Root())})
    with trace(model, ignore=[pattern], raise_on_harm=False) as traced:
        model.head(leaf(-1.0)).sum().backward()
    assert (traced.harms == traced.escapes == []) == is_ignored


def test_an_ignored_value_hides_no_other():
    root = Root()
    with blames("log", ignore="Root"):
        ignored = root(leaf(-1.0))
        logs = leaf(0.0).log()  # origin
        torch.cat([ignored, logs]).backward(torch.ones(2))


def test_bad_patterns_are_named():
    with pytest.raises(ValueError, match="not 'train.py:ten'"):  # noqa: RUF043
        trace(ignore=["train.py:ten"])
    with pytest.raises(TypeError, match="ignore must list names"):
        trace(ignore=[3])


def test_an_optimizer_inside_another_is_one_step():
    class Outer(torch.optim.SGD):
        def step(self):
            inner.step()

    x = leaf(1.0)
    inner, outer = torch.optim.SGD([x]), Outer([x])
    with trace() as traced:
        outer.step()
        outer.step()
    assert traced.steps == 2


def test_an_optimizers_op_is_told_from_one_of_its_closure():
    x = leaf(0.0)
    optimizer = torch.optim.SGD([x])
    with pytest.raises(NonFiniteError) as caught, trace():
        optimizer.step(lambda: x.log().sum().backward())
    assert caught.value.origin.optimizer is None and "the forward pass" in str(caught.value)
    model = nn.Linear(2, 1).half()
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(NonFiniteError, match="NaN in the optimizer, Adam") as caught, trace(model):
        model(torch.zeros(2).half()).sum().backward()
        optimizer.step()
    assert (caught.value.origin.optimizer, caught.value.origin.step) == ("Adam", 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.cfloat])
def test_to_dict_is_strict_json(dtype):
    with trace() as traced:
        values = (torch.ones(2, 2, dtype=dtype) / 0).sin()
    origin = traced.origin(values)
    record = json.loads(json.dumps(origin.to_dict(), allow_nan=False))
    assert record == origin.to_dict() and record["report"] == str(origin)
    assert (record["op"], record["index"], record["lineno"]) == ("div", [0, 0], origin.lineno)
    assert record["stack"][-1]["filename"] == __file__ and record["path"][1]["op"] == "sin"
    assert dtype.is_complex or (record["value"], record["dtype"]) == ("+inf", "float32")


def test_overlapping_traces_leave_the_compiler_on():
    steps = [threading.Event() for _ in range(3)]

    def first():
        with trace():
            steps[0].set()
            steps[1].wait()
        steps[2].set()

    thread = threading.Thread(target=first)
    thread.start()
    steps[0].wait()
    with trace():
        steps[1].set()
        steps[2].wait()
    thread.join()
    graphs = []
    torch.compiler.reset()
    torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(1) or graph)(
        torch.ones(1)
    )
    assert graphs == [1]


def test_threads_build_modules_while_others_begin_and_end_traces():
    errors, interval = [], sys.getswitchinterval()

    def work():
        for _ in range(30):
            try:
                model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
                with trace(model):
                    model(torch.ones(2, 2))
                    torch.optim.SGD(model.parameters()).step()
            except Exception as error:
                errors.append(error)

    sys.setswitchinterval(1e-5)
    try:
        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert errors == []


def test_a_hook_registered_in_a_trace_can_be_removed_after_it():
    seen = []
    with trace():
        handle = nn.modules.module.register_module_buffer_registration_hook(
            lambda _, name, value: seen.append(name)
        )
        nn.Module().register_buffer("inside", torch.ones(1))
    nn.Module().register_buffer("after", torch.ones(1))
    handle.remove()
    nn.Module().register_buffer("removed", torch.ones(1))
    assert seen == ["inside", "after"]


def test_what_it_could_not_see_is_named():
    model = nn.Linear(2, 2)
    with trace() as traced:
        torch.compile(model, backend="eager")(torch.ones(2))
        thread = threading.Thread(target=nn.Identity(), args=[1])
        thread.start()
        thread.join()
    assert [each.split(" ran ")[0] for each in traced.unseen] == ["compiled code", "modules"]
