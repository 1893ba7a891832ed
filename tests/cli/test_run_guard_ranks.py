"""`numguard run --guard` in ranks and other children. A hang is a timeout."""

import textwrap

import pytest
import torch

from tests.launching import Launch, side_by_side

HEADER = """\
import datetime, multiprocessing, os, subprocess, sys
import torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

def make():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))

def train(model, optimizer, is_poisoned, steps=8, scaler=None):
    rays = torch.randn(4 * steps, 3, generator=torch.Generator().manual_seed(int(is_poisoned)))
    rays[9] *= not is_poisoned
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for batch in torch.utils.data.DataLoader(rays, 4):
        optimizer.zero_grad()
        scaler.scale(model(batch / batch.norm(dim=1, keepdim=True)).square().mean()).backward()
        scaler.step(optimizer), scaler.update()

def alone(*_):
    train(model := make(), torch.optim.Adam(model.parameters()), True)
    assert all(each.isfinite().all() for each in model.state_dict().values())

class Averaging(torch.optim.SGD):
    def step(self):
        for each in self.param_groups[0]["params"]:
            dist.all_reduce(each.grad)
        super().step()

def as_rank(rank, work):
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{os.getcwd()}/meeting", timeout, 2, rank)
    model = work(rank)
    weights = [getattr(x, "full_tensor", x.detach)().tolist() for x in model.parameters()]
    print(weights, flush=True)
    dist.barrier()
"""
STARTS = {
    "fork": "multiprocessing.get_context('fork').Process(target=alone).start()",
    "spawn": "torch.multiprocessing.spawn(alone)",
    "a shell": """
        if sys.argv[1:]:
            alone()
        else:
            subprocess.run(f"{sys.executable} train.py child", shell=True, check=True)
    """,
}
WORKS = {
    "DDP": """
        model = DistributedDataParallel(make())
        train(model, torch.optim.Adam(model.parameters(), fused=True), rank == 1)
    """,
    "DDP with a scaler": """
        model, scaler = DistributedDataParallel(make()), torch.amp.GradScaler("cpu")
        train(model, torch.optim.SGD(model.parameters(), 0.1), rank == 1, scaler=scaler)
    """,
    "uneven inputs": """
        model = DistributedDataParallel(make())
        with model.join():
            train(model, torch.optim.Adam(model.parameters()), rank == 1, 6 + 3 * rank)
    """,
    "a probe on one rank": """
        model = DistributedDataParallel(make())
        train(model, optimizer := torch.optim.Adam(model.parameters()), rank == 1)
        if rank == 1:
            alone()
        train(model, optimizer, False)
    """,
    "an optimizer that sends its gradients": """
        train(model := make(), Averaging(model.parameters(), 0.1), rank == 1)
    """,
    "FSDP": """
        from torch.distributed.fsdp import fully_shard
        model = fully_shard(make(), mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
        train(model, torch.optim.Adam(model.parameters()), rank == 1)
    """,
}
each_work = pytest.mark.parametrize(
    "work", [each for each in WORKS if each != "FSDP" or torch.__version__ >= "2.7"]
)


def indented(body):
    return textwrap.indent(textwrap.dedent(body), "    ")


def two_ranks(folder, body, launchers):
    folder.mkdir(exist_ok=True)
    script = f"{HEADER}\ndef work(rank):{indented(body)}\n    return model\n"
    (folder / "train.py").write_text(script + "as_rank(int(sys.argv[1]), work)\n")
    return side_by_side(
        [Launch(*each, "train.py", rank, cwd=folder) for rank, each in enumerate(launchers)]
    )


GUARD = "-m", "numguard", "run", "--guard"


@pytest.mark.parametrize("start", STARTS)
def test_a_child_is_guarded_and_the_first_process_reports_it(run_script, start):
    result = run_script(
        f"{HEADER}\nif __name__ == '__main__':\n{indented(STARTS[start])}", "--guard"
    )
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert "div made NaN in the forward pass (step 3; sample 9)" in result.stderr
    assert result.stderr.splitlines()[-1].startswith("numguard: skipped 2 of 8 optimizer steps")


def test_a_child_that_does_not_train_is_left_as_it_is(python):
    child = "import sys; print('torch' in sys.modules, sys.marked, 'startup' in str(sys.path))"
    files = {
        "own/sitecustomize.py": "import sys; sys.marked = True",
        "train.py": f"""
            import os, subprocess, sys
            os.environ["PYTHONPATH"] += os.pathsep + "own"
            subprocess.run([sys.executable, "-c", {child!r}])
        """,
    }
    assert python(*GUARD, "train.py", files=files).stdout == "False True False\n"


@each_work
def test_a_fault_on_one_rank_leaves_all_with_the_same_sound_weights(tmp_path, work):
    first, second = two_ranks(tmp_path, WORKS[work], [GUARD] * 2)
    assert first.stdout == second.stdout and "nan" not in first.stdout
    assert "div made NaN in the forward pass (step" in second.stderr
    assert "div made" not in first.stderr and "--start" not in first.stderr


@each_work
@pytest.mark.sample(3)
def test_one_guarded_rank_waits_for_no_other(tmp_path, work):
    healthy = WORKS[work].replace("rank == 1", "False")
    expected, _ = two_ranks(tmp_path / "plain", healthy, [(), ()])
    first, _ = two_ranks(tmp_path / "guarded", healthy, [GUARD, ()])
    assert first.stdout == expected.stdout
    needs_all = work in ("FSDP", "an optimizer that sends its gradients")
    assert ("did not guard steps of" in first.stderr) == needs_all
