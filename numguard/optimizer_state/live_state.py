"""Checks on the state of a running optimizer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from numguard._text import indented, listing
from numguard._trees import named_leaves
from numguard.errors import OptimizerStateError
from numguard.ops.finite.check import check_finite_
from numguard.ops.finite.report import FiniteReport
from numguard.optimizer_state.gathered import Model, as_module
from numguard.optimizer_state.parameters import (
    Optimizers,
    as_optimizers,
    held_parameters,
    parameters_of,
)
from numguard.optimizer_state.shapes import ShapeRule


def check_optimizer_state(model: Model, optimizer: Optimizers) -> None:
    """Raise `OptimizerStateError` unless an optimizer's state fits the model and is finite.

    It finds wrong shapes, parameters that the model no longer has, and NaN or inf moments.

    Args:
        model: the module that is trained, or a dict or function as for `StepGuard`.
        optimizer: one optimizer, or a list or dict of them.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> model(torch.ones(2)).backward()
        >>> optimizer.step()
        >>> check_optimizer_state(model, optimizer)
    """
    model, optimizers = as_module(model), as_optimizers(optimizer)
    misfits, orphans, reports = [], [], []
    for each in optimizers:
        held = held_parameters(model, each)
        entries = [each.state.get(parameter.tensor, {}) for parameter in held]
        rule = ShapeRule(entries, (tuple(parameter.tensor.shape) for parameter in held))
        for parameter, entry in zip(held, entries, strict=True):
            shape = tuple(parameter.tensor.shape)
            if misfit := rule.misfit(entry, shape):
                misfits.append(f"{parameter.name}: {misfit}")
            if not parameter.model_names:
                orphans.append(f"{parameter.name} {shape}: in the optimizer, but not in the model")
        orphans += _stranded_state(each)
        named = {parameter.name: entry for parameter, entry in zip(held, entries, strict=True)}
        reports.append(nonfinite_state(named))
    report = FiniteReport.merge(*reports)

    sections = []
    if misfits:
        sections.append(
            f"optimizer state does not fit its parameters:\n{indented(misfits)}\n"
            "Load checkpoints with numguard.load_optimizer_state, and resize parameters with "
            "numguard.remap_optimizer_rows."
        )
    if orphans:
        trained = {id(parameter) for each in optimizers for parameter in parameters_of(each)}
        idle = [
            name
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and id(parameter) not in trained
        ]
        sections.append(
            f"the optimizer has orphans:\n{indented(orphans)}\n"
            + (f"Meanwhile no optimizer updates {listing(idle)}.\n" if idle else "")
            + "Replace a parameter with numguard.remap_optimizer_rows, or rebuild the optimizer."
        )
    if not report.ok:
        sections.append(
            f"in the optimizer's state, {report}\n"
            "Go back to an earlier checkpoint, or delete that parameter's entry in optimizer.state."
        )
    if sections:
        raise OptimizerStateError("\n".join(sections), report=report)


def nonfinite_state(named: Mapping[str, Any]) -> FiniteReport:
    """Check the tensors in optimizer state. A Python inf there is a sentinel, not a moment."""
    leaves = named_leaves(named, on_unknown=lambda name, item: None)
    tensors = [(name, leaf) for name, leaf in leaves if isinstance(leaf, Tensor)]
    return check_finite_(tensors, on_bad="report")


def _stranded_state(optimizer: Optimizer) -> list[str]:
    listed = set(map(id, parameters_of(optimizer)))
    return [
        f"a tensor of shape {tuple(key.shape)}: has state, but is in no parameter group"
        for key, entry in optimizer.state.items()
        if isinstance(key, Tensor) and entry and id(key) not in listed
    ]
