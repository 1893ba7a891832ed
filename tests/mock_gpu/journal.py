"""What the mock GPUs were asked to do."""

import contextlib
import ctypes
from typing import NamedTuple

import torch

IS_MOCK = hasattr(ctypes.CDLL(None), "mock_gpu_record")


class Entry(NamedTuple):
    gpu: int
    stream: int  # 0 is the default stream
    what: str  # an op's name, "numguard", "memset", "copy ..." or "wait ..."


class Journal(list):
    @property
    def waits(self):
        """A wait for a stream that has nothing new is free, and is not among them."""
        return sum(each.what.startswith("wait") for each in self)

    @property
    def work(self):
        return [each.what for each in self if not each.what.startswith("wait")]


@contextlib.contextmanager
def recording():
    """A `Journal` that holds every launch, copy and wait of the block, once it has ended."""
    record, journal = ctypes.CDLL(None).mock_gpu_record, Journal()
    record.restype = ctypes.c_char_p
    record(True)
    try:
        yield journal
    finally:
        for line in record(False).decode().splitlines():
            gpu, stream, what = line.split(" ", 2)
            journal.append(Entry(int(gpu), int(stream), what))


@contextlib.contextmanager
def no_wait():
    """Fails if the block waits. On hardware only torch's waits show, and on the mock ours too."""
    torch.ones(1, device="cuda")  # so that there is something to wait for
    torch.cuda.set_sync_debug_mode("error")
    try:
        with recording() if IS_MOCK else contextlib.nullcontext(Journal()) as journal:
            yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not journal.waits, journal
