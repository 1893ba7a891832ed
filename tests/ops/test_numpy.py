import numpy as np
import pytest
import torch

import numguard as ng
from numguard._core.arrays import ForeignArray


def views(array):
    yield array
    yield np.broadcast_to(array, array.shape)  # read-only
    yield array[::-1, ::-1].copy()[::-1, ::-1]
    yield array.astype(array.dtype.newbyteorder())
    yield np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16])
def test_arrays_in_give_arrays_out(dtype):
    start = (np.random.default_rng(0).random((50, 3)) + 0.5).astype(dtype)
    index, wide = np.array([4, 0, 4])[::-1], start.astype(np.float64)
    for x in views(start):
        for ours, theirs in [
            (ng.safe_div(x, x[:, :1]), start / start[:, :1]),
            (ng.safe_div(0.1, x), 0.1 / start),
            (ng.safe_index(x, index), start[index]),
            (ng.safe_index_select(x, 1, index // 2), start[:, index // 2]),
        ]:
            np.testing.assert_array_equal(ours, theirs, strict=True)
        for ours, theirs in [
            (ng.safe_sqrt(x), np.sqrt(wide)),
            (ng.safe_pow(x, 1.5), wide**1.5),
            (ng.safe_norm(x), np.linalg.norm(wide, axis=1)),
            (ng.safe_softmax(x, 1), np.exp(wide) / np.exp(wide).sum(1, keepdims=True)),
            (
                ng.safe_project(x, np.array([3, 2])[::-1], (1, 1), keep_depth=False),
                wide[:, :2] / wide[:, 2:] * [2, 3] + 1,
            ),
        ]:
            assert type(ours) is np.ndarray and ours.dtype == dtype
            np.testing.assert_allclose(ours, theirs, rtol=4 * np.finfo(dtype).eps)
        assert ng.check_finite_(x) and ng.all_finite(x)


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (ng.safe_exp, [(3,)]),
        (ng.safe_logit, [(3,)]),
        (lambda x: ng.safe_logsumexp(x, 1), [(3,)]),
        (lambda x: ng.safe_var(x, 0), [(3,)]),
        (ng.safe_std, [(3,)]),
        (ng.safe_mean, [(3,)]),
        (lambda x, y: ng.safe_mean(x, 1, mask=y > 0.5), [(3,), (3,)]),
        (ng.safe_axis_angle_to_matrix, [(3,)]),
        (ng.safe_matrix_to_axis_angle, [(3, 3)]),
        (ng.safe_quaternion_to_matrix, [(4,)]),
        (ng.safe_matrix_to_quaternion, [(3, 3)]),
        (ng.safe_nearest_rotation, [(3, 3)]),
        (ng.safe_rotation_angle, [(4,), (4,)]),
        (lambda *x: ng.safe_unproject(*x, 2, (0, 0), distortion=[0.1] * 4), [(2,), (1,)]),
        (ng.safe_inv, [(3, 3)]),
        (ng.safe_solve, [(3, 3), (3,)]),
        (lambda x: ng.safe_svd(x).S, [(3, 2)]),
        (lambda x: ng.safe_svd(x).U, [(3, 3)]),
        (lambda x: ng.safe_eigh(x).eigenvalues, [(3, 3)]),
    ],
)
def test_an_array_gives_what_a_tensor_gives(op, shapes):
    tensors = [torch.rand(20, *shape, dtype=torch.float64) for shape in shapes]
    for arrays in zip(*(views(x.numpy()) for x in tensors), strict=True):
        ours = op(*arrays)
        assert isinstance(ours, (np.ndarray, np.generic))
        expected = op(*tensors).numpy()
        assert (ours.dtype, ours.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(ours, expected, rtol=1e-9, atol=1e-12)


def test_negative_strides_are_read_without_a_copy(monkeypatch):
    monkeypatch.delattr(ForeignArray, "materialize")
    x = np.arange(12.0).reshape(4, 3)[::-1]
    assert ng.safe_div(x, 2)[0, 0] == 4.5 and ng.safe_norm(x)[3] == 5**0.5
    assert ng.safe_project(x)[0, 0] == 9 / 11 and ng.safe_index(x, np.array([0]))[0, 0] == 9
    assert ng.check_finite_(x)


def test_writes_reach_the_array():
    for x in views(np.array([[1, np.nan], [np.inf, 2]])):
        if not x.flags.writeable:
            with pytest.raises(ValueError, match="read-only"):
                ng.safe_index_add_(x, 0, [0], np.ones((1, 2)))
            continue
        x[...] = [[1, np.nan], [np.inf, 2]]
        assert ng.check_finite_(x, on_bad="fill").bad[0].first_index == (0, 1)
        assert ng.safe_index_add_(x, 0, np.array([1]), np.ones((1, 2))) is x
        assert x.tolist() == [[1, 0], [1, 3]]


def test_promotion_is_numpys():
    arrays = [np.ones(2, dtype) for dtype in (np.int8, np.int64, np.float16, np.float32)]
    for a in arrays:
        assert ng.safe_sqrt(a).dtype == np.sqrt(a).dtype
        for b in [*arrays, 2, 0.5, np.float64(2), np.array(2, np.float32)]:
            assert ng.safe_div(a, b).dtype == (a / b).dtype
    assert ng.safe_project(np.array([1, 2, 4])).tolist() == [0.25, 0.5, 4]
    assert isinstance(ng.safe_div(arrays[3], torch.ones(2)), torch.Tensor)
    assert type(ng.safe_div(np.float32(1), 0)) is type(np.float32(1) / 2)


class Meshes(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        mesh = np.ones((100_000, 3), np.float32)
        mesh[4794, 2] = 1 - index
        return ng.safe_project(mesh, (2, 2), (1, 1), on_bad="raise")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_inside_a_forked_loader_worker():
    Meshes()[0]  # starts OpenMP's threads, which a child does not inherit
    batches = iter(
        torch.utils.data.DataLoader(
            Meshes(), num_workers=1, multiprocessing_context="fork", timeout=60
        )
    )
    assert next(batches)[0, 0].tolist() == [3, 3, 1]
    with pytest.raises(ng.NonFiniteError, match=r"first at \[4794\]"):
        next(batches)


def test_a_mask_is_never_dropped():
    masked = np.ma.array([1, np.nan], mask=[False, True])
    assert ng.check_finite_(masked)
    with pytest.raises(TypeError, match="masked"):
        ng.safe_div(masked, 2)


@pytest.mark.parametrize(
    ("call", "array"),
    [
        (lambda x, a: ng.safe_project(x, 500, (320, 240), pose=a), np.eye(3, 4) + 1),
        (lambda x, a: ng.safe_project(a, (x[0, 0], 2), (320, 240)), np.ones((2, 3))),
        (ng.safe_div, np.ones((3, 3))),
        (ng.safe_solve, np.ones((3, 3))),
        (ng.safe_index, np.array([0, 1])),
        (lambda x, a: ng.safe_index_add_(x * 1, 0, a, x[:2] ** 2), np.array([0, 1])),
        (lambda x, a: ng.safe_scatter_(x * 1, 0, np.eye(3, dtype=int), a, "amax"), np.ones((3, 3))),
    ],
)
def test_an_array_may_change_before_backward(call, array):
    x = (torch.rand(3, 3, dtype=torch.float64) + torch.eye(3)).requires_grad_()
    reused = array.copy()
    expected, found = call(x, array), call(x, reused)
    reused[:1] += 1
    weights = torch.rand_like(found)
    assert torch.equal(*[torch.autograd.grad(y, x, weights)[0] for y in (found, expected)])
