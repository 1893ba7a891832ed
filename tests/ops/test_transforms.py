"""Every op under autograd's other modes, torch.func, autocast, checkpointing and fake tensors."""

import itertools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jvp, vmap
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import numguard as ng
from tests.ops.catalogue import CATALOGUE, each_op, faulty, healthy

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


def loss_of(function):
    return lambda x: function(x).sin().sum()


def eikonal(function):
    def penalty_gradient(x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(loss_of(function)(x), x, create_graph=True)
        return torch.autograd.grad((slope.norm() - 1).square(), x)

    return penalty_gradient


def dual(function):
    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.flip(0)))).tangent

    return tangent


def batched(function):
    return lambda x: vmap(function, in_dims=1)(torch.stack([x, x.flip(0)], 1))


def backward_of(function):
    def gradient(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(loss_of(function)(x), x)

    return gradient


def checkpointed(function, reentrant):
    def gradient(x):
        x = x.clone().requires_grad_()
        loss_of(lambda y: checkpoint(function, y, use_reentrant=reentrant))(x).backward()
        return x.grad

    return gradient


TRANSFORMS = {
    "double backward": eikonal,
    "forward AD": dual,
    "grad": lambda f: grad(loss_of(f)),
    "vmap": batched,
    "vmap of grad": lambda f: batched(grad(loss_of(f))),
    "grad of vmap": lambda f: grad(loss_of(batched(f))),
    "backward of vmap": lambda f: backward_of(batched(f)),
    "grad of grad": lambda f: grad(loss_of(grad(loss_of(f)))),
    "hessian": lambda f: hessian(loss_of(f)),
    "jacfwd of jacfwd": lambda f: jacfwd(jacfwd(loss_of(f))),
    "checkpoint": lambda f: checkpointed(f, False),
    "reentrant checkpoint": lambda f: checkpointed(f, True),
    "inference_mode": lambda f: torch.inference_mode()(f),
}


def each_transform(names=TRANSFORMS):
    marks = {True: pytest.mark.torch_from(2, 6), False: ()}
    cases = [pytest.param(name, marks=marks["vmap" in name]) for name in names]
    return pytest.mark.parametrize("transform", cases)


@each_op
@each_transform()
def test_equals_the_plain_op(name, transform):
    entry, x = CATALOGUE[name], healthy()
    if transform == "jacfwd of jacfwd" and entry.repair == "drop":
        # torch's own in-place ops refuse the same way.
        with pytest.raises(RuntimeError, match="ZeroTensors are immutable"):
            TRANSFORMS[transform](entry.call)(x)
        return
    try:
        expected = TRANSFORMS[transform](entry.plain)(x)
    except (RuntimeError, NotImplementedError) as error:
        # What torch's own kernel lacks stays an error.
        assert name == "grid_sample", error
        with pytest.raises(type(error), match="grid_sampler"):
            TRANSFORMS[transform](entry.call)(x)
    else:
        torch.testing.assert_close(TRANSFORMS[transform](entry.call)(x), expected)


@each_op
@each_transform(["grad", "vmap", "vmap of grad", "checkpoint"])
def test_faults_are_still_repaired_counted_and_raised(name, transform):
    entry = CATALOGUE[name]
    assert (
        TRANSFORMS[transform](lambda x: entry.call(x, on_bad=entry.repair))(faulty())
        .isfinite()
        .all()
    )
    assert ng.events()
    with pytest.raises(ng.NumguardError):
        TRANSFORMS[transform](lambda x: entry.call(x, on_bad="raise"))(faulty())


def test_a_replaced_element_has_no_tangent_and_a_gradient_saturates():
    x = torch.tensor([0.0, 4.0])
    assert jvp(ng.safe_sqrt, (x,), (torch.ones(2),))[1].tolist() == [0, 0.25]
    assert ng.events() == {("safe_sqrt", "domain"): 1}
    assert (
        grad(lambda b: ng.safe_div(1.0, b))(torch.tensor(1e-30)) == -torch.finfo(torch.float32).max
    )


@each_op
def test_autocast_changes_what_it_changes_for_the_plain_op(name):
    entry = CATALOGUE[name]
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 0.05)):
        x = healthy().to(dtype).requires_grad_()
        with torch.autocast("cpu"):
            ours, plain = entry.call(x), entry.plain(x)
        torch.testing.assert_close(ours, plain, rtol=tolerance, atol=tolerance)
        assert torch.autograd.grad(ours.sum(), x)[0].dtype is dtype


@each_op
def test_meta_and_fake_tensors(name):
    entry = CATALOGUE[name]
    expected = entry.plain(healthy())

    def check(x):
        value = entry.call(x.requires_grad_(), on_bad="raise")
        assert (value.shape, value.dtype, value.device) == (
            expected.shape,
            expected.dtype,
            x.device,
        )
        assert torch.autograd.grad(value.sum(), x)[0].shape == x.shape

    check(healthy(device="meta"))
    with FakeTensorMode():
        check(torch.empty(6, 3, dtype=torch.float64))


@pytest.mark.torch_from(2, 6)
def test_finite_checks_and_clipping():
    batch = torch.stack([healthy(), faulty()])
    assert vmap(ng.all_finite)(batch).tolist() == [True, False]

    def checked(x):
        ng.check_finite_({"x": x})
        return ng.check_index(x.long().abs(), 1).sum() + x.sum()

    for transform in (lambda f: f, grad, dual, lambda f: lambda x: vmap(f)(x[None])):
        transform(checked)(batch[0])
        with pytest.raises(ng.NonFiniteError):
            transform(checked)(batch[1])

    def check_without_values(x):
        x.grad = x.clone()
        assert ng.check_finite_([x], on_bad="fill").ok and ng.check_finite_(x).ok
        assert ng.all_finite(x).shape == ng.clip_grad_norm_(x, 1.0).shape == ()

    check_without_values(torch.empty(3, device="meta"))
    with FakeTensorMode():
        check_without_values(torch.empty(3))
    with torch.inference_mode():
        x = faulty()
        assert not ng.check_finite_(x, on_bad="fill") and x.isfinite().all()


def test_every_registered_op_passes_opcheck(is_short):
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    checks += ["test_aot_dispatch_dynamic"] * (not is_short)  # as test_compile.py does in one graph
    calls = {}

    class Collect(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "numguard":
                calls.setdefault(
                    (op, str([each for each in args if isinstance(each, (bool, str))])), args
                )
            return op(*args, **(kwargs or {}))

    x = healthy().requires_grad_()
    with Collect():
        for entry, on_bad in itertools.product(CATALOGUE.values(), ["raise", None]):
            entry.call(x.t().contiguous().t(), on_bad=on_bad or entry.repair).sum().backward()
        ng.sparse_add(*[torch.arange(6)[:, None], x] * 2)
        ng.safe_scatter_(x.clone(), 0, x.long(), x, "mean", include_self=False)
        ng.check_finite_([x], on_bad="report"), ng.check_index(x.long(), 1, on_bad="defer")
        ng.clip_grad_norm_(x, 1.0, error_if_nonfinite=True)
        grad(loss_of(lambda y: ng.safe_sqrt(y, on_bad="raise")))(x.detach())
        ng.safe_div(x, 2, return_mask=True), ng.safe_project(x, return_mask=True)
        (
            ng.check_finite_([x]),
            ng.all_finite([x]),
            ng.clip_grad_norm_(x, 1.0),
            ng.check_index(x.long(), 1),
        )
        for name in ("project", "unproject", "cholesky", "large_cholesky"):
            grad(loss_of(CATALOGUE[name].call))(x.detach())
        torch.func.jvp(grad(lambda y: ng.safe_svd(y).S.sum()), (x.detach(),), (x.detach(),))
    registered = {
        name for name in torch._C._dispatch_get_all_op_names() if name.startswith("numguard::")
    }
    assert {op.name() for op, _ in calls} == registered

    for (op, _), args in calls.items():
        differentiable = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "Autograd")
        args = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda each, d=differentiable: each.detach().requires_grad_(
                d and each.is_floating_point() and each.ndim > 0
            ),
            args,
        )
        torch.library.opcheck(op, args, test_utils=checks)


def test_the_reference_works_inside_a_dispatch_mode():
    class Passive(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **(kwargs or {}))

    x, zeros = faulty().requires_grad_(), torch._efficientzerotensor(3)
    expected = torch.autograd.grad(CATALOGUE["grid_sample"].call(x).sum(), x)
    with Passive():
        actual = torch.autograd.grad(CATALOGUE["grid_sample"].call(x).sum(), x)
        assert ng.all_finite(zeros) and ng.safe_acos(zeros).gt(1.5).all()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", ["svd", "large_svd", "eigh", "nearest_rotation", "unproject"])
@pytest.mark.torch_from(2, 6)
def test_a_fourth_derivative_of_a_series_is_refused(name):
    x, loss = healthy(1).requires_grad_(), loss_of(CATALOGUE[name].call)
    value = loss(x)
    for _ in range(3):
        value = torch.autograd.grad(value, x, create_graph=True)[0].sum()
    with pytest.raises(ng.NumguardError, match="past the third"):
        torch.autograd.grad(value, x)
    for _ in range(4):
        loss = loss_of(grad(loss))
    with pytest.raises(ng.NumguardError, match="past the third"):
        loss(x.detach())
