"""What holds for every op: the modes, the ledger, `strict`, threads and processes."""

import concurrent.futures
import os
import pickle
import subprocess
import sys
import warnings

import pytest
import torch

import numguard as ng
from numguard import ledger
from tests.ops.catalogue import CATALOGUE, each_op, faulty, healthy


@each_op
def test_a_healthy_call_is_the_plain_op_and_no_event(device, name):
    entry, x = CATALOGUE[name], healthy(device=device).requires_grad_()
    ours, plain = entry.call(x, on_bad="raise"), entry.plain(x)
    torch.testing.assert_close(ours, plain)
    incoming = torch.randn_like(plain)
    torch.testing.assert_close(
        torch.autograd.grad(ours, x, incoming), torch.autograd.grad(plain, x, incoming)
    )
    assert ng.events() == {}


@each_op
def test_every_mode_is_heard(device, name):
    entry, x = CATALOGUE[name], faulty(device=device)
    with pytest.raises(ng.NumguardError, match=r"^mine: (.|\n)*\b2\b") as caught:
        entry.call(x, on_bad="raise", name="mine")
    assert vars(pickle.loads(pickle.dumps(caught.value))).keys() == vars(caught.value).keys()
    with ng.strict(), pytest.raises(type(caught.value)):
        entry.call(x, on_bad=entry.repair)
    with ledger.muted():
        entry.call(x, on_bad="raise")
    assert ng.events() == {}
    repaired = entry.call(x, on_bad=entry.repair, name="mine")
    counted = ng.events(reset=True)
    assert repaired.isfinite().all() and [label for label, _ in counted] == ["mine"]
    with pytest.warns(ng.NumguardWarning) as heard:
        torch.testing.assert_close(entry.call(x, on_bad="warn", name="mine"), repaired)
    assert [str(each.message) for each in heard] == [str(caught.value)] and ng.events() == counted
    assert "numguard" not in heard[0].filename.split(os.sep)[-3:-1]


def test_a_swallowed_nan_warns_once_for_each_op(device):
    x = faulty(device=device)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        for _ in range(3):
            ng.safe_sqrt(x), ng.safe_log(x), ng.safe_div(healthy(device=device), 0)
            counted = ng.events()
    # A GPU's ledger is read in the order in which this process first used each label.
    assert sorted(str(each.message).split()[0] for each in heard) == ["safe_log", "safe_sqrt"]
    assert counted == {
        ("safe_sqrt", "nonfinite_input"): 3,
        ("safe_log", "nonfinite_input"): 3,
        ("safe_div", "zero_denominator"): 54,
    }


def test_threads_keep_their_own_strictness_and_lose_no_count(device):
    def work(worker):
        x = faulty(7000 if worker == 0 else 6, device)
        for entry in CATALOGUE.values():
            if worker % 2:
                with ng.strict(), pytest.raises(ng.NumguardError):
                    entry.call(x, on_bad=entry.repair)
            else:
                entry.call(x.clone().requires_grad_(), on_bad=entry.repair).sum().backward()

    for worker in (0, 2, 4):
        work(worker)
    expected = ng.events(reset=True)
    with concurrent.futures.ThreadPoolExecutor(5) as pool:
        list(pool.map(work, range(5)))
    assert ng.events() == expected


def test_a_tensor_subclass_gets_the_right_answer():
    class Tagged(torch.Tensor):
        pass

    x = healthy()
    for entry in CATALOGUE.values():
        torch.testing.assert_close(
            entry.call(x.as_subclass(Tagged)).as_subclass(torch.Tensor), entry.plain(x)
        )


def python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )


def test_switches_in_the_environment():
    code = "import numguard as ng; print(ng.build_info()['cpu_isa']); ng.safe_div(1, 0)"
    result = python(code, NUMGUARD_STRICT="1", NUMGUARD_CPU_ISA="baseline")
    assert result.stdout == "baseline\n" and "NonFiniteError" in result.stderr


def test_without_the_extension_it_warns_once_and_works():
    code = """
import sys; sys.modules['numguard._C'] = None
import numguard as ng
print(ng.build_info()['native'], ng.safe_div(1, 0).item(), ng.safe_sqrt(4).item())"""
    result = python(code)
    assert result.stdout == "False 0.0 2.0\n" and result.stderr.count("To rebuild") == 1


def test_counts_left_on_a_device_without_kernels_are_collected():
    policy, counts = ledger.Policy("safe_div", "mine", "fill"), torch.tensor([0, 2] + [0] * 7)
    ledger.record_later(policy, counts)
    ledger.record_later(policy, counts)
    assert ng.events() == ng.events() == {("mine", "zero_denominator"): 4}
