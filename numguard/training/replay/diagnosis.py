"""What the replay of a bad step shows: its line, or why it came out clean."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from numguard._text import listing
from numguard._torch import for_tracing, for_training, seams
from numguard.ops.finite.check import all_finite
from numguard.tracing.session import Trace
from numguard.training.guard import huge, spikes
from numguard.training.guard.parts import Parts
from numguard.training.guard.result import Request
from numguard.training.guard.verdict import Flag, Measure
from numguard.training.replay.incident import Incident
from numguard.training.replay.inputs import bits_of
from numguard.training.replay.rounds import Round, StepCall

_CLEAN = "was clean when replayed"
_NOT_PUT_BACK = "something that a replay cannot put back, such as a counter or another iterator"


class Diagnosis:
    """Traces the replay of `bad` up to the call that was skipped, and fills in `incident`."""

    def __init__(self, parts: Parts, bad: Round, call: StepCall, incident: Incident) -> None:
        self._parts, self._call, self._incident = parts, call, incident
        self._inputs = bad.inputs.bits()  # now, since the replay may write to them
        self._trace = Trace([parts.model], None, first_step=incident.step - 1)
        self._tracing = contextlib.ExitStack()
        self._clean = ""
        self._nodes_in_backward = 0

    def begin(self) -> None:
        self._tracing.enter_context(seams.backward_passes(self._count_nodes))
        self._tracing.enter_context(for_tracing.left_in_any_order(self._trace))
        self.again = Round()  # what is noted of the replay

    def judge(self, request: Request) -> None:
        """At the call that was skipped. Every rank gets here, and all hear whether any went bad."""
        nodes = self.again.nodes_so_far()
        terms = (term for _, term in request.terms if isinstance(term, Tensor))
        self._incident.origin = next(filter(None, map(self._trace.origin, terms)), None)
        if not for_training.is_in_backward():  # whose stack of modes is a copy of the loop's
            self._tracing.close()
        with torch.no_grad():
            verdict = self._parts.ask_all_ranks(self._is_bad_here(request))
            self._incident.reproduced = bool(verdict.ranks_with(Flag.STATE))
            if not self._incident.reproduced:
                self._clean = self._why_clean(request, nodes)

    def end(self) -> str:
        """Returns the incident's note."""
        self._tracing.close()
        incident = self._incident
        gaps = "".join(f" In the replay, {each}." for each in self._trace.unseen)
        if incident.reproduced is False:
            incident.origin = None  # a harm that the guard excuses, as in an ignored buffer
            fate = "stays skipped" if self._call.taken.result.skipped else "was taken"
            return f"{_CLEAN}, {self._clean}. The step {fate}.{gaps}"
        if incident.reproduced and self._call.taken.verdict.faults()[:1] == [Flag.HUGE]:
            incident.origin = None
            return "had a huge gradient again when replayed, so the batch is the cause."
        incident.origin = self._trace.harm or incident.origin
        if incident.origin is not None:
            incident.reproduced = True
            return "went bad again when replayed:"
        if incident.reproduced is None:
            return "was replayed, but the loop did not reach guard.step after the same items."
        if incident.cause == "spike":
            return "spiked again when replayed, so the batch is the cause. Its values are finite."
        return f"went bad again when replayed, but no traced op made the value.{gaps}"

    def _count_nodes(self, run: Callable[[], Any], *_: Any) -> Any:
        """Backward can make nodes too. On a GPU, the first run made them in another thread."""
        before = for_tracing.next_node_number()
        result = run()
        self._nodes_in_backward += for_tracing.next_node_number() - before
        return result

    def _is_bad_here(self, request: Request) -> bool:
        """Only what was bad before counts: a scaler's overflow, say, is not the same fault."""
        parts, earlier = self._parts, self._call.taken.verdict
        stepping = [parts.gradients[at] for at in request.stepping]
        gradients = {
            name: gradient
            for each in stepping
            for gradient, name in zip(each.collect(), each.names, strict=True)
            if gradient is not None
        }
        terms = [term for _, term in request.terms]
        if self._incident.cause == "loss":
            return not all_finite(terms)
        is_scaled = parts.scale is not None and parts.scale.findings_of(stepping[0]) is None
        if earlier.faults()[0] is Flag.HUGE:
            scale = torch.tensor(earlier.own(Measure.SCALE))
            found = huge.find(list(gradients.items()), huge.Use(True, is_scaled), scale)
            return bool(earlier.own(Flag.HUGE) and huge.names_in(found))
        if self._incident.cause == "spike":
            again = parts.new_verdict()
            spikes.compare((math.inf, math.inf), terms, list(gradients.values()), again)
            return spikes.is_as_high(again, earlier, earlier.own(Measure.SCALE) if is_scaled else 1)
        named = gradients if self._incident.cause == "gradient" else parts.buffers.present_values()
        return not all_finite([named.get(each.name) for each in self._incident.report.bad])

    def _why_clean(self, request: Request, nodes: int) -> str:
        inputs, differing = self.again.inputs.bits(), []
        are_known = inputs is not None and self._inputs is not None
        if are_known and inputs != self._inputs:
            differing.append("the model's inputs")
        # The first run of compiled code had other nodes, and rounded in its own way.
        if not self._trace.unseen:
            losses = ([bits_of(x) for _, x in each.terms] for each in (request, self._call))
            was_sound = self._incident.cause in ("gradient", "buffer")
            if was_sound and next(losses) != next(losses):
                differing.append("the loss")
            elif not 0 <= nodes - self._call.nodes_before <= self._nodes_in_backward:
                differing.append("the ops that make the loss")
        if differing:
            return (
                f"but {listing(differing)} differed from the first time, so it was not the same "
                f"step. The loop depends on {_NOT_PUT_BACK}. To name the line, run the loop's "
                "body inside numguard.trace(model)"
            )
        if not self._call.taken.result.skipped:
            return "but with the weights that this step had moved, so it was not the same step"
        if not are_known or self._trace.unseen:
            return (
                "but it may not have been the same step. It may depend on compiled code, or on "
                f"{_NOT_PUT_BACK}"
            )
        return (
            "and the model's inputs were the same bits. The fault was transient, as from hardware, "
            f"a race or uninitialised memory, unless the loss depends on {_NOT_PUT_BACK}"
        )
