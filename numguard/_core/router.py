"""What all math ops share: which route a call takes, autograd, and registration.

Note [Routes]
- Plain eager code calls the kernel directly, inside an `autograd.Function` only if a gradient is
  needed. The dispatcher would cost more than a small op does.
- A compiler, tracer or dispatch mode sees `torch.ops.numguard.<stem>` and `<stem>_backward`.
- Forward AD, `torch.func` and double backward take the differentiable reference. So does any
  tensor that the kernels cannot read.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from numguard._core import messages, registration, saturation
from numguard._core.gateway import Unreadable
from numguard._core.policy import settle, settle_codes
from numguard._torch import for_ops as internals
from numguard.errors import NonFiniteError, NumguardError
from numguard.ledger import Counts, Policy
from numguard.ops.finite.leaves import dense_values
from numguard.reasons import SATURATED_GRADIENT
from numguard.reference.outcome import Outcome

Inputs = Sequence[Any]  # tensors, and None for one that is left out
_BY_STEM: dict[str, GuardedOp] = {}


@dataclasses.dataclass(slots=True)
class Call:
    """Everything about one call but its tensors."""

    op: GuardedOp
    options: tuple[Any, ...]
    wanted: int  # bit k: input k needs a gradient
    with_mask: bool
    policy: Policy

    def wants(self, place: int) -> bool:
        return bool(self.wanted >> place & 1)


class GuardedOp:
    """A subclass says how to allocate, run and explain its op. This class does the rest."""

    unit = "element"
    hint = ""
    differentiable = True

    def __init__(
        self, stem: str, inputs: str, options: str, shown: Sequence[str], public: str = ""
    ) -> None:
        """`inputs` and `options` are parts of a schema. `shown` names the reference's context."""
        self.stem, self.name, self.shown = stem, public or f"safe_{stem}", shown
        self.arity = inputs.count(",") + 1
        _BY_STEM[stem] = self
        tail = f"{inputs}, {options}, int wanted, bool with_mask, str label, str on_bad"
        self.forward_op = registration.define(
            f"{stem}({tail}) -> (Tensor, Tensor)",
            self._forward_kernel,
            self._forward_fake,
            checks=True,
            autograd=(self._keep_for_backward, self._registered_backward)
            if self.differentiable
            else None,
        )
        if self.differentiable:
            schema = f"{stem}_backward(Tensor gradient, {tail}) -> Tensor[]"
            self.backward_op = registration.define(
                schema, self._backward_kernel, self._backward_fake
            )

    def allocate(self, call: Call, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        """The value and, if it is wanted, the mask, both uninitialised."""
        raise NotImplementedError

    def forward(self, call: Call, inputs: Inputs) -> tuple[Tensor, Tensor | None, Counts | None]:
        """Run the kernel, or raise `Unreadable`."""
        raise NotImplementedError

    def backward(
        self, call: Call, gradient: Tensor, inputs: Inputs
    ) -> tuple[list[Any], Counts | None]:
        """Each input's gradient or None, from the kernel; or raise `Unreadable`."""
        raise NotImplementedError

    def reference(self, call: Call, inputs: Inputs) -> Outcome:
        raise NotImplementedError

    def reach(self, call: Call, marks: Tensor, inputs: Inputs, place: int) -> Tensor:
        """Which elements of input `place` get gradient from the marked elements of the result."""
        return marks.any()

    def explain(self, label: str, codes: Tensor, context: Sequence[Tensor]) -> NumguardError:
        operands = list(zip(self.shown, context, strict=True))
        return NonFiniteError(messages.describe(label, self.unit, codes, operands, self.hint))

    def __call__(
        self, inputs: Inputs, options: tuple[Any, ...], policy: Policy, with_mask: bool
    ) -> tuple[Tensor, Tensor | None]:
        transformed = internals.is_transformed()
        wanted = 0
        if transformed or torch.is_grad_enabled():
            for place, x in enumerate(inputs):
                if x is not None and (
                    internals.needs_derivative(x) if transformed else x.requires_grad
                ):
                    wanted |= 1 << place
        call = Call(self, options, wanted, with_mask, policy)
        if transformed:
            # Nested forward AD through an autograd.Function is silently zero.
            if internals.in_forward_ad() or internals.is_compiling():
                value, mask = self._by_reference(call, inputs)
            else:
                value, mask = _Transformable.apply(call, *inputs)
        elif internals.is_observed():
            value, mask = self.forward_op(*inputs, *options, wanted, with_mask, *policy[1:])
        elif wanted:
            value, mask = _Eager.apply(call, *inputs)
        else:
            return self._compute(call, inputs)
        return value, mask if with_mask else None

    def _compute(self, call: Call, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        try:
            value, mask, counts = self.forward(call, inputs)
        except Unreadable:
            value, mask = self._by_reference(call, inputs)
            return value, mask if call.with_mask else None
        if counts is not None:
            settle(call.policy, counts, lambda: self._error(call, inputs))
        return value, mask

    def _error(self, call: Call, inputs: Inputs) -> NumguardError:
        # The kernels only count. The details come from a second, slower look.
        with torch.no_grad():
            outcome = self.reference(call, inputs)
            return self.explain(call.policy.label, outcome.codes, outcome.context)

    def _by_reference(self, call: Call, inputs: Inputs) -> tuple[Tensor, Tensor]:
        value, genuine, codes, context = self.reference(call, inputs)
        shown = [dense_values(each.detach()) for each in context]
        _settle_op(dense_values(codes), shown, self.stem, *call.policy[1:])
        return value, genuine

    def gradients(self, call: Call, gradient: Tensor, inputs: Inputs) -> list[Any]:
        if internals.in_func_transform():
            return self._reference_gradients(call, gradient, inputs, functional=True)
        if torch.is_grad_enabled() or internals.in_forward_ad():
            return self._reference_gradients(call, gradient, inputs, functional=False)
        if not internals.is_observed():
            return self._compute_gradients(call, gradient, inputs, functional=False)
        found = iter(
            self.backward_op(gradient, *inputs, *call.options, call.wanted, False, *call.policy[1:])
        )
        return [next(found) if call.wants(place) else None for place in range(self.arity)]

    def _compute_gradients(
        self, call: Call, gradient: Tensor, inputs: Inputs, functional: bool
    ) -> list[Any]:
        try:
            found, counts = self.backward(call, gradient, inputs)
        except Unreadable:
            return self._reference_gradients(call, gradient, inputs, functional)
        if counts is not None:
            count = counts[SATURATED_GRADIENT - 1]
            settle(call.policy, counts, lambda: saturation.saturation_error(call.policy, count))
        return found

    def _reference_gradients(
        self, call: Call, gradient: Tensor, inputs: Inputs, functional: bool
    ) -> list[Any]:
        """`functional` where plain autograd is switched off: in a transform, or inside an op."""
        # Under a transform `wanted` may miss an outer level, so every float input takes part.
        everything = internals.in_func_transform()
        places = [
            place
            for place, x in enumerate(inputs)
            if x is not None and (x.is_floating_point() if everything else call.wants(place))
        ]

        def value(*chosen: Tensor) -> Tensor:
            replaced = dict(zip(places, chosen, strict=True))
            return self.reference(call, [replaced.get(k, x) for k, x in enumerate(inputs)]).value

        if functional:
            found = torch.func.vjp(value, *[inputs[place] for place in places])[1](gradient)
        else:
            create_graph = torch.is_grad_enabled()
            with torch.enable_grad():
                # Aliases keep apart inputs that are the same, or depend on one another.
                aliases = [inputs[place].view_as(inputs[place]) for place in places]
                found = torch.autograd.grad(
                    value(*aliases), aliases, gradient, create_graph=create_graph
                )
        marks = ~gradient.isfinite()
        results: list[Any] = [None] * self.arity
        for place, each in zip(places, found, strict=True):
            spared = ~self.reach(call, marks, inputs, place).to(each.device)
            results[place] = (
                saturation.saturated(each, spared, call.policy) if call.wants(place) else each
            )
        return results

    def _unpack(self, arguments: Sequence[Any]) -> tuple[Call, Inputs]:
        *options, wanted, with_mask, label, mode = arguments[self.arity :]
        policy = Policy(self.name, label, mode)
        return Call(self, tuple(options), wanted, with_mask, policy), arguments[: self.arity]

    def _forward_kernel(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        value, mask = self._compute(*self._unpack(arguments))
        promised_value, promised_mask = self._forward_fake(*arguments)
        return _laid_out(value, promised_value), promised_mask if mask is None else _laid_out(
            mask, promised_mask
        )

    def _forward_fake(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        value, mask = self.allocate(*self._unpack(arguments))
        return value, registration.no_mask(value) if mask is None else mask

    def _backward_kernel(self, gradient: Tensor, *arguments: Any) -> list[Tensor]:
        call, inputs = self._unpack(arguments)
        found = self._compute_gradients(call, gradient, inputs, functional=True)
        return [
            _laid_out(found[k], torch.empty_like(x)) for k, x in enumerate(inputs) if call.wants(k)
        ]

    def _backward_fake(self, gradient: Tensor, *arguments: Any) -> list[Tensor]:
        call, inputs = self._unpack(arguments)
        return [torch.empty_like(x) for place, x in enumerate(inputs) if call.wants(place)]

    def _keep_for_backward(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.call, tensors = self._unpack(inputs)
        ctx.call.wanted = sum(
            1 << k for k, x in enumerate(tensors) if x is not None and x.requires_grad
        )
        ctx.save_for_backward(*tensors)

    def _registered_backward(self, ctx: Any, gradient: Tensor, _: Any) -> tuple[Any, ...]:
        return (
            *self.gradients(ctx.call, gradient, ctx.saved_tensors),
            *[None] * (len(ctx.call.options) + 4),
        )


def _laid_out(tensor: Tensor, promised: Tensor) -> Tensor:
    """A compiler relies on the strides that the fake kernel gave."""
    same = tensor.stride() == promised.stride() and tensor.storage_offset() == 0
    return tensor if same else promised.copy_(tensor)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        ctx.call = call
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return call.op._compute(call, inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: Any) -> tuple[Any, ...]:
        if gradient is None:
            return (None,) * (1 + ctx.call.op.arity)
        return (None, *ctx.call.op.gradients(ctx.call, gradient, ctx.saved_tensors))


class _Transformable(torch.autograd.Function):
    """The reference, with gradients that saturate, in the form that `torch.func` accepts."""

    generate_vmap_rule = True
    backward = staticmethod(_Eager.backward)

    @staticmethod
    def forward(call: Call, *inputs: Any) -> tuple[Tensor, Tensor]:
        return call.op._by_reference(call, inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[1:])


def _settle(codes: Tensor, context: list[Tensor], stem: str, label: str, mode: str) -> None:
    op = _BY_STEM[stem]
    settle_codes(Policy(op.name, label, mode), codes, lambda: op.explain(label, codes, context))


def _settle_vmap(
    info: Any, in_dims: Any, codes: Tensor, context: list[Tensor], *rest: str
) -> tuple[None, None]:
    whole = [
        registration.batch_first(x, dim, info.batch_size)
        for x, dim in zip(context, in_dims[1], strict=True)
    ]
    _settle_op(registration.batch_first(codes, in_dims[0], info.batch_size), whole, *rest)
    return None, None


_settle_op = registration.define(
    "settle(Tensor codes, Tensor[] context, str stem, str label, str on_bad) -> ()",
    _settle,
    lambda *_: None,
    checks=True,
    vmap=_settle_vmap,
)
