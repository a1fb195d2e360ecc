"""The quietest frame of a signal or a picture, so that the guard can test for a quieter one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

_FRAMES, _LONGEST = 8, 256  # along each axis of a sample, unless a frame would have more positions there
_VALUES, _FEWEST_POINTS = 64, 4  # about so many values are read of a frame, from at least so many positions
_QUIETER = 1 / 2  # than any frame of the samples


class Frames(NamedTuple):
    """A frame's spread is that of its liveliest channel. A constant one, such as padding, passes."""

    strides: tuple[int, ...]  # only every so many positions along each axis are read
    points: tuple[int, ...]  # and a frame has so many of those
    least_spread: float = 0.0


class QuietestFrames:
    """Of each sample of a value, the least spread of a frame."""

    def __init__(self) -> None:
        self._frames: Frames | None = None
        self._spreads = torch.empty(0)

    def add(self, x: torch.Tensor) -> None:
        self._frames = self._frames or _frames_for(x.shape[1:])
        self._spreads = torch.cat([self._spreads, _quietest(x, self._frames)])

    def test(self, counted: torch.Tensor, step: float, enough: float) -> Frames | None:
        """From the `counted` samples. A spread of `enough` always passes.

        None if the samples themselves have frames that rounding wipes out: the verdict has seen those.
        """
        spreads = self._spreads[counted]
        least = min(float(spreads.min()) * _QUIETER, enough) if len(spreads) else 0
        return self._frames._replace(least_spread=least) if self._frames and least > step else None


def _frames_for(shape: Sequence[int]) -> Frames:
    """Without points, if a sample has no positions, or too few for two frames."""
    channels, *sizes = shape or [1]
    long_axes = max(sum(size > _FRAMES for size in sizes), 1)
    wanted = math.ceil(max(_VALUES / channels, _FEWEST_POINTS) ** (1 / long_axes))
    lengths = [min(max(size // _FRAMES, wanted), _LONGEST, size) for size in sizes]
    if len(sizes) > 3 or all(size < 2 * length for size, length in zip(sizes, lengths, strict=True)):
        return Frames((), ())
    strides = tuple(max(length // wanted, 1) for length in lengths)
    return Frames(strides, tuple(length // stride for length, stride in zip(lengths, strides, strict=True)))


def _quietest(x: torch.Tensor, frames: Frames) -> torch.Tensor:
    """As the guard computes it. The frames at both ends are shorter where the size is no multiple."""
    if not frames.points:
        return torch.zeros(len(x))
    x = x[tuple(slice(None, None, stride) for stride in (1, 1, *frames.strides))]
    missing = [-size % points for size, points in zip(x.shape[2:], frames.points, strict=True)]
    pads = [side for count in reversed(missing) for side in (count // 2, count - count // 2)]
    pool = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[len(missing) - 1]
    above, below = (pool(F.pad(y, pads, value=-math.inf), frames.points) for y in (x, -x))
    spreads = (above + below).amax(1).flatten(1)
    return spreads.where(spreads > 0, math.inf).amin(1)
