"""No index may read or write outside a tensor. tests/emulator also runs these under ASan."""

import math
import random

import pytest
import torch

import numguard as ng
from tests.ops.support import layouts

DTYPES = [torch.uint8, torch.float16, torch.float32, torch.int64, torch.complex128]


def wild_index(dice, shape, size, dtype):
    info = torch.iinfo(dtype)
    pool = [
        info.min,
        info.min + 1,
        info.max,
        info.max - 1,
        -1,
        -size,
        -size - 1,
        size,
        size + 1,
        int(torch.tensor(math.nan).to(dtype)),
    ]
    if dtype is torch.int64:
        pool += [
            2**31,
            2**32,
            2**32 + 1,
            2**61,
            -(2**62),
        ]  # these wrap to valid offsets if multiplied
    values = [
        dice.choice(pool) if dice.random() < 0.4 or not size else dice.randrange(size)
        for _ in range(math.prod(shape))
    ]
    return torch.tensor(values, dtype=dtype).reshape(shape)


def place_of(value, size, on_bad, wrap_negative, padding_idx):
    if value == padding_idx:
        return None
    value += size if wrap_negative and value < 0 else 0
    if on_bad == "clip":
        return min(max(value, 0), size - 1)
    return value if 0 <= value < size else None


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.each_isa
def test_reads_and_writes_stay_inside(device, seed):
    dice = random.Random(seed)
    for _ in range(25):
        size, width, count = (
            dice.choice([0, 1, 2, 9]),
            dice.choice([1, 1, 3, 4, 9, 300]),
            dice.choice([0, 1, 5, 300]),
        )
        dtype = dice.choice(DTYPES)
        start = torch.randint(1, 4, (size, width)).to(dtype)
        table = dice.choice(list(layouts(start.to(device, copy=True))))
        index = wild_index(dice, (count,), size, dice.choice([torch.int32, torch.int64]))
        rule = {"wrap_negative": dice.random() < 0.5, "padding_idx": dice.choice([None, -1, 0])}
        on_bad = dice.choice(["fill", "clip"]) if size else "fill"
        places = [place_of(value, size, on_bad, **rule) for value in index.tolist()]
        spare = torch.tensor(
            [size if place is None else place for place in places], dtype=torch.int64
        )
        padded = torch.cat([start, torch.zeros(1, width, dtype=dtype)])
        index = index.to(device)
        spread = dice.choice(list(layouts(index[:, None].expand(count, width))))

        assert torch.equal(
            ng.safe_index_select(table, 0, index, on_bad=on_bad, **rule).cpu(), padded[spare]
        )
        assert torch.equal(
            ng.safe_index_select(table.t(), 1, index, on_bad=on_bad, **rule).cpu(),
            padded[spare].t(),
        )
        assert torch.equal(
            ng.safe_gather(table, 0, spread, on_bad=on_bad, **rule).cpu(), padded[spare]
        )
        pairs = ng.safe_index(table, index, index.flip(0), on_bad=on_bad, **rule).tolist()
        columns = [place_of(value, width, on_bad, **rule) for value in index.flip(0).tolist()]
        assert pairs == [
            0 if None in at else start[at].item() for at in zip(places, columns, strict=True)
        ]

        rule["on_bad"] = "drop" if on_bad == "fill" else on_bad
        ones = torch.ones(count, width, dtype=dtype)
        summed = padded.index_add(0, spare, ones)[:size]
        assert torch.equal(
            ng.safe_index_add_(table, 0, index, ones.to(device), **rule).cpu(), summed
        )
        assert torch.equal(
            ng.safe_scatter_(table.copy_(start), 0, spread, 1, reduce="sum", **rule).cpu(), summed
        )
        assert torch.equal(
            ng.safe_scatter_(table.copy_(start), 0, spread, 7, **rule).cpu(),
            padded.index_fill(0, spare, 7)[:size],
        )


@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 8])
@pytest.mark.parametrize("size", [0, 1, 200])
def test_coordinates_stay_inside(device, width, size):
    dice = random.Random(width)
    coords = (
        wild_index(dice, (size, width), 3, torch.int32).unique(dim=0)
        if size
        else torch.zeros(0, width, dtype=torch.int32)
    )
    query = torch.cat(
        [wild_index(dice, (300, width), 3, torch.int64), coords, coords.long() + 2**32]
    )
    known = {tuple(each): row for row, each in enumerate(coords.tolist())}
    rows = [known.get(tuple(each), -1) for each in query.tolist()]
    table = ng.CoordinateMap(coords.to(device))
    assert table.lookup(query.to(device), "fill").tolist() == rows
    for channels in (1, 3, 4, 300):
        features = torch.arange(len(coords), dtype=torch.float32)[:, None].repeat(1, channels)
        assert table.gather(features.to(device), query.to(device), "fill", fill=-1).tolist() == [
            [row] * channels for row in rows
        ]
