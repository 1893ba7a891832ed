"""The benchmarks' harness. No test here looks at a time."""

import pytest
import torch

import numguard as ng
from benchmarks import harness


def test_a_failing_peer_is_named_and_the_others_are_measured():
    x = torch.ones(3)
    peers = {"broken": lambda: x @ x[:2], "unguarded": lambda: x / x}
    row = harness.measure(harness.Case("div", lambda: ng.safe_div(x, x), peers), x.device, 0)
    assert list(row["peers"]) == ["unguarded"] and "graph" not in row
    assert "broken failed (RuntimeError: inconsistent tensor size" in harness.describe_peers(row)


def test_a_failure_of_numguard_is_not_passed_over():
    case = harness.Case("div", lambda: ng.safe_div(1, 0, on_bad="raise"), {})
    with pytest.raises(ng.NonFiniteError):
        harness.measure(case, torch.device("cpu"), 0)


def test_a_gpu_measures_eagerly_and_in_a_graph(cuda_device):
    functions = {"numguard": ng.safe_div, "unguarded": torch.div}
    case = harness.on_inputs(
        "div",
        {name: harness.with_backward(each) for name, each in functions.items()},
        lambda: [torch.ones(9, device=cuda_device, requires_grad=True) for _ in "ab"],
    )
    rows = harness.eager_and_replayed(harness.measure(case, cuda_device, 0))
    assert [(row["name"], row["peers"]["unguarded"]["target"]) for row in rows] == [
        ("div", 0.7),
        ("div, in a graph", 0.9),
    ]
