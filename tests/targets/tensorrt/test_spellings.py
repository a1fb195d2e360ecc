"""Each rewrite keeps the values, breaks no rule, and is read rightly by the real parser."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F

from nnexport.export import standard
from nnexport.export.exporter import Exported, export
from nnexport.graph import axes
from nnexport.runtimes import tensorrt as nvidia
from nnexport.runtimes.engines import build_engine
from nnexport.runtimes.onnxruntime import OrtRunner
from nnexport.targets.tensorrt.rules import violations
from nnexport.targets.tensorrt.spellings import respelled
from tests.gpu_models import needs_builder
from tests.support import Net, captured, mostly_slow

needs_rtx = pytest.mark.skipif(not nvidia.library(nvidia.RTX), reason="needs tensorrt-rtx")


def parsed(text):
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 20]> model ' + text)
    return ir.from_proto(onnx.shape_inference.infer_shapes(model))


def rewritten(model, taps=()):
    return respelled(Exported(model, {}, dict.fromkeys(taps, ()), {})).model


def run(model, **inputs):
    return list(OrtRunner(ir.to_proto(model).SerializeToString(), threads=1)(inputs).values())


def check(text, *, broken=True, **inputs):
    before = parsed(text)
    after = rewritten(before)
    assert bool(list(violations(before))) == broken and not list(violations(after))
    onnx.checker.check_model(ir.to_proto(after), full_check=True)
    for expected, actual in zip(run(before, **inputs), run(after, **inputs), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)
    return after


def normal(*shape):
    return torch.randn(shape).numpy()


def grid(mode):
    return f"""(float[1,2,5,5] x, float[1,3,3,2] grid) => (float[1,2,3,3] y) {{
        a = Gelu(x) b = Gelu<approximate = "tanh">(a) y = GridSample<mode = "{mode}">(b, grid)
    }}"""


@pytest.mark.parametrize(("mode", "opset", "name"), [("linear", 20, None), ("cubic", 19, "bicubic")])
def test_grid_sample_has_a_spelling_that_old_parsers_know(mode, opset, name):
    model = check(grid(mode), x=normal(1, 2, 5, 5), grid=normal(1, 3, 3, 2))
    assert (model.opset_imports[""], model.graph[-1].attributes.get_string("mode")) == (opset, name)


@needs_rtx
@pytest.mark.parametrize("mode", ["linear", "cubic", "nearest"])
def test_the_parser_samples_as_the_model_does(mode):
    library = nvidia.library(nvidia.RTX)
    trt = library.module
    builder = trt.Builder(library.logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, library.logger)
    assert parser.parse(ir.to_proto(rewritten(parsed(grid(mode)))).SerializeToString())
    (layer,) = (layer for layer in network if layer.type == trt.LayerType.GRID_SAMPLE)
    layer.__class__ = trt.IGridSampleLayer
    assert layer.interpolation_mode.name == mode.upper()


@pytest.mark.parametrize(("kernel", "stride", "pad"), [(2, 2, 0), (3, 2, 1), (2, 3, 1), (3, 1, 0), (1, 2, 0)])
def test_pooling_with_dilation_or_indices_is_torchs(kernel, stride, pad):
    for dilation, ceil in itertools.product((1, 2), (0, 1)):
        model = rewritten(
            parsed(f"""(float[n,c,h,w] x) => (float[n,c,?,?] y, int64[n,c,?,?] where) {{
                y, where = MaxPool<kernel_shape = [{kernel},2], strides = [{stride},1], ceil_mode = {ceil},
                    pads = [{pad},1,{pad},1], dilations = [{dilation},1]>(x)
            }}""")
        )
        assert not list(violations(model))
        for height in (5, 6, 7):
            x = torch.randint(-4, 0, (2, 3, height, 4)).float()  # many ties, and all below a padding of zero
            y, where = F.max_pool2d(x, (kernel, 2), (stride, 1), (pad, 1), (dilation, 1), bool(ceil), True)
            where += torch.arange(6).view(2, 3, 1, 1) * height * 4
            for actual, expected in zip(run(model, x=x.numpy()), (y, where), strict=True):
                np.testing.assert_array_equal(actual, expected.numpy(), strict=True)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_an_antialiased_resize_is_torchs_at_any_size(mode):
    model = rewritten(
        parsed(f"""(float[1,2,h,w] x) => (float[1,2,5,7] y) <int64[4] sizes = {{1,2,5,7}}> {{
            y = Resize<antialias = 1, mode = "{mode}", cubic_coeff_a = -0.5, exclude_outside = 1,
                coordinate_transformation_mode = "half_pixel">(x, "", "", sizes)
        }}""")
    )
    assert not list(violations(model))
    for size in ((17, 20), (3, 4), (5, 9)):
        x = torch.randn(1, 2, *size)
        expected = F.interpolate(x, (5, 7), mode=f"bi{mode}", antialias=True)
        np.testing.assert_allclose(*run(model, x=x.numpy()), expected, atol=1e-5)


@pytest.mark.parametrize("reduction", ["add", "max"])
def test_a_reduction_into_rows_scatters_elements(reduction):
    text = f"""(float[3,2] x, int64[4,1] rows, float[4,2] new) => (float[3,2] y) {{
        y = ScatterND<reduction = "{reduction}">(x, rows, new)
    }}"""
    check(text, x=normal(3, 2), rows=np.array([[2], [0], [-1], [0]]), new=normal(4, 2))


def test_an_unsorted_top_k_is_sorted():
    text = "(float[4] x) => (float[3] y) <int64[1] k = {3}> { y, i = TopK<sorted = 0>(x, k) }"
    model = rewritten(parsed(text))
    assert not list(violations(model)) and run(model, x=np.float32([2, 0, 3, 5]))[0].tolist() == [5, 3, 2]


def test_bytes_are_cast_before_they_are_moved():
    text = """(uint8[2,3] x) => (float[1,3,2] y) <int64[1] axes = {0}> {
        a = Transpose(x) b = Unsqueeze(a, axes) y = Cast<to = 1>(b)
    }"""
    check(text, x=np.arange(250, 256, dtype=np.uint8).reshape(2, 3))


SCORES = """(float[3,4] q, float[4,3] k, float[3,3] mask) => (float[3,3] y) <float c = {2}> {
    scores = MatMul(q, k) scaled = Div(scores, c) masked = Add(scaled, mask) y = Softmax(masked)
}"""


def test_hand_written_attention_is_scaled_before_the_product():
    model = check(SCORES, broken=False, q=normal(3, 4), k=normal(4, 3), mask=normal(3, 3))
    assert [node.op_type for node in model.graph] == ["Div", "MatMul", "Add", "Softmax"]
    assert rewritten(parsed(SCORES), taps=["scores"]).graph[0].op_type == "MatMul"  # a layer returns them


FROM_TORCH = {
    "attention": lambda x: F.scaled_dot_product_attention(x, x.flip(2), x, is_causal=True),
    "cubic": lambda x: F.grid_sample(F.gelu(x), x[..., :2], "bicubic", align_corners=False),
    "antialias": lambda x: F.interpolate(x, (3, 5), mode="bicubic", antialias=True),
    "dilation": lambda x: F.max_pool2d(x, 3, 2, 1, 2, ceil_mode=True),
    "unpool": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
}


@needs_builder
@pytest.mark.parametrize("name", mostly_slow(list(FROM_TORCH), ["antialias"]))
def test_what_torch_exports_is_built_and_keeps_its_values(name, tmp_path):
    x, function = torch.randn(2, 4, 8, 8), FROM_TORCH[name]
    graph = captured(Net(lambda _, x: function(x)), x=x)
    exported = export(graph)
    before = ir.to_proto(exported.model)
    model = standard.lowered(respelled(exported).model)
    assert ir.to_proto(exported.model) == before and not list(violations(model))
    np.testing.assert_allclose(*run(model, x=x.numpy()), function(x), atol=1e-5)
    ir.save(model, tmp_path / "model.onnx")
    sizes = {axis: x.shape[group[0][1]] for axis, group in axes.named_axes(graph.inputs).items()}
    profile = {axis: (size, size, 2 * size) for axis, size in sizes.items()}
    library = nvidia.library(nvidia.RTX) or nvidia.library(nvidia.FULL)
    assert len(build_engine(library, tmp_path / "model.onnx", graph.inputs, profile)) > 1000
