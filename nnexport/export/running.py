"""Cumulative products and extremes. ONNX has only the cumulative sum."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def halvings(length: Any) -> int:
    """How often a length can be halved until nothing is left; for a dynamic one, at most."""
    return (length if isinstance(length, int) else torch.iinfo(torch.int32).max).bit_length()


def running(combine: Callable[[Tensor, Tensor], Tensor], neutral: Any, x: Tensor, dim: int) -> Tensor:
    """Each step doubles the number of earlier elements that a position has taken in.

    What lies before the first is `neutral`. A maximum needs none, as it may take the first in twice.
    """
    if not x.ndim:
        return x.clone()
    y = x.movedim(dim, 0)  # whole rows are gathered far faster than single values
    steps = halvings(y.shape[0] - 1)
    y = y if neutral is None else torch.cat([y.new_full((1, *y.shape[1:]), neutral), y])
    earlier = (torch.arange(y.shape[0]) - 2 ** torch.arange(steps)[:, None]).clamp(min=0)
    for step in range(steps):
        y = combine(y, y.index_select(0, earlier[step]))
    return (y if neutral is None else y[1:]).movedim(0, dim)


def _cumprod(self: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    if self.is_complex():
        return NotImplemented
    return running(
        torch.mul, 1, self.to(dtype or (self.dtype if self.is_floating_point() else torch.int64)), dim
    )


def _extremes(self: Tensor, dim: int, *, largest: bool) -> tuple[Tensor, Tensor]:
    """The index is that of the last of equal values. From a NaN on, all is NaN."""
    if not self.ndim:
        return self.clone(), torch.zeros_like(self, dtype=torch.int64)
    x = (self if self.is_floating_point() else self.long()).movedim(dim, -1)
    combine = torch.maximum if largest else torch.minimum
    values = running(combine, None, x, -1)
    if x.is_floating_point():  # runtimes differ in the maximum of NaN and a number
        values = torch.where(x.isnan().to(x.dtype).cumsum(-1) > 0, math.nan, values)
    records = torch.where((x == values) | (x != x), torch.arange(x.shape[-1], dtype=torch.int32), 0)
    return values.to(self.dtype).movedim(-1, dim), running(torch.maximum, None, records, -1).long().movedim(
        -1, dim
    )


RUNNING: dict[Any, Callable[..., Any]] = {
    aten.cumprod.default: _cumprod,
    aten.cummax.default: partial(_extremes, largest=True),
    aten.cummin.default: partial(_extremes, largest=False),
}
