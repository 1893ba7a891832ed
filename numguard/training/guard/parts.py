"""The inside of a `StepGuard`, as far as replay, `protect` and the callbacks need it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from numguard._torch import for_training as internals
from numguard.optimizer_state.gathered import Gathered
from numguard.optimizer_state.parameters import parameters_of
from numguard.training.guard import accelerated
from numguard.training.guard.audit import Auditor
from numguard.training.guard.buffers import BufferKeeper
from numguard.training.guard.closures import Habits
from numguard.training.guard.gradients import Gradients
from numguard.training.guard.result import Terms
from numguard.training.guard.row_repair import RowRepair
from numguard.training.guard.scaling import LossScale
from numguard.training.guard.verdict import Company, Verdict


@dataclasses.dataclass
class Parts:
    """What a guard builds on its model and optimizers. None of it is pickled."""

    model: nn.Module
    gradients: list[Gradients]  # one for each optimizer
    buffers: BufferKeeper
    auditor: Auditor
    rows: RowRepair | None
    group: Company
    scale: LossScale | None = None
    # The losses of micro-batches, which wait for the step that ends their accumulation.
    earlier_terms: Terms = dataclasses.field(default_factory=list)
    # Whatever finds the loop's losses for the guard. A replay puts their attributes back.
    observers: list[object] = dataclasses.field(default_factory=list)
    habits: Habits = dataclasses.field(default_factory=Habits)
    is_flushed: bool = True  # whether every rank has read the last step's verdict
    is_applying: bool = False  # whether the guard itself is calling `optimizer.step`
    # Which of the model's parameters that no optimizer here holds are this guard's concern.
    covers: Callable[[Tensor], bool] = lambda _: True
    is_unasked: bool = False  # by the script, which thus cannot follow advice about options
    must_skip: bool = False  # the next step, whatever its gradients
    rewound_at: int = 0  # the last step that was taken with weights that have been given up

    @property
    def optimizers(self) -> list[Optimizer]:
        return [each.optimizer for each in self.gradients]

    def parameters(self) -> list[Tensor]:
        """Those that the optimizers hold now."""
        return [parameter for each in self.optimizers for parameter in parameters_of(each)]

    def weights(self) -> dict[str, Tensor]:
        """All that this guard answers for, by name."""
        for gradients in self.gradients:
            gradients.follow_parameters()
        held = {id(x.tensor): (x.name, x.tensor) for each in self.gradients for x in each.held}
        others = {id(x): (name, x) for name, x in self.model.named_parameters() if self.covers(x)}
        weights: dict[str, Tensor] = {}
        for name, tensor in (others | held).values():
            while name in weights:  # two optimizers may have a `param_groups[0][0]`
                name += "'"
            weights[name] = tensor
        return weights

    def modules(self) -> list[nn.Module]:
        return internals.all_modules(self.model)

    @contextlib.contextmanager
    def applying(self) -> Iterator[None]:
        was_applying, self.is_applying = self.is_applying, True
        try:
            yield
        finally:
            self.is_applying = was_applying

    def follow_model(self) -> None:
        if isinstance(self.model, Gathered):
            self.model.refresh()

    def new_verdict(self) -> Verdict:
        parameters = (each.parameters[0] for each in self.gradients if each.parameters)
        return Verdict(next(parameters, torch.empty(0)).device, self.group)

    def ask_all_ranks(self, is_so: bool) -> Verdict:
        """A collective, after which `Flag.STATE` is raised for each rank on which it is so."""
        verdict = self.new_verdict()
        verdict.ask(is_so)
        return verdict

    def use_scale(self, scale: LossScale) -> None:
        if self.rows is not None:
            raise ValueError(
                "rows cannot be used with a scaler: zeroing the rows that overflow would hide "
                "that the scale is too high. Train in float32 or bfloat16."
            )
        self.scale = scale

    def pass_over(self, stepping: Sequence[int], skipped: bool) -> None:
        """Take no step, but leave the scaler and Accelerate ready for the loop to go on."""
        optimizers = [self.gradients[index].optimizer for index in stepping]
        if self.scale is not None:
            self.scale.pass_over(optimizers)
        for optimizer in accelerated.prepared(optimizers):
            internals.tell_accelerate(optimizer, skipped)
