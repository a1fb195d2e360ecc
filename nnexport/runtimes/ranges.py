"""The range of each float input in the samples, and a warning for inputs that lie well outside it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from nnexport.results.records import Input
from nnexport.tensors import Batch

_MARGIN = 0.25  # of the range's width, on either side
_STRAY = 0.01  # this share of an input may lie beyond the margin, as outliers do
_FAR = 10


def measure_ranges(samples: Iterable[Batch]) -> dict[str, dict[str, Any]]:
    """For each float input, the fields of its `Input` that describe its values."""
    ends = defaultdict(list)
    for sample in samples:
        for name, x in sample.items():
            if x.dtype.kind == "f" and (values := x[np.isfinite(x)]).size:
                ends[name].append((float(values.min()), float(values.max())))
    peaks = {name: np.abs(found).max(1).tolist() for name, found in ends.items()}
    return {
        name: {
            "low": min(low for low, _ in found),
            "high": max(high for _, high in found),
            "largest": max(peaks[name]),
            "quietest": min(peaks[name]),
        }
        for name, found in ends.items()
    }


def outside_range(entry: Input, x: np.ndarray) -> str | None:
    """A warning, if `x` is unlike the samples. The first release stored `largest` alone."""
    if entry.largest is None or not x.size:
        return None
    low = -entry.largest if entry.low is None else entry.low
    high = entry.largest if entry.high is None else entry.high
    least, most, margin = float(x.min()), float(x.max()), _MARGIN * (high - low)
    if not np.isfinite(least + most):  # a mask, or missing values
        return outside_range(entry, finite) if (finite := x[np.isfinite(x)]).size < x.size else None
    peak = max(-least, most)
    if low - margin <= least and most <= high + margin:
        if not 0 < _FAR * peak < (entry.quietest or 0):
            return None
    elif peak <= _FAR * entry.largest and np.mean((x < low - margin) | (x > high + margin)) <= _STRAY:
        return None
    return (
        f"{entry.name} holds values from {least:.3g} to {most:.3g}, well outside the scale of the samples "
        f"({low:.3g} to {high:.3g}) that the result was calibrated and measured on, so the outputs may be "
        "wrong. Scale it as they were, or optimize again with samples like it."
    )


def unexpected_nan(entry: Input, x: np.ndarray) -> str | None:
    if entry.missing_values or x.dtype.kind != "f" or not np.isnan(x.max(initial=0)):
        return None
    return f"{entry.name} holds NaN, as no sample did. Integer kernels can turn it into a plausible answer."
