"""Pickles that name numguard: those of today, and those that releases have written."""

import pickle
import re
from pathlib import Path

import pytest
import torch

import numguard as ng
from numguard import checkpoints

FIXTURES = Path(__file__).parent / "fixtures"
GOOD, BAD = torch.tensor([[1.0, 2.0], [3.0, 5.0]]), torch.zeros(2, 2)


@pytest.fixture
def stored():
    return torch.load(FIXTURES / "guards_1.pt", weights_only=False)


def step(guard, model, x, scaler=None):
    model.zero_grad()
    loss = model(x / x.sum()).pow(3).sum()
    (scaler.scale(loss) if scaler else loss).backward()
    return guard.step(loss)


def counters(guard):
    return guard.steps, guard.skipped_steps, guard.consecutive_skips


@pytest.mark.parametrize(
    ("name", "expected"), [("deferred", (3, 1, 1)), ("protected", (2, 1, 1)), ("holder", (2, 1, 0))]
)
def test_a_stored_guard_goes_on_guarding_its_model(stored, name, expected):
    guard = getattr(stored[name], "guard", stored[name])
    assert counters(guard) == expected
    before = {key: each.clone() for key, each in guard.model.state_dict().items()}
    assert step(guard, guard.model, BAD).skipped
    torch.testing.assert_close(guard.model.state_dict(), before, rtol=0, atol=0)
    assert not step(guard, guard.model, GOOD).skipped
    assert not guard.model[0].weight.equal(before["0.weight"])


def test_a_stored_guard_has_its_options_history_and_incidents(stored):
    guard, result = stored["watched"], stored["result"]
    assert (guard.max_grad_norm, guard.metrics()["loss_scale"]) == (2.0, 8.0)
    history = guard.state_dict()["history"]
    assert history["recent_skips"] == [3] and len(history["levels"]["loss of 0"]) == 2
    (incident,) = guard.incidents
    assert (incident.step, incident.origin.op, incident.origin.stack[-1].lineno) == (3, "div", 13)
    assert (result.step, result.cause, result.report.bad[0].name) == (3, "loss", "loss")
    guard = stored["protected"]
    with pytest.raises(ng.TrainingStalledError, match="5 steps in a row"):
        for _ in range(4):
            step(guard, guard.model, BAD)


def test_a_stored_guard_of_a_dict_keeps_its_rows(stored):
    guard = stored["gathered"]
    assert guard.metrics()["zeroed_rows"] == 1
    (guard.model.points.sqrt().sum() + guard.model.net(GOOD).sum()).backward()
    assert not guard.step(torch.nan).skipped
    assert guard.bad_rows("points").all()


def test_a_stored_dataset_keeps_its_patterns(stored):
    assert stored["dataset"][0]["depth"].isnan()
    with pytest.raises(ng.NonFiniteError, match="pose"):
        stored["dataset"][1]


def test_stored_callbacks_keep_their_options_and_counters(stored):
    assert pickle.loads(stored["lightning"]).state_dict()["skipped_steps"] == 1
    arguments = pickle.loads(stored["huggingface"]).state()["args"]
    assert arguments == {"dump": None, "limit": 2, "spikes": 5.0}


def test_a_model_pickled_whole_in_format_1_opens():
    model = torch.load(FIXTURES / "format_1_model.pt", weights_only=False)
    assert len(model.names) == 51
    assert all(each is getattr(ng, name) for name, each in model.names.items())
    assert model.voxels.lookup(torch.tensor([[2, 3]])).tolist() == [1]
    assert model.report.bad[0].first_index == (1,) and model.loaded.verified
    assert (model.result.step, model.result.skipped) == (1, False)
    model.load_state_dict(model.state_dict())
    assert model[1].num_batches_tracked == 1


@pytest.mark.parametrize("home", [ng, checkpoints])
def test_a_public_name_is_pickled_without_its_file(home):
    for name in home.__all__:
        saved = pickle.dumps(getattr(home, name), 0)
        assert saved.startswith(f"c{home.__name__}\n{name}\n".encode())


@pytest.mark.parametrize("name", ["watched", "protected", "gathered", "holder", "result"])
def test_a_guard_is_pickled_without_its_parts_and_comes_back_the_same(stored, name):
    saved = pickle.dumps(stored[name], 2)
    assert set(re.findall(rb"c(numguard[\w.]*)\n", saved)) == {b"numguard"}
    old, new = (getattr(each, "guard", each) for each in (stored[name], pickle.loads(saved)))
    if name == "result":
        assert (new.step, new.cause) == (old.step, old.cause)
    else:
        assert type(new) is type(old) and new.metrics() == old.metrics()
        assert new.state_dict() == old.state_dict() and len(new.incidents) == len(old.incidents)


def test_a_guard_that_is_pickled_after_a_bad_forward_pass_has_its_good_buffers(stored):
    guard = stored["deferred"]
    before = {key: each.clone() for key, each in guard.model.named_buffers()}
    guard.model(GOOD * torch.nan)
    guard = pickle.loads(pickle.dumps(guard))
    assert before and step(guard, guard.model, GOOD).cause == "buffer"
    torch.testing.assert_close(dict(guard.model.named_buffers()), before, rtol=0, atol=0)
