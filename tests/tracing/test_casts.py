"""A NaN or inf that is cast to an integer does harm only where the integer matters."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from numguard import IndexOutOfBoundsError, trace
from tests.tracing.support import INF, blames, leaf, source_line

pytestmark = pytest.mark.usefixtures("on_device")

CASTS = [
    lambda x: x.long(),
    lambda x: x.to(torch.uint8).long(),
    lambda x: torch.zeros(2, dtype=torch.int32).copy_(x),
    lambda x: torch.inference_mode()(x.long)().clone(),
]


def cells():
    return (torch.ones(2) / torch.tensor([1.0, 0.0])).floor()  # origin


@pytest.mark.parametrize("cast", CASTS)
def test_used_as_an_index_even_after_a_clamp(cast):
    with blames("div") as traced:
        torch.ones(4)[cast(cells()).clamp(0, 3)]
    assert "a cast to" in traced.harm.harm and "an index of index" in traced.harm.harm
    assert traced.harm.index == (1,)


def buckets():
    distance = torch.arange(8)
    far = (torch.log(distance.float() / 2) * 3).long() + 2
    return torch.where(distance < 2, distance, far.clamp(max=5))


def overwritten():
    places = cells().long()
    places[1] = 2
    return places


def multiplied_by_zero():
    return cells().long() * torch.tensor([1, 0])


def sliced_away():
    return cells().long()[:1]


def masked_as_floats():
    whole = cells().long().float()
    return whole.masked_fill(torch.tensor([False, True]), 0).long()


@pytest.mark.parametrize(
    "program", [buckets, overwritten, multiplied_by_zero, sliced_away, masked_as_floats]
)
def test_discarded_is_no_harm_and_no_escape(program):
    table = nn.Embedding(6, 2)
    with trace(table) as traced:
        rows = table(program())
        rows.sum().backward()
    assert traced.harms == traced.escapes == [] and torch.equal(rows, table(program()))


def test_dropped_by_a_test_of_bounds():
    with trace() as traced:
        places = cells().long()
        kept = torch.arange(4.0)[places[(places >= 0) & (places < 4)]]
    assert traced.harm is None and kept.tolist() == [1.0]


def test_a_discarded_cast_hides_no_later_harm():
    with trace(raise_on_harm=False) as traced:
        nn.Embedding(6, 2)(buckets()).sum().backward()
        leaf(0.0).sqrt().sum().backward()
    assert [each.op for each in traced.harms] == ["sqrt"]


def test_quantised_and_then_in_the_loss():
    with blames("div") as traced:
        levels = cells().long().clamp(-8, 7).float()
        F.dropout(levels * leaf(1.0, 1.0), 1e-6).sum().backward()
    assert "and then the root of backward()" in traced.harm.harm


def test_only_in_a_gradient():
    with blames("div") as traced:
        (cells().long().sign() * leaf(1.0, 0.0)).sum().backward()
    assert "and then the gradient of" in traced.harm.harm


def test_written_into_a_buffer():
    model = nn.BatchNorm1d(2)
    with blames("div", model=model) as traced:
        model.running_mean.add_(cells().long().sign())
    assert "and then the buffer running_mean" in traced.harm.harm


def test_deciding_the_size_of_a_result():
    with blames("div") as traced:
        (cells().long() > 0).nonzero()
    assert "the size of the result of nonzero" in traced.harm.harm


def test_following_it_draws_no_random_numbers():
    def draw():
        torch.manual_seed(1)
        return torch.rand_like(cells().long().sign().float()), torch.rand(2)

    with trace():
        traced = draw()
    assert all(map(torch.equal, traced, draw()))


@pytest.mark.parametrize("way_out", [lambda x: x.tolist(), lambda x: x[1].item()])
def test_leaving_torch_is_an_escape(way_out):
    with trace() as traced:
        way_out(cells().to(torch.uint8))
    (escape,) = traced.escapes
    assert traced.harm is None and source_line(escape).endswith("# origin\n")


def test_integers_that_no_op_reads_may_have_gone_to_a_raw_kernel():
    with trace() as traced:
        cells().int().data_ptr()
    assert "whose result no torch op read" in str(traced.escapes[0]) and traced.harm is None


def test_out_of_range_it_is_also_a_bad_index_when_the_run_goes_on():
    with pytest.raises(IndexOutOfBoundsError), trace(raise_on_harm=False) as traced:
        places = torch.full((1,), -INF).long()
        torch.ones(4)[places]
    assert [each.cause for each in traced.harms] == ["constant", "index"]
