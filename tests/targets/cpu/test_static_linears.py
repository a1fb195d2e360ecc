"""A linear layer with a fixed range clips nothing: a row that leaves the range gets a scale of its own."""

import numpy as np
import pytest
import torch
from torch import nn

from nnexport.runtimes.openvino import openvino_obstacle
from tests.jobs import ALL_INT8, error, layers, op_types, optimize, run_plain
from tests.support import Net

RARE = [98, 99]  # no sample holds these tokens


def encoder():
    """One feature takes nearly all of a rare token's norm, and one neuron answers to that feature."""
    torch.manual_seed(0)
    model = Net(
        lambda m, x: m.down(m.up(m.norm(m.words(x))).relu()),
        words=nn.Embedding(100, 256),
        norm=nn.LayerNorm(256),
        up=nn.Linear(256, 64),
        down=nn.Linear(64, 32, bias=False),
    )
    model.words.weight.data[RARE, 7] = torch.tensor([40.0, -40.0])
    model.up.weight.data[3, 7] = 0.3
    return model


def common(*shape):
    return torch.randint(RARE[0], shape)


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    model = encoder()
    result = optimize(model, common(64, 12), tmp_path_factory.mktemp("static"), skip=ALL_INT8)
    assert [layers(result.report)[name].lowering for name in ("up", "down")] == ["static"] * 2
    return model, result


@pytest.mark.parametrize("token", RARE)
def test_a_rare_token_is_not_clipped_at_either_end(shipped, token):
    model, result = shipped
    x = common(3, 5)
    x[1, 2] = token
    assert error(model(x)[1, 2], run_plain(result, x=x)[0][1, 2]) < 0.1


def test_a_rare_token_changes_no_other_row(shipped):
    x = common(3, 5)
    (before,) = run_plain(shipped[1], x=x)
    x[1, 2] = RARE[0]
    (after,) = run_plain(shipped[1], x=x)
    np.testing.assert_array_equal(after[x != RARE[0]], before[x != RARE[0]])
    np.testing.assert_array_equal(after[1, 2], run_plain(shipped[1], x=x[1:2, 2:3])[0][0, 0])


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Hardswish()])
def test_behind_an_activation_the_range_holds_its_floor(activation, tmp_path):
    """Only the upper end is tested there. The samples never take a neuron below zero, and one token does."""
    model = encoder()
    model.activation = activation
    model.up.bias.data.fill_(4)
    model = Net(lambda m, x: m.net.down(m.net.activation(m.net.up(m.net.norm(m.net.words(x))))), net=model)
    model.net.up.weight.data[:32, 7] = 0.33
    result = optimize(model, common(64, 12), tmp_path, skip=ALL_INT8)
    assert layers(result.report)["net.down"].lowering == "static"
    x = torch.tensor([RARE])
    for ours, original in zip(run_plain(result, x=x)[0][0], model(x)[0], strict=True):
        assert error(original, ours) < 0.05


def test_layers_side_by_side_share_their_test_and_copy_no_result(tmp_path):
    def forward(m, x):
        y = m.norm(m.words(x))
        return m.up(y) * m.gate(y)

    parts = encoder()
    model = Net(forward, words=parts.words, norm=parts.norm, up=parts.up, gate=nn.Linear(256, 64, bias=False))
    result = optimize(model, common(64, 12), tmp_path, skip=ALL_INT8)
    assert op_types(result).count("QuantizeLinear") == 1 and "Split" not in op_types(result)
    assert all(0 < layers(result.report)[name].error < 0.03 for name in ("up", "gate"))
    x = torch.tensor([[1, *RARE]])
    for ours, original in zip(run_plain(result, x=x)[0][0], model(x)[0], strict=True):
        assert error(original, ours) < 0.15


def test_nan_passes_through_the_layers(tmp_path):
    model = Net(
        lambda m, x: m.down(m.up(m.norm(m.first(x).tanh())).relu()),
        first=nn.Linear(8, 64),
        norm=nn.LayerNorm(64),
        up=nn.Linear(64, 64),
        down=nn.Linear(64, 32),
    )
    result = optimize(model, torch.randn(64, 8), tmp_path, skip=ALL_INT8, keep_float="first")
    assert layers(result.report)["down"].lowering == "static"
    x = torch.randn(3, 8)
    x[1, 0] = torch.nan
    assert np.isnan(run_plain(result, x=x)[0]).all(1).tolist() == [False, True, False]


@pytest.mark.parametrize("option", ["min_runtime=1.18", "target=tensorrt", "target=openvino"])
def test_a_file_that_cannot_test_its_rows_has_no_fixed_range(option, tmp_path):
    if "openvino" in option and (obstacle := openvino_obstacle()):
        pytest.skip(obstacle)
    model, x = encoder(), torch.tensor([RARE])
    result = optimize(model, common(64, 12), tmp_path, skip=ALL_INT8, **dict([option.split("=")]))
    assert layers(result.report)["up"].lowering == "dynamic" and result.report.ok
    assert error(model(x), run_plain(result, x=x)[0]) < 0.1
