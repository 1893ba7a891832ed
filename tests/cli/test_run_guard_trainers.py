"""`numguard run --guard` around other libraries' loops and launchers."""

import socket

import pytest

HEADER = """\
import sys, torch
from torch import nn

torch.manual_seed(0)
rays = torch.randn(48, 3)
rays[13] = 0
net = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1))

def loss_of(batch):
    return net(batch / batch.norm(dim=1, keepdim=True)).square().mean()

def show():
    sys.stdout.write(f"{[each.tolist() for each in net.parameters()]}\\n")
"""
FIX = "train.py:10: div made NaN in the forward pass (step 2; sample 13)"


@pytest.fixture
def guarded(python, tmp_path):
    def launch(body, *launcher, ranks=1):
        (tmp_path / "train.py").write_text(HEADER + body)
        arguments = "-m", "numguard", "run", "--guard", *launcher, "train.py"
        # With pipes, which wait for a rank that outlives the first.
        result = python(*arguments, new=ranks > 1)
        assert result.returncode == 0 and FIX in result.stderr, result.stderr
        weights = [each for each in result.stdout.splitlines() if each.startswith("[[")]
        assert weights == weights[:1] * ranks and weights and "nan" not in weights[0]
        return [each for each in result.stderr.splitlines() if each.startswith("numguard")]

    return launch


def test_the_trainer_with_accumulation(guarded):

    body = """
from transformers import Trainer, TrainingArguments
class Model(nn.Module):
    def forward(self, x):
        return {"loss": loss_of(x)}
class InOrder(Trainer):
    def _get_train_sampler(self, *_):
        return range(len(rays))
(model := Model()).net = net
options = TrainingArguments(
    "out", per_device_train_batch_size=4, gradient_accumulation_steps=2, num_train_epochs=1,
    use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True,
)
InOrder(model, options, train_dataset=[{"x": each} for each in rays]).train(), show()
"""
    assert guarded(body)[-1].startswith("numguard: skipped 2 of 6 optimizer steps")


@pytest.mark.exhaustive
def test_lightnings_own_launcher_ends_with_one_report(guarded):

    body = """
import lightning, os, time
class Model(lightning.LightningModule):
    def training_step(self, batch):
        self.log("loss", loss := loss_of(batch), on_epoch=True, on_step=False, sync_dist=True)
        return loss
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
(model := Model()).net = net
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, logger=False,
    enable_checkpointing=False, enable_progress_bar=False, use_distributed_sampler=False,
)
sampler = range(int(os.environ.get("LOCAL_RANK", 0)), 48, 2)
trainer.fit(model, torch.utils.data.DataLoader(rays, 4, sampler=sampler))
assert trainer.callback_metrics["loss"].isfinite()
show(), sys.stdout.flush(), trainer.strategy.barrier()
first = os.getppid()
while trainer.global_rank and os.getppid() == first:  # it outlives the first
    time.sleep(0.01)
"""
    lines = guarded(body, ranks=2)
    assert len(lines) == 2 and "skipped 2 of 6 optimizer steps in 2 processes" in lines[1]


def test_torchrun(guarded):
    body = """
torch.distributed.init_process_group("gloo")
model, optimizer = nn.parallel.DistributedDataParallel(net), torch.optim.Adam(net.parameters())
sampler = range(torch.distributed.get_rank(), 48, 2)
net = model
for batch in torch.utils.data.DataLoader(rays, 4, sampler=sampler):
    optimizer.zero_grad(), loss_of(batch).backward(), optimizer.step()
show(), torch.distributed.barrier()
"""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    lines = guarded(body, "-m", "torch.distributed.run", "--nproc-per-node=2", *address, ranks=2)
    assert len(lines) == 2 and "skipped 2 of 6 optimizer steps in 2 processes" in lines[1]
