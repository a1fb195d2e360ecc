"""Streamed statistics of activations. None of them grows with the number of samples."""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
import torch
import torch.nn.functional as F

from nnexport.export.editing import attribute
from nnexport.precision.forms import QParams, RangeTest
from nnexport.precision.frames import QuietestFrames
from nnexport.precision.pixels import Levels

_BINS, _SPARSELY = 2048, 31
# Clipping hits the strongest responses, and always in one direction, so it costs more than its square.
_CLIPPING_WEIGHT = 8.0
_NARROWEST, _WIDEST = 0.2, 3.0  # a range's least and greatest share of the observed one
_PEAKS = 8  # so many of the samples' peaks show how long their tail is
_BAND = 256  # a covariance is summed in bands of this many rows, from as many samples at once
_MARGIN = 1.1  # a range that may not clip at all is this much wider than its samples
# A sample takes the float branch if it spreads over less than this share of what the calibration's did: where
# it enters a stretch, and inside, where the greatest values are rare.
_LEAST_SPREAD, _LEAST_INNER_SPREAD = 1 / 5, 1 / 16
_STEEPER, _ORDINARY = 1.5, 0.97  # or if it is this many times as steep as that share of the samples were
_MOST_CLIPPED = 1 / 400  # or if more of an inner value is clipped, beyond three times the calibration's share
_TESTED_VALUES, _FEWEST_VALUES = 2048, 8  # about so many are read of an inner value; fewer have no spread


def headroom(rows: int) -> float:
    """The factor by which later values may well exceed the extremes of this many rows."""
    return 1 + 2 / max(rows, 1) ** 0.5


class Ranges:
    """The least and the greatest value of each channel."""

    def __init__(self, axis: int) -> None:
        self.axis = axis
        self.low, self.high = torch.tensor(torch.inf), torch.tensor(-torch.inf)

    def add(self, x: torch.Tensor) -> None:
        if x.numel():
            x = x[None]  # so that there is always another axis
            others = [n for n in range(x.ndim) if n != self.axis % (x.ndim - 1) + 1]
            low, high = x.amin(others), x.amax(others)
            if self.low.ndim and low.shape != self.low.shape:  # a dynamic axis: keep one range for all of it
                low, high, self.low, self.high = low.min(), high.max(), self.low.min(), self.high.max()
            self.low, self.high = torch.minimum(self.low, low), torch.maximum(self.high, high)

    @property
    def finite(self) -> bool:
        return bool(self.low.isfinite().all() and self.high.isfinite().all())

    @property
    def size(self) -> torch.Tensor:
        return torch.maximum(-self.low, self.high)


class ChannelPeaks(Ranges):
    """With the mean of each sample's own extremes, which shows how far the samples differ in a channel."""

    def __init__(self) -> None:
        super().__init__(axis=1)
        self._sums, self._samples = torch.zeros(2, 1), 0  # of the peaks below and above zero

    def add(self, x: torch.Tensor) -> None:
        if x.numel():
            rows = x.reshape(*x.shape[:2], -1)
            ends = torch.stack([rows.amin(2), rows.amax(2)])
            super().add(ends.flatten(0, 1))
            if self.low.ndim:  # else the channels are a dynamic axis
                self._sums = self._sums + torch.stack([-ends[0], ends[1]]).clamp(min=0).sum(1)
                self._samples += len(x)

    @property
    def typical(self) -> torch.Tensor:
        """The size of each channel in an average sample."""
        return self._sums.amax(0) / self._samples


class ClippingHistogram:
    """Counts of the values that clipping may hit, from which the range with the least error follows."""

    def __init__(self, low: float, high: float, bounds: tuple[float, float], may_clip: bool = True) -> None:
        """`low` and `high` are the extremes so far. Unless it `may_clip`, every position will be tested.

        The range stays inside `bounds`, because its ends stand in for the activation that sets them.
        """
        self.bounds, self.may_clip, self.finite, self._extremes = bounds, may_clip, True, (low, high)
        self.low, self.high, self.counts = 0.0, 0.0, np.zeros(_BINS)
        self._widen(low, high)
        self.rows = self.rounded = self.values = 0
        self.shape: tuple[int, ...] = ()  # of the first sample
        self.peaks = torch.empty(0, 2)  # the samples' largest, below and above zero

    def add(self, x: torch.Tensor) -> None:
        self.rows += x.numel() // max(x.shape[1], 1)
        self.values += x.numel()
        self.shape = self.shape or tuple(x.shape[1:])
        if not x.numel():
            return
        peaks = torch.stack([-x.flatten(1).amin(1), x.flatten(1).amax(1)], 1)
        self.peaks = torch.cat([self.peaks, peaks]).sort(0, descending=True).values[:_PEAKS]
        low, high = -float(self.peaks[0, 0]), float(self.peaks[0, 1])
        self.finite &= math.isfinite(high - low)
        if self.finite and not self._extremes[0] <= low <= high <= self._extremes[1]:
            self._widen(low, high)
        if self.finite and self.high > self.low:
            values = x.numpy().ravel()
            some = values[::_SPARSELY]  # of those that are not zero, which is always exact
            self.rounded += int(np.count_nonzero(some)) * len(values) // max(len(some), 1)
            far = values > _NARROWEST * self.high
            tails = values.compress(far | (values < _NARROWEST * self.low) if self.low else far)
            places = (tails - self.low) * (_BINS / (self.high - self.low))
            self.counts += np.bincount(places.clip(0, _BINS - 1).astype(np.intp), minlength=_BINS)

    def _widen(self, low: float, high: float) -> None:
        low, high = self._extremes = min(low, self._extremes[0]), max(high, self._extremes[1])
        centres = self._centres
        self.low, self.high = max(min(low, 0.0), self.bounds[0]), min(max(high, 0.0), self.bounds[1])
        self.extent = min(high, self.high) - max(low, self.low)
        if self.counts.any():
            self.counts = np.histogram(centres, _BINS, (self.low, self.high), weights=self.counts)[0]

    @property
    def _centres(self) -> np.ndarray:
        return self.low + (np.arange(_BINS) + 0.5) * (self.high - self.low) / _BINS

    def qparams(self, signed: bool) -> QParams:
        ends = self._least_error(signed) if self.may_clip else self._rarely_passed()
        ends = ends * headroom(self.rows) if self.high > self.low else np.array([-1, 1])
        least, greatest = np.clip(ends, *self.bounds).tolist()
        return QParams.spanning(least, greatest, signed)

    def _least_error(self, signed: bool) -> np.ndarray:
        shares = np.linspace(_WIDEST, _NARROWEST, 113)
        lows, highs = (np.clip(end * shares, *self.bounds) for end in (self.low, self.high))
        below = self._clipping(-self._centres, -lows, self.peaks[:, 0].numpy(), -self.bounds[0])
        above = self._clipping(self._centres, highs, self.peaks[:, 1].numpy(), self.bounds[1])
        span = 2 * np.maximum(-lows[:, None], highs) if signed else highs - lows[:, None]
        error = (span / 255) ** 2 / 12 * self.rounded + _CLIPPING_WEIGHT * (below[:, None] + above)
        low, high = np.unravel_index(error.argmin(), error.shape)
        return np.array([lows[low], highs[high]])

    def _rarely_passed(self) -> np.ndarray:
        """The further the samples' largest peaks are spread, the more room the next one may need."""
        peaks = self.peaks.numpy().clip(0)
        return (peaks[0] * _MARGIN + 2 * (peaks - peaks[-1]).mean(0)) * [-1, 1]

    def _clipping(self, centres: np.ndarray, ends: np.ndarray, peaks: np.ndarray, bound: float) -> np.ndarray:
        """The squared error of clipping at each of the upper `ends`. No value lies above `bound`.

        Later samples will pass these samples' peaks. So beyond the least of the `peaks`, the values are also
        taken to thin out exponentially, as slowly as the peaks do. A value of which a sample has few then
        gets a wider range, since rounding costs little there, and one peak that clips costs much.
        """
        seen = (np.maximum(centres - ends[:, None], 0) ** 2 * self.counts).sum(1)
        peaks = peaks.astype(float).clip(max=bound)
        if not peaks[1:].size or not peaks[0] > peaks[-1] > 0:
            return seen
        start, excess = peaks[-1], (peaks[:-1] - peaks[-1]).mean()
        count = self.counts[centres > start].sum() * np.exp(-(ends - start).clip(0) / excess)
        return np.maximum(seen, count * np.minimum(2 * excess**2, (bound - ends) ** 2))

    def tested(self, qparams: QParams) -> QParams:
        """With the test of an inner value. An end that an activation sets clips nothing."""
        scale, zero = qparams.scale, qparams.zero_point
        low, high = (
            (-126.5 * scale, 126.5 * scale)
            if qparams.signed
            else ((0.5 - zero) * scale, (254.5 - zero) * scale)
        )
        low = low if self.bounds[0] + 2 * scale < low < 0 and not qparams.floored else -np.inf
        high = high if 0 < high < self.bounds[1] - 2 * scale else np.inf
        clipped = float(self.counts[(self._centres < low) | (self._centres > high)].sum()) / max(
            self.values, 1
        )
        size, axes = int(np.prod(self.shape)), len(self.shape) - 1
        stride = max(1, round((size / _TESTED_VALUES) ** (1 / axes))) if axes else 1
        spread = min(self.extent, 255 * scale) * _LEAST_INNER_SPREAD * (size >= _FEWEST_VALUES)
        share = (_MOST_CLIPPED + 3 * clipped, stride) if self.may_clip else ()
        return qparams._replace(test=RangeTest(low, high, spread, *share))


class EntryRange:
    """Of a value that enters a stretch of convolutions. It is never clipped, since samples are tested."""

    def __init__(self, may_be_pixels: bool = False) -> None:
        self.ends = torch.empty(0, 2)  # of each sample
        self.size, self.quietest, self.steepest = 0, QuietestFrames(), list[float]()
        self.may_be_pixels, self.levels = may_be_pixels, Levels()

    def add(self, x: torch.Tensor) -> None:
        if x.numel():
            rows = x.reshape(len(x), -1)
            self.ends = torch.cat([self.ends, torch.stack([rows.amin(1), rows.amax(1)], 1)])
            self.size = rows.shape[1]
            self.quietest.add(x)
            if 3 <= x.ndim <= 5:
                pool = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[x.ndim - 3]
                highest = pool(F.pad(x, [0, 1] * (x.ndim - 2), value=-math.inf), 2, 1)
                self.steepest += (highest - x).flatten(1).amax(1).tolist()
            if self.may_be_pixels:
                self.levels.add(x)

    @property
    def finite(self) -> bool:
        return bool(self.ends.isfinite().all())

    @property
    def least_spread(self) -> float:
        return float(self.ends.max() - self.ends.min()) * _LEAST_SPREAD * (self.size >= _FEWEST_VALUES)

    @property
    def share_outside(self) -> float:
        if self.ends.min() == self.ends.max():  # a constant, such as a state of zeros, gives no range
            return 1.0
        return float((self.ends.diff() < self.least_spread).float().mean())

    def qparams(self, signed: bool) -> QParams:
        ends = np.array([self.ends.min(), self.ends.max()], float)
        two_steps = (max(ends[1], 0) - min(ends[0], 0)) / 127
        least, greatest = ends * _MARGIN + np.sign(ends) * two_steps
        found = QParams.spanning(float(least), float(greatest), signed)
        zero = (
            found.zero_point
        )  # the last integer at each end stands for what lies outside, unless it is zero
        low, high = (
            (-127.5, 127.5) if signed else (0.5 - zero if zero else -0.5, 254.5 - zero if zero < 255 else 0.5)
        )
        inside = self.ends.diff()[:, 0] >= self.least_spread
        frames = self.quietest.test(inside, found.scale, self.least_spread)
        test = RangeTest(low * found.scale, high * found.scale, self.least_spread, frames=frames)
        # If the samples are smooth, one speck excites the layers far beyond their ranges, at few positions.
        limit = _STEEPER * float(np.quantile(self.steepest or [0], _ORDINARY, method="lower"))
        steepest = limit if 0 < limit < ends[1] - ends[0] else None
        return found._replace(test=test._replace(pixels=self.levels.pixels(), steepest=steepest))


class Moments:
    """Mean, variance and (if `full`) covariance of the rows that a weight multiplies, and a few such rows.

    With `block`, the covariance is kept only within each run of so many columns.
    """

    def __init__(self, full: bool, block: int | None = None) -> None:
        self.full, self.block = full, block
        self.count = 0
        self.rows = torch.empty(0)  # one tensor, since many small ones would fragment the heap
        # For each block, the upper half of its sum of products, which is symmetric.
        self._bands: list[list[torch.Tensor]] = []
        self._waiting = 0  # rows in the buffer: a product of a few alone would only wait for memory
        self._random = torch.Generator().manual_seed(0)

    def add(self, rows: torch.Tensor, kept: int = 0) -> None:
        """So many of them are `kept`."""
        if not len(rows):
            return
        if not self.count:  # sums are taken around the first mean, or float32 would lose a small variance
            width = rows.shape[1]
            self._origin, self._sum, self._squares = rows.mean(0), torch.zeros(width), torch.zeros(width)
            block = self.block or width
            sizes, count = range(block, 0, -_BAND), width // block * self.full
            self._bands = [[torch.zeros(min(size, _BAND), size) for size in sizes] for _ in range(count)]
            self._buffer = torch.empty(_BAND if self.full else 0, width)
        centred = rows - self._origin
        self.count += len(rows)
        self._sum += centred.sum(0)
        self._squares += centred.square().sum(0)
        if self._bands:
            self._add_products(centred)
        if kept:
            self.rows = torch.cat([self.rows, rows[torch.randperm(len(rows), generator=self._random)[:kept]]])

    @property
    def mean(self) -> torch.Tensor:
        return self._origin + self._sum / self.count

    @property
    def variance(self) -> torch.Tensor:
        return (self._squares / self.count - (self._sum / self.count).square()).clamp(min=0)

    def take_covariance(self) -> torch.Tensor | None:
        """Where there is a single block."""
        return next(self.take_blocks(), None)

    def take_blocks(self) -> Iterator[torch.Tensor]:
        """Hands each block's covariance over, so that its memory is freed as soon as it has served."""
        if not self._bands:
            return
        self._multiply(self._buffer[: self._waiting])
        self._buffer = self._buffer[:0].clone()
        for offset in (self._sum / self.count).chunk(len(self._bands)):
            products, bands = torch.empty([len(offset)] * 2), self._bands.pop(0)
            while bands:
                band = bands.pop()
                start = len(products) - band.shape[1]
                own = slice(start, start + len(band))
                products[start:, own], products[own, start:] = band.T, band
            yield products.div_(self.count).addr_(offset, offset, alpha=-1)

    def _add_products(self, rows: torch.Tensor) -> None:
        if self._waiting + len(rows) > len(self._buffer):
            self._multiply(torch.cat([self._buffer[: self._waiting], rows]))
        else:
            self._buffer[self._waiting :][: len(rows)] = rows
            self._waiting += len(rows)

    def _multiply(self, rows: torch.Tensor) -> None:
        self._waiting = 0
        for bands, columns in zip(self._bands, rows.chunk(len(self._bands), 1), strict=True):
            for band in bands:
                later = columns[:, -band.shape[1] :]
                band.addmm_(later[:, : len(band)].T, later)


def some_of(count: int, most: int, random: np.random.Generator) -> np.ndarray:
    return np.sort(random.choice(count, min(most, count), replace=False))


def patches(
    x: torch.Tensor, node: ir.Node, kernel: tuple[int, ...], most: int, random: np.random.Generator
) -> torch.Tensor:
    """Up to `most` of the windows that a convolution reads, as rows ordered like its weight's columns."""
    pads = attribute(node, "pads")[: len(kernel)]
    windows = F.pad(x, [size for pad in pads[::-1] for size in (pad, pad)]) if any(pads) else x
    steps = zip(kernel, attribute(node, "strides"), attribute(node, "dilations"), strict=True)
    for axis, (size, stride, dilation) in enumerate(steps):
        windows = windows.unfold(2 + axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    windows = windows.movedim(1, 1 + len(kernel))  # (batch, *positions, channels, *kernel)
    positions = windows.shape[: 1 + len(kernel)]
    places = np.unravel_index(some_of(positions.numel(), most, random), positions)
    return torch.from_numpy(windows.numpy()[places]).flatten(1)
