"""Following a run into the processes that it starts, and naming those that it cannot follow."""

from __future__ import annotations

import contextlib
import multiprocessing.process
import os
import re
import subprocess
import threading
import traceback
from collections.abc import Callable
from typing import Any

from numguard._torch import seams
from numguard.cli.running.process import Options, TracedProcess
from numguard.tracing import session
from numguard.tracing.capture.loaders import mailbox
from numguard.tracing.capture.recorder import drop_inherited
from numguard.tracing.record import stacks

_MAY_RUN_TORCH = re.compile(r"python[\d.]*|torchrun|accelerate|deepspeed|mpirun|srun|.*\.py")
_MOST_UNFOLLOWED = 3

current: TracedProcess
_starting = threading.local()  # `.process` is set while multiprocessing starts one
_seams = contextlib.ExitStack()


def begin(options: Options) -> TracedProcess:
    """Trace this process, and all that it starts from now on."""
    global current
    if "current" not in globals():
        if not options.fast:
            _seams.enter_context(session.traced_workers)
        _seams.enter_context(seams.wrapped(multiprocessing.process.BaseProcess, "start", _start))
        _seams.enter_context(seams.wrapped(subprocess.Popen, "_execute_child", _note_command))
        _seams.enter_context(seams.wrapped(os, "system", _note_command))
        _seams.enter_context(seams.wrapped(os, "fork", _fork))
    mailbox.folder = options.folder  # which goes even if this process is killed
    current = TracedProcess(options)
    current.begin()
    return current


class _Followed:
    """Stands for the `run` of a process, and travels with it however it is started."""

    def __init__(self, process: Any, options: Options) -> None:
        self._process, self._options = process, options

    def __call__(self) -> None:
        del self._process.run
        vars(_starting).clear()
        drop_inherited()
        begin(self._options).run(self._process.run)


def _start(run: Callable[[], Any], process: Any) -> Any:
    target = getattr(process, "_target", None)
    is_loader = (
        getattr(target, "func", None) is session.loader_worker or target is seams.worker_loop
    )
    if not is_loader and "run" not in vars(process):
        process.run = _Followed(process, current.options)
    _starting.process = process
    try:
        return run()
    finally:
        vars(_starting).clear()
        if isinstance(vars(process).get("run"), _Followed):
            del process.run


def _fork(run: Callable[[], int]) -> int:
    pid = run()
    if pid == 0 and not vars(_starting):
        begin(current.options)
    return pid


def _note_command(run: Callable[[], Any], *given: Any) -> Any:
    """Libraries start compilers and `git`, which are not worth a word."""
    command = given[1] if isinstance(given[0], subprocess.Popen) else given[0]
    listed = command if isinstance(command, (list, tuple)) else os.fsdecode(command).split()
    words = [os.path.basename(os.fsdecode(each)) for each in listed]
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    if any(each.startswith("torch._inductor") for each in callers):
        return run()
    walk = stacks.stack_here().whole
    is_own = bool(walk.user_frames) and walk.library_frame is None and not walk.callers
    if is_own or any(map(_MAY_RUN_TORCH.fullmatch, words[:3])):
        name = f"the process {' '.join(words[:2])!r}"
        if name not in current.unfollowed and len(current.unfollowed) < _MOST_UNFOLLOWED:
            current.unfollowed.append(name)
    return run()
