"""ATen operations that the ONNX exporter gets wrong or lacks, written in ones that it translates well.

They apply to the traced program, so they cover every form: in place, as a method, or from a saved graph.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from nnexport.graph.complex_parts import COMPLEX
from nnexport.graph.fourier import TRANSFORMS
from nnexport.graph.graph import same, same_shape
from nnexport.graph.selections import SELECTIONS
from nnexport.graph.substitutes import adaptive_windows, for_each_axis

aten = torch.ops.aten

_NEAREST, _BORDER, _REFLECTION = 1, 1, 2  # ATen's numbers for a mode of `grid_sample`, and two paddings
_SOLVERS = (
    *(aten.inverse, aten.linalg_inv, aten.linalg_inv_ex, aten.cholesky_inverse),
    *(aten.linalg_solve, aten.linalg_solve_ex, aten.linalg_solve_triangular),
)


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
    if not self.ndim:
        return _index_reduce(self[None], 0, index, source.reshape(1), reduce, include_self=include_self)[0]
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


def _copysign(self: Tensor, other: Any) -> Tensor:
    """A product keeps the sign of a zero, and ONNX Runtime's Where does not."""
    dtype = torch.result_type(self * 1.0, other)
    if not isinstance(other, Tensor):
        return self.to(dtype).abs() * math.copysign(1, other)
    return self.to(dtype).abs() * torch.where(other.signbit(), -1, 1).to(dtype)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """The exporter's heeds no sign of a zero, and gives NaN for two infinities."""
    rise, run = y.abs(), x.abs()
    angle = torch.atan(torch.where(rise == run, y != 0, rise / run))
    return _copysign(torch.where(x.signbit(), math.pi - angle, angle), y)


def _angle(self: Tensor) -> Tensor:
    if self.is_complex():
        return _atan2(*torch.view_as_real(self).unbind(-1)[::-1])
    return torch.where(self < 0, math.pi, torch.where(self != self, self, 0))


def _put(self: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    index = index.flatten()
    scatter = torch.scatter_add if accumulate else torch.scatter
    cells = torch.where(index < 0, index + self.numel(), index)
    return scatter(self.flatten(), 0, cells, source.flatten()).reshape(self.shape)


def _roll(self: Tensor, shifts: Any, dims: Any = ()) -> Any:
    """The exporter takes only constant shifts."""
    if not dims or all(isinstance(shift, int) for shift in shifts):
        return NotImplemented
    for shift, axis in zip(shifts, dims, strict=True):
        self = self.index_select(axis, (torch.arange(self.shape[axis]) - shift) % self.shape[axis])
    return self


def _repeats(repeats: Tensor, *, output_size: Any = None) -> Any:
    """The exporter takes no `output_size`."""
    if output_size is None:
        return NotImplemented
    return torch.searchsorted(repeats.cumsum(0), torch.arange(output_size), right=True).to(repeats.dtype)


def _over_all_axes(reduce: Callable[..., Tensor]) -> Callable[..., Any]:
    """The exporter needs the axes spelled out."""

    def reduced(self: Tensor, dim: Any = (), keepdim: bool = False) -> Any:
        if not self.ndim:
            return self.clone()
        return NotImplemented if dim else reduce(self, list(range(self.ndim)), keepdim)

    return reduced


def _variance(self: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    """The exporter divides by a negative number where `correction` is more than the count of values."""
    if correction is None or correction <= 1:
        return NotImplemented
    count = self.new_full((), math.prod(self.shape[axis] for axis in dim or range(self.ndim) if self.ndim))
    return self.var(dim, correction=0, keepdim=keepdim) * (count / (count - correction).clamp(min=0))


def _variance_and_mean(self: Tensor, dim: Any = None, **named: Any) -> Any:
    variance = _variance(self, dim, **named)
    return variance if variance is NotImplemented else (variance, self.mean(dim, named.get("keepdim", False)))


def _squeeze(self: Tensor, dim: Any) -> Any:
    """torch passes over an axis whose size is not 1, and ONNX fails."""
    named = [dim] if isinstance(dim, int) else dim
    ones = [axis for axis in named if self.ndim and guard_or_false(self.shape[axis] == 1)]
    if not ones:
        return aten.alias(self)
    return NotImplemented if len(ones) == len(named) else self.squeeze(ones)


def _cov(
    self: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Any:
    """torch's own looks at the weights' values, to warn of them."""
    if self.is_complex():
        return NotImplemented
    x = (self if self.ndim == 2 else self.reshape(1, -1)) * 1.0
    weights = torch.ones_like(x[0])
    for factor in (fweights, aweights):
        weights = weights if factor is None else weights * factor
    total = weights.sum()
    centred = x - (x * weights).sum(1, keepdim=True) / total
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    covariance = centred @ (centred * weights).T / (total - lost).clamp(min=0)
    return covariance.reshape(()) if guard_or_false(x.shape[0] == 1) else covariance


def _corrcoef(self: Tensor) -> Any:
    if (c := _cov(self)) is NotImplemented or not c.ndim:
        return c if c is NotImplemented else c / c
    deviations = c.diagonal().sqrt()
    return (c / deviations[:, None] / deviations).clamp(-1, 1)


def _summing_pool(count: int, pool: Callable[..., Tensor]) -> Callable[..., Any]:
    """The exporter ignores `divisor_override`. A window is cut off where the padding ends."""

    def pooled(
        self: Tensor,
        kernel_size: Any,
        stride: Any = (),
        padding: Any = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Any:
        if divisor_override is None:
            return NotImplemented
        y = pool(self, kernel_size, stride, padding, ceil_mode, False)
        options = (for_each_axis(x, count) for x in (kernel_size, stride or kernel_size, padding))
        for axis, size, step, pad in zip(range(-count, 0), *options, strict=True):
            starts = torch.arange(y.shape[axis]) * step - pad
            inside = (starts + size).clamp(max=self.shape[axis]) - starts.clamp(min=0)
            y = y * inside[(..., *[None] * (-axis - 1))]
        return y / divisor_override

    return pooled


def _adaptive_max_pool(self: Tensor, output_size: Any) -> tuple[Tensor, Tensor]:
    """With the indices. The last axis comes first, so that the first of equal values wins."""
    sizes = self.shape[-len(output_size) :]
    indices = torch.arange(math.prod(sizes)).reshape(sizes).expand_as(self)
    for axis in range(-1, -len(sizes) - 1, -1):
        self, best = adaptive_windows(self, axis, output_size[axis])[0].max(axis)
        places = adaptive_windows(indices, axis, output_size[axis])[0]
        indices = places.gather(axis, best.unsqueeze(axis)).squeeze(axis)
    return self, indices


def _replicating_pad(self: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    """A negative width may cut away the very edge that is repeated."""
    if mode != "replicate" or not any(isinstance(width, int) and width < 0 for width in pad):
        return NotImplemented
    for axis, before, after in zip(range(-1, -4, -1), pad[::2], pad[1::2], strict=False):
        size = self.shape[axis]
        self = self.index_select(axis, torch.arange(-before, size + after).clamp(0, size - 1))
    return self


def _grid_sample(input: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Any:
    """torch reflects a position and then rounds it. ONNX rounds first, and so differs at ties."""
    if (mode, padding) != (_NEAREST, _REFLECTION):
        return NotImplemented
    sizes = torch.stack([grid.new_full((), size) for size in reversed(input.shape[2:])])
    span, start = (sizes - 1, 0) if align_corners else (sizes, -0.5)
    distance, period = ((grid + 1) * (span / 2)).abs(), 2 * span.clamp(min=1)
    rest = distance - (distance / period).floor() * period
    nearest = (torch.minimum(rest, period - rest) + start).round()
    return aten.grid_sampler(input, (2 * nearest + 1) / sizes - 1, _NEAREST, _BORDER, False)


def _fixing_rows(matrix: int = 0) -> Callable[..., Any]:
    """The export writes out the steps for one size of a matrix, so that size is fixed, and no other."""

    def fixed(*args: Any, **_: Any) -> Any:
        int(args[matrix].shape[-1]), int(args[matrix].shape[-2])
        return NotImplemented

    return fixed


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
    y = torch.where(self < 0.5, math.log(math.pi) - sine.log() - y, y)
    return torch.where(self.abs() == math.inf, math.inf, y).to(torch.result_type(self, 1.0))


def _digamma(self: Tensor) -> Tensor:
    """The derivative of `_lgamma`, for those distributions' entropies."""
    z, steps = _right_of_half(self)
    series = (1 / 12 - (1 / 120 - 1 / 252 / (z * z)) / (z * z)) / (z * z)
    y = z.log() - 0.5 / z - series - steps.reciprocal().sum(-1)
    tangent = ((self - self.round()).double() * math.pi).tan()
    y = torch.where(tangent == 0, torch.where(self == 0, -1 / self, math.nan), y - math.pi / tangent).where(
        self < 0.5, y
    )
    return y.to(torch.result_type(self, 1.0))


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **TRANSFORMS,
    **SELECTIONS,
    **COMPLEX,
    aten.copy.default: _copy,
    aten.put.default: _put,
    aten.repeat_interleave.Tensor: _repeats,
    aten.roll.default: _roll,
    aten.amax.default: _over_all_axes(torch.amax),
    aten.amin.default: _over_all_axes(torch.amin),
    **dict.fromkeys((aten.squeeze.dim, aten.squeeze.dims), _squeeze),
    aten.var.correction: _variance,
    aten.var_mean.correction: _variance_and_mean,
    aten.cov.default: _cov,
    aten.corrcoef.default: _corrcoef,
    aten.avg_pool2d.default: _summing_pool(2, aten.avg_pool2d.default),
    aten.avg_pool3d.default: _summing_pool(3, aten.avg_pool3d.default),
    **{getattr(aten, f"adaptive_max_pool{n}d").default: _adaptive_max_pool for n in (1, 2, 3)},
    **{op.default: _fixing_rows() for op in _SOLVERS},
    aten.linalg_matrix_power.default: lambda self, n: _fixing_rows()(self) if n < 0 else NotImplemented,
    aten.cholesky_solve.default: _fixing_rows(matrix=1),
    **dict.fromkeys(
        (aten.grid_sampler.default, aten.grid_sampler_2d.default, aten.grid_sampler_3d.default), _grid_sample
    ),
    aten.pad.default: _replicating_pad,
    **dict.fromkeys((aten.copysign.Tensor, aten.copysign.Scalar), _copysign),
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
