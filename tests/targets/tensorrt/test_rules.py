import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

from nnexport.errors import InputError
from nnexport.runtimes import tensorrt as nvidia
from nnexport.targets.tensorrt.rules import UNSUPPORTED, violations
from tests.jobs import optimize
from tests.support import Net

SOUND = """
<ir_version: 10, opset_import: ["": 20, "com.microsoft": 1]>
model (float[1,2,4,4] x, float[3,2] rows, float[5,1,1] steps, float[1,1,2,2,2] volume, int64[1] n)
=> (float[1,2,4,4] y)
<float s = {0.1}, int8 z = {0}, int8[2,2,1,1] w = {1,2,3,4}, int8[2,2] m = {1,2,3,4},
 float[2] scales = {0.1,0.2}, int8[2] zeros = {0,0}, float[2] b = {1,2}, int32[2] b32 = {1,2},
 float[1,1,1] r = {1}, int64[1] one = {1}, int64[1] many = {3841}>
{
    q = QuantizeLinear(x, s, z)
    dq = DequantizeLinear(q, s, z)
    weight = DequantizeLinear<axis = 0>(w, scales, zeros)
    ["block.conv/Conv_3"] c = Conv(dq, weight, b)
    sum = Add(c, dq)
    y = Relu(sum)
    by_row = DequantizeLinear<axis = 0>(m, scales, zeros)
    g = Gemm<transB = 1>(rows, by_row)
    by_column = DequantizeLinear<axis = 1>(m, scales, zeros)
    p = MatMul(rows, by_column)
    states = RNN<hidden_size = 1>(steps, r, r)
}
"""
BOTH_BRANCHES = "cq = QuantizeLinear(c, s, z) cd = DequantizeLinear(cq, s, z) sum = Add(cd, dq)"
INT32_BIAS = 'bias = DequantizeLinear<axis = 0>(b32, scales) ["c"] c = Conv(dq, weight, bias)'


def check(old="", new=""):
    assert old in SOUND
    return list(violations(ir.from_proto(onnx.parser.parse_model(SOUND.replace(old, new)))))


def test_a_sound_file_breaks_no_rule():
    assert check() == check('"": 20', '"": 24') == []
    assert check("y = Relu(sum)", "axes = Neg(one) y = Unsqueeze(sum, axes)") == []


@pytest.mark.parametrize(
    ("rule", "old", "new"),
    [
        ("opset", '"": 20', '"": 25'),
        ("opset", '"": 20', '"": 17'),
        ("standard operators", "Relu", "com.microsoft.Gelu"),
        ("supported operators", "Relu", "Det"),
        ("supported operators", "Relu", "Bernoulli"),
        ("dilated pooling", "Relu", "MaxPool<kernel_shape = [1,1], dilations = [2,1]>"),
        ("one output", "y = Relu", "y, where = MaxPool<kernel_shape = [1,1]>"),
        ("antialiasing", "Relu(sum)", 'Resize<antialias = 1>(sum, "", scales)'),
        ("grid mode", "Relu(sum)", 'GridSample<mode = "linear">(sum, x)'),
        ("grid rank", "Relu(sum)", "GridSample(volume, x)"),
        ("scatter reduction", "Relu(sum)", 'ScatterND<reduction = "add">(sum, one, x)'),
        ("sorted", "y = Relu(sum)", "y, where = TopK<sorted = 0>(sum, one)"),
        ("largest K", "y = Relu(sum)", "y, where = TopK(sum, many)"),
        ("constant operands", "Relu(sum)", "ReduceSum(sum, n)"),
        ("constant operands", "y = Relu(sum)", "axes = Neg(n) y = Unsqueeze(sum, axes)"),
        ("integer types", "float[5,1,1] steps", "int16[5,1,1] steps"),
        ("integer types", "float[5,1,1] steps", "uint8[5,1,1] steps"),
        ("recurrent layout", "hidden_size = 1", "hidden_size = 1, layout = 1"),
        ("rank", "float[3,2] rows", "float[1,1,1,1,1,1,1,3,2] rows"),
        ("float64", "float[5,1,1] steps", "double[5,1,1] steps"),
        ("float bias", '["block.conv/Conv_3"] c = Conv(dq, weight, b)', INT32_BIAS),
        ("explicit zero point", "(x, s, z)", "(x, s)"),
        ("explicit zero point", "(w, scales, zeros)", "(w, scales)"),
        ("signed int8", "int8 z =", "uint8 z ="),
        ("symmetric", "z = {0}", "z = {3}"),
        ("positive scale", "{0.1,0.2}", "{0.1,0.0}"),
        ("positive scale", "s = {0.1}", "s = {-0.1}"),
        ("per-tensor activations", "QuantizeLinear(x, s, z)", "QuantizeLinear<axis = 1>(x, scales, zeros)"),
        ("explicit axis", "<axis = 1>(m", "(m"),
        ("weight axis", "<axis = 0>(w", "<axis = 1>(w"),
        ("weight axis", "<axis = 0>(m", "<axis = 1>(m"),
        ("weight axis", "<axis = 1>(m", "<axis = 0>(m"),
        ("weight axis", "<transB = 1>", ""),
        ("transposed weight", "= Conv(", "= ConvTranspose("),
        ("residual", "sum = Add(c, dq)", BOTH_BRANCHES),
    ],
)
def test_each_rule_catches_a_file_that_breaks_it(rule, old, new):
    assert {violation.rule for violation in check(old, new)} == {rule}


def test_a_violation_names_the_layer():
    (violation,) = check("<axis = 0>(w", "<axis = 1>(w")
    assert violation.text.startswith("Conv in layer 'block.conv' ")


@pytest.mark.skipif(not nvidia.library(nvidia.RTX), reason="needs tensorrt-rtx")
def test_the_real_parser_lacks_every_operator_that_we_call_unsupported():
    library = nvidia.library(nvidia.RTX)
    builder = library.module.Builder(library.logger)
    network = builder.create_network(0)
    parser = library.module.OnnxParser(network, library.logger)
    assert {name for name in {*UNSUPPORTED, "Conv"} if parser.supports_operator(name)} == {"Conv"}


def test_an_index_that_a_layer_computes_must_be_clamped(tmp_path):
    def forward(m, x):
        bins = m.layer(x).abs().long()
        return m.table(bins.clamp(0, m.last)) + m.table(m.layer(x).argmax(1, True))

    model, x = Net(forward, layer=nn.Linear(4, 4), table=nn.Embedding(50, 2)), torch.randn(16, 4)
    model.last = None
    with pytest.raises(InputError, match="bad index or divisor of Gather in layer 'table'"):
        optimize(model, x, tmp_path, target="tensorrt", precision="fp32")
    model.last = 49
    assert optimize(model, x, tmp_path, target="tensorrt", precision="fp32").report.ok
