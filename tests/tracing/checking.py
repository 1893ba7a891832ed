"""A dispatch mode that does nothing but ask the rules, for their own tests."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from numguard.tracing.asserts import rule_for


class Stopped(BaseException):
    pass


class Checking(TorchDispatchMode):
    """Stops at the first violation. `calls` has each `(op, args, kwargs)` that had a rule."""

    def __init__(self):
        super().__init__()
        self.calls, self.violation = [], None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if rule := rule_for(op):
            self.calls.append((op, args, kwargs))
            self.violation = rule.violation(args, kwargs)
            if self.violation:
                raise Stopped
        return op(*args, **kwargs)


def checked(call, *args, whole=False):
    """The mode after the call. With `whole`, composite ops such as one_hot reach it as they are."""
    mode = Checking()
    try:
        with torch.inference_mode(whole), mode:
            call(*args)
    except Stopped:
        pass
    return mode


def ask(op, *args, **kwargs):
    """Without running the op."""
    return rule_for(op).violation(args, kwargs)


def raised_by(call, *args):
    try:
        call(*args)
    except Exception as error:
        return type(error)
    return None


@pytest.fixture
def as_on_hopper(monkeypatch):
    """The rules take CPU tensors for a GPU's."""
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
