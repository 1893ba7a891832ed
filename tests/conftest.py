"""One contract for every back end: a test that takes `device` runs on each of them."""

import contextlib
import gc
import random
import traceback
import warnings

import pytest
import torch

import numguard
from numguard._core import deferred, gateway
from numguard._torch import versions
from numguard.training import protection
from tests.emulator import build as emulator

CPU = torch.device("cpu")
ISAS = ["baseline", "avx2", "avx512"]
# "wide" is the portable CPU code at 16 lanes, from the emulator's build.
BACKENDS = ["reference", *ISAS, "wide", "emulated", "cuda"]


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")
    parser.addoption("--all-models", action="store_true", help="trace every model, not a sample")
    parser.addoption("--backend", action="append", choices=BACKENDS, help="run only tests of these")
    parser.addoption("--cases", type=int, help="run at most this many of each test's cases")
    parser.addoption(
        "--without-emulator",
        action="store_true",
        help="of the CPU's back ends run only the best, and build no emulator",
    )


def pytest_configure(config):
    emulator.is_wanted = not config.getoption("without_emulator")


def pytest_collection_modifyitems(config, items):
    def backend_of(item):
        if "cuda_device" in item.fixturenames:
            return "cuda"
        return item.callspec.params.get("backend") if hasattr(item, "callspec") else None

    for item in items:
        if (mark := item.get_closest_marker("torch_from")) and mark.args > versions.VERSION:
            item.add_marker(pytest.mark.skip("uses what this torch does not have"))
    if not emulator.is_wanted:
        kept = (None, numguard.build_info()["cpu_isa"], "cuda")
        items[:] = [item for item in items if backend_of(item) in kept]
    if chosen := config.getoption("backend"):
        items[:] = [item for item in items if backend_of(item) in chosen]
    if most := config.getoption("cases"):
        tests = {}
        for item in items:
            tests.setdefault((item.nodeid.partition("[")[0], backend_of(item)), []).append(item)
        sample = set()
        for (name, _), cases in tests.items():
            sample.update(random.Random(name).sample(cases, min(most, len(cases))))
        items[:] = [item for item in items if item in sample]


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


@pytest.fixture
def on_device(device):
    """New tensors are made on the back end's device."""
    with device if device.type == "cuda" else contextlib.nullcontext():
        torch.manual_seed(0)
        yield device


@pytest.fixture(autouse=True, scope="module")
def no_guard_of_another_file():
    """A dropped guard, in a cycle with its optimizer, hooks backward until it is collected."""
    if protection._guards:
        gc.collect()


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    yield
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", numguard.NumguardWarning)
        numguard.events(reset=True)
    deferred.take()


# What an error says, and the first version of torch on which it does not.
TOO_OLD = {str(versions.lack(each, "")): each[1] for each in (versions.VMAP, versions.GRAPHS)}
TOO_OLD["one of the params is tuple"] = 2, 6  # an optimizer of `named_parameters()`
TOO_OLD["we now require users to upgrade torch"] = 2, 6  # transformers, when it resumes


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On an older torch, a test is skipped where it meets one of those errors."""
    try:
        return (yield)
    except Exception as error:
        said = "".join(traceback.format_exception(error))
        for words, version in TOO_OLD.items():
            if version > versions.VERSION and words in said:
                pytest.skip(words)
        raise
