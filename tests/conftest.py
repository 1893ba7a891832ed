"""One contract for every back end: a test that takes `device` runs on each of them."""

import contextlib
import gc
import warnings

import pytest
import torch

import numguard
from numguard._core import deferred, gateway
from numguard.training.loops import protection
from tests.emulator.loading import emulated, on_cpu, using
from tests.mock_gpu.journal import recording
from tests.selection import BACKENDS, BEST_ISA, HAS_GPU, ISAS


@pytest.fixture
def cuda_device():
    """A real GPU, or the mock."""
    assert gateway.kernels.open(0)
    return torch.device("cuda", 0)


@pytest.fixture
def mock_gpu(cuda_device):
    """New tensors are made on the mock GPU. Gives `recording`."""
    with cuda_device:
        yield recording


@pytest.fixture(name="gpu")
def emulated_gpu():
    """The emulator's kernels, whose `meters` count what a GPU would have done."""
    with using(emulated()) as kernels:
        yield kernels


@pytest.fixture
def is_short(request):
    """False with `--all`, where a test takes all of its seeds or steps."""
    return not request.config.getoption("all")


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def device(backend, request):
    assert gateway.extension is not None, "the extension is not built: run `make build`"
    others = {"reference": lambda: None, "emulated": emulated}
    others |= dict.fromkeys(("portable", "wide"), lambda: on_cpu(backend))
    if backend in ISAS:
        gateway.extension.set_cpu_isa(backend)
    with using(others[backend]() if backend in others else gateway.kernels):
        yield request.getfixturevalue("cuda_device") if backend == "cuda" else torch.device("cpu")
    gateway.extension.set_cpu_isa(BEST_ISA)


@pytest.fixture
def on_device(device):
    """New tensors are made on the back end's device."""
    with device if device.type == "cuda" else contextlib.nullcontext():
        yield device


@pytest.fixture(autouse=True, scope="module")
def nothing_left_of_another_file():
    """A dropped guard, in a cycle with its optimizer, hooks backward until it is collected.

    What is then alive is frozen, or each search for a leak would walk all of transformers too.
    """
    if protection._guards:
        gc.unfreeze()
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_state():
    # `torch.manual_seed` formats the whole stack for each kind of device that is not yet open.
    (torch if HAS_GPU else torch.default_generator).manual_seed(0)
    yield
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", numguard.NumguardWarning)
        numguard.events(reset=True)
    deferred.take()
