"""MinkowskiEngine's failure at a second sparse sum, as a script that is run unchanged."""

from __future__ import annotations

import textwrap

from numguard.cli.demos.launching import output_of

TITLE = '"device-side assert triggered": which index, and where?'

_SCRIPT = "add_twice.py"


def run() -> None:
    print("As with MinkowskiEngine, adding sparse tensors works once and fails the second time.")

    print(f"\npython {_SCRIPT}:")
    print(f"  {output_of(_SCRIPT)[1].splitlines()[-1]}")
    print("  On a GPU the same line ends the CUDA context, and no value is shown.")

    print(f"\nnumguard run {_SCRIPT}:")
    report = output_of(_SCRIPT, "-m", "numguard", "run")[1].rpartition("\nnumguard.")[2]
    print(textwrap.indent(report.rstrip(), "  "))
