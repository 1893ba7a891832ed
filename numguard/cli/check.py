"""`numguard check FILE...`"""

from __future__ import annotations

import argparse
import functools
import json
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from numguard.checkpoints import FileReport, check_file, text
from numguard.checkpoints.findings import EXIT_CODES
from numguard.checkpoints.folders import find_targets
from numguard.checkpoints.progress import Progress

SUMMARY = "scan checkpoints for NaN, infinities and optimizer state that does not fit"

_MOST_LINES = 30


def main(argv: list[str]) -> int:
    options = _parser().parse_intermixed_args(argv)
    reports = []
    for report in _check_paths(options):
        reports.append(report)
        if not options.json:
            _print_report(report, None if options.all else _MOST_LINES)
    exit_code = max(EXIT_CODES[report.status] for report in reports)
    if options.json:
        files = [report.to_json() for report in reports]
        _print(json.dumps({"exit_code": exit_code, "files": files}, indent=2), sys.stdout)
    elif len(reports) > 1 and any(report.error is None for report in reports):
        _print(text.summary_line(reports), sys.stdout)
    return exit_code


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="numguard check",
        description=f"{SUMMARY[0].upper()}{SUMMARY[1:]}. No code from a file is ever run.",
        epilog="Exit code: 0 clean, 1 faults, 2 unreadable; the highest of all files.",
    )
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="FILE",
        help="a torch, Lightning, safetensors or NumPy file, or a folder of them",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON document instead")
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="PATTERN",
        help="make a note of faults whose name matches, such as 'history.*'; may be repeated",
    )
    parser.add_argument(
        "--all", action="store_true", help=f"list more than {_MOST_LINES} faults or notes a file"
    )
    parser.add_argument("--no-progress", action="store_true", help="do not show progress")
    return parser


def _check_paths(options: argparse.Namespace) -> Iterator[FileReport]:
    groups = {path: find_targets(path) for path in options.paths}
    files = sum(map(len, groups.values()))
    progress = Progress(sys.stderr)
    number = 0
    for path, targets in groups.items():
        found_checkpoint = False
        for target in targets:
            number += 1
            if target.error is not None:
                report = FileReport(target.path, error=target.error, foreign=True)
            else:
                update = functools.partial(progress.update, target.path, number, files)
                report = check_file(
                    target.path,
                    ignore=options.ignore,
                    progress=None if options.no_progress else update,
                )
                progress.clear()
            report.skipped = report.foreign and not target.must_be_checkpoint
            found_checkpoint |= not report.skipped
            yield report
        if not found_checkpoint:
            yield FileReport(path, error="there is no checkpoint in this folder")


def _print_report(report: FileReport, most: int | None) -> None:
    if report.status == "unreadable":
        _print(text.error_line(report), sys.stderr)
    elif report.status != "skipped":
        _print("\n".join(text.report_lines(report, most)), sys.stdout)


def _print(lines: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    try:
        print(lines.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough; the exit code must still be the verdict.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
