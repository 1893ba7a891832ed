"""Hints for the singular points of elementwise ops."""

from __future__ import annotations

from numguard.tracing.hints.circumstances import Circumstances
from numguard.tracing.hints.rules import (
    Rule,
    backward,
    divides_by_little,
    divides_by_zero,
    forward,
    singular,
)

_QUOTIENTS = "div true_divide reciprocal addcdiv"


def _outside_domain(seen: Circumstances) -> bool:
    """For an op that cannot overflow, and whose derivative divides by 0 only where it fails too."""
    return forward(seen) or divides_by_zero(seen)


def _at_an_edge(seen: Circumstances) -> bool:
    """For an op that cannot overflow, and whose derivative takes the root of what is left."""
    return forward(seen) or (backward(seen) and seen.kernel in ("rsqrt", "sqrt"))


def _may_be_projection(seen: Circumstances) -> bool:
    """Pairs that are not 0, over one number each."""
    lengths = [seen.shapes.get(name, ())[-1:] for name in ("self", "other")]
    return divides_by_zero(seen) and lengths == [(2,), (1,)] and seen.number("self") != 0


def _is_zero_over_zero(seen: Circumstances) -> bool:
    return seen.phase == "forward" and seen.number("self") == seen.number("other") == 0


def _power_is_undefined(seen: Circumstances) -> bool:
    base, exponent = seen.number("self"), seen.number("exponent")
    if seen.kernel == "log":  # of the base, for the exponent's gradient
        return backward(seen)
    is_undefined = (base == 0 and exponent < 0) or (base < 0 and exponent % 1 > 0)
    return seen.kernel == "pow" and seen.cause == "singular" and is_undefined


def _is_at_a_pole(seen: Circumstances) -> bool:
    x = seen.number("self")
    return singular(seen) and "gamma" in (seen.kernel or "") and x <= 0


def _takes_log_of_zero(seen: Circumstances) -> bool:
    return backward(seen) and seen.kernel in ("log", "log1p", "xlogy", "special_xlog1py")


def _logarithm_fails(seen: Circumstances, pole: float) -> bool:
    is_outside = forward(seen) and seen.number("other") <= pole
    return is_outside or divides_by_zero(seen) or _takes_log_of_zero(seen)


RULES = (
    Rule(
        "division by depth",
        "div",
        lambda seen: seen.phase == "forward" and _may_be_projection(seen),
        "The denominator is 0. Use numguard.safe_div(a, b). If it is a depth, use "
        "numguard.safe_project with image_size and return_mask=True, and leave out the points "
        "whose mask is false.",
    ),
    Rule(
        "0 / 0",
        "div true_divide",
        lambda seen: divides_by_zero(seen) and _is_zero_over_zero(seen),
        "This is 0 / 0. If 0 is the right result, as for an empty average, use "
        "numguard.safe_div(a, b). If the ratio has another limit, as sin(x) / x has, use a formula "
        "that holds at 0, such as torch.sinc, or numguard.safe_axis_angle_to_matrix for a "
        "rotation.",
    ),
    Rule(
        "division by 0",
        _QUOTIENTS,
        divides_by_zero,
        "The denominator is 0. Use numguard.safe_div(a, b), which gives 0 there, and find out why "
        "it is 0.",
    ),
    Rule(
        "floor division by 0",
        "floor_divide",
        divides_by_zero,
        'The denominator is 0. Use numguard.safe_div(a, b, rounding_mode="floor"), which gives 0 '
        "there, and find out why it is 0.",
    ),
    Rule(
        "quotient overflows",
        "div true_divide reciprocal floor_divide",
        lambda seen: seen.phase == "forward" and divides_by_little(seen),
        "The quotient is beyond {dtype}'s limit of {limit}. Divide in a wider dtype. If only the "
        "order matters, as for logits over a temperature, use numguard.safe_div(a, b), which "
        "saturates, so that only overflows tie.",
    ),
    Rule(
        "remainder by 0",
        "remainder fmod",
        divides_by_zero,
        "The divisor is 0. Replace it before the op, as with torch.where(b == 0, 1, b), and then "
        "choose what those elements should be.",
    ),
    Rule(
        "root of a negative number",
        "sqrt",
        forward,
        "The operand is negative. If that is rounding, as in a variance or a squared distance, use "
        "numguard.safe_sqrt, which gives 0. Otherwise find what made it negative.",
    ),
    Rule(
        "root of 0",
        "sqrt",
        divides_by_zero,
        "The derivative of sqrt is infinite at 0. Use numguard.safe_sqrt, or numguard.safe_norm "
        "for a length. Both take the gradient there to be 0. If the length is the angle of a "
        "rotation, that is wrong: use numguard.safe_axis_angle_to_matrix for the whole formula.",
    ),
    Rule(
        "rsqrt",
        "rsqrt",
        forward,
        "The operand is 0 or negative. Add an eps that {dtype} can hold, or use "
        "numguard.safe_pow(x, -0.5), which gives 0 there.",
    ),
    Rule(
        "log",
        "log",
        _outside_domain,
        "The operand is 0 or negative. If it comes from softmax or sigmoid, use log_softmax or "
        "logsigmoid, which stay exact. Otherwise use numguard.safe_log.",
    ),
    Rule(
        "log to a base",
        "log2 log10",
        _outside_domain,
        "The operand is 0 or negative. Use numguard.safe_log(x) / math.log(base).",
    ),
    Rule(
        "log1p",
        "log1p",
        _outside_domain,
        "The operand is -1 or less. For log(1 - sigmoid(x)) use logsigmoid(-x), and for "
        "log(1 - exp(x)) use log(-expm1(x)). Otherwise use numguard.safe_log(1 + x).",
    ),
    Rule(
        "xlogy",
        "xlogy",
        lambda seen: _logarithm_fails(seen, pole=0),
        "xlogy(x, y) and its gradient need a positive y; x = 0 saves only the value. Use "
        "x * numguard.safe_log(y).",
    ),
    Rule(
        "xlog1py",
        "special_xlog1py",
        lambda seen: _logarithm_fails(seen, pole=-1),
        "xlog1py(x, y) and its gradient need y above -1. Use x * numguard.safe_log(1 + y).",
    ),
    Rule(
        "entr",
        "special_entr",
        lambda seen: (forward(seen) and seen.number("self") < 0) or _takes_log_of_zero(seen),
        "entr is -inf below 0, and its derivative is infinite at 0. Use "
        "-p * numguard.safe_log(p), with p clamped at 0.",
    ),
    Rule(
        "logit",
        "logit",
        lambda seen: forward(seen) or singular(seen),
        "logit needs an operand strictly between 0 and 1. If it comes from a sigmoid, use that "
        "sigmoid's input. Otherwise use numguard.safe_logit, which takes the nearest number "
        "inside.",
    ),
    Rule(
        "undefined power",
        "pow",
        _power_is_undefined,
        "The base is 0 or negative, where this power or its derivative is undefined. Use "
        "numguard.safe_pow, which gives 0 for what is undefined. For an odd root of a negative "
        "number, use x.sign() * numguard.safe_pow(x.abs(), p).",
    ),
    Rule(
        "acos or asin",
        "acos asin",
        _at_an_edge,
        "The operand is at or beyond 1 in size. Use numguard.safe_{op}, which takes the value at "
        "that end. Before torch 2.14, a clamp to [-1, 1] leaves the gradient infinite. For the "
        "angle between two rotations, use numguard.safe_rotation_angle.",
    ),
    Rule(
        "acosh",
        "acosh",
        _at_an_edge,
        "acosh needs an operand of at least 1, and its gradient one above 1. Use "
        "x.clamp(min=1 + torch.finfo(x.dtype).eps).",
    ),
    Rule(
        "open interval",
        "atanh erfinv",
        lambda seen: forward(seen) or singular(seen),
        "{op} needs an operand strictly between -1 and 1. Use x.clamp(-1 + eps, 1 - eps) with "
        "eps = torch.finfo(x.dtype).eps, or keep the value from before it was squashed.",
    ),
    Rule(
        "ndtri",
        "special_ndtri",
        forward,
        "ndtri needs a probability strictly between 0 and 1. Use p.clamp(eps, 1 - eps) with "
        "eps = torch.finfo(p.dtype).eps; for an upper tail q, use -ndtri(q).",
    ),
    Rule(
        "angle near the origin",
        "atan2 angle",
        lambda seen: backward(seen) and seen.kernel in ("reciprocal", "div"),
        "The gradient of an angle divides by the squared distance from the origin, which is 0 or "
        "too small for {dtype}. Use numguard.safe_atan2(y, x).",
    ),
    Rule(
        "hypot",
        "hypot",
        divides_by_zero,
        "hypot has no derivative at (0, 0). Use numguard.safe_norm(torch.stack([x, y], -1)), "
        "which takes it to be 0.",
    ),
    Rule(
        "pole of gamma",
        "lgamma digamma polygamma",
        _is_at_a_pole,
        "The gamma function has poles at 0 and at the negative integers. If the operand is meant "
        "to be positive, put a floor under it, as softplus(x) + 1e-6 does. For log(n!) use "
        "lgamma(n + 1).",
    ),
    Rule(
        "mvlgamma",
        "mvlgamma",
        singular,
        "mvlgamma(x, p) needs x above (p - 1) / 2. Use softplus(x) + (p - 1) / 2 + 1e-6.",
    ),
    Rule(
        "incomplete gamma",
        "igamma igammac",
        lambda seen: (
            singular(seen)
            and (backward(seen) or seen.number("self") <= 0 or seen.number("other") < 0)
        ),
        "{op}(a, x) needs a positive a and an x of at least 0, and its gradient a positive x. "
        "Clamp both to at least torch.finfo(dtype).tiny.",
    ),
    Rule(
        "zeta",
        "special_zeta",
        lambda seen: singular(seen) and (seen.number("self") <= 1 or seen.number("other") <= 0),
        "zeta(x, q) needs x above 1, and in general a positive q. Put a floor under them, as "
        "1 + softplus(x) and softplus(q) do.",
    ),
    Rule(
        "bessel of the second kind",
        "special_bessel_y0 special_bessel_y1 special_modified_bessel_k0 special_modified_bessel_k1 "
        "special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1",
        forward,
        "This Bessel function is unbounded at 0 and undefined below. Clamp the operand to a small "
        "positive number, such as 1e-6.",
    ),
)
