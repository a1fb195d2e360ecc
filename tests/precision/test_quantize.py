import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nnexport
from nnexport.precision.forms import WEIGHT_ONLY
from nnexport.targets.cpu import linears
from tests.jobs import ALL_INT8, Residual, error, layers, op_types, optimize, run_plain
from tests.support import Net, shaken


def test_a_residual_network_stays_in_int8_from_stem_to_pool(tmp_path):
    model = Residual()
    result = optimize(model, torch.randn(48, 3, 24, 24), tmp_path, skip=ALL_INT8)
    ops = op_types(result)
    assert (ops.count("QLinearConv"), ops.count("QLinearAdd"), ops.count("DequantizeLinear")) == (3, 1, 0)
    assert "MatMulInteger" in ops  # the pool's sums
    shapes = [tuple(weight.dims) for weight in onnx.load(result.path / "model.onnx").graph.initializer]
    assert (16, 12, 4, 4) in shapes  # the 7x7 stem, on 2x2 blocks
    assert not {"Relu", "Conv", "BatchNormalization"} & set(ops)
    for size in ((1, 3, 24, 24), (5, 3, 21, 30)):  # the stem's 2x2 blocks must cope with an odd height
        x = torch.randn(size)
        assert error(model(x), run_plain(result, x=x)[0]) < 0.02


def test_everything_between_convolutions(tmp_path):
    def forward(m, x):
        a = F.silu(m.a(x))
        b = F.hardswish(m.depthwise(F.pad(a, (1, 1, 1, 1), mode="reflect")))
        b = b * F.hardsigmoid(m.gate(b.mean((2, 3), keepdim=True)))
        low = F.relu6(m.low(F.avg_pool2d(F.leaky_relu(b, 0.1), 2)))
        return m.out(torch.cat([F.interpolate(low, scale_factor=2), a], 1))

    parts = {name: nn.Conv2d(8, 8, 1) for name in ("gate", "low")}
    model = Net(
        forward,
        a=nn.Conv2d(3, 8, 3),
        depthwise=nn.Conv2d(8, 8, 3, groups=8),
        out=nn.Conv2d(16, 4, 1),
        **parts,
    )
    result = optimize(model, torch.randn(48, 3, 10, 10), tmp_path, skip=ALL_INT8)
    ops = op_types(result)
    assert (ops.count("QuantizeLinear"), ops.count("DequantizeLinear")) == (2, 2)  # and around SiLU
    x = torch.randn(4, 3, 10, 10)
    assert error(model(x), run_plain(result, x=x)[0]) < 0.05
    assert max(layer.local_error for layer in result.report.layers if layer.status == "measured") < 0.05


def test_equalization_rescues_channels_of_very_different_size(tmp_path):
    model = nn.Sequential(
        nn.Conv2d(4, 16, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16), nn.ReLU(), nn.Conv2d(16, 8, 1)
    )
    size = torch.logspace(0, 1.7, 16)
    with torch.no_grad():
        model[0].weight *= size[:, None, None, None]
        model[0].bias *= size
        model[2].weight /= size[:, None, None, None]
    result = optimize(model, torch.randn(64, 4, 8, 8), tmp_path, skip=ALL_INT8)
    assert result.report.outputs[0].error < 0.03
    assert layers(result.report)["0"].error < 0.02  # in the user's units, not the equalized ones


def test_extreme_but_legal_weights_and_biases(tmp_path):
    model = nn.Sequential(nn.Conv1d(4, 4, 3), nn.ReLU(), nn.Conv1d(4, 4, 1))
    with torch.no_grad():
        model[2].weight[0], model[2].bias[0] = 0, 0.3
        model[2].weight[1], model[2].bias[1] = 1e-12, -0.4
        model[2].weight[2], model[2].bias[2] = 0, 0
    result = optimize(model, torch.randn(32, 4, 9) * 3, tmp_path, skip=ALL_INT8)
    (y,) = run_plain(result, input=torch.randn(2, 4, 9))
    np.testing.assert_allclose(y[:, :3], np.broadcast_to([[0.3], [-0.4], [0]], (2, 3, 7)), atol=0.01)


def test_smoothing_rescues_a_linear_layer_with_outlier_channels(tmp_path):
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 32))
    outliers = torch.ones(64).index_fill(0, torch.tensor([3, 40]), 100)
    model[1].weight.data, model[1].bias.data = outliers, 2 * outliers
    model[2].weight.data /= outliers
    result = optimize(model, torch.randn(64, 20, 64), tmp_path, skip=ALL_INT8)
    assert layers(result.report)["2"].lowering == "static"
    assert result.report.outputs[0].error < 0.03


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """The last four columns hold rare amounts in the thousands, and the samples show none of them."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64, bias=False), nn.ReLU(), nn.Linear(64, 8, bias=False))
    model[0].weight.data[:, -4:] /= 1000
    x = F.pad(torch.randn(64, 28), (0, 4))
    return model, optimize(model, x, tmp_path_factory.mktemp("table"), skip=ALL_INT8)


@pytest.mark.parametrize("size", [1e-3, 1, 1e3])
def test_a_linear_layer_without_a_norm_takes_rows_of_any_size(table, size):
    model, result = table
    assert [layer.lowering for layer in result.report.layers if layer.lowering] == ["dynamic"] * 2
    x = size * F.pad(torch.randn(16, 28), (0, 4))
    assert error(model(x), run_plain(result, input=x)[0]) < 0.03


def test_columns_that_the_samples_never_showed_keep_their_weights(table):
    model, result = table
    x = torch.cat([torch.randn(16, 28), 5000 * torch.rand(16, 4)], 1)
    assert error(model(x), run_plain(result, input=x)[0]) < 0.05


def test_no_row_depends_on_the_others_of_its_batch(table):
    x = torch.randn(3, 32)
    x[2] *= 1000
    np.testing.assert_allclose(
        run_plain(table[1], input=x)[0][:1], run_plain(table[1], input=x[:1])[0], atol=1e-6
    )


def test_a_convolution_on_channels_of_very_different_units_is_not_rounded(tmp_path):
    model = nn.Sequential(nn.Conv1d(4, 16, 3), nn.ReLU(), nn.Conv1d(16, 4, 3))
    model[0].weight.data[:, 0] /= 1000
    result = optimize(model, F.pad(torch.randn(32, 3, 20), (0, 0, 1, 0)), tmp_path, skip=ALL_INT8)
    assert [layers(result.report)[name].precision for name in "02"] == ["fp32", "int8"]
    x = torch.randn(4, 4, 20) * torch.tensor([[3000], [1], [1], [1]])
    assert error(model(x), run_plain(result, input=x)[0]) < 0.03


def test_without_data_no_activation_range_is_fixed(tmp_path):
    model = Residual()
    result = optimize(model, None, tmp_path)
    assert result.report.data.synthetic and any("synthetic" in text for text in result.report.warnings)
    assert [layers(result.report)[name].lowering for name in ("stem.0", "block.conv1")] == [
        None,
        "weight-only",
    ]
    x = torch.randn(2, 3, 32, 32) * 200  # far outside anything that the synthetic inputs showed
    assert error(model(x), run_plain(result, x=x)[0]) < 0.03


def test_a_tied_table_is_stored_once_in_int8(tmp_path):
    model = Net(
        lambda m, x: F.linear(m.norm(m.table(x)), m.table.weight),
        table=nn.Embedding(500, 64),
        norm=nn.LayerNorm(64),
    )
    result = optimize(shaken(model), torch.randint(500, (64, 12)), tmp_path, skip=ALL_INT8)
    large = [t for t in onnx.load(result.path / "model.onnx").graph.initializer if np.prod(t.dims) > 1000]
    assert [(list(t.dims), t.data_type) for t in large] == [([500, 64], onnx.TensorProto.INT8)]
    ids = torch.randint(500, (2, 7))
    assert error(model(ids), run_plain(result, x=ids)[0]) < 0.03


def test_a_layer_called_twice_is_stored_once(tmp_path):
    model = Net(lambda m, x: m.fc(torch.tanh(m.fc(x))), fc=nn.Linear(64, 64))
    result = optimize(model, torch.randn(64, 64), tmp_path, skip=ALL_INT8)
    assert sum(np.prod(t.dims) > 1000 for t in onnx.load(result.path / "model.onnx").graph.initializer) == 1
    first, second = (layers(result.report)[name] for name in ("fc", "fc@1"))
    assert 0 < first.error < second.error < 0.05


def sensitive_model():
    """The output is a small difference of two large parts of `fragile`'s output."""
    model = Net(
        lambda m, x: m.last(torch.tanh(50 * torch.sub(*m.fragile(torch.tanh(m.first(x))).chunk(2, -1)))),
        first=nn.Linear(32, 64),
        fragile=nn.Linear(64, 64),
        last=nn.Linear(32, 8),
    )
    with torch.no_grad():
        model.fragile.weight[32:] = model.fragile.weight[:32] + 0.001 * torch.randn(32, 64)
        model.fragile.bias.zero_()
    return model


def test_only_the_layer_that_breaks_the_budget_returns_to_float(tmp_path):
    report = optimize(sensitive_model(), torch.randn(128, 32), tmp_path).report
    assert report.ok and report.outputs[0].error < 0.1
    assert {layer.name: layer.precision for layer in report.layers} == {
        "first": "int8",
        "fragile": "fp32",
        "last": "int8",
    }
    assert "budget" in layers(report)["fragile"].precision_reason


def test_without_the_search_that_model_is_over_budget_and_says_so(tmp_path):
    with pytest.warns(nnexport.DriftWarning, match="max_drift="):
        assert not optimize(sensitive_model(), torch.randn(128, 32), tmp_path, skip=ALL_INT8).report.ok


def test_keep_float_covers_the_layer_that_reads_a_modules_weights_and_warns_of_an_unused_one(tmp_path):
    model, x = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), torch.randn(12, 5, 8)
    model.unused = nn.Linear(2, 2)
    report = optimize(model, x, tmp_path, keep_float=["*.out_proj", "unused"], skip=ALL_INT8).report
    assert [layers(report)[name].precision for name in ("self_attn", "linear2")] == ["fp32", "int8"]
    assert ["unused" in text for text in report.warnings if "keeps nothing" in text] == [True]


def test_keep_float_covers_a_container_and_what_is_fused(tmp_path):
    result = optimize(Residual(), torch.randn(32, 3, 16, 16), tmp_path, keep_float=["stem", "*.bn2"])
    found = layers(result.report)
    assert [found[name].precision for name in ("stem.0", "block.conv1", "block.conv2")] == [
        "fp32",
        "int8",
        "fp32",
    ]
    assert op_types(result).count("QLinearConv") == 1
    assert found["stem.1"].error < 1e-5


def test_a_mistyped_pattern_is_an_error(tmp_path):
    with pytest.raises(nnexport.InputError, match=r"matches no module.*head"):
        optimize(Residual(), None, tmp_path, keep_float="haed")


@pytest.mark.parametrize("activation", [nn.SiLU, nn.Hardswish, nn.Sigmoid])
def test_no_range_is_spent_where_the_next_activation_is_flat(activation, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(4, 8, 3), activation(), nn.Conv2d(8, 8, 1)).eval()
    model[0].bias.data[0] = -200  # a dead channel would make the others' steps twenty times coarser
    x = 4 * torch.randn(48, 4, 12, 12)
    result = optimize(model, x[:40], tmp_path, skip=ALL_INT8)
    assert op_types(result).count("QLinearConv") == 2
    assert error(model(x[40:]), run_plain(result, input=x[40:])[0]) < 0.03
    assert layers(result.report)["0"].local_error < 0.03


@pytest.mark.parametrize("addends", [2, 3])
def test_no_range_is_spent_where_a_sum_is_flattened(addends, tmp_path):
    """One channel of a branch lies far below zero, and no other addend could lift it."""

    def forward(m, x):
        y = F.relu(m.stem(x))
        return m.out(F.relu(m.deep(y) + y if addends == 2 else m.deep(y) + y + m.side(x)))

    model = Net(forward, **{name: nn.Conv2d(8, 8, 1) for name in ("stem", "deep", "side", "out")})
    model.deep.weight.data[0] = -100
    result = optimize(model, torch.randn(48, 8, 8, 8), tmp_path, skip=ALL_INT8)
    assert op_types(result).count("QLinearAdd") == addends - 1
    assert result.report.data.float_branch == 0
    x = torch.randn(8, 8, 8, 8)
    assert error(model(x), run_plain(result, x=x)[0]) < 0.03
    assert layers(result.report)["deep"].error < 0.02  # what is flattened is no error of that layer


def test_an_addend_has_no_range_for_what_the_other_lifts_only_at_other_positions(tmp_path):
    """`deep` is far below zero just where `y` is zero, and `y` is large elsewhere."""

    def forward(m, x):
        y = F.relu(m.stem(x))
        return m.out(F.relu(m.deep(x) + y))

    model = Net(forward, stem=nn.Conv2d(8, 8, 3), deep=nn.Conv2d(8, 8, 3), out=nn.Conv2d(8, 8, 1))
    model.deep.load_state_dict({name: 2 * x for name, x in model.stem.state_dict().items()})
    result = optimize(model, torch.randn(48, 8, 8, 8), tmp_path, skip=ALL_INT8)
    graph = onnx.load(result.path / "model.onnx").graph
    (add,) = (node for node in graph.node if node.op_type == "QLinearAdd")
    zeros = [onnx.numpy_helper.to_array(x) for x in graph.initializer if x.name in add.input[2::3]]
    assert zeros and not np.any(zeros)


def test_an_addend_with_another_reader_keeps_its_range(tmp_path):
    def forward(m, x):
        x = F.relu(m.stem(x))
        deep = m.deep(x)
        return m.out(F.relu(deep + x)), m.side(deep)

    model = Net(forward, **{name: nn.Conv2d(8, 8, 1) for name in ("stem", "deep", "side", "out")})
    model.deep.weight.data[0] = -10
    result = optimize(model, torch.randn(48, 8, 8, 8), tmp_path, skip=ALL_INT8)
    x = torch.randn(8, 8, 8, 8)
    assert error(model(x)[1], run_plain(result, x=x)[1]) < 0.03


def test_a_channel_that_the_samples_hardly_excite_is_not_raised(tmp_path):
    model = nn.Sequential(nn.Conv1d(8, 8, 1), nn.ReLU(), nn.Conv1d(8, 8, 1))
    for layer in model[::2]:
        layer.weight.data, layer.bias.data = torch.eye(8)[..., None], torch.zeros(8)
    x = torch.rand(48, 8, 256) * 2 - 1
    x[:, 0] = -x[:, 0].abs()
    result = optimize(model, x, tmp_path, skip=ALL_INT8)
    x[:, 0, 5] = 0.9  # too few values for the guard to mind
    np.testing.assert_allclose(run_plain(result, input=x)[0][:, 0, 5], 0.9, atol=0.02)


def test_a_mean_that_no_integer_layer_reads_is_not_rounded(tmp_path):
    """One large mean would set the step of all the others."""
    model = Net(lambda m, x: F.leaky_relu(m.conv(x), 0.5).mean((2, 3)).tanh(), conv=nn.Conv2d(8, 8, 1))
    model.conv.bias.data = torch.zeros(8).index_fill(0, torch.tensor(0), 3)
    result = optimize(model, torch.randn(48, 8, 32, 32), tmp_path, skip=ALL_INT8)
    x = torch.randn(8, 8, 32, 32)
    assert error(model(x)[:, 1:], run_plain(result, x=x)[0][:, 1:]) < 0.01
    assert run_plain(result, x=x[:0])[0].shape == (0, 8)


def weight_only(monkeypatch):
    monkeypatch.setattr(linears, "FORMS", (WEIGHT_ONLY,))


def test_the_small_taps_of_a_long_kernel_keep_their_weights(tmp_path, monkeypatch):
    weight_only(monkeypatch)
    model = nn.Sequential(nn.Conv1d(4, 16, 1), nn.Conv1d(16, 16, 65, groups=2, bias=False))
    model[1].weight.data[..., 32] *= 60
    result = optimize(model, torch.randn(32, 4, 80), tmp_path, skip=ALL_INT8)
    assert layers(result.report)["1"].lowering == "weight-only"
    assert layers(result.report)["1"].local_error < 0.008


def test_no_bias_correction_drowns_a_pause_behind_a_norm_across_positions(tmp_path, monkeypatch):
    weight_only(monkeypatch)
    first, last = nn.Conv1d(2, 32, 1, bias=False), nn.Conv1d(32, 8, 3, bias=False)
    model = nn.Sequential(first, nn.GroupNorm(32, 32, affine=False), nn.ReLU(), last)
    sound = torch.randn(36, 2, 32)
    x = torch.cat([sound, -sound, 1e-3 * sound, -1e-3 * sound], 2)
    result = optimize(model, x[:32], tmp_path, skip=ALL_INT8)
    assert layers(result.report)["3"].lowering == "weight-only"
    assert error(model(x[32:])[..., 64:], run_plain(result, input=x[32:])[0][..., 64:]) < 0.02
