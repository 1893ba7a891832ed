import contextlib
import linecache
import math

import pytest
import torch

from numguard import NonFiniteError, trace

INF, NAN = math.inf, math.nan


def kind():
    """Of the device on which the test makes its tensors."""
    return torch.get_default_device().type


def source_line(place):
    return linecache.getline(place.filename, place.lineno)


def ops_on(origin):
    return [step.op for step in origin.path]


@contextlib.contextmanager
def blames(op, phase="forward", model=None, **options):
    """The block must do harm, whose origin is `op` on the line that ends in `# origin`."""
    with pytest.raises(NonFiniteError) as caught, trace(model, **options) as traced:
        yield traced
    origin = caught.value.origin
    assert origin is traced.harm
    assert (origin.op, origin.phase) == (op, phase), str(origin)
    assert source_line(origin).rstrip().endswith("# origin"), str(origin)


def raw_write(target, compute):
    """As an extension's kernel does."""
    with torch._C._DisableTorchDispatch():
        target.copy_(compute())
    return target


def leaf(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


class DirtyMemory(torch.utils._python_dispatch.TorchDispatchMode):
    """Every allocation holds NaN, as it may on any day. Enter it before the trace."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if "empty" in func.__name__ and result.is_floating_point():
            result.fill_(NAN)
        return result
