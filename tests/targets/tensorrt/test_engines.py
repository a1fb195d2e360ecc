"""The whole job for TensorRT. Engines are really built; they run only where there is a GPU."""

import itertools
import shlex
import shutil
import subprocess
import sys
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from rich.console import Console
from torch import nn

import nnexport
from nnexport.errors import InputError
from nnexport.jobs.remeasure import drift
from nnexport.loading.data.samples import load_samples
from nnexport.loading.data.split import Part
from nnexport.loading.model import load_model
from nnexport.report.terminal import print_summary
from nnexport.runtimes import tensorrt as nvidia
from nnexport.runtimes.engines import build_engine
from nnexport.targets.cpu.layouts import neighbours
from nnexport.targets.tensorrt.profiles import within_profile
from tests.gpu_models import CASES, case, needs_builder, needs_gpu
from tests.jobs import ALL_INT8, error, layers, mlp, op_types, optimize, run_plain

without_gpu = pytest.mark.skipif(nvidia.gpu_name() is not None, reason="needs a machine without a GPU")
RANGES = {"cnn": ["input_2=8:16:24", "input_3=8:16:24"], "transposed": ["input_2=2:6:9", "batch=1:2:16"]}

QUICK = [(name, "int8") for name in ("cnn", "residual", "transformer", "transposed", "gru")]
QUICK.append(("transposed", "fp16"))
EVERY_BUILD = [
    pytest.param(*build, marks=() if build in QUICK else pytest.mark.slow)
    for build in itertools.product(CASES, ("int8", "fp16"))
]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @cache
    def build(name, precision):
        options = {"target": "tensorrt", "precision": precision, "shape_range": RANGES.get(name, ())}
        return optimize(
            *case(name), tmp_path_factory.mktemp(name), skip=(), stock=name == "transposed", **options
        )

    return build


def graph_of(result):
    return ir.load(result.path / "model.onnx").graph


def makers(node):
    return [value.producer().op_type if value.producer() else None for value in node.inputs]


@needs_builder
@pytest.mark.parametrize(("name", "precision"), EVERY_BUILD)
def test_an_engine_is_built_and_the_file_is_right_in_plain_onnx_runtime(built, name, precision):
    result = built(name, precision)
    report = result.report
    assert report.ok and report.precision == precision and report.speed is None
    assert (result.path / "model.engine").stat().st_size > 1000
    assert report.gpu.engine.version == nvidia.library(report.gpu.engine.library).version
    assert report.gpu.profile["batch"][0] < report.gpu.profile["batch"][2]
    onnx.checker.check_model(result.path / "model.onnx", full_check=True)

    model, inputs = case(name, count=5)
    (actual,) = run_plain(result, **inputs)
    assert actual.dtype == np.float32
    assert 0 < error(model(*inputs.values()), actual) < (0.05 if precision == "int8" else 0.005)


@needs_builder
@pytest.mark.parametrize(("name", "precision"), EVERY_BUILD)
def test_the_file_builds_at_one_fixed_shape_too(built, name, precision):
    result = built(name, precision)
    report, library = result.report, nvidia.usable_libraries()[0]
    profile = {axis: (2 if axis == "batch" else n,) * 3 for axis, (_, n, _) in report.gpu.profile.items()}
    engine = build_engine(library, result.path / "model.onnx", [x.spec for x in report.inputs], profile)
    assert engine.nbytes > 1000


@pytest.mark.parametrize(("name", "precision"), EVERY_BUILD)
def test_no_value_is_rounded_to_fp16_only_to_be_moved(built, name, precision):
    def readers(value):
        for node in value.consumers():
            is_move = node.op_type in ("Transpose", "Reshape", "Squeeze", "Unsqueeze", "Gather", "Slice")
            yield from readers(node.outputs[0]) if is_move else [node.op_type]

    graph = graph_of(built(name, precision))
    halved = [x.outputs[0] for x in graph if x.op_type == "Cast" and x.attributes["to"].value == 10]
    assert all("Cast" not in readers(value) for value in halved)


@pytest.mark.parametrize("capability", [(9, 0), (8, 9)])
def test_tensorrt_rtx_is_not_tried_on_a_gpu_that_it_does_not_support(capability, monkeypatch, tmp_path):
    if not (rtx := nvidia.library(nvidia.RTX)):
        pytest.skip("needs tensorrt-rtx")
    monkeypatch.setattr(nvidia, "library", {nvidia.RTX: rtx}.get)
    monkeypatch.setattr(nvidia, "gpu_name", lambda: "H100")
    monkeypatch.setattr(nvidia, "gpu_capability", lambda: capability)
    if capability == (8, 9):
        assert nvidia.usable_libraries() == [rtx]
        return
    result = optimize(mlp(4, 4), torch.randn(8, 4), tmp_path, target="tensorrt", precision="fp32")
    remedy = "does not support the H100, and TensorRT is not installed"
    assert result.report.gpu.engine is None and remedy in result.report.warnings[0]
    with pytest.warns(UserWarning, match=remedy):
        nnexport.load(result.path)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_recurrences_are_standard_operators_and_dynamic_in_time(built, precision):
    for name, operators in (("recurrent", {"LSTM", "GRU", "RNN"}), ("loop", {"Scan"})):
        result = built(name, precision)
        assert operators <= set(op_types(result))
        assert result.report.gpu.profile["sequence"] == (1, 7, 7)
    assert layers(built("recurrent", precision).report)["gru"].precision == {"int8": "fp32"}.get(
        precision, "fp16"
    )


def test_a_residual_addition_has_only_its_skip_branch_quantized(tmp_path):
    graph = graph_of(optimize(*case("residual"), tmp_path, target="tensorrt", skip=ALL_INT8, max_drift=1))
    (addition,) = (node for node in graph if node.op_type == "Add" and "Conv" in makers(node))
    assert makers(addition) == ["Conv", "DequantizeLinear"]
    assert {user.op_type for user in addition.inputs[1].consumers()} - {"Slice"} == {"Conv", "Add"}
    for node in graph:
        if node.op_type in ("Conv", "Gemm"):
            assert makers(node) == ["DequantizeLinear", "DequantizeLinear", None][: len(node.inputs)]
            assert all(user.op_type != "QuantizeLinear" for user in node.outputs[0].consumers())
            values, scale, _ = node.inputs[1].producer().inputs
            assert values.dtype == ir.DataType.INT8 and scale.shape == values.shape[:1]


def test_the_weights_cannot_saturate_onnx_runtimes_kernels_on_a_cpu_without_vnni(built):
    convolutions = [node for node in graph_of(built("residual", "int8")) if node.op_type == "Conv"]
    assert convolutions
    for node in convolutions:
        stored = node.inputs[1].producer().inputs[0]
        node.replace_input_with(1, stored)
        rows = stored.const_value.numpy().astype(int).reshape(stored.shape[0], -1)
        assert np.abs(rows[:, neighbours(node)].sum(-1)).max() <= 128


def test_a_transformers_layers_are_int8_and_its_attention_fp16(built):
    result = built("transformer", "int8")
    found = layers(result.report)
    names = ("block.linear1", "block.linear2", "head", "tokens", "positions")
    assert [found[name].precision for name in names] == ["int8"] * 3 + ["fp16"] * 2
    graph = graph_of(result)
    products = [node for node in graph if node.op_type in ("MatMul", "Gemm")]
    assert sum(makers(node)[:2] == ["DequantizeLinear"] * 2 for node in products) == 5
    between = [node for node in graph if node.op_type in ("Softmax", "LayerNormalization", "Gelu")]
    assert len(between) == 4 and len(products) == 7
    assert {node.outputs[0].dtype for node in between + products} == {ir.DataType.FLOAT16}
    assert [x.dtype.name for x in (*graph.inputs, *graph.outputs)] == ["INT64", "INT64", "FLOAT"]
    masked = between[0].inputs[0].producer()
    assert makers(masked)[0] == "MatMul" and makers(masked.inputs[0].producer())[0] == "Mul"  # Q is scaled


def test_a_transposed_convolution_is_exact_per_channel_without_a_weight_axis(built):
    result = built("transposed", "int8")
    nodes = [node for node in graph_of(result) if node.op_type == "ConvTranspose"]
    assert [node.inputs[1].producer().inputs[1].shape for node in nodes] == [(), ()]
    model, inputs = case("transposed", count=4)
    expected, (actual,) = model(inputs["input"]), run_plain(result, **inputs)
    assert max(error(expected[:, n], actual[:, n]) for n in range(6)) < 0.05


@without_gpu
@needs_builder
def test_without_a_gpu_everything_is_labelled(built):
    result = built("cnn", "int8")
    engine = result.report.gpu.engine
    assert result.report.simulated and (engine.library, engine.device) == ("tensorrt-rtx", None)
    assert f"built by tensorrt-rtx {engine.version} without a GPU, not run" in summary(result)
    assert summary(result).startswith("SIMULATED") and "nnexport.assert_within_budget(" in summary(result)
    assert engine.bytes == (result.path / "model.engine").stat().st_size
    assert "without a GPU, not run" in (result.path / "report.html").read_text("utf-8")
    with pytest.warns(UserWarning, match="on the CPU, because no GPU"):
        nnexport.load(result.path)
    with pytest.raises(InputError, match="provider"):
        nnexport.load(result.path, provider="tensorrt")


@without_gpu
def test_the_command_says_when_it_runs_on_the_cpu(built, tmp_path):
    np.save(tmp_path / "x.npy", case("cnn", count=2)[1]["input"])
    command = [
        sys.executable,
        "-m",
        "nnexport",
        "run",
        built("cnn", "int8").path,
        "--data",
        tmp_path / "x.npy",
    ]
    done = subprocess.run([*command, "-o", tmp_path / "y.npz"], capture_output=True, text=True, check=True)
    assert "on the CPU, because" in done.stderr


def test_drift_simulates_again_and_holds_the_file_to_the_rules(built, tmp_path):
    folder = shutil.copytree(built("cnn", "int8").path, tmp_path / "copy")
    model, inputs = case("cnn", count=8)
    report = drift(model, folder, data=inputs, provider="cpu", threads=1)
    assert report.ok and report.simulated and 0 < report.outputs[0].error < 0.05

    file = ir.load(folder / "model.onnx")
    file.opset_imports[""] = 25
    ir.save(file, folder / "model.onnx")
    report = drift(model, folder, data=inputs, provider="cpu", threads=1)
    assert not report.ok and "the opset is 25" in report.problems[0]


def test_only_batches_inside_the_profile_go_to_an_engine(built):
    report = built("gru", "int8").report.model_copy(deep=True)
    report.gpu.profile |= {"batch": (2, 2, 3), "sequence": (4, 5, 6)}
    batches = [torch.randn(rows, steps, 48) for rows, steps in ((7, 5), (5, 6), (4, 7))]
    samples = load_samples(load_model(case("gru")[0]), batches)
    part = within_profile(report.gpu.profile, report.inputs, Part(samples, range(len(samples)), 16))
    assert [batch["x"].shape[:2] for batch in part] == [(3, 5), (3, 5), (3, 6), (2, 6)]


def summary(result):
    console = Console(record=True, width=100, color_system=None)
    print_summary(console, result.report, result.path)
    return console.export_text()


def test_without_tensorrt_the_command_is_printed_and_the_budget_still_decides(tmp_path, monkeypatch):
    monkeypatch.setattr(nvidia, "library", lambda name: None)
    torch.manual_seed(0)
    folder = tmp_path / "it's $here"
    folder.mkdir()
    options = {"target": "tensorrt", "shape_range": "batch=2:4:64", "max_drift": 0.015, "max_kl": "off"}
    result = optimize(mlp(32, 32, 32, 32, 8), torch.randn(512, 32), folder, **options)
    report = result.report
    assert report.ok and report.simulated and report.gpu.engine is None
    assert not (result.path / "model.engine").exists()
    assert {layers(report)[name].precision for name in "0246"} == {"int8", "fp16"}
    (line,) = (line for line in summary(result).splitlines() if "trtexec" in line)
    assert shlex.split(line)[1:] == [
        "trtexec",
        f"--onnx={result.path / 'model.onnx'}",
        f"--saveEngine={result.path / 'model.engine'}",
        "--stronglyTyped",
        "--noTF32",
        "--minShapes=input:2x32",
        "--optShapes=input:4x32",
        "--maxShapes=input:64x32",
    ]


class Determinant(nn.Module):
    def forward(self, x):
        return torch.linalg.det(x)


def test_what_tensorrt_cannot_read_is_refused_by_layer_without_tensorrt(tmp_path, monkeypatch):
    monkeypatch.setattr(nvidia, "library", lambda name: None)
    model = nn.Sequential()
    model.add_module("volume", Determinant())
    with pytest.raises(InputError, match="cannot read Det in layer 'volume'"):
        optimize(model, torch.randn(8, 3, 3), tmp_path, target="tensorrt", precision="fp32")


class Prefix(nn.Module):
    def forward(self, x, n):
        return x[:, : n.item()].sum(1)


@needs_builder
def test_an_input_that_sets_a_size_has_its_values_in_the_profile(tmp_path):
    data = [{"x": torch.randn(1, 8), "n": torch.tensor(n)} for n in (2, 3, 5, 6)]
    result = optimize(Prefix(), data, tmp_path, target="tensorrt", precision="fp32", shape_range="x_1=8:8:8")
    report = result.report
    assert report.ok and report.gpu.engine and report.gpu.profile["n[0]"] == (2, 3, 6)
    assert "--maxShapes=x:32x8,n:6" in report.gpu.trtexec
    samples = load_samples(load_model(Prefix()), data)
    part = within_profile(report.gpu.profile | {"n[0]": (3, 4, 5)}, report.inputs, Part(samples, range(4)))
    assert [batch["n"] for batch in part] == [3, 5]


class Edges(nn.Module):
    def forward(self, x):
        return x.index_add(1, torch.tensor([0, 2, 2]), x)


@without_gpu
@needs_builder
def test_what_only_tensorrt_rtx_lacks_gives_a_result_without_an_engine(tmp_path):
    report = optimize(Edges(), torch.randn(8, 3), tmp_path, target="tensorrt", precision="fp32").report
    assert report.ok and report.gpu.engine is None
    assert any("has no ScatterElements" in warning for warning in report.warnings)


@needs_gpu
@needs_builder
@pytest.mark.parametrize("precision", ["int8", "fp16"])
@pytest.mark.parametrize("name", CASES)
def test_the_engine_runs_on_the_gpu(built, name, precision):
    result = built(name, precision)
    assert result.report.ok and not result.report.simulated
    session = nnexport.load(result.path)
    for count in (1, 5):
        model, inputs = case(name, count)
        (actual,) = session(**{key: x.numpy() for key, x in inputs.items()}).values()
        assert error(model(*inputs.values()), actual) < 0.05
    with pytest.raises(InputError, match="shape_range="):
        session(**{key: x.numpy() for key, x in case(name, 33)[1].items()})
