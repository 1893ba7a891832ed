"""One process of `numguard run --guard`, and what it tells the first.

The settings travel in the environment, so they reach a child however it was started. Each child
keeps its `Tally` in a file of the run's folder.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import json
import multiprocessing
import multiprocessing.util
import os
import pickle
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from numguard.cli.running import closing, guard_report, program
from numguard.training.unasked.every_optimizer import EveryOptimizer, Settings
from numguard.training.unasked.tally import Tally

_VARIABLE = "NUMGUARD_GUARDED_RUN"
_STARTUP = str(Path(__file__).with_name("startup"))

_current: _Process | None = None


class _Process:
    def __init__(self, settings: Settings, folder: Path, is_first: bool) -> None:
        self.folder, self.is_first = folder, is_first
        self._will_leave_tally = self._has_left_tally = False
        self.guards = EveryOptimizer(settings, self._leave_tally)
        os.register_at_fork(after_in_child=self._begin_in_fork)

    def _begin_in_fork(self) -> None:
        self.is_first = self._will_leave_tally = self._has_left_tally = False
        self.guards.start_new_tally()

    def _leave_tally(self) -> None:
        if self.is_first:
            return
        if not self._will_leave_tally:
            self._will_leave_tally = True
            # Unlike `atexit`, this also runs in a process of `multiprocessing`.
            multiprocessing.util.Finalize(None, self._end_child, exitpriority=0)
        with contextlib.suppress(OSError):  # the run is over, or the disk is full
            tally = dataclasses.replace(self.guards.tally, _unread={})
            closing.write_whole(self.folder / f"{os.getpid()}.done", pickle.dumps(tally))
            self._has_left_tally = True

    def _end_child(self) -> None:
        tally = self.guards.finish()
        self._leave_tally()
        # A rank that Lightning has started outlives the first, which has spoken for it by then.
        is_spoken_for = self.folder.is_dir() or (self._has_left_tally and tally.rank)
        if not is_spoken_for:  # as for a job that a scheduler has started elsewhere
            for text in guard_report.texts_of([tally]):
                closing.say(text)


def run(script: Callable[[], None], settings: Settings, json_path: Path | None) -> int:
    """Returns the script's exit status."""
    global _current
    folder = Path(tempfile.mkdtemp(prefix="numguard-run-"))
    dump = settings.dump and str(settings.dump)
    os.environ[_VARIABLE] = json.dumps([str(folder), dump, settings.rewind, settings.ignore])
    paths = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([_STARTUP, *paths]))
    _current = first = _Process(settings, folder, is_first=True)
    status = program.INTERRUPTED

    def conclude() -> None:
        if first.is_first:
            _conclude(first, status, json_path)

    atexit.register(conclude)  # after the script's threads and its own exit handlers
    closing.explain_crashes("--guard")
    status = program.exit_status(script)
    return status


def begin_in_child() -> bool:
    """Returns whether it has begun just now."""
    global _current
    if _current is not None or _VARIABLE not in os.environ:
        return False
    folder, dump, rewind, ignore = json.loads(os.environ[_VARIABLE])
    settings = Settings(dump and Path(dump), rewind, tuple(ignore))
    _current = _Process(settings, Path(folder), is_first=False)
    return True


def _conclude(first: _Process, status: int, json_path: Path | None) -> None:
    for child in multiprocessing.active_children() if status != program.INTERRUPTED else ():
        if not child.daemon:
            child.join()
    files = sorted(first.folder.glob("*.done"))
    tallies: list[Tally] = [first.guards.finish(), *(pickle.loads(x.read_bytes()) for x in files)]
    shutil.rmtree(first.folder, ignore_errors=True)
    texts = guard_report.texts_of(tallies)
    if json_path is not None:
        try:
            closing.write_report(json_path, guard_report.json_of(tallies, status))
        except OSError as error:
            texts[-1] += f"; could not write {json_path}: {error.strerror}"
    for text in texts:
        closing.say(text)
