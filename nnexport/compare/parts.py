"""The parts of an output that are each held to the budget: bands of magnitude, channels, and rare values.

One norm over a whole output sees only its largest values. Axis 0 of every array here counts samples, and
`folds` says to which fold of the sums each of them belongs.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from nnexport.compare.bounds import FOLDS, WHOLE, Ratio

FEWEST_VALUES = 4  # with fewer, there is no standard deviation to speak of
_BAND = 4  # the ratio of magnitudes from one band to the next
_DEEPEST = 5  # bands below the usual size; what is smaller still is measured against that band's size
_THIN = 0.01  # a band of small things with a smaller share of the values joins the next larger one
# The magnitude of a few values is small by chance wherever they cross zero. So positions are joined into
# frames, and a sample that is too short to have a magnitude of its own takes that of its inputs.
_FRAME, _SHORTEST = 32, 8
CONSTANT = 1e-12  # a variance below this share of the mean square is rounding
_SPARSE = 0.1  # a channel that is nonzero more rarely, as after a ReLU, has no standard deviation to go by
WITHIN, POSITIONS = "the variation within samples", "the positions"
FEW_CHANNELS = 32  # up to so many, each is judged alone as well
_FEW_PROBABILITIES = 8
_MOST_CLASSES, _RARE, _OFTEN = 256, 0.2, 100


def _band(squares: np.ndarray, usual: float) -> np.ndarray:
    """0 within a factor of `_BAND` of the usual magnitude, -1 for the next smaller band, and so on."""
    return np.trunc(np.log(squares / usual) / math.log(_BAND**2)).astype(int)


def _band_name(things: str, band: int) -> str:
    if not band:
        return f"the {things} of the usual size"
    return f"the {things} over {_BAND ** abs(band):,} times {'larger' if band > 0 else 'smaller'} than usual"


class Bands:
    """Sorts things, such as samples or frames, by their magnitude. The usual magnitude is the median."""

    def __init__(self, things: str) -> None:
        self.things = things
        # By the binary logarithm of the mean square: for each fold, the error, the size and a count.
        self.bins: dict[float, np.ndarray] = defaultdict(lambda: np.zeros((FOLDS, 3)))

    def add(self, folds: np.ndarray, magnitudes: np.ndarray, *sums: np.ndarray) -> None:
        """Each thing's fold and mean square; then its squared error, squared size and number of values."""
        with np.errstate(divide="ignore"):
            bins = np.rint(np.log2(magnitudes))
        table = np.stack(sums, -1)
        for key in np.unique(bins[counted := sums[-1] > 0]):
            np.add.at(self.bins[key], folds[chosen := counted & (bins == key)], table[chosen])

    def ratios(self) -> list[Ratio]:
        keys = sorted(key for key in self.bins if math.isfinite(key))
        if not keys:
            return []
        counts = np.cumsum([self.bins[key][:, 2].sum() for key in keys])
        middle = keys[int(np.searchsorted(counts, counts[-1] / 2))]
        _, size, count = self.bins[middle].sum(0)
        bands: dict[int, np.ndarray] = defaultdict(lambda: np.zeros((FOLDS, 3)))
        for key, sums in self.bins.items():
            bands[int(_band(np.maximum(2.0 ** (key - middle), _BAND ** (-2 * _DEEPEST - 1)), 1))] += sums
        for band in range(-_DEEPEST, 0):
            if band in bands and bands[band][:, 2].sum() < _THIN * counts[-1]:
                bands[band + 1] += bands.pop(band)
        floor = size / count * _BAND ** (-2 * _DEEPEST)
        return [
            Ratio(_band_name(self.things, band), sums[:, 0], np.maximum(sums[:, 1], floor * sums[:, 2]))
            for band, sums in sorted(bands.items())
        ]


class Magnitudes:
    """An output's samples and positions in bands, so that a large one hides no error in a small one."""

    def __init__(self) -> None:
        self.frames, self.samples = Bands(POSITIONS.removeprefix("the ")), Bands("variation within samples")
        self.by_input: dict[str, Bands] = {}

    def add(
        self,
        folds: np.ndarray,
        arrays: Sequence[np.ndarray],
        width: int,
        inputs: Mapping[str, np.ndarray],
    ) -> None:
        """`arrays` are the reference, the error and which values count; a position is `width` values long."""
        where = arrays[2].reshape(len(folds), -1)
        reference, error = (np.where(where, x.reshape(where.shape), 0) for x in arrays[:2])
        length = where.shape[1]
        starts = np.arange(0, length - min(length, frame := width * -(-_FRAME // width)) + 1, frame)
        errors, sizes, counts = (
            np.add.reduceat(x, starts, 1, np.float64) for x in (error * error, reference * reference, where)
        )
        if length >= _SHORTEST:
            each = np.broadcast_to(folds[:, None], sizes.shape)
            self.frames.add(each, sizes / counts.clip(1), errors, sizes, counts)
        errors, sizes, counts = errors.sum(1), sizes.sum(1), counts.sum(1)
        for name, x in inputs.items() if length < _SHORTEST else ():  # then the inputs tell the magnitude
            if x.dtype.kind == "f" and x.size and x.shape[:1] == folds.shape:
                squares = np.square(np.nan_to_num(x, posinf=0, neginf=0).reshape(len(x), -1), dtype=float)
                bands = self.by_input.setdefault(name, Bands(f"samples with {name}"))
                bands.add(folds, squares.mean(1), errors, sizes, counts)
        if length >= FEWEST_VALUES:  # each sample may have a level of its own, as a forecast has
            errors, variation = (
                _centred(counts, x.sum(1, float), _summed((x, x), 0)) for x in (error, reference)
            )
            counts = counts * (variation > CONSTANT * sizes)
            sorted_by = variation / counts.clip(1) if length >= _SHORTEST else np.ones(len(counts))
            self.samples.add(folds, sorted_by, errors, variation, counts)

    def ratios(self) -> Iterator[Ratio]:
        """A single band of positions is the whole output again."""
        found = self.samples.ratios()
        yield from found if found[1:] else (x._replace(part=WITHIN) for x in found)
        for found in map(Bands.ratios, (self.frames, *self.by_input.values())):
            yield from found if found[1:] else ()


class Channels:
    """Errors and the reference's moments, for each channel along each of `axes`."""

    def __init__(self, axes: Sequence[int] = (), names: Sequence[int] = ()) -> None:
        self.axes, self.names = axes or [0], names  # `names` are the axes' numbers in the output itself
        self.sums: dict[int, np.ndarray] = {}  # (fold, kind of sum, channel)

    def add(self, folds: np.ndarray, reference: np.ndarray, error: np.ndarray, where: np.ndarray) -> None:
        if not where.any():
            return
        if not where.all():
            reference, error = np.where(where, reference, 0), np.where(where, error, 0)
        factors = [(where,), (reference,), (reference, reference), (error, error), (reference != 0,)]
        for axis in self.axes:
            sums = np.stack([_summed(each, axis).reshape(len(folds), -1) for each in factors], 1)
            np.add.at(self.sums.setdefault(axis, np.zeros((FOLDS, *sums.shape[1:]))), folds, sums)

    def against_size(self) -> Ratio:
        _, _, squares, errors, _ = self._whole()
        return Ratio(WHOLE, errors, squares)

    def against_deviation(self, part: str, by_channel: bool = True, floor: float = 0.0) -> Ratio:
        """`floor` is the least variance that a value is taken to have."""
        counts, _, _, errors, _ = self._whole()
        return Ratio(part, errors, max(self._variation(by_channel), floor * counts, key=np.sum))

    def variance(self) -> float:
        return float(self._variation(True).sum() / self._whole()[0].sum())

    def _whole(self) -> np.ndarray:
        return self.sums[self.axes[0]].sum(2).T

    def _variation(self, by_channel: bool) -> np.ndarray:
        """Squares around each channel's mean; where the samples show none, around one mean or around 0."""
        whole = self._whole()
        tables = [whole.T[..., None], *(self.sums.values() if by_channel else ())]
        choices = [_deviations(x).sum(1) for x in tables if x[:, 0].sum(0).max() >= FEWEST_VALUES]
        return min((x for x in choices if x.sum() > CONSTANT * whole[2].sum()), key=np.sum, default=whole[2])

    def ratios(self, bounded: bool, each: bool = False) -> Iterator[Ratio]:
        """The channels in bands, by their standard deviation; and where they are few, each alone.

        With `each`, every channel has the whole limit to itself, and of many the worst are listed.
        Of many `bounded` channels, such as probabilities, most are near 0 and may be off by any factor.
        """
        for axis, sums in ((axis, sums) for axis, sums in self.sums.items() if axis):
            (count, _, squares, _, nonzero), errors, variation = sums.sum(0), sums[:, 3], _deviations(sums)
            varies = (count >= FEWEST_VALUES) & (variation.sum(0) > CONSTANT * squares)
            if not len(judged := np.flatnonzero(varies & (nonzero > _SPARSE * count))):
                continue
            if bounded and not each and len(count) > _FEW_PROBABILITIES:
                continue
            variance, where = variation.sum(0)[judged] / count[judged], f"of axis {self.names[axis]}"
            bands = _band(variance, float(np.median(variance)))
            for band in np.unique(bands) if bands.any() else ():
                members = judged[bands == band]
                name = (
                    _band_name(f"channels {where}", band)
                    if members[1:].size
                    else f"channel {members[0]} {where}"
                )
                yield Ratio(name, errors[:, members].sum(1), variation[:, members].sum(1))
            if len(count) > FEW_CHANNELS:
                ratios = errors.sum(0)[judged] / variation.sum(0)[judged]
                judged = np.sort(judged[np.argsort(-ratios)[: FEW_CHANNELS * each]])
            allowance = 1.0 if each else channel_allowance(len(count))
            for n in judged:
                yield Ratio(f"channel {n} {where}", errors[:, n], variation[:, n], allowance)


def channel_allowance(count: int) -> float:
    """One of 32 channels matters less than one of 8."""
    return max(1.0, math.log2(count) / 3)


def _summed(factors: Sequence[np.ndarray], axis: int) -> np.ndarray:
    """Their product, for each sample and each place along `axis`."""
    if factors[0].dtype == bool and not axis:
        return np.array([np.count_nonzero(x) for x in factors[0]])
    axes = list(range(factors[0].ndim))
    return np.einsum(*(x for each in factors for x in (each, axes)), sorted({0, axis}), dtype=np.float64)


def _centred(count: np.ndarray, total: np.ndarray, squares: np.ndarray) -> np.ndarray:
    return (squares - total**2 / count.clip(1)).clip(0)


def _deviations(sums: np.ndarray) -> np.ndarray:
    """From the sums of `Channels`: each fold's squares around the channel's mean over all folds."""
    count, total, squares = sums[:, 0], sums[:, 1], sums[:, 2]
    mean = total.sum(0) / (values := count.sum(0)).clip(1)
    return (squares - 2 * mean * total + mean**2 * count).clip(0) * values / (values - 1).clip(1)


class Labels:
    """How often integer or boolean values differ: all of them, and those of the rare classes."""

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

    def ratios(self, allowance: float) -> Iterator[Ratio]:
        """The rare values together, and alone each that occurs often enough to be judged."""
        if not (total := self.all[:, 1].sum()):
            return
        yield Ratio(WHOLE, *self.all.T)._replace(allowance=allowance)
        counts = {name: sums[:, 1].sum() for name, sums in (self.classes or {}).items()}
        if not self.classes or (len(counts) > 2 and 2 * max(counts.values()) < total):
            return  # with no usual class, none is rare
        rare = {name: sums for name, sums in self.classes.items() if counts[name] < _RARE * total}
        if len(rare) > 1:
            yield Ratio("the rare values", *np.sum(list(rare.values()), 0).T)._replace(allowance=allowance)
        for name, sums in rare.items():
            if len(rare) == 1 or counts[name] >= _OFTEN:
                yield Ratio(f"the rare value {name}", *sums.T)._replace(allowance=allowance)
