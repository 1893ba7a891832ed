"""Runs Python as a child process, without paying for `import torch` each time.

A server imports the slow packages once, and forks for each launch. The fork takes on the folder,
arguments and output of the launch, runs the program as `__main__`, and exits as Python does. What
must begin in a new interpreter, such as a test of imports, calls `subprocess` itself.
"""

import atexit
import functools
import gc
import importlib
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import types
from multiprocessing.connection import Client, Listener
from pathlib import Path

ROOT = Path(__file__).parents[1]
PRELOADED = ("torch", "torch._dynamo", "numpy", "numguard")
ENVIRONMENT = {
    **{name: value for name, value in os.environ.items() if name != "FORCE_COLOR"},
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


class Launch:
    """`python *arguments`, begun. They are a script, or -m or -c, and the program's own."""

    def __init__(self, *arguments, cwd=ROOT, env=None, preload=()):
        self.arguments = [str(each) for each in arguments]
        self.output = tempfile.TemporaryDirectory()
        self.connection = Client(server(preload))
        self.connection.send((self.arguments, cwd, env or {}, self.output.name))
        self.group = self.connection.recv()

    def finish(self, timeout=300):
        with self.connection, self.output as folder:
            has_ended = self.connection.poll(timeout)
            if not has_ended:
                os.killpg(self.group, signal.SIGKILL)
            printed = [Path(folder, name).read_text() for name in ("1", "2")]
            if not has_ended:
                raise subprocess.TimeoutExpired(self.arguments, timeout, *printed)
            return subprocess.CompletedProcess(self.arguments, self.connection.recv(), *printed)


def python(*arguments, **options):
    """Runs it to its end, and gives what `subprocess.run` would."""
    return Launch(*arguments, **options).finish()


def side_by_side(launches):
    """The results of several that were begun together, such as ranks. All must succeed."""
    results = [each.finish() for each in launches]
    assert not any(each.returncode for each in results), "\n".join(each.stderr for each in results)
    return results


@functools.cache
def server(preload):
    """Starts one, and returns its address."""
    folder = tempfile.TemporaryDirectory()
    address = f"{folder.name}/socket"
    command = [sys.executable, __file__, address, *PRELOADED, *preload]
    process = subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE)
    atexit.register(lambda: (process.kill(), process.communicate(), folder.cleanup()))
    assert process.stdout.readline(), "the server did not start"
    return address


def serve(address, *packages):
    """Returns only in a fork, with the launch that it is to be."""
    for name in packages:
        importlib.import_module(name)
    gc.freeze()  # or each fork would go through all those objects as it exits
    listener = Listener(address)
    print("ready", flush=True)
    while True:
        with listener.accept() as connection:
            if os.fork():
                continue
            # This one waits for the program, which is its own child, and reports the status.
            os.setpgid(0, 0)
            launch = connection.recv()
            connection.send(os.getpid())
            if (program := os.fork()) == 0:
                return launch
            connection.send(os.waitstatus_to_exitcode(os.waitpid(program, 0)[1]))
            os._exit(0)


def become(arguments, cwd, env, output):
    """Sets the interpreter up as Python would, and returns a call that runs the program."""
    os.chdir(cwd)
    os.environ.update(env)
    for descriptor in (1, 2):
        with open(f"{output}/{descriptor}", "a") as file:
            os.dup2(file.fileno(), descriptor)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    first, *rest = arguments
    if first == "-m":
        sys.argv, sys.path[0] = [first, *rest[1:]], os.getcwd()
        return functools.partial(runpy._run_module_as_main, rest[0])
    if first == "-c":
        sys.argv, sys.path[0] = [first, *rest[1:]], ""
        return functools.partial(exec, rest[0], vars(main))
    path = main.__file__ = os.path.abspath(first)
    sys.argv, sys.path[0] = arguments, os.path.dirname(path)
    return functools.partial(exec, compile(Path(path).read_bytes(), path, "exec"), vars(main))


if __name__ == "__main__":
    become(*serve(*sys.argv[1:]))()
