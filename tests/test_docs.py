"""The docs' code runs, their links lead somewhere, and the examples do what they say."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import numguard
from benchmarks import report

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name
)
def test_code_samples_run(page, tmp_path):
    script = tmp_path / "samples.py"
    script.write_text(code_of(page))
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in numguard.__all__ if not re.search(rf"\b{name}\b", text)] == []


def test_the_published_tables_are_the_stored_results():
    assert report.PAGE.read_text() == report.page()


def test_bundle_adjustment_converges_only_with_numguard():
    example = runpy.run_path(ROOT / "examples/bundle_adjustment.py")
    error, invalid = example["adjust"](example["guarded"])
    assert error < 0.1 and invalid == 0
    assert not example["adjust"](example["plain"])[0] < 1000


@pytest.mark.filterwarnings("error")
def test_sparse_voxels(capsys):
    runpy.run_path(ROOT / "examples/sparse_voxels.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert "2 tensors are finite" in printed
    assert re.search("ValueError: .*stale", printed) and "IndexOutOfBoundsError: " in printed
