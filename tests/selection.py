"""Which cases of which tests a run takes, on this machine and at this depth."""

import itertools
import random

import pytest
import torch

import numguard
from numguard._torch import versions
from tests.mock_gpu.journal import IS_MOCK

ISAS = ["baseline", "avx2", "avx512"]
BACKENDS = ["reference", *ISAS, "portable", "wide", "emulated", "cuda"]
BEST_ISA = numguard.build_info()["cpu_isa"]
HAS_GPU = torch.cuda.is_available()


def pytest_addoption(parser):
    add = parser.addoption
    add("--all", action="store_true", help="run every case on every back end")
    add("--all-models", action="store_true", help="trace every model, not a sample")
    add("--backend", action="append", choices=BACKENDS, help="run only tests of these")
    add("--cases", type=int, help="run at most this many of each test's cases")
    add("--require-gpu", action="store_true", help="fail without a GPU")
    add(
        "--without-emulator",
        action="store_true",
        help="of the CPU's back ends run only the best, and build nothing",
    )


def pytest_configure(config):
    if config.getoption("require_gpu") and not HAS_GPU:
        raise pytest.UsageError("--require-gpu, but torch sees no GPU")


def pytest_report_header(config):
    return f"torch {torch.__version__}, back ends: {' '.join(backends(config))}"


def backends(config):
    """Those that this run has."""
    found = ["reference", *numguard.build_info()["cpu_isas"]]
    found += ["wide"] * config.getoption("all") + ["portable", "emulated"]
    if config.getoption("without_emulator"):
        found = [BEST_ISA]
    found += ["cuda"] * HAS_GPU
    return [each for each in found if each in (config.getoption("backend") or BACKENDS)]


def parameters_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def backend_of(item):
    if "cuda_device" in item.fixturenames:
        return "cuda"
    return "emulated" if "gpu" in item.fixturenames else parameters_of(item).get("backend")


def can_run(item, present):
    backend, marked = backend_of(item), item.get_closest_marker
    if backend is None:
        return not item.config.getoption("backend")
    if any(backend in mark.args for mark in item.iter_markers("not_on")):
        return False
    if backend == "cuda" and (marked("hardware") if IS_MOCK else "mock_gpu" in item.fixturenames):
        return False
    return backend in present


def is_in_short_run(item):
    """A rule is one source for all instruction sets, so the lesser ones run only what differs."""
    backend = backend_of(item)
    if backend in {*ISAS, "portable"} - {BEST_ISA} and not item.get_closest_marker("each_isa"):
        return False
    marks = item.iter_markers("exhaustive")
    return not any(backend in mark.kwargs.get("on", [backend]) for mark in marks)


def thinned(items, choose):
    """Keeps `choose(cases)` of each test on each back end. They come in a seeded order."""
    tests, kept = {}, set()
    for item in items:
        tests.setdefault(f"{item.nodeid.partition('[')[0]} {backend_of(item)}", []).append(item)
    for name, cases in tests.items():
        random.Random(name).shuffle(cases)
        kept.update(choose(cases))
    return [item for item in items if item in kept]


def gets_every_case(item):
    """The best instruction set does, and one stand-in for a GPU: the one that is made for it."""
    tests_a_kernel = item.path.parent.name == "ops" or item.path.stem == "test_fused_step"
    stand_in = "emulated" if tests_a_kernel else "cuda"
    return parameters_of(item).get("backend") in (None, BEST_ISA, stand_in, not IS_MOCK and "cuda")


def short_share(cases):
    marked = cases[0].get_closest_marker
    if mark := marked("sample"):
        cases = cases[: mark.args[0]]
    if not gets_every_case(cases[0]):
        return itertools.islice(covering(cases), None if marked("each_isa") else 4)
    return covering(cases) if marked("each_value_once") else cases


def covering(cases):
    """Few cases, in which each parameter still takes each of its values."""
    left = {item: {(name, id(x)) for name, x in parameters_of(item).items()} for item in cases}
    while any(left.values()):
        yield (best := max(left, key=lambda item: len(left[item])))
        left = {item: values - left[best] for item, values in left.items()}


def pytest_collection_modifyitems(config, items):
    present = backends(config)
    kept = [item for item in items if can_run(item, present)]
    if not config.getoption("all"):
        kept = thinned(list(filter(is_in_short_run, kept)), short_share)
    if most := config.getoption("cases"):
        kept = thinned(kept, lambda cases: cases[:most])
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept
    for item in items:
        if (mark := item.get_closest_marker("torch_from")) and mark.args > versions.VERSION:
            item.add_marker(pytest.mark.skip("uses what this torch does not have"))
