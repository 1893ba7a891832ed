"""Judging saved optimizer state against saved weights, with no model."""

import itertools
import random

import pytest
import torch

from numguard import optimizer_state_dict
from numguard.optimizer_state.matching import _only_assignment
from numguard.optimizer_state.weights_fit import WeightsFit, compare_with_weights
from tests.training.matrices import EVERY_OPTIMIZER, build, make_optimizer, train


def saved(kind=torch.optim.Adam):
    model = build()
    optimizer = make_optimizer(model, kind)
    train(model, optimizer, steps=1)
    return optimizer_state_dict(model, optimizer), optimizer.state_dict()


@pytest.mark.parametrize("kind", EVERY_OPTIMIZER)
def test_healthy_state_has_no_faults(kind):
    named, nameless = (compare_with_weights(state, build().state_dict()) for state in saved(kind))
    assert not named.faults and not nameless.faults and nameless.notes
    assert (named == WeightsFit()) == (kind is not torch.optim.LBFGS)


def test_named_state_is_held_against_the_weight_of_its_name():
    fit = compare_with_weights(saved()[0], build("edcb", c=(5, 3)).state_dict())
    assert [fault.partition(":")[0] for fault in fit.faults] == ["c.weight", "a.weight"]


def test_nameless_state_is_faulted_only_for_a_shape_that_no_weight_has():
    nameless = saved()[1]
    (fault,) = compare_with_weights(nameless, build(b=(9, 9)).state_dict()).faults
    assert fault.startswith("saved parameter 1: exp_avg has shape (3, 3)")
    reordered = compare_with_weights(nameless, build("abdc").state_dict())
    assert not reordered.faults and "not in the weights' order" in reordered.notes[0]


def test_the_only_assignment_is_what_a_full_search_finds():
    generator, unique = random.Random(0), 0
    for _ in range(400):
        size = generator.randint(1, 5)
        candidates = {
            key: {slot for slot in range(size) if generator.random() < 0.45} for key in range(size)
        }
        ways = [
            dict(enumerate(order))
            for order in itertools.permutations(range(size))
            if all(slot in candidates[key] for key, slot in enumerate(order))
        ]
        assert _only_assignment(candidates) == (ways[0] if len(ways) == 1 else None)
        unique += len(ways) == 1
    assert 50 < unique < 350
