"""`on_bad="defer"`: the usual error, later, and no wait until then."""

import pytest
import torch

import numguard as ng
from tests.launching import python
from tests.ops.catalogue import CATALOGUE, faulty, healthy
from tests.ops.support import INF, NAN, kernel_log
from tests.selection import BEST_ISA

INDEXING = [
    "index_select",
    "gather",
    "index",
    "index_add_",
    "scatter_amax",
    "scatter_mean",
    "to_index",
    "coordinates",
]


def assert_deferred_as_raised(call, spoil=lambda: None):
    with pytest.raises(ng.NumguardError) as now:
        call("raise")
    result = call("defer")
    spoil()
    with pytest.raises(type(now.value)) as later:
        ng.raise_deferred()
    assert str(later.value) == str(now.value) and repr(vars(later.value)) == repr(vars(now.value))
    ng.raise_deferred()
    return result


@pytest.mark.parametrize("name", INDEXING)
@pytest.mark.parametrize("count", [6, 3000])
def test_it_repairs_counts_and_raises_later(device, name, count):
    entry, x = CATALOGUE[name], faulty(count, device)
    x[-1] = NAN
    entry.call(healthy(count, device), on_bad="defer")
    ng.raise_deferred()
    expected, counted = entry.call(x, on_bad=entry.repair, name="mine"), ng.events(reset=True)
    value = assert_deferred_as_raised(lambda on_bad: entry.call(x, on_bad=on_bad, name="mine"))
    torch.testing.assert_close(value, expected)
    assert ng.events() == counted
    with ng.strict(), pytest.raises(ng.IndexOutOfBoundsError):
        entry.call(x, on_bad="defer")


def test_every_part_of_a_fault_is_kept_though_the_index_changes(device):
    table = torch.ones(5, 2, 3, device=device)
    for call in [
        lambda i, on_bad: ng.safe_index(table, i.t() % 5, i, 1, on_bad=on_bad, padding_idx=-7),
        lambda i, on_bad: ng.safe_index(table, i % 2, 9, on_bad=on_bad),
        lambda i, on_bad: ng.safe_index_select(
            table, 1, i.int()[:, 1], on_bad=on_bad, wrap_negative=True, return_mask=True
        ),
        lambda i, on_bad: ng.safe_index_add_(table, 2, i[1], table[..., :2].clone(), on_bad=on_bad),
        lambda i, on_bad: ng.check_index(i.t(), 2, on_bad=on_bad, ignore_index=-7),
        lambda i, on_bad: ng.check_index(i, i[0].abs() + 1, on_bad=on_bad),
        lambda i, on_bad: ng.to_index(i.t().half(), (3, 2), on_bad=on_bad),
        lambda i, on_bad: ng.CoordinateMap(i[:1]).lookup(i[None], on_bad),
    ]:
        index = torch.tensor([[0, -7], [1, 2**30]], device=device)
        assert_deferred_as_raised(lambda on_bad, c=call, i=index: c(i, on_bad), index.zero_)


def test_only_the_first_fault_is_kept(device):
    table = torch.ones(3, device=device)
    for value in (1, 7, 9):
        ng.safe_index(
            table, torch.tensor([0, value], device=device), on_bad="defer", name=f"try {value}"
        )
    ng.check_finite_(table * INF, on_bad="defer")
    with pytest.raises(ng.IndexOutOfBoundsError, match=r"try 7: index 7 at position \[1\]"):
        ng.raise_deferred()
    ng.raise_deferred()


def test_a_finite_check_leaves_alone_and_names_later(device):
    batch = {
        "rays": [
            torch.ones(3, device=device),
            torch.tensor([[1, -INF], [NAN, 1]], device=device).t(),
        ],
        "depth": torch.full((2,), INF, device=device).half(),
    }
    with ng.strict():
        report = assert_deferred_as_raised(
            lambda on_bad: ng.check_finite_(batch, on_bad=on_bad, name="batch"), batch.clear
        )
    assert [(bad.name, bad.first_index) for bad in report.bad] == [
        ("rays[1]", (0, 1)),
        ("depth", (0,)),
    ]
    assert ng.events() == {}
    assert_deferred_as_raised(lambda on_bad: ng.check_finite_({"loss": NAN}, on_bad=on_bad))


def test_an_early_fault_keeps_its_names_through_many_later_checks(gpu):
    ng.check_finite_({"first": torch.tensor([1, NAN])}, on_bad="defer")
    for _ in range(1100):
        ng.check_finite_({"later": torch.ones(2)}, on_bad="defer")
    with pytest.raises(ng.NonFiniteError, match=r"first +float32 \(2,\) +1 NaN +first at \[1\]"):
        ng.raise_deferred()


def test_a_fault_whose_names_are_gone_is_still_raised(gpu):
    ng.check_finite_([torch.ones(1), torch.tensor([1, NAN])], on_bad="defer")
    for extra in range(3):
        ng.check_finite_([torch.ones(1), *[None] * (2**19 + extra)], on_bad="defer")
    with pytest.raises(ng.NonFiniteError, match=r"item 1.*1 NaN +first at \[1\]"):
        ng.raise_deferred()


@pytest.mark.parametrize("transform", ["compile", "vmap"])
@pytest.mark.torch_from(2, 10)
def test_it_survives_a_compiler_and_a_transform(device, transform):
    def read(x, index):
        ng.check_finite_(x, on_bad="defer")
        return ng.safe_gather(x, 0, ng.check_index(index, 99, on_bad="defer"), on_bad="defer")

    torch.compiler.reset()
    run = (
        torch.compile(read, fullgraph=True, backend="aot_eager")
        if transform == "compile"
        else lambda *given: torch.vmap(read)(*(x[None] for x in given))[0]
    )
    x, index = torch.ones(3, device=device), torch.tensor([1, 5], device=device)
    assert run(x, index).tolist() == [1, 0]
    with pytest.raises(ng.IndexOutOfBoundsError, match="index 5"):
        ng.raise_deferred()
    run(x * NAN, index * 0)
    with pytest.raises(ng.NonFiniteError, match="3 NaN"):
        ng.raise_deferred()


@pytest.mark.parametrize("defer", [False, True])
def test_a_guard_skips_the_step_and_raises(device, defer):
    model = torch.nn.Embedding(4, 2).to(device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    guard = ng.StepGuard(model, optimizer, defer=defer)

    def step(token):
        optimizer.zero_grad()
        loss = ng.safe_index(
            model.weight, torch.tensor([0, token], device=device), on_bad="defer"
        ).sum()
        loss.backward()
        guard.step(loss)

    step(1), step(2)
    before = model.weight.detach().clone()
    with pytest.raises(ng.IndexOutOfBoundsError, match=r"index 4 at position \[1\]"):
        step(4), step(1)
    assert torch.equal(model.weight, before) and guard.skipped_steps == 1
    step(3), guard.flush(), ng.raise_deferred()
    assert not torch.equal(model.weight, before) and guard.skipped_steps == 1


def test_a_guard_adds_no_launch_and_no_wait(mock_gpu):
    model = torch.nn.Embedding(4, 2)
    guard = ng.StepGuard(model, torch.optim.SGD(model.parameters(), fused=True))
    index = torch.tensor([0])
    for _ in range(3):
        torch.cuda.synchronize()  # as a GPU has finished the last step by the end of the next
        with mock_gpu() as journal:
            (loss := ng.safe_index(model.weight, index, on_bad="defer").sum()).backward()
            with kernel_log() as log:
                guard.step(loss)
    assert log == ["memset", "check", "findings", "settle"] and not journal.waits


@pytest.mark.parametrize("backend", [BEST_ISA, "cuda"])
def test_a_fault_that_nobody_collected_is_printed_at_exit(device):
    code = f"""
import torch, numguard as ng
ng.check_index(torch.tensor([0, 8], device="{device}"), 8, on_bad="defer", name="tokens")"""
    result = python("-c", code)
    assert result.returncode == 0 and "nobody collected" in result.stderr
    assert "IndexOutOfBoundsError: tokens: index 8 at position [1]" in result.stderr


@pytest.mark.parametrize("opened_before", [False, True])
def test_a_forked_child_collects_from_its_own_gpu_and_not_from_its_parents(
    cuda_device, opened_before
):
    code = f"""
import os, torch, numguard as ng
defer = lambda: ng.check_index(torch.tensor([8], device="cuda"), 8, on_bad="defer")
{opened_before} and defer()
if os.fork() == 0:
    {opened_before} or defer()
    try: ng.raise_deferred()
    except ng.IndexOutOfBoundsError: os._exit(3)
    os._exit(0)
print(os.waitstatus_to_exitcode(os.wait()[1]))"""
    assert python("-c", code).stdout == ("0\n" if opened_before else "3\n")
