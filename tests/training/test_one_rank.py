"""The guard in a process group of one rank, which is all that NCCL allows on one GPU."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import numguard
from numguard.training.guard.verdict import reachable_device
from tests.groups import one_rank
from tests.training.runs import assert_identical, guarded_step, make_model, plain_step, snapshot


def assert_a_poisoned_run_equals_the_clean_one(backend, device, fused):
    with one_rank(backend):
        clean, poisoned = (DistributedDataParallel(make_model().to(device)) for _ in range(2))
        plain, guarded = (torch.optim.Adam(x.parameters(), fused=fused) for x in (clean, poisoned))
        guard = numguard.StepGuard(poisoned, guarded, check_loss=True)
        for index, poison in enumerate(["input", "gradient", "loss"]):
            plain_step(clean, plain, index)
            guarded_step(guard, index)
            guarded_step(guard, 99, poison)
        assert guard.skipped_steps == 3
        assert_identical(snapshot(poisoned, guarded), snapshot(clean, plain))


@pytest.mark.parametrize("fused", [False, True])
def test_gloo(fused):
    assert_a_poisoned_run_equals_the_clean_one("gloo", torch.device("cpu"), fused)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.hardware("the mock has no NCCL")
def test_nccl(cuda_device, fused):
    assert_a_poisoned_run_equals_the_clean_one("nccl", cuda_device, fused)


@pytest.mark.parametrize(
    ("name", "preferred", "expected"),
    [
        ("nccl", "cpu", "cuda"),
        ("cuda:nccl", "cpu", "cuda"),
        ("nccl", "cuda:1", "cuda:1"),
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
        ("cpu:gloo", "cuda:1", "cpu"),
    ],
)
def test_the_verdict_lies_where_the_back_end_reaches(name, preferred, expected):
    backends = str(dist.BackendConfig(name))
    assert reachable_device(torch.device(preferred), backends) == torch.device(expected)


def test_a_group_without_a_named_back_end_still_lists_its_devices():
    with one_rank():
        device = reachable_device(torch.device("cpu"), dist.get_backend_config())
        dist.all_reduce(total := torch.ones(1, device=device))
        assert total.item() == 1
