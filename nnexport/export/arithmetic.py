"""Rounded quotients, remainders and integer powers, by torch's own definitions.

The exporter divides integers in float32, and takes `floor(a / b)` for `a // b`: 10 for `1.0 // 0.1`, not 9.
"""

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset20

aten = torch.ops.aten
op: Any = opset20  # its annotations are for scripts, not for traced values


def _typed(x: Any, dtype: ir.DataType) -> Any:
    if not isinstance(x, ir.Value):
        return op.Constant(value=ir.tensor(x, dtype=dtype))
    return x if x.dtype == dtype else op.Cast(x, to=dtype)


def _binary(integers: Callable[..., Any], floats: Callable[..., Any]) -> Callable[..., Any]:
    """The exporter has given two tensors one type. Not every runtime divides integers of under 32 bits."""

    def translated(self: Any, other: Any) -> Any:
        dtype: Any = next(x.dtype for x in (self, other) if isinstance(x, ir.Value))
        if dtype.is_floating_point():
            return floats(_typed(self, dtype), other, dtype)
        wide = dtype if dtype.bitwidth >= 32 else ir.DataType.INT32
        y = integers(_typed(self, wide), other, wide)
        return y if wide == dtype else op.Cast(y, to=dtype)

    return translated


def _quotient(a: Any, b: Any, dtype: ir.DataType) -> Any:
    """ONNX rounds a quotient of integers towards zero."""
    return op.Div(a, _typed(b, dtype))


def _truncated(a: Any, b: Any, dtype: ir.DataType) -> Any:
    y = _quotient(a, b, dtype)
    return op.Mul(op.Floor(op.Abs(y)), op.Sign(y))


def _fmod(a: Any, b: Any, dtype: ir.DataType) -> Any:
    if dtype.is_floating_point():
        return op.Mod(a, _typed(b, dtype), fmod=1)
    return op.Sub(a, op.Mul(_quotient(a, b, dtype), _typed(b, dtype)))


def _is_below(rest: Any, b: Any, dtype: ir.DataType) -> Any:
    """Whether the quotient that left `rest` was rounded up: `rest` and `b` have opposite signs."""
    zero = _typed(0, dtype)
    if not isinstance(b, ir.Value):
        return op.Less(rest, zero) if b > 0 else op.Greater(rest, zero)
    b = _typed(b, dtype)
    return op.And(op.Xor(op.Less(rest, zero), op.Less(b, zero)), op.Not(op.Equal(rest, zero)))


def _divides_exactly(b: Any) -> bool:
    return isinstance(b, int | float) and abs(math.frexp(b)[0]) == 0.5


def _floored_integers(a: Any, b: Any, dtype: ir.DataType) -> Any:
    y = _quotient(a, b, dtype)
    rest = op.Sub(a, op.Mul(y, _typed(b, dtype)))
    return op.Sub(y, op.Cast(_is_below(rest, b, dtype), to=dtype))


def _floored_floats(a: Any, b: Any, dtype: ir.DataType) -> Any:
    if _divides_exactly(b):
        return op.Floor(_quotient(a, b, dtype))
    rest = _fmod(a, b, dtype)
    y = op.Sub(_quotient(op.Sub(a, rest), b, dtype), op.Cast(_is_below(rest, b, dtype), to=dtype))
    whole = op.Floor(y)  # `y` is a whole number but for rounding
    y = op.Add(whole, op.Cast(op.Greater(op.Sub(y, whole), _typed(0.5, dtype)), to=dtype))
    if not isinstance(b, ir.Value) and b:
        return y
    return op.Where(op.Equal(_typed(b, dtype), _typed(0, dtype)), _quotient(a, b, dtype), y)


def _float_remainder(a: Any, b: Any, dtype: ir.DataType) -> Any:
    if _divides_exactly(b):
        return op.Sub(a, op.Mul(_floored_floats(a, b, dtype), _typed(b, dtype)))
    rest = _fmod(a, b, dtype)
    return op.Where(_is_below(rest, b, dtype), op.Add(rest, _typed(b, dtype)), rest)


def _integer_power(a: Any, b: Any, dtype: ir.DataType) -> Any:
    """Square and multiply, which wraps around as torch does. ONNX Runtime's Pow computes in float64."""
    one, two = _typed(1, dtype), _typed(2, dtype)
    if not isinstance(b, ir.Value):
        y = a if b else op.Expand(one, op.Shape(a))
        for bit in f"{int(b):b}"[1:]:
            y = op.Mul(op.Mul(y, y), a) if bit == "1" else op.Mul(y, y)
        return op.Identity(y)
    b, y, square = _typed(b, dtype), one, a
    left = op.Abs(b)
    for _ in range(dtype.bitwidth.bit_length()):  # beyond that, any base but 0, 1 and -1 overflows
        y = op.Mul(y, op.Where(op.Equal(op.Mod(left, two), one), square, one))
        left = op.Div(left, two)
        square = op.Where(op.Less(left, one), one, square)
        square = op.Mul(square, square)
    y = op.Mul(y, square)
    return op.Where(
        op.And(op.Less(b, _typed(0, dtype)), op.Not(op.Equal(op.Abs(a), one))), _typed(0, dtype), y
    )


_floor_divide = _binary(_floored_integers, _floored_floats)
_power = _binary(_integer_power, lambda a, b, dtype: op.Pow(a, _typed(b, dtype)))
_remainder = _binary(lambda a, b, dtype: op.Mod(a, _typed(b, dtype)), _float_remainder)


def _divide(self: Any, other: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        dtype = self.dtype if self.dtype.is_floating_point() else ir.DataType.FLOAT
        return _quotient(_typed(self, dtype), other, dtype)
    return (_floor_divide if rounding_mode == "floor" else _binary(_quotient, _truncated))(self, other)


ARITHMETIC: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.div.Tensor_mode, aten.div.Scalar_mode), _divide),
    **dict.fromkeys((aten.floor_divide.default, aten.floor_divide.Scalar), _floor_divide),
    **dict.fromkeys((aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor), _remainder),
    **dict.fromkeys((aten.fmod.Tensor, aten.fmod.Scalar), _binary(_fmod, _fmod)),
    **dict.fromkeys((aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar), _power),
}
