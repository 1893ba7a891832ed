import math

import torch
import torch.nn.functional as F
from torch import special

import numguard as ng
from tests.tracing.hints.support import DOUBLE, HALF, Case, ridge


def with_backward(derivative):
    class Step(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (x > 0).to(x.dtype)

        @staticmethod
        def backward(ctx, incoming):
            return incoming * derivative(*ctx.saved_tensors)

    return Step.apply


def hermite(x):
    return special.hermite_polynomial_he(x, 20)


# fmt: off
CASES = [
    Case("exp", [1000, 999], lambda x: x.exp().sum().log(), lambda x: x.logsumexp(0),
         lambda x: 1000 + (x - 1000).exp().sum().log()),
    Case("exp", [0, -100], with_backward(lambda x: (-x).exp() / (1 + (-x).exp()) ** 2),
         with_backward(lambda x: x.sigmoid() * (-x).sigmoid()), [0, 0], [0.25, 0]),
    Case("exp", [12, 0], torch.exp, ng.safe_exp, [65504, 1], [0, 1], HALF),
    Case("cosh or sinh", [100, 1], lambda x: x.cosh().log(),
         lambda x: torch.logaddexp(x, -x) - math.log(2), lambda x: x.cosh().log()),
    Case("modified bessel", [200], lambda x: x.i0().log(), lambda x: special.i0e(x).log() + x.abs(),
         lambda x: x.i0().log()),
    Case("erfcx", [-15], lambda x: special.erfcx(x).log(), lambda x: x**2 + x.erfc().log(),
         lambda x: special.erfcx(x).log()),
    Case("soft margin", [-200, 1], lambda x: F.soft_margin_loss(x, torch.ones(2)),
         lambda x: F.softplus(-x).mean(), lambda x: F.soft_margin_loss(x, torch.ones_like(x))),
    Case("power", [300, 400], lambda x: x.square().sum().sqrt(), ng.safe_norm,
         500, [0.6, 0.8], HALF),
    Case("product", [1e200, 1e200], lambda x: x.prod().log(), lambda x: x.abs().log().sum(),
         400 * math.log(10), [1e-200, 1e-200], DOUBLE),
    Case("determinant", [[1e20, 0], [0, 1e20]], lambda x: x.det().log(),
         lambda x: torch.linalg.slogdet(x)[1], lambda x: x.det().log()),
    Case("matrix exponential", [[100, 1], [0, 99]], lambda x: x.matrix_exp().trace().log(),
         lambda x: ridge(x, -100).matrix_exp().trace().log() + 100,
         lambda x: x.matrix_exp().trace().log()),
    Case("polynomial", [0, 500], hermite, lambda x: hermite(x / 500),
         lambda x: hermite(x / 500), differentiable=False),
    Case("length", [3e30, 4e30], torch.linalg.vector_norm, ng.safe_norm, 5e30, [0.6, 0.8]),
    Case("variance", [300, -300], torch.var, lambda x: x.float().var(), 180000, [600, -600], HALF),
    Case("variance", [300, -300], lambda x: x.var().sqrt(), ng.safe_std, torch.std, dtype=HALF),
    Case("cast", [1, 2], lambda x: (x * torch.tensor([-1e9, 1]).half()).sum(),
         lambda x: (x * torch.tensor([torch.finfo(HALF).min, 1]).half()).softmax(0),
         [0, 1], dtype=HALF),
    Case("float16 product", [[200, 200]], lambda q: q @ q.T / 8, lambda q: q / 8 @ q.T,
         [[10000]], [[50, 50]], HALF),
    Case("float16 product", [[256, 256]], lambda x: F.linear(x, x),
         lambda x: F.linear(x.bfloat16(), x.bfloat16()), [[2**17]], [[512, 512]], HALF),
    Case("float16 sum", [40000, 40000], torch.sum, lambda x: x.float().sum(), 80000, [1, 1], HALF),
    Case("gradient overflows", [1], lambda x: (x / 1024).log() * 1024,
         lambda x: (x.float() / 1024).log() * 1024, lambda x: (x / 1024).log() * 1024, dtype=HALF),
    Case("overflow", [300], lambda x: x * x / 100, lambda x: x.float() * x / 100, [900], [6], HALF),
    Case("overflow", [1e200], lambda x: (x * x) / x, lambda x: (x / 1e200 * x) / x * 1e200,
         [1e200], dtype=DOUBLE, differentiable=False),
    Case("extreme operand", [1e200, -1e200], torch.std, lambda x: (x / 1e200).std() * 1e200,
         2**0.5 * 1e200, [0.5**0.5, -(0.5**0.5)], DOUBLE),
]
# fmt: on
