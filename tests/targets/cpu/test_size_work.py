import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nnexport.drift import baseline
from tests.jobs import error, op_types, optimize, run_plain
from tests.support import Net


def resized_positions(self, x):
    x = self.patches(x)
    return (x + F.interpolate(self.table, x.shape[2:], mode="bicubic")).tanh().mean((2, 3))


def test_a_resized_table_is_stored_and_other_sizes_stay_right(tmp_path, monkeypatch):
    model = Net(
        resized_positions, patches=nn.Conv2d(3, 32, 4, 4), table=nn.Parameter(torch.randn(1, 32, 5, 5))
    )
    stock, export_stock = [], baseline.export_stock
    monkeypatch.setattr(baseline, "export_stock", lambda *x: stock.append(export_stock(*x)) or stock[0])
    result = optimize(model, torch.randn(8, 3, 32, 32), tmp_path, precision="fp32", stock=True)

    assert result.report.inputs[0].shape == ["batch", 3, "height", "width"]
    assert "Resize" not in op_types(result)
    branch, _mean = (x for x in onnx.load(result.path / "model.onnx").graph.node if x.op_type == "If")
    usual = next(x.g for x in branch.attribute if x.name == "then_branch")
    assert [node.op_type for node in usual.node] == ["Constant"]
    for shape in ((3, 3, 32, 32), (1, 3, 48, 32), (2, 3, 16, 64)):
        x = torch.randn(shape)
        np.testing.assert_allclose(run_plain(result, x=x)[0], model(x).detach(), atol=1e-5)
    assert list(stock[0].graph.inputs[0].shape) == [1, 3, 32, 32], "the baseline pays for our dynamic axes"
    assert result.report.speed.speedup == result.report.speed.fp32_ms / result.report.speed.result_ms


POOLS = {
    "mean": (nn.AdaptiveAvgPool2d((2, 3)), "AveragePool"),
    "max": (nn.AdaptiveMaxPool2d((4, None)), "MaxPool"),
    "uneven windows": (nn.AdaptiveAvgPool2d((5, 3)), None),
}


@pytest.mark.parametrize("name", POOLS)
def test_an_adaptive_pool_is_a_plain_one_at_the_samples_size_and_right_at_others(name, tmp_path):
    pool, plain = POOLS[name]
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), pool).eval()
    result = optimize(model, torch.randn(16, 3, 12, 12), tmp_path)
    nodes = onnx.load(result.path / "model.onnx").graph.node
    inner = {node.op_type for outer in nodes for x in outer.attribute for node in x.g.node}
    assert inner & {"AveragePool", "MaxPool"} == {plain} - {None}
    assert result.report.ok and all(layer.status != "unmeasured" for layer in result.report.layers)
    for shape in ((3, 3, 12, 12), (1, 3, 12, 18), (2, 3, 7, 12), (1, 3, 10, 14)):
        x = torch.randn(shape)
        assert error(model(x), *run_plain(result, input=x)) < 0.03
