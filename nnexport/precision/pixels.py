"""Recognize an 8-bit picture behind its normalization, so that rounding gives its own integers back."""

from typing import NamedTuple

import numpy as np
import torch

_MOST_CHANNELS = 4
_READ = 1024  # about so many values of each channel of a batch
_FEWEST_LEVELS = 64  # with fewer, a channel may lie on the grid by chance
_TOLERANCE = 0.01  # of a step


class Pixels(NamedTuple):
    """In each channel, `real = low + step * integer`, with an integer from 0 to 255."""

    lows: tuple[float, ...]
    steps: tuple[float, ...]

    @property
    def zeros(self) -> np.ndarray:
        """Where each channel has the real zero, with which a convolution pads. It is seldom an integer."""
        return -np.array(self.lows) / self.steps

    def along_channels(self, axes: int) -> tuple[np.ndarray, np.ndarray]:
        """The lows and the steps, for an array with so many axes after that of the channels."""
        lows, steps = (np.array(x, np.float32).reshape(-1, *[1] * axes) for x in self)
        return lows, steps


class Levels:
    """The distinct values of each channel, for as long as they could be those of 8 bits."""

    def __init__(self) -> None:
        self._seen: list[torch.Tensor] | None = []

    def add(self, x: torch.Tensor) -> None:
        if self._seen is None or x.ndim < 3 or x.shape[1] > _MOST_CHANNELS:
            self._seen = None
            return
        rows = x.transpose(0, 1).flatten(1)
        some = torch.column_stack([rows[:, :: rows.shape[1] // _READ | 1], *rows.aminmax(dim=1)])
        seen = [torch.cat(both).unique() for both in zip(some, self._seen or some, strict=False)]
        self._seen = seen if max(map(len, seen)) <= 256 else None

    def pixels(self) -> Pixels | None:
        """Only if each channel shows both 0 and 255: then no later picture can leave the range."""
        if not self._seen or min(map(len, self._seen)) < _FEWEST_LEVELS:
            return None
        levels = [x.double().numpy() for x in self._seen]
        pixels = Pixels(tuple(float(x[0]) for x in levels), tuple(float(x[-1] - x[0]) / 255 for x in levels))
        integers = np.concatenate([(x - low) / step for x, low, step in zip(levels, *pixels, strict=True)])
        on_grid = np.abs(integers - integers.round()).max() < _TOLERANCE
        return pixels if on_grid and np.abs(pixels.zeros - 127.5).max() < 128 else None
