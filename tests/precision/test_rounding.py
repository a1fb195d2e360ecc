import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nnexport.precision.rounding import Gptq, round_weight


def adjacent(columns):
    return np.arange(columns // 2 * 2).reshape(-1, 2)


def without_vnni(x, weight):
    """uint8 x int8 as older CPUs compute it: each two products are added in 16 bits, with saturation."""
    products = x[:, None, :].astype(np.int64) * weight[None]
    products = np.pad(products, [(0, 0), (0, 0), (0, weight.shape[1] % 2)])
    return np.clip(products[..., ::2] + products[..., 1::2], -32768, 32767).sum(-1)


def correlated(rows, columns, random):
    return (random.standard_normal((rows, 6)) @ random.standard_normal((6, columns))).astype(np.float32) + (
        0.2 * random.standard_normal((rows, columns), np.float32)
    )


def gptq_for(x, reach=np.inf):
    return [Gptq.from_covariance(torch.tensor(np.cov(x.T), dtype=torch.float32), len(x), reach)]


def test_the_model_of_an_older_cpu_does_saturate_on_plain_int8():
    weight = np.array([[127, 127]], np.int8)
    assert without_vnni(np.full((1, 2), 255, np.uint8), weight) != 2 * 127 * 255


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 2**32 - 1), st.integers(2, 150), st.floats(-1, 1), st.booleans())
def test_no_activation_can_saturate(seed, columns, offset, compensated):
    random = np.random.default_rng(seed)
    weight = random.uniform(-1, 1, (7, columns)).astype(np.float32) + np.float32(offset)
    gptq = gptq_for(correlated(300, columns, random)) if compensated else ()
    values, _ = round_weight(weight, adjacent(columns), gptq)
    x = np.vstack([np.full(columns, 255), random.choice([0, 255], (20, columns))]).astype(np.uint8)
    np.testing.assert_array_equal(without_vnni(x, values), x.astype(np.int64) @ values.T)


def test_the_pair_bound_costs_far_less_than_a_bit():
    weight = np.random.default_rng(0).standard_normal((64, 768), np.float32)
    errors = []
    for pairs in (adjacent(0), adjacent(768)):
        values, scale = round_weight(weight, pairs)
        errors.append(np.linalg.norm(values * scale[:, None] - weight))
    assert errors[1] < 1.4 * errors[0]


@pytest.mark.parametrize("smoothed", [False, True])
def test_gptq_lowers_the_error_on_new_inputs(smoothed):
    random = np.random.default_rng(0)
    weight, x = random.standard_normal((32, 200), np.float32), correlated(4000, 200, random)
    smoothing = random.uniform(0.3, 3, 200).astype(np.float32) if smoothed else None
    errors = []
    for gptq in ((), gptq_for(x[:2000])):
        values, scale = round_weight(weight, adjacent(200), gptq, smoothing)
        restored = values * scale[:, None] / (smoothing if smoothed else 1)
        errors.append(np.linalg.norm(x[2000:] @ (restored - weight).T))
    assert errors[1] < 0.5 * errors[0]


def test_a_column_that_hardly_moved_takes_no_more_than_its_reach():
    random = np.random.default_rng(0)
    weight, x = random.standard_normal((32, 200), np.float32), correlated(2000, 200, random)
    x[:, :4] /= 8
    moved = []
    for reach in (np.inf, 1):
        values, scale = round_weight(weight, adjacent(0), gptq_for(x, reach))
        moved.append(np.abs(values - weight / scale[:, None]).max())
    assert moved[1] <= 1.5 < moved[0]


def test_runs_of_columns_are_rounded_each_by_itself():
    random = np.random.default_rng(0)
    weight, x = random.uniform(0, 1, (8, 64)).astype(np.float32), correlated(500, 64, random)
    values, _ = round_weight(np.tile(weight, 2), adjacent(128), gptq_for(x) * 2)
    np.testing.assert_array_equal(values, np.tile(round_weight(weight, adjacent(64), gptq_for(x))[0], 2))


def test_an_all_zero_row_gets_a_usable_scale():
    values, scale = round_weight(np.array([[0, 0], [1, -1]], np.float32), adjacent(2))
    assert values.tolist() == [[0, 0], [127, -127]]
    assert (scale > 0).all() and np.isfinite(scale).all()


def test_a_very_wide_row_cannot_overflow_the_accumulator():
    weight = np.tile(np.float32([1, 0]), (1, 100_000))
    values, _ = round_weight(weight, adjacent(200_000))
    assert 2**29 < values.astype(np.int64).sum() * 255 < 2**31
