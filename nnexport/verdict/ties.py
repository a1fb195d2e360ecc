"""Hold a result to the reference that decided each near tie as the result did."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnexport.compare.closeness import alike
from nnexport.tensors import Batch
from nnexport.verdict.expected import Expected

_CLEARLY = 4  # another reference counts only where the result is this many times nearer to it
_SAME_ITEM = 0.25  # a distance, in units of each output's spread
_MOST_WORK, _LEAST_REACH = 1e8, 8  # values compared in matching one list; ranks that are tried regardless


class Aligned(NamedTuple):
    """One output and its reference. A list whose length varies also counts the items that it lost."""

    reference: np.ndarray
    result: np.ndarray
    tied: int = 0  # values that follow a near tie
    lost: int = 0
    items: int = 0


def align(expected: Expected, actual: Batch) -> dict[str, Aligned]:
    """An output whose shape is wrong is left out."""
    runs = [expected.outputs, *expected.alternatives]
    aligned, lists = {}, defaultdict(list)
    for name, reference in expected.outputs.items():
        axis = _varying_axis([run[name] for run in (*runs, actual)]) if expected.selects else None
        axis = expected.lists.get(name) if axis is None and alike(reference, actual[name]) else axis
        if axis is not None and reference.ndim == actual[name].ndim:
            lists[axis, tuple(run[name].shape[: axis + 1] for run in (*runs, actual))].append(name)
        elif alike(reference, actual[name]):
            others = (run[name] for run in expected.alternatives if run[name].shape == reference.shape)
            shape = actual[name].shape  # it keeps a batch axis of 1 that the original squeezes away
            aligned[name] = _nearest_values(
                reference.reshape(shape), [y.reshape(shape) for y in others], actual[name]
            )
    for (along, _), names in lists.items():
        aligned |= _match_items(names, along, runs, actual, expected.reach)
    return aligned


def _varying_axis(arrays: Sequence[np.ndarray]) -> int | None:
    if len({y.ndim for y in arrays}) > 1:
        return None
    axes = [axis for axis in range(arrays[0].ndim) if len({y.shape[axis] for y in arrays}) > 1]
    return axes[0] if len(axes) == 1 else None


@np.errstate(all="ignore")
def _nearest_values(reference: np.ndarray, others: Sequence[np.ndarray], result: np.ndarray) -> Aligned:
    chosen = reference
    for other in others:
        if reference.dtype.kind == "f":
            nearer = (_CLEARLY * np.abs(result - other) < np.abs(result - chosen)) | (result == other)
        else:
            nearer = result == other
        chosen = np.where(nearer, other, chosen)
    return Aligned(chosen, result, int((chosen != reference).sum()) if others else 0)


def _match_items(
    names: Sequence[str], axis: int, runs: Sequence[Batch], actual: Batch, reach: int
) -> dict[str, Aligned]:
    """Outputs that list the same items, such as boxes and their labels, are matched together, as sets."""

    def items(run: Batch) -> list[np.ndarray]:
        """Each output as (list, item, value)."""
        shapes = (run[name].shape for name in names)
        sizes = ((int(np.prod(s[:axis])), s[axis], int(np.prod(s[axis + 1 :]))) for s in shapes)
        return [run[name].reshape(size) for name, size in zip(names, sizes, strict=True)]

    results, references = items(actual), [items(run) for run in runs]
    length, lengths = results[0].shape[1], [each[0].shape[1] for each in references]
    if not length or not max(lengths):
        empty = {name: np.take(actual[name], [], axis) for name in names}
        return {name: Aligned(y, y, 0, max(length, min(lengths)), lengths[0]) for name, y in empty.items()}
    spreads = [_spread(y) for y in references[int(np.argmax(lengths))]]
    varies = set(lengths) != {length}
    reach += 2 * (max(length, *lengths) - min(length, *lengths) + 1) * varies
    chosen, distance = _nearest_items(results, references, spreads, reach)
    lost = 0
    if varies:  # the shortest list holds the items that no tie can take away
        certain = references[int(np.argmin(lengths))]
        lost = int((_nearest_items(certain, [results], spreads, reach)[1] > _SAME_ITEM).sum())
    else:
        stay = ~(_CLEARLY * distance < _distance(results, references[0], spreads))
        chosen = [np.where(stay[..., None], a, b) for a, b in zip(references[0], chosen, strict=True)]
    return {
        name: Aligned(
            y.reshape(actual[name].shape),
            actual[name],
            abs(length - lengths[0]) * y[:, 0].size if varies else int((y != plain).sum()),
            lost,
            len(y) * lengths[0] * varies,
        )
        for name, y, plain in zip(names, chosen, references[0], strict=True)
    }


def _spread(y: np.ndarray) -> np.ndarray | None:
    """Of each value of an item; None for labels and indices, which are equal or not."""
    if y.dtype.kind != "f":
        return None
    y = np.where(np.isfinite(y), y, 0).astype(np.float64)
    return np.maximum(y.std((0, 1)), 0.1 * np.abs(y).mean((0, 1))) + 1e-30


@np.errstate(all="ignore")
def _distance(
    a: Sequence[np.ndarray], b: Sequence[np.ndarray], spreads: Sequence[np.ndarray | None]
) -> np.ndarray:
    squares = (
        x != y if spread is None else np.where(x == y, 0, (x - y) / spread) ** 2
        for x, y, spread in zip(a, b, spreads, strict=True)
    )
    return np.sqrt(np.mean([square.mean(-1) for square in squares], 0))


def _nearest_items(
    wanted: Sequence[np.ndarray],
    pools: Sequence[Sequence[np.ndarray]],
    spreads: Sequence[np.ndarray | None],
    reach: int,
) -> tuple[list[np.ndarray], np.ndarray]:
    """For each item, the nearest one of any pool within `reach` ranks, and its distance."""
    reach = min(reach, max(_LEAST_REACH, int(_MOST_WORK / max(1, sum(y.size for y in wanted)))))
    best = [np.zeros(y.shape, like.dtype) for y, like in zip(wanted, pools[0], strict=True)]
    least, ranks = np.full(wanted[0].shape[:2], np.inf), np.arange(wanted[0].shape[1])
    for pool in (pool for pool in pools if pool[0].shape[1]):
        for shift in sorted(range(-reach, reach + 1), key=abs):
            found = [y[:, (ranks + shift).clip(0, y.shape[1] - 1)] for y in pool]
            nearer = (distance := _distance(wanted, found, spreads)) < least
            least[nearer] = distance[nearer]
            for kept, y in zip(best, found, strict=True):
                kept[nearer] = y[nearer]
    return best, least
