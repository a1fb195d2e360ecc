import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.jobs import ALL_INT8, error, layers, op_types, optimize, run_plain
from tests.support import Net


def bottleneck(stride, activation=F.relu):
    """The two branches differ in their inputs' size, and their biases nearly cancel."""

    def forward(m, x):
        x = F.relu(m.stem(x))
        return F.relu(m.expand(activation(m.inner(x))) + m.shortcut(x))

    model = Net(
        forward,
        stem=nn.Conv2d(4, 16, 3),
        inner=nn.Conv2d(16, 8, 3, stride, 1),
        expand=nn.Conv2d(8, 32, 1),
        shortcut=nn.Conv2d(16, 32, 1, stride),
    )
    with torch.no_grad():
        model.inner.weight *= 10
        model.expand.weight /= 10
        for layer, rows in ((model.expand, [0, 1]), (model.shortcut, [1, 2])):
            layer.weight[rows], layer.bias[rows] = 0, 0
    return model


@pytest.mark.parametrize("stride", [1, 2])
def test_a_projection_shortcut_runs_as_one_with_its_branch(stride, tmp_path):
    model = bottleneck(stride)
    model.expand.bias.data[3:] += 30  # rounding either addend would lose the sum
    model.shortcut.bias.data[3:] -= 30
    result = optimize(model, torch.randn(48, 4, 12, 12), tmp_path, skip=ALL_INT8)
    assert op_types(result).count("QLinearConv") == 3 and "QLinearAdd" not in op_types(result)
    assert layers(result.report)["shortcut"].lowering == "static"
    for size in ((12, 12), (11, 15)):
        x = torch.randn(4, 4, *size)
        assert error(model(x), run_plain(result, x=x)[0]) < 0.03
    assert error(model(100 * x), run_plain(result, x=100 * x)[0]) < 0.03  # in the float branch


def test_inputs_with_different_zero_points_stay_apart(tmp_path):
    model = bottleneck(1, F.leaky_relu)
    result = optimize(model, torch.randn(48, 4, 12, 12), tmp_path, skip=ALL_INT8)
    assert op_types(result).count("QLinearConv") == 4
    x = torch.randn(4, 4, 12, 12)
    assert error(model(x), run_plain(result, x=x)[0]) < 0.03
