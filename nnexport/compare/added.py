"""What a model adds to an input that its output resembles, as a denoiser's or an upscaler's does.

Such an output is mostly its input, so an error that is small beside it can undo the model's work.
"""

import numpy as np

_FEWEST_TO_FIT = 16  # values; a gain and an offset would explain fewer by chance


def added_squares(x: np.ndarray, y: np.ndarray, where: np.ndarray) -> np.ndarray | None:
    """For each sample, the squares of `y` with `x` taken away, and without. None if `x` is unlike `y`.

    `x` is brought to `y`'s shape by resizing or by cropping, and to its units. The closer way counts.
    """
    if x.dtype.kind != "f" or x.ndim != y.ndim or not x.ndim or x.shape[0] != y.shape[0] or not x.size:
        return None
    x = np.nan_to_num(x.astype(np.float32), posinf=0, neginf=0)
    is_larger = any(a > b for a, b in zip(x.shape, y.shape, strict=True))
    ways = (_at_shape(x, y.shape, crop) for crop in {False, is_larger})
    return min((_left_over(each, y, where) for each in ways), key=lambda squares: squares[0].sum())


def _at_shape(x: np.ndarray, shape: tuple[int, ...], crop: bool) -> np.ndarray:
    """Of more channels, the first are taken: a noise level or a mask usually follows the picture."""
    import torch  # only now, since a server imports the tasks and judges nothing

    for axis, size in enumerate(shape):
        if x.shape[axis] > size and (crop or (axis == 1 and x.ndim > 2)):
            x = np.take(x, np.arange(size) + (x.shape[axis] - size) // 2 * (axis > 1), axis)
        elif x.shape[axis] != size:
            rows = torch.tensor(np.moveaxis(x, axis, -1))
            lines = rows.reshape(1, -1, 1, rows.shape[-1])
            shrinks = size < x.shape[axis]
            lines = torch.nn.functional.interpolate(lines, (1, size), mode="bicubic", antialias=shrinks)
            x = np.moveaxis(lines.reshape(*rows.shape[:-1], size).numpy(), -1, axis)
    return x


def _left_over(x: np.ndarray, y: np.ndarray, where: np.ndarray) -> np.ndarray:
    """Each plane of a picture, or else each sample, gets a gain and an offset of its own."""
    shape = (len(y), y.shape[1] if y.ndim > 3 else 1, -1)
    counted = where.reshape(shape)
    x, y = (np.where(counted, each.reshape(shape), 0).astype(np.float64) for each in (x, y))
    if counted.shape[2] >= _FEWEST_TO_FIT:
        count = counted.sum(2, keepdims=True).clip(1)
        x, y = ((each - each.sum(2, keepdims=True) / count) * counted for each in (x, y))
        x *= (x * y).sum(2, keepdims=True) / (x * x).sum(2, keepdims=True).clip(1e-300)
    return np.square([y - x, y]).sum((2, 3))
