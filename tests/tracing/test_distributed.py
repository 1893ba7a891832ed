"""Two gloo ranks on loopback run every scenario once, and the tests read their findings."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from numguard import trace
from tests.groups import on_two_ranks


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.register_buffer("mask", torch.full((4, 4), -torch.inf).triu(1))

    def forward(self, x, scale):
        roots = (self.fc(x).exp() * scale).sqrt()
        return (roots + self.mask).softmax(-1)[:, 0].sum()


def findings(wrap, scale, scaler=None):
    torch.manual_seed(0)
    model = wrap(Network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with trace(model, scaler=scaler, raise_on_harm=False) as traced:
        for step in range(3):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16, enabled=scaler is not None):
                loss = model(torch.rand(4, 4), scale if step == 2 else 1.0)
            if scaler is None:
                loss.backward()
                optimizer.step()
            else:
                scaler.scale(loss * 1000.0 ** dist.get_rank()).backward()
                scaler.step(optimizer)
                scaler.update()
    harm = traced.harm
    return harm and [harm.phase, harm.cause, harm.op, "gradient" in harm.harm]


def run_scenarios():
    wraps = {
        "ddp": nn.parallel.DistributedDataParallel,
        "ddp_views": lambda m: nn.parallel.DistributedDataParallel(m, gradient_as_bucket_view=True),
    }
    if torch.__version__ >= "2.7":  # before, FSDP2 does not run on the CPU
        from torch.distributed.fsdp import fully_shard

        wraps["fsdp"] = lambda m: fully_shard(m, mesh=dist.init_device_mesh("cpu", (2,)))
    results = {}
    for name, wrap in wraps.items():
        results[name] = findings(wrap, 1.0), findings(wrap, 1.0 - dist.get_rank())
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**12)
    results["scaled"] = findings(wraps["ddp"], 1.0, scaler), scaler.get_scale()
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_two_ranks(run_scenarios, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(
    "wrapper", ["ddp", "ddp_views", pytest.param("fsdp", marks=pytest.mark.torch_from(2, 7))]
)
def test_each_rank_says_where_its_bad_gradient_came_from(ranks, wrapper):
    (healthy_0, faulty_0), (healthy_1, faulty_1) = (rank[wrapper] for rank in ranks)
    assert healthy_0 is None and healthy_1 is None
    assert faulty_0[:2] == ["input", "rank"] and "reduce" in faulty_0[2]
    assert faulty_1 == ["backward", "singular", "sqrt", True]


def test_another_ranks_overflow_is_no_harm(ranks):
    for harm, scale in (rank["scaled"] for rank in ranks):
        assert harm is None and scale < 2.0**12
