"""`safe_cholesky`. Up to 4 x 4 the kernels factor and search, and beyond that torch and Python."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import numguard as ng
from tests.ops.support import assert_near
from tests.ops.test_transforms import TRANSFORMS, each_transform

INF, NAN = torch.inf, torch.nan
HEALTHY, SINGULAR, INDEFINITE, NOT_FINITE = 0, 1, 2, 3
COUNTS = {
    ("safe_cholesky", "zero_denominator"): 1,
    ("safe_cholesky", "domain"): 1,
    ("safe_cholesky", "nonfinite_input"): 1,
}
each_triangle = pytest.mark.parametrize("upper", [False, True])
each_size = pytest.mark.parametrize("size", [3, 5])
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def definite(*shape, dtype=torch.float64):
    x = torch.randn(*shape, shape[-1], dtype=dtype)
    return x @ x.mT + torch.eye(shape[-1], dtype=dtype)


def mixed(dtype=torch.float64, size=3):
    batch = definite(5, size, dtype=dtype)
    batch[SINGULAR] = 1
    batch[INDEFINITE] = torch.tensor([1.0, -1.0, 1.0, 1.0, 1.0][:size]).diag()
    batch[NOT_FINITE, 2, 0] = batch[NOT_FINITE, 0, 2] = NAN
    return batch


def with_gradient(function, x, incoming, **options):
    x = x.clone().requires_grad_()
    value = function(x, **options)
    return value.detach(), torch.autograd.grad(value, x, incoming)[0]


@each_triangle
@each_dtype
@pytest.mark.parametrize("shape", [(1,), (7,), (2, 3, 40), (0, 3), (2, 0)], ids=str)
def test_a_healthy_batch_is_torchs_bit_for_bit(device, shape, dtype, upper):
    x = definite(*shape, dtype=dtype).to(device)
    for incoming in (torch.randn_like(x), torch.randn_like(x).mT, x.new_ones(()).expand_as(x)):
        ours = with_gradient(ng.safe_cholesky, x, incoming, upper=upper, on_bad="raise")
        plain = with_gradient(torch.linalg.cholesky, x, incoming, upper=upper)
        assert torch.equal(ours[0], plain[0]) and torch.equal(ours[1], plain[1])
    assert ng.events() == {}


@each_triangle
@each_dtype
@each_size
def test_only_the_failing_matrices_change(device, dtype, upper, size):
    x = mixed(dtype, size).to(device)
    incoming = torch.randn_like(x)
    value, gradient = with_gradient(ng.safe_cholesky, x, incoming, upper=upper, fill=7)
    assert ng.events() == COUNTS
    plain = with_gradient(lambda x: torch.linalg.cholesky_ex(x, upper=upper)[0], x, incoming)
    roundings = 8 * torch.finfo(dtype).eps * (size == 3)
    for place in (HEALTHY, -1):
        assert_near(value[place], plain[0][place], roundings)
        assert_near(gradient[place], plain[1][place], roundings)
    lower = value[SINGULAR].mT if upper else value[SINGULAR]
    assert (lower @ lower.mT - x[SINGULAR]).abs().max() <= 8 * torch.finfo(dtype).eps
    assert (lower.diagonal() > 0).all()
    assert gradient[SINGULAR].isfinite().all() and gradient[SINGULAR].any()
    assert (value[INDEFINITE:-1] == 7).all() and (gradient[INDEFINITE:-1] == 0).all()
    mask = ng.safe_cholesky(x, upper=upper, return_mask=True)[1]
    assert mask.tolist() == [True, False, False, False, True]


@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e200])
@each_size
def test_each_matrix_gets_its_own_least_jitter(device, scale, size):
    deficits = torch.tensor([1e-12, 3e-9, 1e-6, 4e-3], dtype=torch.float64, device=device)
    rotation = torch.linalg.qr(definite(size))[0].to(device)
    spectra = torch.stack([-deficits, *[torch.ones_like(deficits)] * (size - 1)], 1)
    x = rotation @ spectra.diag_embed() @ rotation.mT
    factor = ng.safe_cholesky(x * scale, max_jitter=0.01) / scale**0.5
    added = factor @ factor.mT - x
    jitter = added[:, 0, 0]
    assert (jitter > deficits).all() and (jitter <= 2.01 * deficits).all()
    identity = torch.eye(size, device=device)
    torch.testing.assert_close(added, jitter[:, None, None] * identity, rtol=0, atol=1e-14)


@each_size
def test_a_large_block_does_not_swamp_a_small_singular_one(size):
    x = torch.block_diag(1e6 * torch.eye(size - 2), torch.full((2, 2), 2.0**-20))
    factor = ng.safe_cholesky(x)
    torch.testing.assert_close(factor @ factor.mT, x, rtol=1e-6, atol=0)
    assert ng.events() == {("safe_cholesky", "zero_denominator"): 1}


@each_size
def test_a_mended_matrix_has_the_gradient_of_the_shifted_one(size):
    x = 1.001 - 0.001 * torch.eye(size, dtype=torch.float64)
    incoming = torch.randn_like(x)
    value, gradient = with_gradient(ng.safe_cholesky, x, incoming, max_jitter=0.01)
    expected = with_gradient(torch.linalg.cholesky, value @ value.mT, incoming)[1]
    torch.testing.assert_close(gradient, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("size", [2, 3, 40])
def test_by_default_only_what_rounding_has_done_is_mended(device, dtype, size):
    thin = torch.randn(200, size, size // 2, dtype=dtype)
    singular = (thin @ thin.mT).to(device)
    largest = singular.diagonal(0, 1, 2).amax(1)[:, None, None]
    factor, eps = ng.safe_cholesky(singular), torch.finfo(dtype).eps
    assert ((factor @ factor.mT - singular).abs() <= 10 * size * eps * largest).all()
    assert {reason for _, reason in ng.events(reset=True)} == {"zero_denominator"}
    indefinite = singular - 20 * size * eps * largest * torch.eye(size, device=device)
    assert not ng.safe_cholesky(indefinite).any()
    assert ng.events() == {("safe_cholesky", "domain"): 200}


@each_size
def test_max_jitter_is_a_share_of_the_largest_diagonal_entry(size):
    x = torch.tensor([100.0] * (size - 1) + [-5.0]).diag()
    assert not ng.safe_cholesky(x).any() and not ng.safe_cholesky(x * 0).any()
    assert not ng.safe_cholesky(torch.ones(size, size), max_jitter=0).any()
    factor = ng.safe_cholesky(x, max_jitter=0.1)
    torch.testing.assert_close(factor @ factor.mT, x + 10 * torch.eye(size))


def test_jitter_grows_where_the_whole_batch_rounds_otherwise(monkeypatch):
    monkeypatch.setattr("numguard.reference.cholesky._bisect", lambda x, upper, most: most / 2**12)
    x = torch.stack([torch.tensor([1.0, second, 1, 1, 1]).diag() for second in (-1e-3, -1)])
    factor = ng.safe_cholesky(x, max_jitter=0.01)
    assert factor[0, 1, 1].square().item() == pytest.approx(1e-2 / 8 - 1e-3, rel=1e-3)
    assert not factor[1].any()


@each_triangle
@pytest.mark.parametrize("bad", [NAN, INF, -INF])
def test_only_the_triangle_that_torch_reads_matters(device, bad, upper):
    x = definite(3).repeat(9, 1, 1).to(device)
    x.view(9, 9).diagonal().fill_(bad)
    value, mask = ng.safe_cholesky(x, upper, return_mask=True)
    read = torch.ones(3, 3, dtype=torch.bool).tril()
    assert mask.tolist() == (~(read.mT if upper else read)).flatten().tolist()
    assert value.isfinite().all() and ng.events() == {("safe_cholesky", "nonfinite_input"): 6}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_any_bits_give_finite_values(device, dtype):
    bits = torch.randint(256, (3000, 2, 2 * dtype.itemsize), dtype=torch.uint8)
    x = bits.view(dtype).to(device)
    x[::2] = x[::2, :1, :1].abs()  # singular, at every scale
    value, gradient = with_gradient(ng.safe_cholesky, x, torch.ones_like(x))
    assert value.dtype is dtype and value.isfinite().all()
    assert not gradient.isnan().any() and (dtype is torch.float16 or gradient.isfinite().all())


def test_a_gradient_saturates_but_an_incoming_infinity_passes(device):
    x = torch.tensor([1e-30, 1.0], device=device).reshape(2, 1, 1)
    incoming = torch.tensor([1e30, INF], device=device).reshape(2, 1, 1)
    gradient = with_gradient(ng.safe_cholesky, x, incoming)[1]
    assert gradient.flatten().tolist() == [torch.finfo(torch.float32).max, INF]
    assert ng.events() == {("safe_cholesky", "saturated_gradient"): 1}
    with pytest.raises(ng.NonFiniteError, match="overflowed in backward"):
        with_gradient(ng.safe_cholesky, x, incoming, on_bad="raise")


@each_size
def test_every_mode_is_heard(device, size):
    x = mixed(size=size).to(device)
    out = torch.zeros_like(x)
    with pytest.raises(ng.NonFiniteError) as caught:
        ng.safe_cholesky(x, on_bad="raise", name="mine", out=out)
    assert str(caught.value).splitlines()[:2] == [
        "mine: 3 of 5 factors are invalid (1 nonfinite_input, 1 zero_denominator, 1 domain)",
        f"  first at [1]: diagonal = {(1,) * size}, largest entry = 1",
    ]
    assert "e-16 to the diagonal" in str(caught.value)
    with (
        ng.strict(),
        pytest.raises(ng.NonFiniteError, match="further from it than rounding explains"),
    ):
        ng.safe_cholesky(x[INDEFINITE])
    assert ng.events() == {} and not out.any()
    with pytest.warns(ng.NumguardWarning) as heard:
        assert ng.safe_cholesky(input=x, on_bad="warn", name="mine", out=out) is out
    assert [str(each.message) for each in heard] == [str(caught.value)]
    assert sum(ng.events().values()) == 3 and torch.equal(out, ng.safe_cholesky(x))


def test_a_healthy_batch_is_factored_once_and_read_once(mock_gpu):
    x = definite(4, 5).cuda().requires_grad_()
    with mock_gpu() as journal:
        ng.safe_cholesky(x)
    assert sum("cholesky" in each for each in journal.work) == journal.waits == 1


def test_a_cuda_graph_refuses_a_large_one(cuda_device):
    x = definite(5).to(cuda_device)
    with (
        pytest.raises(RuntimeError, match="cannot capture"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        ng.safe_cholesky(x + 0)


def test_arrays_give_arrays():
    x = mixed().numpy()[::-1]
    value, mask = ng.safe_cholesky(x, return_mask=True)
    assert type(value) is np.ndarray and mask.tolist() == [True, False, False, False, True]
    np.testing.assert_allclose(value[mask], np.linalg.cholesky(x[mask]))
    np.testing.assert_allclose(ng.safe_cholesky(x[:1]), value[:1])
    assert ng.safe_cholesky(np.array([[4]])).tolist() == [[2.0]]


@pytest.mark.parametrize(
    ("x", "options", "error", "words"),
    [
        (torch.ones(3), {}, ValueError, r"x must have shape \(\.\.\., n, n\)"),
        (torch.ones(2, 3), {}, ValueError, r"not \(2, 3\)"),
        (torch.eye(2, dtype=torch.cfloat), {}, TypeError, "x is complex64"),
        (torch.eye(2), {"max_jitter": NAN}, ValueError, "max_jitter"),
        (torch.eye(2), {"fill": INF}, ValueError, "fill"),
        (torch.eye(2), {"on_bad": "defer"}, ValueError, "on_bad"),
    ],
)
def test_a_wrong_argument_is_named(x, options, error, words):
    with pytest.raises(error, match=words):
        ng.safe_cholesky(x, **options)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@each_transform()
@each_size
def test_transforms(transform, size):
    def of_gram_matrix(factorise, shift):
        return TRANSFORMS[transform](lambda x: factorise(x.mT @ x + shift))

    x, indefinite = torch.rand(6, size, dtype=torch.float64), -99 * torch.eye(size)
    torch.testing.assert_close(
        of_gram_matrix(ng.safe_cholesky, 0)(x), of_gram_matrix(torch.linalg.cholesky, 0)(x)
    )
    assert ng.events() == {}
    filled = of_gram_matrix(ng.safe_cholesky, indefinite)(x)
    assert not (filled[0] if isinstance(filled, tuple) else filled).any()
    assert list(ng.events()) == [("safe_cholesky", "domain")]
    with ng.strict(), pytest.raises(ng.NonFiniteError):
        of_gram_matrix(ng.safe_cholesky, indefinite)(x)


@each_size
def test_compiled(size):
    compiled = torch.compile(ng.safe_cholesky, fullgraph=True, dynamic=True, backend="aot_eager")
    x = mixed(size=size)
    incoming = torch.randn_like(x)
    found = with_gradient(compiled, x, incoming)
    assert ng.events() == COUNTS
    torch.testing.assert_close(found, with_gradient(ng.safe_cholesky, x, incoming))
    with pytest.raises(ng.NonFiniteError):
        compiled(x, on_bad="raise")
    tiny, huge = torch.full((2, 1, 1), 1e-30), torch.full((2, 1, 1), 1e30)
    assert with_gradient(compiled, tiny, huge)[1].isfinite().all()


def test_autocast_and_tensors_without_values():
    x, large = definite(2, 3).bfloat16(), definite(5).bfloat16()
    with torch.autocast("cpu"):
        assert torch.equal(ng.safe_cholesky(large), torch.linalg.cholesky(large))
        assert torch.equal(ng.safe_cholesky(x), ng.safe_cholesky(x.float()))
    assert ng.safe_cholesky(x.to("meta"), return_mask=True)[1].shape == (2,)
    with FakeTensorMode():
        assert ng.safe_cholesky(torch.empty(2, 3, 3)).shape == (2, 3, 3)


def test_a_trace_names_the_origin_of_a_swallowed_nan():
    x = definite(2, 3).requires_grad_()
    with ng.trace() as traced:
        ng.safe_cholesky(x + torch.tensor([1.0, 0.0]).log()[:, None, None]).sum().backward()
    assert [each.op for each in traced.swallowed] == ["log"] and x.grad.isfinite().all()
