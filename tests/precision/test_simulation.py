import numpy as np
import onnx
import onnx_ir as ir
import pytest

from nnexport.precision.simulation import Simulator


@pytest.fixture
def simulate(tmp_path):
    def run(text, x):
        model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 20]>' + text)
        runner = Simulator(tmp_path, 1).open(ir.from_proto(onnx.shape_inference.infer_shapes(model)))
        return runner({"x": np.array(x, np.float32)})["y"]

    return run


def test_fp16_rounds_and_overflows_between_nodes(simulate):
    text = """model (float[n] x) => (float[n] y) {
        h = Cast<to = 10>(x) square = Mul(h, h) root = Div(square, h) y = Cast<to = 1>(root)
    }"""
    x = np.array([1.0001, 3.3, 300, 1e-4], np.float32)
    with np.errstate(over="ignore", under="ignore"):
        half = x.astype(np.float16)
        expected = (half * half / half).astype(np.float32)
    assert expected[2] == np.inf and expected[3] == 0
    np.testing.assert_array_equal(simulate(text, x), expected)


def test_int8_rounds_to_even_and_clips_but_its_sums_never_saturate(simulate):
    text = """model (float[n,2] x) => (float[n,2] y)
    <float s = {1}, int8 z = {0}, int8[2,2] w = {127,1,127,0}, float[2] ws = {1,0.5}, int8[2] zs = {0,0}> {
        q = QuantizeLinear(x, s, z) dq = DequantizeLinear(q, s, z)
        weight = DequantizeLinear<axis = 1>(w, ws, zs) y = MatMul(dq, weight)
    }"""
    y = simulate(text, [[127, 500], [2.5, -500]])
    np.testing.assert_array_equal(y, [[2 * 127 * 127, 63.5], [-126 * 127, 1]])
