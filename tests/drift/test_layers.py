import shutil
from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import nnexport
from nnexport.jobs.remeasure import drift
from nnexport.report.advice import worst_layers
from tests.jobs import ALL_INT8, Residual, error, layers, mlp, op_types, optimize, run_plain


@pytest.fixture(scope="module")
def residual(tmp_path_factory):
    torch.manual_seed(0)
    model = Residual()
    return model, optimize(model, torch.randn(48, 3, 16, 16), tmp_path_factory.mktemp("drift"), skip=ALL_INT8)


def damage(folder, prefix, change):
    """Change the largest weight of the nodes named after a layer, in the shipped file."""
    model = onnx.load(folder / "model.onnx")
    used = {name for node in model.graph.node if node.name.startswith(prefix + "/") for name in node.input}
    tensor = max((t for t in model.graph.initializer if t.name in used), key=lambda t: np.prod(t.dims))
    tensor.CopyFrom(onnx.numpy_helper.from_array(change(onnx.numpy_helper.to_array(tensor)), tensor.name))
    onnx.save(model, folder / "model.onnx")


def test_every_call_is_listed_in_order(residual):
    result, watched, ran = residual[1], Residual(), []
    for name, module in list(watched.named_modules())[1:]:
        module.register_forward_hook(lambda *_, name=name: ran.append(name))
    watched(torch.randn(1, 3, 16, 16))
    assert [layer.name for layer in result.report.layers] == ran
    assert {"block.relu", "block.relu@1"} <= set(layers(result.report))


def test_each_layer_is_measured_or_absorbed_into_one_that_is(residual):
    found = layers(residual[1].report)
    absorbed = {label: layer.into for label, layer in found.items() if layer.status != "measured"}
    assert absorbed == {"stem.0": "stem.1", "block.conv1": "block.bn1", "block.conv2": "block.bn2"}
    for label in ("stem.1", "block.bn1", "block.bn2", "head"):
        assert 1e-4 < found[label].local_error < 0.04 and found[label].error < 0.05
    assert found["stem.2"].local_error == found["stem"].local_error == 0  # both return another's tensor
    assert found["block.bn2"].error > found["block.bn2"].local_error


def test_fp32_layers_show_no_drift(tmp_path):
    report = optimize(Residual(), torch.randn(4, 3, 16, 16), tmp_path, precision="fp32").report
    assert max(max(x.error, x.local_error) for x in report.layers if x.status == "measured") < 1e-5


@pytest.mark.parametrize(
    ("node", "blamed"), [("stem.0", "stem.1"), ("block.conv2", "block.bn2"), ("head", "head")]
)
def test_a_damaged_layer_is_the_one_blamed(residual, tmp_path, node, blamed):
    model, result = residual
    folder = shutil.copytree(result.path, tmp_path / "copy")
    damage(folder, node, np.negative)
    report = drift(model, folder, data=torch.randn(4, 3, 16, 16), threads=1)
    first, second = worst_layers(report, 2)
    assert not report.ok and first.name == blamed
    assert first.local_error > 0.2 and second.local_error < 0.1
    assert first.histogram and first.channel_error


def test_figures_equal_an_independent_computation(tmp_path):
    model, x = mlp(8, 16, 16, 4), torch.randn(6, 8)
    result = optimize(model, x, tmp_path, precision="fp32")
    damage(result.path, "2", lambda weight: weight * 1.5)
    found = layers(drift(model, result.path, data=x, threads=1))

    changed = nn.Sequential(*mlp(8, 16, 16, 4))
    changed.load_state_dict(model.state_dict() | {"2.weight": model[2].weight * 1.5})
    for n in range(5):
        expected = error(model[: n + 1](x), changed[: n + 1](x).detach().numpy())
        assert found[str(n)].error == pytest.approx(expected, abs=1e-5)
        assert found[str(n)].local_error == pytest.approx(expected if n == 2 else 0, abs=1e-5)


def test_the_assertion_for_test_suites(residual, tmp_path):
    model, result = residual
    x = torch.randn(200, 3, 16, 16)
    assert nnexport.assert_within_budget(model, result.path, x).outputs[0].error < 0.05
    folder = shutil.copytree(result.path, tmp_path / "copy")
    damage(folder, "head", np.negative)
    with pytest.raises(AssertionError, match="Most local error: head"):
        nnexport.assert_within_budget(model, folder, x)


def test_a_file_without_its_layer_map_still_has_its_outputs_measured(residual, tmp_path):
    model, result = residual
    folder = shutil.copytree(result.path, tmp_path / "copy")
    proto = onnx.load(folder / "model.onnx")
    del proto.metadata_props[:]
    onnx.save(proto, folder / "model.onnx")
    report = drift(model, folder, data=torch.randn(2, 3, 16, 16), threads=1)
    assert report.ok and {layer.status for layer in report.layers} == {"unmeasured"}


def test_another_model_is_refused(residual):
    other = nn.Sequential(nn.Conv2d(3, 2, 1), nn.AdaptiveMaxPool2d(1, return_indices=True))
    with pytest.raises(nnexport.InputError):
        drift(other, residual[1].path, data=torch.randn(2, 3, 16, 16))


class Moving(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.act, self.pool = nn.Conv2d(3, 16, 3), nn.SiLU(), nn.MaxPool2d(2)
        self.second, self.flatten, self.tanh = nn.Conv2d(16, 8, 3), nn.Flatten(), nn.Tanh()

    def forward(self, x):
        a, b = self.pool(self.act(self.first(x))).chunk(2, 1)
        return self.tanh(self.flatten(self.second(torch.cat([b, a + b], 1))))


def test_rounding_is_charged_to_the_layer_that_asked_for_it(tmp_path):
    model, x = Moving(), torch.randn(64, 3, 10, 10)
    result = optimize(model, x, tmp_path, skip=ALL_INT8)
    found = {name: layer.local_error for name, layer in layers(result.report).items()}
    assert found["flatten"] == found["pool"] == 0 and found["tanh"] < 1e-6 and found["act"] > 1e-3
    counts = Counter(op_types(result))  # it leaves int8 only for SiLU's kernel, and at the end
    assert (counts["QuickGelu"], counts["QuantizeLinear"], counts["DequantizeLinear"]) == (1, 2, 2)
    assert error(model(x), *run_plain(result, x=x)) < 0.05

    kept = layers(optimize(model, x, tmp_path, skip=ALL_INT8, keep_float="act").report)
    assert kept["act"].local_error < 1e-6 and (kept["act"].precision, kept["first"].precision) == (
        "fp32",
        "int8",
    )
