"""`missing_grads`."""

import pytest
import torch
from torch import nn

from numguard import missing_grads

pytestmark = pytest.mark.usefixtures("on_device")


def reasons(model, optimizer, loss=None):
    return {each.name: each.reason for each in missing_grads(model, optimizer, loss)}


def layers(*names):
    return nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in names})


def test_each_reason_in_one_model():
    model = layers("used", "frozen", "unused", "replaced")
    optimizer = torch.optim.SGD(model.parameters())
    model["frozen"].requires_grad_(False)
    model["replaced"] = nn.Linear(2, 2, bias=False)
    loss = model["replaced"](model["frozen"](model["used"](torch.ones(2)))).sum()
    after_backward = {
        "frozen.weight": "frozen",
        "unused.weight": "not_in_graph",
        "param_groups[0][3]": "not_in_model",
        "replaced.weight": "not_in_optimizer",
    }
    assert reasons(model, optimizer, loss) == {"used.weight": "no_backward", **after_backward}
    loss.backward()
    assert reasons(model, optimizer, loss) == reasons(model, optimizer) == after_backward


def test_gradients_cleared_after_backward_are_told_from_a_broken_graph():
    model = layers("a")
    optimizer = torch.optim.SGD(model.parameters())
    loss = model["a"](torch.ones(2)).sum()
    loss.backward()
    assert reasons(model, optimizer, loss) == {}
    optimizer.zero_grad()
    for given in (loss, {"term": loss}, None, loss.item()):
        assert reasons(model, optimizer, given) == {"a.weight": "no_backward"}
    assert reasons(model, optimizer, loss.detach()) == {"a.weight": "not_in_graph"}


def test_what_is_deliberate_is_not_listed():
    model = layers("a", "b", "frozen")
    model["frozen"].requires_grad_(False)
    temperature = nn.Parameter(torch.ones(()))
    optimizers = [
        torch.optim.SGD(model["a"].parameters()),
        torch.optim.SGD([*model["b"].parameters(), temperature]),
    ]
    (model["a"](model["b"](torch.ones(2))).sum() * temperature).backward()
    assert reasons(model, optimizers) == {}


@pytest.mark.torch_from(2, 6)
def test_a_replaced_parameter_keeps_the_name_that_the_optimizer_was_given():
    model = layers("a")
    optimizer = torch.optim.SGD(model.named_parameters())
    model["a"].weight = nn.Parameter(torch.ones(2, 2))
    assert [(each.name, each.reason) for each in missing_grads(model, optimizer)] == [
        ("a.weight", "not_in_model"),
        ("a.weight", "not_in_optimizer"),
    ]


def test_a_deep_graph_with_shared_nodes():
    model = layers("a")
    value = model["a"].weight
    for _ in range(3000):
        value = value + value
    assert reasons(model, torch.optim.SGD(model.parameters()), value) == {"a.weight": "no_backward"}
