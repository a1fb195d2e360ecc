import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from nnexport.drift.metrics import ScoreTally, Tally, relative_error
from nnexport.drift.outputs import Scores, compare_outputs
from nnexport.precision.budget import Budget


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


@pytest.mark.parametrize(
    ("reference", "result", "problem"),
    [
        (np.ones((1, 2)), np.array([[1, np.nan]]), "NaN"),
        (np.ones((1, 2)), np.full((1, 2), 1.2), "--max-drift"),
        (np.full((1, 2), 50.0), np.array([[50.0, 51.0]]), "--max-kl"),
        (np.ones((0, 2)), np.ones((0, 2)), "No output could be compared"),
    ],
)
def test_what_breaks_the_budget(reference, result, problem):
    outputs = compare_outputs(lambda _: {"y": result}, [({}, {"y": reference})], {"y": Scores("", 1)})
    (found,) = Budget(0.1, 0.02, {}).problems(outputs)
    assert problem in found


def test_integer_outputs_are_judged_by_the_share_that_differs():
    cases = [({}, {"y": np.array([1000, 1001, 1002, 1003])})]
    outputs = compare_outputs(lambda _: {"y": np.array([1000, 1001, 1002, 1002])}, cases, {"y": Scores("")})
    assert outputs[0].mismatch == 0.25
    assert list(Budget(0.1, 0.02, {}).problems(outputs))
