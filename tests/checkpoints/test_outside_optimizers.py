"""Optimizers from outside torch. Each stand-in has the keys and shapes of a real package's."""

import math

import pytest
import torch
from torch import nn

import numguard
from numguard.checkpoints import check_file
from tests.checkpoints.samples import stepped

RANK = 2


def adam(shape):
    return {"exp_avg": shape, "exp_avg_sq": shape}


def for_matrices(state):
    return lambda shape: state(*shape) if len(shape) == 2 else adam(shape)


def adafactor(shape):
    if len(shape) < 2:
        return {"exp_avg_sq": shape}
    return {"exp_avg_sq_row": shape[:-1], "exp_avg_sq_col": shape[:-2] + shape[-1:]}


def timm_adafactor(shape):
    if len(shape) < 2:
        return {"exp_avg_sq": shape}
    return {"exp_avg_sq_row": shape[:1] + shape[2:], "exp_avg_sq_col": shape[1:]}


def eight_bit(shape):
    blocks = (math.ceil(math.prod(shape) / 8),)
    tensors = {"state1": shape, "state2": shape, "qmap1": (8,), "absmax1": blocks}
    return {"__bnb_optimizer_quant_state__": tensors}


LAYOUTS = {
    "adafactor": adafactor,
    "timm adafactor": timm_adafactor,
    "came": lambda shape: {"exp_avg": shape} | adafactor(shape),
    "big vision": for_matrices(lambda m, n: {"exp_avg_sq_r": (m, 1), "exp_avg_sq_c": (1, n)}),
    "galore": for_matrices(
        lambda m, n: adam((m, RANK) if m >= n else (RANK, n)) | {"projector": None}
    ),
    "shampoo": lambda shape: (
        {f"pre_cond_{dim}": (size, size) for dim, size in enumerate(shape)} | {"momentum": shape}
    ),
    "soap": lambda shape: adam(shape) | {"GG": [(size, size) for size in shape]},
    "8-bit": eight_bit,
    "ademamix": lambda shape: {"state1": (2, *shape), "state2": shape},
    "schedule-free": lambda shape: {"z": shape},
    "novograd": lambda shape: {"exp_avg": shape, "exp_avg_sq": ()},
    "nero": lambda shape: {"exp_avg_sq": shape[:1] + (1,) * (len(shape) - 1)},
    "prodigy": lambda shape: {"s": (math.prod(shape),)} | adam(shape),
    "muon": lambda shape: {
        "momentum_buffer": (shape[0], math.prod(shape[1:])) if len(shape) > 2 else shape
    },
    "spam": for_matrices(lambda m, n: {"mask": (m, n)} | adam((m * n // 3,))),
    "madgrad": lambda shape: {"grad_sum_sq": shape, "s": shape, "x0": shape},
}
# A row's statistics look like a bias here, and a preconditioner like a square weight.
MODELS = {
    "square": lambda n: [(n, n), (n,), (n, n), (n,), (n, n), (n,), (3, n), (3,)],
    "kernels": lambda n: [(n, 3, 3, 3), (n,), (n, n, 1, 1), (n,), (n, n), (4, n), (n, 4), (1,)],
}


def filled(shapes):
    if isinstance(shapes, dict):
        return {key: filled(each) for key, each in shapes.items()}
    if isinstance(shapes, list):
        return list(map(filled, shapes))
    return None if shapes is None else torch.ones(shapes)


def weights_of(shapes):
    return {f"{number}.weight": torch.ones(shape) for number, shape in enumerate(shapes)}


def state_of(layout, shapes, named=False):
    group = {"params": list(range(len(shapes)))}
    if named:
        group["param_names"] = list(weights_of(shapes))
    entries = {number: {"step": 1} | filled(layout(shape)) for number, shape in enumerate(shapes)}
    return {"state": entries, "param_groups": [group]}


@pytest.fixture
def kinds(save):
    def kinds(weights, state, **options):
        report = check_file(save({"model": weights, "optimizer": state}), **options)
        assert report.error is None
        return {fault.kind for fault in report.faults}

    return kinds


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_state_fits_its_own_weights_and_not_one_that_grew(kinds, layout, model, named):
    shapes = MODELS[model](8)
    state = state_of(LAYOUTS[layout], shapes, named)
    assert kinds(weights_of(shapes), state) == set()
    assert kinds(weights_of(MODELS[model](9)), state) == {"optimizer_mismatch"}
    if layout not in ("galore", "nero"):  # another weight has the rows that these keep
        shapes[2] = (9, *shapes[2][1:])
        assert kinds(weights_of(shapes), state) == {"optimizer_mismatch"}


def test_lookaheads_slow_weights_do_not_stand_in_for_the_models(kinds):
    shapes = MODELS["square"](8)
    slow = {number: {"slow_params": torch.ones(shape)} for number, shape in enumerate(shapes)}
    state = {"lookahead_state": slow, "base_optimizer": state_of(adam, shapes)}
    assert kinds(weights_of(shapes), state) == set()
    assert kinds(weights_of(MODELS["square"](9)), state) == {"optimizer_mismatch"}


def test_state_of_one_flat_copy_of_all_the_weights(kinds):
    state = state_of(adam, [(sum(map(math.prod, MODELS["square"](8))),)])
    assert kinds(weights_of(MODELS["square"](8)), state) == set()
    assert kinds(weights_of(MODELS["square"](7)), state) == {"optimizer_mismatch"}


def test_the_real_adafactor_is_checked_loaded_and_told_from_anothers(kinds):
    transformers = pytest.importorskip("transformers")

    def trained(width):
        model = nn.Sequential(nn.Linear(4, width), nn.Linear(width, 6), nn.Linear(6, 1))
        return model, stepped(transformers.Adafactor(model.parameters()))

    model, optimizer = trained(8)
    assert kinds(model.state_dict(), optimizer.state_dict()) == set()
    assert kinds(trained(9)[0].state_dict(), optimizer.state_dict()) == {"optimizer_mismatch"}
    numguard.check_optimizer_state(model, optimizer)
    state = numguard.optimizer_state_dict(model, optimizer)
    assert numguard.load_optimizer_state(*trained(8), state).verified


def test_a_trained_parameter_that_was_not_saved_is_a_fault_since_a_resume_loses_it(kinds):
    def start():
        model, temperature = nn.Linear(3, 2), nn.Parameter(torch.ones(5))
        return model, temperature, torch.optim.Adam([*model.parameters(), temperature])

    model, temperature, optimizer = start()
    state = stepped(optimizer).state_dict()
    again, its_temperature, its_optimizer = start()
    again.load_state_dict(model.state_dict())
    its_optimizer.load_state_dict(state)
    assert not torch.equal(its_temperature, temperature)
    assert kinds(model.state_dict(), state) == {"optimizer_mismatch"}
    assert kinds(model.state_dict() | {"temperature": temperature}, state) == set()
    state["state"][0]["exp_avg"][0] = torch.nan
    assert kinds(model.state_dict(), state, ignore="optimizer_mismatch") == {"nonfinite"}
