import pytest
import torch
from torch import nn

from numguard import NonFiniteError, trace
from tests.tracing.support import blames, kind, leaf

pytestmark = pytest.mark.usefixtures("on_device")


def scaled_run(steps=12, penalty=False, clip=False):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    optimizer = torch.optim.Adam(layer.parameters())
    scaler = torch.amp.GradScaler(kind(), init_scale=2.0**26, backoff_factor=2.0**-4)
    mask = nn.Transformer.generate_square_subsequent_mask(4)

    def train():
        for _ in range(steps):
            optimizer.zero_grad()
            for _ in range(2):
                x = torch.randn(2, 4, 8, requires_grad=penalty)
                with torch.autocast(kind(), torch.float16):
                    loss = layer(x, mask)[..., 0].square().mean()
                if penalty:
                    (slope,) = torch.autograd.grad(scaler.scale(loss), x, create_graph=True)
                    loss = loss + (slope / scaler.get_scale()).square().sum()
                scaler.scale(loss).backward()
            if clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()

    return layer, scaler, train


@pytest.mark.parametrize("options", [{}, {"clip": True}, {"penalty": True}])
@pytest.mark.sample(1)
def test_a_scalers_first_overflows_are_no_harm(options):
    expected, _, train = scaled_run(6, **options)
    train()
    model, scaler, train = scaled_run(6, **options)
    with trace(model, scaler=scaler) as traced:
        train()
    assert traced.harm is None and 2.0**2 < scaler.get_scale() < 2.0**26
    assert torch.equal(model.linear1.weight, expected.linear1.weight)


@pytest.mark.parametrize("scaler", [None, torch.amp.GradScaler("cpu", enabled=False)])
def test_without_the_scaler_they_are_harm(scaler):
    model, _, train = scaled_run()
    with (
        pytest.raises(NonFiniteError, match="scaler=scaler") as caught,
        trace(model, scaler=scaler),
    ):
        train()
    assert (caught.value.origin.phase, caught.value.origin.cause) == ("backward", "overflow")


def test_scaling_the_loss_may_itself_overflow():
    scaler = torch.amp.GradScaler(kind(), init_scale=2.0**127)
    x = leaf(4.0)
    with trace(scaler=scaler) as traced:
        scaled = scaler.scale(x.sum())
        scaled.backward()
    assert traced.harm is None and scaled.isinf()


def test_singular_point_among_overflows_is_still_harm():
    scaler = torch.amp.GradScaler(kind(), init_scale=2.0**20)
    x = leaf(1.0, 4.0, 0.0, 9.0, dtype=torch.float16)
    with blames("sqrt", "backward", scaler=scaler) as traced:
        root = x.sqrt()  # origin
        scaler.scale(root.float().sum()).backward()
    assert traced.harm.index == (2,) and traced.harm.cause == "singular"


def test_overflow_in_forward_is_still_harm():
    scaler = torch.amp.GradScaler(kind())
    x = leaf(300.0, dtype=torch.float16)
    with blames("mul", scaler=scaler):
        square = x * x  # origin
        scaler.scale(square.sum()).backward()


def test_overflow_that_is_stepped_into_the_weights_is_harm():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(kind(), init_scale=2.0**20)
    with blames("to", "backward", model, scaler=scaler) as traced:
        loss = model(torch.ones(1)).half().float().sum()  # origin
        scaler.scale(loss).backward()
        optimizer.step()
    assert "the parameter" in traced.harm.harm


def test_forgiven_overflow_can_still_be_traced():
    scaler = torch.amp.GradScaler(kind(), init_scale=2.0**20)
    x = leaf(1.0, dtype=torch.float16)
    with trace(scaler=scaler) as traced:
        scaler.scale(x.float().sum()).backward()
    assert (traced.origin(x.grad).cause, traced.origin(x.grad).phase) == ("overflow", "backward")


@torch.library.custom_op("tracing_tests::masked_gain", mutates_args=())
def masked_gain(x: torch.Tensor, mask: torch.Tensor, gain: float) -> torch.Tensor:
    return x * gain * mask.exp()


class Opaque(torch.autograd.Function):
    """Its backward is one kernel that cannot be replayed and reads a mask, as in attention."""

    @staticmethod
    def forward(ctx, x, gain):
        ctx.mask, ctx.gain = torch.tensor([0.0, -torch.inf], dtype=x.dtype), gain
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return masked_gain(gradient, ctx.mask, ctx.gain), None


@pytest.mark.parametrize(
    ("dtype", "gain", "is_harm"), [(torch.float16, 1e3, False), (torch.float32, torch.inf, True)]
)
def test_kernel_that_cannot_be_replayed(dtype, gain, is_harm):
    scaler = torch.amp.GradScaler(kind(), init_scale=2.0**10)
    x = leaf(1.0, 1.0, dtype=dtype)
    with trace(scaler=scaler, raise_on_harm=False) as traced:
        scaler.scale(Opaque.apply(x, gain).float().sum()).backward()
    assert not x.grad.isfinite().any() and (traced.harm is not None) == is_harm
