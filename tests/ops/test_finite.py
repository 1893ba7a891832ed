import collections
import dataclasses
import pathlib
import pickle

import numpy as np
import pytest
import torch

import numguard as ng
from numguard._torch.versions import dtype_named
from numguard.ops.finite.check import is_clean
from tests.ops.support import (
    FLOATS,
    INF,
    NAN,
    assert_same_bits,
    each_float,
    every_value,
    layouts,
    random_bits,
)

FLOAT8 = [
    torch.float8_e5m2,
    torch.float8_e4m3fn,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
    *filter(None, [dtype_named("float8_e8m0fnu")]),
]


def findings(tensors, **options):
    report = ng.check_finite_(tensors, on_bad=options.pop("on_bad", "report"), **options)
    return [(bad.name, bad.nan, bad.posinf, bad.neginf, bad.first_index) for bad in report.bad]


def expected(name, tensor):
    wide = tensor.cpu().double()
    first = tuple((~wide.isfinite()).nonzero()[0].tolist())
    return name, int(wide.isnan().sum()), int((wide == INF).sum()), int((wide == -INF).sum()), first


@each_float
@pytest.mark.each_isa
def test_random_bits_in_every_layout(device, dtype):
    values = random_bits((7, 33, 129), dtype).to(device)
    values[:2] = 1
    for tensor in list(layouts(values.clone())):
        assert findings(tensor) == [expected("tensor", values)]
        assert not ng.all_finite(tensor)
        assert ng.all_finite(tensor[:2])
        assert findings(tensor, on_bad="fill", fill=2.5) == [expected("tensor", values)]
        assert_same_bits(tensor, torch.where(values.isfinite(), values, 2.5))


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
@pytest.mark.each_isa
def test_every_float8_pattern(device, dtype):
    patterns = every_value(dtype)
    runs = [patterns[i : i + 1].repeat(70).to(device) for i in range(256)]
    assert findings(runs) == [
        expected(f"[{i}]", run) for i, run in enumerate(runs) if not patterns[i].float().isfinite()
    ]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.each_isa
def test_every_16_bit_pattern(device, dtype):
    values = every_value(dtype).to(device)
    assert findings(values) == [expected("tensor", values)]
    assert ng.all_finite(values[values.isfinite()])


def assert_every_edge_is_seen(device, dtype):
    size = dtype.itemsize
    length = 65536 // size + 37
    edges = {
        edge // size + step
        for edge in (0, 16, 64, 128, 4096, 16384, 32768, 65536)
        for step in (-1, 0, 1)
    }
    places = sorted(
        {place for place in edges if place >= 0} | set(range(length - 18, length)) | set(range(18))
    )
    for offset in (0, 1, 3):
        block = torch.zeros(len(places), length + 27, device=device).to(dtype)
        rows = [row[offset : offset + length] for row in block]
        for row, place in zip(rows, places, strict=True):
            row[place : place + 1] = torch.tensor([NAN]).to(dtype)
        assert findings(rows) == [(f"[{i}]", 1, 0, 0, (place,)) for i, place in enumerate(places)]


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float8_e5m2], ids=str)
@pytest.mark.each_isa
def test_a_bad_value_at_every_head_tail_and_tile_edge(device, dtype):
    assert_every_edge_is_seen(device, dtype)


@each_float
@pytest.mark.each_isa
def test_neighbours_of_a_view_are_neither_read_nor_written(device, dtype):
    for length in (0, 1, 7, 8, 9, 31, 33, 130):
        whole = torch.full((length + 6,), NAN, dtype=dtype, device=device)
        whole[3:-3] = 1
        assert ng.check_finite_(
            whole[3:-3], on_bad="fill", inv_scale=torch.tensor(2.0, device=device)
        )
        assert whole[3:-3].eq(2).all() and whole.isnan().sum() == 6


def test_many_mixed_tensors_are_reported_in_order(device):
    tensors = [
        torch.ones(i % 7, i % 50 + 1, dtype=FLOATS[i % 4], device=device).t() for i in range(1500)
    ]
    for i in (1, 599, 600, 1499):
        tensors[i][-1, 0] = -INF
    assert findings(tensors) == [expected(f"[{i}]", tensors[i]) for i in (1, 599, 600, 1499)]


@pytest.mark.torch_from(2, 6)
def test_containers_and_their_names(device):
    @dataclasses.dataclass
    class Targets:
        mesh: torch.Tensor
        path: pathlib.Path

    def bad():
        return torch.tensor([1, NAN], device=device)

    model = torch.nn.Sequential(
        collections.OrderedDict(fc=torch.nn.Linear(2, 2), bn=torch.nn.BatchNorm1d(2))
    ).to(device)
    model.fc.weight.grad = torch.full_like(model.fc.weight, INF)
    model.bn.running_var[1] = NAN
    batch = {
        "targets": Targets(bad(), pathlib.Path("a")),
        "rays": [None, "text", bad(), 3, torch.arange(3)],
        "pair": collections.namedtuple("Pair", "left right")(1.0, INF),
        "lazy": (each for each in [np.array([[0, NAN]], np.float16)]),
        7: np.float32(NAN),
    }
    batch["cycle"] = batch
    assert [each[0] for each in findings(batch)] == [
        "targets.mesh",
        "rays[2]",
        "pair.right",
        "lazy[0]",
        "[7]",
    ]
    assert [each[0] for each in findings(model)] == ["fc.weight.grad", "bn.running_var"]
    optimizer = torch.optim.SGD(model.named_parameters(), lr=1, momentum=0.9)
    optimizer.step()
    assert [each[0] for each in findings(model.named_parameters())] == ["fc.weight"]
    assert [each[0] for each in findings(optimizer)] == ["fc.weight.momentum_buffer"]
    with pytest.raises(TypeError, match=r"rays\[1\].*object"):
        ng.check_finite_({"rays": [bad(), object()]})
    for options in ({"on_bad": "fill"}, {"inv_scale": torch.ones(1, device=device)}):
        with pytest.raises(ValueError, match="Pass the tensors"):
            ng.check_finite_(model, **options)


def test_complex_sparse_lazy_and_expanded(device):
    numbers = torch.tensor(
        [1j, complex(NAN, NAN), complex(1, -INF), complex(INF, NAN)], device=device
    )
    assert findings(numbers) == [("tensor", 2, 0, 1, (1,))]
    assert findings(numbers.conj()) == [("tensor", 2, 1, 0, (1,))]
    assert findings(numbers.conj().imag) == [("tensor", 2, 1, 0, (1,))]
    ng.check_finite_(numbers, on_bad="fill", fill=3)
    assert numbers.tolist() == [1j, 3, 3, 3]
    dense = torch.tensor([[0, 0, INF], [NAN, 0, 1]], device=device)
    for sparse in (dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_csc()):
        assert findings(sparse, on_bad="fill") == [("tensor", 1, 1, 0, (0, 2))]
        assert sparse.to_dense().sum() == 1
    assert findings(dense[:, None].expand(2, 5, 3)) == [("tensor", 5, 5, 0, (0, 0, 2))]
    assert findings(torch.full((2,) * 10, NAN, device=device).permute(*range(9, -1, -1))) == [
        ("tensor", 1024, 0, 0, (0,) * 10)
    ]
    assert ng.check_finite_(torch._efficientzerotensor(5, device=device))


def test_modes(device):
    tensor = torch.tensor([[1, NAN], [-INF, 2]], device=device)
    with pytest.raises(
        ng.NonFiniteError,
        match=r"1 of 2 tensors .*\n  x +float32 \(2, 2\) +1 NaN, 1 -inf +first at \[0, 1\]",
    ) as caught:
        ng.check_finite_({"x": tensor, "y": 1.0})
    assert pickle.loads(pickle.dumps(caught.value)).report.bad == caught.value.report.bad
    with pytest.warns(ng.NumguardWarning, match="1 NaN"):
        assert not ng.check_finite_(tensor, on_bad="warn")
    with ng.strict(), pytest.raises(ng.NonFiniteError):
        ng.check_finite_(tensor, on_bad="fill")
    assert tensor.isfinite().sum() == 2 and ng.events() == {} and tensor._version == 0
    ng.check_finite_(tensor, on_bad="fill", name="depth")
    assert tensor.tolist() == [[1, 0], [0, 2]] and tensor._version > 0
    assert ng.events() == {("depth", "nonfinite_input"): 2}


@each_float
@pytest.mark.each_isa
def test_unscaling_checks_the_product_and_scales_a_repeat_once(device, dtype):
    start = torch.randn(3, 9000, device=device).to(dtype)
    found_inf, scale = torch.zeros(1, device=device), torch.tensor([0.3], device=device)
    product = (
        start.double() * scale.double() if dtype is torch.float64 else start.float() * scale
    ).to(dtype)
    for tensor in layouts(start.clone()):
        tensor.copy_(start)
        ng.check_finite_([tensor, tensor.t(), tensor], found_inf=found_inf, inv_scale=scale)
        assert_same_bits(tensor, product)
    assert found_inf == 0
    large = torch.full((5,), torch.finfo(dtype).max, dtype=dtype, device=device)
    with pytest.raises(ng.NonFiniteError):
        ng.check_finite_(large, found_inf=found_inf, inv_scale=scale * 10)
    ng.check_finite_(start, found_inf=found_inf)
    assert found_inf == 1 and large.isinf().all()


def test_writes_that_torch_would_refuse_change_nothing(device):
    first, shared = torch.tensor([NAN], device=device), torch.full((4, 2), NAN, device=device)
    with torch.inference_mode():
        frozen = first.clone()
    read_only = np.broadcast_to(np.array([NAN]), (1,))
    for others, error, words in [
        ([first.clone().expand(3)], ValueError, "share one place"),
        ([shared[:3], shared[2:]], ValueError, "overlap"),
        ([first.clone().requires_grad_()], RuntimeError, "leaf"),
        ([frozen], RuntimeError, "inference_mode"),
        ([read_only], ValueError, "read-only"),
        ([NAN], ValueError, "number"),
        ([first.half()], ValueError, "not finite in float16"),
    ]:
        with pytest.raises(error, match=words):
            ng.check_finite_([first, *others], on_bad="fill", fill=1e6)
        assert first.isnan()
    ng.check_finite_([shared[:, 0], shared[:, 1]], on_bad="fill")
    assert shared.eq(0).all()


def test_filling_is_seen_by_autograd(device):
    x = torch.tensor([1.0, 2.0], device=device, requires_grad=True)
    y = x + torch.tensor([0, INF], device=device)
    ng.check_finite_(y, on_bad="fill")
    y.sum().backward()
    assert x.grad.tolist() == [1, 0]


def test_freed_storage_is_refused():
    tensor = torch.ones(100_000)[50_000:]
    tensor.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        ng.check_finite_(tensor)


@pytest.mark.large
@pytest.mark.not_on("reference")  # which needs several copies of this size
@pytest.mark.exhaustive(on=["emulated", "cuda"])
def test_more_than_2_to_the_31_elements(device):
    tensor = torch.zeros(2**31 + 1000, dtype=torch.uint8, device=device)
    tensor[2**31 + 500] = tensor[-1] = 0x7C
    assert findings(tensor.view(torch.float8_e5m2)) == [("tensor", 0, 2, 0, (2**31 + 500,))]


def test_a_tensor_subclass_is_not_passed_over(device):
    class Image(torch.Tensor):
        pass

    image = torch.tensor([1, NAN], device=device).as_subclass(Image)
    assert findings({"image": image}) == [("image", 1, 0, 0, (1,))]
    assert not ng.all_finite(image) and not is_clean(image)
    with pytest.raises(ng.NonFiniteError):
        ng.check_finite_(image)
    assert findings(image, on_bad="fill") == [("tensor", 1, 0, 0, (1,))]
    assert image.tolist() == [1, 0]


@pytest.mark.parametrize("shape", [(1,), (1, 3, 1), (2, 1, 3)])
def test_an_expanded_tensor_is_read_once(device, shape):
    """Reading all 2^42 elements would take hours."""
    small = torch.ones(shape, device=device)
    small.view(-1)[-1] = torch.nan
    x = small.expand([size if size > 1 else 2 ** (42 // shape.count(1)) for size in shape])
    (bad,) = ng.check_finite_(x, on_bad="report").bad
    assert (bad.nan, bad.first_index) == (2**42, tuple(size - 1 for size in shape))
    assert not ng.all_finite(x) and ng.all_finite(torch.ones(1, device=device).expand(2**42))
