"""Process groups for tests. None is freed while its threads may still be at work.

torch 2.4 holds the GIL as it frees a gloo group and joins the group's threads. A thread that has
yet to drop the last collective's tensors needs the GIL for that, and so both wait for ever.
"""

import contextlib
import datetime
import importlib
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.launching import Launch, side_by_side

KEPT_UNTIL_EXIT = []


@contextlib.contextmanager
def one_rank(backend=None):
    """Makes this process the only rank of the default group."""
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    KEPT_UNTIL_EXIT.append(dist.group.WORLD)
    try:
        yield
    finally:
        dist.destroy_process_group()


def on_two_ranks(function, folder):
    """What `function()` returns in each of two gloo processes, which work in `folder`."""
    name = function.__module__, function.__name__
    side_by_side([Launch("-m", __name__, *name, rank, folder) for rank in range(2)])
    return [torch.load(folder / f"rank{rank}.pt", weights_only=True) for rank in range(2)]


def run_rank(module, name, rank, folder):
    function = getattr(importlib.import_module(module), name)
    os.chdir(folder)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", Path(folder, "rendezvous").as_uri(), timeout, 2, int(rank))
    torch.save(function(), f"rank{rank}.pt")
    dist.barrier()
    os._exit(0)  # Python's own exit would free the group


if __name__ == "__main__":
    run_rank(*sys.argv[1:])
