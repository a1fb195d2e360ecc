"""A figure's 95% interval, made to hold where a few samples carry most of the error.

Every figure is a ratio of two sums over the samples, such as squared error over squared size. Its upper end
allows for two things: the scatter of the samples that were seen, and samples of a kind that was not seen.
n samples cannot rule out a kind that makes up 3.7/n of the data, so that share is taken to exist, and to be
worse than the worst sample in hand.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

WHOLE = "all values"  # the part that is a whole output
FOLDS = 32  # sums are streamed into this many groups of samples, so memory does not grow with their number
_RISK = 0.025  # that the true figure lies above the upper end
_WORSE, _FEW = 1.5, 8  # an unseen sample is 1.5 + 8/n times as bad as the worst of the n that were seen


class Ratio(NamedTuple):
    """One part of an output. `errors` and `sizes` are sums for each fold."""

    part: str
    errors: np.ndarray
    sizes: np.ndarray
    allowance: float = 1.0  # its limit, in units of the budget


def interval(ratio: Ratio, samples: int, looks: int = 1, least: float = 0.0) -> tuple[float, float, float]:
    """The value, the lower end and the upper end. An unseen sample has an error of at least `least`.

    Each further look at the samples is another chance to pass by luck, so the n-th takes 1/n² of the risk.
    """
    used = (ratio.sizes > 0) | (ratio.errors > 0)
    errors, sizes = ratio.errors[used], ratio.sizes[used]
    counts = np.bincount(np.arange(samples) % FOLDS, minlength=FOLDS)[used].clip(1)
    if not sizes.sum() > 0:
        return (math.inf,) * 3 if errors.any() else (0.0,) * 3
    value, count, risk = float(errors.sum() / sizes.sum()), int(counts.sum()), _RISK / looks**2
    scatter = math.sqrt(np.square(errors - value * sizes).sum() * len(sizes) / max(len(sizes) - 1, 1))
    seen = NormalDist().inv_cdf(1 - risk) * scatter / sizes.sum()
    share = 1 - risk ** (1 / count)

    def unseen(sums: np.ndarray, least: float = 0.0) -> float:
        """An unseen sample's error or size, over the mean size."""
        largest = (sums - sums.sum() * (counts - 1) / count).max()
        return max((_WORSE + _FEW / max(samples, 1)) * largest, least) * count / sizes.sum()

    high = value + math.hypot(seen, share * max(unseen(errors, least) - value, 0))
    diluted = 1 + share * max(unseen(sizes) - 1, 0)  # by large samples with little error
    return value, float(value**2 / high / diluted) if high else 0.0, float(high)
