"""A tiny case for each seam, which shows that torch still sends its calls that way.

A name can stay in torch while the calls take another road, so only the effect counts. The tests run
every trial. Beside a torch that is newer than any tested, the first trace runs them too, leaves out
the seams that are dead, and says what it therefore cannot see.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.context
import pickle
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from numguard._torch import for_tracing as internals
from numguard._torch import seams, versions

Case = Callable[[], Any]


class Trial(NamedTuple):
    seam: Any
    loss: str  # what a trace cannot see without the seam
    hides_writes: bool  # whether a NaN made there would then seem to come from the data
    works: Callable[[], bool]


TRIALS: list[Trial] = []


@functools.cache
def failed() -> tuple[Trial, ...]:
    """Those of the dead seams. Beside a tested torch none is run."""
    if versions.VERSION <= versions.NEWEST_TESTED:
        return ()
    # A new thread has none of the caller's modes, autocast, `no_grad` or default device.
    with ThreadPoolExecutor(1) as thread, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        runs = [(each, thread.submit(each.works)) for each in TRIALS]
        return tuple(each for each, run in runs if run.exception() or not run.result())


def if_alive(seam: Callable[..., seams.Seam], *calls: Any) -> seams.Seam:
    is_dead = any(each.seam is seam for each in failed())
    return contextlib.nullcontext() if is_dead else seam(*calls)


def blind_spots() -> list[str]:
    """One sentence, or none if every seam is alive."""
    losses = " or ".join(dict.fromkeys(each.loss for each in failed()))
    return [f"beside the untested torch {torch.__version__} it cannot see {losses}"] * bool(losses)


def _trial(seam: Any, loss: str, hides_writes: bool = False) -> Callable[[Case], None]:
    return lambda works: TRIALS.append(Trial(seam, loss, hides_writes, works))


class _Cut(Exception):
    """Ends a case where the rest would be costly."""


class _Listener:
    """Notes the calls that a seam sends from this thread, and lets those of others pass."""

    def __init__(self, cuts: bool = False) -> None:
        self.heard: list[tuple[Any, ...]] = []
        self._cuts, self._thread = cuts, threading.get_ident()

    def note(self, *details: Any) -> None:
        if threading.get_ident() == self._thread:
            self.heard.append(details)
            if self._cuts:
                raise _Cut

    def around(self, run: Case, *details: Any) -> Any:
        self.note(*details)
        return run()

    def hears(self, *cases: Case) -> bool:
        """Whether each case comes through the seam. `heard` then holds the last one's calls."""
        for case in cases:
            self.heard.clear()
            with contextlib.suppress(_Cut):
                case()
            if not self.heard:
                return False
        return True


class _Mode(internals.DispatchMode):
    """For each op: itself, the next node's number, and the node that is running."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[Any, int, Any]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.append((op, internals.next_node_number(), internals.running_node()))
        return op(*args, **kwargs or {})


def _leaf() -> Tensor:
    return torch.ones((), dtype=torch.float32, requires_grad=True)


def _ops_of(case: Case) -> list[Any]:
    with _Mode() as mode:
        case()
    return [op for op, _, _ in mode.seen]


@_trial(internals.DispatchMode, "torch's ops", hides_writes=True)
def _sees_ops() -> bool:
    aten = torch.ops.aten
    return {aten.sin.default, aten.cos.default} <= set(_ops_of(lambda: _leaf().sin().backward()))


@_trial(internals.running_node, "the forward line behind a gradient")
def _sees_nodes() -> bool:
    x, incoming = _leaf(), _leaf().detach()
    with _Mode() as mode:
        (y := x.sin()).backward(incoming)
    (_, after_sin, _), (_, _, node), *_ = mode.seen
    return node is y.grad_fn and after_sin == internals.node_number(node) + 1


@_trial(seams.backward_passes, "a loss or a gradient that is not finite")
def _sees_backward_passes() -> bool:
    x, listener = _leaf(), _Listener()
    with seams.backward_passes(listener.around):
        cases = x.sin().backward, lambda: torch.autograd.grad(x.sin(), x, create_graph=True)
        return listener.hears(*cases) and listener.heard[0][1:] == (True, False)


@_trial(seams.module_calls, "which module runs an op")
def _sees_modules() -> bool:
    class Probe(nn.Module):
        def forward(self) -> Any:
            return seams.running_module()

    probe, listener = Probe(), _Listener()
    with seams.module_calls(listener.around):
        return probe() is probe and listener.heard == [(probe, (), {})]


def _custom_functions() -> list[Any]:
    """One in each of the two styles."""

    class Combined(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, gradient: gradient * 2)

    class Separate(Combined):
        forward = staticmethod(lambda x: x * 2)  # type: ignore[assignment]
        setup_context = staticmethod(lambda ctx, inputs, output: None)

    return [Combined, Separate]


@_trial(seams.function_forwards, "the forward of an autograd.Function", hides_writes=True)
def _sees_function_forwards() -> bool:
    x, listener, functions = _leaf(), _Listener(), _custom_functions()
    bound_at_import = [each.apply for each in functions]
    with seams.function_forwards(listener.around):
        nodes = [apply(x).grad_fn for apply in bound_at_import]
    has_each = [(call[0], call[-1] is x) for call in listener.heard] == [(n, True) for n in nodes]
    return has_each and list(map(seams.function_of, nodes)) == functions


@_trial(seams.function_backwards, "the backward of an autograd.Function", hides_writes=True)
def _sees_function_backwards() -> bool:
    listener, results = _Listener(), [each.apply(_leaf()) for each in _custom_functions()]
    with seams.function_backwards(listener.around):
        is_heard = listener.hears(*(each.backward for each in results))
    return is_heard and internals.is_python_node(listener.heard[0][0])


@_trial(seams.ways_out, "values that leave torch")
def _sees_ways_out() -> bool:
    x, listener = _leaf().detach(), _Listener()
    with seams.ways_out(lambda what, run, *_: listener.around(run)):
        return listener.hears(x.numpy, x.__array__, x.tolist, x.__repr__, lambda: pickle.dumps(x))


@_trial(seams.subclass_constructors, "the making of a Tensor subclass")
def _sees_subclasses() -> bool:
    class Tagged(Tensor): ...

    listener = _Listener()
    with seams.subclass_constructors(listener.around):
        return listener.hears(lambda: Tagged([1.0]))


@_trial(seams.higher_order_ops, "torch.cond and its kin", hides_writes=True)
def _sees_higher_order_ops() -> bool:
    x, cond = _leaf().detach(), torch.ops.higher_order.cond
    with seams.higher_order_ops():
        return cond in _ops_of(lambda: cond(x > 0, torch.sin, torch.cos, (x,)))


@_trial(seams.assignments, "the parameters and buffers that a model gains")
def _sees_assignments() -> bool:
    module, listener = nn.Module(), _Listener()
    with seams.assignments(listener.note):
        return listener.hears(
            lambda: setattr(module, "weight", nn.Parameter(_leaf())),
            lambda: module.register_buffer("mean", _leaf()),
            lambda: setattr(module, "child", nn.Module()),
        )


@_trial(seams.optimizer_steps, "optimizer steps")
def _sees_optimizer_steps() -> bool:
    class Outer(torch.optim.Optimizer):
        def step(self, closure: Any = None) -> Any:
            return inner.step()

    inner, listener = torch.optim.SGD([_leaf()]), _Listener()
    with seams.optimizer_steps(listener.note, lambda *_: listener.note(seams.in_inner_step())):
        Outer([_leaf()], {}).step()
    return [call[0] for call in listener.heard[1:]] == [inner, True, False]


@_trial(seams.compiled_calls, "compiled code", hides_writes=True)
def _sees_compiled_calls() -> bool:
    listener, graphs = _Listener(), _Listener()
    compiled = torch.compile(
        lambda x: x.sin(), backend=lambda graph, _: graphs.around(lambda: graph)
    )
    with seams.compiled_calls(listener.note):
        return listener.hears(lambda: compiled(_leaf())) and not graphs.heard


@_trial(seams.scripted_calls, "TorchScript", hides_writes=True)
def _sees_scripted_calls() -> bool:
    function, listener = torch.jit.CompilationUnit("def f(x):\n  return x.sin()\n").f, _Listener()
    with seams.scripted_calls(listener.around):
        return listener.hears(lambda: seams.run_unfused(function, lambda: function(_leaf())))


@_trial(seams.exports, "that a program is being exported")
def _sees_exports() -> bool:
    from torch.fx.experimental.proxy_tensor import make_fx

    module, inputs, listener = nn.ReLU(), (_leaf(),), _Listener(cuts=True)
    with seams.exports(listener.around):
        return listener.hears(
            lambda: torch.jit.trace(module, inputs),
            lambda: torch.export.export(module, inputs),
            lambda: make_fx(module)(*inputs),
        )


@_trial(seams.graph_captures, "that a CUDA graph is being captured")
def _sees_graph_captures() -> bool:
    """A trial must not open a GPU, so this one ends where a capture would begin."""
    graph: Any = torch.cuda.CUDAGraph
    listener = _Listener(cuts=True)
    with seams.graph_captures(listener.around, listener.around):
        return listener.hears(lambda: graph.capture_begin(None), lambda: graph.capture_end(None))


@_trial(seams.one_hot_whole, "a bad label in one_hot")
def _sees_one_hot() -> bool:
    labels = torch.zeros(1, dtype=torch.int64)
    with seams.one_hot_whole():
        return torch.ops.aten.one_hot.default in _ops_of(lambda: nn.functional.one_hot(labels, 2))


def _loader(**options: Any) -> DataLoader[Any]:
    """With a generator of its own, so that the program's random numbers stay as they are."""
    samples: Any = [0.0, 1.0]
    return DataLoader(samples, 2, generator=torch.Generator(), **options)


@_trial(seams.fetches, "which sample holds a bad value")
def _sees_fetches() -> bool:
    listener = _Listener()
    with seams.fetches(listener.around):
        next(iter(_loader()))
    ((fetcher, indices),) = listener.heard
    # A trace stands in for these two.
    fetcher.dataset, fetcher.collate_fn = [2.0, 3.0], sum
    return fetcher.auto_collation and fetcher.fetch(indices) == 5


@_trial(seams.batches, "the batches of a DataLoader")
def _sees_batches() -> bool:
    loader, listener = _loader(), _Listener()
    with seams.batches(listener.around):
        next(iterator := iter(loader))
    has_facts = seams.loader_facts(iterator) == (2, False)
    return listener.heard == [(iterator,)] and has_facts and seams.dataset_of(iterator) == [0, 1]


def _start_a_worker(note: Callable[[Any], object]) -> None:
    """Goes as far as the process would be made, and notes what it would run."""

    class Context(multiprocessing.context.ForkContext):
        @staticmethod
        def Process(*, target: Any, **_: Any) -> Any:  # type: ignore[override]
            note(target)
            raise _Cut

    with contextlib.suppress(_Cut):
        iter(_loader(num_workers=1, multiprocessing_context=Context()))


@_trial(seams.worker_starts, "inside a DataLoader's workers")
def _sees_worker_starts() -> bool:
    listener = _Listener()
    with seams.worker_starts(listener.around):
        return listener.hears(lambda: _start_a_worker(id))


@_trial(seams.loader_workers, "inside a DataLoader's workers")
def _sees_worker_loop() -> bool:
    loop, targets = functools.partial(seams.worker_loop), _Listener()
    with seams.loader_workers(loop):
        _start_a_worker(targets.note)
    return targets.heard == [(loop,)]
