import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Bernoulli, Beta, Normal, kl_divergence

import numguard as ng
from tests.tracing.hints.support import HALF, Case

LOG2 = math.log(2)


def fixed_cross_entropy(logits, divide):
    labels = torch.tensor([-100])
    return divide(F.cross_entropy(logits, labels, reduction="sum"), (labels != -100).sum())


def masked_loss(x, divide):
    return divide((x * (x < 0)).sum(), (x < 0).sum())


def halves():
    return torch.full((2,), -LOG2)


def clipped(gradient, clip):
    weight = nn.Parameter(torch.zeros(2))
    weight.grad = gradient.clone()
    return torch.cat([clip([weight], 1.0)[None], weight.grad])


def stepped(gradient, kind, dtype=torch.float32, most=None, **options):
    """Weights of 1 after one step."""
    weight = nn.Parameter(torch.ones(2, dtype=dtype))
    weight.grad = gradient.to(dtype, copy=True)
    if most is not None:
        ng.clip_grad_norm_([weight], most)
    optimizer = kind([weight], lr=0.125, **options)
    optimizer.step()
    state = [each for each in optimizer.state[weight].values() if each.ndim]
    return weight.detach() + 0 * sum(state)


def unscaled(x, scale):
    weight = nn.Parameter(torch.ones(1))
    scaler = torch.amp.GradScaler(weight.device.type, init_scale=scale)
    scaler.scale((weight * x).sum()).backward()
    scaler.unscale_(torch.optim.SGD([weight]))
    return weight.grad


def in_float16(kind, result, **options):
    return Case(
        "eps is 0 in float16",
        [1, 0],
        lambda g: stepped(g, kind, HALF, **options),
        lambda g: stepped(g, kind, **options),
        [result, 1],
        differentiable=False,
    )


ADAM = torch.optim.Adam
# fmt: off
CASES = [
    in_float16(ADAM, 0.875),
    in_float16(ADAM, 0.875, foreach=True),
    in_float16(torch.optim.RMSprop, -0.25),
    Case("eps is 0", [1, 0], lambda g: stepped(g, ADAM, eps=0),
         lambda g: stepped(g, ADAM, eps=1e-8), [0.875, 1], differentiable=False),
    Case("update overflows", [1e30, 0], lambda g: stepped(g, ADAM),
         lambda g: stepped(g, ADAM, most=1), [0.875, 1], differentiable=False),
    Case("loss scale collapsed", [3], lambda x: unscaled(x, 2.0**-140),
         lambda x: unscaled(x, 2.0**16), [3], differentiable=False),
    Case("gradient norm overflows", [3e30, 4e30], lambda g: clipped(g, nn.utils.clip_grad_norm_),
         lambda g: clipped(g, ng.clip_grad_norm_), [5e30, 0.6, 0.8], differentiable=False),
    Case("normalize", [[0, 0], [3, 4]], F.normalize, lambda x: ng.safe_normalize(x, dim=1),
         [[0, 0], [0.6, 0.8]], [[0, 0], [0.032, -0.024]], HALF),
    Case("rms_norm", [0, 0], lambda x: F.rms_norm(x, [2], eps=0),
         lambda x: F.rms_norm(x, [2], eps=1e-6), [0, 0], [1000, 1000]),
    Case("no label to divide by", [[1, 2]], lambda x: fixed_cross_entropy(x, torch.div),
         lambda x: fixed_cross_entropy(x, ng.safe_div), 0, [[0, 0]]),
    Case("0 / 0 in a loss", [1], lambda x: masked_loss(x, torch.div),
         lambda x: masked_loss(x, ng.safe_div), 0, [0]),
    Case("negative target of kl_div", [-1, -1], lambda x: F.kl_div(x, halves(), reduction="sum"),
         lambda x: F.kl_div(x, halves(), reduction="sum", log_target=True), 1 - LOG2, [-0.5, -0.5]),
    Case("zero target of kl_div", [0, -200],
         lambda x: F.kl_div(halves(), x.softmax(0), reduction="sum"),
         lambda x: F.kl_div(halves(), x.log_softmax(0), reduction="sum", log_target=True),
         LOG2, [0, 0]),
    Case("rate of poisson_nll_loss", [-1],
         lambda x: F.poisson_nll_loss(x, torch.ones(1), log_input=False),
         lambda x: F.poisson_nll_loss(x, torch.ones(1), log_input=True),
         lambda x: (x.exp() - x)[0]),
    Case("target's gradient of binary_cross_entropy", [0.5],
         lambda y: F.binary_cross_entropy(torch.tensor([30.0]).sigmoid(), y),
         lambda y: F.binary_cross_entropy_with_logits(torch.tensor([30.0]), y), 15, [-30]),
    Case("kl_divergence", [-200],
         lambda x: kl_divergence(Bernoulli(torch.tensor([0.5])), Bernoulli(x.sigmoid())),
         lambda x: kl_divergence(Bernoulli(torch.tensor([0.5])), Bernoulli(x.sigmoid() + 1e-3)),
         [-LOG2 - math.log(1e-3 * 0.999) / 2]),
    Case("kl_divergence", [-60], lambda x: kl_divergence(Normal(0, x.exp()), Normal(0, 1)),
         lambda x: kl_divergence(Normal(0, x.exp() + 1e-6), Normal(0, 1)), [math.log(1e6) - 0.5]),
    Case("log_prob", [0, 0.5], lambda x: Beta(2, 1).log_prob(x),
         lambda x: Beta(2, 1).log_prob(x.clamp(1e-6, 1 - 1e-6)), [math.log(2e-6), 0], [0, 2]),
]
# fmt: on
