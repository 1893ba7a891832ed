import subprocess
import sys
import textwrap

import pytest

from tests import launching


@pytest.fixture
def python(tmp_path):
    """Writes files into a new folder, and runs Python there: forked, unless it must be `new`."""

    def launch(*arguments, files=None, new=False):
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        if not new:
            return launching.python(*arguments, cwd=tmp_path)
        options = {"cwd": tmp_path, "env": launching.ENVIRONMENT, "timeout": 300}
        return subprocess.run(
            [sys.executable, *arguments], capture_output=True, text=True, **options
        )

    return launch


@pytest.fixture
def run_script(python):
    """`numguard run` on a script of this text."""

    def launch(source, *options):
        return python("-m", "numguard", "run", *options, "train.py", files={"train.py": source})

    return launch
