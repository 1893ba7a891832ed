"""Names that do not lie in the saved groups."""

from pathlib import Path

import pytest
import torch

from numguard import load_optimizer_state
from tests.training.matrices import build, make_optimizer
from tests.training.test_resume import Original, assert_refused

GROUPS = {"ab": 0.01, "cd": 0.03}


@pytest.mark.parametrize("nesting", ["lists", "state_dicts"])
def test_nested_names_resume_a_reordered_model(nesting):
    original = Original(groups=GROUPS)
    names = {
        "lists": [[f"{letter}.weight" for letter in group] for group in GROUPS],
        "state_dicts": {letter: part.state_dict() for letter, part in original.model.items()},
    }
    model = build("badc")
    optimizer = make_optimizer(model, groups={"ba": 1.0, "dc": 1.0})
    report = load_optimizer_state(model, optimizer, original.nameless, saved_names=names[nesting])
    assert (report.verified, len(report.moved)) == (nesting == "lists", 4)
    original.assert_continues_alike(model, optimizer)


def test_lists_that_are_not_the_saved_groups_are_refused():
    model, state = build(), Original(groups=GROUPS).nameless
    names = [["a.weight"], ["b.weight", "c.weight", "d.weight"]]
    optimizer = make_optimizer(model, groups=GROUPS)
    assert_refused(model, optimizer, state, "group 0 has 2 parameters", saved_names=names)


def stored_with_names_aside():
    return torch.load(Path(__file__).parent / "fixtures" / "names_aside_1.pt", weights_only=True)


def test_the_stored_state_with_names_aside_opens():
    model, state = build("dcba"), stored_with_names_aside()
    optimizer = make_optimizer(model)
    report = load_optimizer_state(model, optimizer, state)
    assert report.verified and len(report.moved) == 4
    assert torch.equal(optimizer.state[model["a"].weight]["exp_avg"], state["state"][0]["exp_avg"])


@pytest.mark.parametrize(
    ("names", "cause"),
    [({"numguard_format": 2}, "Upgrade"), ({"groups": []}, "trusted"), (3, "trusted")],
)
def test_damaged_names_aside_are_refused(names, cause):
    model, state = build(), {**stored_with_names_aside(), "numguard_names": names}
    assert_refused(model, make_optimizer(model), state, cause)
