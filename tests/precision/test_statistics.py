import numpy as np
import pytest
import torch

from nnexport.precision.statistics import ClippingHistogram, Moments


@pytest.mark.parametrize("width", [3, 256, 600])
@pytest.mark.parametrize("rows_at_once", [7, 256, 1000])
def test_the_streamed_covariance_is_that_of_all_rows(width, rows_at_once):
    random = torch.Generator().manual_seed(0)
    x = 100 + torch.randn(700, width, generator=random).cumsum(1) / 10
    moments = Moments(full=True)
    for rows in x.split(rows_at_once):
        moments.add(rows)
    torch.testing.assert_close(moments.take_covariance(), torch.cov(x.T, correction=0), atol=1e-4, rtol=1e-4)
    assert moments.take_covariance() is None


def test_blocks_of_the_covariance_lie_on_its_diagonal():
    x, moments = torch.randn(400, 900).cumsum(1) / 10, Moments(full=True, block=300)
    for rows in x.split(70):
        moments.add(rows)
    expected = [torch.cov(part.T, correction=0) for part in x.split(300, 1)]
    torch.testing.assert_close(list(moments.take_blocks()), expected, atol=1e-4, rtol=1e-4)


def test_a_rare_outlier_is_clipped_and_a_full_range_is_not():
    bulk = torch.tensor(np.random.default_rng(0).uniform(0, 1, (1, 1, 10_000_000)), dtype=torch.float32)
    ends = []
    for high in (1.0, 20.0):
        histogram, bulk[0, 0, 0] = ClippingHistogram(0, high, (0, np.inf)), high
        histogram.add(bulk)
        ends.append(255 * histogram.qparams(signed=False).scale / high)
    assert ends[0] == pytest.approx(1, abs=0.01) and ends[1] < 0.6


@pytest.mark.parametrize(("tail", "least", "most"), [("exponential", 1.4, 3), ("uniform", 1, 1.2)])
def test_a_range_leaves_room_for_later_peaks_where_they_have_a_long_tail(tail, least, most):
    x = torch.tensor(getattr(np.random.default_rng(0), tail)(size=(24, 16, 20)), dtype=torch.float32)
    histogram = ClippingHistogram(0, 1, (0, np.inf))
    for batch in x.split(5):
        histogram.add(batch)
    assert least < histogram.qparams(signed=False).high / x.max() < most
