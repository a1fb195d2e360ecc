"""A closer look at one layer: how its values are spread, and which channels and steps carry its error."""

import numpy as np

from nnexport.results.records import Histogram

_BINS = 48
_MOST_CHANNELS = 4096  # beyond this, neighbouring channels share a figure


class Detail:
    """The first batch sets the histogram's range; later values outside it count in the end bins."""

    def __init__(self) -> None:
        self._range: tuple[float, float] | None = None
        self._counts = np.zeros((2, _BINS), np.int64)
        self._squares: np.ndarray | None = None  # for each channel: of the difference, and of the reference

    def add(self, reference: np.ndarray, result: np.ndarray) -> None:
        if reference.shape != result.shape or not reference.size or not np.isfinite(reference).all():
            return
        low, high = self._range or (float(reference.min()), float(reference.max()))
        self._range = (low, high if high > low else low + max(1.0, abs(low)))
        result = np.nan_to_num(result)
        for counts, values in zip(self._counts, (reference, result), strict=True):
            counts += np.bincount(self._bins(values), minlength=_BINS)
        axis = 1 if reference.ndim > 3 else reference.ndim - 1
        others = tuple(n for n in range(reference.ndim) if n != axis)
        parts = (result.astype(np.float64) - reference, reference)
        squares = np.stack([np.atleast_1d(np.square(x, dtype=np.float64).sum(others)) for x in parts])
        if self._squares is None or self._squares.shape == squares.shape:
            self._squares = squares if self._squares is None else self._squares + squares

    def _bins(self, values: np.ndarray) -> np.ndarray:
        assert self._range is not None
        low, high = self._range
        return (
            ((values.ravel().astype(np.float64) - low) * (_BINS / (high - low)))
            .clip(0, _BINS - 1)
            .astype(np.intp)
        )

    def histogram(self) -> Histogram | None:
        if self._range is None:
            return None
        reference, result = self._counts.tolist()
        return Histogram(low=self._range[0], high=self._range[1], reference=reference, result=result)

    def channel_error(self) -> list[float] | None:
        """Relative to the layer's mean channel: a channel near zero would show a huge error of its own."""
        if self._squares is None or not self._squares[1].any():
            return None
        difference, reference = self._squares
        starts = np.arange(0, len(difference), -(-len(difference) // _MOST_CHANNELS))
        return [
            float(f"{x:.3g}") for x in np.sqrt(np.maximum.reduceat(difference, starts) / reference.mean())
        ]


class StepErrors:
    """Along a recurrent layer's sequence. The sums are for each position, so lengths may differ."""

    def __init__(self, axis: int) -> None:
        self._axis = axis
        self._squares = np.zeros((2, 0))  # of the difference, and of the reference

    def add(self, reference: np.ndarray, result: np.ndarray) -> None:
        if reference.shape != result.shape or self._axis >= reference.ndim:
            return
        others = tuple(n for n in range(reference.ndim) if n != self._axis)
        squares = np.stack(
            [np.square(x, dtype=np.float64).sum(others) for x in (result - reference, reference)]
        )
        missing = max(0, squares.shape[1] - self._squares.shape[1])
        self._squares = np.pad(self._squares, [(0, 0), (0, missing)])
        self._squares[:, : squares.shape[1]] += squares

    def errors(self) -> list[float] | None:
        """Relative error at each step; 0 where the reference is all zero, as in padding."""
        if not self._squares.size or not np.isfinite(self._squares).all():
            return None
        difference, reference = self._squares
        ratios = np.divide(difference, reference, out=np.zeros_like(difference), where=reference > 0)
        return [float(f"{x:.3g}") for x in np.sqrt(ratios)]
