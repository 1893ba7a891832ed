"""What counts as harm, and the object that `trace` gives."""

import gc
import pickle
import threading
import weakref

import pytest
import torch
from torch import nn

import numguard
from numguard import NonFiniteError, trace
from tests.tracing.support import INF, NAN, blames, leaf, ops_on, raw_write, source_line

pytestmark = pytest.mark.usefixtures("on_device")


def test_gradient_of_a_parameter_is_named():
    model = nn.Sequential(nn.Linear(2, 2))
    with blames("sqrt", "backward", model) as traced:
        root = (model(torch.ones(2)) * 0).sqrt()  # origin
        root.sum().backward()
    assert "the gradient of 0.bias" in traced.harm.harm
    assert traced.harm.operands == (1.0, 0.0)


def test_result_of_autograd_grad():
    x = leaf(1.0, 0.0)
    with blames("sqrt", "backward") as traced:
        root = x.sqrt()  # origin
        torch.autograd.grad(root.sum(), x)
    assert "result 0 of autograd.grad()" in traced.harm.harm


def test_root_of_autograd_grad_is_no_harm():
    x = leaf(1.0)
    with trace() as traced:
        (gradient,) = torch.autograd.grad((x + INF).sum(), x)
    assert traced.harm is None and gradient.item() == 1


def test_gradient_passed_in_from_outside():
    x, seed = leaf(1.0, 2.0), torch.tensor([1.0, NAN])
    with blames("input", "input"):
        x.view(2).backward(seed)  # origin


@pytest.mark.torch_from(2, 5)
def test_root_given_as_a_gradient_edge():
    x = leaf(0.0)
    with blames("sqrt", "backward"):
        root = x.sqrt()  # origin
        torch.autograd.backward([torch.autograd.graph.get_gradient_edge(root)], [torch.ones(1)])


def test_parameter_written_under_no_grad():
    model = nn.Linear(2, 2)
    with blames("div", model=[model]) as traced, torch.no_grad():
        model.weight[1].div_(torch.tensor([1.0, 0.0]))  # origin
    assert traced.harm.operands[1] == 0 and abs(traced.harm.operands[0]) < 1
    assert "the parameter weight" in traced.harm.harm


def test_literal_nan_written_into_a_parameter():
    model = nn.Linear(2, 2)
    with blames("fill", model=model):
        model.bias.data.fill_(NAN)  # origin


def test_buffer_that_is_replaced_is_checked_by_the_end_of_the_block():
    model = nn.Module()
    model.register_buffer("average", torch.zeros(()))
    with blames("mean", model=model):
        mean = torch.zeros(0).mean()  # origin
        model.average = 0.9 * model.average + 0.1 * mean


def test_parameter_that_was_bad_before_the_block_is_named():
    model = nn.Sequential(nn.Linear(2, 3))
    model[0].weight.data[2, 1] = NAN
    with blames("input", "input", model) as traced:
        model(torch.ones(4, 2)).sum().backward()  # origin
    assert traced.harm.index == (2, 1) and "0.weight" in str(traced.harm)


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}])
def test_optimizers_over_lists_of_tensors(options):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters(), **options)
    with blames("div", model=model) as traced:
        model(torch.ones(2)).sum().backward()
        model.bias.grad[1] /= 0  # origin
        optimizer.step()
    assert "the parameter bias" in traced.harm.harm


def test_without_raising_the_first_harm_is_kept_and_the_block_goes_on():
    x = leaf(0.0)
    with trace(raise_on_harm=False) as traced:
        x.log().sum().backward()
        later = 1 / x
        later.sum().backward()
    assert traced.harm.op == "log" and traced.origin(later).op == "div"
    assert not x.grad.isfinite()


def test_caller_that_catches_the_error_can_go_on():
    x = leaf(0.0)
    with trace() as traced:
        with pytest.raises(NonFiniteError, match="log made"):
            x.log().sum().backward()
        (x * 2).sum().backward()
        with pytest.raises(NonFiniteError, match="sqrt made"):
            x.sqrt().sum().backward()
    assert traced.harm.op == "log"


def test_origin_of_any_tensor_after_the_block():
    with trace() as traced:
        values = torch.ones(2, 3)
        values[0, 0] = -INF
        values[1] /= torch.tensor([1.0, 0.0, 1.0])
        values[0, 2].sub_(2).sqrt_()
    assert traced.origin(values).op == "div"
    assert traced.origin(values, (0, 0)).cause == "constant"
    assert traced.origin(values, (0, -1)).op == traced.origin(values.t()[2]).op == "sqrt"
    assert traced.origin(values, (1, 0)) is traced.origin(values[1, ::2]) is None
    assert traced.origin(torch.arange(3)) is traced.origin(torch.empty(0)) is None
    assert traced.origin(torch.tensor([NAN])).phase == "input"


def test_output_written_over_its_own_operand():
    with trace() as traced:
        x = torch.zeros(2).log()
        torch.sin(x, out=x)
    assert ops_on(traced.origin(x)) == ["log", "sin"]


def test_write_that_torch_did_not_see_is_not_pinned_on_an_earlier_op():
    with trace() as traced:
        scores = torch.zeros(3).masked_fill(torch.tensor([True, False, False]), -INF)
        raw_write(scores[2:], lambda: torch.tensor([NAN]))
    assert traced.origin(scores).phase == "input"


def test_operand_is_reported_as_it_was_when_the_op_read_it():
    with trace() as traced:
        denominator = torch.zeros(1)
        ratio = torch.full((1,), 7.0) / denominator
        denominator.fill_(5)
    assert traced.origin(ratio).operands == (7.0, 0.0)


def test_overflow_in_place_says_that_its_operand_is_gone(is_put_off):
    with trace() as traced:
        x = torch.full((1,), 3e38).mul_(10)
    origin = traced.origin(x)
    before = pytest.approx(3e38) if is_put_off else None  # there, each write keeps a copy
    assert (origin.op, origin.cause, origin.operands) == ("mul", "overflow", (before, 10))


@pytest.mark.parametrize(
    ("make", "op", "cause", "operands"),
    [
        (lambda: torch.zeros(1).lgamma_(), "lgamma", "singular", (0.0,)),
        (lambda: torch.ones(1).fmod_(0), "fmod", "singular", (1.0, 0)),
        (lambda: torch.ones(1) // torch.zeros(1), "floor_divide", "singular", (1.0, 0.0)),
        (lambda: torch.tensor([3e38, 3e38, INF]).sum(), "sum", "overflow", (None,)),
    ],
)
def test_cause_and_operands(make, op, cause, operands):
    with trace() as traced:
        origin = traced.origin(make())
    assert (origin.op, origin.cause, origin.operands) == (op, cause, operands)


def test_a_derivative_is_named_as_its_op_is_spelt():
    with blames("special_xlog1py", "backward"):
        product = torch.special.xlog1py(torch.zeros(1), leaf(-1.0))  # origin
        product.sum().backward()


@pytest.mark.exhaustive(on=["reference", "emulated", "cuda"])
def test_chain_longer_than_the_stack_is_deep():
    with trace() as traced:
        x = torch.ones(1) / 0
        for _ in range(1100):
            x = x + 1
        x = x.sin()
    origin = traced.origin(x)
    assert ops_on(origin)[0] == "div" and origin.path[-1].became_nan
    assert len(origin.path) == 512 and "left out" in str(origin)


def test_error_survives_pickling():
    with pytest.raises(NonFiniteError) as caught, trace():
        leaf(0.0).log().sum().backward()
    restored = pickle.loads(pickle.dumps(caught.value))
    assert restored.origin == caught.value.origin and str(restored) == str(caught.value)
    assert isinstance(restored.origin, numguard.Origin)


def test_traces_nest():
    with trace(raise_on_harm=False) as outer:
        x = leaf(0.0).log()
        with trace(raise_on_harm=False) as inner:
            (x * 2).sum().backward()
    assert (outer.harm.op, inner.harm.phase) == ("log", "input")
    assert ops_on(outer.harm) == ["log", "mul", "sum"]


def test_other_threads_are_left_alone():
    x = leaf(0.0)
    with trace() as traced:
        worker = threading.Thread(target=lambda: x.log().sum().backward())
        worker.start()
        worker.join()
    assert traced.harm is None and x.grad.isinf()


def test_forward_before_the_block_points_at_the_backward_call():
    loss = leaf(0.0).sqrt().sum()
    with blames("sqrt", "backward"):
        loss.backward()  # origin


def test_nothing_is_left_behind():
    engine = torch.autograd._engine_run_backward
    model = nn.Linear(2, 2)
    with pytest.raises(NonFiniteError), trace(model) as traced:
        (model(torch.ones(2)) / 0).sum().backward()
    assert torch.autograd._engine_run_backward is engine
    assert not torch._C._len_torch_dispatch_stack() and torch.autograd.is_multithreading_enabled()
    assert not torch.nn.modules.module._global_parameter_registration_hooks
    assert "/ 0" in source_line(traced.harm)


def test_a_running_trace_keeps_no_tensor_or_module_alive():
    with trace() as traced:
        model = nn.Linear(2, 2)
        output = model(torch.ones(2)) / 0
        references = weakref.ref(model), weakref.ref(output.untyped_storage())
        del model, output
        assert traced.harm is None  # for which it catches up with a GPU
        gc.collect()
        assert [each() for each in references] == [None, None]


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"model must be an nn\.Module.*function"):
        trace(lambda x: x)
    with pytest.raises(TypeError, match="scaler must be a GradScaler, not float"):
        trace(scaler=1024.0)
    with pytest.raises(ValueError, match="memory_limit"):
        trace(memory_limit=-1)
    traced = trace()
    with pytest.raises(RuntimeError, match="has not begun"):
        traced.origin(torch.ones(1))
    with traced:
        pass
    with pytest.raises(TypeError, match="expected a tensor, not float"):
        traced.origin(NAN)
    with pytest.raises(IndexError, match=r"\(2,\) is not an element"):
        traced.origin(torch.ones(2), (2,))
    with pytest.raises(RuntimeError, match="only once"), traced:
        pass
