import torch

import numguard as ng
from tests.ops.support import (
    INF,
    NAN,
    assert_same_bits,
    check_derivatives,
    each_float,
    leaf,
    random_bits,
)


@each_float
def test_masks_are_no_event_and_bad_rows_are_zero(device, dtype):
    x = leaf([[1, -INF, 2], [-INF, -INF, -INF], [1, 2, NAN], [1, INF, 2]], device, dtype)
    assert_same_bits(ng.safe_softmax(x[:1], 1, on_bad="raise"), x[:1].softmax(1))
    value, mask = ng.safe_softmax(x.t(), 0, return_mask=True)
    assert mask.tolist() == [True, False, False, False] and value[:, 1:].eq(0).all()
    assert ng.events() == {
        ("safe_softmax", "zero_denominator"): 1,
        ("safe_softmax", "nonfinite_input"): 2,
    }
    incoming = torch.randn_like(value)
    incoming[:, 1] = NAN
    (gradient,) = torch.autograd.grad(value, x, incoming)
    (expected,) = torch.autograd.grad(x[0].softmax(0), x, incoming[:, 0])
    torch.testing.assert_close(gradient, expected)


def test_random_bits_stay_finite(device):
    x = leaf(random_bits((500, 3), torch.float32), device)
    value = ng.safe_softmax(x, -1)
    value.backward(random_bits((500, 3), torch.float32).nan_to_num().to(device))
    assert value.isfinite().all() and x.grad.isfinite().all()


def test_derivatives(device):
    check_derivatives(
        lambda x: ng.safe_softmax(x, 0), [leaf(torch.randn(3, 4), device, torch.float64)]
    )
