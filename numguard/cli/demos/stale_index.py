"""MinkowskiEngine's failure at a second sparse sum, as a script that is run unchanged."""

from __future__ import annotations

import os
import subprocess
import sys
import textwrap
from pathlib import Path

TITLE = '"device-side assert triggered": which index, and where?'

_SCRIPT = Path(__file__).parent / "scripts" / "add_twice.py"


def run() -> None:
    print("As with MinkowskiEngine, adding sparse tensors works once and fails the second time.")

    print(f"\npython {_SCRIPT.name}:")
    print(f"  {_errors_of().splitlines()[-1]}")
    print("  On a GPU the same line ends the CUDA context, and no value is shown.")

    print(f"\nnumguard run {_SCRIPT.name}:")
    report = _errors_of("-m", "numguard", "run").rpartition("\nnumguard.")[2]
    print(textwrap.indent(report.replace(f"{_SCRIPT.parent}{os.sep}", "").rstrip(), "  "))


def _errors_of(*launcher: str) -> str:
    command = [sys.executable, *launcher, str(_SCRIPT)]
    return subprocess.run(command, capture_output=True, text=True, check=False).stderr
