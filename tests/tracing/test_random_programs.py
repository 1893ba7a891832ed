"""Seeded random programs with one planted fault. Running them untraced gives the right answer."""

import random
import runpy

import pytest
import torch

from numguard import trace
from tests.tracing.support import DirtyMemory, kind, source_line

pytestmark = pytest.mark.usefixtures("on_device")

SIZE = 4

# Each takes square tensors {a} and {b}, and sets {out}. None is singular at a finite operand.
PURE = [
    "{out} = {a} + {b}",
    "{out} = {a} * {b}.tanh()",
    "{out} = {a}.sin()",
    "{out} = {a}.t()",
    "{out} = {a}.flip({dim})",
    "{out} = {a}.roll({i}, {dim})",
    "{out} = {a}.cumsum({dim})",
    "{out} = {a}.reshape(2, -1).t().reshape(4, 4)",
    "{out} = {a}[{i}].expand(4, 4).clone()",
    "{out} = {a}[torch.tensor({rows})]",
    "{out} = torch.where(mask({seed}), {a}, {b})",
    "{out} = torch.cat([{a}[:2], {b}[2:]])",
    "{out} = torch.stack([{a}, {b}], -1)[..., {dim}]",
    "{out} = {a}.double().float()",
    "{out} = {a} @ torch.ones(4, 4) / 4",
    "{out} = {a}.masked_fill(mask({seed}), 0.25)",
    "{out} = {a}.masked_fill(future, -inf).softmax(1)",
    "{out} = {a}.clone(); {out}[{i}] = {b}[:, {j}]",
    "{out} = {a}.clone(); {out}[:, {j}].add_({b}[{i}])",
    "{out} = {a}.clone(); {out}.t()[1:3].mul_(0.5)",
    "{out} = torch.empty(4, 4); {out}[:2] = {a}[2:]; {out}[2:] = {b}[:2]",
    "{out} = {a}.masked_fill(mask({seed}), nan).masked_fill(mask({seed}), 1.0)",
]
# These write to tensors that others view, and spread NaNs that the loss later leaves out.
WITHOUT_GRADIENTS = [
    "{out} = {a}; {a}[{i}] = {b}[{j}].clone()",
    "{out} = {a}; {a}[:, {j}].sub_({b}[{i}].clone())",
    "{out} = {a}; {a}.diagonal().zero_()",
    "{out} = {a}; {a}.index_add_(0, torch.tensor([{i}]), {b}[:1].clone())",
    "{out} = {a}; {a}[{i}, {j}] = nan",
    "{out} = {a} / hole({i}, {j})",
    "{out} = {a} + (hole({i}, {j}) - 0.5).sqrt()",
    "{out} = torch.empty(4, 4); {out}[1:] = {a}[1:]",
    "{out} = {a}.nan_to_num(0.0, 1.0, -1.0)",
    "{out} = torch.empty(4, 4); torch.add({a}, {b}, out={out})",
]
FAULTS = {
    "forward": [
        ("div", "{out} = {a} + torch.ones(4, 4) / planted"),
        ("log", "{out} = {a} + planted.log()"),
        ("sqrt", "{out} = {a} * (planted - 0.5).sqrt()"),
        ("div", "{out} = torch.ones(4, 4); {out}.t().div_(planted.t()); {out} += {a}"),
        ("exp", "{out} = {a} + (200 - 200 * planted).exp()"),
    ],
    "backward": [
        ("sqrt", "{out} = ({a}.exp() * planted).sqrt()"),
        ("pow", "{out} = ({a}.exp() * planted) ** 0.4"),
        ("div", "{out} = torch.where(planted > 0, {a} / planted, 0.0)"),
        ("acos", "{out} = (1 - {a}.sigmoid() * planted).acos()"),
        ("sqrt", "{out} = {a}.exp() * planted; {out}.t().sqrt_()"),
    ],
}
HEADER = """\
import torch
from math import inf, nan
future = torch.ones(4, 4, dtype=torch.bool).triu(1)
def seeded(seed): return torch.Generator(torch.get_default_device()).manual_seed(seed)
def mask(seed): return torch.rand(4, 4, generator=seeded(seed)) < 0.3
def hole(i, j): return (torch.arange(16) != 4 * i + j).float().view(4, 4)
def program(x, planted):
    v0 = x * 1; v1 = x.t() + 1
"""


def write_program(path, rng, phase):
    templates = PURE + WITHOUT_GRADIENTS * 2 if phase == "forward" else PURE
    op, fault = rng.choice(FAULTS[phase])
    length = rng.randint(6, 14)
    fault_at = rng.randrange(2, length - 1)
    lines = []
    for number in range(2, length):
        template = fault + "  # origin" if number == fault_at else rng.choice(templates)
        line = template.format(
            out=f"v{number}",
            a=f"v{number - 1}",
            b=f"v{rng.randrange(number)}",
            i=rng.randrange(SIZE),
            j=rng.randrange(SIZE),
            dim=rng.randrange(2),
            rows=rng.choices(range(SIZE), k=SIZE),
            seed=rng.randrange(1000),
        )
        lines.append(f"    {line}\n")
    path.write_text(HEADER + "".join(lines) + f"    return v{length - 1}\n")
    return op, runpy.run_path(str(path))["program"]


def check_program(path, seed, phase, **options):
    """Returns whether the fault did harm."""
    rng = random.Random(seed)
    op, program = write_program(path, rng, phase)
    x = torch.rand(SIZE, SIZE, generator=torch.Generator(kind()).manual_seed(seed))
    index = rng.randrange(SIZE), rng.randrange(SIZE)
    sound, faulty = torch.ones(SIZE, SIZE), torch.ones(SIZE, SIZE)
    faulty[index] = 0

    def is_harmful(planted):
        inputs = x.clone().requires_grad_(phase == "backward")
        weight = torch.ones((), requires_grad=True)
        loss = (program(inputs, planted)[used] * weight).square().sum()
        loss.backward()
        return not (loss.isfinite() and (inputs.grad is None or inputs.grad.isfinite().all()))

    with DirtyMemory():
        used = program(x, sound).isfinite()
        expected = is_harmful(faulty)
        with trace() as traced:
            assert not is_harmful(sound)
        with trace(raise_on_harm=False, **options) as traced:
            is_harmful(faulty)
    origin, story = traced.harm, f"seed {seed}\n{path.read_text()}\n{traced.harm}"
    assert (origin is not None) == expected, story
    if expected:
        assert source_line(origin).endswith("# origin\n"), story
        assert (origin.op, origin.phase) == (op, phase), story
    if expected and not options:
        is_transposed = ".t()." in source_line(origin)
        assert origin.index == (index[::-1] if is_transposed else index), story
    return expected


def share(seeds, backend, is_short):
    """In the short run each back end has a fifth of its own."""
    start = {"reference": 1, "emulated": 2, "cuda": 3}.get(backend, 0)
    return seeds[start::5] if is_short else seeds


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.exhaustive(on=["reference"])
def test_planted_fault_is_blamed_exactly_when_it_does_harm(tmp_path, phase, backend, is_short):
    seeds = share(range(150), backend, is_short)
    harmful = [check_program(tmp_path / f"program_{seed}.py", seed, phase) for seed in seeds]
    assert len(seeds) / 3 <= sum(harmful) < len(harmful)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_the_line_is_right_even_if_every_op_is_summarised_at_once(
    tmp_path, phase, backend, is_short
):
    seeds = share(range(150, 190), backend, is_short)
    harmful = [check_program(tmp_path / f"{at}.py", at, phase, memory_limit=0) for at in seeds]
    assert sum(harmful) >= len(seeds) / 4
