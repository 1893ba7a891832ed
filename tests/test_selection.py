"""The short run leaves out only what it says, and no skip passes unseen."""

import re

import pytest

from tests import launching
from tests.selection import BEST_ISA
from tests.skips import ALLOWED

MATRIX = f"""
import pytest

@pytest.mark.{{}}
@pytest.mark.parametrize("backend", ["reference", "{BEST_ISA}"])
@pytest.mark.parametrize("size", range(6))
@pytest.mark.parametrize("dtype", "abc")
def test_matrix(backend, size, dtype): ...
"""


@pytest.fixture
def run(tmp_path):
    def run(source, *options):
        (tmp_path / "test_it.py").write_text(source)
        fixed = ["-q", "-c", "pyproject.toml", "-p", "no:cacheprovider", tmp_path]
        return launching.python("-m", "pytest", *fixed, *options)

    return run


@pytest.mark.parametrize(
    ("mark", "options", "counts"),
    [
        ("large", [], (4, 18)),
        ("each_isa", [], (6, 18)),
        ("each_value_once", [], (4, 6)),
        ("exhaustive(on=['reference'])", [], (0, 18)),
        ("exhaustive", ["--all"], (18, 18)),
    ],
)
def test_how_many_cases_each_back_end_gets(run, mark, options, counts):
    cases = re.findall(r"\[(\w)-(\d)-(\w+)]", run(MATRIX.format(mark), "--co", *options).stdout)
    backends = [backend for _, _, backend in cases]
    assert (backends.count("reference"), backends.count(BEST_ISA)) == counts
    assert [len({each[at] for each in cases if each[2] == BEST_ISA}) for at in (0, 1)] == [3, 6]


@pytest.mark.parametrize(
    ("source", "passes"),
    [
        (f"def test_it(): pytest.skip({next(iter(ALLOWED))!r})", True),
        ("def test_it(): pytest.skip('flaky')", False),
        ("@pytest.mark.xfail\ndef test_it(): assert False", False),
        ("pytest.importorskip('absent')", False),
    ],
)
def test_only_a_listed_skip_passes(run, source, passes):
    result = run(f"import pytest\n{source}")
    assert (result.returncode == 0) == passes == ("does not list" not in result.stdout)
