"""When an op waits for a GPU, and what a CUDA graph can therefore capture."""

import numpy as np
import pytest
import torch

import numguard as ng
from tests.mock_gpu.journal import no_wait
from tests.ops.catalogue import CATALOGUE, faulty, healthy
from tests.ops.support import NAN, kernel_log
from tests.ops.test_transforms import batched, dual, loss_of

# Building a map waits, to refuse duplicates.
NO_WAIT = [name for name, entry in CATALOGUE.items() if not entry.waits and name != "coordinates"]


@pytest.mark.parametrize("name", NO_WAIT)
def test_repairing_never_waits(cuda_device, name):
    entry, x = CATALOGUE[name], faulty(device=cuda_device).requires_grad_()
    with no_wait():
        entry.call(x, on_bad=entry.repair).sum().backward()
    assert ng.events()


@pytest.mark.parametrize("name", NO_WAIT)
def test_raising_waits_once_in_each_pass_at_most(mock_gpu, name):
    x = healthy(device="cuda").requires_grad_()
    with mock_gpu() as forward:
        value = CATALOGUE[name].call(x, on_bad="raise")
    with mock_gpu() as backward:
        value.sum().backward()
    assert forward.waits == 1 and backward.waits <= 1


@pytest.mark.parametrize("name", NO_WAIT)
def test_a_transform_never_waits(cuda_device, name):
    entry, x = CATALOGUE[name], healthy(device=cuda_device)
    transforms = [lambda f: torch.func.grad(loss_of(f)), batched] + [dual] * (name != "grid_sample")
    with no_wait():
        for transform in transforms:
            transform(lambda x: entry.call(x, on_bad=entry.repair))(x)


WITH_A_NUMBER = {
    "div": ng.safe_div,
    "floor": lambda a, b: ng.safe_div(a, b, rounding_mode="floor"),
    "trunc": lambda a, b: ng.safe_div(a, b, rounding_mode="trunc", overflow="saturate"),
    "pow": ng.safe_pow,
    "atan2": ng.safe_atan2,
}


@pytest.mark.parametrize("number", [3, 0.0, torch.tensor(2.5)], ids=["int", "zero", "tensor"])
@pytest.mark.parametrize("name", WITH_A_NUMBER)
def test_a_number_on_either_side_never_waits(cuda_device, name, number):
    op, on_host = WITH_A_NUMBER[name], torch.tensor([0, 7, 2])

    def results(x):
        found = []
        for call in (lambda x: op(x, number), lambda x: op(number, x)):
            found += [call(x), call(x.float()), torch.func.grad(loss_of(call))(x.double())]
        return found

    x = on_host.to(cuda_device)
    with no_wait():
        found = results(x)
    torch.testing.assert_close(found, results(on_host), check_device=False)


@pytest.mark.parametrize("name", ["svd", "eigh", "cholesky"])
@pytest.mark.parametrize("gradient", [False, True])
def test_a_large_factorisation_waits_as_torchs_does_and_once_to_find_ties(mock_gpu, name, gradient):
    waits = []
    for call in (getattr(ng, f"safe_{name}"), getattr(torch.linalg, name)):
        x = (torch.arange(1.0, 6).diag() + 0.1).cuda().requires_grad_(gradient)
        with mock_gpu() as journal:
            value = call(x)[0]
            if gradient:
                value.sum().backward()
        waits.append(journal.waits)
    assert 1 <= waits[0] <= waits[1] + (gradient and name != "cholesky")


def test_checks_lookups_and_host_cameras_never_wait(cuda_device):
    x, flag = faulty(device=cuda_device), torch.zeros(1, device=cuda_device)
    parameter, coords = torch.nn.Parameter(x.clone()), torch.arange(6, device=cuda_device)[:, None]
    parameter.grad, table = healthy(device=cuda_device), ng.CoordinateMap(coords)
    with no_wait():
        report = ng.check_finite_({"x": x}, on_bad="report", found_inf=flag, inv_scale=flag + 1)
        finite = ng.all_finite([x])
        ng.clip_grad_norm_(parameter, 1.0)
        table.gather(x, coords + 1, "fill")
        ng.safe_project(x, (500, 500), (320, 240))
    assert (report.ok, finite.item(), flag.item()) == (False, False, 1)


@pytest.mark.parametrize("value", [0.5, NAN])
@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_a_check_of_what_is_on_the_host_never_waits(cuda_device, kind, value):
    state = {"step": kind(value), "exp_avg": healthy(device=cuda_device)}
    flag = torch.zeros(1, device=cuda_device)
    with no_wait():
        report = ng.check_finite_(state, on_bad="report", found_inf=flag)
        finite = ng.all_finite(state)
    assert [report.ok, bool(finite), flag.item() == 0] == [value == 0.5] * 3


def test_cameras_and_indices_on_the_host_never_wait_and_may_change_at_once(cuda_device):
    x, poses = healthy(device=cuda_device), torch.eye(4).repeat(2000, 1, 1)
    pinned, index = torch.eye(3).pin_memory(), torch.tensor([5, 0])
    with no_wait():
        one, many = ng.safe_project(x, pinned), ng.safe_project(x[None], pose=poses)
        rows = ng.safe_index(x, index, on_bad="fill")
    pinned.zero_(), poses.zero_()
    assert torch.equal(rows, x[index])
    torch.testing.assert_close(many, one.expand_as(many))
    torch.testing.assert_close(one, ng.safe_project(x))


def test_one_camera_on_the_host_travels_with_the_launch(mock_gpu):
    points, (matrix, pose) = torch.rand(100, 3) + 1, (torch.eye(n, device="cpu") for n in (3, 4))
    with mock_gpu() as journal, kernel_log() as log:
        value = ng.safe_project(points, matrix, pose=pose, keep_depth=False)
    assert (journal.work, journal.waits, log[-1]) == (["numguard"], 0, "linear points")
    torch.testing.assert_close(value, points[:, :2] / points[:, 2:])


def test_a_graph_refuses_a_camera_on_the_host_but_takes_numbers(cuda_device):
    points = healthy(device=cuda_device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        value = ng.safe_project(points, (500, 500), (320, 240))
        with pytest.raises(RuntimeError, match="would not see a change to the camera matrix"):
            ng.safe_project(points, torch.eye(3))
    graph.replay()
    assert torch.equal(value, ng.safe_project(points, (500, 500), (320, 240)))


@pytest.mark.parametrize("name", NO_WAIT)
def test_a_graph_replays_on_new_data_and_counts(cuda_device, name):
    entry, x, bad = CATALOGUE[name], healthy(device=cuda_device), faulty(device=cuda_device)
    expected, counted = entry.call(bad, on_bad=entry.repair), ng.events(reset=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        value, finite = entry.call(x, on_bad=entry.repair), ng.all_finite([x] * 100)
    x.copy_(bad)
    for _ in range(2):
        graph.replay()
        torch.testing.assert_close(value, expected)
        assert not finite and ng.events(reset=True) == counted


@pytest.mark.parametrize(
    "name", [*NO_WAIT, "large_cholesky", "large_svd", "large_eigh", "check_finite_"]
)
def test_raising_cannot_be_captured(cuda_device, name):
    call = CATALOGUE[name].call if name in CATALOGUE else ng.check_finite_
    x = healthy(device=cuda_device)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        with pytest.raises(RuntimeError, match="cannot capture"):
            call(x, on_bad="raise")
        x.add_(1)


def test_a_graph_defers_a_fault(cuda_device):
    table, index = healthy(device=cuda_device), torch.zeros(3, dtype=torch.long, device=cuda_device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ng.safe_index_select(table, 0, index, on_bad="defer")
        ng.check_finite_({"table": table}, on_bad="defer")
    for spoil, error, words in [
        (lambda: table[1].fill_(torch.inf), ng.NonFiniteError, "table"),
        (lambda: index[2].fill_(6), ng.IndexOutOfBoundsError, r"index 6 at position \[2\]"),
    ]:
        ng.raise_deferred()
        spoil(), graph.replay()
        with pytest.raises(error, match=words):
            ng.raise_deferred()


def test_an_outer_transform_may_follow_a_number_on_the_host(cuda_device):
    def slope(number):
        return torch.func.grad(lambda x: ng.safe_div(x, number).sum())(x).sum()

    x, number = torch.ones(3, device=cuda_device), torch.tensor(2.0)
    assert torch.func.grad(slope)(number) == -0.75
    assert torch.func.vjp(slope, number)[1](x[0]) == (-0.75,)


@pytest.mark.parametrize("whole", [True, False])
def test_an_image_size_on_the_gpu_is_refused_for_what_it_is(cuda_device, whole):
    points, size = healthy(device=cuda_device), torch.tensor([640, 480], device=cuda_device)
    with no_wait(), pytest.raises(ValueError, match=r"image_size is on a GPU.*\.tolist\(\)"):
        ng.safe_project(points, image_size=size if whole else (640, size[1]))


def test_numbers_and_arrays_stay_on_the_host_when_the_gpu_is_the_default(cuda_device):
    x, array = healthy(device=cuda_device), np.float32([2, NAN])
    with cuda_device, no_wait():
        results = [ng.all_finite({"x": x, "rate": NAN}), ng.all_finite([])]
        ng.check_finite_(array, on_bad="fill")
        ng.clip_grad_norm_([], 1.0), ng.safe_div(x, 2.0), ng.safe_project(x, 500, (320, 240))
        powers = ng.safe_pow(np.arange(3), 2), ng.safe_pow(array, 2)
    assert results == [False, True] and [each.tolist() for each in powers] == [[0, 1, 4], [4, 0]]
