"""Ops that raise on finite operands: the hint for torch's real message, and the mended call."""

import pytest
import torch
import torch.nn.functional as F
from torch import linalg

import numguard as ng
from numguard.tracing.hints import hint_for_failure
from numguard.tracing.hints.refusals import FAILURES

TEXTS = {failure.name: failure.text for failure in FAILURES}
ONES = [[1.0, 1.0], [1.0, 1.0]]
LOGITS = [-200.0, 200.0]
pytestmark = pytest.mark.usefixtures("on_device")


def refactored(x):
    factor = ng.safe_cholesky(x)
    return factor @ factor.mT


def least_squares(x):
    return linalg.pinv(x) @ x[0]


def bce(x, target, loss=F.binary_cross_entropy):
    return loss(x, x.new_tensor(target))


# fmt: off
CASES = [  # the failure, the op, its operand, the faulty and the mended call, the right result
    ("not definite", "linalg_cholesky_ex", ONES, linalg.cholesky, refactored, ONES),
    ("not definite", "linalg_check_errors", ONES, linalg.cholesky, refactored, ONES),
    ("singular matrix", "linalg_inv_ex", ONES, linalg.inv, least_squares, [0.5, 0.5]),
    ("singular matrix", "linalg_solve_ex", ONES, lambda x: linalg.solve(x, x[0]), least_squares,
     [0.5, 0.5]),
    ("singular matrix", "linalg_lu_factor_ex", ONES, linalg.lu_factor, least_squares, [0.5, 0.5]),
    ("singular matrix", "linalg_lstsq", [[1.0, 0.0], [1.0, 0.0]],
     lambda x: linalg.lstsq(x, x, driver="gels"), least_squares, [0.5, 0.0]),
    ("integer division by 0", "remainder", [0, 4], lambda b: 7 % b,
     lambda b: torch.where(b == 0, 7, 7 % torch.where(b == 0, 1, b)), [7, 3]),
    ("nothing to sample", "multinomial", [-400.0, -200.0], lambda x: x.exp().multinomial(1),
     lambda x: x.softmax(0).multinomial(1), [1]),
    ("negative probability", "multinomial", LOGITS, lambda x: x.multinomial(1),
     lambda x: x.softmax(0).multinomial(1), [1]),
    ("probability out of range", "bernoulli", LOGITS, torch.bernoulli,
     lambda x: x.sigmoid().bernoulli(), [0.0, 1.0]),
    ("logits as probabilities", "binary_cross_entropy", LOGITS, lambda x: bce(x, [1, 1]),
     lambda x: bce(x, [1, 1], F.binary_cross_entropy_with_logits), 100.0),
    ("target out of range", "binary_cross_entropy", [0.0, 1.0], lambda x: bce(x, [0, 255]),
     lambda x: bce(x, [0, 255 / 255]), 0.0),
    ("negative deviation", "normal", [-200.0], lambda x: torch.normal(3.0, x),
     lambda x: torch.normal(3.0, F.softplus(x)), [3.0]),
]
# fmt: on


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]}-{case[1]}")
def test_following_the_hint_mends_the_call(case):
    name, op, x, faulty, mended, right = case
    # On a GPU several of these are device asserts, which would end every later test.
    with pytest.raises(RuntimeError) as caught:
        faulty(torch.tensor(x, device="cpu"))
    assert hint_for_failure(op, str(caught.value)) == TEXTS[name]
    torch.testing.assert_close(mended(torch.tensor(x)), torch.tensor(right))


def test_a_decomposition_that_does_not_converge():
    # Whether LAPACK converges depends on its build, so the status is set by hand.
    x = torch.tensor([[3e38, 3e38], [3e38, 3e38]])
    with pytest.raises(RuntimeError) as caught:
        status = torch.tensor(1, dtype=torch.int32)
        torch.ops.aten._linalg_check_errors(status, "linalg.eigh", is_matrix=True)
    assert hint_for_failure("linalg_eigh", str(caught.value)) == TEXTS["no convergence"]
    values = linalg.eigvalsh((x / x.max()).double())
    torch.testing.assert_close(values, torch.tensor([0.0, 2.0], dtype=torch.float64))


def test_every_failure_has_a_case():
    assert {case[0] for case in CASES} | {"no convergence"} == set(TEXTS)


@pytest.mark.parametrize(
    ("op", "call"),
    [
        ("linalg_cholesky_ex", lambda: linalg.cholesky(torch.ones(2, 3))),
        ("linalg_inv_ex", lambda: linalg.inv(torch.ones(2, 2, dtype=torch.int64))),
        ("div", lambda: torch.ones(2) / torch.ones(3)),
        ("my_solver", lambda: linalg.inv(torch.ones(2, 2))),
    ],
)
def test_another_error_gets_no_hint(op, call):
    with pytest.raises(RuntimeError) as caught:
        call()
    assert hint_for_failure(op, str(caught.value)) is None
