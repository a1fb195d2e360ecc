"""The float export answers as the user's own call does, also on inputs that no sample is like."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F
from torch import nn, special

from nnexport.export import standard
from nnexport.export.exporter import export, export_stock
from tests.graph.rolling.support import Net2
from tests.jobs import Residual
from tests.support import Net, captured, captured_static, mostly_slow, shaken


def float_file(graph):
    session = ort.InferenceSession(ir.to_proto(standard.lowered(export(graph).model)).SerializeToString())
    return lambda **inputs: session.run(None, {name: x.numpy() for name, x in inputs.items()})


TAILS = {
    "logsigmoid": F.logsigmoid,
    "log of a sigmoid": lambda x: (x.clamp(-80, 5).sigmoid() * 0.5 + 1e-30).log(),
    "sigmoid as a divisor": lambda x: 2 / x.clamp(min=-80).sigmoid(),
    "sigmoid as an output": lambda x: (x / 2).sigmoid(),
    "log of a softplus": lambda x: F.softplus(x).log(),
    "log1p": lambda x: x.clamp(min=-0.9).log1p(),
    "expm1": torch.expm1,
    "logaddexp": lambda x: torch.logaddexp(x, x / 2),
    "logaddexp2": lambda x: torch.logaddexp2(x, x / 2),
    "logaddexp of -inf": lambda x: torch.logaddexp(x.relu().log(), x.relu().log()),
    "logcumsumexp": lambda x: x.sort()[0].clamp(max=-1).logcumsumexp(-1),
    "hypot": lambda x: torch.hypot(x, x / 2),
    "cross entropy": lambda x: F.binary_cross_entropy_with_logits(x, torch.ones_like(x), reduction="none"),
    "erfc": torch.erfc,
    "erfcx": lambda x: special.erfcx(x.clamp(min=-8)),
    "log_ndtr": special.log_ndtr,
}


@pytest.fixture(scope="module")
def tails():
    sizes = torch.tensor([0, 1e-30, 1e-7, 1e-3, 0.5, 1, 3, 5, 8, 12, 17, 25, 60, 200, 1e4, 1e25])
    x = torch.cat([sizes, -sizes])[None]
    graph = captured_static(Net(lambda _, x: [f(x) for f in TAILS.values()]), x=torch.randn_like(x))
    return x, dict(zip(TAILS, float_file(graph)(x=x), strict=True))


@pytest.mark.parametrize("name", TAILS)
def test_a_function_keeps_its_digits_far_in_the_tail(tails, name):
    x, actual = tails
    np.testing.assert_allclose(actual[name], TAILS[name](x), rtol=1e-4, atol=1e-36)


def test_a_gate_keeps_the_fast_sigmoid():
    model = Net(lambda _, x: x / F.silu(x).square().mean() * x.mean().sigmoid())
    nodes = [node.op_type for node in export(captured_static(model, x=torch.randn(2, 3))).model.graph]
    assert nodes.count("Sigmoid") == 2


RESIZINGS = {
    "nearest": {"scale_factor": 0.7},
    "nearest to a size": {"size": (5, 45)},
    "nearest-exact": {"scale_factor": 1.1, "mode": "nearest-exact"},
    "bilinear": {"scale_factor": (0.7, 1.1), "mode": "bilinear"},
    "bicubic": {"scale_factor": (1.1, 1.1), "mode": "bicubic"},
    "area": {"scale_factor": (0.5, 0.7), "mode": "area"},
    "area to a size": {"size": (5, 45), "mode": "area"},
    "area and larger": {"scale_factor": 2, "mode": "area"},
    "aligned": {"scale_factor": 0.7, "mode": "bilinear", "align_corners": True},
    "recomputed": {"scale_factor": 0.7, "recompute_scale_factor": True},
    "antialiased": {"scale_factor": (0.5, 0.7), "mode": "bicubic", "antialias": True},
    "antialiased and larger": {"scale_factor": 1.1, "mode": "bilinear", "antialias": True},
}


@pytest.mark.parametrize("name", mostly_slow(RESIZINGS, quick=["nearest to a size", "bilinear", "area"]))
def test_a_resized_picture_is_right_at_every_size(name):
    model = Net(lambda _, x: F.interpolate(x, **RESIZINGS[name]))
    run = float_file(captured(model, x=torch.randn(2, 2, 12, 32)))
    for size in range(4, 100):
        x = torch.randn(1, 2, 103 - size, size)
        np.testing.assert_allclose(*run(x=x), model(x), atol=1e-4, strict=True, err_msg=str(x.shape))


def test_only_weights_lose_their_subnormal_values():
    model = Net(lambda m, x: (m.fc(x).relu() + 1e-40).log(), fc=nn.Linear(4, 3, bias=False))
    model.fc.weight.data[0] = 1e-41
    graph = captured_static(model, x=torch.randn(2, 4))
    (weight,) = (x.const_value for x in export(graph).model.graph.initializers.values() if x.shape == [3, 4])
    assert not weight.numpy()[0].any() and weight.numpy()[1:].all() and model.fc.weight[0].all()
    assert np.isfinite(*float_file(graph)(x=torch.randn(2, 4))).all()


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
@pytest.mark.parametrize(
    ("layer", "stack"),
    [
        ({}, {"norm": nn.LayerNorm(8)}),
        pytest.param({}, {"mask_check": False}, marks=pytest.mark.slow),
        pytest.param({"norm_first": True}, {}, marks=pytest.mark.slow),
        pytest.param({}, {"enable_nested_tensor": False}, marks=pytest.mark.slow),
    ],
)
def test_the_builtin_encoder_treats_padding_as_in_the_users_own_call(layer, stack):
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, **layer), 1, **stack
    )
    model = shaken(Net2(lambda m, x, y: m.encoder(x, src_key_padding_mask=y == 0), encoder=encoder))
    graph = captured(model, x=torch.randn(2, 5, 8), y=torch.ones(2, 5, dtype=torch.int64))
    run = float_file(graph)
    for mask in ([[1, 1, 0, 0], [1, 1, 1, 0]], [[1, 1, 0, 0], [1, 0, 1, 1]]):
        inputs = {"x": torch.randn(2, 4, 8), "y": torch.tensor(mask)}
        with torch.no_grad():
            expected = model(**inputs)
        reference = graph.original({name: x.numpy() for name, x in inputs.items()})
        for actual in (*run(**inputs), *reference.values()):
            np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_the_baseline_is_the_graph_that_torch_exports_by_itself():
    def forward(m, x):
        return m.net(x.float()).narrow(1, 0, 4), x.transpose(1, 2).reshape(1, 16, -1).contiguous().view(4, -1)

    model, x = Net(forward, net=Residual()), torch.randn(1, 3, 16, 16)
    graph = captured_static(model, x=x)
    ours = export_stock(graph, graph.example)
    theirs = torch.onnx.export(model, (x,), opset_version=20, verbose=False).model
    assert [node.op_type for node in ours.graph] == [node.op_type for node in theirs.graph]
