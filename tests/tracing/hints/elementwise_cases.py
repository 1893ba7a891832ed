import math
from statistics import NormalDist

import torch
import torch.nn.functional as F
from torch import special

import numguard as ng
from tests.tracing.hints.support import DOUBLE, HALF, Case, eps

LOG2, TINY = math.log(2), torch.finfo(torch.float32).tiny
EULER = 0.5772156649


def visible_pixels(points):
    pixels, mask = ng.safe_project(points, keep_depth=False, image_size=(4, 3), return_mask=True)
    return pixels[mask]


def remainder_or_dividend(b):
    return torch.where(b == 0, 7, torch.full_like(b, 7) % torch.where(b == 0, 1, b))


# fmt: off
CASES = [
    Case("division by depth", [[2, 4, 2], [1, 1, 0]], lambda p: p[:, :2] / p[:, 2:],
         visible_pixels, [[1, 2]], [[0.5, 0.5, -1.5], [0, 0, 0]]),
    Case("0 / 0", [[0, 0], [1, 3]], lambda w: w[:, 0] / w.sum(1),
         lambda w: ng.safe_div(w[:, 0], w.sum(1)), [0, 0.25], [[0, 0], [3 / 16, -1 / 16]]),
    Case("0 / 0", [0], lambda x: x.sin() / x, lambda x: torch.sinc(x / math.pi), [1], [0]),
    Case("division by 0", [0, 2], lambda x: 3 / x, lambda x: ng.safe_div(3, x),
         [0, 1.5], [0, -0.75]),
    Case("division by 0", [0, 2], lambda x: x.addcdiv(x + 1, x),
         lambda x: x + ng.safe_div(x + 1, x), [0, 3.5], [1, 0.75]),
    Case("floor division by 0", [0, 2], lambda x: (x + 5) // x,
         lambda x: ng.safe_div(x + 5, x, rounding_mode="floor"), [0, 3], differentiable=False),
    Case("quotient overflows", [8, 3], lambda x: x / 1e-4, lambda x: x.float() / 1e-4,
         lambda x: x * 1e4, dtype=HALF),
    Case("quotient overflows", [8, 3], lambda x: x / 1e-4,
         lambda x: ng.safe_div(x, 1e-4, overflow="saturate"), [65504, 30000], dtype=HALF),
    Case("remainder by 0", [0, 4], lambda b: torch.full_like(b, 7) % b, remainder_or_dividend,
         [7, 3], [0, -1]),
    Case("root of a negative number", [-1e-8, 4], torch.sqrt, ng.safe_sqrt, [0, 2], [0, 0.25]),
    Case("root of 0", [0, 4], torch.sqrt, ng.safe_sqrt, [0, 2], [0, 0.25]),
    Case("root of 0", [[0, 0], [3, 4]], lambda x: x.square().sum(1).sqrt(), ng.safe_norm,
         [0, 5], [[0, 0], [0.6, 0.8]]),
    Case("rsqrt", [0, 4], torch.rsqrt, lambda x: ng.safe_pow(x, -0.5), [0, 0.5], [0, -1 / 16]),
    Case("log", [0, -200], lambda x: x.softmax(0).log(), lambda x: x.log_softmax(0),
         [0, -200], [-1, 1]),
    Case("log", [0, 2], lambda x: torch.where(x > 0, x.log(), 0),
         lambda x: torch.where(x > 0, ng.safe_log(x), 0), [0, LOG2], [0, 0.5]),
    Case("log to a base", [0, 8], lambda p: p * p.log2(), lambda p: p * ng.safe_log(p) / LOG2,
         [0, 24]),
    Case("log1p", [30], lambda x: (-x.sigmoid()).log1p(), lambda x: F.logsigmoid(-x), [-30], [-1]),
    Case("log1p", [-1e-9], lambda x: (-x.exp()).log1p(), lambda x: (-x.expm1()).log(),
         [math.log(1e-9)], [-1e9]),
    Case("xlogy", [0, 2], lambda y: torch.xlogy(y.detach(), y),
         lambda y: y.detach() * ng.safe_log(y), [0, 2 * LOG2], [0, 1]),
    Case("xlog1py", [-1, 1], lambda y: special.xlog1py(y.detach() + 1, y),
         lambda y: (y.detach() + 1) * ng.safe_log(1 + y), [0, 2 * LOG2], [0, 1]),
    Case("entr", [0, 0.5], special.entr, lambda p: -p.clamp(min=0) * ng.safe_log(p), [0, LOG2 / 2]),
    Case("logit", [1], torch.logit, ng.safe_logit, [math.log(2**24 - 1)], [0]),
    Case("undefined power", [0, 4], lambda x: x**0.5, lambda x: ng.safe_pow(x, 0.5),
         [0, 2], [0, 0.25]),
    Case("undefined power", [-8], lambda x: x ** (1 / 3),
         lambda x: x.sign() * ng.safe_pow(x.abs(), 1 / 3), [-2], [1 / 12]),
    Case("undefined power", [-2, 2], lambda x: x[0] ** x[1], lambda x: ng.safe_pow(x[0], x[1]),
         4, [-4, 0]),
    Case("acos or asin", [1.000001, 0], lambda x: x.clamp(-1, 1 + eps(x)).acos(), ng.safe_acos,
         [0, math.pi / 2], [0, -1]),
    Case("acos or asin", [1, 0], torch.asin, ng.safe_asin, [math.pi / 2, 0], [0, 1]),
    Case("acosh", [1, 1.25], torch.acosh, lambda x: x.clamp(min=1 + eps(x)).acosh(),
         [0, LOG2], [0, 4 / 3], DOUBLE),
    Case("open interval", [1, 0], torch.atanh, lambda x: x.clamp(-1 + eps(x), 1 - eps(x)).atanh(),
         [12 * LOG2, 0], [0, 1]),
    Case("open interval", [-1], torch.erfinv, lambda x: x.clamp(-1 + eps(x), 1 - eps(x)).erfinv(),
         [NormalDist().inv_cdf(2**-24) / 2**0.5], [0]),
    Case("ndtri", [1e-10], lambda q: special.ndtri(1 - q), lambda q: -special.ndtri(q),
         [-NormalDist().inv_cdf(1e-10)]),
    Case("angle near the origin", [3e-21, 4e-21], lambda p: p[0].atan2(p[1]),
         lambda p: ng.safe_atan2(p[0], p[1]), lambda p: p[0].atan2(p[1])),
    Case("hypot", [[0, 3], [0, 4]], lambda p: p[0].hypot(p[1]),
         lambda p: ng.safe_norm(torch.stack([p[0], p[1]], -1)), [0, 5], [[0, 0.6], [0, 0.8]]),
    Case("pole of gamma", [0, 3], torch.lgamma, lambda n: (n + 1).lgamma(),
         [0, math.log(6)], [-EULER, 11 / 6 - EULER]),
    Case("pole of gamma", [-200], lambda x: F.softplus(x).digamma(),
         lambda x: (F.softplus(x) + 1e-6).digamma(), [-1e6]),
    Case("mvlgamma", [0], lambda x: x.mvlgamma(2),
         lambda x: (F.softplus(x) + 0.5 + 1e-6).mvlgamma(2),
         [math.log(math.pi) / 2 + math.lgamma(LOG2 + 0.5) + math.lgamma(LOG2)]),
    Case("incomplete gamma", [-1e-8, 1], lambda x: torch.ones(2).igamma(x),
         lambda x: torch.ones(2).igamma(x.clamp(min=TINY)), [0, 1 - 1 / math.e], [0, 1 / math.e]),
    Case("zeta", [math.log(math.e - 1)], lambda x: special.zeta(x, 1),
         lambda x: special.zeta(1 + F.softplus(x), 1), [math.pi**2 / 6], differentiable=False),
    Case("bessel of the second kind", [0], special.modified_bessel_k0,
         lambda x: special.modified_bessel_k0(x.clamp(min=1e-6)), [-math.log(5e-7) - EULER],
         differentiable=False),
]
# fmt: on
