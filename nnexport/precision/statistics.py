"""Streamed statistics of activations. None of them grows with the number of samples."""

import numpy as np
import onnx_ir as ir
import torch
import torch.nn.functional as F

from nnexport.export.editing import attribute
from nnexport.precision.forms import QParams

_BINS = 2048
# Clipping hits the strongest responses, and always in one direction, so it costs more than its square.
_CLIPPING_WEIGHT = 8.0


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


class ClippingHistogram:
    """Counts between known bounds, from which the range with the least error follows."""

    def __init__(self, low: float, high: float) -> None:
        self.low, self.high = min(low, 0.0), max(high, 0.0)
        self.counts = torch.zeros(_BINS, dtype=torch.float64)
        self.rows = 0

    def add(self, x: torch.Tensor) -> None:
        self.rows += x.numel() // max(x.shape[1], 1)
        if self.high > self.low:
            self.counts += torch.histc(x, _BINS, self.low, self.high)
            zero = min(int(-self.low / (self.high - self.low) * _BINS), _BINS - 1)
            self.counts[zero] -= x.numel() - torch.count_nonzero(x)  # zero is always exact

    def qparams(self, bounds: tuple[float, float], signed: bool) -> QParams:
        """The range stays inside `bounds`, because its ends stand in for the activation that sets them."""
        counts = self.counts.clamp(min=0).numpy()
        centres = self.low + (np.arange(_BINS) + 0.5) * (self.high - self.low) / _BINS
        shares = np.linspace(1, 0.2, 33)
        lows, highs = self.low * shares, self.high * shares
        below = (np.maximum(lows[:, None] - centres, 0) ** 2 * counts).sum(1)
        above = (np.maximum(centres - highs[:, None], 0) ** 2 * counts).sum(1)
        span = 2 * np.maximum(-lows[:, None], highs) if signed else highs - lows[:, None]
        error = (span / 255) ** 2 / 12 * counts.sum() + _CLIPPING_WEIGHT * (below[:, None] + above)
        low, high = np.unravel_index(error.argmin(), error.shape)
        ends = np.array([lows[low], highs[high]]) * headroom(self.rows) if self.high > self.low else [-1, 1]
        return QParams.spanning(max(float(ends[0]), bounds[0]), min(float(ends[1]), bounds[1]), signed)


class Moments:
    """Mean, variance and (if `full`) covariance of the rows that a weight multiplies, and a few such rows."""

    def __init__(self, full: bool, kept_per_batch: int = 0) -> None:
        self.full, self.kept_per_batch = full, kept_per_batch
        self.count = 0
        self.rows: list[torch.Tensor] = []
        self._random = torch.Generator().manual_seed(0)

    def add(self, rows: torch.Tensor) -> None:
        if not len(rows):
            return
        if not self.count:  # sums are taken around the first mean, or float32 would lose a small variance
            width = rows.shape[1]
            self._origin, self._sum, self._squares = rows.mean(0), torch.zeros(width), torch.zeros(width)
            self._products = torch.zeros(width, width) if self.full else None
        centred = rows - self._origin
        self.count += len(rows)
        self._sum += centred.sum(0)
        self._squares += centred.square().sum(0)
        if self._products is not None:
            self._products.addmm_(centred.T, centred)
        if self.kept_per_batch:
            self.rows.append(rows[torch.randperm(len(rows), generator=self._random)[: self.kept_per_batch]])

    @property
    def mean(self) -> torch.Tensor:
        return self._origin + self._sum / self.count

    @property
    def variance(self) -> torch.Tensor:
        return (self._squares / self.count - (self._sum / self.count).square()).clamp(min=0)

    def take_covariance(self) -> torch.Tensor | None:
        """Hands the matrix over, so that its memory is freed as soon as it has served."""
        products, self._products = self._products, None
        offset = self._sum / self.count
        return None if products is None else products.div_(self.count).addr_(offset, offset, alpha=-1)


def patches(x: torch.Tensor, node: ir.Node, kernel: tuple[int, ...], most: int) -> torch.Tensor:
    """Up to `most` of the windows that a convolution reads, as rows ordered like its weight's columns."""
    pads = attribute(node, "pads")[: len(kernel)]
    windows = F.pad(x, [size for pad in pads[::-1] for size in (pad, pad)])
    steps = zip(kernel, attribute(node, "strides"), attribute(node, "dilations"), strict=True)
    for axis, (size, stride, dilation) in enumerate(steps):
        windows = windows.unfold(2 + axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    windows = windows.movedim(1, 1 + len(kernel))  # (batch, *positions, channels, *kernel)
    positions = windows.shape[: 1 + len(kernel)]
    chosen = torch.randperm(positions.numel(), generator=torch.Generator().manual_seed(0))[:most]
    return windows[tuple(map(torch.from_numpy, np.unravel_index(chosen.numpy(), positions)))].flatten(1)
