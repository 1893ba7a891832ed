import os
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def python(tmp_path):
    """Writes files into a new folder, and runs Python there."""

    def launch(*arguments, files=None):
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        environment.pop("FORCE_COLOR", None)
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
        )

    return launch


@pytest.fixture
def run_script(python):
    """`numguard run` on a script of this text."""

    def launch(source, *options):
        return python("-m", "numguard", "run", *options, "train.py", files={"train.py": source})

    return launch
