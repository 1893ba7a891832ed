"""A changed model resumes exactly, or the load is refused and changes nothing."""

import copy
import io
import math
import random
from pathlib import Path

import pytest
import torch
from torch import nn

from numguard import OptimizerStateError, load_optimizer_state, optimizer_state_dict
from tests.training.matrices import (
    EVERY_OPTIMIZER,
    REORDERABLE,
    SHAPES,
    build,
    make_optimizer,
    train,
)
from tests.training.runs import assert_identical, make_model, plain_step


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


class Original:
    """A run that has trained a little and saved, with names and as plain torch does."""

    def __init__(self, kind=torch.optim.Adam, groups=None, model=None):
        self.model = model or build()
        self.optimizer = make_optimizer(self.model, kind, groups)
        train(self.model, self.optimizer)
        self.weights = through_a_file(self.model.state_dict())
        self.named = through_a_file(optimizer_state_dict(self.model, self.optimizer))
        self.nameless = through_a_file(self.optimizer.state_dict())

    def assert_continues_alike(self, model, optimizer, letters=None):
        """`letters` maps the old modules to the new ones that must follow them."""
        letters = letters or {letter: letter for letter in self.model}
        for old, new in letters.items():
            model[new].load_state_dict(self.model[old].state_dict())
        train(self.model, self.optimizer)
        train(model, optimizer)
        for old, new in letters.items():
            ours, theirs = model[new].weight, self.model[old].weight
            assert_identical(ours, theirs, new)
            assert_identical(optimizer.state.get(ours, {}), self.optimizer.state.get(theirs, {}))


def assert_refused(model, optimizer, state, cause, error=OptimizerStateError, **options):
    before, saved = copy.deepcopy((optimizer.state_dict(), state))
    with pytest.raises(error, match=cause):
        load_optimizer_state(model, optimizer, state, **options)
    assert_identical(optimizer.state_dict(), before)
    assert_identical(state, saved)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("kind", REORDERABLE)
def test_every_optimizer_resumes_reordered_and_renamed_with_its_groups_swapped(kind, dtype):
    original = Original(kind, {"ab": 0.01, "cd": 0.03}, build(dtype=dtype))
    model = build("dzca", dtype, z=SHAPES["b"])
    optimizer = make_optimizer(model, kind, {"dc": 1.0, "za": 1.0})
    untouched = copy.deepcopy(original.named)
    report = load_optimizer_state(model, optimizer, original.named, rename={"b": "z"})
    assert report.verified and not report.reset and not report.dropped
    assert report.moved == ["d.weight", "c.weight", "z.weight", "a.weight"]
    original.assert_continues_alike(model, optimizer, {"a": "a", "b": "z", "c": "c", "d": "d"})
    assert_identical(original.named, untouched)


@pytest.mark.parametrize("kind", REORDERABLE)
def test_every_optimizer_resumes_a_partly_new_and_partly_frozen_model(kind):
    original = Original(kind)
    model = build("edcb", c=(5, 3))
    optimizer = make_optimizer(model, kind)
    cause = r"(?s)e\.weight: is not in.*c\.weight: its saved.*\(5, 3\).*a\.weight: was saved"
    assert_refused(model, optimizer, original.named, cause)
    report = load_optimizer_state(model, optimizer, original.named, on_mismatch="reset")
    assert (report.reset, report.dropped) == (["e.weight", "c.weight"], ["a.weight"])
    original.assert_continues_alike(model, optimizer, {"b": "b", "d": "d"})
    fresh = build("ec", c=(5, 3))
    train(fresh, make_optimizer(fresh, kind))
    assert_identical([model[at].weight for at in "ec"], [fresh[at].weight for at in "ec"])


@pytest.mark.parametrize("kind", REORDERABLE)
@pytest.mark.parametrize("evidence", ["list", "state_dict", "shapes"])
def test_every_optimizer_resumes_from_state_without_names(kind, evidence):
    original = Original(kind, model=build("acd"))
    model = build("dac")
    optimizer = make_optimizer(model, kind)
    names = {"list": list(original.weights), "state_dict": original.weights, "shapes": None}
    report = load_optimizer_state(model, optimizer, original.nameless, saved_names=names[evidence])
    assert (report.verified, len(report.moved)) == (evidence == "list", 3)
    original.assert_continues_alike(model, optimizer)


@pytest.mark.parametrize("kind", EVERY_OPTIMIZER)
@pytest.mark.parametrize("loader", ["torch", "named", "nameless"])
def test_an_unchanged_model_resumes_with_numguard_or_with_plain_torch(kind, loader):
    original = Original(kind)
    model = build()
    optimizer = make_optimizer(model, kind)
    if loader == "torch":
        optimizer.load_state_dict(original.named)
    else:
        report = load_optimizer_state(model, optimizer, getattr(original, loader))
        assert (report.verified, report.moved) == (loader == "named", [])
    original.assert_continues_alike(model, optimizer)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (build("bacd"), r"another place: b\.weight"),
        (build("abc"), "d.weight"),
        (build(d=(1, 1)), "36"),
    ],
)
def test_lbfgs_cannot_be_rearranged_even_in_part(model, cause):
    optimizer = make_optimizer(model, torch.optim.LBFGS)
    assert_refused(model, optimizer, Original(torch.optim.LBFGS).named, cause, on_mismatch="reset")


@pytest.mark.parametrize("seed", range(10))
def test_random_orders_and_groups_resume_exactly(seed):
    shuffler = random.Random(seed)
    letters = "".join(shuffler.sample("abcdefg", 7))
    cut = shuffler.randrange(1, 7)
    groups = {letters[:cut]: 0.01, letters[cut:]: 0.02}
    original = Original(groups=groups, model=build(letters))
    model = build(shuffler.sample(letters, 7))
    shuffled = {"".join(shuffler.sample(group, len(group))): 1.0 for group in groups}
    optimizer = make_optimizer(model, groups=shuffled)
    options = {"saved_names": original.weights} if seed % 2 else {}
    load_optimizer_state(
        model, optimizer, original.nameless if options else original.named, **options
    )
    original.assert_continues_alike(model, optimizer)


def tied(order):
    model = build(order)
    model["b"]["weight"] = model["a"].weight
    model.register_buffer("statistic", torch.zeros(3, 3))
    return model


@pytest.mark.parametrize("named", [True, False])
def test_a_tied_weight_resumes_whichever_of_its_names_comes_first(named):
    original = Original(model=tied("aecb"))
    model = tied("cbea")
    optimizer = make_optimizer(model)
    state = original.named if named else original.nameless
    load_optimizer_state(model, optimizer, state, saved_names=original.weights)
    original.assert_continues_alike(model, optimizer)


def test_tying_or_untying_is_a_mismatch():
    model = tied("abcd")
    assert_refused(
        model, make_optimizer(model), Original().named, "saved apart as a.weight, b.weight"
    )
    model = build()
    state = Original(model=tied("abcd")).named
    assert_refused(model, make_optimizer(model), state, "b.weight: is not in the saved state")


def test_frozen_parameters_that_never_had_state_are_no_mismatch():
    frozen = build()
    frozen["a"].requires_grad_(False)
    original = Original(model=frozen)
    model = build("edcb")
    model["e"].requires_grad_(False)
    optimizer = make_optimizer(model)
    report = load_optimizer_state(model, optimizer, original.named)
    assert (report.reset, report.dropped) == (["e.weight"], [])
    original.assert_continues_alike(model, optimizer, {letter: letter for letter in "bcd"})


def test_a_new_group_keeps_its_own_options_and_a_split_group_takes_the_saved_ones():
    model = build("abcde")
    optimizer = make_optimizer(model, groups={"e": 0.5, "ab": 0.6, "cd": 0.7})
    load_optimizer_state(model, optimizer, Original().named, on_mismatch="reset")
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 0.01, 0.01]


def test_groups_with_different_options_cannot_be_merged_silently():
    original = Original(groups={"ab": 0.1, "cd": 0.2})
    model = build()
    optimizer = make_optimizer(model)
    assert_refused(model, optimizer, original.named, "b.weight, d.weight: share group 0.*lr")
    assert not load_optimizer_state(model, optimizer, original.named, on_mismatch="reset").reset
    assert (optimizer.param_groups[0]["lr"], len(optimizer.state)) == (0.01, 4)


def test_the_live_optimizer_keeps_its_implementation_and_stays_without_names():
    model = build()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    load_optimizer_state(model, optimizer, Original().named)
    assert optimizer.param_groups[0]["fused"] and optimizer.param_groups[0]["amsgrad"]
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    train(model, optimizer, steps=1)
    assert optimizer.state[model["a"].weight]["step"] == 4


def wrap(model, *parts):
    for part in reversed(parts):
        model = nn.ModuleDict({part: model})
    return model


@pytest.mark.parametrize(
    ("old", "new", "rename"),
    [
        (("module",), (), None),
        ((), ("_orig_mod", "module"), None),
        (("net", "module"), ("net", "_orig_mod"), None),
        (("module", "net"), ("body", "net"), {"module.net.": "body.net."}),
        (("net",), (), {"net": ""}),
        ((), ("net",), {"": "net"}),
        (("x", "y"), ("z",), {"x": "wrong", "x.y": "z"}),
    ],
)
def test_wrappers_and_prefixes(old, new, rename):
    original = Original()
    state = optimizer_state_dict(wrap(original.model, *old), original.optimizer)
    model = build("dcba")
    optimizer = make_optimizer(model)
    load_optimizer_state(wrap(model, *new), optimizer, state, rename=rename)
    original.assert_continues_alike(model, optimizer)


def test_a_real_submodule_called_module_keeps_its_own_state():
    def with_module(order):
        model = build(order)
        model["module"] = build("a")
        model["module"]["a"].weight.data += 1
        return model

    original = Original(model=with_module("ac"))
    state = optimizer_state_dict(wrap(original.model, "module"), original.optimizer)
    model = with_module("ca")
    optimizer = make_optimizer(model)
    assert load_optimizer_state(model, optimizer, state).moved == ["c.weight", "a.weight"]
    original.assert_continues_alike(model, optimizer, {"a": "a"})


def test_rename_goes_by_whole_parts_and_may_swap_but_not_merge():
    original = Original(model=build(["a", "b"]))
    model = build("ab")
    optimizer = make_optimizer(model)
    assert not load_optimizer_state(model, optimizer, original.named, rename={"a.we": "x"}).moved
    assert_refused(model, optimizer, original.named, "same name", ValueError, rename={"a": "b"})
    load_optimizer_state(model, optimizer, original.named, rename={"a": "b", "b": "a"})
    original.assert_continues_alike(model, optimizer, {"a": "b", "b": "a"})


@pytest.mark.torch_from(2, 6)
def test_names_that_the_optimizer_was_given_count_too():
    def named_optimizer(model):
        return torch.optim.Adam(model.named_parameters(), lr=0.01, amsgrad=True)

    original = Original()
    optimizer = named_optimizer(original.model)
    optimizer.load_state_dict(original.nameless)
    model = build("bacd")
    resumed = named_optimizer(model)
    assert load_optimizer_state(wrap(model, "decoder"), resumed, optimizer.state_dict()).verified
    assert resumed.param_groups[0]["param_names"][0] == "b.weight"
    original.assert_continues_alike(model, resumed)


def test_matching_nothing_raises_even_when_resetting():
    model = build("xy")
    cause = r"(?s)no saved parameter matches.*a\.weight.*x\.weight.*rename"
    assert_refused(model, make_optimizer(model), Original().named, cause, on_mismatch="reset")


@pytest.mark.parametrize("on_mismatch", ["raise", "reset"])
@pytest.mark.parametrize(
    ("order", "shapes", "cause"),
    [
        ("cabd", {}, r"saved parameter 0 \(3, 3\) fits a\.weight, b\.weight"),
        ("abcd", {"d": (7, 7)}, r"saved parameter 3 \(3, 4\) fits no parameter"),
        ("abc", {}, "4 parameters and no names, but the optimizer has 3"),
    ],
)
def test_without_names_it_never_guesses(order, shapes, cause, on_mismatch):
    model = build(order, **shapes)
    assert_refused(
        model, make_optimizer(model), Original().nameless, cause, on_mismatch=on_mismatch
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [({"ac": 0.1, "bd": 0.2}, {"ca": 1, "db": 1}), ({"a": 0.1, "cd": 0.2}, {"dc": 1, "a": 1})],
)
def test_shapes_can_settle_the_order_within_groups_or_of_groups(old, new):
    original = Original(groups=old, model=build("".join(old)))
    model = build("".join(old))
    optimizer = make_optimizer(model, groups=new)
    assert not load_optimizer_state(model, optimizer, original.nameless).verified
    original.assert_continues_alike(model, optimizer)


def test_without_names_or_state_regrouping_is_refused_with_the_sizes():
    model = build()
    state = make_optimizer(model, groups={"a": 0.1, "bcd": 0.2}).state_dict()
    optimizer = make_optimizer(model, groups={"ab": 0.1, "cd": 0.2})
    assert_refused(model, optimizer, state, r"had \[1, 3\] parameters, and have \[2, 2\]")


def test_key_order_must_explain_counts_and_shapes():
    original = Original(groups={"dcba": 0.01})
    model = build()
    options = {"saved_names": original.weights, "on_mismatch": "reset"}
    assert_refused(model, make_optimizer(model), original.nameless, "would be a.weight", **options)
    optimizer = make_optimizer(model, groups={"ab": 0.01})
    assert_refused(model, optimizer, original.nameless, "has 4 parameters.*holds 2", **options)


def test_key_order_carries_over_renames_new_layers_and_resized_ones():
    original = Original()
    model = build("ezdca", z=SHAPES["b"], d=(1, 1))
    optimizer = make_optimizer(model)
    options = {"saved_names": original.weights, "rename": {"b": "z"}, "on_mismatch": "reset"}
    report = load_optimizer_state(model, optimizer, original.nameless, **options)
    assert report.reset == ["e.weight", "d.weight"]
    original.assert_continues_alike(model, optimizer, {"a": "a", "b": "z", "c": "c"})


def test_a_dry_run_reports_the_same_and_loads_nothing():
    model, state = build("bace"), Original().named
    optimizer = make_optimizer(model)
    report = load_optimizer_state(model, optimizer, state, on_mismatch="reset", dry_run=True)
    assert not optimizer.state
    assert report == load_optimizer_state(model, optimizer, state, on_mismatch="reset")
    assert str(report).splitlines()[1:] == [
        "  moved: b.weight, a.weight",
        "  reset: e.weight",
        "  dropped: d.weight",
    ]


def test_a_nan_moment_is_not_loaded():
    model, state = build(), Original().named
    state["state"][2]["exp_avg"][0, 0] = math.nan
    optimizer = make_optimizer(model)
    assert_refused(model, optimizer, state, r"c\.weight: its saved exp_avg is not finite \(1 NaN\)")
    assert load_optimizer_state(model, optimizer, state, on_mismatch="reset").reset == ["c.weight"]


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adamax, torch.optim.RMSprop])
def test_state_of_another_algorithm_is_refused(kind):
    model = build()
    assert_refused(model, make_optimizer(model), Original(kind).named, "not that of Adam")
    assert_refused(model, make_optimizer(model, kind), Original().named, kind.__name__)


class Wrapper(torch.optim.Optimizer):
    state = property(lambda self: self.optimizer.state)
    param_groups = property(lambda self: self.optimizer.param_groups)

    def __init__(self, optimizer):
        self.optimizer, self.defaults = optimizer, optimizer.defaults
        self.state_dict, self.load_state_dict = optimizer.state_dict, optimizer.load_state_dict


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, Wrapper], ids=["bare", "wrapped"])
def test_a_load_that_fails_half_way_is_undone(wrap):
    model = build()
    optimizer = make_optimizer(model)
    train(model, optimizer, steps=1)
    optimizer.register_load_state_dict_post_hook(lambda _: 1 / 0)
    assert_refused(model, wrap(optimizer), Original().named, "ZeroDivisionError")


@pytest.mark.parametrize(
    ("spoil", "options", "error", "cause"),
    [
        (lambda state: {"optimizer": state}, {}, OptimizerStateError, "whole checkpoint"),
        (lambda state: None, {}, OptimizerStateError, "NoneType"),
        (lambda state: {**state, "numguard_format": 2}, {}, OptimizerStateError, "Upgrade"),
        (lambda state: {**state, "state": {0: 1.0}}, {}, OptimizerStateError, "not a dict"),
        (dict, {"on_mismatch": "ignore"}, ValueError, "on_mismatch"),
        (dict, {"rename": {"a": "b"}}, ValueError, "saved_names"),
        (dict, {"saved_names": "abcd"}, TypeError, "list of parameter names"),
        (dict, {"saved_names": ["a.weight"]}, OptimizerStateError, "4 parameters.*1 name,"),
        (dict, {"saved_names": ["a.weight"] * 4}, OptimizerStateError, "1 of them distinct"),
    ],
)
def test_bad_input(spoil, options, error, cause):
    model = build()
    assert_refused(
        model, make_optimizer(model), spoil(Original().nameless), cause, error, **options
    )


class Preconditioned(torch.optim.Optimizer):
    """Like many optimizers from outside torch: its own keys, not all shaped as the parameter."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self, closure):
        closure()
        self.state["calls"] = self.state.get("calls", 0) + 1
        for weight in self.param_groups[0]["params"]:
            entry = self.state[weight]
            entry["velocity"] = entry.get("velocity", 0) * 0.5 + weight.grad
            entry["gram"] = entry.get("gram", 0) + weight.grad.T @ weight.grad
            weight.data -= 0.01 * entry["velocity"] @ entry["gram"] / self.state["calls"]


def test_an_optimizer_from_outside_torch():
    original = Original(Preconditioned)
    model = build("dcba", c=(5, 3))
    assert_refused(model, make_optimizer(model, Preconditioned), original.named, "saved velocity")
    model = build("dcba")
    optimizer = make_optimizer(model, Preconditioned)
    load_optimizer_state(model, optimizer, original.named)
    original.assert_continues_alike(model, optimizer)


def test_saving_adds_only_names_and_a_version_and_refuses_orphans():
    original = Original()
    assert original.named.pop("numguard_format") == 1
    assert original.named["param_groups"][0].pop("param_names") == list(original.weights)
    assert_identical(original.named, original.nameless)
    with pytest.raises(OptimizerStateError, match=r"param_groups\[0\]\[3\], of shape \(3, 4\)"):
        optimizer_state_dict(nn.ModuleList(original.model[at] for at in "abc"), original.optimizer)


def test_the_stored_optimizer_state_of_format_1_opens():
    stored = torch.load(Path(__file__).parent / "fixtures" / "format_1.pt", weights_only=True)
    model = make_model()
    model.load_state_dict(stored["model"])
    optimizer = torch.optim.Adam(reversed(list(model.parameters())))
    report = load_optimizer_state(model, optimizer, stored["optimizer"])
    assert report.verified and len(report.moved) == 6
    assert_identical(optimizer.state[model[0].weight], stored["optimizer"]["state"][0])
    plain_step(model, optimizer, 5)
    assert (optimizer.state[model[3].bias]["step"], optimizer.param_groups[0]["lr"]) == (4, 0.01)


def test_state_saved_on_the_cpu_resumes_on_cuda(cuda_device):
    original = Original()
    model = build("dcba").to(cuda_device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    load_optimizer_state(model, optimizer, original.named)
    moment = optimizer.state[model["a"].weight]["exp_avg"]
    assert moment.is_cuda and torch.equal(moment.cpu(), original.named["state"][0]["exp_avg"])
    train(model, optimizer, steps=1)
    assert optimizer.state[model["a"].weight]["step"] == 4


class AsOnGpu(torch.Tensor):
    def cpu(self):
        return self.as_subclass(torch.Tensor)


@pytest.mark.parametrize("fused", [None, True])
def test_step_counts_leave_the_gpu_unless_the_optimizer_is_fused(fused):
    def place_as_on_gpu(optimizer):
        for entry in optimizer.state.values():
            entry["step"] = entry["step"].as_subclass(AsOnGpu)

    model = build()
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    optimizer.register_load_state_dict_post_hook(place_as_on_gpu)
    load_optimizer_state(model, optimizer, Original().named)
    assert {isinstance(entry["step"], AsOnGpu) for entry in optimizer.state.values()} == {
        bool(fused)
    }


def test_fused_state_on_cuda_gives_a_default_adam_its_counts_on_the_host(cuda_device):
    model = build().to(cuda_device)
    fused, default = (torch.optim.Adam(model.parameters(), fused=each) for each in (True, None))
    train(model, fused)
    load_optimizer_state(model, default, optimizer_state_dict(model, fused))
    assert {entry["step"].device.type for entry in default.state.values()} == {"cpu"}
