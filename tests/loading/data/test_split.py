import numpy as np
import pytest
import torch
from torch import nn

from nnexport.loading.data.samples import load_samples
from nnexport.loading.data.split import all_held_out, split_samples
from nnexport.loading.model import load_model


def split(data):
    samples = load_samples(load_model(nn.Linear(6, 2)), data)
    return split_samples(samples, 1, batched=True, lossy=True)


def rows(part):
    return [tuple(row) for batch in part for row in batch["input"]]


def test_copies_count_once_and_never_land_on_both_sides():
    found = split(torch.randn(40, 6).repeat(5, 1))
    used = rows(found.calibration) + rows(found.search) + rows(found.held_out)
    assert len(used) == len(set(used)) == found.record(0).distinct == 40 and found.record(0).total == 200
    assert "only 40 of 200 are distinct" in found.warnings[0]
    assert len(all_held_out(found.held_out.samples).held_out) == 40


def test_one_repeated_sample_calibrates_nothing_and_says_that_nothing_is_held_out():
    found = split(torch.randn(1, 6).repeat(100, 1))
    assert not found.calibration and "nothing could be held out" in found.warnings[-1]


@pytest.mark.parametrize("data", [torch.zeros(16, 6), torch.arange(16.0)[:, None].repeat(1, 6)])
def test_constant_samples_are_named(data):
    assert any("16 of 16 samples are constant" in warning for warning in split(data).warnings)


def test_a_few_copies_and_a_blank_sample_are_ordinary():
    data = np.random.default_rng(0).standard_normal((60, 6), np.float32)
    data[0], data[1:3] = 0, data[3:5]
    found = split(data)
    assert found.distinct == 58 and not found.warnings
