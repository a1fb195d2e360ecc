"""The error of each part of an output: its channels, its quiet samples, its real tokens, its rare values.

One norm over a whole output sees only the largest values. Sums are streamed into a few folds of samples, and
leaving out one fold after another (the jackknife) gives each figure its interval.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnexport.report.wording import WHOLE

FOLDS = 16
# Student's t for a 95% interval, by the number of folds less two.
_T = (12.7, 4.3, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.2, 2.18, 2.16, 2.14, 2.13)
_SMALLER = 4  # a channel or a sample counts as small if the usual one is this many times as large
_FEWEST_VALUES = 4  # with fewer, there is no spread to speak of
_CONSTANT = 1e-12  # a variance below this share of the mean square is rounding
_SPARSE = 0.1  # a channel that is nonzero more rarely, as after a ReLU, is judged with the others
_FEW_PROBABILITIES = 8
_VAGUE = 2.5  # one of many parts is passed over if its interval spans more than this factor each way
_SAMPLE_VALUES, _MOST_SAMPLES, _QUIETEST = 8, 4096, 1e-4
_MOST_CLASSES, _RARE = 256, 0.2


class Estimate(NamedTuple):
    """`allowance` times the budget is its limit. The worst of many parts is high by chance, and `picked`."""

    part: str
    value: float
    low: float
    high: float
    allowance: float = 1.0
    picked: bool = False


def leave_one_out(sums: np.ndarray, used: np.ndarray) -> np.ndarray:
    """From sums by fold along axis 0: their total, and then the total without each fold that was `used`."""
    total = sums.sum(0, keepdims=True)
    return np.concatenate([total, total - sums[used]])


@np.errstate(all="ignore")
def intervals(figures: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The value, and the ends of its 95% interval, from figures computed on `leave_one_out`."""
    value, folds = figures[0], len(figures) - 1
    if folds < 2:
        return value, np.zeros_like(value), np.where(value == 0, 0, np.inf)
    relative = np.sqrt((folds - 1) * figures[1:].var(0)) / value
    factor = np.where(value == 0, 1, np.exp(_T[folds - 2] * np.nan_to_num(relative, nan=np.inf)))
    return value, np.nan_to_num(value / factor, posinf=np.inf), value * factor


def estimate(part: str, figures: np.ndarray, allowance: float = 1.0, picked: bool = False) -> Estimate:
    value, low, high = map(float, intervals(figures))
    return Estimate(part, value, low, high, allowance, picked)


@np.errstate(all="ignore")
def ratio(error: np.ndarray, size: np.ndarray) -> np.ndarray:
    return np.where(error <= 0, 0, np.sqrt(error / size))


def worst(found: Sequence[Estimate], limit: float) -> list[Estimate]:
    """The one that spends most of its limit, among those that enough samples show."""
    shown = [x for x in found if x.high <= _VAGUE * x.value or not x.low <= x.allowance * limit]
    return sorted(shown, key=lambda x: x.value / x.allowance)[-1:]


class Spread:
    """Errors and the reference's moments, for each channel along each of `axes`. Axis 0 counts samples."""

    def __init__(self, axes: Sequence[int], names: Sequence[int]) -> None:
        self.axes, self.names = axes or [0], names  # `names` are the axes' numbers in the output itself
        self.sums: dict[int, np.ndarray] = {}  # (fold, kind of sum, channel)

    def add(self, folds: np.ndarray, reference: np.ndarray, error: np.ndarray, where: np.ndarray) -> None:
        if not where.any():
            return
        if not where.all():
            reference, error = np.where(where, reference, 0), np.where(where, error, 0)
        factors = [(where,), (reference,), (reference, reference), (error, error)]
        if self.axes != [0]:
            factors += [(reference != 0,), ((reference < 0) | (reference > 1),)]
        for axis in self.axes:
            sums = np.stack([_summed(each, axis).reshape(len(folds), -1) for each in factors], 1)
            np.add.at(self.sums.setdefault(axis, np.zeros((FOLDS, *sums.shape[1:]))), folds, sums)

    def _totals(self, axis: int) -> np.ndarray:
        """(kind of sum, total or fold left out, channel)"""
        return leave_one_out(self.sums[axis], np.asarray(self.sums[axis][:, 0].any(1))).swapaxes(0, 1)

    def against_size(self) -> np.ndarray:
        _, _, squares, error, *_ = self._totals(self.axes[0]).sum(2)
        return ratio(error, squares)

    def against_spread(self, by_channel: bool, floor: float = 0.0) -> np.ndarray:
        """`floor` is the least variance that a value is taken to have."""
        count, _, _, error, *_ = self._totals(self.axes[0]).sum(2)
        return ratio(error, np.maximum(self._variation(by_channel), floor * count))

    def variance(self) -> float:
        return float(self._variation(True)[0] / self.sums[self.axes[0]][:, 0].sum()) if self.sums else 0.0

    def _variation(self, by_channel: bool) -> np.ndarray:
        """Squares around each channel's mean; where the samples show no such spread, around one mean or 0."""
        count, total, squares, *_ = self._totals(self.axes[0]).sum(2)
        choices = [_centred(count, total, squares)] if count[0] >= _FEWEST_VALUES else []
        for each in map(self._totals, self.axes if by_channel else ()):
            if each[0, 0].max() >= _FEWEST_VALUES:
                choices.append(_centred(*each[:3]).sum(1))
        return min((x for x in choices if x[0] > _CONSTANT * squares[0]), key=lambda x: x[0], default=squares)

    def channels(self, limit: float) -> Iterator[Estimate]:
        """Each channel alone, and small channels of one scale together."""
        for axis in filter(None, self.axes):
            count, total, squares, error, nonzero, unlike = self._totals(axis)
            variation = _centred(count, total, squares)
            judged = (count[0] >= _FEWEST_VALUES) & (variation[0] > _CONSTANT * squares[0])
            if not judged.any():
                continue
            variance = np.where(judged, variation[0], 1) / np.maximum(count[0], 1)
            scale = np.floor(np.log(variance[judged].mean() / variance) / math.log(_SMALLER**2)).clip(0)
            groups = {}
            if (probabilities := judged & (unlike[0] == 0)).sum() > _FEW_PROBABILITIES:
                if _SMALLER**2 * variance[probabilities].mean() < variance[judged].mean():
                    groups["from 0 to 1"] = probabilities
                judged &= ~probabilities  # a probability near 0 may be off by any factor
            judged &= nonzero[0] > _SPARSE * count[0]
            for step in np.unique(scale[judged & (scale > 0)]):
                groups[f"over {_SMALLER**step:.0f} times smaller"] = judged & (scale == step)
            found = [
                estimate(
                    f"the channels {name} on axis {self.names[axis]}",
                    ratio(error[:, members].sum(1), variation[:, members].sum(1)),
                    _allowance(len(members) / members.sum(), small=True),
                    picked=True,
                )
                for name, members in groups.items()
                if members.sum() > 1
            ]
            value, low, high = intervals(ratio(error, variation))
            for n in np.flatnonzero(judged):
                allowance = _allowance(len(judged), small=scale[n] > 0)
                name = f"channel {n} of axis {self.names[axis]}"
                found.append(Estimate(name, value[n], low[n], high[n], allowance, picked=True))
            yield from worst(found, limit)


def _summed(factors: Sequence[np.ndarray], axis: int) -> np.ndarray:
    """Their product, for each sample and each place along `axis`."""
    axes = list(range(factors[0].ndim))
    return np.einsum(*(x for each in factors for x in (each, axes)), sorted({0, axis}), dtype=np.float64)


@np.errstate(all="ignore")
def _centred(count: np.ndarray, total: np.ndarray, squares: np.ndarray) -> np.ndarray:
    return np.where(count > 1, (squares - total**2 / count).clip(0) * count / (count - 1), 0)


def _allowance(parts: float, small: bool) -> float:
    """One of a thousand features matters less than one of four, and the worst of them is high by chance."""
    return max(1.0, math.log2(parts) / (5 if small else 3))


class Loudness:
    """The error and the variance of each of the first samples."""

    def __init__(self) -> None:
        self.samples: list[tuple[float, float]] = []
        self.inner = np.zeros(
            (FOLDS, 2)
        )  # by fold: the variance of the error, and of the values, in a sample
        self.count = 0
        self.probabilities = True  # then a sample in which all are near 0 is not quiet, but a clear no

    def add(self, reference: np.ndarray, error: np.ndarray, where: np.ndarray) -> None:
        self.probabilities &= not (where & ((reference < 0) | (reference > 1))).any()
        for n in range(min(len(reference), _MOST_SAMPLES - self.count)):
            values, own = reference[n][where[n]], error[n][where[n]]
            if values.size >= _FEWEST_VALUES and (variance := values.var(dtype=float)):
                self.inner[self.count % FOLDS] += own.var(dtype=float), variance
                self.count += 1
                if values.size >= _SAMPLE_VALUES:
                    self.samples.append((float(np.square(own, dtype=float).mean()), float(variance)))

    def within(self, variance: float) -> Iterator[Estimate]:
        """Where each sample has a level of its own, as a forecast has, that hides the rest.

        `variance` is that of all samples together.
        """
        if not self.probabilities and _SMALLER**2 * self.inner[:, 1].sum() < variance * self.count:
            figures = ratio(*leave_one_out(self.inner, self.inner[:, 1] > 0).T)
            yield estimate("the differences within a sample", figures)

    def quiet(self) -> Iterator[Estimate]:
        """Each quiet sample has an equal say, against its own spread."""
        if not self.samples or self.probabilities:
            return
        error, variance = np.array(self.samples).T
        quiet = variance < variance.mean() / _SMALLER**2
        if count := int(quiet.sum()):
            squares = (error / np.maximum(variance, _QUIETEST**2 * variance.mean()))[quiet].clip(max=1)
            sums = np.stack([np.bincount(np.arange(count) % FOLDS, x) for x in (squares, np.ones(count))], 1)
            found = estimate("the quiet samples", ratio(*leave_one_out(sums, sums[:, 1] > 0).T))
            yield found._replace(picked=count > 1)


class Labels:
    """How often integer or boolean values differ: all of them, and those of each rare class."""

    def __init__(self) -> None:
        self.all = np.zeros((FOLDS, 2))  # values that differ, and values
        self.classes: dict[int, np.ndarray] | None = defaultdict(lambda: np.zeros((FOLDS, 2)))

    def add(self, folds: np.ndarray, reference: np.ndarray, result: np.ndarray, where: np.ndarray) -> None:
        for fold, a, b, keep in zip(folds, reference, result, where, strict=True):
            a, b = np.asarray(a)[keep], np.asarray(b)[keep]
            self.all[fold] += (differs := a != b).sum(), a.size
            # A class is wrong where it was lost and where it was gained.
            for column, values in enumerate((np.concatenate([a[differs], b[differs]]), a)):
                for label, count in zip(*np.unique(values, return_counts=True), strict=True):
                    if self.classes is not None:
                        self.classes[label.item()][fold, column] += count
            if self.classes is not None and len(self.classes) > _MOST_CLASSES:
                self.classes = None  # these are indices or measurements

    def estimates(self, limit: float, allowance: float) -> Iterator[Estimate]:
        used = self.all[:, 1] > 0
        if not used.any():
            return
        yield self._share(WHOLE, self.all, used, allowance)
        classes = self.classes or {}
        rare = {name: x for name, x in classes.items() if x[:, 1].sum() < _RARE * self.all[:, 1].sum()}
        if len(classes) > 2 and 2 * max(x[:, 1].sum() for x in classes.values()) < self.all[:, 1].sum():
            rare = {}  # with no usual class, none is rare
        found = [
            self._share(f"the rare value {name}", sums, used, allowance)._replace(picked=True)
            for name, sums in rare.items()
        ]
        if len(found) > 1:
            pooled = self._share("the rare values", sum(rare.values(), np.zeros((FOLDS, 2))), used, allowance)
            found = [pooled._replace(picked=True), *worst(found, limit)]
        yield from found

    @staticmethod
    def _share(part: str, sums: np.ndarray, used: np.ndarray, allowance: float) -> Estimate:
        """Where nothing differs, the interval ends at 3 in the number of values (the rule of three)."""
        differing, count = leave_one_out(sums, used).T
        found = estimate(part, differing / np.maximum(count, 1), allowance)
        return found._replace(high=found.high if found.value else min(1.0, 3 / max(count[0], 1)))
