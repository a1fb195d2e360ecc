"""A file with integer convolutions stays right for samples unlike those that it was calibrated on."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import nnexport
from nnexport.loading.data.samples import load_samples
from nnexport.loading.data.split import split_samples
from nnexport.loading.model import load_model
from nnexport.runtimes.openvino import openvino_obstacle
from nnexport.runtimes.scratch import Scratch
from nnexport.targets.guard import open_range_test
from tests.jobs import ALL_INT8, error, layers, op_types, optimize, run_plain
from tests.support import Net, mostly_slow


def filters():
    """The first layer's first channel answers to a wave that noise of the same size hardly holds."""
    torch.manual_seed(0)
    first, *others = (
        nn.Conv1d(a, b, size, bias=False) for a, b, size in ((1, 16, 256), (16, 16, 3), (16, 4, 3))
    )
    first.weight.data[0, 0] = wave(256) / 24
    return nn.Sequential(first, nn.ReLU(), others[0], nn.ReLU(), others[1]).eval()


def wave(length):
    return torch.sin(torch.arange(length) * 0.7)


def noise(count):
    return 2 * torch.rand(count, 1, 400) - 1


@pytest.fixture(scope="module", params=mostly_slow(["cpu", "tensorrt", "openvino"], ["cpu"]))
def guarded(request, tmp_path_factory):
    if request.param == "openvino" and (obstacle := openvino_obstacle()):
        pytest.skip(obstacle)
    model, folder = filters(), tmp_path_factory.mktemp("guarded")
    return model, optimize(model, noise(64), folder, skip=ALL_INT8, target=request.param)


@pytest.fixture
def unusual():
    spike = noise(1)
    spike[0, 0, 200] = 50
    return torch.cat([30 * noise(1), noise(1) / 300, noise(1) + 1, spike, wave(400)[None, None]])


def test_samples_outside_the_ranges_are_computed_in_float(guarded, unusual):
    """Too large, too small, shifted, with one outlier, and too large only inside the model."""
    model, result = guarded
    for x in unusual.split(1):
        assert error(model(x), run_plain(result, input=x)[0]) < 0.03


def test_a_quiet_half_of_a_sample_is_computed_in_float(guarded):
    (model, result), x = guarded, torch.cat([noise(2), noise(2) / 100], -1)
    for run in (lambda: run_plain(result, input=x)[0], lambda: run_loaded(result, x)):
        assert error(model(x)[..., 400:], run()[..., 400:]) < 0.03


def run_loaded(result, x):
    return nnexport.load(result.path, provider="cpu" if result.report.gpu else None)(x.numpy())["output"]


@pytest.mark.parametrize("seen", [0, 5])
def test_a_speck_on_a_smooth_picture_is_computed_in_float(tmp_path, seen):
    def smooth(count):
        pictures = nn.functional.interpolate(torch.rand(count, 1, 3, 3), 48, mode="bilinear")
        return pictures + 0.01 * torch.randn_like(pictures)

    edges = nn.Conv2d(1, 8, 3, bias=False)
    edges.weight.data -= edges.weight.data.mean((2, 3), True)
    model = nn.Sequential(edges, nn.ReLU(), nn.Conv2d(8, 8, 3), nn.AdaptiveMaxPool2d(1), nn.Flatten())
    samples = smooth(300)
    samples[:seen, 0, 9, 9] = samples[:seen, 0, 9, 9] < 0.5
    result, x = optimize(model, samples, tmp_path, skip=ALL_INT8, max_drift=9, max_kl=9), smooth(8)
    x[:, 0, 20, 21] = x[:, 0, 20, 21] < 0.5
    assert result.report.data.float_branch < 0.1
    in_float = open_range_test(result.path / "model.onnx", Scratch(tmp_path, 1))
    assert all(in_float({"input": row.numpy()}) for row in x.split(1))
    assert error(model(x), run_plain(result, input=x)[0]) < 0.03


def test_one_loud_sample_is_not_the_one_that_is_timed():
    x = noise(30)
    for loud in range(0, 30, 3):
        data = torch.cat([x[:loud], 3 * x[[loud]], x[loud + 1 :]])
        split = split_samples(load_samples(load_model(filters()), data), 1, batched=True, lossy=True)
        assert np.abs(split.served["input"]).max() <= 1


def test_frames_are_held_to_those_of_the_samples(tmp_path):
    """Padding passes, and so does a corner as quiet as the samples' own. One far quieter does not."""

    def pictures(count, corner):
        x = 2 * torch.rand(count, 2, 33, 45) - 1
        x[..., :16, :16] *= corner
        x[..., 30:] = 0
        return x

    result = optimize(nn.Conv2d(2, 8, 3), pictures(64, 0.1), tmp_path, skip=ALL_INT8)
    is_outside = open_range_test(result.path / "model.onnx", Scratch(tmp_path, 1))
    assert [is_outside({"input": pictures(4, x).numpy()}) for x in (1, 0.1, 0.01)] == [False, False, True]
    assert not is_outside({"input": pictures(1, 1)[..., :3, :4].contiguous().numpy()})


def test_each_row_of_a_batch_takes_the_branch_that_it_would_take_alone(guarded, unusual):
    x = torch.cat([noise(2), unusual, noise(1)])
    (together,) = run_plain(guarded[1], input=x)
    for row, y in zip(x, together, strict=True):
        assert error(run_plain(guarded[1], input=row[None])[0][0], y) < 1e-3


def test_ordinary_samples_stay_in_int8_and_the_weights_are_stored_once(guarded):
    _, result = guarded
    assert result.report.data.float_branch == 0
    assert layers(result.report)["2"].lowering == "static" and 0.002 < layers(result.report)["2"].error < 0.05
    stored = [x for x in onnx.load(result.path / "model.onnx").graph.initializer if np.prod(x.dims) >= 4096]
    assert [x.data_type for x in stored] == [onnx.TensorProto.INT8]
    onnx.checker.check_model(result.path / "model.onnx", full_check=True)


def test_the_report_counts_the_samples_that_leave_the_integer_path(tmp_path):
    x = noise(800)
    x[::25] /= 100
    report = optimize(filters(), x, tmp_path, skip=ALL_INT8).report
    assert 0 < report.data.float_branch < 0.15 and layers(report)["0"].lowering == "static"


def test_samples_of_very_different_size_get_no_fixed_range(tmp_path):
    model, x = filters(), noise(64) * torch.logspace(0, 3, 64)[:, None, None]
    result = optimize(model, x, tmp_path, skip=ALL_INT8)
    assert "QLinearConv" not in op_types(result) and "differ" in layers(result.report)["0"].precision_reason
    assert error(model(x[:1]), run_plain(result, input=x[:1])[0]) < 0.03


def test_other_layers_between_convolutions_and_results_whose_rows_are_not_first(tmp_path):
    def forward(m, x):
        steps = m.mix(m.first(x).relu().permute(2, 0, 1)).cumsum(0)
        return m.last(steps.permute(1, 2, 0)), steps

    model = Net(forward, first=nn.Conv1d(4, 16, 3), mix=nn.Linear(16, 16), last=nn.Conv1d(16, 4, 3))
    result = optimize(model, torch.randn(200, 4, 20), tmp_path, skip=ALL_INT8, max_drift=0.2)
    assert op_types(result).count("QLinearConv") == 2
    x = torch.randn(3, 4, 20) * torch.tensor([1, 40, 1])[:, None, None]
    longer = torch.rand(1, 4, 400)  # the running sum outgrows its range
    for batch in (x, longer):
        for expected, actual in zip(model(batch), run_plain(result, x=batch), strict=True):
            assert error(expected, actual) < 0.03


@pytest.mark.parametrize(
    "pooled",
    [lambda y: y.amax(2), lambda y: y.transpose(1, 2).max(1).values, lambda y: y.topk(2).values.sum(2)],
    ids=["amax", "channels last", "topk"],
)
def test_no_peak_clips_before_a_maximum_over_positions(pooled, tmp_path):
    """A short, faint wave lies inside the noise's range, and excites a few positions of one channel."""
    model = Net(lambda m, x: pooled(m.filters(x)), filters=filters()[:3])
    model.filters[2].weight.data[0, 0, 1] = 1
    result = optimize(model, 2 * torch.rand(64, 1, 8000) - 1, tmp_path, skip=ALL_INT8)
    assert op_types(result).count("QLinearConv") == 2 and result.report.data.float_branch < 0.1
    x = 2 * torch.rand(1, 1, 8000) - 1
    x[0, 0, 3000:3256] = wave(256)
    assert error(model(x), run_plain(result, x=x)[0]) < 0.03


@pytest.mark.parametrize("offset", [0, -0.5], ids=["positive inputs", "centred inputs"])
def test_nan_in_an_input_reaches_the_output(offset, tmp_path):
    model = Net(lambda m, x: m.b(m.a(x)).mean(2), a=nn.Conv1d(2, 8, 3), b=nn.Conv1d(8, 8, 3))
    result = optimize(model, torch.rand(64, 2, 100) + offset, tmp_path, skip=ALL_INT8)
    assert op_types(result).count("QLinearConv") == 2
    x = torch.rand(2, 2, 100) + offset
    x[1, 0, 37] = torch.nan
    assert np.isnan(run_plain(result, x=x)[0]).all(1).tolist() == [False, True]
