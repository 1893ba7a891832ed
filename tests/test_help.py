"""What `help()` and an editor show for each public name."""

import doctest
import importlib
import inspect
import os
import re
import sys
import typing
import warnings
from pathlib import Path

import pytest
import torch

import numguard
from numguard import checkpoints
from numguard import typing as types
from numguard.ops.finite.check import _CHECK
from numguard.ops.index import bounds
from numguard.reference.lenses import WIDTHS
from tests import launching

NAMES = {name: getattr(home, name) for home in (numguard, checkpoints) for name in home.__all__}
FUNCTIONS = {name: each for name, each in NAMES.items() if inspect.isfunction(each)}
MASKED = [name for name, f in FUNCTIONS.items() if "return_mask" in inspect.signature(f).parameters]
TRAINERS = {"lightning": "lightning", "huggingface": "transformers"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*NAMES, *TRAINERS])
def test_each_has_an_example_that_gives_what_it_shows(name, tmp_path, monkeypatch):
    scope = NAMES | {"torch": torch, "nn": torch.nn, "os": os, "warnings": warnings}
    if name in TRAINERS:
        pytest.importorskip(TRAINERS[name])
        scope["GuardCallback"] = importlib.import_module(f"numguard.{name}").GuardCallback
    monkeypatch.chdir(tmp_path)
    warnings.simplefilter("always", numguard.NumguardWarning)
    text = inspect.getdoc(scope.get(name) or scope["GuardCallback"])
    example = doctest.DocTestParser().get_doctest(text, scope, name, None, None)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    failures = []
    assert runner.run(example, out=failures.append).attempted
    assert not failures, "".join(failures)


@pytest.mark.parametrize("name", [*FUNCTIONS, "StepGuard", "CheckedDataset", "CoordinateMap"])
def test_each_argument_and_the_result_are_described(name):
    public, text = NAMES[name], inspect.getdoc(NAMES[name])
    signature = inspect.signature(public.__init__ if inspect.isclass(public) else public)
    section = text.partition("Args:\n")[2].partition("\n\n")[0]
    described = re.split(", ", ", ".join(re.findall(r"^    (\w[\w, ]*):", section, re.M)))
    assert set(filter(None, described)) == set(signature.parameters) - {"self", "spelled"}
    assert "Returns:" in text or signature.return_annotation == "None"


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs typing.get_overloads")
@pytest.mark.parametrize("name", MASKED)
def test_the_overloads_take_every_argument(name):
    own = set(inspect.signature(NAMES[name]).parameters) - {"spelled"}
    overloads = [inspect.signature(each).parameters for each in typing.get_overloads(NAMES[name])]
    assert len(overloads) == 3
    for parameters in overloads:
        options = getattr(types, parameters["options"].annotation[len("Unpack[") : -1])
        assert own <= {*parameters, *options.__annotations__}


def test_the_literals_are_the_modes():
    for literal, modes in [
        (types.OnBadRead, bounds.READ_MODES),
        (types.OnBadWrite, bounds.WRITE_MODES),
        (types.OnNonFinite, _CHECK.modes),
        (types.CameraModel, WIDTHS),
    ]:
        assert set(typing.get_args(literal)) == set(modes)


def test_the_typed_sample_runs():
    """`make lint` has mypy check it."""
    sample = Path(__file__).parents[1] / "examples/typed.py"
    result = launching.python(sample)
    assert result.returncode == 0, result.stderr
