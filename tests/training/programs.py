"""Random training programs, each of which can run plain, guarded, watched or protected."""

import contextlib
import copy
import dataclasses
import math
import random

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import numguard
from numguard.training.unasked.every_optimizer import EveryOptimizer, Settings
from tests.groups import one_rank
from tests.training.closure_optimizers import Polyak, Sharpness
from tests.training.runs import kind, make_batch, make_model

ALGORITHMS = [
    lambda weights, **form: torch.optim.SGD(weights, lr=0.02, momentum=0.9, **form),
    lambda weights, **form: torch.optim.Adam(weights, lr=0.01, **form),
    lambda weights, **form: torch.optim.AdamW(weights, lr=0.01, amsgrad=True, **form),
]


@dataclasses.dataclass
class Program:
    algorithm: int
    fused: bool
    defer: bool
    scale: float | None
    micro_batches: int
    penalty: bool
    optimizers: str  # "one", "together", "one by one" after one backward pass, or "adversaries"
    unscales: bool
    writes_buffers: bool
    schedules: bool
    zeroes_in_place: bool
    averages: bool  # into tensors outside the model
    prefetches: bool  # the next batch, from a loader, in the loop's body
    hooks: bool
    steps: int = 12

    @classmethod
    def draw(cls, seed, **fixed):
        chance = random.Random(seed)
        fused, flips = chance.random() < 0.6, [chance.random() < 0.5 for _ in range(6)]
        program = cls(
            chance.randrange(len(ALGORITHMS)),
            fused,
            fused and chance.random() < 0.7,
            chance.choice([None, 4.0, 256.0]),
            chance.choice([1, 1, 3]),
            flips[0],
            chance.choice(["one", "together", "one by one", "adversaries"]),
            *flips[1:5],
            *(chance.random() < 0.5 for _ in range(3)),
        )
        return dataclasses.replace(program, **fixed)


class Networks(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Tanh())
        self.head = nn.Linear(6, 1)
        self.points = nn.Parameter(torch.rand(40))
        self.register_buffer("epoch", torch.tensor(0))
        self.register_buffer("average", torch.zeros(1))

    def forward(self, inputs):
        return self.body(inputs)


class Run:
    """`way` is "plain", "guarded" or "protected"."""

    def __init__(self, program, way, watches=False, **options):
        torch.manual_seed(1)
        self.program, self.way, self.model = program, way, Networks()
        self.watches = watches
        parts = [[*self.model.body.parameters(), self.model.points], self.model.head.parameters()]
        parts = [self.model.parameters()] if program.optimizers == "one" else parts
        self.optimizers = [ALGORITHMS[program.algorithm](x, fused=program.fused) for x in parts]
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizers[0], 2, 0.7)
        self.scaler = torch.amp.GradScaler(
            kind(), program.scale or 1.0, growth_interval=4, enabled=program.scale is not None
        )
        self.averages = [self.model.points.detach().clone() for _ in range(2)]
        self.calls, self.model.seen = torch.zeros(()), []
        if program.hooks:
            self.optimizers[0].register_step_post_hook(self.clamp)
            self.model.head.register_forward_hook(self.count)
        self.items_trained, self.leave = 0, lambda place: None
        self.guard, options = None, {"defer": program.defer, **options}
        if way == "protected":
            self.guard = numguard.protect(self.model, self.optimizers, **options)
        elif way != "plain":
            self.guard = numguard.StepGuard(
                self.model, self.optimizers, scaler=self.scaler, **options
            )

    def train(self, batches, spoil=lambda index, loss: loss):
        program, losses = self.program, []
        items = list(enumerate(batches))[self.items_trained :]
        following = [each for _, each in items] + batches[:1]
        loader = iter(DataLoader(following, batch_size=None, generator=torch.Generator(kind())))
        ahead = next(loader)
        for index, inputs in self.guard.watch(items) if self.watches else items:
            self.leave("at the top")
            self.items_trained += not (self.watches and self.guard.replaying)
            if program.prefetches:
                inputs, ahead = ahead, next(loader)
            features, loss = self.forward(inputs)
            losses.append(loss := spoil(index, loss))
            is_adversarial = program.optimizers == "adversaries"
            self.scaler.scale(loss).backward()
            self.leave("after backward")
            if (index + 1) % program.micro_batches:
                continue
            if is_adversarial:
                self.step(self.optimizers[1:], losses)
                loss = -self.model.head(features.float()).mean() + self.model.points.sum()
                self.scaler.scale(loss).backward()
                self.step(self.optimizers[:1], [loss])
            elif program.optimizers == "one by one":
                self.step_one_by_one(losses)
            else:
                self.step(self.optimizers, losses)
            losses = []
            self.leave("after the step")
            self.end_step()
            self.leave("at the end")
        if self.guard is not None:
            self.guard.flush()
        return self

    def forward(self, inputs):
        program, scaler = self.program, self.scaler
        inputs = inputs.clone().requires_grad_(program.penalty)
        is_adversarial = program.optimizers == "adversaries"
        with torch.autocast(kind(), torch.float16, enabled=scaler.is_enabled()):
            features = self.model(inputs)
            seen = features.detach().requires_grad_() if is_adversarial else features
            score = self.model.head(seen).float()
        loss = (score - 1).square().mean()
        if not is_adversarial:
            loss = loss + self.model.points.square().mean()
        if program.penalty:
            source = seen if is_adversarial else inputs
            (slope,) = torch.autograd.grad(scaler.scale(score.sum()), source, create_graph=True)
            loss = loss + 0.01 * (slope.float() / scaler.get_scale()).square().mean()
        return features, loss

    def step(self, optimizers, losses):
        self.unscale(optimizers)
        if self.way == "guarded":
            self.guard.step(losses, only=optimizers)
            return
        for optimizer in optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()

    def step_one_by_one(self, losses):
        self.unscale(self.optimizers)
        if self.way == "guarded":
            for optimizer in self.optimizers:
                self.guard.step(losses, only=optimizer)
            return
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()

    def unscale(self, optimizers):
        for optimizer in optimizers if self.program.unscales else ():
            self.scaler.unscale_(optimizer)
        self.leave("after unscaling")

    def clamp(self, *_):
        self.model.points.data.clamp_(0.1, 0.9)

    def count(self, *_):
        self.calls += 1
        self.model.seen.append(len(self.model.seen))

    def end_step(self):
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none=not self.program.zeroes_in_place)
        if self.program.schedules:
            self.scheduler.step()
        if self.program.averages:
            self.averages[0].lerp_(self.model.points.detach(), 0.1)
            self.averages[1].data = 0.9 * self.averages[1] + 0.1 * self.model.points.detach()
        if self.program.writes_buffers:
            self.model.epoch += 1
            self.model.average = 0.5 * self.model.average + self.model.head.bias.detach()

    def state(self):
        states = [each.state_dict() for each in (self.model, *self.optimizers, self.scaler)]
        states += [self.averages, self.calls, self.model.seen]
        return copy.deepcopy([*states, self.scheduler.last_epoch, torch.rand(2)])

    def is_finite(self):
        return all(each.isfinite().all() for each in self.model.parameters())


def make_batches(program, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shape = program.steps * program.micro_batches, 8, 3
    return list(torch.randn(shape, generator=generator, device="cpu").to(kind()))


def with_nan(batches, *places):
    return [each * math.nan if at in places else each for at, each in enumerate(batches)]


def unasked(**settings):
    """As `numguard run --guard`."""
    return contextlib.closing(EveryOptimizer(Settings(**settings)))


class Lookahead(torch.optim.Optimizer):
    """It never calls `Optimizer.__init__`, and keeps its slow weights in a list."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults
        self.slow, self._count = [x.detach().clone() for x in self.param_groups[0]["params"]], 0

    def step(self, closure=None):
        loss, self._count = self.inner.step(closure), self._count + 1
        for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True):
            if self._count % 3 == 0:
                fast.data.copy_(slow.lerp_(fast.data, 0.5))
        return loss

    def add_param_group(self, group):
        self.inner.add_param_group(group)


class Shrinking(torch.optim.Optimizer):
    """It holds another optimizer, and moves the weights itself too."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.optimizer, self.param_groups = inner, inner.param_groups

    def step(self, closure=None):
        loss = self.optimizer.step(closure)
        self.param_groups[0]["params"][0].data.mul_(0.99)
        return loss


def from_timm(name):
    return lambda x: pytest.importorskip("timm.optim").create_optimizer_v2(x, name, lr=0.01)


LIBRARY = {
    "SGD": ALGORITHMS[0],
    "fused Adam": lambda x: torch.optim.Adam(x, 0.01, fused=True),
    "Adafactor": lambda x: pytest.importorskip("transformers.optimization").Adafactor(
        x, 0.01, relative_step=False
    ),
    **{name: from_timm(name) for name in ("lamb", "madgrad", "lookahead_radam")},
}
EVALUATING = {
    "LBFGS": lambda x: torch.optim.LBFGS(x, lr=0.1, max_iter=2),
    "SAM": Sharpness,
    "Polyak": Polyak,
}
WRAPPERS = "none", "lookahead", "shrinking", "accelerate", "zero"
STYLES = "step", "scaler", "closure", "evaluating", "in backward"
PHASES = "none", "idle", "unfreezes", "adds a group"


@dataclasses.dataclass
class Script:
    """A loop with the optimizers and habits of other people's code. Its body has an optimizer, or
    one for each weight, and its head another."""

    algorithm: str
    wrapper: str
    style: str
    phase: str  # what changes at step 4
    scheduler: str  # when it is made, relative to the guard
    is_split: bool = True  # between optimizers
    steps: int = 9

    @classmethod
    def draw(cls, seed):
        chance = random.Random(seed)
        wrapper, style = WRAPPERS[seed // len(STYLES) % len(WRAPPERS)], STYLES[seed % len(STYLES)]
        algorithm, phase = chance.choice(list(LIBRARY)), chance.choice(PHASES)
        if style == "evaluating":
            algorithm, phase = chance.choice(list(EVALUATING)), "none"
        if style == "scaler" and phase == "idle":  # which torch refuses
            phase = "unfreezes"
        if style == "in backward" or algorithm == "lookahead_radam":
            phase = phase.replace("adds a group", "unfreezes")
        if wrapper == "zero":  # it builds its optimizer itself, and would not pass a closure on
            algorithm, style = "SGD", style.replace("evaluating", "closure")
        if algorithm == "Polyak":  # it has no rate
            return cls(algorithm, wrapper, style, phase, "never")
        return cls(algorithm, wrapper, style, phase, chance.choice(["never", "before", "after"]))

    def run(self, way, bad=(), spoilt=None, **options):
        """Returns the final state, and the count of skips. Plain, it leaves the bad steps out.

        At step `spoilt` a weight becomes NaN, and the loop then goes on from step 1.
        """
        with contextlib.ExitStack() as stack:
            if self.wrapper == "zero":
                stack.enter_context(one_rank("gloo"))
            every = way == "unasked" and stack.enter_context(unasked(**options))
            model = make_model()
            optimizers = [self._optimizer(each, stack) for each in self._shares(model)]
            scaler = torch.amp.GradScaler(kind(), 8.0, enabled=self.style == "scaler")
            schedulers = self._schedulers(optimizers, "before")
            guard = way == "protected" and numguard.protect(model, optimizers, **options)
            if guard:
                stack.callback(guard.remove)
            schedulers += self._schedulers(optimizers, "after")
            for each in optimizers if self.style == "in backward" else ():
                (weight,) = each.param_groups[0]["params"]
                weight.register_post_accumulate_grad_hook(lambda _, each=each: each.step() and None)
            order = [] if spoilt is None else [*range(spoilt), "spoil", 0]
            for index in [*order, *range(spoilt is not None, self.steps)]:
                if index == "spoil":
                    model[0].weight.data[0, 0] = math.nan
                    continue
                self._enter_phase(index, model, optimizers[0])
                if way != "plain" or index not in bad:
                    self._step(model, optimizers, scaler, index, math.nan if index in bad else 1)
                for each in schedulers:
                    each.step()
            tally = every.finish() if every else guard
            return copy.deepcopy(model.state_dict()), tally and tally.skipped_steps

    def _shares(self, model):
        if self.style == "in backward":
            return [[each] for each in model.parameters()]
        if self.style == "evaluating" or not self.is_split:
            return [list(model.parameters())]
        body = model[0] if self.phase == "adds a group" else model[:2]
        return [list(body.parameters()), list(model[3].parameters())]

    def _optimizer(self, weights, stack):
        if self.wrapper == "zero":
            from torch.distributed.optim import ZeroRedundancyOptimizer

            return ZeroRedundancyOptimizer(weights, torch.optim.SGD, lr=0.02, momentum=0.9)
        inner = (LIBRARY | EVALUATING)[self.algorithm](weights)
        if self.wrapper == "accelerate":
            accelerate = pytest.importorskip("accelerate")
            stack.callback(accelerate.state.AcceleratorState._reset_state, True)
            stack.callback(accelerate.state.GradientState._reset_state)
            return accelerate.Accelerator(cpu=True).prepare_optimizer(inner, device_placement=False)
        return {"lookahead": Lookahead, "shrinking": Shrinking}.get(self.wrapper, lambda x: x)(
            inner
        )

    def _schedulers(self, optimizers, when):
        chosen = optimizers if self.scheduler == when else []
        return [torch.optim.lr_scheduler.StepLR(each, 2, 0.7) for each in chosen]

    def _enter_phase(self, index, model, optimizer):
        if self.phase == "idle":
            model[3].requires_grad_(index not in (0, 4, 5))
        elif self.phase != "none":
            model[1].requires_grad_(index >= 4)
        if self.phase == "adds a group" and index == 4:
            optimizer.add_param_group({"params": list(model[1].parameters())})

    def _step(self, model, optimizers, scaler, index, factor):
        @torch.enable_grad()
        def closure():
            model.zero_grad()
            inputs, targets = make_batch(index)
            scaler.scale(loss := (model(inputs * factor) - targets).square().mean()).backward()
            return loss

        takes_closure = self.style in ("closure", "evaluating")
        if not takes_closure or self.algorithm == "SAM":
            closure()
        for each in optimizers if self.style != "in backward" else ():
            each.step(closure) if takes_closure else scaler.step(each)
        scaler.update()
