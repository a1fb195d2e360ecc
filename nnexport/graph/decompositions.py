"""ATen operations that the ONNX exporter gets wrong or lacks, written in ones that it translates well.

They apply to the traced program, so they cover every form: in place, as a method, or from a saved graph.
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


def _index_put(self: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Any:
    """With `accumulate` it is an `index_add`, once the cells that the indices can reach are numbered."""
    masks = [x for x in indices if x is not None and x.dtype in (torch.bool, torch.uint8)]
    if not accumulate or len(masks) == len(indices):  # a mask repeats no cell
        return NotImplemented
    count = len(indices) + sum(mask.ndim - 1 for mask in masks)
    cells, rest = self.flatten(0, count - 1), self.shape[count:]
    chosen = aten.index.Tensor(torch.arange(cells.shape[0]).reshape(self.shape[:count]), indices)
    added = values.expand((*chosen.shape, *rest)).reshape(chosen.numel(), *rest)
    return _index_add(cells, 0, chosen.flatten(), added).reshape(self.shape)


def _diagonal_scatter(self: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """What a write to `x.diagonal()` leaves in the graph."""
    x = self.movedim((dim1, dim2), (-2, -1))
    rows, columns = torch.arange(x.shape[-2])[:, None], torch.arange(x.shape[-1])
    values = src.index_select(-1, (rows[:, 0] + min(offset, 0)).clamp(0, src.shape[-1] - 1))
    return torch.where(columns - rows == offset, values[..., None], x).movedim((-2, -1), (dim1, dim2))


def _ignoring_nan(compare: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda a, b: torch.where(compare(a, b) | (b != b), a, b)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """The exporter's gives -pi where `y` is zero and `x` is negative, and the wrong sign where `x` is -0."""
    half_turn = torch.where(y < 0, -math.pi, math.pi)
    slope = torch.atan(y / x)
    return torch.where(x == 0, y.sign() * (math.pi / 2), torch.where(x < 0, slope + half_turn, slope))


def _angle(self: Tensor) -> Any:
    return _atan2(*torch.view_as_real(self).unbind(-1)[::-1]) if self.is_complex() else NotImplemented


def _complex_product(self: Tensor, other: Any) -> Any:
    """The exporter multiplies complex tensors by one another, but not by a number such as `1j`."""
    if not (isinstance(other, complex) or (self.is_complex() and isinstance(other, int | float))):
        return NotImplemented
    a, b = torch.view_as_real(self).unbind(-1) if self.is_complex() else (self * 1.0, self * 0.0)
    c, d = complex(other).real, complex(other).imag
    return torch.view_as_complex(torch.stack([a * c - b * d, a * d + b * c], -1))


def _complex_exp(self: Tensor) -> Any:
    if not self.is_complex():
        return NotImplemented
    a, b = torch.view_as_real(self).unbind(-1)
    return torch.view_as_complex(torch.stack([a.exp() * b.cos(), a.exp() * b.sin()], -1))


def _complex_power(self: Tensor, exponent: Any) -> Any:
    if not self.is_complex() or isinstance(exponent, complex):
        return NotImplemented
    return torch.polar(self.abs() ** exponent, _angle(self) * exponent)


def _right_of_half(x: Tensor) -> tuple[Tensor, Tensor]:
    """In float64: `x`, reflected to `1 - x` if it is below 1/2, and that with the 8 integers above it."""
    z = torch.maximum(x.double(), 1 - x.double())
    return z + 8, z[..., None] + torch.arange(8)


def _lgamma(self: Tensor) -> Tensor:
    """Stirling's series, eight steps further out. The densities of Beta, Gamma and Student's t need it."""
    z, steps = _right_of_half(self)
    series = (1 / 12 - (1 / 360 - 1 / 1260 / (z * z)) / (z * z)) / z
    y = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + series - steps.log().sum(-1)
    sine = ((self - self.round()).double() * math.pi).sin().abs()
    return torch.where(self < 0.5, math.log(math.pi) - sine.log() - y, y).to(torch.result_type(self, 1.0))


def _digamma(self: Tensor) -> Tensor:
    """The derivative of `_lgamma`, for those distributions' entropies."""
    z, steps = _right_of_half(self)
    series = (1 / 12 - (1 / 120 - 1 / 252 / (z * z)) / (z * z)) / (z * z)
    y = z.log() - 0.5 / z - series - steps.reciprocal().sum(-1)
    tangent = ((self - self.round()).double() * math.pi).tan()
    return torch.where(self < 0.5, y - math.pi / tangent, y).to(torch.result_type(self, 1.0))


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.copy.default: _copy,
    aten.scatter.src: _trimming(aten.scatter.src),
    aten.scatter_add.default: _trimming(aten.scatter_add.default),
    aten.scatter.reduce: _scatter_combining,
    aten.scatter.value_reduce: _scatter_combining,
    aten.scatter_reduce.two: _scatter_reduce,
    aten.index_reduce.default: _index_reduce,
    aten.index_add.default: _index_add,
    aten.index_put.default: _index_put,
    aten.diagonal_scatter.default: _diagonal_scatter,
    aten.fmax.default: _ignoring_nan(torch.ge),
    aten.fmin.default: _ignoring_nan(torch.le),
    aten.atan2.default: _atan2,
    aten.angle.default: _angle,
    aten.mul.Tensor: _complex_product,
    aten.exp.default: _complex_exp,
    aten.pow.Tensor_Scalar: _complex_power,
    aten.lgamma.default: _lgamma,
    aten.digamma.default: _digamma,
}
