"""The one router, for the calls that an op's native entry has declined.

Note [Routes]
- A public function first hands its arguments, as they are, to the op's native entry. That is all
  that a healthy eager call does. See Note [Entries] in csrc/bindings/call.h.
- Otherwise they are checked and tidied here, and take one of four routes. Forward AD and
  `torch.func` take the differentiable reference. A compiler, tracer or dispatch mode sees
  `torch.ops.numguard.<stem>`. Plain eager code tries the entry again. What the kernels cannot read
  even then takes the reference.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from numguard import ledger
from numguard._core import arguments, gateway, registration
from numguard._core.messages import Fault, unravel
from numguard._core.policy import capture_error, choose, settle
from numguard._torch import for_ops as internals
from numguard.errors import NumguardError
from numguard.ledger import Counts, Policy

Inputs = Sequence[Any]  # tensors, and None for one that is left out
Options = tuple[Any, ...]
Result = tuple[Tensor, Tensor | None]  # with the mask, if it is wanted


@dataclasses.dataclass(slots=True)
class Call:
    """Everything about one call but its tensors."""

    options: Options
    policy: Policy
    with_mask: bool = False
    wanted: int = 0  # bit k: input k needs a gradient
    shape: Sequence[int] = ()  # of input 0, where backward needs no more of it

    def wants(self, place: int) -> bool:
        return bool(self.wanted >> place & 1)

    def for_entry(self, inputs: Inputs) -> tuple[Any, ...]:
        label = self.policy.label
        if ledger.switches.locate and any(isinstance(x, Tensor) and x.is_cuda for x in inputs):
            label = ledger.placed(label)
        return self.policy.mode, self.with_mask, label or ..., *self.options, *inputs


class Op:
    """The Python half of an op. The extension reads these attributes, and calls these methods."""

    family = ""
    rule = ""
    modes: tuple[str, ...] = ("fill", "warn", "raise")
    autocasts = False  # whether CUDA's autocast runs its namesake in float32
    function: Any = None
    apply: Any = None
    number: int
    native: Any
    native_forward: Any
    native_backward: Any

    def __init__(self, name: str) -> None:
        self.name = name
        gateway.register(self)

    def policy(self, on_bad: str, name: Any) -> Policy:
        """From what an entry was given."""
        return Policy(self.name, "" if name is ... else ledger.unplaced(name or self.name), on_bad)

    def ledger_slot(self, name: str | None) -> int:
        assert gateway.kernels is not None
        return gateway.kernels.slot(Policy(self.name, name or self.name, "fill"))

    def refuse_capture(self, on_bad: str, name: str | None) -> None:
        raise capture_error(self.policy(on_bad, name))


class TensorOp(Op):
    """From tensors to a value and a mask. A subclass says how to tidy, allocate and explain."""

    inputs_schema = options_schema = ""
    differentiable = True
    has_quiet_calls = False
    vmap: Any = None

    def __init__(self, name: str, stem: str = "", registers: bool = True) -> None:
        self.stem = stem or name.removeprefix("safe_").strip("_")
        self.arity, self.option_count = (
            each.count(",") + bool(each) for each in (self.inputs_schema, self.options_schema)
        )
        self.ends_in_list = "[]" in self.inputs_schema
        parts = self.inputs_schema, self.options_schema, "int wanted, bool with_mask"
        self.schema = ", ".join(filter(None, parts))
        if self.differentiable:
            backward = staticmethod(
                lambda ctx, *incoming: self.resume_backward(ctx.state, ctx.saved_tensors, *incoming)
            )
            title = f"Safe{self.stem.title().replace('_', '')}"
            self.function = type(title, (torch.autograd.Function,), {"backward": backward})
            self.apply = internals.bare_apply(self.function)
        if self.family and registers:
            self.registered = registration.ByPolicy(
                self.stem, self.schema, "(Tensor, Tensor)", self._kernel, self._fake,
                quiet=self.has_quiet_calls, vmap=self.vmap,
                autograd=(self._keep, self._backward) if self.differentiable else None,
            )  # fmt: skip
        super().__init__(name)

    def tidy(self, options: Options, inputs: Inputs) -> tuple[Options, Inputs]:
        """Checked, and as the schema has them. Tensors that an entry takes stay as they are."""
        return options, inputs

    def allocate(self, call: Call, inputs: Inputs) -> Result:
        raise NotImplementedError

    def without_kernels(self, call: Call, inputs: Inputs) -> Result:
        """The result from plain torch ops, with its faults settled."""
        raise NotImplementedError

    def gradients(self, call: Call, gradient: Tensor, inputs: Inputs) -> list[Any]:
        """For each input. `inputs` are those of `to_save`."""
        raise NotImplementedError

    def waits(self, inputs: Inputs) -> bool:
        """Whether it waits for a GPU in every mode, as its namesake does."""
        return False

    def to_save(self, call: Call, inputs: Inputs) -> Inputs:
        return inputs

    def context(self, call: Call, inputs: Inputs) -> tuple[Sequence[int], Sequence[Any]]:
        """The shape over which faults are counted, and the operands that an error shows."""
        raise NotImplementedError

    def explain(self, label: str, fault: Fault) -> NumguardError:
        raise NotImplementedError

    def enter(self, out: Any, *given: Any) -> Any:
        """A whole public function. `given` is `(on_bad, return_mask, name, *options, *inputs)`."""
        if out is None and not is_dynamo_compiling():
            result = self.native(*given)
            if result is not None:
                return result
        return self.run(out, *given)

    def run(self, out: Any, on_bad: str, return_mask: bool, name: str | None, *rest: Any) -> Any:
        policy = choose(self.name, on_bad, name, self.modes)
        options, inputs = rest[: self.option_count], rest[self.option_count :]
        value, mask = self.evaluate(
            Call(options, policy, bool(return_mask)), arguments.snapshots(inputs)
        )
        return arguments.deliver(value, mask, arguments.wants_numpy(*inputs), self.name, out)

    def evaluate(self, call: Call, inputs: Inputs) -> Result:
        """From the user's own arguments."""
        call.options, inputs = self.tidy(call.options, inputs)
        return self.route(call, inputs)

    def route(self, call: Call, inputs: Inputs) -> Result:
        if internals.is_transformed():
            return self.transformed(call, inputs)
        if internals.is_observed():
            return self.observed(call, inputs)
        return self.eagerly(call, inputs)

    def transformed(self, call: Call, inputs: Inputs) -> Result:
        return self.observed(call, inputs)

    def eagerly(self, call: Call, inputs: Inputs) -> Result:
        result = self.native(*call.for_entry(inputs))
        if result is None:
            return self.unreadable(call, inputs)
        return result if call.with_mask else (result, None)

    def unreadable(self, call: Call, inputs: Inputs) -> Result:
        return self.observed(call, inputs)

    def observed(self, call: Call, inputs: Inputs) -> Result:
        given = *self._nested(inputs), *call.options, call.wanted, call.with_mask
        value, mask = self.registered(call.policy, *given, waits=self.waits(inputs))
        return value, mask if call.with_mask else None

    def compute(self, call: Call, inputs: Inputs) -> Result:
        """What the registered op does."""
        result = self.native_forward(call.wanted, *call.for_entry(inputs))
        if result is None:
            return self.without_kernels(call, inputs)
        return result if call.with_mask else (result, None)

    def on_fault(self, given: Sequence[Any], counts: Counts, first: int) -> None:
        def explain() -> NumguardError:
            with torch.no_grad():
                call, inputs = self._from_entry(given)
                shape, context = self.context(call, inputs)
                return self.explain(call.policy.label, Fault.among(context, counts, shape, first))

        settle(self.policy(given[0], given[2]), counts, explain)

    def deferred_error(
        self, label: str, counts: Counts, shape: Any, first: int, values: Any, *_: Any
    ) -> NumguardError:
        return self.explain(label, Fault(counts, shape, unravel(first, shape), values))

    def resume_backward(
        self, state: Any, saved: Inputs, gradient: Tensor | None
    ) -> tuple[Any, ...]:
        """For a backward pass that the entry's own autograd.Function has declined."""
        given, wanted, shape, count = state
        if gradient is None:
            return (None,) * (count + 1)
        first = len(given) - count
        both = [kept if x is None else x for kept, x in zip(given[first:], saved, strict=False)]
        call, inputs = self._from_entry((*given[:first], *both))
        call.wanted, call.shape = wanted, shape or ()
        return *self.gradients(call, gradient, inputs), None

    def _from_entry(self, given: Sequence[Any]) -> tuple[Call, Inputs]:
        on_bad, with_mask, name, *rest = given
        options, inputs = self.tidy(tuple(rest[: self.option_count]), rest[self.option_count :])
        return Call(options, self.policy(on_bad, name), with_mask), inputs

    def _nested(self, inputs: Inputs) -> Inputs:
        last = self.arity - 1
        return [*inputs[:last], list(inputs[last:])] if self.ends_in_list else inputs

    def from_schema(self, given: Sequence[Any]) -> tuple[Call, Inputs]:
        *options, wanted, with_mask, label, mode = given[self.arity :]
        inputs = given[: self.arity]
        call = Call(tuple(options), Policy(self.name, label, mode), with_mask, wanted)
        return call, [*inputs[:-1], *inputs[-1]] if self.ends_in_list else inputs

    def _kernel(self, *given: Any) -> tuple[Tensor, Tensor]:
        call, inputs = self.from_schema(given)
        value, mask = self.compute(call, inputs)
        promised, promised_mask = self._fake(*given)
        mask = registration.laid_out(mask, promised_mask) if call.with_mask else promised_mask  # type: ignore[arg-type]
        return registration.laid_out(value, promised), mask

    def _fake(self, *given: Any) -> tuple[Tensor, Tensor]:
        value, mask = self.allocate(*self.from_schema(given))
        return value, value.new_empty(0, dtype=torch.bool) if mask is None else mask

    def _keep(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.call, tensors = self.from_schema(inputs)
        ctx.call.wanted = sum(
            1 << k for k, x in enumerate(tensors) if x is not None and x.requires_grad
        )
        ctx.save_for_backward(*self.to_save(ctx.call, tensors))

    def _backward(self, ctx: Any, gradient: Tensor, _: Any) -> tuple[Any, ...]:
        found = self.gradients(ctx.call, gradient, ctx.saved_tensors)
        return *self._nested(found), *[None] * (self.option_count + 4)
