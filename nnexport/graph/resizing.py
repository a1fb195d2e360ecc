"""`interpolate`, where ONNX's `Resize` would give another length or read other positions than torch.

torch multiplies the length by the factor in float64, and the positions by its inverse in float32.
ONNX Runtime uses float32 for the first and divides for the second. They disagree wherever a product is nearly
an integer.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nnexport import torch_private
from nnexport.graph.graph import same


def interpolate(
    average_pool: Callable[[int, Tensor, Any], Tensor | None],
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor | None:
    """None if the plain export is right. The mode "area" is `average_pool(axes, input, sizes)`."""
    old = input.shape[2:]
    given = size if scale_factor is None else scale_factor
    given = list(given) if isinstance(given, Sequence) else [given] * len(old)
    kinds = int | torch.SymInt if scale_factor is None else int | float
    if not all(isinstance(each, kinds) for each in given) or not input.is_floating_point():
        return None
    if mode == "area":
        return average_pool(len(old), input, given if scale_factor is None else _scaled(old, given))
    if scale_factor is None:
        if mode != "nearest" or all(map(_picks_alike, old, given)):
            return None
        steps = [torch.scalar_tensor(a) / torch.scalar_tensor(b) for a, b in zip(old, given, strict=True)]
        return _resampled(input, given, steps, mode, antialias)
    if all(x % 1 == 0 or (_is_exact(x, mode) and not antialias) for x in given):
        return None
    new = _scaled(old, given)
    if not (recompute_scale_factor or align_corners):
        return _resampled(input, new, [1 / x for x in given], mode, antialias)
    y = interpolate(average_pool, input, new, None, mode, align_corners, None, antialias)
    return F.interpolate(input, new, None, mode, align_corners, None, antialias) if y is None else y


def _scaled(lengths: Sequence[Any], factors: Sequence[float]) -> list[Any]:
    return [n * int(x) if x % 1 == 0 else torch.sym_int(n * x) for n, x in zip(lengths, factors, strict=True)]


def _is_exact(factor: float, mode: str) -> bool:
    """A factor a little over 1 leaves a short axis its length, and each side has its own rule for that."""
    if mode.startswith("nearest"):
        return math.log2(factor) % 1 == 0
    return float(np.float32(factor)) == factor and not 1 < factor < 1.5


def _picks_alike(old: Any, new: Any) -> bool:
    """Whether both take the same nearest neighbours. They do in a pyramid, whose lengths about double."""
    a, b = (torch_private.example_size(n, fallback=0) for n in (old, new))
    if isinstance(old, int) and isinstance(new, int):
        positions, x, y = np.arange(new, dtype=np.float32), np.float32(a), np.float32(b)
        return np.array_equal(np.floor(positions * (x / y)), np.floor(positions / (y / x)))
    symbols = [torch_private.size_expression(n).free_symbols for n in (old, new)]
    is_pyramid = symbols[0] == symbols[1] and abs(b - 2 * a) <= 1
    return is_pyramid or same(old, 1) or (a > 0 and same(new, b // a * old))


def _resampled(x: Tensor, lengths: Sequence[Any], steps: Sequence[Any], mode: str, antialias: bool) -> Tensor:
    """Along each axis, output element i is read at about `i * step`."""
    for axis, (length, step) in enumerate(zip(lengths, steps, strict=True), start=2):
        positions, last = torch.arange(length, dtype=x.dtype), x.shape[axis] - 1
        if mode.startswith("nearest"):
            centres = (positions if mode == "nearest" else positions + 0.5) * step
            x = x.index_select(axis, centres.long().clamp(max=last))
        elif step != 1:
            centres = (positions + 0.5) * step - 0.5
            if step < 1 and (mode != "bicubic" or antialias):  # an axis that keeps its length is copied
                centres = torch.where(positions[-1] == last, positions, centres)
            x = _filtered(x, axis, centres, max(step, 1) if antialias else 1, mode, antialias)
    return x


def _filtered(x: Tensor, axis: int, centres: Tensor, stretch: float, mode: str, antialias: bool) -> Tensor:
    """A weighted sum of the elements around each centre. Antialiasing stretches the kernel."""
    radius, last = (2 if mode == "bicubic" else 1) * stretch, x.shape[axis] - 1
    taken = (centres - radius).floor() + torch.arange(1, math.ceil(2 * radius) + 1)[:, None]
    distance = (taken - centres).abs() / stretch
    weights = (1 - distance).clamp(min=0)
    if mode == "bicubic":
        a, far = -0.5 if antialias else -0.75, distance.clamp(max=2)
        near = ((a + 2) * distance - (a + 3)) * distance.square() + 1
        weights = torch.where(distance < 1, near, a * (((far - 5) * far + 8) * far - 4))
    inside = taken.long().clamp(min=0).clamp(max=last)
    if antialias:  # it leaves out what lies past the edge, where the others repeat the edge
        weights = weights * (inside == taken)
        weights = weights / weights.sum(0)
    weights = weights[(..., *[None] * (x.ndim - axis - 1))]
    first, *others = (x.index_select(axis, inside[k]) * weights[k] for k in range(len(inside)))
    return sum(others, first)
