"""What `help()` and an editor show for each public name."""

import ast
import doctest
import importlib
import inspect
import os
import re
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
STUB = ast.parse(Path(numguard.__file__).with_suffix(".pyi").read_text())
DEFINED = {each.name for each in STUB.body if hasattr(each, "name")}
# Ops that share their overloads, each with the name of the protocol that holds them.
SHARED = {
    each.target.id: each.annotation.id
    for each in STUB.body
    if isinstance(each, ast.AnnAssign) and each.annotation.id in DEFINED
}
CLASSES = {each.name: each for each in STUB.body if isinstance(each, ast.ClassDef)}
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


def test_the_stub_has_the_public_names():
    defined = {name for name in DEFINED if not name.startswith("_")} | set(SHARED)
    passed_on = {each.asname for each in ast.walk(STUB) if isinstance(each, ast.alias)} - {None}
    assert defined | passed_on == set(numguard.__all__)
    assert {name for name in MASKED if name in numguard.__all__} <= defined


def overloads_of(name):
    home, key = (CLASSES[SHARED[name]], "__call__") if name in SHARED else (STUB, name)
    return [x.args for x in ast.walk(home) if isinstance(x, ast.FunctionDef) and x.name == key]


def keys_of(typed_dict):
    node = CLASSES[typed_dict]
    inherited = [keys_of(base.id) for base in node.bases if base.id != "TypedDict"]
    return {each.target.id for each in node.body}.union(*inherited)


@pytest.mark.parametrize("name", [*MASKED, "lookup", "gather"])
def test_the_overloads_take_the_functions_arguments(name):
    function = NAMES.get(name) or getattr(numguard.CoordinateMap, name)
    real = inspect.signature(function).parameters
    positional = [key for key, each in real.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    overloads, own = overloads_of(name), ["self"] if name in SHARED else []
    assert len(overloads) == 3
    for args in overloads:
        assert [each.arg for each in args.args] == own + positional
        taken = {each.arg for each in [*args.args, args.vararg, *args.kwonlyargs] if each} - set(
            own
        )
        if args.kwarg:
            taken |= keys_of(args.kwarg.annotation.slice.id)
        # `spelled` takes torch's own names for the same arguments.
        assert taken >= set(real) - {"spelled"} if "spelled" in real else taken == set(real)
    required = [key for key in positional if real[key].default is real[key].empty]
    assert positional[: len(positional) - len(overloads[-1].defaults)] == required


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
