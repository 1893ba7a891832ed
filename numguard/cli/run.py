"""`numguard run`: an unchanged script under `trace`."""

from __future__ import annotations

import argparse
import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
import time
import types
from collections.abc import Callable

from numguard.tracing import Origin, Trace, terminal

SUMMARY = "run a script, and name the line behind the first NaN or inf that does harm"

# A launcher kills every rank when one exits, so a rank that only received the bad value lets the
# rank that made it report first.
_SECONDS_FOR_OTHER_RANKS = 10


class _Stop(SystemExit):
    """Unwinds the script past its `except Exception` clauses."""


def main(argv: list[str]) -> int:
    parser = _parser()
    own, target, arguments = _split(argv)
    as_module = parser.parse_args(own).as_module
    if target is None:
        parser.error("name a script, or a module after -m")
    try:
        program = _module(target, arguments) if as_module else _script(target, arguments)
    except OSError as error:
        print(f"numguard run: can't open file {target!r}: {error.strerror}", file=sys.stderr)
        return 2

    def stop(origin: Origin) -> None:
        if origin is traced.harm:
            _print(origin)
        raise _Stop(1)

    traced = Trace(None, stop)
    status = _exit_status(program, traced)
    if traced.harm is None:
        for origin in traced.swallowed:
            _print(origin, "a guard swallowed this value: ")
        return status
    if traced.harm.cause == "rank" and "TORCHELASTIC_RUN_ID" in os.environ:
        time.sleep(_SECONDS_FOR_OTHER_RANKS)
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="numguard run",
        usage="%(prog)s [-h] (script.py | -m module) [argument ...]",
        description=f"{SUMMARY.capitalize().replace('nan', 'NaN')}.",
        epilog="The exit status is 1 at the first harm, and otherwise the script's own. For "
        "several processes: torchrun --nproc-per-node 2 -m numguard run script.py",
    )
    parser.add_argument(
        "-m", dest="as_module", action="store_true", help="run a module, as `python -m` does"
    )
    return parser


def _split(argv: list[str]) -> tuple[list[str], str | None, list[str]]:
    """Our options, the target, and the rest untouched: argparse would drop a `--` from it."""
    for place, word in enumerate(argv):
        if word.startswith("-m") and len(word) > 2:
            return [*argv[:place], "-m"], word[2:], argv[place + 1 :]
        if not word.startswith("-") or argv[place - 1 : place] == ["--"]:
            return [each for each in argv[:place] if each != "--"], word, argv[place + 1 :]
    return argv, None, []


def _script(path: str, arguments: list[str]) -> Callable[[], None]:
    filename = os.path.abspath(path)
    if pkgutil.get_importer(filename) is not None:  # a folder or zip file with a __main__.py
        _become_main([path, *arguments], filename, always_on_path=True)
        return lambda: _run_as_main("__main__", set_argv=False)
    with open(path, "rb") as file:
        source = file.read()
    namespace = _become_main([path, *arguments], os.path.dirname(os.path.realpath(path)))
    loader = importlib.machinery.SourceFileLoader("__main__", filename)
    namespace.update(__file__=filename, __cached__=None, __loader__=loader)
    # The script must not inherit this file's `from __future__` import.
    return lambda: exec(compile(source, filename, "exec", dont_inherit=True), namespace)


def _module(name: str, arguments: list[str]) -> Callable[[], None]:
    _become_main(["-m", *arguments], os.getcwd())
    return lambda: _run_as_main(name, set_argv=True)


def _run_as_main(name: str, *, set_argv: bool) -> None:
    # What the interpreter itself calls. `run_module` would take `__main__` away again before
    # threads and exit handlers have finished with it.
    runpy._run_module_as_main(name, set_argv)  # type: ignore[attr-defined]


def _become_main(
    argv: list[str], folder: str, *, always_on_path: bool = False
) -> dict[str, object]:
    """Set the interpreter up as it would be for the target. Returns the target's globals."""
    sys.argv = argv
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = folder
    elif always_on_path:
        sys.path.insert(0, folder)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module).update(__builtins__=builtins, __annotations__={})
    return vars(module)


def _exit_status(program: Callable[[], None], traced: Trace) -> int:
    try:
        with traced:
            program()
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except Exception as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0


def _print(origin: Origin, lead: str = "") -> None:
    rank = f" (rank {os.environ['RANK']})" if "RANK" in os.environ else ""
    text = origin.format(color=terminal.wants_color(sys.stderr))
    sys.stdout.flush()
    # One write, so that the reports of several ranks do not interleave.
    sys.stderr.write(f"\nnumguard{rank}: {lead}{text}\n")
    sys.stderr.flush()
