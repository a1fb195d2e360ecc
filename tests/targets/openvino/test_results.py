"""Whole results for OpenVINO: right there, in plain ONNX Runtime, and on CPUs that compute otherwise."""

import os
import subprocess
import sys
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nnexport
from nnexport.errors import InputError
from nnexport.jobs.remeasure import drift
from nnexport.precision.forms import WEIGHT_ONLY, QuantizedWeight
from nnexport.precision.plan import Plan
from nnexport.precision.rounding import round_weight
from nnexport.progress import FallbackWarning
from nnexport.runtimes import openvino
from nnexport.runtimes.bench import bench
from nnexport.targets import openvino as target
from nnexport.targets.cpu import padding
from nnexport.targets.openvino.lowering import lower
from tests.jobs import ALL_INT8, Residual, error, layers, lone_linear, mlp, op_types, optimize, run_plain
from tests.support import Net

if obstacle := openvino.openvino_obstacle():
    pytest.skip(obstacle, allow_module_level=True)
needs_bf16 = pytest.mark.skipif(not openvino.has_bf16(), reason="this CPU has no bf16")


class Encoder(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.table, self.norm = nn.Embedding(50, width), nn.LayerNorm(width)
        self.qkv, self.head = nn.Linear(width, 3 * width), nn.Linear(width, 8)
        self.up, self.down = nn.Linear(width, 8 * width), nn.Linear(8 * width, width)

    def forward(self, ids, mask):
        x = self.table(ids)
        heads = (y.unflatten(-1, (4, -1)).transpose(1, 2) for y in self.qkv(self.norm(x)).chunk(3, -1))
        seen = F.scaled_dot_product_attention(*heads, mask[:, None, None] > 0)
        x = x + seen.transpose(1, 2).flatten(2)
        return self.head((x + self.down(F.gelu(self.up(self.norm(x)))))[:, 0])


def sentences(count, length=24):
    mask = torch.arange(length) < torch.randint(2, length + 1, (count, 1))
    return {"ids": torch.randint(50, (count, length)), "mask": mask.long()}


def pictures(count):
    return torch.randn(count, 3, 32, 32) / 2 + torch.rand(count, 3, 1, 1) * 4 - 2


def only(outputs):
    (y,) = outputs.values()
    return y


def kernels(result, **shapes):
    """The precision of each product and convolution; with `shapes`, compiled for those."""
    runner = openvino.OpenVinoRunner(result.path / "model.onnx")
    runner.setup.fixed = shapes
    request = runner._compiled(fixed=bool(shapes))
    nodes = (x.get_rt_info() for x in request.get_compiled_model().get_runtime_model().get_ordered_ops())
    products = (x for x in nodes if x["layerType"].astype(str).startswith(("Convolution", "FullyConnected")))
    return [x["runtimePrecision"].astype(str) for x in products]


@pytest.fixture(scope="module")
def cnn(tmp_path_factory):
    torch.manual_seed(0)
    model, folder = Residual(), tmp_path_factory.mktemp("cnn")
    return model, optimize(model, pictures(96), folder, target="openvino")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    torch.manual_seed(0)
    model, folder = Encoder().eval(), tmp_path_factory.mktemp("encoder")
    with mock.patch.object(padding, "_OVERHEAD", 0):
        return model, optimize(model, sentences(96), folder, target="openvino")


def test_a_cnn_runs_on_integer_kernels_and_in_standard_operators(cnn):
    model, result = cnn
    x = pictures(5)
    assert result.report.ok and result.report.precision == "int8"
    assert {node.domain for node in onnx.load(result.path / "model.onnx").graph.node} == {""}
    *convolutions, head = kernels(result)
    assert convolutions == ["u8"] * 3 and head in ("u8", "i8")  # so small a head may round its weight alone
    assert error(model(x), only(nnexport.load(result.path)(x))) < 0.03
    assert error(model(x), run_plain(result, x=x)[0]) < 0.03


def test_the_kernels_stay_integer_at_a_fixed_shape(tmp_path):
    """OpenVINO merges equal nodes, so the guard's branch needs DequantizeLinear nodes inside it."""
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Conv2d(32, 8, 1)
    )
    result = optimize(model, pictures(48), tmp_path, target="openvino", skip=ALL_INT8)
    assert "If" in op_types(result)
    assert kernels(result) == kernels(result, input=(1, 3, 32, 32)) == ["u8"] * 3


def test_a_picture_outside_the_ranges_is_not_clipped_and_changes_no_other(cnn):
    model, result = cnn
    session, x = nnexport.load(result.path), pictures(3)
    usual = only(session(x))
    x[1] *= 40
    y = only(session(x))
    assert error(model(x)[1], y[1]) < 0.03
    np.testing.assert_array_equal(y[::2], usual[::2])


def test_a_transformer_skips_padding_and_is_checked_in_each_arithmetic(encoder):
    model, result = encoder
    report, fresh = result.report, sentences(7, 30)
    assert report.ok and any(x.name == "skip_padding" and x.applied for x in report.passes)
    assert set(kernels(result)) == {"u8"}
    assert error(model(**fresh), only(nnexport.load(result.path)(**fresh))) < 0.05
    assert error(model(**fresh), run_plain(result, **fresh)[0]) < 0.05
    checks = {check.name for check in report.checks if check.passed}
    assert "plain ONNX Runtime" in checks and ("OpenVINO without bf16" in checks) == openvino.has_bf16()


@pytest.mark.parametrize("value", [50, 2**32 + 3])
def test_an_id_that_openvino_would_misread_is_refused(encoder, value):
    fresh = sentences(2)
    fresh["ids"][1, 0] = value
    with pytest.raises(InputError, match="outside its table"):
        nnexport.load(encoder[1].path)(**fresh)


def test_bench_and_drift_use_openvino(encoder):
    model, result = encoder
    assert bench(result.path, batches=[2], threads=[1], seconds=0.01).provider == "OpenVINO"
    report = drift(model, result.path, data=sentences(32), threads=1)
    assert report.ok and "plain ONNX Runtime" in {check.name for check in report.checks}


def test_an_lstm_takes_any_length_and_no_bf16(tmp_path):
    parts = {"lstm": nn.LSTM(8, 32, batch_first=True), "head": nn.Linear(32, 4)}
    model = Net(lambda m, x: m.head(m.lstm(x)[0]), **parts).eval()
    result, x = optimize(model, torch.randn(48, 10, 8), tmp_path, target="openvino"), torch.randn(3, 200, 8)
    assert result.report.ok and "LSTM" in op_types(result)
    assert [x.applied for x in result.report.passes if x.name == "bf16"] == [False]
    assert error(model(x), only(nnexport.load(result.path)(x))) < 0.02


@needs_bf16
def test_bf16_halves_the_file_and_runs_on_bf16_kernels(tmp_path):
    model, x = mlp(64, 256, 256, 8), torch.randn(9, 64)
    result = optimize(model, torch.randn(48, 64), tmp_path, target="openvino", precision="bf16")
    assert result.report.precision == layers(result.report)["2"].precision == "bf16"
    assert set(kernels(result)) == {"bf16"}
    assert (result.path / "model.onnx").stat().st_size < 2.2 * sum(x.numel() for x in model.parameters())
    assert 1e-4 < error(model(x), only(nnexport.load(result.path)(x))) < 0.02
    assert any("Other CPUs" in note for note in result.report.notes)


def positions(m, x):
    return m.layer(x + torch.arange(x.shape[1])[:, None].float().sin())


@needs_bf16
@pytest.mark.parametrize(
    ("function", "options", "reason"),
    [
        (positions, {}, "counts exactly only to 256"),
        pytest.param(lambda m, x: m.layer(x), {"max_drift": 5e-4}, "drift budget", marks=pytest.mark.slow),
        pytest.param(lambda m, x: m.layer(x), {"keep_float": "layer"}, "keep_float", marks=pytest.mark.slow),
    ],
)
def test_bf16_is_given_up_where_it_would_be_wrong(tmp_path, function, options, reason):
    model, x = Net(function, layer=nn.Linear(16, 16)).eval(), torch.randn(1, 900, 16)
    result = optimize(model, torch.randn(32, 6, 16), tmp_path, target="openvino", precision="bf16", **options)
    assert result.report.precision == "fp32" and any(reason in text for text in result.report.warnings)
    assert error(model(x), only(nnexport.load(result.path)(x))) < 1e-5


@pytest.mark.slow
def test_fixed_shapes_serve_their_own_size_and_leave_others_working(tmp_path, monkeypatch):
    monkeypatch.setattr(target, "undisturbed", lambda *_, **__: (2, 1))
    model = mlp(16, 32, 4)
    result = optimize(model, torch.randn(32, 16), tmp_path, target="openvino", precision="fp32", skip=[])
    runner = openvino.OpenVinoRunner(result.path / "model.onnx")
    for rows, copies in ((5, 1), (runner.setup.fixed["input"][0], 2)):
        x = torch.randn(rows, 16)
        assert error(model(x), only(runner({"input": x.numpy()}))) < 1e-5
        assert len(runner._requests) == copies


@pytest.mark.slow
def test_the_copy_at_fixed_shapes_is_judged_on_the_held_out_samples(tmp_path, monkeypatch):
    """It goes wrong only after the one sample on which it was timed."""
    call, seen = openvino.OpenVinoRunner.__call__, set()

    def spoilt(runner, batch):
        outputs = call(runner, batch)
        if runner.setup.fixed.get("input") == batch["input"].shape:
            seen.add(batch["input"].tobytes())
            return {name: -y if len(seen) > 1 else y for name, y in outputs.items()}
        return outputs

    monkeypatch.setattr(target, "undisturbed", lambda *_, **__: (2, 1))
    monkeypatch.setattr(openvino.OpenVinoRunner, "__call__", spoilt)
    with pytest.warns(nnexport.DriftWarning, match="OpenVINO at the fixed shapes"):
        optimize(mlp(16, 32, 4), torch.randn(32, 16), tmp_path, target="openvino", precision="fp32", skip=[])


@pytest.mark.slow
def test_a_size_that_was_not_captured_is_refused(tmp_path):
    model = Net(lambda m, x: m.layer(x) if x.shape[1] < 20 else -m.layer(x), layer=nn.Linear(4, 4)).eval()
    result = optimize(model, torch.randn(16, 6, 4), tmp_path, target="openvino", precision="fp32")
    with pytest.raises(InputError, match="captured only for"):
        nnexport.load(result.path)(torch.randn(1, 30, 4))


@pytest.mark.slow
def test_no_sum_saturates_on_a_cpu_without_vnni(cnn, tmp_path):
    model, result = cnn
    x = pictures(8)
    np.save(tmp_path / "x.npy", x)
    code = (
        "import numpy, nnexport, nnexport.runtimes.openvino as runtime;"
        "runtime.has_bf16 = lambda: False;"  # OpenVINO still lists bf16 under the variable below
        "(y,) = nnexport.load('%s')(numpy.load('x.npy')).values(); numpy.save('y', y)"
    )
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", code % result.path], cwd=tmp_path, env=environment, check=True)
    assert error(model(x), np.load(tmp_path / "y.npy")) < 0.01


def test_without_the_package_optimize_refuses_and_load_falls_back(cnn, tmp_path, monkeypatch):
    model, result = cnn
    x = pictures(2)
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(InputError, match=r"pip install 'nnexport\[openvino\]'"):
        optimize(model, x, tmp_path, target="openvino")
    with pytest.warns(FallbackWarning, match="OpenVINO is not installed"):
        assert error(model(x), only(nnexport.load(result.path)(x))) < 0.03


@pytest.mark.parametrize(("name", "precision"), [("cpu", "bf16"), ("openvino", "fp16")])
def test_a_precision_names_the_targets_that_have_it(tmp_path, name, precision):
    with pytest.raises(InputError, match=f"precision=.{precision}. needs target="):
        optimize(mlp(2, 2), torch.randn(4, 2), tmp_path, target=name, precision=precision)


def test_running_a_result_imports_neither_torch_nor_the_telemetry_package(cnn, tmp_path):
    """A stand-in for that package comes first on the path. A plain import of OpenVINO does reach it."""
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit(7)")
    ours = (
        f"import sys, numpy, nnexport; nnexport.load({str(cnn[1].path)!r})(numpy.ones((1, 3, 32, 32), 'f'));"
        "assert 'openvino' in sys.modules and 'torch' not in sys.modules"
    )
    runs = (subprocess.run([sys.executable, "-c", code], cwd=tmp_path) for code in (ours, "import openvino"))
    assert [run.returncode for run in runs] == [0, 7]


@needs_bf16
def test_a_float_layer_with_rescaled_columns_runs_in_bf16(tmp_path):
    """With scales along both of the weight's axes, OpenVINO would kill the process."""
    matrix, x = torch.randn(4, 768).numpy(), torch.randn(1, 768).numpy()
    smoothing = np.linspace(1, 4, 768, dtype=np.float32)
    values, scale = round_weight(matrix, np.zeros((0, 2), int), smoothing=smoothing)
    plan = Plan({"weight": QuantizedWeight(WEIGHT_ONLY, values, scale, smoothing=smoothing)}, bf16=True)
    ir.save(lower(lone_linear(matrix), plan), file := tmp_path / "model.onnx")
    assert error(x @ matrix.T, openvino.OpenVinoRunner(file, threads=1)({"x": x})["y"]) < 0.05


def test_a_resized_position_table_is_right_in_a_batch(tmp_path):
    def forward(m, x):
        table = F.interpolate(m.table.weight.view(1, 16, 8, 8), x.shape[2:], mode="bicubic")
        tokens = x.flatten(2).mT + table.flatten(2).mT
        return tokens + m.fc(F.layer_norm(tokens, (16,)))

    model = Net(forward, table=nn.Embedding(16, 64), fc=nn.Linear(16, 16))
    result = optimize(model, x := torch.randn(16, 16, 14, 14), tmp_path, target="openvino", precision="fp32")
    assert result.report.ok and "If" not in op_types(result)
    assert error(model(x[:3]), only(nnexport.load(result.path)(x[:3].numpy()))) < 1e-5


def test_pools_with_ceil_mode_are_right_at_every_size(tmp_path):
    def forward(m, x):
        x, windows = m.conv(x), ((3, 2, 1), (2, 2, 1), (3, 2, 0), (2, 3, 0))
        means = [F.avg_pool2d(x, *each, True, counted) for each in windows for counted in (True, False)]
        return (*means, *(F.max_pool2d(x, *each, ceil_mode=True) for each in windows))

    model = Net(forward, conv=nn.Conv2d(3, 2, 1)).eval()
    result = optimize(model, torch.randn(8, 3, 15, 15), tmp_path, target="openvino", precision="fp32")
    session = nnexport.load(result.path, threads=1)
    for size in ((15, 16), (17, 8), (9, 10)):
        x = torch.randn(2, 3, *size)
        assert max(map(error, model(x), session(x).values())) < 1e-5
    assert all(len(y) == 0 for y in session(x[:0]).values())


@pytest.mark.parametrize("additive", [False, True])
def test_a_query_that_sees_no_key_gives_zeros(additive, tmp_path):
    class Attention(nn.Linear):
        def forward(self, x, real):
            q, seen = super().forward(x)[:, None], real[:, None, None] & torch.ones(6, 6).tril().bool()
            mask = torch.where(seen, 0.0, -torch.inf) if additive else seen
            return F.scaled_dot_product_attention(q, q, q, attn_mask=mask)[:, 0]

    model, x, real = Attention(16, 16), torch.randn(8, 6, 16), torch.arange(6) < torch.randint(2, 6, (8, 1))
    result = optimize(model, {"x": x, "real": real}, tmp_path, target="openvino", precision="fp32")
    assert error(model(x, real.flip(1)), only(nnexport.load(result.path)(x, real.flip(1)))) < 1e-5


@pytest.mark.slow
def test_packed_sequences_are_refused_with_the_cause(tmp_path):
    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(4, 8, batch_first=True)

        def forward(self, x, lengths):
            return self.gru(nn.utils.rnn.pack_padded_sequence(x, lengths, True, False))[1][0]

    data = {"x": torch.randn(8, 6, 4), "lengths": torch.randint(1, 7, (8,))}
    with pytest.raises(InputError, match="GRU in gru: it ignores the lengths"):
        optimize(Packed().eval(), data, tmp_path, target="openvino")


def test_integers_too_large_for_openvino_refuse_the_model_or_move_the_call(tmp_path):
    model = Net(lambda m, x: m.table(x * 4001 % 97), table=nn.Embedding(97, 4))
    small, large = torch.arange(32), 10**6 + torch.arange(32)
    with pytest.raises(InputError, match=r"Use target=.cpu.*uses float32"):
        optimize(model, large, tmp_path, target="openvino", precision="fp32")
    session = nnexport.load(optimize(model, small, tmp_path, target="openvino", precision="fp32").path)
    with pytest.warns(FallbackWarning, match="uses float32"):
        assert error(model(large), only(session(large))) == 0


@pytest.mark.filterwarnings("error::nnexport.progress.FallbackWarning")
def test_missing_values_and_an_additive_mask_stay_in_openvino(tmp_path):
    class Attention(nn.Linear):
        def forward(self, x, mask):
            q = super().forward(x.nan_to_num())[:, None]
            return F.scaled_dot_product_attention(q, q, q, attn_mask=mask[:, None, None])

    model, x = Attention(8, 8), torch.randn(16, 6, 8)
    x[x > 1] = torch.nan
    mask = torch.where(torch.arange(6) < torch.randint(2, 6, (16, 1)), 0.0, -torch.inf)
    result = optimize(model, {"x": x, "mask": mask}, tmp_path, target="openvino", precision="fp32")
    assert error(model(x, mask), only(nnexport.load(result.path)(x, mask))) < 1e-5


@pytest.mark.filterwarnings("error::nnexport.progress.FallbackWarning")
def test_a_mean_over_a_million_values_is_accurate(tmp_path):
    model = Net(lambda m, x: m.layer(x[:, 0, 0] - x.mean((1, 2))), layer=nn.Linear(2, 2))
    data = [290 + torch.randn(8, n, n + 1, 2) for n in (8, 12, 16)]
    result = optimize(model, data, tmp_path, target="openvino", precision="fp32")
    x = 290 + torch.randn(1, 1000, 1000, 2)
    assert error(model(x), only(nnexport.load(result.path)(x))) < 1e-3


def test_a_long_cumsum_moves_the_call(tmp_path):
    model, data = Net(lambda m, x: x.cumsum(1)), [290 + torch.randn(8, n) for n in (8, 12, 16)]
    session = nnexport.load(optimize(model, data, tmp_path, target="openvino", precision="fp32").path)
    x = 290 + torch.randn(1, 10**6)
    with pytest.warns(FallbackWarning, match="cumsum drifts"):
        assert error(model(x), only(session(x))) < 1e-6
