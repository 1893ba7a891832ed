"""What the math ops add to the router: their reference, and gradients that stay finite in it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from numguard._core import gateway, messages, orders, registration
from numguard._core.arrays import dense_values
from numguard._core.messages import Fault
from numguard._core.policy import counts_of, settle, settle_tensor
from numguard._core.router import Call, Inputs, Result, TensorOp
from numguard._text import counted
from numguard._torch import for_ops as internals
from numguard.errors import NonFiniteError, NumguardError
from numguard.ledger import Counts, Policy
from numguard.reasons import REASONS, SATURATED_GRADIENT
from numguard.reference import outcome
from numguard.reference.outcome import Outcome


class MathOp(TensorOp):
    unit = "element"
    hint = ""
    shown: Sequence[str] = ("x",)  # the names of the context's operands

    def __init__(self, name: str, stem: str = "") -> None:
        super().__init__(name, stem)
        if self.differentiable and self.family:
            self.registered_backward = registration.ByPolicy(
                f"{self.stem}_backward", f"Tensor gradient, {self.schema}", "Tensor[]",
                self._backward_kernel, self._backward_fake,
            )  # fmt: skip

    def reference(self, call: Call, inputs: Inputs) -> Outcome:
        raise NotImplementedError

    def reach(self, call: Call, marks: Tensor, inputs: Inputs, place: int) -> Tensor:
        """Which elements of input `place` get gradient from the marked elements of the result."""
        return marks.any()

    def uses_a_series(self, inputs: Inputs) -> bool:
        """Whether the reference has only the first `orders.ORDERS` derivatives."""
        return False

    def explain(self, label: str, fault: Fault) -> NumguardError:
        operands = list(zip(self.shown, fault.values, strict=False))
        return NonFiniteError(messages.describe(label, self.unit, fault, operands, self.hint))

    def route(self, call: Call, inputs: Inputs) -> Result:
        transformed = internals.is_transformed()
        if transformed or torch.is_grad_enabled():
            for place, x in enumerate(inputs):
                if x is not None and (
                    internals.needs_derivative(x) if transformed else x.requires_grad
                ):
                    call.wanted |= 1 << place
        return super().route(call, inputs)

    def transformed(self, call: Call, inputs: Inputs) -> Result:
        if self.uses_a_series(inputs):
            orders.require_few_levels(call.policy.label)
        # Nested forward AD through an autograd.Function is silently zero.
        if internals.in_forward_ad() or internals.is_compiling():
            value, mask = self.without_kernels(call, inputs)
        else:
            value, mask = _ByReference.apply(self, call, *inputs)
        return value, mask if call.with_mask else None

    unreadable = transformed

    def without_kernels(self, call: Call, inputs: Inputs) -> Result:
        value, genuine, codes, context = self.reference(call, inputs)
        shown = [dense_values(each.detach()) for each in context or self.context(call, inputs)[1]]
        _settle_op(call.policy, dense_values(codes), shown, self.number)
        return value, genuine

    def on_fault(self, given: Sequence[Any], counts: Counts, first: int) -> None:
        if count := counts[SATURATED_GRADIENT - 1]:
            policy = self.policy(given[0], given[2])
            return settle(policy, counts, lambda: _saturation_error(policy, count))
        super().on_fault(given, counts, first)

    def sum_to(
        self, full: Tensor, shape: tuple[int, ...], like: Tensor, on_bad: str, name: Any
    ) -> Tensor:
        """For the extension, where a broadcast gradient is too intricate for its own sum."""
        total, terms_finite = outcome.wide_sum(full, shape)
        total = saturated(total.to(like.dtype), terms_finite, self.policy(on_bad, name))
        return total.reshape(like.shape).to(like.device)

    def gradients(self, call: Call, gradient: Tensor, inputs: Inputs) -> list[Any]:
        functional = internals.in_func_transform()
        if functional or torch.is_grad_enabled() or internals.in_forward_ad():
            return self._reference_gradients(call, gradient, inputs, functional)
        if not internals.is_observed():
            return self._compute_gradients(call, gradient, inputs, functional=False)
        given = gradient, *inputs, *call.options, call.wanted, False
        found = iter(self.registered_backward(call.policy, *given, waits=self.waits(inputs)))
        return [next(found) if call.wants(place) else None for place in range(self.arity)]

    def _compute_gradients(
        self, call: Call, gradient: Tensor, inputs: Inputs, functional: bool
    ) -> list[Any]:
        found = self.native_backward(call.wanted, gradient, *call.for_entry(inputs))
        return found or self._reference_gradients(call, gradient, inputs, functional)

    def _reference_gradients(
        self, call: Call, gradient: Tensor, inputs: Inputs, functional: bool
    ) -> list[Any]:
        def takes_part(place: int, x: Tensor) -> bool:
            if call.wants(place) or not internals.in_func_transform():
                return call.wants(place)
            # `wanted` may miss an outer level. But a number's gradient would wait for the GPU.
            is_number = x.device != gradient.device and not internals.is_tracked(x)
            return x.is_floating_point() and not is_number

        places = [place for place, x in enumerate(inputs) if x is not None and takes_part(place, x)]

        def value(*chosen: Tensor) -> Tensor:
            replaced = dict(zip(places, chosen, strict=True))
            return self.reference(call, [replaced.get(k, x) for k, x in enumerate(inputs)]).value

        found = outcome.pull_back(value, [inputs[k] for k in places], gradient, functional)
        marks = ~gradient.isfinite()
        results: list[Any] = [None] * self.arity
        is_limited = self.uses_a_series(inputs) and not (functional or internals.in_forward_ad())
        for place, each in zip(places, found, strict=True):
            if is_limited and each.requires_grad:
                each = orders.limited(each, inputs[place], call.policy.label)
            spared = ~self.reach(call, marks, inputs, place).to(each.device)
            results[place] = saturated(each, spared, call.policy) if call.wants(place) else each
        return results

    def _backward_kernel(self, gradient: Tensor, *given: Any) -> list[Tensor]:
        call, inputs = self.from_schema(given)
        found = self._compute_gradients(call, gradient, inputs, functional=True)
        wanted = [each for place, each in enumerate(found) if call.wants(place)]
        return list(map(registration.laid_out, wanted, self._backward_fake(gradient, *given)))

    def _backward_fake(self, gradient: Tensor, *given: Any) -> list[Tensor]:
        call, inputs = self.from_schema(given)
        return [torch.empty_like(x) for place, x in enumerate(inputs) if call.wants(place)]


class _ByReference(torch.autograd.Function):
    """The reference, with gradients that saturate, in the form that `torch.func` accepts."""

    generate_vmap_rule = True

    @staticmethod
    def forward(op: MathOp, call: Call, *inputs: Any) -> Result:
        return op.without_kernels(call, inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.op, ctx.call, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Any) -> tuple[Any, ...]:
        return None, None, *ctx.op.gradients(ctx.call, gradient, ctx.saved_tensors)


def _saturation_error(policy: Policy, count: int) -> NonFiniteError:
    return NonFiniteError(
        f"{policy.label}: {counted(count, 'gradient')} overflowed in backward, from finite inputs "
        "and finite incoming gradients. An input is very close to a singular point. Raise eps, "
        'rescale the inputs, or use on_bad="fill" outside strict() to saturate them.'
    )


def saturated(gradient: Tensor, incoming_finite: Tensor, policy: Policy) -> Tensor:
    """The gradient made finite wherever the incoming one was, with the repairs counted."""
    gradient, repaired = outcome.saturate(gradient, incoming_finite)
    # Dynamo refuses to read a layout in a backward that it traces.
    local = repaired if internals.is_compiling() else dense_values(repaired)
    _count_op(policy, local.sum(), policy.op)
    return gradient


def _count(count: Tensor, *strings: str) -> Tensor:
    policy = Policy(*strings)
    settle_tensor(
        policy, counts_of(SATURATED_GRADIENT, count), lambda: _saturation_error(policy, int(count))
    )
    return count.new_zeros(())  # batched gradients can only pass through an op that has a result


def _settle(codes: Tensor, context: list[Tensor], number: int, label: str, mode: str) -> None:
    op = gateway.ops[number]
    counts = torch.stack([(codes == code + 1).sum() for code in range(len(REASONS))])

    def explain() -> NumguardError:
        first = messages.first_marked(codes != 0)
        return op.explain(label, Fault.among(context, counts.tolist(), codes.shape, first))

    settle_tensor(Policy(op.name, label, mode), counts, explain)


def _settle_vmap(
    info: Any, dims: Any, codes: Tensor, context: list[Tensor], number: int, *strings: str
) -> Any:
    whole = [
        registration.batch_first(x, dim, info.batch_size)
        for x, dim in zip([codes, *context], [dims[0], *dims[1]], strict=True)
    ]
    return _settle_op(Policy("", *strings), whole[0], whole[1:], number), None


def _count_vmap(info: Any, dims: Any, count: Tensor, *strings: str) -> Any:
    return _count_op(Policy(*strings), count.sum(), strings[0]), None


_count_op: Any = registration.ByPolicy(
    "count_saturated",
    "Tensor count, str op",
    "Tensor",
    _count,
    lambda count, *_: count.new_empty(()),
    vmap=_count_vmap,
)
_settle_op = registration.ByPolicy(
    "settle",
    "Tensor codes, Tensor[] context, int op",
    "()",
    _settle,
    lambda *_: None,
    vmap=_settle_vmap,
)
