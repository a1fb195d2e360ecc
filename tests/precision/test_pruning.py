import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nnexport import InputError
from tests.jobs import error, layers, mlp, optimize, run_plain
from tests.support import Net


def reasons(result):
    return {tuple(x.layers): x.reason for x in result.report.passes if x.name == "prune" and x.applied}


def faint(layer, kept):
    """All but the first `kept` inputs of the layer hardly count."""
    with torch.no_grad():
        layer.weight[:, kept:] *= 1e-3
    return layer


def test_the_neurons_that_do_not_count_go_and_the_layers_keep_their_names(tmp_path):
    model, x = (
        nn.Sequential(nn.Linear(64, 256), nn.GELU(), faint(nn.Linear(256, 64), 64)),
        torch.randn(400, 64),
    )
    result = optimize(model, x, tmp_path, prune=True, max_kl="off")
    assert reasons(result) == {("0", "1", "2"): "kept 64 of 256 neurons"}
    assert result.report.ok and any("domain of your samples" in text for text in result.report.warnings)
    fresh = torch.randn(50, 64)
    assert error(model(fresh), run_plain(result, input=fresh)[0]) < 0.04
    assert all(layers(result.report)[name].error < 0.04 for name in "012")
    assert model[0].weight.shape == (256, 64)


@pytest.mark.slow
def test_a_gate_loses_the_same_neurons(tmp_path):
    parts = {"gate": nn.Linear(64, 256), "up": nn.Linear(64, 256), "down": faint(nn.Linear(256, 64), 96)}
    model, x = Net(lambda m, x: m.down(F.silu(m.gate(x)) * m.up(x)), **parts), torch.randn(400, 64)
    result = optimize(model, x, tmp_path, prune=True, precision="fp32", max_kl="off")
    assert list(reasons(result).values()) == ["kept 96 of 256 neurons"]
    assert error(model(x), run_plain(result, x=x)[0]) < 0.01 and layers(result.report)["up"].error < 1e-5


@pytest.mark.slow
def test_a_layer_of_low_rank_is_factored(tmp_path):
    model, x = nn.Linear(384, 384), torch.randn(900, 384)
    model.weight.data = torch.randn(384, 32) @ torch.randn(32, 384) / 100
    result = optimize(model, x, tmp_path, prune=True, precision="fp32", max_kl="off")
    assert list(reasons(result).values()) == ["kept a rank of 32 of 384"]
    assert error(model(x), run_plain(result, input=x)[0]) < 1e-3


@pytest.mark.slow
def test_nothing_goes_where_every_neuron_counts(tmp_path):
    model, x = mlp(128, 64, 64), torch.randn(200, 128)
    result = optimize(model, x, tmp_path, prune=True, precision="fp32", max_kl="off")
    assert not reasons(result) and "Nothing was pruned" in result.report.warnings[0]
    assert error(model(x), run_plain(result, input=x)[0]) < 1e-5
    with pytest.raises(InputError, match="prune=True fits the model to real samples"):
        optimize(model, None, tmp_path, prune=True)
