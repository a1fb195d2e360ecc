"""A result is calibrated and judged at the longest length that it accepts."""

import numpy as np
import pytest
import torch
from torch import nn

import nnexport
from nnexport.loading.data.samples import load_samples
from nnexport.loading.model import load_model
from nnexport.precision import lengths
from nnexport.precision.lengths import LongPart
from tests.jobs import ALL_INT8, error, layers, optimize, run_plain
from tests.support import Net


def encoder(positions):
    torch.manual_seed(0)
    return Net(
        lambda m, x: m.out(m.norm(m.words(x) + m.places(torch.arange(x.shape[1])))),
        words=nn.Embedding(100, 256),
        places=nn.Embedding(positions, 256),
        norm=nn.LayerNorm(256),
        out=nn.Linear(256, 64, bias=False),
    )


def checks(report):
    return {check.name: check.passed for check in report.checks}


@pytest.mark.parametrize("positions", [64, 77])
def test_the_longest_length_is_found_and_checked(positions, tmp_path):
    report = optimize(encoder(positions), torch.randint(100, (64, 12)), tmp_path).report
    assert report.ok and checks(report)[f"sequence of size {positions}"]


def test_each_of_two_sequences_goes_to_its_own_end(tmp_path):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.short, self.long = encoder(16), encoder(128)

        def forward(self, a, b):
            return self.short(a), self.long(b)

    data = {"a": torch.randint(100, (32, 6)), "b": torch.randint(100, (32, 20))}
    report = optimize(Pair(), data, tmp_path, input=["a=batch,a:int64", "b=batch,b:int64"]).report
    assert checks(report)["a of size 16 and b of size 128"]


def test_a_tensor_for_each_pair_of_positions_limits_the_length(tmp_path, monkeypatch):
    def forward(m, x):
        y = m.encoder(x)
        return (y[:, None] * y[:, :, None]).relu().mean(1)

    monkeypatch.setattr(lengths, "_MOST_VALUES", 40 * 40 * 64)
    report = optimize(Net(forward, encoder=encoder(256)), torch.randint(100, (32, 12)), tmp_path).report
    assert "sequence of size 32" in checks(report)


def fragile_when_long():
    """At late positions one feature takes the whole norm, and the layer reads only the others."""
    model = encoder(256)
    model.places.weight.data[16:, 7] = 400
    model.out.weight.data[:, 7] = 0
    return model


def test_late_positions_that_no_sample_reaches_are_within_the_budget(tmp_path):
    model, x = fragile_when_long(), torch.randint(100, (2, 256))
    result = optimize(model, torch.randint(100, (64, 12)), tmp_path)
    assert result.report.ok and layers(result.report)["out"].precision == "int8"
    assert error(model(x)[:, 16:], run_plain(result, x=x)[0][:, 16:]) < 0.1


def test_the_verdict_fails_a_file_that_is_wrong_only_when_long(tmp_path):
    model = Net(
        lambda m, x: m.fc(x) + (m.fc(x) - m.twin(x)) * (torch.arange(x.shape[1]) // 32)[:, None],
        fc=nn.Linear(64, 64),
        twin=nn.Linear(64, 64),
    )
    model.twin.load_state_dict(model.fc.state_dict())
    options = {"shape_range": "x_1=1:8:2000", "keep_float": "twin"}
    with pytest.warns(nnexport.DriftWarning, match="of size 2000"):
        optimize(model, torch.randn(64, 8, 64), tmp_path, skip=[*ALL_INT8, "merge_linears"], **options)
    result = optimize(
        model, torch.randn(64, 8, 64), tmp_path, skip=["tune_speed", "merge_linears"], **options
    )
    x = torch.randn(1, 2000, 64)
    assert result.report.ok and error(model(x), run_plain(result, x=x)[0]) < 0.1


def test_convolutions_get_no_larger_samples(tmp_path):
    report = optimize(nn.Conv1d(4, 8, 3), torch.randn(64, 4, 20), tmp_path, skip=ALL_INT8).report
    assert [name for name in checks(report) if "size" in name] == ["batch of size 3", "sequence of size 15"]


def test_a_long_sample_joins_others_without_their_padding_and_special_tokens():
    class Masked(nn.Module):
        def forward(self, ids, mask):
            return (ids * mask).float()

    ids = torch.tensor([[1, 5, 6, 2, 0, 0], [1, 7, 2, 0, 0, 0], [1, 8, 9, 10, 11, 2]])
    samples, group = (
        load_samples(load_model(Masked()), {"ids": ids, "mask": (ids > 0).long()}),
        [("ids", 1), ("mask", 1)],
    )
    (batch,) = LongPart(samples, [1], sizes=dict.fromkeys(group, 11), pool=[0, 1, 2], sequences=[group])
    np.testing.assert_array_equal(batch["ids"], [[1, 7, 8, 9, 10, 11, 5, 6, 7, 8, 2]])
    assert batch["mask"].all()
