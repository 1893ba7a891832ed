"""Which parameters have no gradient, and why."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from numguard._text import listing
from numguard._torch.for_tracing import leaves_behind
from numguard._trees import named_leaves
from numguard.optimizer_state.gathered import Model, as_module
from numguard.optimizer_state.parameters import Optimizers, as_optimizers, held_parameters

_ADVICE = {
    "frozen": "requires_grad is False. Call requires_grad_() on what should train.",
    "not_in_graph": (
        "the loss does not depend on these. Look for detach(), torch.no_grad(), .item() or a "
        "trip through NumPy on the way from the model to the loss."
    ),
    "no_backward": "backward() has not run since the gradients were last cleared.",
    "not_in_model": (
        "the optimizer holds tensors that the model does not. If they were replaced, rebuild "
        "the optimizer or use numguard.remap_optimizer_rows."
    ),
    "not_in_optimizer": "the model trains these, but no optimizer here holds them.",
}


@dataclass(frozen=True)
class MissingGrad:
    """A parameter that the next step would not update.

    Attributes:
        name: its name in the model.
        reason: `frozen`, `not_in_graph`, `no_backward`, `not_in_model` or `not_in_optimizer`.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> (loss := model.weight.sum()).backward()
        >>> missing_grads(model, optimizer, loss)[0].reason
        'not_in_graph'
    """

    name: str
    reason: str


def missing_grads(model: Model, optimizer: Optimizers, loss: Any = None) -> list[MissingGrad]:
    """The parameters that a step now would not update. Call it after `backward()`.

    Args:
        model: gives the parameters their names: a module, or a dict or function as for `StepGuard`.
        optimizer: one optimizer, or a list or dict of them.
        loss: a tensor or a nesting of them, with its graph. It tells a parameter that the loss does
            not depend on from one whose backward pass did not run.

    Returns:
        A `MissingGrad`, with a name and a reason, for each.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> (loss := model.weight.sum()).backward()
        >>> [each.name for each in missing_grads(model, optimizer, loss)]
        ['bias']
    """
    model = as_module(model)
    held = {
        id(parameter.tensor): parameter
        for each in as_optimizers(optimizer)
        for parameter in held_parameters(model, each)
    }
    terms = [leaf for _, leaf in named_leaves({"loss": loss}) if isinstance(leaf, Tensor)]
    reached = set(map(id, leaves_behind(terms)))  # a graph's structure outlives `backward()`
    everything = [*model.parameters(), *(parameter.tensor for parameter in held.values())]
    backward_ran = any(tensor.grad is not None for tensor in everything)

    missing = []
    for identity, parameter in held.items():
        if parameter.tensor.grad is not None:
            continue
        if identity in reached and parameter.tensor.requires_grad:
            reason = "no_backward"
        elif not parameter.model_names:
            reason = "not_in_model"
        elif not parameter.tensor.requires_grad:
            reason = "frozen"
        else:
            reason = "not_in_graph" if terms or backward_ran else "no_backward"
        missing.append(MissingGrad(parameter.name, reason))
    return missing + [
        MissingGrad(name, "not_in_optimizer")
        for name, tensor in model.named_parameters()
        if tensor.requires_grad and id(tensor) not in held
    ]


def describe_missing(missing: Sequence[MissingGrad]) -> str:
    """For each reason, the names and what to do."""
    lines = []
    for reason, advice in _ADVICE.items():
        if names := [each.name for each in missing if each.reason == reason]:
            lines += [f"  {reason} ({len(names)}): {listing(names)}", f"    {advice}"]
    return "\n".join(lines)
