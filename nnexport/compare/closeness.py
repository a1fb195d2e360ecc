"""Are these outputs the same? Every stage asks here."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnexport.compare.informative import filled, masked

FLOAT_NOISE = 1e-3  # two float32 runs of one model stay below this, whatever the order of their sums
_ULPS = 4
_FEWEST_TO_CENTRE = 8


def same(expected: Any, actual: Any, tolerance: float = FLOAT_NOISE) -> bool:
    return difference(expected, actual) <= tolerance


def difference(expected: Any, actual: Any, noise: float = 0.0, *, centred: bool = True) -> float:
    """Of two arrays or tensors; of two lists or dicts of them, the largest.

    For floats it is the error relative to the standard deviation, so that neither an offset nor a mask of
    -1e9 hides it. For other types it is the share of values that differ. Another shape, or a NaN on one side
    alone, makes it infinite. `noise` is a difference that is known to come from rounding.
    """
    if isinstance(expected, Mapping):
        if not expected.keys() <= actual.keys():
            return math.inf
        expected, actual = list(expected.values()), [actual[name] for name in expected]
    if isinstance(expected, list | tuple):
        if len(expected) != len(actual):
            return math.inf
        pairs = zip(expected, actual, strict=True)
        return max((difference(a, b, noise, centred=centred) for a, b in pairs), default=0.0)
    reference, result = _array(expected), _array(actual)
    if not alike(reference, result):
        return math.inf
    reference, result = reference.ravel(), result.ravel()
    if reference.dtype.kind != "f":
        return int((reference != result).sum()) / max(reference.size, 1)
    live = ~(filled(reference, result) | (np.isnan(reference) & np.isnan(result)))
    error = float(np.square(beyond_noise(reference[live], result[live], noise), dtype=np.float64).sum())
    if not 0 < error < math.inf:
        return math.inf if error else 0.0
    values = reference[live & ~masked(reference)].astype(np.float64)
    if centred and values.size >= _FEWEST_TO_CENTRE and values.std():
        values -= values.mean()
    return math.sqrt(error / size) if (size := float(np.square(values).sum())) else math.inf


def alike(reference: np.ndarray, result: np.ndarray) -> bool:
    """The same shape, but for axes of size 1: a model that ends in squeeze() drops its batch axis then."""
    return reference.squeeze().shape == result.squeeze().shape


@np.errstate(all="ignore")
def beyond_noise(reference: np.ndarray, result: np.ndarray, noise: float) -> np.ndarray:
    """`result - reference`, less what float32 rounding explains."""
    error = np.subtract(result, reference, dtype=np.promote_types(reference.dtype, np.float32))
    slack = np.abs(reference) * np.float32(_ULPS * np.finfo(np.float32).eps) + np.float32(noise)
    error -= np.maximum(np.minimum(error, slack), -slack)
    return error


def _array(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # a tensor of torch's; NumPy has no bfloat16
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.element_size() < 4 else values
    array = np.asarray(values)
    return np.stack([array.real, array.imag]) if array.dtype.kind == "c" else array
