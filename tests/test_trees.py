"""Every tool looks into the same containers, and gives a field the same name."""

import collections
import dataclasses
import types

import pytest
import torch
from torch.utils.data import DataLoader

import numguard as ng
from numguard._trees import batch_leaves
from numguard.training.replay.items import KeptItem
from numguard.training.replay.storing import loaded, stored

Pair = collections.namedtuple("Pair", "image depth")


@dataclasses.dataclass
class Record:
    image: object
    depth: object


@dataclasses.dataclass(slots=True)
class Slotted:
    image: object
    depth: object


class Batch:
    def __init__(self, image, depth):
        self.image, self.depth = image, depth

    def to(self, device):
        return self


KINDS = [dict, collections.UserDict, types.SimpleNamespace, Pair, Record, Slotted, Batch]


@pytest.fixture(params=KINDS, ids=lambda kind: kind.__name__)
def sample(request):
    return [request.param(image=torch.ones(2), depth=torch.tensor([1, torch.nan]))]


def test_a_check_names_the_field(sample):
    assert [bad.name for bad in ng.check_finite_(sample, on_bad="report").bad] == ["[0].depth"]


def test_a_checked_dataset_names_and_ignores_the_field(sample):
    with pytest.raises(ng.NonFiniteError, match=r"\[0\]\.depth"):
        ng.CheckedDataset([sample])[0]
    assert ng.CheckedDataset([sample], ignore="[0].depth")[0] is sample


def test_a_trace_names_the_field(sample):
    with ng.trace() as traced:
        (batch,) = DataLoader([sample], batch_size=None, collate_fn=lambda each: each)
        origin = traced.origin(batch_leaves(batch)[1][1])
    assert dict(origin.notes)["sample"] == "dataset[0] of list, field [0].depth"


def test_a_kept_item_sees_a_write_to_the_field(sample):
    kept = KeptItem(sample)
    assert not kept.was_changed()
    batch_leaves(sample)[1][1].zero_()
    assert kept.was_changed()


def test_a_stored_item_keeps_the_names(sample):
    names = [str(path) for path, _ in batch_leaves(loaded(stored(sample)))]
    assert names == ["[0].image", "[0].depth"]


@pytest.mark.parametrize("kind", [list, collections.deque, collections.UserList])
def test_a_kept_item_puts_back_what_a_loop_popped(kind):
    item = {"views": kind([torch.ones(1), torch.ones(2)])}
    kept = KeptItem(item)
    item.pop("views").pop()
    assert list(map(len, kept.as_it_was()["views"])) == [1, 2]


def test_the_walk_of_a_batch_consumes_no_iterator_and_enters_no_module():
    rest = iter([torch.ones(1)])
    assert not batch_leaves({"rest": rest, "model": torch.nn.Linear(1, 1)})
    assert len(list(rest)) == 1
