"""Functions that torch computes accurately far into their tails, and the plain export does not."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
import torch.nn.functional as F
from numpy.polynomial import chebyshev
from torch import Tensor

from nnexport import torch_private
from nnexport.export.editing import RECURRENT, WEIGHTED, Editor, array, source
from nnexport.export.running import running

aten = torch.ops.aten

_MOVING = {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Identity", "Cast", "Slice", "Gather"}
# A tiny operand of these can give a tiny result.
_KEEPING_SMALL = _MOVING | {
    *("Concat", "Split", "Expand", "GatherElements", "GatherND", "TopK", "Where", "Clip", "Max", "Min"),
    *("Add", "Sub", "Mul", "Div", "Pow", "CumSum", "ReduceSum", "ReduceMean", "ReduceMax", "ReduceProd"),
}
_TAKING_WEIGHTS = {
    *(*WEIGHTED, *RECURRENT, "MatMul", "Gemm", "Einsum", "Gather", "Mul", "PRelu"),
    *("BatchNormalization", "InstanceNormalization", "LayerNormalization"),
}


def _real(x: Tensor) -> Tensor:
    return x.to(torch.result_type(x, 1.0))


def _log_sigmoid(x: Tensor) -> Tensor:
    return x.clamp(max=0) - F.softplus(-x.abs())


def _log1p(x: Tensor) -> Tensor:
    """The logarithm of the rounded sum, times the share of `x` that rounding took away."""
    x = _real(x)
    kept = (1 + x) - 1
    return torch.where(kept == 0, x, (1 + x).log() * torch.where(kept == x, 1.0, x / kept))


def _expm1(x: Tensor) -> Tensor:
    half = (x / 2).tanh()
    return torch.where(x.abs() < 1, 2 * half / (1 - half), x.exp() - 1)


def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    return torch.maximum(a, b) + F.softplus(-torch.where(a == b, 0.0, a - b).abs())  # both may be -inf


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    small, large = torch.minimum(a.abs(), b.abs()), torch.maximum(a.abs(), b.abs())
    return large * (1 + torch.where(small == large, 1.0, small / large).square()).sqrt()


@functools.cache
def _coefficients(exact: Callable[[Tensor], Tensor], degree: int) -> list[float]:
    """Of the polynomial that is close to `exact` from -1 to 1. The highest power comes first."""

    def on_arrays(u: Any) -> Any:
        return exact(torch.from_numpy(u)).numpy()

    with torch_private.untraced():
        series: Any = chebyshev.chebinterpolate(on_arrays, degree)
    return chebyshev.cheb2poly(series)[::-1].tolist()


def _fitted(exact: Callable[[Tensor], Tensor], degree: int, u: Tensor) -> Tensor:
    y = torch.zeros_like(u)
    for coefficient in _coefficients(exact, degree):
        y = y * u + coefficient
    return y


def _smooth_erfcx(u: Tensor) -> Tensor:
    return torch.special.erfcx(4 / (u + 1) - 2) * 2 / (u + 1)


def _erfcx_of_magnitude(x: Tensor) -> Tensor:
    """With t = 2 / (2 + z), erfcx(z) / t is smooth in u = 2t - 1 for all z >= 0."""
    t = 2 / (2 + x.abs())
    return t * _fitted(_smooth_erfcx, 12, 2 * t - 1)


def _smooth_erfinv(u: Tensor) -> Tensor:
    w = 4 * (1.2 * (u + 1)).expm1()
    x = (-(-w).expm1()).sqrt()
    return -torch.special.ndtri((-w).exp() / (1 + x) / 2) / math.sqrt(2) / x


def _erfinv(x: Tensor) -> Tensor:
    """With w = -log(1 - x^2), erfinv(x) / x is smooth in u = log(1 + w / 4) / 1.2 - 1, up to w = 40."""
    x = _real(x)
    w = -((1 - x) * (1 + x)).log()
    return x * torch.where(x.abs() == 1, math.inf, _fitted(_smooth_erfinv, 18, (1 + w / 4).log() / 1.2 - 1))


def _erfcx(x: Tensor) -> Tensor:
    y = _erfcx_of_magnitude(x)
    return torch.where(x < 0, 2 * (x * x).exp() - y, y)


def _erfc(x: Tensor) -> Tensor:
    y = _erfcx_of_magnitude(x) * (-x * _real(x)).exp()
    return torch.where(x < 0, 2 - y, y)


STABLE: dict[Any, Callable[..., Tensor]] = {
    aten.log_sigmoid.default: _log_sigmoid,
    aten.log1p.default: _log1p,
    aten.special_log1p.default: _log1p,
    aten.expm1.default: _expm1,
    aten.special_expm1.default: _expm1,
    aten.logaddexp.default: _logaddexp,
    aten.logaddexp2.default: lambda a, b: _logaddexp(a * math.log(2), b * math.log(2)) / math.log(2),
    aten.logcumsumexp.default: functools.partial(running, _logaddexp, -math.inf),
    aten.hypot.default: _hypot,
    aten.erfc.default: _erfc,
    aten.special_erfc.default: _erfc,
    aten.special_erfcx.default: _erfcx,
    aten.erfinv.default: _erfinv,
}


def exact_sigmoids(model: ir.Model) -> None:
    """Sigmoid(x)   becomes   1 / (1 + exp(-x))   before a logarithm, as a divisor, and as an output.

    ONNX Runtime's own is off by up to 1e-7, and is zero below x = -18. That does no harm in a gate.
    """
    editor = Editor(model)
    pending = [(y, _MOVING) for y in model.graph.outputs]
    pending += [
        (source(x, len(x.inputs) - 1), _KEEPING_SMALL) for x in editor.each("Log", "Reciprocal", "Div")
    ]
    seen: set[ir.Node] = set()
    while pending:
        value, through = pending.pop()
        if (node := value.producer()) is None or node in seen:
            continue
        seen.add(node)
        if node.op_type == "Sigmoid" and (x := source(node)).dtype and not _is_silu(node):
            editor.anchor = node
            total = editor.op("Add", editor.op("Exp", editor.op("Neg", x)), np.ones((), x.dtype.numpy()))
            node.op_type = "Reciprocal"
            node.replace_input_with(0, total)
        elif node.op_type in through:
            pending += [(x, through) for x in node.inputs if x is not None]


def _is_silu(sigmoid: ir.Node) -> bool:
    return any(node.op_type == "Mul" and source(sigmoid) in node.inputs for node in sigmoid.successors())


def flush_subnormal_weights(model: ir.Model) -> None:
    """Weight decay leaves values below 1e-38 in unused channels, and x86 multiplies by those very slowly.

    A single number, or one that is added or compared, may be an epsilon, so it stays.
    """
    tiny = np.finfo(np.float32).tiny
    for value in model.graph.initializers.values():
        is_weight = all(node.op_type in _TAKING_WEIGHTS for node in value.consumers())
        if value.dtype != ir.DataType.FLOAT or not is_weight or (weight := array(value)) is None:
            continue
        parts = np.array_split(weight, min(len(weight), 1 + weight.size // 2**16)) if weight.size > 1 else []
        if any(part[np.abs(part) < tiny].any() for part in parts):
            value.const_value = ir.tensor(
                np.where(np.abs(weight) < tiny, np.float32(0), weight), name=value.name
            )
