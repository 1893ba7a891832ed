"""Running one of the demos' scripts, as a user would."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

_FOLDER = Path(__file__).parent / "scripts"


def output_of(script: str, *launcher: str) -> tuple[str, str]:
    """Its standard output and error, without the folder's path."""
    command = [sys.executable, *launcher, str(_FOLDER / script)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    printed, errors = (x.replace(f"{_FOLDER}{os.sep}", "") for x in (result.stdout, result.stderr))
    return printed, errors
