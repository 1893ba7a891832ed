"""Finds the subcommand, which parses the rest of the line itself."""

from __future__ import annotations

import argparse
import sys

import numguard
from numguard.cli import check, demo, info, run
from numguard.cli.running import program

COMMANDS = {"demo": demo, "info": info, "run": run, "check": check}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="numguard", description=numguard.__doc__)
    parser.add_argument("--version", action="version", version=numguard.__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        commands.add_parser(name, help=module.SUMMARY)
    command = COMMANDS[parser.parse_args(argv[:1] or ["--help"]).command]
    try:
        return command.main(argv[1:])
    except KeyboardInterrupt:
        if command is run:  # the script's own traceback, as under plain Python
            raise
        return program.INTERRUPTED
