import numpy as np
import pytest
import torch

from nnexport.compare.closeness import difference, same

VALUES = np.random.default_rng(0).standard_normal(1000, np.float32)


@pytest.mark.parametrize(
    "hide", [lambda y: y, lambda y: y + 1e3, lambda y: np.append(y, np.float32([-1e9, -np.inf, np.nan]))]
)
def test_neither_an_offset_nor_a_mask_hides_a_difference(hide):
    assert difference(hide(VALUES), hide(VALUES + 0.05)) == pytest.approx(0.05, rel=0.05)
    assert same(hide(VALUES), hide(np.nextafter(VALUES, 9)))


@pytest.mark.parametrize(
    "actual", [{"y": VALUES[1:]}, {"z": VALUES}, {"y": np.where(VALUES > 2, np.nan, VALUES)}]
)
def test_another_shape_name_or_nan_is_never_the_same(actual):
    assert difference({"y": VALUES}, actual) == np.inf


def test_a_list_of_tensors_gives_its_worst():
    ids, floats = torch.arange(4), torch.ones(3, dtype=torch.bfloat16)
    assert difference([floats, ids], [floats, ids.clamp(max=2)]) == 0.25
