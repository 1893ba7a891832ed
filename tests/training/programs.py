"""Random training programs, each of which can run plain, guarded, watched or protected."""

import copy
import dataclasses
import math
import random

import torch
from torch import nn
from torch.utils.data import DataLoader

import numguard
from tests.training.runs import kind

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
