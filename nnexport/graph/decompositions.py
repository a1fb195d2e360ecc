"""ATen operations that the ONNX exporter gets wrong or lacks, written in ones that it translates well.

They apply to the traced program, so they cover every spelling: in place, as a method, or from a saved graph.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nnexport.graph.graph import same, same_shape

aten = torch.ops.aten


def _copy(self: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    """What `out[:, 0] = y` leaves in the graph. It has no derivative, which the sensitivity pass needs."""
    return src.to(self.dtype).expand_as(self).clone(memory_format=torch.contiguous_format)


def _used_part(src: Tensor, index: Tensor) -> Tensor:
    """torch takes a source that is larger than the index, and ONNX does not."""
    for axis, size in enumerate(index.shape):
        src = src if same(size, src.shape[axis]) else src.narrow(axis, 0, size)
    return src


def _neutral(reduce: str, dtype: torch.dtype) -> Any:
    if reduce in ("amax", "amin"):
        if dtype.is_floating_point:
            return -math.inf if reduce == "amax" else math.inf
        if dtype == torch.bool:
            return reduce == "amin"
        return torch.iinfo(dtype).min if reduce == "amax" else torch.iinfo(dtype).max
    return 1 if reduce == "prod" else 0


def _scatter_reduce(
    self: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    """ONNX has no mean, and always includes the old values."""
    reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    if include_self and reduce != "mean" and same_shape(src.shape, index.shape):
        return NotImplemented
    src = _used_part(src, index)
    if not include_self:
        self = self.scatter(dim, index, torch.full_like(src, _neutral(reduce, src.dtype)))
    if reduce != "mean":
        return self.scatter_reduce(dim, index, src, reduce)
    count = torch.full_like(self, int(include_self)).scatter_add(dim, index, torch.ones_like(src))
    rounding = None if self.is_floating_point() else "floor"
    return self.scatter_add(dim, index, src).div(count.clamp(min=1), rounding_mode=rounding)


def _scatter_combining(self: Tensor, dim: int, index: Tensor, src: Any, *, reduce: str) -> Tensor:
    src = src if isinstance(src, Tensor) else torch.full_like(index, src, dtype=self.dtype)
    return self.scatter_reduce(dim, index, _used_part(src, index), "sum" if reduce == "add" else "prod")


def _trimming(operation: Callable[..., Tensor]) -> Callable[..., Any]:
    def trimmed(self: Tensor, dim: int, index: Tensor, src: Tensor) -> Any:
        used = _used_part(src, index)
        return NotImplemented if used is src else operation(self, dim, index, used)

    return trimmed


def _spread(index: Tensor, dim: int, source: Tensor) -> Tensor:
    """One index for each slice along `dim` becomes one for each element."""
    sizes = [-1 if axis == dim % source.ndim else 1 for axis in range(source.ndim)]
    return index.long().reshape(sizes).expand_as(source)


def _index_reduce(
    self: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    return self.scatter_reduce(dim, _spread(index, dim, source), source, reduce, include_self=include_self)


def _index_add(self: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Any:
    """The exporter's ScatterND loses sums when ONNX Runtime's threads meet at a repeated index."""
    if not source.ndim:
        return NotImplemented
    return self.scatter_add(dim, _spread(index, dim, source), source if alpha == 1 else source * alpha)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.copy.default: _copy,
    aten.scatter.src: _trimming(aten.scatter.src),
    aten.scatter_add.default: _trimming(aten.scatter_add.default),
    aten.scatter.reduce: _scatter_combining,
    aten.scatter.value_reduce: _scatter_combining,
    aten.scatter_reduce.two: _scatter_reduce,
    aten.index_reduce.default: _index_reduce,
    aten.index_add.default: _index_add,
}
