"""Each seam has its effect on this torch, and a trace is honest about one that has none."""

import re
import types
from pathlib import Path

import pytest
import torch

import numguard as ng
from numguard._torch import for_tracing as internals
from numguard._torch import seams, trials, versions
from numguard.tracing.capture import hooks
from tests import launching
from tests.tracing.support import NAN, DirtyMemory, leaf
from tests.tracing.test_other_kernels import splat

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")
each_trial = pytest.mark.parametrize("trial", trials.TRIALS, ids=lambda each: each.seam.__name__)


@pytest.fixture
def untested(monkeypatch):
    """This torch counts as newer than any tested."""
    monkeypatch.setattr(versions, "NEWEST_TESTED", (2, 0))
    trials.failed.cache_clear()
    yield
    trials.failed.cache_clear()


@pytest.fixture
def bypassed(untested, monkeypatch):
    """Has torch keep a name, but send no call through it."""

    def bypass(name):
        replaced = seams.replaced
        monkeypatch.setattr(
            seams,
            "replaced",
            lambda owner, own, value: replaced(
                types.SimpleNamespace() if name in (own, None) else owner, own, value
            ),
        )

    return bypass


@each_trial
def test_the_seam_has_its_effect(trial):
    assert trial.works()


def test_every_seam_of_a_trace_has_a_trial():
    assert {*hooks.CALLS, seams.worker_starts, seams.loader_workers} <= {
        each.seam for each in trials.TRIALS
    }


def test_each_trial_can_fail(bypassed, monkeypatch):
    bypassed(None)
    monkeypatch.setattr(internals.DispatchMode, "__enter__", lambda self: self)
    monkeypatch.setattr(internals.DispatchMode, "__exit__", lambda *_: None)
    assert trials.failed() == tuple(trials.TRIALS)


def test_the_newest_tested_torch_is_the_one_that_make_installs():
    makefile = (Path(__file__).parents[2] / "Makefile").read_text()
    major, minor = re.search(r"^TORCH \?= torch==(\d+)\.(\d+)", makefile, re.M).groups()
    assert (int(major), int(minor)) == versions.NEWEST_TESTED


@pytest.mark.filterwarnings("error")
def test_the_trials_pass_in_any_surroundings_and_leave_no_mark(untested):
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.device("meta"), torch.autocast("cpu"), ng.trace() as traced:
        pass
    assert (traced.unseen, traced.ops, traced.steps) == ([], 0, 0)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("allocate", [torch.zeros_like, torch.empty_like])
@pytest.mark.parametrize(
    ("name", "x", "loss"), [("__getattribute__", 0.0, "forward"), ("apply", 2.0, "backward")]
)
def test_a_dead_seam_is_named_and_the_data_is_not_blamed(bypassed, name, x, loss, allocate):
    bypassed(name)
    words = f"cannot see the {loss} of an autograd.Function"
    with pytest.warns(ng.NumguardWarning, match=words):
        traced = ng.trace()
    with pytest.raises(ng.NonFiniteError) as caught, DirtyMemory(), traced:
        splat(leaf(1.0, x) * 1, allocate).sum().backward()
    assert (caught.value.origin.op, caught.value.origin.cause) == ("unseen", "unseen")
    assert words in str(caught.value) and "the data" not in str(caught.value)
    assert [each.endswith(words) for each in traced.unseen] == [True]


def test_a_seam_whose_name_has_gone_costs_only_itself(untested, monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", object)
    data = torch.tensor([NAN])
    with pytest.warns(ng.NumguardWarning, match="CUDA graph"), ng.trace() as traced:
        image, doubled = splat(leaf(0.0)), data * 2
    assert (traced.origin(image).op, traced.origin(doubled).cause) == ("Splat", "input")


@pytest.mark.parametrize("options", [[], ["--fast"], ["--start", "1"]])
def test_the_last_line_of_a_run_says_what_it_cannot_see(tmp_path, options):
    (tmp_path / "train.py").write_text("import torch\ntorch.ones(1)")
    code = """
import sys, torch
from numguard._torch import versions
from numguard.cli.main import main
versions.NEWEST_TESTED = 2, 0
del torch.utils.data._utils.fetch._IterableDatasetFetcher
sys.exit(main())"""
    result = launching.python("-c", code, "run", *options, "train.py", cwd=tmp_path)
    (closing,) = result.stderr.splitlines()
    assert "it cannot see which sample holds a bad value" in closing
    assert result.returncode == 0 and " and 0 optimizer steps" in closing
