import numpy as np
import pytest
import torch
from torch import nn

from nnexport.precision.pixels import Levels
from tests.jobs import ALL_INT8, error, op_types, optimize, run_plain

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NORMALIZATIONS = {"imagenet": IMAGENET, "halves": ((0.5,) * 3,) * 2, "unit": ((0,) * 3, (1,) * 3)}


def pictures(count, normalization=IMAGENET, size=(20, 20)):
    """Nearly flat, each at a brightness of its own, with one black and one white pixel."""
    pixels = torch.randint(2, 254, (count, 1, 1, 1)) + torch.randint(-2, 3, (count, 3, *size))
    pixels[..., 0, :2] = torch.tensor([0, 255])
    mean, std = (torch.tensor(x)[:, None, None] for x in normalization)
    return (pixels / 255 - mean) / std


def edge_detector(stride, padding, limit):
    """It sees steps of one level, which another rounding would blur. The clip hides the black and white."""
    first = nn.Conv2d(3, 8, 3, stride, padding, bias=False)
    first.weight.data -= first.weight.data.mean((2, 3), keepdim=True)
    return nn.Sequential(first, nn.Hardtanh(-limit, limit))


def levels_of(x):
    levels = Levels()
    for batch in x.split(8):
        levels.add(batch)
    return levels.pixels()


def test_only_a_full_8_bit_grid_is_recognized():
    x = pictures(64)
    np.testing.assert_allclose(levels_of(x).zeros, 255 * np.array(IMAGENET[0]), atol=1e-3)
    assert levels_of(x + 1e-3 * torch.randn_like(x)) is None
    assert levels_of(x.clamp(max=2)) is None  # a later picture could be brighter
    assert levels_of(x + 5) is None  # no integer could stand for the padding
    assert levels_of((x > 0).float()) is None


@pytest.mark.parametrize(
    ("name", "stride", "padding"),
    [("imagenet", 2, 1), ("imagenet", 1, 1), ("imagenet", 1, 0), ("halves", 2, 1), ("unit", 1, 1)],
)
def test_an_8_bit_picture_loses_nothing_by_being_rounded_again(name, stride, padding, tmp_path):
    normalization = NORMALIZATIONS[name]
    model = edge_detector(stride, padding, limit=0.005 / normalization[1][0])
    result = optimize(model, pictures(128, normalization), tmp_path, skip=ALL_INT8)
    assert "QLinearConv" in op_types(result) and result.report.data.float_branch == 0
    for size in ((20, 20), (21, 27)):
        x = pictures(8, normalization, size)
        expected, actual = model(x)[..., 2:-1, 2:-1], run_plain(result, input=x)[0][..., 2:-1, 2:-1]
        assert error(expected, actual) < 0.1


@pytest.mark.parametrize("stride", [1, 2])
def test_each_channel_is_padded_with_its_own_zero_and_tested_against_its_own_ends(stride, tmp_path):
    model = nn.Conv2d(3, 8, 7, stride, 3)
    result = optimize(model, pictures(128), tmp_path, skip=ALL_INT8)
    x = pictures(8, size=(5, 6))
    assert error(model(x), run_plain(result, input=x)[0]) < 0.03
    x[:, 0, 2:] = 2.6  # beyond the first channel's white, and within that of the last
    assert error(model(x), run_plain(result, input=x)[0]) < 0.03
    x[0, 1, 2, 3] = torch.nan
    assert np.isnan(run_plain(result, input=x)[0][0]).any()
