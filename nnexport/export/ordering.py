"""Medians, modes, stable sorts and searches. ONNX has only TopK."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from nnexport.export.editing import Editor
from nnexport.export.running import halvings
from nnexport.graph.graph import Graph

aten = torch.ops.aten

# Along the last axis: a value, and its place among the sorted ones. Both keep that axis.
Find = Callable[[Tensor], tuple[Tensor, Any]]

STABLE_SORT = "stable"  # marks a TopK whose indices have to keep the order of equal values
_FEW = 32  # boundaries; comparing a value with each of these is faster than a binary search


def _smallest(x: Tensor, count: Any) -> Tensor:
    """Along the last axis, in order. NaN is the largest value, as in torch."""
    if not x.is_floating_point():
        return x.topk(count, largest=False)[0]
    keys = torch.where(x.isnan(), math.inf, x.minimum(x.new_full((), torch.finfo(x.dtype).max)))
    return x.gather(-1, keys.topk(count, largest=False)[1])


def _picking(find: Find, x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The index is the one that a stable sort gives. It is counted out, since not every runtime's is one."""
    if not x.ndim:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    y = x.movedim(dim, -1) if x.is_floating_point() else x.movedim(dim, -1).long()
    values, place = find(y)
    is_equal = (y == values) | ((y != y) & (values != values))
    passed_over = torch.where(values == values, place - (y < values).sum(-1, keepdim=True), 0)
    values, index = values.to(x.dtype), (is_equal.cumsum(-1) <= passed_over).sum(-1, keepdim=True)
    return (values.movedim(-1, dim), index.movedim(-1, dim)) if keepdim else (values[..., 0], index[..., 0])


def _kth(x: Tensor, k: Any) -> tuple[Tensor, Any]:
    return _smallest(x, k).narrow(-1, k - 1, 1), k - 1


def _middle(x: Tensor) -> tuple[Tensor, Any]:
    """The lower of two middle values, or NaN if there is any."""
    values, place = _kth(x, (x.shape[-1] + 1) // 2)
    if x.is_floating_point():
        values = torch.where(x.isnan().any(-1, keepdim=True), math.nan, values)
    return values, place


def _middle_without_nan(x: Tensor) -> tuple[Tensor, Any]:
    half = (x.shape[-1] + 1) // 2
    place = (((x == x).sum(-1, keepdim=True) - 1) // 2).clamp(0, half - 1)
    return _smallest(x, half).gather(-1, place), place


def _most_frequent(x: Tensor) -> tuple[Tensor, Any]:
    """The last of the smallest of the most frequent values."""
    ordered, places = _smallest(x, x.shape[-1]), torch.arange(x.shape[-1])
    runs = ((ordered != ordered.index_select(-1, (places - 1).clamp(min=0))) & (places > 0)).cumsum(-1)
    counts = torch.zeros_like(runs).scatter_add(-1, runs, torch.ones_like(runs))
    place = (counts.cumsum(-1).gather(-1, counts.argmax(-1, keepdim=True)) - 1).clamp(0, x.shape[-1] - 1)
    return ordered.gather(-1, place), place


def _along(find: Find, self: Tensor, dim: int = -1, keepdim: bool = False) -> Any:
    return _picking(find, self, dim, keepdim)


def _of_all(find: Find, self: Tensor) -> Tensor:
    x = self.flatten()
    if x.is_floating_point() and not isinstance(x.shape[0], int):  # a mask may leave nothing, which gives NaN
        count = x.shape[0]
        x = torch.cat([x, x.new_full((1,), math.nan)]).narrow(0, 0, torch.sym_max(count, 1))
    return _picking(find, x, 0, False)[0]


def _kthvalue(self: Tensor, k: Any, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _picking(partial(_kth, k=k), self, dim, keepdim)


def _searchsorted(
    boundaries: Tensor,
    self: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    dtype = torch.result_type(boundaries, self)
    values = self.to(dtype) if isinstance(self, Tensor) else boundaries.new_full((), self, dtype=dtype)
    boundaries = (boundaries if sorter is None else boundaries.gather(-1, sorter)).to(dtype)
    comes_later = torch.gt if right or side == "right" else torch.ge  # false for NaN, which so goes last
    length, is_shared = boundaries.shape[-1], boundaries.ndim == 1
    if isinstance(length, int) and length <= _FEW:
        is_later = comes_later(boundaries if is_shared else boundaries[..., None, :], values[..., None])
        low = (~is_later).sum(-1)
    else:
        low = torch.zeros_like(values, dtype=torch.int64)
        high = low + length
        boundaries = torch.cat(
            [boundaries, boundaries.new_zeros(*boundaries.shape[:-1], 1)], -1
        )  # read when done
        for _ in range(halvings(length)):
            middle = (low + high).div(2, rounding_mode="trunc").clamp(0, length)
            is_later = comes_later(
                boundaries.take(middle) if is_shared else boundaries.gather(-1, middle), values
            )
            low, high = (
                torch.where(is_later | (low == high), low, middle + 1),
                torch.where(is_later, middle, high),
            )
    return low.int() if out_int32 else low


def mark_stable_sorts(model: ir.Model, graph: Graph) -> None:
    """ONNX defines TopK as stable, but only ONNX Runtime's is."""
    origins = {x.name for x in graph.nodes(aten.sort.stable, aten.argsort.stable) if x.kwargs.get("stable")}
    for node in Editor(model).each("TopK"):
        indices = node.outputs[1]
        if node.metadata_props.get("origin") in origins and (indices.uses() or indices.is_graph_output()):
            node.metadata_props[STABLE_SORT] = "1"


ORDERING: dict[Any, Callable[..., Any]] = {
    aten.median.default: partial(_of_all, _middle),
    aten.median.dim: partial(_along, _middle),
    aten.nanmedian.default: partial(_of_all, _middle_without_nan),
    aten.nanmedian.dim: partial(_along, _middle_without_nan),
    aten.mode.default: partial(_along, _most_frequent),
    aten.kthvalue.default: _kthvalue,
    **dict.fromkeys((aten.searchsorted.Tensor, aten.searchsorted.Scalar), _searchsorted),
    aten.bucketize.Tensor: lambda self, boundaries, **named: _searchsorted(boundaries, self, **named),
    aten.sort.stable: lambda self, *, stable, dim=-1, descending=False: self.sort(dim, descending),
}
