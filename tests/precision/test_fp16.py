import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

from nnexport.precision.simulation import Simulator
from nnexport.runtimes import tensorrt as nvidia
from tests.jobs import error, layers, optimize, run_plain


class SpelledNorm(nn.Module):
    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return centred / torch.sqrt((centred * centred).mean(-1, keepdim=True) + 1e-12)


class Offset(nn.Module):
    """Well inside fp16's range, and yet it loses every digit there."""

    def forward(self, x):
        return (x.tanh() + 2000).abs() - 2000


class Positions(nn.Module):
    def forward(self, x):
        return x + torch.sin(torch.arange(x.shape[1]) * 1.0)[:, None]


def three_layers(middle):
    torch.manual_seed(0)
    model = nn.Sequential()
    for name, module in (
        ("first", nn.Linear(16, 16, bias=False)),
        ("middle", middle),
        ("last", nn.Linear(16, 4)),
    ):
        model.add_module(name, module)
    return model.eval()


def in_true_fp16(result, folder, x):
    (folder / "simulated").mkdir()
    run = Simulator(folder / "simulated", 1).open(ir.load(result.path / "model.onnx"))
    return run({"input": x.numpy()})["output"]


def precisions(result):
    return [layers(result.report)[name].precision for name in ("first", "middle", "last")]


def test_a_square_that_would_overflow_stays_in_fp32_without_help_from_the_budget(tmp_path):
    model, x = three_layers(SpelledNorm()), 1000 * torch.randn(32, 16)
    assert not model.half()(x.half()).allclose(model.float()(x).half(), atol=0.1)
    result = optimize(
        model, x, tmp_path, stock=True, precision="fp16", skip=["fit_budget", "fuse_activations"]
    )
    assert result.report.ok and precisions(result) == ["fp16", "fp32", "fp16"]
    assert "overflows" in layers(result.report)["middle"].precision_reason
    x[0] = 0  # only the epsilon keeps this row from 0 / 0
    assert error(model(x), in_true_fp16(result, tmp_path, x)) < 0.005

    graph = ir.load(result.path / "model.onnx").graph
    assert {value.dtype for value in (*graph.inputs, *graph.outputs)} == {ir.DataType.FLOAT}
    weights = [value for value in graph.initializers.values() if len(value.shape) == 2]
    assert [value.dtype for value in weights] == [ir.DataType.FLOAT16] * 2
    speed, warnings = result.report.speed.speedup, " ".join(result.report.warnings)
    assert ("slower" in warnings, "no faster" in warnings) == (speed < 0.95, 0.95 <= speed < 1.05)


def test_the_budget_finds_what_loses_too_much(tmp_path):
    model, x = three_layers(Offset()), torch.randn(256, 16)
    result = optimize(model, x, tmp_path, precision="fp16", max_drift=0.01)
    assert result.report.ok and precisions(result) == ["fp16", "fp32", "fp16"]
    assert "budget" in layers(result.report)["middle"].precision_reason
    assert error(model(x), in_true_fp16(result, tmp_path, x)) < 0.01


def test_positions_stay_exact_beyond_the_calibrated_length_and_keep_float_holds(tmp_path):
    model = three_layers(Positions())
    result = optimize(model, torch.randn(16, 6, 16), tmp_path, precision="fp16", keep_float="last")
    assert precisions(result) == ["fp16", "fp16", "fp32"]
    x = torch.randn(1, 6000, 16)
    assert error(model(x), in_true_fp16(result, tmp_path, x)) < 0.005


class Masked(nn.Module):
    """Hides the keys whose first feature is negative; with `blind`, also every key from one query."""

    def __init__(self, adding, blind=False):
        super().__init__()
        self.adding, self.blind = adding, blind

    def forward(self, x):
        positions = torch.arange(x.shape[1])
        hidden = (x[:, None, :, 0] < 0) & (positions > 0) | (positions[:, None] == 1) & self.blind
        scores = x @ x.transpose(1, 2)
        if self.adding:
            return (scores + hidden * torch.finfo(torch.float32).min).softmax(-1) @ x
        return scores.masked_fill(hidden, -1e9).softmax(-1) @ x


@pytest.mark.parametrize(
    ("adding", "blind", "precision"),
    [(True, False, "fp16"), (True, True, "fp32"), pytest.param(False, False, "fp16", marks=pytest.mark.slow)],
)
def test_a_huge_mask_is_no_overflow_unless_it_hides_a_whole_row(adding, blind, precision, tmp_path):
    model, x = three_layers(Masked(adding, blind)), torch.randn(16, 6, 16)
    result = optimize(model, x, tmp_path, precision="fp16", skip=["fit_budget"])
    assert result.report.ok and precisions(result) == ["fp16", precision, "fp16"]
    assert error(model(x), in_true_fp16(result, tmp_path, x)) < 0.005


def int8_for_tensorrt(model, x, folder, monkeypatch, **options):
    monkeypatch.setattr(nvidia, "library", lambda name: None)
    result = optimize(model, x, folder, target="tensorrt", **options)
    assert result.report.ok and precisions(result) == ["int8", "fp32", "int8"]
    for node in ir.load(result.path / "model.onnx").graph:
        if node.op_type == "DequantizeLinear":
            assert [reader.op_type for reader in node.outputs[0].consumers()] == ["Gemm"]  # and no Cast
            assert (node.inputs[1].const_value.numpy() > 0).all()
    return result


def test_between_int8_layers_what_overflows_stays_in_fp32(tmp_path, monkeypatch):
    model, x = three_layers(SpelledNorm()), 1000 * torch.randn(64, 16)
    with torch.no_grad():
        model.first.weight[0] *= 1e-9  # its scale is zero in fp16
    result = int8_for_tensorrt(model, x, tmp_path, monkeypatch, skip=["fit_budget", "fuse_activations"])
    assert "overflows" in layers(result.report)["middle"].precision_reason
    assert error(model(x), in_true_fp16(result, tmp_path, x)) < 0.03


def test_between_int8_layers_the_budget_holds_fp16_back(tmp_path, monkeypatch):
    model, x = three_layers(Offset()), torch.randn(64, 16)
    result = int8_for_tensorrt(model, x, tmp_path, monkeypatch)
    assert "budget" in layers(result.report)["middle"].precision_reason
    assert error(model(x), in_true_fp16(result, tmp_path, x)) < 0.03


class TimeMajor(nn.Module):
    def forward(self, x):
        return x.transpose(0, 1)


def test_a_transposed_input_to_a_product_loads_in_onnx_runtime(tmp_path):
    model, x = nn.Sequential(TimeMajor(), nn.Linear(8, 8), TimeMajor()).eval(), torch.randn(16, 5, 8)
    result = optimize(model, x, tmp_path, precision="fp16")
    assert result.report.precision == "fp16" and error(model(x), *run_plain(result, input=x)) < 0.005


class Branchy(nn.Module):
    """Operators with inputs that must stay fp32, with integer results, and with several results."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 1)

    def forward(self, x):
        y = nn.functional.interpolate(self.conv(x), scale_factor=2, mode="bilinear").clamp(-1, 1)
        a, b = nn.functional.group_norm(y, 2).chunk(2, 1)
        return y, torch.where(x.mean() > -9, a, b.pow(2)).topk(2).values, y.sum((2, 3)).argmax(1)


@pytest.mark.filterwarnings("error::nnexport.errors.DriftWarning")
def test_mixed_operators_give_a_valid_file(tmp_path):
    torch.manual_seed(0)
    model, x = Branchy().eval(), torch.randn(16, 2, 4, 4)
    result = optimize(model, x, tmp_path, precision="fp16")
    actual = run_plain(result, x=x)
    assert [y.dtype for y in actual] == [np.float32, np.float32, np.int64]
    assert all(0 < error(a, b) < 0.005 for a, b in zip(model(x)[:2], actual, strict=False))
