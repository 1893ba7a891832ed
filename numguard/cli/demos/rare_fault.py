"""A fault that comes once in a thousand steps: the run survives it, and its line is named."""

from __future__ import annotations

import textwrap

from numguard.cli.demos.launching import output_of

TITLE = "One batch in a thousand ruins the run: survive it with no edit, and name the line"

_SCRIPT = "turn_rays.py"


def run() -> None:
    print("A network learns to turn directions. One of its 32,000 samples has a length of 0.")
    print(f"\npython {_SCRIPT}:\n  {output_of(_SCRIPT)[0]}")
    print(f"numguard run --guard {_SCRIPT}:")
    printed, errors = output_of(_SCRIPT, "-m", "numguard", "run", "--guard")
    print(textwrap.indent(printed + errors[errors.find("numguard: ") :].rstrip(), "  "))
