"""The job as users run it, with nothing skipped, on models that are large enough to gain from int8."""

from functools import partial

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from torch import nn

from nnexport.report import wording
from nnexport.runtimes import scratch
from tests.jobs import Block, error, layers, mlp, op_types, optimize, run_plain
from tests.support import shaken


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Tests time nothing. These are the times of the more exact model and of the other, in each timing."""
    times = [(2, 1)]
    monkeypatch.setattr(scratch, "undisturbed", lambda *_, **__: times.pop(0) if times[1:] else times[0])
    return times


def convolutions(width=64):
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)
    return shaken(nn.Sequential(nn.Conv2d(8, width, 3), nn.ReLU(), Block(width), Block(width), *head))


def transformer(width=256):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True, norm_first=True)
    return nn.Sequential(nn.Linear(16, width), layer).eval()


def lowerings(report):
    return {layer.name: layer.lowering for layer in report.layers if layer.lowering}


MODELS = {"convolutions": (convolutions, (8, 20, 20)), "transformer": (transformer, (48, 16))}


@pytest.mark.parametrize("name", MODELS)
def test_the_same_bytes_on_a_busy_machine_and_without_timing(name, tmp_path, clock):
    make, shape = MODELS[name]
    model, data, x = make(), torch.randn(48, *shape), torch.randn(4, *shape)
    result = optimize(model, data, tmp_path, skip=[], task="classify")
    assert result.report.ok and result.report.arithmetic.int8 > 0.85
    assert error(model(x), *run_plain(result, input=x)) < 0.05
    idle = (result.path / "model.onnx").read_bytes()

    clock[:] = [(2, 9), (2, 3), (2, 1)]  # other work hits the int8 model twice in a row
    for skip in ([], ["tune_speed"]):
        again = optimize(model, data, tmp_path, skip=skip, task="classify")
        assert (again.path / "model.onnx").read_bytes() == idle


def test_int8_that_is_clearly_slower_here_gives_way_and_the_summary_names_the_flag(tmp_path, clock):
    clock[:] = [(1, 1.3)]
    result = optimize(convolutions(), torch.randn(32, 8, 20, 20), tmp_path, skip=[], task="classify")
    report = result.report
    assert report.ok and set(lowerings(report).values()) == {"weight-only"}
    assert "QLinearConv" not in op_types(result) and report.suggestion is None
    assert any("1.30x slower" in text and 'skip=["tune_speed"]' in text for text in report.warnings)
    assert wording.arithmetic(report) == ["0% of the arithmetic is int8; 100% is float: int8 was slower here"]


def test_small_layers_compute_in_float_and_nothing_blames_the_cpu(tmp_path):
    report = optimize(convolutions(8), torch.randn(32, 8, 8, 8), tmp_path, skip=[], stock=True).report
    assert set(lowerings(report).values()) == {"weight-only"}
    assert wording.arithmetic(report) == ["0% of the arithmetic is int8; 100% is in layers too small to gain"]
    assert not any("CPU" in text for text in (*report.warnings, layers(report)["0"].precision_reason))


def test_the_plan_is_for_the_median_sample_and_not_the_first(tmp_path):
    model = mlp(256, 1024, 256)
    for lengths, form in (([1] * 12 + [64] * 20, "dynamic"), ([64] * 12 + [1] * 20, "blockwise")):
        data = [torch.randn(1, length, 256) for length in lengths]
        report = optimize(model, data, tmp_path, skip=[], stock=True).report
        assert report.speed.shapes == {"input": [1, lengths[-1], 256]}
        assert set(lowerings(report).values()) == {form}


def test_a_form_that_gains_on_one_row_must_not_lose_on_a_batch(tmp_path):
    report = optimize(mlp(128, 128, 128), torch.randn(32, 128), tmp_path, skip=[]).report
    assert set(lowerings(report).values()) == {"weight-only"}


def test_a_cheap_convolution_between_float_ones_does_not_pay_for_its_borders(tmp_path):
    def chain():
        sizes = (3, 3, 1, 3, 1, 3)
        return nn.Sequential(*(x for n in sizes for x in (nn.Conv2d(128, 128, n, padding=n // 2), nn.ReLU())))

    data, job = (
        torch.randn(16, 128, 12, 12),
        partial(optimize, folder=tmp_path, skip=["fit_budget"], max_drift=9),
    )
    assert lowerings(job(chain(), data).report)["8"] == "static"
    alone = lowerings(job(chain(), data, keep_float=["6", "10"]).report)
    assert (alone["4"], alone["8"]) == ("static", "weight-only")


def test_onnx_runtime_leaves_a_float_layer_between_int8_ones_in_float(tmp_path):
    """By itself, it would round that weight with one scale, which leaves nothing of the small channels."""
    model = nn.Sequential(*(x for _ in range(3) for x in (nn.Conv2d(8, 8, 3), nn.ReLU()))).eval()
    model[2].weight.data[0] *= 300
    model[2].bias.data[0] = -1e5  # that channel is dead, so it sets no range
    result = optimize(model, torch.randn(48, 8, 12, 12), tmp_path, keep_float="2", max_drift=10, max_kl="off")
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "loaded.onnx"), 3
    ort.InferenceSession(result.path / "model.onnx", options)
    loaded = [node.op_type for node in onnx.load(tmp_path / "loaded.onnx").graph.node]
    assert loaded.count("QLinearConv") == op_types(result).count("QLinearConv") == 2
    x = torch.randn(4, 8, 12, 12)
    assert error(model(x), *run_plain(result, input=x)) < 0.05


def test_a_wider_budget_buys_what_the_summary_says(tmp_path):
    model, data = mlp(256, 1024, 1024, 256), list(torch.randn(24, 16, 256))
    tight = optimize(model, data, tmp_path, skip=[], task="regress", max_drift=0.012).report
    assert tight.suggestion.cause == "budget" and tight.arithmetic.budget > 0.5
    assert "to hold the budget" in wording.arithmetic(tight)[0]
    flag, limit = tight.suggestion.flags
    assert flag == "--max-drift" and f"max_drift={limit}, a wider budget" in wording.faster(tight)[0]
    wide = optimize(model, data, tmp_path, skip=[], task="regress", max_drift=float(limit)).report
    assert wide.ok and wide.arithmetic.int8 > tight.arithmetic.int8 + 0.3


def test_a_mix_that_a_few_samples_misjudge_is_not_blamed_on_the_budget(tmp_path):
    torch.manual_seed(0)
    model = mlp(256, 1024, 1024, 4)
    torch.manual_seed(3)  # the search's five samples drift more than the rest
    data = list(torch.randn(400, 2, 256))
    job = partial(optimize, model, folder=tmp_path, skip=[], task="regress", max_drift=0.022)
    few = job(data[:24]).report
    assert few.suggestion.cause == "samples" and "for lack of samples" in wording.arithmetic(few)[0]
    many = job(data[: few.suggestion.samples]).report
    assert many.ok and many.arithmetic.int8 > few.arithmetic.int8 + 0.1


def test_without_samples_the_summary_says_what_they_would_buy(tmp_path):
    report = optimize(convolutions(), torch.randn(4, 8, 20, 20), tmp_path, skip=[]).report
    assert report.arithmetic.int8 == 0 and report.arithmetic.samples > 0.9
    assert report.suggestion.cause == "samples" and np.isclose(report.suggestion.speedup, 2.4, rtol=0.4)
    assert wording.faster(report)[0].endswith("as fast with 100 real samples")


def test_the_samples_that_the_summary_asks_for_settle_the_doubt(tmp_path):
    model, data = mlp(256, 1024, 4), torch.randn(4000, 256)
    job = partial(optimize, model, folder=tmp_path, skip=[], task="classify", max_loss=2.5)
    hopeless = job(data[:100]).report.suggestion
    assert hopeless.cause == "samples" and hopeless.at_most
    doubtful = job(data[: hopeless.samples]).report
    assert doubtful.arithmetic.int8 == 0 and doubtful.suggestion.cause == "samples"
    assert job(data[: doubtful.suggestion.samples]).report.arithmetic.int8 > 0.9
