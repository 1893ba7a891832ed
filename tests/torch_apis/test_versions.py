"""What holds on every supported torch: a feature works, or names the version that it needs."""

import pickle

import pytest
import torch

import numguard as ng
from numguard._torch import versions
from tests.ops.catalogue import CATALOGUE, faulty

ZERO, BAD = torch.tensor([1.0, 0.0]), torch.tensor([1.0, torch.nan])
UNUSED = {
    "div": lambda: ng.safe_div(1.0, ZERO, on_bad="raise"),
    "check_finite_": lambda: ng.check_finite_(BAD),
    "check_index": lambda: ng.check_index(ZERO.long(), 1),
    "lookup": lambda: ng.CoordinateMap(ZERO.long()[:, None]).lookup(ZERO.long()[:, None] + 1),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", UNUSED)
def test_a_compiled_check_raises_though_its_result_is_unused(name):
    def function(x):
        UNUSED[name]()
        return x + 1

    with pytest.raises((ng.NonFiniteError, ng.IndexOutOfBoundsError)):
        torch.compile(function, backend="aot_eager")(ZERO)


def test_compiled_code_around_every_op_gives_the_eager_result_and_counts():
    x = faulty()

    def total(x):
        return sum([entry.call(x, on_bad=entry.repair).sum() for entry in entries])

    entries = [CATALOGUE[name] for name in ("sqrt", "project", "svd", "index_add_")]
    with pytest.warns(ng.NumguardWarning):
        expected, counts = total(x), ng.events(reset=True)
        torch.testing.assert_close(torch.compile(total, backend="aot_eager")(x), expected)
    assert ng.events() == counts


def test_one_whole_graph():
    function = torch.compile(lambda x: ng.safe_div(1.0, x) + 1, backend="eager", fullgraph=True)
    if versions.VERSION >= (2, 10):
        assert function(ZERO).tolist() == [2, 1]
    else:
        with pytest.raises(Exception, match=r"needs torch 2\.10 or later, and this is 2\."):
            function(ZERO)


def test_vmap():
    if versions.VERSION >= (2, 6):
        assert torch.vmap(ng.safe_sqrt)(-ZERO).tolist() == [0, 0]
    else:
        with pytest.raises(ng.NumguardError, match=r"needs torch 2\.6 or later, and this is 2\."):
            torch.vmap(ng.safe_sqrt)(-ZERO)


def test_an_op_pickles_by_its_name():
    assert pickle.loads(pickle.dumps(ng.safe_div)) is ng.safe_div


def test_writes_are_counted_but_not_those_to_an_inference_tensor():
    x = torch.ones(1)
    with torch.inference_mode():
        versions.increment_version((x, torch.ones(1)))
    assert x._version == 1
