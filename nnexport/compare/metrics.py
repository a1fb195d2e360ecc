"""Streamed comparison of a tensor with its reference. Memory does not grow with the number of samples."""

import math
from dataclasses import dataclass

import numpy as np

from nnexport.compare.closeness import alike


@dataclass
class Tally:
    """Sums from which relative error, cosine and largest difference follow."""

    difference: float = 0.0  # each is a sum of squares or of products
    reference: float = 0.0
    result: float = 0.0
    product: float = 0.0
    largest: float = 0.0
    count: int = 0

    def add(self, reference: np.ndarray, result: np.ndarray) -> None:
        if not alike(reference, result):
            self.difference = math.nan
            self.count += 1
            return
        reference, result = reference.ravel(), result.ravel()
        for start in range(0, reference.size, _CHUNK):
            self._add(reference[start : start + _CHUNK], result[start : start + _CHUNK])

    @np.errstate(all="ignore")
    def _add(self, reference: np.ndarray, result: np.ndarray) -> None:
        a, b = reference.astype(np.float64), result.astype(np.float64)
        power = _dot(a, a)
        if not power < _MASKED**2:  # an infinite or lowest-float mask value that came out right is no error
            keep = (np.abs(a) < _MASKED) | (a != b)
            a, b = a[keep], b[keep]
            power = _dot(a, a)
        difference = b - a
        self.difference += _dot(difference, difference)
        self.reference += power
        self.result += _dot(b, b)
        self.product += _dot(a, b)
        self.largest = max(self.largest, float(np.abs(difference).max(initial=0)))
        self.count += reference.size

    @property
    def error(self) -> float:
        """||result - reference|| / ||reference||; NaN if either held a NaN or their shapes differed."""
        if self.difference == 0:
            return 0.0
        return math.sqrt(self.difference / self.reference) if self.reference else self.difference * math.inf

    @property
    def cosine(self) -> float:
        norms = math.sqrt(self.reference * self.result)
        return self.product / norms if norms else float(self.difference == 0)


_CHUNK = 1 << 15  # elements at a time: the float64 copies stay in the cache
_MASKED = 1e38


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    """Not through BLAS, whose threads would go on spinning on the cores that the model needs next."""
    return float(np.einsum("i,i", a, b))


@dataclass
class ScoreTally:
    """Mean KL(reference || result) in nats, and how often the best class is the same."""

    axis: int
    probabilities: bool = False
    total: float = 0.0
    agreeing: int = 0
    rows: int = 0

    @np.errstate(all="ignore")
    def add(self, reference: np.ndarray, result: np.ndarray) -> np.ndarray | None:
        """Returns each row's KL, with size 1 along the class axis."""
        if not alike(reference, result) or not reference.size or self.axis >= result.ndim:
            self.total += 0 if reference.size == result.size == 0 else math.nan
            return None
        reference = reference.reshape(result.shape)
        a, b = (np.moveaxis(x, self.axis, -1).reshape(-1, x.shape[self.axis]) for x in (reference, result))
        step = max(1, _CHUNK // max(1, a.shape[1]))
        kl = np.zeros(len(a))
        for start in range(0, len(a), step):
            (p, weights, total), (q, _, other) = (self._softmax(x[start : start + step]) for x in (a, b))
            self.agreeing += int((p.argmax(1) == q.argmax(1)).sum())
            gaps = np.subtract(p, q, out=np.zeros_like(p), where=p != -np.inf)
            kl[start : start + step] = np.einsum("ij,ij->i", weights, gaps) / total + np.log(other / total)
        kl[(a.max(1) == -np.inf) & (b.max(1) == -np.inf)] = 0  # a row in which every class is masked
        self.total, self.rows = self.total + float(kl.sum()), self.rows + len(a)
        return kl.reshape([1 if n == self.axis else size for n, size in enumerate(result.shape)])

    def _softmax(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The scores below each row's best, their exponentials, and the sum of those."""
        scores = rows.astype(np.float64)
        scores = np.log(np.maximum(scores, 1e-38)) if self.probabilities else scores
        scores -= scores.max(1, keepdims=True)
        return scores, (weights := np.exp(scores)), weights.sum(1)

    @property
    def kl(self) -> float:
        return abs(self.total) / max(self.rows, 1)  # rounding can leave a sum of zeros just below zero

    @property
    def agreement(self) -> float:
        return self.agreeing / max(self.rows, 1)


def finite(figure: float) -> float | None:
    return figure if math.isfinite(figure) else None
