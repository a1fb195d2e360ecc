import numpy as np
import pytest

from nnexport.results.records import Input
from nnexport.runtimes.ranges import measure_ranges, outside_range, unexpected_nan

NORMAL = np.random.default_rng(0).standard_normal((101, 2000), np.float32)
RECORDED = Input(name="x", shape=[], dtype="float32", **measure_ranges({"x": x} for x in NORMAL[1:])["x"])


@pytest.mark.parametrize(
    ("fresh", "warned"),
    [
        (NORMAL[0], False),
        (np.append(NORMAL[0], 9), False),
        (np.append(NORMAL[0], [-np.inf, np.nan]), False),
        (np.zeros(5), False),
        (np.full(5, np.nan), False),
        (3 * NORMAL[0], True),
        (NORMAL[0] + 6, True),
        (NORMAL[0] / 255, True),
        (np.append(NORMAL[0], 1000), True),
        (np.append(3 * NORMAL[0], np.nan), True),
    ],
)
def test_which_inputs_lie_well_outside_the_samples(fresh, warned):
    assert bool(outside_range(RECORDED, fresh)) == warned


def test_a_report_of_the_first_release_has_only_the_largest_value():
    entry = Input(name="x", shape=[], dtype="float32", largest=1.0)
    assert outside_range(entry, np.float32([-3, 3])) and not outside_range(entry, np.float32([-1, 1e-9]))


def test_nan_is_named_unless_the_samples_had_missing_values():
    entry, x = Input(name="x", shape=[2], dtype="float32", largest=1), np.float32([0.5, np.nan])
    assert "holds NaN" in unexpected_nan(entry, x)
    assert unexpected_nan(entry.model_copy(update={"missing_values": True}), x) is None
