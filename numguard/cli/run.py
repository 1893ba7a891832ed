"""`numguard run`: an unchanged script under `trace`, or behind a guard."""

from __future__ import annotations

import argparse
import atexit
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from numguard.cli.running import children, closing, guarded, program
from numguard.cli.running.process import STOP_SIGNAL, Options, Stop, outcomes_of_children
from numguard.tracing.capture.recorder import DEFAULT_MEMORY_LIMIT
from numguard.tracing.harm.findings import Ignored
from numguard.training.replay.watch import checked_options
from numguard.training.unasked.every_optimizer import Settings

SUMMARY = "run a script, and name the line behind a NaN, inf or bad index; or keep it alive"

_TAKING_A_VALUE = ("--ignore", "--start", "--json", "--memory-limit", "--dump", "--rewind")
_ONLY_TRACED = "fast", "keep_going", "start", "outputs", "memory_limit"
_ONLY_GUARDED = "dump", "rewind"


def main(argv: list[str]) -> int:
    parser = _parser()
    own, target, arguments = _split(argv)
    given = parser.parse_args(own)
    if target is None:
        parser.error("name a script, or a module after -m")
    if given.fast and given.start:
        parser.error("--fast finds the step by itself, so it takes no --start")
    for name in _ONLY_TRACED if given.guard else _ONLY_GUARDED:
        if getattr(given, name) != parser.get_default(name):
            option = f"--{name.replace('_', '-')}"
            parser.error(f"{option} {'does not go with' if given.guard else 'needs'} --guard")
    if given.rewind == 0:
        parser.error("--rewind is a number of steps above 0, such as 100")
    try:
        Ignored(given.ignore)
        json_path = given.json and _writable(given.json)
        dump = checked_options(given.dump, 0)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    try:
        script = (program.module if given.as_module else program.script)(target, arguments)
    except OSError as error:
        print(f"numguard run: can't open file {target!r}: {error.strerror}", file=sys.stderr)
        return 2
    if given.guard:
        return guarded.run(script, Settings(dump, given.rewind, tuple(given.ignore)), json_path)
    folder = Path(tempfile.mkdtemp(prefix="numguard-run-"))
    settings = given.keep_going, tuple(given.ignore), given.start, given.outputs
    options = Options(folder, os.getpid(), *settings, given.memory_limit * 2**20, given.fast)
    run = _Run(options, json_path)
    # After the script's threads and its own exit handlers, so that the closing line is the last.
    atexit.register(run.conclude)
    signal.signal(STOP_SIGNAL, run.stop_if_a_child_has)
    first = children.begin(options)
    run.status = program.exit_status(lambda: first.run(script))
    if os.getpid() != first.pid:  # a child of `os.fork`, which has a trace of its own
        children.current.run(lambda: None)
    if children.current.outcome().is_bad:
        run.status = run.status or 1
    return run.status


class _Run:
    """The first process's view of the whole."""

    def __init__(self, options: Options, json_path: Path | None) -> None:
        self.options, self._json_path = options, json_path
        self.status: int | None = None  # once the script has ended

    def stop_if_a_child_has(self, *_: object) -> None:
        if os.getpid() != self.options.first_pid or not self._end_children_if_stopped():
            return
        if self.status is None and not children.current.is_stopping:
            children.current.is_stopping = True
            raise Stop

    def conclude(self) -> None:
        if os.getpid() != self.options.first_pid:
            return
        self._end_children_if_stopped()
        for child in multiprocessing.active_children() if self.status is not None else ():
            if not child.daemon:
                child.join()
        signal.signal(STOP_SIGNAL, signal.SIG_IGN)
        outcomes = [children.current.outcome(), *outcomes_of_children(self.options.folder)]
        shutil.rmtree(self.options.folder, ignore_errors=True)
        whole = closing.together(outcomes)
        processes = 1 + sum(each.ops > 0 for each in outcomes[1:])
        harmful = {each.line for each in whole.harms}
        whole.escapes = [each for each in whole.escapes if each.line not in harmful]
        for origin in whole.escapes:
            closing.report(origin, "this value escaped: ")
        for origin in whole.swallowed if not whole.harms else ():
            closing.report(origin, "a guard swallowed this value: ")
        status = program.INTERRUPTED if self.status is None else self.status or int(whole.is_bad)
        if self._json_path is not None:
            try:
                closing.write_json(self._json_path, whole, processes, status)
            except OSError as error:
                whole.unseen.append(f"could not write {self._json_path}: {error.strerror}")
                status = status or 2
        closing.say(closing.closing_line(whole, processes))
        if self.status is not None and status != self.status:
            atexit.unregister(self.conclude)
            atexit._run_exitfuncs()
            os._exit(status)  # an exit handler has no other way to change the status

    def _end_children_if_stopped(self) -> bool:
        """A daemon is left to its owner: a pool hangs if a worker dies holding its lock."""
        outcomes = outcomes_of_children(self.options.folder)
        is_stopped = children.current.is_stopping or any(each.stops_the_run for each in outcomes)
        for child in multiprocessing.active_children() if is_stopped else ():
            if not child.daemon:
                child.terminate()
        return is_stopped


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="numguard run",
        usage="%(prog)s [option ...] (script.py | -m module) [argument ...]",
        description=f"{SUMMARY.capitalize().replace('nan', 'NaN')}.",
        epilog="The exit status is the script's own, but 1 in place of 0 if there was harm and no "
        "--guard. For several processes: torchrun --nproc-per-node 2 -m numguard run script.py",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-m", dest="as_module", action="store_true", help="run a module, as `python -m` does")
    add(
        "--fast", action="store_true", help="run untraced, and trace a replay of the first bad step"
    )
    add("--guard", action="store_true", help="run untraced, skip each bad step, and train on")
    add("--dump", metavar="FOLDER", help="with --guard: save each bad step that is looked into")
    add(
        "--rewind",
        type=_count,
        metavar="STEPS",
        help="with --guard: in place of giving up, go back at least this many good steps",
    )
    add("--keep-going", action="store_true", help="report each line that does harm, and run on")
    add(
        "--ignore",
        action="append",
        default=[],
        metavar="PATTERN",
        help="excuse the values made in a module or at file.py:LINE; with --guard, a buffer or "
        "parameter that may be non-finite; * is a wildcard",
    )
    add(
        "--start",
        type=_count,
        default=0,
        metavar="STEP",
        help="run this many optimizer steps untraced first",
    )
    add("--outputs", action="store_true", help="a value that leaves torch, as by item(), is harm")
    add("--json", metavar="FILE", help="also write the findings to this file")
    add(
        "--memory-limit",
        type=_count,
        default=DEFAULT_MEMORY_LIMIT // 2**20,
        metavar="MIB",
        help="how much to spend on the operands of ops (default: %(default)s)",
    )
    return parser


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number from 0, not {text!r}")
    return int(text)


def _writable(name: str) -> Path:
    """Checked now and not after hours of running, and safe from the script's `chdir`."""
    path = Path(name).absolute()
    if int(os.environ.get("RANK") or 0) > 0 and "TORCHELASTIC_RUN_ID" in os.environ:
        path = path.with_suffix(f".rank{os.environ['RANK']}{path.suffix}")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"--json: cannot write a file at {name!r}")
    if not path.parent.is_dir():
        raise ValueError(f"--json: {str(path.parent)!r} is not a folder")
    return path


def _split(argv: list[str]) -> tuple[list[str], str | None, list[str]]:
    """Our options, the target, and the rest untouched: argparse would drop a `--` from it."""
    for place, word in enumerate(argv):
        previous = argv[place - 1] if place else ""
        if previous in _TAKING_A_VALUE:
            continue
        if word.startswith("-m") and len(word) > 2:
            return [*argv[:place], "-m"], word[2:], argv[place + 1 :]
        if not word.startswith("-") or previous == "--":
            return [each for each in argv[:place] if each != "--"], word, argv[place + 1 :]
    return argv, None, []
