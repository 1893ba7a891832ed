import pytest
import torch
from torch import nn, optim

from numguard.checkpoints import check_file
from tests.checkpoints.samples import INF, NAN, faults, network, note_kinds, stepped

DENSE_OPTIMIZERS = [
    kind
    for kind in vars(optim).values()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer)
    if kind not in (optim.Optimizer, optim.SparseAdam)
]


@pytest.fixture
def check(save):
    return lambda content: check_file(save(content))


def adam_state(parameters):
    return stepped(optim.Adam(parameters)).state_dict()


def mismatches(report):
    assert report.error is None
    return [fault.message for fault in report.faults if fault.kind == "optimizer_mismatch"]


@pytest.mark.parametrize("named", [False, pytest.param(True, marks=pytest.mark.torch_from(2, 6))])
@pytest.mark.parametrize("kind", DENSE_OPTIMIZERS, ids=lambda kind: kind.__name__)
def test_every_optimizer_fits_its_own_model_and_no_wider_one(check, kind, named):
    model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.Linear(4, 2, bias=False))
    options = {"momentum": 0.9} if kind is optim.SGD else {}
    parameters = model.named_parameters() if named else model.parameters()
    state = stepped(kind(parameters, **options)).state_dict()
    report = check({"model": model.state_dict(), "optimizer": state})
    verified = named and kind is not optim.LBFGS
    assert faults(report) == {}
    assert note_kinds(report) == ({} if verified else {"optimizer": "optimizer_unverified"})
    wider = {name: torch.ones(5, 6) for name in model.state_dict()}
    expected = 0 if kind is optim.LBFGS else 2
    assert len(mismatches(check({"model": wider, "optimizer": state}))) == expected


@pytest.mark.torch_from(2, 6)
def test_swapped_state_is_caught_by_name(check):
    model = network()
    state = adam_state(model.named_parameters())
    state["state"][0], state["state"][4] = state["state"][4], state["state"][0]
    wrapped = {f"module.{name}": value for name, value in model.state_dict().items()}
    for weights in (wrapped, model):
        first, second = mismatches(check({"model": weights, "optimizer": state}))
        assert "0.weight" in first and "(2, 4)" in first and "(4, 3)" in first
        assert "2.weight" in second


@pytest.mark.torch_from(2, 6)
def test_state_for_a_weight_that_is_gone(check):
    model = network()
    weights = model.state_dict()
    del weights["2.bias"]
    report = check({"model": weights, "optimizer": adam_state(model.named_parameters())})
    assert mismatches(report) == ["2.bias: has state, but no weight"]


def test_nameless_state_in_another_order_is_pointed_out(check):
    model = network()
    state = adam_state([*model[2].parameters(), *model[0].parameters()])
    report = check({"model": model.state_dict(), "optimizer": state})
    assert faults(report) == {}
    assert "not in the weights' order" in report.notes[0].message


@pytest.mark.parametrize(
    "members",
    [
        nn.Module.parameters,
        pytest.param(nn.Module.named_parameters, marks=pytest.mark.torch_from(2, 6)),
    ],
)
def test_healthy_arrangements_raise_no_alarm(check, members):
    first, second = network(4), network(5)
    models = {"first": first.state_dict(), "second": second.state_dict()}
    both = nn.ModuleDict({"a": first, "b": second})
    groups = [{"params": members(first)}, {"params": members(second)}]
    arrangements = {
        "two of each": models | {"optimizers": [adam_state(members(m)) for m in (second, first)]},
        "one for two models": models | {"optimizer": adam_state(groups)},
        "one for a part": {"model": both.state_dict(), "optimizer": adam_state(members(second))},
        "frozen backbone": models | {"optimizer": adam_state(members(first[2]))},
        "whole module": {"model": both, "optimizer": adam_state(members(both))},
        "never stepped": models | {"optimizer": optim.Adam(members(network(9))).state_dict()},
        "loose tensors": (*first.parameters(), adam_state(members(first))),
    }
    assert {name: faults(check(each)) for name, each in arrangements.items()} == {
        name: {} for name in arrangements
    }


def test_a_parameter_that_grew_without_its_state(check):
    colours, points = nn.Parameter(torch.ones(2, 1)), nn.Parameter(torch.ones(2, 3))
    (message,) = mismatches(check((colours, torch.ones(3, 3), adam_state([colours, points]))))
    assert "(2, 3)" in message


def test_state_with_no_weights_beside_it_is_a_note(check):
    state = adam_state(network().parameters())
    for content in (state, {"optimizer": state, "rng": torch.get_rng_state(), "l": torch.ones(9)}):
        report = check(content)
        assert faults(report) == {}
        assert "no weights" in report.notes[0].message


@pytest.mark.torch_from(2, 6)
def test_a_bad_moment_names_its_parameter_and_is_no_mask(check):
    model = network()
    state = adam_state(model.named_parameters())
    state["state"][1]["exp_avg"] = torch.tensor([0, 0, -INF, 0])
    report = check({"model": model.state_dict(), "optimizer": state})
    assert faults(report) == {"optimizer.state[1].exp_avg": (2,)}
    assert report.faults[0].message.endswith("in the state of 0.bias")


def test_an_optimizer_pickled_whole(check):
    model = network()
    optimizer = stepped(optim.Adam(model.parameters()))
    assert faults(check({"optimizer": optimizer, "model": model})) == {}
    optimizer.state[model[0].bias]["exp_avg"] = torch.full((7,), NAN)
    report = check({"optimizer": optimizer})
    assert faults(report) == {"optimizer.state[#1].exp_avg": (0,), "optimizer": None}
    assert "params[1]" in mismatches(report)[0]


@pytest.mark.parametrize(
    "state",
    [
        {"state": {0: 5}, "param_groups": [{"params": [0]}]},
        {"state": {}, "param_groups": [{"params": [[0]]}]},
        {"state": {}, "param_groups": [{"params": [0], "param_names": []}]},
    ],
)
def test_malformed_state_is_a_note(check, state):
    assert note_kinds(check({"optimizer": state})) == {"optimizer": "optimizer_unverified"}


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_checkpoint(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    class Model(lightning.LightningModule):
        def __init__(self, width=4):
            super().__init__()
            self.save_hyperparameters()
            self.net = network(width)

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return optim.Adam(self.parameters())

    trainer = lightning.Trainer(
        max_steps=1,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=tmp_path,
        callbacks=[lightning.callbacks.EarlyStopping("loss", strict=False)],
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(4, 3), batch_size=4))
    path = tmp_path / "last.ckpt"
    trainer.save_checkpoint(path)
    report = check_file(path)
    assert faults(report) == {}
    assert sorted(note.name.rpartition(".")[2] for note in report.notes) == [
        "best_score",
        "kth_value",
        "optimizer_states[0]",
    ]

    content = torch.load(path, weights_only=False)
    content["state_dict"]["net.0.weight"] = torch.full((8, 3), NAN)
    torch.save(content, path)
    expected = {"state_dict.net.0.weight": (0, 0), "optimizer_states[0]": None}
    assert faults(check_file(path)) == expected
