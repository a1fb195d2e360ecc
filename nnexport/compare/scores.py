"""Readings of an output that scores classes along an `axis`: a softmax or a sigmoid follows, or an argmax."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from nnexport.compare.bounds import FOLDS, WHOLE, Ratio
from nnexport.compare.informative import MASKED, masked
from nnexport.compare.metrics import ScoreTally
from nnexport.compare.parts import CONSTANT, FEW_CHANNELS, Channels, channel_allowance
from nnexport.compare.readings import Piece, Reading
from nnexport.tensors import Batch, Dims

_MOST_CLASSES = 256  # more are a vocabulary, most of whose words never win
_FEWEST_POSITIONS = 16  # classes that win more rarely are judged together


class OfClasses(Reading):
    """`probabilities` says that the output has been through its softmax or sigmoid."""

    axis: int

    def __init__(self, axis: int, probabilities: bool = False) -> None:
        self.axis, self.probabilities = axis, probabilities

    def along(self, piece: Piece) -> int:
        return piece.order.index(self.axis)


class Differences(OfClasses):
    """The error in the differences between classes, since a shift of all of them changes nothing."""

    def __init__(self, axis: int, probabilities: bool = False) -> None:
        super().__init__(axis, probabilities)
        self.sums, self.leads, self.squares = Channels(), np.zeros(2), np.zeros(2)  # totals and counts

    def add(self, piece: Piece) -> None:
        axis = self.along(piece)
        if "centred" not in piece.shared:
            piece.shared["centred"] = [_centred(x, piece.live, axis) for x in (piece.reference, piece.error)]
        values, error = piece.shared["centred"]
        leads = _lead_variances(values, piece.live & piece.real, axis)
        self.leads += leads.sum(), leads.size
        first = piece.reference.take(0, axis)[piece.live.take(0, axis)]
        self.squares += np.square(first, dtype=float).sum(), first.size
        self.sums.add(piece.folds, values, error, piece.counted)

    def ratios(self) -> Iterator[Ratio]:
        if self.sums.sums:
            lead, square = (total / max(count, 1) for total, count in (self.leads, self.squares))
            floor = max(lead, CONSTANT * square)
            yield self.sums.against_deviation("the standard deviation between classes", False, floor)

    def variance(self) -> float:
        return self.sums.variance() if self.sums.sums else 0.0

    def probe(self, y: np.ndarray, dims: Dims, inputs: Batch, noise: np.ndarray) -> np.ndarray:
        live = ~masked(y)
        values = _centred(y, live, self.axis)
        leads = _lead_variances(values, live, self.axis)
        variance = max(np.square(values[live], dtype=float).mean(), leads.sum() / max(leads.size, 1), 1e-30)
        return _centred(noise, live, self.axis) * live / math.sqrt(variance * live.sum())


def _centred(values: np.ndarray, live: np.ndarray, axis: int) -> np.ndarray:
    total = np.where(live, values, 0).sum(axis, keepdims=True)
    return values - total / live.sum(axis, values.dtype, keepdims=True).clip(1)


def _lead_variances(values: np.ndarray, live: np.ndarray, axis: int) -> np.ndarray:
    """A trained classifier's winner stands far out from the other classes, whose spread matters little.

    So the variance of its scores is at least that of the normal scores whose best would lead by as much.
    """
    leads = np.asarray(values.max(axis, where=live, initial=-np.inf))
    return leads[np.isfinite(leads)] ** 2 / (2 * math.log(max(values.shape[axis], 2)))


class BestTwo(OfClasses):
    """Among a few values, the error in the gap between the best two, which decides the argmax.

    At an error of 0.1, about one decision in 25 changes, however small the gaps are beside the values.
    """

    def __init__(self, axis: int, probabilities: bool = False) -> None:
        super().__init__(axis, probabilities)
        self.sums, self.classes = np.zeros((FOLDS, 3)), 2  # by fold: errors, gaps, and the best values

    def add(self, piece: Piece) -> None:
        axis = self.along(piece)
        if not 2 <= piece.reference.shape[axis] <= FEW_CHANNELS:
            return
        self.classes = piece.reference.shape[axis]
        best, both = _best_two(piece.reference, piece.counted, axis)
        values, errors = (
            np.where(both, np.take_along_axis(x, best, axis), 0).astype(float)
            for x in (piece.reference, piece.error)
        )
        terms = (np.diff(errors, axis=axis), np.diff(values, axis=axis), values)
        np.add.at(self.sums, piece.folds, piece.by_sample(*map(np.square, terms)))

    def ratios(self) -> Iterator[Ratio]:
        errors, gaps, values = self.sums.T
        if self.sums.any():
            sizes = max(gaps, CONSTANT * values, key=np.sum)
            yield Ratio("the gap between the best two", errors, sizes, channel_allowance(self.classes))

    def probe(self, y: np.ndarray, dims: Dims, inputs: Batch, noise: np.ndarray) -> np.ndarray | None:
        if not 2 <= y.shape[self.axis] <= FEW_CHANNELS:
            return None
        (best, both), weights = _best_two(y, ~masked(y), self.axis), np.zeros_like(noise)
        gaps = np.diff(np.where(both, np.take_along_axis(y, best, self.axis), 0), axis=self.axis)
        drawn = noise.take([0], self.axis) * both / max(float(np.linalg.norm(gaps)), 1e-30)
        np.put_along_axis(weights, best, np.concatenate([drawn, -drawn], self.axis), self.axis)
        return weights / channel_allowance(y.shape[self.axis])


def _best_two(values: np.ndarray, live: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Their places, and whether a row has two values that count."""
    best = np.argsort(np.where(live, values, -np.inf), axis).take([-2, -1], axis)
    return best, live.sum(axis, keepdims=True) > 1


class Divergence(OfClasses):
    """The mean KL of the softmax. With `by_class`, an output that has positions is held to it within each
    class too, so that a class with a small area, or the letters among a CTC model's blanks, count in full.
    """

    limit = "KL"

    def __init__(self, axis: int, probabilities: bool = False, by_class: bool = True) -> None:
        super().__init__(axis, probabilities)
        self.by_class, self.whole = by_class, np.zeros((FOLDS, 2))
        self.classes = _WithinClasses("class", "the rarest classes")

    def add(self, piece: Piece) -> None:
        axis = self.along(piece)
        if "KL" not in piece.shared:
            piece.shared["KL"] = ScoreTally(axis, self.probabilities).add(piece.reference, piece.result)
        # A row in which every class is masked would dilute the KL.
        rows = (piece.read & (piece.reference > MASKED)).any(axis, keepdims=True)
        kl = np.where(rows, piece.shared["KL"], 0)
        np.add.at(self.whole, piece.folds, piece.by_sample(kl, rows))
        if self._judges_classes(piece.reference.shape[axis], set(piece.positions) - {axis}):
            before, after = (x.argmax(axis, keepdims=True) for x in (piece.reference, piece.result))
            self.classes.add(piece.folds, kl, before, rows)
            self.classes.add(piece.folds, kl, after, rows & (after != before))

    def _judges_classes(self, classes: int, positions: Any) -> bool:
        return self.by_class and bool(positions) and classes <= _MOST_CLASSES

    def ratios(self) -> Iterator[Ratio]:
        if self.whole.any():
            yield Ratio(WHOLE, np.abs(self.whole[:, 0]), self.whole[:, 1])
        yield from self.classes.ratios()

    def probe(self, y: np.ndarray, dims: Dims, inputs: Batch, noise: np.ndarray) -> np.ndarray:
        """To second order, KL is half the variance of the change in log-probability."""
        scores = np.log(y.clip(1e-30)) if self.probabilities else y
        p = np.exp(scores - scores.max(self.axis, keepdims=True))
        p /= p.sum(self.axis, keepdims=True)
        rows: Any = y.size / y.shape[self.axis]
        if self._judges_classes(y.shape[self.axis], y.ndim > 2):
            rows = _rows_in_class(y.argmax(self.axis, keepdims=True))
        drawn = noise * np.sqrt(p / (2 * rows))
        weights = drawn - p * drawn.sum(self.axis, keepdims=True)
        return weights / y.clip(1e-30) * (y > 1e-30) if self.probabilities else weights


def _rows_in_class(classes: np.ndarray) -> np.ndarray:
    """By what to divide each position, so that a sum over all of them is the mean over the classes."""
    _, places, counts = np.unique(classes, return_inverse=True, return_counts=True)
    return len(counts) * counts.clip(_FEWEST_POSITIONS)[places].reshape(classes.shape)


class _WithinClasses:
    """A mean over the positions at which each class wins."""

    def __init__(self, one: str, rarest: str) -> None:
        self.one, self.rarest = one, rarest  # the names of the parts
        self.sums: dict[int, np.ndarray] = defaultdict(lambda: np.zeros((FOLDS, 2)))

    def add(self, folds: np.ndarray, kl: np.ndarray, classes: np.ndarray, where: np.ndarray) -> None:
        fold = np.broadcast_to(folds.reshape(-1, *[1] * (kl.ndim - 1)), kl.shape)[where]
        cells = np.broadcast_to(classes, kl.shape)[where] * FOLDS + fold
        length = FOLDS * (int(cells.max(initial=0)) // FOLDS + 1)
        sums = np.stack([np.bincount(cells, np.abs(kl[where]), length), np.bincount(cells, None, length)], 1)
        for number, own in enumerate(sums.reshape(-1, FOLDS, 2)):
            if own.any():
                self.sums[number] += own

    def ratios(self) -> Iterator[Ratio]:
        rare = [x for x in self.sums.values() if x[:, 1].sum() < _FEWEST_POSITIONS]
        for number, sums in sorted(self.sums.items()):
            if sums[:, 1].sum() >= _FEWEST_POSITIONS:
                yield Ratio(f"{self.one} {number}", *sums.T)
        if rare:
            kl, positions = np.sum(rare, 0).T
            allowance = math.sqrt(max(_FEWEST_POSITIONS / positions.sum(), 1))  # a few say little of a mean
            yield Ratio(self.rarest, kl, positions, allowance)


class YesOrNo(Reading):
    """The mean KL of a sigmoid, for each of the labels along `axis`; without one, there is a single label.

    Where a label has positions, such as a mask's pixels, it is held to that where it is yes too.
    """

    limit = "KL"

    def __init__(self, axis: int | None, probabilities: bool = False) -> None:
        self.axis, self.probabilities = axis, probabilities
        self.labels: np.ndarray | None = None  # by fold and label: a total and a count
        self.yes = _WithinClasses("the area of label", "the smallest areas")

    def add(self, piece: Piece) -> None:
        axis = None if self.axis is None else piece.order.index(self.axis)
        before, after = (self._logits(x) for x in (piece.reference, piece.result))
        kl = np.where(piece.counted, binary_kl(before, after), 0)
        terms = (x[..., None] if axis is None else np.moveaxis(x, axis, -1) for x in (kl, piece.counted))
        sums = np.stack([x.reshape(len(kl), -1, x.shape[-1]).sum(1, float) for x in terms], -1)
        self.labels = np.zeros((FOLDS, *sums.shape[1:])) if self.labels is None else self.labels
        np.add.at(self.labels, piece.folds, sums)
        if set(piece.positions) - {axis}:
            numbers = np.zeros((), int) if axis is None else np.indices(kl.shape, sparse=True)[axis]
            self.yes.add(piece.folds, kl, numbers, piece.counted & ((before > 0) | (after > 0)))

    def _logits(self, y: np.ndarray) -> np.ndarray:
        return logit(y) if self.probabilities else np.nan_to_num(y.astype(float))

    def ratios(self) -> Iterator[Ratio]:
        if self.labels is not None:
            kl, counts = self.labels.transpose(2, 1, 0)
            worst = np.argsort(-kl.sum(1) / counts.sum(1).clip(1))[:FEW_CHANNELS]
            yield from (Ratio(f"label {n}", kl[n], counts[n]) for n in sorted(worst))
        yield from self.yes.ratios()

    def probe(self, y: np.ndarray, dims: Dims, inputs: Batch, noise: np.ndarray) -> np.ndarray:
        p = np.exp(-np.logaddexp(0, -self._logits(y)))
        rows = _rows_in_class(p > 0.5) if y.ndim > 2 else y.size
        variance = p * (1 - p)
        return noise * np.sqrt(variance / (2 * rows)) / (variance if self.probabilities else 1)


def logit(p: np.ndarray) -> np.ndarray:
    """Of float32 probabilities, which cannot tell 1 from what is nearly 1."""
    p = np.clip(np.asarray(p, float), 1e-7, 1 - 1e-7)
    return np.log(p / (1 - p))


def binary_kl(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Between the sigmoids of two arrays of logits."""
    yes, no = (np.logaddexp(0, sign * after) - np.logaddexp(0, sign * before) for sign in (-1, 1))
    p = np.exp(-np.logaddexp(0, -before))
    return np.abs(p * yes + (1 - p) * no)
