"""The docs' code runs, their links lead somewhere, and the examples do what they say."""

import doctest
import re
import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import numguard
from benchmarks import report
from tests import launching
from tests.selection import BEST_ISA

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name
)
def test_code_samples_run(page, tmp_path):
    script = tmp_path / "samples.py"
    script.write_text(code_of(page))
    result = launching.python(script, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("backend", [BEST_ISA, "cuda"])
def test_the_readmes_samples_show_real_output(on_device):
    text = (ROOT / "README.md").read_text()
    session = "".join(re.findall(r"^```pycon\n(.*?)^```", text, re.S | re.M))
    if on_device.type == "cuda":
        session = session.replace("1.]]), {", "1.]], device='cuda:0'), {")
    example = doctest.DocTestParser().get_doctest(session, {}, "README", None, None)
    assert tuple(doctest.DocTestRunner(optionflags=FLAGS).run(example, clear_globs=False)) == (0, 8)
    assert example.globs["model"].weight.device == example.globs["uvz"].device == on_device


@pytest.mark.parametrize("backend", [BEST_ISA, "cuda"])
@pytest.mark.parametrize("place", range(2))
def test_the_readmes_commands_show_real_output(device, place):
    text = (ROOT / "README.md").read_text()
    command, shown = re.findall(r"^```console\n\$ (.*?)\n(.*?)^```", text, re.S | re.M)[place]
    result = launching.python("-m", *command.split())
    assert doctest.OutputChecker().check_output(shown, result.stderr, FLAGS), result.stderr


def trained_once():
    model = torch.nn.Module()
    model.fc = torch.nn.Linear(3, 4)
    optimizer = torch.optim.Adam(model.parameters())
    model.fc(torch.ones(3)).sum().backward()
    optimizer.step()
    return model, optimizer


def test_the_checkpoints_page_shows_real_output(tmp_path):
    for step in (500, 1000):
        model, optimizer = trained_once()
        if step == 1000:
            model.fc.weight.data[1, 2] = torch.nan
        folder = tmp_path / f"run/checkpoint-{step}"
        folder.mkdir(parents=True)
        save_file(model.state_dict(), folder / "model.safetensors")
        torch.save(optimizer.state_dict(), folder / "optimizer.pt")
        (folder / "config.json").write_text("{}")
    model.register_buffer("mask", torch.full((2, 2), -torch.inf).triu(1))
    optimizer.state[model.fc.weight]["exp_avg"][1] = torch.inf
    named = numguard.optimizer_state_dict(model, optimizer)
    state = {"model": model.state_dict(), "optimizer": named}
    torch.save(state, tmp_path / "epoch10.pt")

    text = (ROOT / "docs/checkpoints.md").read_text()
    samples = re.findall(r"^```console\n\$ (.*?)\n(.*?)^```", text, re.S | re.M)
    assert len(samples) == 2
    for command, shown in samples:
        result = launching.python("-m", *command.split(), cwd=tmp_path)
        assert result.stdout == shown


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", prose):
        assert anchor in anchors_of(page.parent / target if target else page)


def test_every_public_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in numguard.__all__ if not re.search(rf"\b{name}\b", text)] == []


def test_the_published_tables_are_the_stored_results():
    assert report.PAGE.read_text() == report.page()


@pytest.mark.exhaustive
def test_bundle_adjustment_converges_only_with_numguard():
    example = runpy.run_path(ROOT / "examples/bundle_adjustment.py")
    pixels, degrees = example["adjust"](example["guarded"])
    assert pixels < 0.1 and degrees < 0.05
    assert not example["adjust"](example["plain"])[0] < 1000


@pytest.mark.filterwarnings("error")
def test_sparse_voxels(capsys):
    runpy.run_path(ROOT / "examples/sparse_voxels.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert "2 tensors are finite" in printed
    assert re.search("ValueError: .*stale", printed) and "IndexOutOfBoundsError: " in printed


def test_splats_are_fitted_once_the_collapsed_one_is_pruned(capsys):
    fit = runpy.run_path(ROOT / "examples/splats.py")["fit"]
    loss, count = fit(guarded=True)
    assert loss < 0.005 and count == 59
    assert capsys.readouterr().out == "step 25: pruning splat [7]\n"
    assert not fit(guarded=False)[0] < 1000
