"""Each hint's advice works on the call that gets it."""

import pytest
import torch
from torch import ones, tensor
from torch.nn import functional as F

import numguard
from tests.tracing.bad_calls import NAN, pair, table
from tests.tracing.checking import checked


def embed(ids, rows=5):
    return F.embedding(ids, ones(rows, 2))


def select(ids):
    return table().index_select(0, ids)


def classify(labels, classes=5, **options):
    return F.cross_entropy(ones(len(labels), classes), labels, **options)


def bce(predicted, target):
    return F.binary_cross_entropy(predicted, target)


def unpool(**options):
    return F.max_unpool2d(*F.max_pool2d_with_indices(ramp, 3, 3, 1), 3, 3, 1, **options)


logits, void, ramp = tensor([-3.0, 100.0]), tensor([-100, -1, 2]), torch.arange(36.0).view(1, 6, 6)
# Words of the hint, the call that gets it, and the call that follows it.
ADVICE = {
    "a table of 10 rows": (lambda: embed(tensor([7, 9])), lambda: embed(tensor([7, 9]), 10)),
    "ids.masked_fill(ids == -1, 0)": (
        lambda: embed(pair(-1)),
        lambda: embed(pair(-1).masked_fill(pair(-1) == -1, 0)),
    ),
    "numguard.to_index": (
        lambda: embed(pair(-(2**63))),
        lambda: embed(numguard.to_index(pair(NAN), on_bad="fill", fill=0)),
    ),
    "pass index % 5": (lambda: select(pair(-2)), lambda: select(pair(-2) % 5)),
    "1 to 5. If they count from 1": (lambda: select(pair(5)), lambda: select(pair(5) - 1)),
    "0 to 5. Check": (lambda: select(tensor([0, 5])), lambda: ones(6).index_select(0, pair(5))),
    "pass ignore_index=255": (
        lambda: classify(pair(255)),
        lambda: classify(pair(255), ignore_index=255),
    ),
    "target.masked_fill(target == -1, -100)": (
        lambda: classify(void),
        lambda: classify(void.masked_fill(void == -1, -100)),
    ),
    "need 8 classes. The loss": (lambda: classify(pair(7)), lambda: classify(pair(7), 8)),
    "classes. If they count from 1": (lambda: classify(pair(5)), lambda: classify(pair(5) - 1)),
    "leave them out": (
        lambda: F.multi_margin_loss(ones(2, 5), pair(-1)),
        lambda: F.multi_margin_loss(ones(1, 5), pair(-1)[:1]),
    ),
    "padded with -1": (
        lambda: F.multilabel_margin_loss(ones(2), pair(-100)),
        lambda: F.multilabel_margin_loss(ones(2), pair(-1)),
    ),
    "target_lengths must not count it": (
        lambda: F.ctc_loss(ones(4, 1, 3), pair(-1)[None], [4], [2]),
        lambda: F.ctc_loss(ones(4, 1, 3), pair(-1)[None], [4], [1]),
    ),
    "need 4 classes, the blank included": (
        lambda: F.ctc_loss(ones(4, 1, 3), pair(3)[None], [4], [2]),
        lambda: F.ctc_loss(ones(4, 1, 4), pair(3)[None], [4], [2]),
    ),
    "as output_size": (unpool, lambda: unpool(output_size=(6, 6))),
    "with_logits": (
        lambda: bce(logits, ones(2)),
        lambda: F.binary_cross_entropy_with_logits(logits, ones(2)),
    ),
    "clamp(0, 1)": (
        lambda: bce(pair(1.001), ones(2)),
        lambda: bce(pair(1.001).clamp(0, 1), ones(2)),
    ),
    "divide it by 255": (
        lambda: bce(ones(2), pair(255.0)),
        lambda: bce(ones(2), pair(255.0) / 255),
    ),
    "(target + 1) / 2": (
        lambda: bce(ones(2), pair(-1.0)),
        lambda: bce(ones(2), (pair(-1.0) + 1) / 2),
    ),
    "their sigmoid": (logits.bernoulli, lambda: logits.sigmoid().bernoulli()),
    "their softmax": (lambda: logits.multinomial(1), lambda: logits.softmax(-1).multinomial(1)),
    "come from exp": (
        lambda: logits.exp().multinomial(1),
        lambda: logits.softmax(0).multinomial(1),
    ),
    "their exp": (lambda: torch.poisson(pair(-1.0)), lambda: torch.poisson(pair(-1.0).exp())),
    "cumsum": (
        lambda: torch.segment_reduce(table(), "sum", offsets=tensor([0, 3, 2])),
        lambda: torch.segment_reduce(table(), "sum", offsets=tensor([0, 3, 2]).cumsum(0)),
    ),
    "or leave it out": (
        lambda: ones(2).repeat_interleave(pair(3), output_size=3),
        lambda: ones(2).repeat_interleave(pair(3)),
    ),
}


@pytest.mark.parametrize("words", ADVICE)
def test_following_a_hint_works(words):
    bad, advised = ADVICE[words]
    assert words in checked(bad).violation.hint
    assert checked(advised).violation is None


def test_one_of_anything_is_counted_in_the_singular():
    assert "a table of 1 row." in checked(embed, tensor([0]), 0).violation.hint
    scattered = checked(ones(1).masked_scatter, tensor([True]), ones(0))
    assert scattered.violation.text == "the source is empty, but the mask selects 1"
