"""Where in the user's program an op runs, and which forward line a backward op belongs to."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import sysconfig
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from numguard._torch import for_tracing as internals
from numguard.tracing.models import Models
from numguard.tracing.operators import familiar_name
from numguard.tracing.origin import Frame, Phase

_MOST_FRAMES = 4
_NODES_REMEMBERED = 2**18
_MOST_SHARED_SITES = 2**12
_NUMGUARD = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


# What the frames of one source file tell. An enum's members are too slow to look up per frame.
_NOTHING, _USER, _LIBRARY, _MODULE, _TENSOR, _CHECKPOINT, _SCALER, _ENGINE, _LAUNCHER = range(1, 10)
_TORCH_ROLES = {
    "nn/modules/module.py": _MODULE,
    "_tensor.py": _TENSOR,
    "utils/checkpoint.py": _CHECKPOINT,
    "amp/grad_scaler.py": _SCALER,
    "distributed/fsdp/sharded_grad_scaler.py": _SCALER,
    "autograd/graph.py": _ENGINE,
}
_roles: dict[str, int] = {}


def _role_of(filename: str) -> int:
    if filename.startswith(_TORCH):
        within = filename[len(_TORCH) :].replace(os.sep, "/")
        otherwise = _LIBRARY if within.startswith("optim/") else _NOTHING
        return _TORCH_ROLES.get(within, otherwise)
    if filename.startswith(_NUMGUARD):
        folders = filename[len(_NUMGUARD) :].split(os.sep)[:-1]
        return _USER if "demos" in folders else _LAUNCHER if "cli" in folders else _NOTHING
    if "site-packages" in filename or "dist-packages" in filename:
        return _LIBRARY
    return _NOTHING if filename.startswith((_STANDARD_LIBRARY, "<frozen")) else _USER


class Site(NamedTuple):
    user_frames: tuple[tuple[str, int, str], ...] = ()  # innermost first
    library_frame: tuple[str, int, str] | None = None  # inside the innermost of those
    module: weakref.ref[nn.Module] | None = None
    op: str | None = None  # where the kernel's or the node's own name would mislead

    @property
    def line(self) -> tuple[str | None, int | None]:
        frame = self.user_frames[0] if self.user_frames else self.library_frame
        return (None, None) if frame is None else frame[:2]

    @property
    def stack(self) -> tuple[Frame, ...]:
        frames = (*reversed(self.user_frames), self.library_frame)
        return tuple(Frame(*frame) for frame in frames if frame is not None)


class Context(NamedTuple):
    """All that is known about where one op ran."""

    site: Site
    phase: Phase
    op: str
    backward_code: Site | None = None  # the line in a custom `Function.backward`
    numerator: Any = None  # of `number / tensor`, which torch runs as a reciprocal
    scales_loss: bool = False


class _Stack:
    """One walk up the Python stack, as far as the backward engine if `inside_engine`."""

    __slots__ = ("frames", "library", "module", "numerator", "recomputing", "scales_loss")

    frames: list[tuple[str, int, str]]
    library: tuple[str, int, str] | None
    module: nn.Module | None
    numerator: Any

    def __init__(self, *, inside_engine: bool = False, outside_function: bool = False) -> None:
        self._start_afresh()
        self.recomputing = self.scales_loss = False
        frame: FrameType | None = sys._getframe(2)
        while frame is not None:
            code = frame.f_code
            filename = code.co_filename
            role = _roles.get(filename) or _roles.setdefault(filename, _role_of(filename))
            if outside_function and code.co_name == "forward" and code.co_varnames[:1] != ("self",):
                self._start_afresh()  # `Function.apply` has no frame of its own in every torch
            elif role == _NOTHING:
                pass
            elif role == _USER:
                if len(self.frames) < _MOST_FRAMES:
                    self.frames.append((filename, frame.f_lineno, code.co_name))
            elif role == _MODULE:
                if self.module is None and code.co_name == "_call_impl":
                    self.module = frame.f_locals["self"]
            elif role == _LIBRARY:
                if self.library is None and not self.frames:
                    self.library = filename, frame.f_lineno, code.co_name
            elif role == _ENGINE and inside_engine:
                if code.co_name == "_engine_run_backward":
                    break
            elif role == _TENSOR and code.co_name == "__rdiv__":
                self.numerator = frame.f_locals["other"]
            elif role == _CHECKPOINT:
                self.recomputing = True
            elif role == _SCALER:
                self.scales_loss = True
            elif role == _LAUNCHER:
                break
            frame = frame.f_back

    def _start_afresh(self) -> None:
        self.frames = []
        self.library = self.module = self.numerator = None


class Sites:
    """Autograd numbers its nodes in order, so a ring of sites maps backward to forward."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._ring: list[Site | None] = [None] * _NODES_REMEMBERED
        self._shared: dict[Site, Site] = {}
        self._first_node = self.next_node = internals.next_node_number()
        self._passes: list[bool] = []  # each running backward pass, and whether it builds a graph
        self.saw_scaler = False

    @property
    def in_backward(self) -> bool:
        return bool(self._passes)

    @contextlib.contextmanager
    def backward_pass(self, create_graph: bool) -> Iterator[None]:
        self._passes.append(create_graph)
        try:
            # On a device's own thread there is no Python stack, and nodes are numbered apart.
            with torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            self._passes.pop()

    def forget_nodes(self) -> None:
        self._ring.clear()

    def here(self) -> Site:
        return self._site(_Stack())

    def note_new_nodes(self) -> None:
        """Give the current site to the nodes made since the last op. A node precedes its op."""
        if self._passes:
            context = self.context("")
            site = self._share(context.site._replace(op=context.op or None))
        else:
            # A custom function runs with grad mode off, and its node belongs to the caller.
            site = self._site(_Stack(outside_function=not torch.is_grad_enabled()))
        end = internals.next_node_number()
        for number in range(max(self.next_node, end - _NODES_REMEMBERED), end):
            self._ring[number % _NODES_REMEMBERED] = site
        self.next_node = end

    def note_write_to_view(self, op: str) -> None:
        """Autograd is about to wrap this op's node in a `CopySlices`, which hides its name."""
        site = self._ring[(self.next_node - 1) % _NODES_REMEMBERED] or Site()
        self._ring[self.next_node % _NODES_REMEMBERED] = self._share(site._replace(op=op))
        self.next_node += 1

    def context(self, kernel: str) -> Context:
        node = internals.running_node() if self._passes else None
        stack = _Stack(inside_engine=node is not None)
        site = self._site(stack)
        op = site.op if site.op and kernel in ("reciprocal", "mul", "") else kernel
        if node is None:
            phase: Phase = "backward" if self._passes else "forward"
            return Context(site, phase, op, None, stack.numerator, stack.scales_loss)
        behind = self._site_of(node)
        builds_graph_anew = torch.is_grad_enabled() and not self._passes[-1]
        if stack.recomputing or stack.module is not None or builds_graph_anew:
            site = site._replace(
                user_frames=site.user_frames or behind.user_frames,
                module=site.module or behind.module,
            )
            return Context(site, "forward", op, None, stack.numerator)
        if site.user_frames and not internals.is_python_node(node):  # a hook
            return Context(site, "backward", op, None, stack.numerator)
        code = site if site.line[0] else None
        return Context(behind, "backward", behind.op or _forward_name(node), code)

    def _site_of(self, node: Any) -> Site:
        number = internals.node_number(node)
        if max(self._first_node, self.next_node - _NODES_REMEMBERED) <= number < self.next_node:
            return self._ring[number % _NODES_REMEMBERED] or Site()
        return self.here()  # its forward ran before the block, so this is the backward() call

    def _site(self, stack: _Stack) -> Site:
        self.saw_scaler |= stack.scales_loss
        module = None if stack.module is None else weakref.ref(stack.module)
        op = None if stack.numerator is None else "div"
        return self._share(Site(tuple(stack.frames), stack.library, module, op))

    def _share(self, site: Site) -> Site:
        """One object for each distinct site, so that the ring costs no memory as it fills."""
        shared = self._shared.get(site)
        if shared is None:
            if len(self._shared) == _MOST_SHARED_SITES:
                self._shared.clear()
            shared = self._shared[site] = site
            if site.module is not None:
                self._meet_outermost_module()
        return shared

    def _meet_outermost_module(self) -> None:
        frame: FrameType | None = sys._getframe()
        outermost = None
        while frame is not None:
            code = frame.f_code
            if code.co_name == "_call_impl" and _roles.get(code.co_filename) == _MODULE:
                outermost = frame
            frame = frame.f_back
        if outermost is not None:
            self._models.meet(outermost.f_locals["self"])


def _forward_name(node: Any) -> str:
    """`nll_loss` for `NllLossBackward0`. A custom function keeps its class name."""
    name = re.sub(r"(Backward\d*)+$", "", node.name().rpartition("::")[2])
    if registered := re.fullmatch(r"GeneratedBackwardFor_([^_]+)_(\w+)_[^_]+", name):
        return familiar_name(registered[2], registered[1])
    if internals.is_python_node(node):
        return name
    return familiar_name(re.sub(r"(?<=[a-z\d])(?=[A-Z][a-z])", "_", name).lower())
