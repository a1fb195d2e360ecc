"""Cumulative products and extremes. ONNX has only the cumulative sum."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset20
from torch import Tensor

aten = torch.ops.aten

_COMBINING: dict[str, Any] = {
    "Mul": (torch.mul, 1),
    "Max": (torch.maximum, None),
    "Min": (torch.minimum, None),
}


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


@torch.library.custom_op("nnexport::scanned", mutates_args=())
def _scanned(first: Tensor, x: Tensor, op_type: str) -> Tensor:
    raise NotImplementedError("It only stands for a Scan node, on the way to ONNX.")


_scanned.register_fake(lambda first, x, op_type: x.new_empty(x.shape))


def _scan(first: Any, x: Any, op_type: str) -> Any:
    shape = ir.Shape([size if isinstance(size, int) else None for size in x.shape[1:]])
    state, row, y, kept = (ir.val(f"{x.name}.{op_type}.{n}", x.dtype, shape) for n in range(4))
    steps = [ir.node(op_type, [state, row], outputs=[y]), ir.node("Identity", [y], outputs=[kept])]
    body: Any = ir.Graph([state, row], [y, kept], nodes=steps, name=f"{x.name}.{op_type}")
    node = opset20.Scan(first, x, body=body, num_scan_inputs=1).producer()
    node.resize_outputs(2)
    return node.outputs[1]


def _accumulated(op_type: str, x: Tensor, dim: int) -> Tensor:
    """A dynamic length takes a Scan: TensorRT never finishes building the 31 doublings that it would need."""
    combine, neutral = _COMBINING[op_type]
    if not x.ndim or isinstance(x.shape[dim], int):
        return running(combine, neutral, x, dim)
    x = x.movedim(dim, 0)
    return _scanned(x[0] if neutral is None else torch.full_like(x[0], neutral), x, op_type).movedim(0, dim)


def _cumprod(self: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    if self.is_complex():
        return NotImplemented
    return _accumulated(
        "Mul", self.to(dtype or (self.dtype if self.is_floating_point() else torch.int64)), dim
    )


def _extremes(self: Tensor, dim: int, *, largest: bool) -> tuple[Tensor, Tensor]:
    """The index is that of the last of equal values. From a NaN on, all is NaN."""
    if not self.ndim:
        return self.clone(), torch.zeros_like(self, dtype=torch.int64)
    x = (self if self.is_floating_point() else self.long()).movedim(dim, -1)
    values = _accumulated("Max" if largest else "Min", x, -1)
    if x.is_floating_point():  # runtimes differ in the maximum of NaN and a number
        values = torch.where(x.isnan().to(x.dtype).cumsum(-1) > 0, math.nan, values)
    # Each record begins a run, and gives it its index. OpenVINO would refuse a loop over integers.
    is_record = ((x == values) | (x != x)).long()
    runs = (is_record.cumsum(-1) - 1).clamp(min=0)
    starts = torch.zeros_like(runs).scatter_add(-1, runs, is_record * torch.arange(x.shape[-1]))
    return values.to(self.dtype).movedim(-1, dim), starts.gather(-1, runs).movedim(-1, dim)


SCANNING: dict[Any, Callable[..., Any]] = {torch.ops.nnexport.scanned.default: _scan}

RUNNING: dict[Any, Callable[..., Any]] = {
    aten.cumprod.default: _cumprod,
    aten.cummax.default: partial(_extremes, largest=True),
    aten.cummin.default: partial(_extremes, largest=False),
}
