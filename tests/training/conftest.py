import pytest

import numguard
from numguard.training.guard import surroundings


@pytest.fixture(params=["reference", numguard.build_info()["cpu_isa"], "emulated", "cuda"])
def backend(request):
    """A step has three paths: plain ops, the extension on a CPU, and its kernels on a GPU."""
    return request.param


@pytest.fixture(autouse=True)
def advice_already_given(monkeypatch):
    """On a GPU it would come in whichever test is the first with a default optimizer."""
    monkeypatch.setattr(surroundings, "_advised", True)
