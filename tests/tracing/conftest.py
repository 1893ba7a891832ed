import pytest

import numguard


@pytest.fixture(params=["reference", numguard.build_info()["cpu_isa"], "emulated", "cuda"])
def backend(request):
    """The tracer has three paths: Python alone, the extension on a CPU, and the ring on a GPU."""
    return request.param


@pytest.fixture
def is_put_off(backend):
    """Whether scans are read later, as on a GPU."""
    return backend in ("emulated", "cuda")
