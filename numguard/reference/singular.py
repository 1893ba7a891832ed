"""sqrt, log, exp, logit, acos, asin, pow and atan2."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from numguard._core.arguments import FLOATS
from numguard.reasons import DOMAIN, NONFINITE_INPUT, OVERFLOW, ZERO_DENOMINATOR
from numguard.reference.outcome import Outcome, Settings, first_reason, fits

# The log of each dtype's smallest subnormal.
LOG_FLOOR = {each: math.log(torch.finfo(each).tiny * torch.finfo(each).eps) for each in FLOATS}


def _unary(
    function: Callable[[Tensor], Tensor],
    x: Tensor,
    inside: Tensor,
    edge: Tensor,
    outside: Tensor,
    wanted: int,
) -> Outcome:
    """`edge` marks where `outside` is the function's true value, which has no derivative."""
    finite = x.isfinite()
    inside = inside & finite
    value = torch.where(
        inside, function(torch.where(inside, x, 0.5)), torch.where(finite, outside, 0.0)
    )
    genuine = inside | edge
    codes = first_reason(~inside if wanted else ~genuine, DOMAIN, (~finite, NONFINITE_INPUT))
    return Outcome(value, genuine, codes, (x,))


def sqrt(x: Tensor, settings: Settings) -> Outcome:
    return _unary(torch.sqrt, x, x > 0, x == 0, torch.zeros_like(x), settings.wanted)


def log(x: Tensor, settings: Settings) -> Outcome:
    no_edge = torch.zeros_like(x, dtype=torch.bool)
    return _unary(
        torch.log, x, x > 0, no_edge, torch.full_like(x, LOG_FLOOR[settings.dtype]), settings.wanted
    )


def exp(x: Tensor, settings: Settings) -> Outcome:
    genuine = fits(x.detach().exp(), settings.dtype)
    other = torch.where(x.isnan(), 0.0, torch.full_like(x, torch.finfo(settings.dtype).max))
    value = torch.where(genuine, torch.where(genuine, x, 0.0).exp(), other)
    codes = first_reason(~genuine, OVERFLOW, (~x.isfinite(), NONFINITE_INPUT))
    return Outcome(value, genuine, codes, (x,))


def logit(x: Tensor, settings: Settings) -> Outcome:
    p, low = x, torch.full_like(x, settings.eps)
    if settings.eps:
        p = torch.where(x < low, low, torch.where(x > 1 - low, 1 - low, x))
    ceiling = torch.full_like(x, math.log(2 / torch.finfo(settings.dtype).eps - 1))
    end = torch.where(p > 0, ceiling, LOG_FLOOR[settings.dtype])
    no_edge = torch.zeros_like(x, dtype=torch.bool)
    found = _unary(torch.logit, p, (p > 0) & (p < 1), no_edge, end, settings.wanted)
    return found._replace(context=(x,))


def acos(x: Tensor, settings: Settings) -> Outcome:
    return _unary(
        torch.acos, x, x.abs() < 1, x.abs() == 1, x.detach().sign().acos(), settings.wanted
    )


def asin(x: Tensor, settings: Settings) -> Outcome:
    return _unary(
        torch.asin, x, x.abs() < 1, x.abs() == 1, x.detach().sign().asin(), settings.wanted
    )


def pow(x: Tensor, y: Tensor, settings: Settings) -> Outcome:
    plain = x.detach() ** y.detach()
    genuine = fits(plain, settings.dtype)
    finite = x.isfinite() & y.isfinite()
    no_base_slope = (x == 0) & (y > 0) & (y < 1)
    no_exponent_slope = (x < 0) | ((x == 0) & (y == 0))
    both = genuine & finite & (x > 0)
    # The exponent is a constant here, and so are 0 and 1, whose higher derivatives are 0 * inf.
    base_only = genuine & finite & (x <= 0) & ~no_base_slope & (y != 0)
    linear = base_only & (y == 1)
    base_only = base_only & ~linear
    # Autograd's slope holds x ** (y - 1), which can overflow where the slope does not.
    steep = both & ~(plain / x.detach()).isfinite()
    logarithm = torch.where(steep, y, 0.0) * torch.where(steep, x, 1.0).log()
    by_logarithm = torch.where(steep, plain, 0.0) * (logarithm - logarithm.detach()).exp()
    exponent = torch.where(both & ~steep, y, torch.where(base_only, y.detach(), 1.0))
    by_both = torch.where(steep, by_logarithm, torch.where(both & ~steep, x, 1.0) ** exponent)
    by_base = torch.where(base_only, x, 1.0) ** exponent.detach()
    constant = torch.where(genuine, plain, settings.replacement(plain, x != 0))
    value = torch.where(
        both, by_both, torch.where(base_only, by_base, torch.where(linear, x, constant))
    )
    event = ~genuine
    if settings.wanted & 1:
        event = event | no_base_slope
    if settings.wanted & 2:
        event = event | no_exponent_slope
    codes = first_reason(
        event,
        OVERFLOW,
        (~finite, NONFINITE_INPUT),
        (genuine | plain.isnan(), DOMAIN),
        (x == 0, ZERO_DENOMINATOR),
    )
    return Outcome(value, genuine, codes, (x, y))


def atan2(y: Tensor, x: Tensor, settings: Settings) -> Outcome:
    origin = (y == 0) & (x == 0)
    defined = ~(origin | y.isnan() | x.isnan())
    smooth = defined & y.isfinite() & x.isfinite()
    # The angle does not depend on scale, and the derivative's squares must stay in range.
    size = torch.where(smooth, torch.maximum(y.abs(), x.abs()).detach(), 1.0)
    scale = torch.full_like(size, 2.0 ** (600 if size.dtype is torch.float64 else 90))
    edge = 2.0 ** (400 if size.dtype is torch.float64 else 50)
    scale = torch.where(size > edge, 1 / scale, torch.where(size < 1 / edge, scale, 1.0))
    angle = torch.atan2(torch.where(smooth, y, 0.0) * scale, torch.where(smooth, x, 1.0) * scale)
    plain = torch.where(defined, torch.atan2(y.detach(), x.detach()), 0.0)
    value = plain + (angle - angle.detach())
    # With x = -0 the plain op gives pi, so there the value changes too.
    genuine = defined | (origin & ~x.signbit())
    codes = first_reason(
        ~defined if settings.wanted else ~genuine, NONFINITE_INPUT, (origin, DOMAIN)
    )
    return Outcome(value, genuine, codes, (y, x))
