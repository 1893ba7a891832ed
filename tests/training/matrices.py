"""A model of named matrices that every optimizer in `torch.optim` can train."""

import inspect

import torch
from torch import nn

EVERY_OPTIMIZER = [
    kind
    for _, kind in inspect.getmembers(torch.optim, inspect.isclass)
    if issubclass(kind, torch.optim.Optimizer) and kind is not torch.optim.Optimizer
]
REORDERABLE = [kind for kind in EVERY_OPTIMIZER if kind is not torch.optim.LBFGS]
OPTIONS = {
    torch.optim.SGD: {"momentum": 0.9},
    torch.optim.RMSprop: {"momentum": 0.5, "centered": True},
    torch.optim.Adam: {"amsgrad": True},
    torch.optim.Adagrad: {"initial_accumulator_value": 0.5},
    torch.optim.ASGD: {"t0": 1},
    torch.optim.LBFGS: {"max_iter": 2},
}
SHAPES = {"a": (3, 3), "b": (3, 3), "c": (2, 3), "d": (3, 4)}


def build(order="abcd", dtype=torch.float32, **shapes):
    """A model with one matrix `<letter>.weight` for each letter, in that order."""
    model = nn.ModuleDict()
    for letter in order:
        generator = torch.Generator().manual_seed(ord(letter[0]))
        weight = torch.randn({**SHAPES, **shapes}.get(letter, (2, 2)), generator=generator)
        model[letter] = nn.ParameterDict({"weight": weight.to(dtype)})
    return model


def make_optimizer(model, kind=torch.optim.Adam, groups=None):
    """`groups` maps the letters of each group to its learning rate."""
    members = model.parameters()
    if groups:
        members = [
            {"params": [model[letter].weight for letter in letters], "lr": rate}
            for letters, rate in groups.items()
        ]
    return kind(members, **{"lr": 0.01, **OPTIONS.get(kind, {})})


def train(model, optimizer, steps=3):
    def closure():
        optimizer.zero_grad()
        loss = sum((weight.sin() - 0.3).square().sum() for weight in model.parameters())
        loss.backward()
        if isinstance(optimizer, torch.optim.SparseAdam):
            for weight in model.parameters():
                weight.grad = None if weight.grad is None else weight.grad.to_sparse()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
