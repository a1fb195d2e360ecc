import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from nnexport.compare.metrics import ScoreTally, Tally


def relative_error(reference, result):
    tally = Tally()
    tally.add(reference, result)
    return tally.error


def test_streaming_equals_one_computation():
    a, b = np.random.default_rng(0).standard_normal((2, 6, 50_000))
    tally = Tally()
    for rows in (slice(0, 1), slice(1, 6)):
        tally.add(a[rows], b[rows])
    assert tally.error == pytest.approx(np.linalg.norm(a - b) / np.linalg.norm(a))
    assert tally.cosine == pytest.approx((a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b))
    assert tally.largest == np.abs(a - b).max()


@pytest.mark.parametrize("probabilities", [False, True])
def test_kl_is_torchs(probabilities):
    a, b = torch.randn(2, 3, 5, 4, dtype=torch.float64)
    tally = ScoreTally(1, probabilities)
    tally.add(*((x.softmax(1) if probabilities else x).numpy() for x in (a, b)))
    expected = F.kl_div(b.log_softmax(1), a.softmax(1), reduction="sum") / 12
    assert tally.kl == pytest.approx(float(expected))
    assert tally.agreement == pytest.approx(float((a.argmax(1) == b.argmax(1)).double().mean()))


def test_a_mask_value_hides_no_error():
    for mask in (-np.inf, np.finfo(np.float32).min):
        assert relative_error(np.float32([mask, 1]), np.float32([mask, 2])) == 1


def test_nan_a_wrong_shape_and_a_zero_reference():
    assert math.isnan(relative_error(np.ones(2), np.array([1, np.nan])))
    assert math.isnan(relative_error(np.ones((2, 3)), np.ones((3, 2))))
    assert relative_error(np.zeros(2), np.zeros(2)) == 0
    assert relative_error(np.zeros(2), np.ones(2)) == math.inf
