"""`CheckedDataset`."""

import math
import pickle
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import numguard
from numguard import CheckedDataset, IndexOutOfBoundsError, NonFiniteError, NumguardWarning

pytestmark = pytest.mark.filterwarnings("ignore:.*(multi-threaded|plain-torch code).*")


class Samples:
    classes = ("cat", "dog")

    def __init__(self, bad=(), count=6):
        self.bad, self.count = bad, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        mesh = np.zeros((4, 3), np.float32)
        mesh[2, 1] = math.nan if index % self.count in self.bad else 0
        return {"id": index, "path": "a.png", "targets": {"mesh": mesh}}


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return (self.samples[index] for index in range(len(self.samples)))


class Failing(Samples):
    def __getitem__(self, index):
        if index in self.bad:
            raise IndexOutOfBoundsError("token 8 in a table of 8", value=8)
        return super().__getitem__(index)


KINDS = [lambda samples: samples, Stream]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_the_error_names_index_field_and_element(kind, workers):
    loader = DataLoader(CheckedDataset(kind(Samples([3]))), batch_size=2, num_workers=workers)
    batches = iter(loader)
    with pytest.raises(NonFiniteError, match=r"(?s)dataset\[3\].*targets\.mesh.*1 NaN.*\[2, 1\]"):
        list(batches)
    list(batches)  # a worker that is left to the garbage collector takes seconds to stop


@pytest.mark.parametrize("kind", KINDS)
def test_warn_returns_the_sample_as_it_is(kind):
    with pytest.warns(NumguardWarning, match=r"dataset\[3\]"):
        samples = list(CheckedDataset(kind(Samples([3])), on_bad="warn"))
    assert len(samples) == 6 and np.isnan(samples[3]["targets"]["mesh"][2, 1])


@pytest.mark.parametrize(("kind", "ids"), [(KINDS[0], [0, 3, 3, 3, 4, 0]), (Stream, [0, 3, 4])])
def test_skip_takes_the_next_good_sample_and_names_each_bad_one(kind, ids):
    with pytest.warns(NumguardWarning) as caught:
        samples = list(CheckedDataset(kind(Samples([1, 2, 5])), on_bad="skip"))
    assert [sample["id"] for sample in samples] == ids
    named = {str(each.message).partition(":")[0] for each in caught}
    assert named >= {"dataset[1]", "dataset[2]", "dataset[5]"}


def test_skip_raises_when_there_is_nothing_to_take_instead():
    for dataset, key in ((Samples(range(50), 50), 7), ({"only": torch.tensor(math.inf)}, "only")):
        with (
            pytest.warns(NumguardWarning) as caught,
            pytest.raises(NonFiniteError, match=rf"(?s)dataset\[{key!r}\].*No good sample"),
        ):
            CheckedDataset(dataset, on_bad="skip")[key]
        assert len(caught) < 10


@pytest.mark.parametrize("kind", KINDS)
def test_a_numguard_error_from_inside_gets_the_index_and_keeps_its_details(kind):
    with pytest.raises(IndexOutOfBoundsError, match=r"loading dataset\[4\]: token 8") as info:
        list(CheckedDataset(kind(Failing([4]))))
    assert info.value.value == 8


def test_skip_passes_over_numguard_errors_but_no_others():
    with pytest.warns(NumguardWarning, match=r"dataset\[4\]: token 8"):
        assert CheckedDataset(Failing([4]), on_bad="skip")[4]["id"] == 5
    with pytest.raises(IndexError, match="list index"):
        CheckedDataset([1.0], on_bad="skip")[1]


@pytest.mark.parametrize("ignore", ["targets", ["targets.mesh"], ["*.mesh"]])
def test_ignored_fields(ignore):
    assert len(list(CheckedDataset(Samples([3]), ignore=ignore))) == 6


def test_ignore_matches_whole_parts_and_positions():
    with pytest.raises(NonFiniteError):
        CheckedDataset(Samples([3]), ignore=["target", "mesh"])[3]
    pairs = TensorDataset(torch.zeros(2), torch.tensor([0, math.nan]))
    assert CheckedDataset(pairs, ignore=["[1]"])[1][1].isnan()
    with pytest.raises(NonFiniteError, match=r"\[1\] "):
        CheckedDataset(pairs, ignore=["[0]"])[1]


def test_an_opaque_field_warns_once_and_the_rest_is_still_checked():
    samples = [{"frames": [object(), object()], "depth": value} for value in (1.0, 2.0, math.inf)]
    numguard.all_finite(torch.ones(1))  # so that no warning of a missing extension is counted
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pytest.raises(NonFiniteError, match="depth"):
            list(CheckedDataset(samples))
        assert CheckedDataset(samples, ignore="frames")[0] is samples[0]
    assert ["frames[*], of type object" in str(each.message) for each in caught] == [True]


def test_batched_loading_cannot_bypass_the_check():
    with pytest.raises(NonFiniteError, match=r"dataset\[1\]"):
        list(DataLoader(CheckedDataset(Subset(Samples([3]), [0, 3])), batch_size=2))


@pytest.mark.parametrize("kind", KINDS)
def test_it_pickles_and_is_of_the_same_kind(kind):
    dataset = pickle.loads(pickle.dumps(CheckedDataset(kind(Samples([3])), ignore="targets")))
    assert isinstance(dataset, CheckedDataset)
    assert isinstance(dataset, IterableDataset) == (kind is Stream)
    assert [sample["id"] for sample in dataset] == list(range(6))


def test_length_and_attributes_are_the_datasets():
    dataset = CheckedDataset(Samples())
    assert (len(dataset), dataset.classes) == (6, ("cat", "dog"))


def test_bad_arguments():
    with pytest.raises(ValueError, match="on_bad"):
        CheckedDataset([], on_bad="fill")
    with pytest.raises(TypeError, match="neither indexed nor iterated"):
        CheckedDataset(3)
