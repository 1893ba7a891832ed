"""torch's own samples, filled with special numbers: whichever op is blamed has a hint."""

import itertools
import random

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from numguard import trace
from tests.op_infos import op_infos
from tests.tracing.hints.support import rule_of

SPECIAL = [0.0, 1.0, -1.0, 2.0, -100.0, 3e38]
MOST_ELEMENTS = 200
# Allocations are no arithmetic, and the others are slow sequences of ops that are swept anyway.
LEFT_OUT = (
    "empty",
    "resize",
    "jiterator",
    "lowrank",
    "multi_head_attention",
    "linear_cross_entropy",
)
# A singular point must get more than one of these.
GENERAL = ("unknown", "overflow", "gradient overflows", "extreme operand")


def floats_in(values):
    return [
        x
        for x in tree_leaves(values)
        if isinstance(x, torch.Tensor) and x.is_floating_point() and x.layout is torch.strided
    ]


def first_bad_result(info, given):
    torch.manual_seed(0)  # so that a random op does the same under the trace
    results = floats_in(info(*given[0], **given[1]))
    roots = [x for x in results if x.requires_grad]
    if roots and all(x.isfinite().all() for x in results):
        leaves = [x for x in floats_in(given) if x.requires_grad]
        incoming = [torch.ones_like(x) for x in roots]
        results = floats_in(torch.autograd.grad(roots, leaves, incoming, allow_unused=True))
    return next((x for x in results if not x.isfinite().all()), None)


def special_calls(info, choose):
    # `sample_inputs` itself inspects the whole stack for each sample, which takes minutes.
    made = info.sample_inputs_func(info, "cpu", torch.float32, False)
    samples = (((each.input, *each.args), each.kwargs) for each in itertools.islice(made, 8))
    small = [
        each
        for each in samples
        if floats_in(each) and all(0 < x.numel() <= MOST_ELEMENTS for x in floats_in(each))
    ]
    if not small:
        return
    sample = max(small, key=lambda each: floats_in(each)[0].numel())
    count = len(floats_in(sample))
    mixed = [choose.choices(SPECIAL[:-1], k=count) for _ in range(4 * (count > 1))]
    for numbers in [[each] * count for each in SPECIAL] + mixed:
        remaining = itertools.cycle(numbers)

        def filled(x, remaining=remaining):
            if not floats_in(x):
                return x
            return torch.full_like(x, next(remaining), requires_grad=info.supports_autograd)

        yield tree_map_only(torch.Tensor, filled, sample), max(numbers) < SPECIAL[-1]


@pytest.mark.filterwarnings("ignore")
def test_every_blamed_op_has_a_hint():
    choose, blamed, unexplained = random.Random(0), set(), []
    infos = [
        info
        for info in op_infos().values()
        if torch.float32 in info.supported_dtypes("cpu")
        and not any(word in info.name for word in LEFT_OUT)
    ]
    with torch.device("cpu"):  # the samples and their lists of dtypes are the CPU's
        for info in infos:
            for given, is_moderate in special_calls(info, choose):
                try:
                    if first_bad_result(info, given) is None:
                        continue
                except (RuntimeError, ValueError, TypeError):  # torch refuses these arguments
                    continue
                with trace(raise_on_harm=False) as traced:
                    origin = traced.origin(first_bad_result(info, given))
                if origin is None:
                    unexplained.append((info.name, "no origin"))
                    continue
                blamed.add(origin.op)
                rule = rule_of(origin.hint)
                is_singular = is_moderate and origin.cause == "singular"
                if rule == "unknown" or (is_singular and rule in GENERAL):
                    unexplained.append((info.name, origin.op, origin.phase, origin.operands))
    assert unexplained == []
    assert len(blamed) > 100
