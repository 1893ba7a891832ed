"""One contract for every back end: a test that takes `device` runs on each of them."""

import warnings

import pytest
import torch

import numguard
from numguard._core import deferred, gateway
from tests.emulator import build as emulator

CPU = torch.device("cpu")
ISAS = ["baseline", "avx2", "avx512"]
# "wide" is the portable CPU code at 16 lanes, from the emulator's build.
BACKENDS = ["reference", *ISAS, "wide", "emulated", "cuda"]


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")
    parser.addoption("--backend", action="append", choices=BACKENDS, help="run only tests of these")


def pytest_collection_modifyitems(config, items):
    def backend_of(item):
        if "cuda_device" in item.fixturenames:
            return "cuda"
        return item.callspec.params.get("backend") if hasattr(item, "callspec") else None

    if chosen := config.getoption("backend"):
        items[:] = [item for item in items if backend_of(item) in chosen]


def gpu(config):
    if not torch.cuda.is_available():
        (pytest.fail if config.getoption("require_gpu") else pytest.skip)("needs a GPU")
    device = torch.device("cuda", 0)
    assert gateway.kernels.open(0)
    return device


@pytest.fixture
def cuda_device(request):
    return gpu(request.config)


@pytest.fixture(name="gpu")
def emulated_gpu():
    """The emulator's kernels, whose `meters` count what a GPU would have done."""
    with emulator.using(emulator.emulated(), as_gpu=True) as kernels:
        yield kernels


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def device(backend, request):
    assert gateway.extension is not None, "the extension is not built: run `make build`"
    default_isa, kernels = gateway.extension.cpu_isa(), gateway.kernels
    if backend in ISAS:
        if backend not in gateway.extension.cpu_isas():
            pytest.skip(f"this CPU has no {backend}")
        gateway.extension.set_cpu_isa(backend)
    elif backend != "cuda":
        kernels = None if backend == "reference" else emulator.emulated()
    with emulator.using(kernels, as_gpu=backend == "emulated"):
        yield gpu(request.config) if backend == "cuda" else CPU
    gateway.extension.set_cpu_isa(default_isa)


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    yield
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", numguard.NumguardWarning)
        numguard.events(reset=True)
    deferred.take()
