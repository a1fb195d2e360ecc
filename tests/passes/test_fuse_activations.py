import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nnexport.graph.graph import taps
from nnexport.passes.fuse_activations import fuse_activations
from tests.support import Net, captured, check_pass, op_counts

SLOPE = math.sqrt(2 / math.pi)

GELUS = [
    lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))),
    lambda x: (torch.erf(math.sqrt(0.5) * x) + 1) * x / 2,
    lambda x: x * (0.5 + 0.5 * torch.erf(x / torch.tensor(2.0, dtype=x.dtype).sqrt())),
    lambda x: 0.5 * x * (1.0 + torch.tanh(SLOPE * (x + 0.044715 * torch.pow(x, 3.0)))),
    lambda x: 0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x))),
]
HARDSWISHES = [
    lambda x: x * F.relu6(x + 3) / 6,
    lambda x: (3 + x).clamp(0, 6).div(6) * x,
    lambda x: x * F.hardtanh(x + 3, 0.0, 6.0) * (1 / 6),
    lambda x: x * F.hardsigmoid(x),
]


def each(functions):
    """One model for several formulas, because capture is what takes the time."""
    return Net(lambda net, x: [function(2 * net.fc(x) + 1) for function in functions], fc=nn.Linear(8, 8))


def samples():
    return torch.randn(3, 5, 8)


def test_gelu_in_any_arrangement():
    check_pass(fuse_activations, each(GELUS), applied=5, ops={"gelu": 5, "erf": 0, "tanh": 0}, x=samples())


def test_hardswish_in_any_arrangement():
    check_pass(fuse_activations, each(HARDSWISHES), applied=4, ops={"hardswish": 4, "div": 0}, x=samples())


def test_constants_that_round_to_the_same_float32_are_accepted():
    model = Net(lambda net, x: 0.5 * x * (1 + torch.tanh(0.79788456 * x + 0.035677408 * x.square() * x)))
    x = torch.linspace(-6, 6, 400).reshape(4, -1)
    graph = captured(model, x=x)
    assert [outcome.applied for outcome in fuse_activations(graph)] == [True]
    graph.tidy()
    assert op_counts(graph) == {"gelu": 1}
    torch.testing.assert_close(graph.module(x)[0], model(x), rtol=3e-7, atol=3e-7)


def test_coarse_constants_are_refused():
    model = each([lambda x: x * 0.5 * (1 + torch.erf(x / 1.41421))])
    check_pass(fuse_activations, model, applied=0, refused="float32 rounding", x=samples())


def test_lookalikes_are_left_alone():
    lookalikes = [
        lambda x: x * (1 + torch.erf(x / math.sqrt(2))),
        lambda x: x.relu() * 0.5 * (1 + torch.erf(x / math.sqrt(2))),
        lambda x: 0.5 * x * (1 + torch.tanh(SLOPE * (x + 0.044715 * x**2))),
        lambda x: x * (x + 3).clamp(0, 5) / 6,
        lambda x: x * F.relu6(torch.add(x, 3, alpha=2)) / 6,
        lambda x: x / (variance(x) + 1e-3).sqrt(),
        lambda x: centred(x) / (x.square().mean(-1, keepdim=True) + 1e-3).sqrt(),
        lambda x: centred(x) / (x.std(-1, keepdim=True) + 1e-3),
        lambda x: centred(x) / (variance(x) + 1e-3),
        lambda x: centred(x) / (x.var(1, keepdim=True) + 1e-3).sqrt(),
    ]
    check_pass(fuse_activations, each(lookalikes), applied=0, x=samples())


def test_an_inner_module_is_absorbed():
    model = Net(lambda net, x: x * net.clip(x + 3) / 6, clip=nn.ReLU6())
    graph = check_pass(fuse_activations, model, applied=1, x=samples())
    (node,) = graph.nodes(torch.ops.aten.hardswish.default)
    assert ("clip", "absorbed") in [(tap.call.name, tap.side) for tap in taps(node)]


def centred(x):
    return x - x.mean(-1, keepdim=True)


def variance(x):
    return centred(x).pow(2).mean(-1, keepdim=True)


def with_var_mean(x, w, b):
    var, mean = torch.var_mean(x, 2, correction=0, keepdim=True)
    return (x - mean) * (var + 1e-2) ** -0.5 * w + b


@pytest.mark.parametrize(
    ("norm", "left"),
    [
        (lambda x, w, b: w * (centred(x) / torch.sqrt(variance(x) + 1e-2)) + b, 0),
        (lambda x, w, b: b + w * centred(x) / (1e-2 + x.var(-1, unbiased=False, keepdim=True)).sqrt(), 0),
        (lambda x, w, b: centred(x) * torch.rsqrt(x.var(-1, keepdim=True) + 1e-2) * (1 + w), 0),
        (lambda x, w, b: 1 / (variance(x) + 1e-2).sqrt() * centred(x), 0),
        (with_var_mean, 0),
        (lambda x, w, b: centred(x) / (variance(x) + 1e-2).sqrt() * w[:5, None] + b, 1),
    ],
    ids=["plain", "weight first", "unbiased", "no weights", "var_mean", "weight along another axis"],
)
def test_layer_norm(norm, left):
    w, b = nn.Parameter(torch.randn(8)), nn.Parameter(torch.randn(1, 1, 8))
    model = Net(lambda net, x: norm(net.fc(x), net.w, net.b), fc=nn.Linear(8, 8), w=w, b=b)
    ops = {"layer_norm": 1, "mean": 0, "sub": 0, "mul": left, "add": left}
    check_pass(fuse_activations, model, applied=1, ops=ops, x=samples())
