"""Centre and rescale a linear layer's input features, so that outlier channels do not waste the range.

    x @ W.T   is   ((x - shift) / s) @ (W * s).T + shift @ W.T

Raising s for an outlier channel makes the activations easier to round and the weights harder (SmoothQuant,
Xiao et al., 2023). We try a few strengths, and keep the one with the least predicted output error.
"""

from typing import NamedTuple

import numpy as np
import torch

from nnexport.precision.forms import CENTRED, QParams
from nnexport.precision.statistics import Moments, Ranges, headroom

# The exponents of (the feature's size, its weights' size) in s.
_STRENGTHS = ((0.25, 0.25), (0.5, 0.0), (0.5, 0.5), (0.75, 0.25))
# Where smoothing needs operations of its own, the factor by which it must cut the squared error.
_WORTH_SCALING, _WORTH_SHIFTING = 1.5, 1.5
_COMPENSATED = 0.4  # about what GPTQ leaves of the weights' squared error
_MOST_ROWS = 512
_SPARE_STEPS = 1.5  # at each end of a fixed range; rounding the zero point may take half a step
# A row outside a fixed range takes time, and among hundreds of features one often passes its extreme by a
# little. Not so behind an activation, whose rare peaks are far out: there, room costs more than it saves.
_ROOM = 1.2
_UNEVEN_TAPS = 4  # from this factor on, a kernel is worth rounding a second time
_LEAST_COLUMN = 1 / 2  # of the largest column of a weight whose input may have any size


class Smoothing(NamedTuple):
    scale: np.ndarray | None
    shift: np.ndarray | None
    qparams: QParams


def choose_smoothing(
    weight: np.ndarray,
    ranges: Ranges,
    moments: Moments,
    *,
    per_row: bool,
    free: bool,
    signed: bool,
    centred: bool = True,
    levels: int = 127,
    floor: float = -np.inf,
) -> Smoothing:
    """`per_row` is for activations that get a scale for each row; `free` if a LayerNorm absorbs it all.

    Only a `centred` input is shifted. `levels` is the largest integer of a weight. A fixed range reaches down
    to the input's `floor`, if it has one.
    """
    sample = torch.tensor(weight[:: -(-len(weight) // _MOST_ROWS)]).double()
    power = sample.square().mean(0)
    column_size = _floored(power.sqrt(), 0.1)
    rows, variance = moments.rows, moments.variance.double()
    best, least = Smoothing(None, None, CENTRED), torch.inf

    floored = floor > -np.inf
    lows = torch.full_like(ranges.low, floor) if floored else ranges.low
    room = headroom(moments.count) if floored else max(headroom(moments.count), _ROOM)
    middle = moments.mean if per_row else (lows + ranges.high) / 2
    for shift in (None, middle) if centred else (None,):
        offset = 0 if shift is None else shift
        low, high = ((end - offset) * room for end in (lows, ranges.high))
        size = (variance + (moments.mean - offset) ** 2).sqrt() if per_row else torch.maximum(-low, high)
        size = _floored(size.double(), 0.5)
        for own, theirs in ((0.0, 0.0), *_STRENGTHS):
            scale = (size**own / column_size**theirs).float()
            if per_row:
                qparams, step = _row_qparams((rows - offset) / scale, signed)
            else:
                qparams = _fixed_qparams(float((low / scale).min()), float((high / scale).max()))
                qparams, step = qparams._replace(floored=floored), qparams.scale
            weight_step = (sample * scale).abs().amax(1) / min(120, levels + 2)
            error = step**2 * (power * scale**2).sum()
            error += _COMPENSATED * weight_step.square().mean() * (variance / scale**2).sum()
            plain = shift is None and not own
            if not free and not plain:
                error *= _WORTH_SCALING * (1 if shift is None else _WORTH_SHIFTING)
            if error < least or plain:
                least = float(error)
                best = Smoothing(
                    None if plain else scale.numpy(), None if shift is None else shift.numpy(), qparams
                )
    return best


def with_even_columns(weight: np.ndarray, smoothing: Smoothing) -> Smoothing:
    """Raise the scale of each column whose weights are much smaller than another's.

    Small weights may mean large units, or a rare and huge value that the samples did not show. Rounding would
    lose those weights, and that value would set the scale of its whole row. With even columns, both errors
    stay small beside the result, whatever the input.
    """
    scale = np.ones(weight.shape[1], np.float32) if smoothing.scale is None else smoothing.scale
    size = np.sqrt(np.einsum("nk,nk->k", weight, weight, dtype=np.float64)) * scale
    if not size.min() < _LEAST_COLUMN * size.max():
        return smoothing
    factor = np.maximum(_LEAST_COLUMN / np.maximum(size / size.max(), 1e-9), 1)
    return smoothing._replace(scale=(scale * factor).astype(np.float32))


def with_even_taps(weight: np.ndarray, smoothing: Smoothing) -> Smoothing:
    """For a convolution in float: in a long kernel, a few large taps would set the step of all the others."""
    size = np.sqrt(np.square(weight, dtype=np.float64).mean((0, 1)))
    if not size.max() > _UNEVEN_TAPS * np.median(size) > 0:
        return smoothing
    scale = size.max() / size.clip(np.median(size))
    return smoothing._replace(scale=np.broadcast_to(scale, weight.shape[1:]).astype(np.float32))


def _floored(size: torch.Tensor, share: float) -> torch.Tensor:
    """Relative to the median, and not much below it: a feature that was near zero so far may not stay so."""
    typical = max(float(size.median()), float(size.max()) * 1e-4)
    return (size / typical).clamp(min=share) if typical else torch.ones_like(size)


def _fixed_qparams(low: float, high: float) -> QParams:
    """The first and the last integer stay free, since the file takes them for values outside the range."""
    margin = _SPARE_STEPS * (max(high, 0) - min(low, 0)) / 255 or 1
    return QParams.spanning(min(low, 0) - margin, max(high, 0) + margin)


def _row_qparams(rows: torch.Tensor, signed: bool) -> tuple[QParams, float]:
    """The zero point that makes the rows' own scales finest, and their root mean square."""
    zeros = (torch.tensor([CENTRED.zero_point]) if signed else torch.arange(4, 253, 4))[:, None]
    steps = torch.maximum(rows.amax(1) / (255 - zeros), -rows.amin(1) / zeros).double()
    typical = steps.square().mean(1).sqrt()
    return QParams(1.0, int(zeros[typical.argmin()])), float(typical.min())
