"""A reading is one way in which a user may read an output, with the figures that the budget then holds.

A task lists its readings. The verdict streams each batch through them, and the search asks them which errors
matter, so the two follow the same figures. Those of plain numbers are here; `scores.py` has those of classes.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np

from nnexport.compare.added import added_squares
from nnexport.compare.bounds import FOLDS, Ratio
from nnexport.compare.closeness import FLOAT_NOISE
from nnexport.compare.informative import masked
from nnexport.compare.parts import Channels, Magnitudes
from nnexport.tensors import BATCH, Batch, Dims

_FEWEST_TO_SCALE = 8  # values, from which the search takes a channel's or a sample's variance
_QUIET = 16  # a variance this many times below the whole output's


@dataclass
class Piece:
    """A batch of one output, or a slice of its positions. Samples lie along axis 0 of every array.

    The arrays have the output's axes and one more of size 1, in the `order` of their numbers there.
    """

    folds: np.ndarray  # of each sample
    reference: np.ndarray
    result: np.ndarray
    error: np.ndarray  # beyond float32 rounding
    live: np.ndarray  # computed, and neither masked nor filled in
    read: np.ndarray  # at the positions that are being judged
    real: np.ndarray  # not even guessed to be padding
    inputs: Batch
    states: Collection[str]  # the inputs that are fed back
    order: list[int]
    channels: list[int]  # the axes of fixed size
    positions: list[int]  # the axes that may count positions
    shared: dict[Any, Any] = field(default_factory=dict)  # what several readings need

    @property
    def counted(self) -> np.ndarray:
        return self.live & self.read

    def by_sample(self, *terms: np.ndarray) -> np.ndarray:
        """(sample, term): the sum of each term over a sample."""
        return np.stack([x.reshape(len(self.folds), -1).sum(1, float) for x in terms], 1)


class Reading:
    limit: Literal["error", "KL"] = "error"  # which of the budget's limits holds it
    by_position: ClassVar[bool] = True  # judged again without the positions that look like padding
    axis: int | None = None  # of the classes. A reading without one needs whole samples, not slices.

    def add(self, piece: Piece) -> None:
        raise NotImplementedError

    def ratios(self) -> Iterator[Ratio]:
        raise NotImplementedError

    def variance(self) -> float:
        """Of a value, if the reading knows it."""
        return 0.0

    def probe(self, y: np.ndarray, dims: Dims, inputs: Batch, noise: np.ndarray) -> np.ndarray | None:
        """For the search: weights w, made from normal `noise`, so that E[(w . d)^2] is the figure that an
        error d in `y` would give. For an error, that figure is the square.
        """
        return None


class Spread(Reading):
    """The error against the standard deviation around each channel's mean."""

    part = "the standard deviation"

    def __init__(self) -> None:
        self.sums = Channels()

    def add(self, piece: Piece) -> None:
        if not self.sums.sums:
            self.sums = Channels(piece.channels, piece.order)
        self.sums.add(piece.folds, piece.reference, piece.error, piece.counted)

    def ratios(self) -> Iterator[Ratio]:
        if self.sums.sums:
            yield self.sums.against_deviation(self.part)

    def variance(self) -> float:
        return self.sums.variance() if self.sums.sums else 0.0

    def probe(self, y: np.ndarray, dims: Dims, inputs: Batch, noise: np.ndarray) -> np.ndarray:
        live = ~masked(y)
        y = y * live.astype(float)
        if y.size < _FEWEST_TO_SCALE or len(dims) != y.ndim:
            return noise * live / max(float(np.linalg.norm(y)), 1e-30)
        y = (y - y.sum() / live.sum()) * live
        known = [n for n, size in enumerate(dims) if isinstance(size, int) or size == BATCH]
        others = {
            axis: tuple(n for n in range(y.ndim) if n != axis)
            for axis in known
            if y.ndim > 1 and y.size >= _FEWEST_TO_SCALE * y.shape[axis]
        }
        for axis in (axis for axis in others if dims[axis] != BATCH):
            y = (y - y.mean(others[axis], keepdims=True)) * live
        variance = self._variances(np.square(y), list(others.values()))
        return noise * live / np.sqrt(variance * live.sum())

    def _variances(self, squares: np.ndarray, axes: list[tuple[int, ...]]) -> Any:
        return max(float(squares.mean()), 1e-30)


class ChannelBands(Spread):
    """The same for each band of channels too, and where they are few, for each channel.

    `bounded` values come from a sigmoid or a softmax, where one near 0 is a clear no. `columns` are
    quantities of their own, so each is judged however many there are.
    """

    def __init__(self, bounded: bool, columns: bool = False) -> None:
        super().__init__()
        self.bounded, self.columns = bounded, columns

    def ratios(self) -> Iterator[Ratio]:
        yield from super().ratios()
        yield from self.sums.ratios(self.bounded, self.columns)

    def _variances(self, squares: np.ndarray, axes: list[tuple[int, ...]]) -> Any:
        """An error counts for more in a small channel and in a quiet sample."""
        whole = variance = super()._variances(squares, axes)
        for own in (squares.mean(others, keepdims=True) for others in axes):
            variance = np.minimum(
                variance, np.where((own > 1e-10 * whole) & (_QUIET * own < whole), own, whole)
            )
        return variance


class MagnitudeBands(Reading):
    """Samples and positions in bands of magnitude, so that a large one hides no error in a small one."""

    by_position = False

    def __init__(self) -> None:
        self.sums = Magnitudes()

    def add(self, piece: Piece) -> None:
        # Where every axis is fixed, only a picture's first one is taken for a position's features.
        channels, arrays = piece.channels, (piece.reference, piece.error, piece.counted)
        features = channels if set(piece.positions) - set(channels) else channels[:1] * (len(channels) > 2)
        by_position = tuple(np.moveaxis(x, features, range(-len(features), 0)) for x in arrays)
        self.sums.add(piece.folds, by_position, math.prod(arrays[0].shape[n] for n in features), piece.inputs)

    def ratios(self) -> Iterator[Ratio]:
        return self.sums.ratios()


class Added(Reading):
    """The error against what the model adds to an input that its output resembles."""

    by_position = False

    def __init__(self) -> None:
        self.sums: dict[str, np.ndarray] = {}  # by input and fold: the error, what is added, and the whole

    def add(self, piece: Piece) -> None:
        arrays = (piece.reference, piece.error, piece.counted)
        reference, error, where = (x[..., 0] for x in arrays) if arrays[0].shape[-1] == 1 else arrays
        for name, x in piece.inputs.items():
            if name not in piece.states and (added := added_squares(x, reference, where)) is not None:
                errors = piece.by_sample(np.square(error * where, dtype=float))[:, 0]
                sums = self.sums.setdefault(name, np.zeros((FOLDS, 3)))
                np.add.at(sums, piece.folds, np.stack([errors, *added], 1))

    def ratios(self) -> Iterator[Ratio]:
        for name, (errors, added, whole) in ((name, sums.T) for name, sums in self.sums.items()):
            if 2 * added.sum() < whole.sum():  # the input explains most of the output
                least = FLOAT_NOISE**2 * whole  # where it explains all, what is left is rounding
                yield Ratio(f"what the model adds to {name}", errors, max(added, least, key=np.sum))


def as_numbers(bounded: bool = False, columns: bool = False) -> list[Reading]:
    """For an output whose values count in their own right."""
    return [ChannelBands(bounded, columns), *([] if bounded else [MagnitudeBands()]), Added()]
