"""Tell the values of an output that the user reads from those that are masked or belong to padding."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

_CLAMP = 8  # a value beyond this that came out exactly was filled in or clamped, not computed
MASKED, _ROUNDING = -1e5, 1e-6  # a logit that is added to a mask of -1e9 shows only in its last bits
_MASK_CUTS = (-64, -512, -4096)


@np.errstate(all="ignore")
def filled(reference: np.ndarray, result: np.ndarray) -> np.ndarray:
    """Large constants that came out right, such as the -1e9 of `masked_fill`. They say nothing of drift."""
    size = np.abs(reference)
    found = (size > _CLAMP) & (reference == result)
    if not size.max(initial=0) < -MASKED:
        found |= (reference < MASKED) & (np.abs(result - reference) < _ROUNDING * size)
    return found


def masked(values: np.ndarray, classes: int | None = None) -> np.ndarray:
    """Values that lie far below all others, with a gap between, as after adding a mask of -1e4.

    All scores along the axis of the `classes` may lie a hundred below those of another position, as GPT-2's.
    """
    lowest = np.fmin.reduce(values, axis=None, initial=0)
    for cut in _MASK_CUTS:
        if lowest < cut:
            below = values < cut
            if classes is not None and cut == _MASK_CUTS[0] and below.all(classes).any():
                continue
            if not below.all() and (below | (values > cut / 2)).all():
                return below
    return np.zeros(values.shape, bool)


def padding(inputs: Mapping[str, np.ndarray], shape: Sequence[int], axes: Sequence[int]) -> np.ndarray | None:
    """The padded positions along one of `axes` of an output, ready to broadcast. Samples lie along axis 0.

    Padding is a run of one token or vector at either end of an input. Where there is none, a mask says it.
    This is a guess, so it may only tighten the verdict.
    """
    for find in (_repeated_ends, _masked_out):
        for name, x, axis in _sequences(inputs, shape, axes):
            if (found := find(name, x)) is not None and found.any() and not found.all():
                found = found[:, np.arange(shape[axis]) * x.shape[1] // shape[axis]]
                return np.expand_dims(found, [n for n in range(1, len(shape)) if n != axis])
    return None


def _sequences(
    inputs: Mapping[str, np.ndarray], shape: Sequence[int], axes: Sequence[int]
) -> Iterator[tuple[str, np.ndarray, int]]:
    """Each input as (sample, position, feature), with the output's axis that follows those positions."""
    for name, x in inputs.items():
        pairs = [(own, axis) for own in range(1, x.ndim) for axis in axes if x.shape[own] == shape[axis]]
        if not pairs and len(axes) == 1 and 1 < x.ndim < 4:  # subsampled, as the frames of a speech model are
            pairs = [(1 + int(np.argmax(x.shape[1:])), axes[0])]
        for own, axis in pairs if x.ndim and x.size and len(x) == shape[0] else ():
            yield name, np.moveaxis(x, own, 1).reshape(len(x), x.shape[own], -1), axis


def _is_mask(x: np.ndarray) -> bool:
    return bool(((x == 0) | (x == 1)).all()) and x.shape[2] == 1


def _repeated_ends(_name: str, x: np.ndarray) -> np.ndarray | None:
    if _is_mask(x):
        return None
    found = np.zeros(x.shape[:2], bool)
    for order in (slice(None), slice(None, None, -1)):
        run = np.logical_and.accumulate((x[:, order] == x[:, order][:, :1]).all(2), axis=1)
        found[:, order] |= run & (run.sum(1, keepdims=True) > 1)
    return found


def _masked_out(name: str, x: np.ndarray) -> np.ndarray | None:
    """Torch's padding masks are true on padding, and Hugging Face's attention masks on the real tokens."""
    if not _is_mask(x) or "type" in name or "segment" in name:
        return None
    ones = x[:, :, 0] == 1
    return ones if "pad" in name.lower() or not ones.any(1).all() else ~ones
