"""Round a weight to integers, with a scale for each row or group, so that no kernel can overflow on it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from nnexport.export.editing import laid_out
from nnexport.precision.forms import INT8, WeightFormat

PAIR_LIMIT = 128  # 255 * 128 still fits the 16 bits in which CPUs without VNNI add two products
_SUM_LIMIT = 2**30  # half of the 32-bit accumulator for the products, and half for the bias
_DAMPING = 0.05
_TURNS, _MOST_AT_ONCE = 128, 16  # columns are rounded in at least so many turns, and at most so many in one
_DEALT_TO = 8
_ROWS_AT_ONCE = 4096
_GROUP_RANGES = (0.8, 0.85, 0.9, 0.95, 1.0, 1.05, 1.1)  # as shares of a group's largest weight


@dataclass
class Gptq:
    """How the columns not yet rounded can make up for each rounding error, given the inputs' covariance.

    This is GPTQ (Frantar et al., 2022). Columns are taken in order of falling variance, a few in each turn.
    """

    order: np.ndarray
    spill: np.ndarray  # [i, j] for j in a later turn than i: how much of column i's error to add to column j
    variance: np.ndarray  # of each column's input, in their own order
    reach: float = np.inf  # by how many steps a weight may move, to make up for others

    @classmethod
    def from_covariance(cls, covariance: torch.Tensor, samples: int, reach: float = np.inf) -> "Gptq":
        variance = covariance.diagonal().clamp(min=0)
        nothing = cls(
            np.arange(len(variance)), np.zeros_like(covariance.numpy()), np.ones(len(variance), "f")
        )
        if not variance.max() > 0:
            return nothing
        order = variance.argsort(descending=True, stable=True)[_dealt(len(variance))]
        # Worked out on correlations, so that outlier channels neither set the damping nor ruin float32.
        # An input that never moved in calibration may move later, so it counts as small, not as zero.
        deviation = (variance[order] + 0.01 * variance.median() + 1e-10 * variance.max()).sqrt()
        backwards = order.flip(0)
        matrix = covariance[backwards][:, backwards].div_(deviation.flip(0)).div_(deviation.flip(0)[:, None])
        matrix.diagonal().fill_(1 + _DAMPING + 0.25 * len(order) / samples)  # few samples: trust it less
        lower, failed = torch.linalg.cholesky_ex(matrix)
        if failed:
            return nothing
        factor = lower.flip(0, 1).mul_(deviation[:, None])  # upper triangular: covariance = factor @ factor.T
        for turn in _turns(len(order)):
            above = factor[: turn.start, turn]
            above.copy_(torch.linalg.solve_triangular(factor[turn, turn], above, upper=True, left=False))
        return cls(order.numpy(), factor.numpy(), variance.numpy(), reach)


def _turns(columns: int) -> list[slice]:
    size = min(max(columns // _TURNS, 1), _MOST_AT_ONCE)
    return [slice(start, start + size) for start in range(0, columns, size)]


def _dealt(columns: int) -> np.ndarray:
    """Neighbouring ranks go to different turns: they are often one channel at neighbouring pixels."""
    ranks = np.arange(columns)
    return np.lexsort((ranks % _DEALT_TO, ranks // (_DEALT_TO * _turns(columns)[0].stop)))


def scales_for_bias(bias: np.ndarray) -> np.ndarray:
    """The finest at which a bias fits the accumulator. It has been divided by the input's scale."""
    return np.abs(bias) / (_SUM_LIMIT / 2)


def row_scales(
    weight: np.ndarray, pairs: np.ndarray, least: np.ndarray | None = None, largest: int = INT8.largest
) -> np.ndarray:
    """The finest scales, from `least` on, at which every weight, pair and sum of products stays in range."""
    size, columns = np.abs(weight), weight.T
    scale = size.max(1) / np.float32(largest)
    for start in range(0, len(pairs), _MOST_AT_ONCE):
        first, second = pairs[start : start + _MOST_AT_ONCE].T
        scale = np.maximum(scale, np.abs(columns[first] + columns[second]).max(0) / PAIR_LIMIT)
    scale = np.maximum(scale, size.sum(1) * 255.0 / _SUM_LIMIT)
    return scale if least is None else np.maximum(scale, least)


def round_weight(
    weight: np.ndarray,
    pairs: np.ndarray,
    gptq: Sequence[Gptq] = (),
    smoothing: np.ndarray | None = None,
    least: np.ndarray | None = None,
    weight_format: WeightFormat = INT8,
) -> tuple[np.ndarray, np.ndarray]:
    """Integer values and row scales for `weight * smoothing`. Kernels add the columns in `pairs` first.

    `gptq` has one entry for each of several equal runs of columns. No pair lies across two of them.
    No row gets a finer scale than its `least`.
    """
    factor = np.ones(weight.shape[1], np.float32) if smoothing is None else smoothing
    if weight_format.group_size:
        parts = (weight[start : start + _ROWS_AT_ONCE] for start in range(0, len(weight), _ROWS_AT_ONCE))
        rounded = [
            _round_groups(part * factor, factor, gptq, weight_format.group_size, weight_format.largest)
            for part in parts
        ]
        return np.concatenate([x for x, _ in rounded]), np.concatenate([x for _, x in rounded])
    values, scale = np.empty(weight.shape, np.int8, order="F"), np.empty(len(weight), np.float32)
    largest = weight_format.largest
    for start in range(0, len(weight), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        steps = laid_out(weight[rows].T).T  # all that follows goes column by column
        steps *= factor
        finest = row_scales(steps, pairs, None if least is None else least[rows], largest)
        scale[rows] = np.where(finest > 0, np.maximum(finest, 1e-30), max(finest.max(), 1e-12))
        steps /= scale[rows, None]
        values[rows] = (
            _round_gptq(steps, pairs, (-largest, largest), gptq, factor)
            if gptq
            else _round_to_nearest(steps, pairs, largest)
        )
    return values, scale


def _round_groups(
    weight: np.ndarray, smoothing: np.ndarray, gptq: Sequence[Gptq], size: int, largest: int
) -> tuple[np.ndarray, np.ndarray]:
    """Few bits need every level, so a scale's sign is chosen to put a group's largest weight on the lowest.

    Of several ranges, each group takes the one with the least error where its inputs vary most.
    """
    columns, ends = weight.shape[1], (-largest - 1, largest)
    groups = F.pad(torch.tensor(weight), (0, -columns % size)).unflatten(1, (-1, size))
    importance = (
        torch.tensor(np.concatenate([x.variance for x in gptq]) ** 0.5 / smoothing)
        if gptq
        else torch.ones(columns)
    )
    importance = F.pad(importance + 0.1 * importance.median(), (0, -columns % size)).view(-1, size)
    whole = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / ends[0]
    whole = torch.where(whole.abs() > 1e-30, whole, 1e-30)
    errors = [
        ((groups / scale).round_().clamp_(*ends).mul_(scale).sub_(groups).square_().mul_(importance)).sum(2)
        for scale in (whole * share for share in _GROUP_RANGES)
    ]
    scale = (whole[..., 0] * torch.tensor(_GROUP_RANGES)[torch.stack(errors).argmin(0)]).numpy()
    factor = 1 / scale.repeat(size, 1)[:, :columns]
    steps, pairs = weight * factor, np.zeros((0, 2), int)
    values = (
        _round_gptq(steps, pairs, ends, gptq, (factor * smoothing).T) if gptq else np.rint(steps).clip(*ends)
    )
    return values.astype(np.int8, order="C"), scale


def _round_to_nearest(steps: np.ndarray, pairs: np.ndarray, largest: int) -> np.ndarray:
    values = np.rint(steps).clip(-largest, largest)
    _limit_pairs(values.T, pairs)  # both of a pair may have been rounded up
    return values


def _limit_pairs(columns: np.ndarray, pairs: np.ndarray) -> None:
    """Move the second of each pair towards zero, which breaks no other pair, until their sum is in range."""
    while len(pairs):
        sums = np.add(columns[pairs[:, 0]], columns[pairs[:, 1]], dtype=np.int16, casting="unsafe")
        if np.abs(sums).max(initial=0) <= PAIR_LIMIT:
            return
        which, rows = np.nonzero(np.abs(sums) > PAIR_LIMIT)
        columns[pairs[which, 1], rows] -= np.sign(sums[which, rows])


def _round_gptq(
    steps: np.ndarray, pairs: np.ndarray, ends: tuple[int, int], gptq: Sequence[Gptq], smoothing: np.ndarray
) -> np.ndarray:
    values, width = np.empty(steps.shape, np.int8, order="F"), steps.shape[1] // len(gptq)
    for number, own in enumerate(gptq):
        run = slice(number * width, (number + 1) * width)
        inside = pairs[pairs[:, 0] // width == number] - run.start
        values[:, run] = _round_columns(steps[:, run], inside, ends, own, smoothing[run])
    return values


def _round_columns(
    steps: np.ndarray, pairs: np.ndarray, ends: tuple[int, int], gptq: Gptq, smoothing: np.ndarray
) -> np.ndarray:
    """Each column first takes on what it can of the errors of those that were rounded before it."""
    order, places = gptq.order, np.sort(np.argsort(gptq.order)[pairs], axis=1)
    values = np.empty(steps.shape[::-1], np.int8)
    errors = np.empty(values.shape, np.float32)  # in the order of rounding, and without the smoothing
    for turn in _turns(len(order)):
        columns = order[turn]
        wanted, factor = steps.T[columns], smoothing[columns].reshape(len(columns), -1)
        spill, earlier = map(torch.from_numpy, (gptq.spill[: turn.start, turn], errors[: turn.start]))
        moved = ((spill.T @ earlier).numpy() * factor).clip(-gptq.reach, gptq.reach)
        values[columns] = np.rint(wanted + moved).clip(*ends)
        _limit_pairs(values, order[places[(turn.start <= places[:, 1]) & (places[:, 1] < turn.stop)]])
        errors[turn] = (wanted - values[columns]) / factor
    return values.T
