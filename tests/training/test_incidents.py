"""An incident's file is whole or absent, and replays in another process."""

import collections
import dataclasses
import io
import signal
import textwrap
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import numguard
from numguard.checkpoints import check_file
from numguard.training.replay import incident as incident_files
from numguard.training.replay.storing import loaded, stored
from tests import launching
from tests.training.runs import assert_identical, guarded_step, make_guard, make_model

FIXTURE = Path(__file__).parent / "fixtures" / "incident_1.pt"
HEADER = """
import os, signal, sys
import numpy as np, torch, numguard
from torch import nn

torch.manual_seed(len(sys.argv))
model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
rng = np.random.default_rng(len(sys.argv))

def loss_of(batch):
    noise = float(np.random.rand() + rng.random())
    outputs = model(batch["points"])
    print(noise, outputs.sum().item(), model[1].running_mean.sum().item(), file=log)
    return (outputs / torch.from_numpy(batch["depth"])).mean()  # origin

def train():
    guard = numguard.StepGuard(model, torch.optim.Adam(model.parameters()))
    depths = [np.float32([step != 5]) for step in range(8)]
    batches = ({"points": torch.rand(6, 4), "depth": depth} for depth in depths)
    losses = []
    for batch in guard.watch(batches, dump="incidents"):
        losses.append(loss_of(batch))
        losses[-1].backward()
        if len(losses) == 2:
            guard.step(losses)
            model.zero_grad()
            losses = []

log = sys.stdout
"""


def python(folder, body, *arguments):
    (folder / "script.py").write_text(HEADER + textwrap.dedent(body))
    return launching.python("script.py", *arguments, cwd=folder)


def test_a_dump_replays_in_a_new_process(tmp_path):
    first = python(tmp_path, "train()")
    (path,) = (tmp_path / "incidents").iterdir()
    assert path.name == "incident-step-000003.pt" and str(path) in first.stderr
    body = """
        with numguard.trace(model, raise_on_harm=False) as traced:
            for batch in numguard.load_incident(sys.argv[1]).replay(model, rng=rng):
                loss_of(batch).backward()
        print(traced.harm.op, traced.harm.lineno)
    """
    second = python(tmp_path, body, str(path))
    *drawn, found = second.stdout.splitlines()
    assert drawn == first.stdout.splitlines()[4:6], second.stderr
    incident = numguard.load_incident(path)
    assert found == f"div {incident.origin['lineno']}" and "# origin" in str(incident.origin)
    assert torch.load(path, weights_only=True)["numguard_format"] == 1


@pytest.mark.parametrize("now", ["cuda:0", "cuda:1", "cpu"])
def test_a_replay_gives_what_was_on_a_gpu_on_the_models_device(cuda_device, tmp_path, now):
    now = torch.device(now if torch.cuda.device_count() > 1 or now == "cpu" else "cuda:0")
    model = nn.Linear(3, 1).to(cuda_device)
    guard = numguard.StepGuard(model, torch.optim.SGD(model.parameters()))
    points = torch.zeros(2, 3, device=cuda_device, requires_grad=True)
    rays = collections.namedtuple("Rays", "points")(points)
    item = {"views": [types.SimpleNamespace(rays=rays)], "lengths": torch.tensor([2])}
    for _ in guard.watch([item], dump=tmp_path):
        (loss := model(points / points).sum()).backward()
        guard.step(loss)
    saved = numguard.load_incident(guard.incidents[0].path)
    (batch,) = saved.replay(nn.Linear(3, 1).to(now))
    again = batch["views"][0].rays.points
    assert (again.device, again.is_leaf, again.requires_grad) == (now, True, True)
    assert batch["lengths"].is_cpu and saved.batches[0]["views"][0].rays.points.is_cpu
    assert check_file(saved.path).tensors > 3


def test_a_process_killed_while_it_writes_leaves_no_half_file(tmp_path):
    body = """
        def dying(contents, file):
            file.write(b"half"), file.flush()
            os.kill(os.getpid(), signal.SIGKILL)
        torch.save = dying
        train()
    """
    assert python(tmp_path, body).returncode == -signal.SIGKILL
    assert [each.name[0] for each in (tmp_path / "incidents").iterdir()] == ["."]  # the draft


def poisoned_run(folder, guard=None):
    guard = guard or make_guard()
    for depth in guard.watch([1.0, 0.0, 1.0], dump=folder):
        guard.model.zero_grad()
        loss = (guard.model(torch.rand(6, 5)) / depth).mean()
        loss.backward()
        guard.step(loss)
    return guard


def test_a_full_disk_is_reported_and_the_run_goes_on(tmp_path, monkeypatch, caplog):
    def failing(contents, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", failing)
    guard = poisoned_run(tmp_path)
    assert guard.steps == 3 and guard.incidents[0].path is None and not list(tmp_path.iterdir())
    assert "No space left" in caplog.text and "div made" in caplog.text


def test_a_disk_that_fills_up_inside_torch_save_is_named(tmp_path, monkeypatch, caplog):
    class Small(io.BytesIO):
        def write(self, data):
            if self.tell() + len(data) > 4000:
                raise OSError(28, "No space left on device")
            return super().write(data)

    monkeypatch.setattr(incident_files, "written_whole", lambda path: Small())
    assert poisoned_run(tmp_path).incidents[0].path is None
    assert "No space left on device" in caplog.text


def test_a_second_run_overwrites_nothing(tmp_path):
    paths = [poisoned_run(tmp_path / "new" / "folder").incidents[0].path for _ in range(2)]
    assert [each.name for each in paths] == ["incident-step-000002.pt", "incident-step-000002-2.pt"]


@pytest.mark.usefixtures("on_device")
def test_restore_fills_a_wrapped_model_or_changes_nothing(tmp_path):
    def build():
        model = make_model(seed=len(models))
        model.register_buffer("ids", torch.full((1,), len(models)).expand(3), persistent=False)
        models.append(model)
        return model

    models = []
    guard = numguard.StepGuard(build(), torch.optim.SGD(models[0].parameters(), 0.0))
    incident = numguard.load_incident(poisoned_run(tmp_path, guard).incidents[0].path)
    incident.restore(nn.ModuleDict({"module": build()}))
    assert_identical(list(models[1].parameters()), list(models[0].parameters()))
    assert models[1].ids.tolist() == [0] * 3 and models[1][1].num_batches_tracked == 1
    misfit = build()
    misfit[3] = nn.Linear(8, 3)
    before = misfit[0].weight.clone()
    with pytest.raises(ValueError, match=r"does not fit.*3\.weight, 3\.bias"):
        incident.restore(misfit)
    with pytest.raises(ValueError, match="no generator called rng"):
        incident.restore(models[1], rng=np.random.default_rng())
    assert torch.equal(misfit[0].weight, before)


def test_a_skip_keeps_the_buffers_that_an_incident_has_restored(tmp_path):
    guard = make_guard()
    incident = numguard.load_incident(poisoned_run(tmp_path, guard).incidents[0].path)
    incident.restore(guard.model)
    assert guarded_step(guard, 0, "input").skipped
    assert guard.model[1].num_batches_tracked == 1


@dataclasses.dataclass
class Camera:
    pose: np.ndarray
    image: object


def test_any_batch_is_stored_as_plain_data(tmp_path):
    rays = collections.namedtuple("Rays", "origins near")(torch.arange(9.0)[::4], np.float16(2))
    pose = np.arange(6, dtype=">f8").reshape(2, 3).T
    batch = collections.OrderedDict(rays=rays, camera=Camera(pose, object()), names=np.array(["é"]))
    batch["loop"] = [batch["names"][:0], np.array([None])]
    torch.save(stored(batch), tmp_path / "batch.pt")
    back = loaded(torch.load(tmp_path / "batch.pt", weights_only=True))
    assert back["rays"].origins.tolist() == [0, 4, 8] and repr(back["rays"].near) == repr(rays.near)
    assert np.array_equal(back["camera"].pose, pose) and back["camera"].pose.dtype == pose.dtype
    assert back["camera"].image == "<object, which could not be stored>"
    assert back["names"].tolist() == ["é"] and back["loop"][0].shape == (0,)


def test_an_incident_of_format_1_opens():
    incident = numguard.load_incident(FIXTURE)
    assert (incident.step, incident.cause, incident.reproduced) == (2, "loss", True)
    assert incident.batches == [0.0] and incident.origin["op"] == "div"
    assert "loss" in incident.report and str(incident.origin).startswith("div made")
    incident.restore(model := make_model(seed=9))
    assert model[1].num_batches_tracked == 1
    assert torch.rand(()).item() == pytest.approx(0.74965751)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda path: path.write_bytes(FIXTURE.read_bytes()[:2000]), ValueError, "cut short"),
        (lambda path: path.write_bytes(b""), ValueError, "cut short"),
        (lambda path: path.write_text("version https://git-lfs"), ValueError, "not an incident"),
        (lambda path: torch.save(nn.Linear(1, 1), path), ValueError, "not an incident"),
        (lambda path: torch.save({"step": 1}, path), ValueError, "a torch file, but not"),
        (
            lambda path: torch.save({**torch.load(FIXTURE), "numguard_format": 2}, path),
            ValueError,
            "Upgrade numguard",
        ),
        (Path.mkdir, IsADirectoryError, "Its incidents: none"),
        (Path.exists, FileNotFoundError, r"incident\.pt"),
    ],
)
def test_other_files_are_refused_with_the_cause(tmp_path, spoil, error, message):
    spoil(tmp_path / "incident.pt")
    with pytest.raises(error, match=message):
        numguard.load_incident(tmp_path / "incident.pt")
