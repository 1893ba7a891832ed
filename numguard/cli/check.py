"""`numguard check FILE...`"""

from __future__ import annotations

import argparse
import functools
import json
import os
import sys
from collections.abc import Iterable
from typing import TextIO

from numguard._trees import NamePatterns
from numguard.checkpoints import FileReport, check_file, text
from numguard.checkpoints.findings import EXIT_CODES
from numguard.checkpoints.folder_check import FolderCheck
from numguard.checkpoints.runs import Checkpoint
from numguard.checkpoints.text import Progress

SUMMARY = "scan checkpoints for NaN, infinities and optimizer state that does not fit"

_MOST_LINES = 30


def main(argv: list[str]) -> int:
    options = _parse(argv)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    command = _Command(options)
    for path in dict.fromkeys(options.paths):
        command.check(path)
    reports = command.reports
    exit_code = max(EXIT_CODES[report.status] for report in reports)
    if options.json:
        document = {"exit_code": exit_code, "files": [each.to_json() for each in reports]}
        if command.folders:
            document["folders"] = [each.report.to_json() for each in command.folders.values()]
        _print([json.dumps(document, indent=2)], sys.stdout)
        return exit_code
    _print(text.passed_over_lines(reports), sys.stdout)
    if len(reports) > 1 and any(report.error is None for report in reports):
        _print([text.summary_line(reports)], sys.stdout)
    for run in (each.report for each in command.folders.values() if each.is_run):
        _print(text.newest_lines(run), sys.stdout)
    return exit_code


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="numguard check",
        description=f"{SUMMARY[0].upper()}{SUMMARY[1:]}. No code from a file is ever run.",
        epilog="Exit code: 0 read and clean, 1 faults, 2 missing or unreadable; the highest wins.",
    )
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="FILE",
        help="a torch, Lightning, safetensors, NumPy or PLY file, or a folder of checkpoints",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON document instead")
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="PATTERN",
        help="make a note of faults whose name matches, such as 'history.*'; may be repeated",
    )
    parser.add_argument("--all", action="store_true", help="list every file, fault and note")
    parser.add_argument("--no-progress", action="store_true", help="do not show progress")
    # With options and files intermixed, argparse loses what follows `--`.
    end = argv.index("--") if "--" in argv else len(argv)
    options = parser.parse_intermixed_args(argv[:end])
    options.paths += argv[end + 1 :]
    if not options.paths:
        parser.error("the following arguments are required: FILE")
    return options


class _Command:
    """Prints as it goes, since a folder can take minutes."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.reports: list[FileReport] = []
        self._options = options
        self._progress = Progress(sys.stderr)
        ignore = NamePatterns(options.ignore)
        self.folders = {
            path: FolderCheck(path, ignore) for path in options.paths if os.path.isdir(path)
        }
        files: list[str] = []
        for path in options.paths:
            folder = self.folders.get(path)
            files += [each.path for each in folder.targets] if folder else [path]
        self._numbers = {path: number for number, path in enumerate(dict.fromkeys(files), 1)}

    def check(self, path: str) -> None:
        if folder := self.folders.get(path):
            for checkpoint in folder.each_checkpoint(self._update):
                self._show_checkpoint(checkpoint, folder.is_run and not self._options.all)
            self.reports += folder.report.files
            return
        update = functools.partial(self._update, path)
        self.reports.append(check_file(path, ignore=self._options.ignore, progress=update))
        self._show(self.reports[-1])

    def _update(self, path: str, done: int, total: int) -> None:
        if not self._options.no_progress:
            self._progress.update(path, self._numbers[path], len(self._numbers), done, total)

    def _show_checkpoint(self, checkpoint: Checkpoint, in_short: bool) -> None:
        for report in checkpoint.files:
            if not in_short or report.status == "unreadable":
                self._show(report)
        self._progress.clear()
        is_dull = checkpoint.status == "skipped" or (
            checkpoint.status == "clean" and checkpoint.is_data
        )
        if (in_short or checkpoint.status == "unfinished") and not (is_dull or self._options.json):
            _print(text.checkpoint_lines(checkpoint), sys.stdout)

    def _show(self, report: FileReport) -> None:
        self._progress.clear()
        if self._options.json or report.status == "skipped":
            return
        if report.error is None:
            most = None if self._options.all else _MOST_LINES
            _print(text.report_lines(report, most), sys.stdout)
        if report.status in ("unreadable", "incomplete"):
            _print([text.error_line(report)], sys.stderr)


def _print(lines: Iterable[str], stream: TextIO) -> None:
    try:
        stream.writelines(f"{line}\n" for line in lines)
        stream.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough; the exit code must still be the verdict.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
