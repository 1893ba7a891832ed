"""A fault in a dataset is named by its line and its sample, in workers too."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from numguard import NonFiniteError, trace
from tests.tracing.support import NAN, source_line

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
WORKERS = [{}, {"num_workers": 2, "multiprocessing_context": "fork"}]


class Pictures(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        picture = np.arange(4, dtype=np.float32) * (index != 4)
        np.where(picture > 0, 1 / picture, 0)  # harmless, and in every sample
        picture = (picture - picture.min()) / (picture.max() - picture.min())  # origin
        return {"name": f"{index}.png", "picture": picture}


class TorchPictures(Pictures):
    def __getitem__(self, index):
        picture = torch.arange(4.0) * (index != 4)
        return {"picture": picture / picture.max()}  # origin


class Stream(IterableDataset):
    def __iter__(self):
        return map(Pictures().__getitem__, range(6))


class Meshes(Pictures):
    def __getitem__(self, index):
        mesh = np.ones((9, 4), np.float32)
        mesh[7, 0] = NAN if index == 1 else 1
        return {"picture": mesh}


def harm_of(device, dataset, use=lambda batch: batch["picture"], **options):
    model = nn.Linear(4, 1).to(device)
    with pytest.raises(NonFiniteError) as caught, trace(model):
        for batch in DataLoader(dataset, **{"batch_size": 3, **options}):
            model(use(batch).to(device)).square().mean().backward()
    return caught.value.origin


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize(("dataset", "op"), [(Pictures, "numpy.divide"), (TorchPictures, "div")])
def test_the_line_and_the_index(device, workers, dataset, op):
    origin = harm_of(device, dataset(), **workers)
    assert (origin.op, origin.sample) == (op, 4) and source_line(origin).endswith("# origin\n")
    assert f"dataset[4] of {dataset.__name__}, row 1 of its batch, field picture" in str(origin)


@pytest.mark.parametrize("options", [{"batch_size": None}, {"shuffle": True}, {"batch_size": 1}])
def test_however_it_is_batched_and_split(device, options):
    origin = harm_of(device, Subset(Subset(Pictures(), [5, 4, 3]), [1, 0]), **options)
    assert (origin.op, origin.sample) == ("numpy.divide", 4)


@pytest.mark.parametrize("workers", WORKERS)
def test_a_stream_has_no_index(device, workers):
    origin = harm_of(device, Stream(), **workers)
    assert (origin.op, origin.sample) == ("numpy.divide", None) and "from Stream" in str(origin)


def test_samples_that_are_concatenated(device):
    def join(samples):
        return {"picture": torch.cat([torch.from_numpy(x["picture"]) for x in samples])}

    origin = harm_of(device, Meshes(), collate_fn=join)
    assert (origin.cause, origin.sample) == ("input", 1)


@pytest.mark.parametrize("workers", WORKERS)
def test_a_vertex_is_not_called_a_batch_row(device, workers):
    origin = harm_of(device, Meshes(), **workers)
    assert (origin.cause, origin.index, origin.sample) == ("input", (7, 0), 1)
    assert "row 1 of its batch" in str(origin) and "batch row" not in str(origin)


def test_nor_when_the_program_collates_it(device):
    with trace() as traced:
        meshes = [torch.from_numpy(Meshes()[index]["picture"]) for index in range(3)]
        result = nn.Linear(4, 1).to(device)(torch.stack(meshes).to(device))
    assert traced.origin(result).index == (7, 0) and "batch row" not in str(traced.origin(result))


def test_of_two_bad_samples_the_one_that_does_harm_is_named(device):
    origin = harm_of(device, Subset(Meshes(), [1, 0, 1]), lambda batch: batch["picture"][1:])
    assert "row 2 of its batch" in str(origin)


def test_batches_and_warnings_are_as_without_the_trace(device):
    def load():
        with pytest.warns(RuntimeWarning) as warned:
            batches = list(DataLoader(Pictures(), batch_size=4))
        return str(batches), [(str(each.message), each.filename, each.lineno) for each in warned]

    with trace():
        traced = load()
    assert traced == load() and np.geterrcall() is None


def test_workers_that_outlive_the_trace_give_plain_batches(device):
    loader = DataLoader(Meshes(), batch_size=2, persistent_workers=True, **WORKERS[1])
    with trace():
        first = [batch["picture"] for batch in loader]
    for one, again in zip(first, loader, strict=True):
        torch.testing.assert_close(one, again["picture"], equal_nan=True)
