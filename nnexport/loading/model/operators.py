"""The operators in a saved graph: which may run, and how they run in eval mode on the CPU.

TorchScript's own operators are written out in Python. Sizes stay numbers, which export keeps symbolic.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from nnexport.torch_private import schema_of

_NAMESPACES = ("aten", "prims", "torchvision", "torchaudio")
_SIDE_EFFECTS = ("save", "_print", "warn")

TRAINING_NOTE = (
    "The graph was saved in training mode. Dropout and normalization now run as in eval mode, but any other "
    "`if self.training` in its code was fixed when it was saved: save it after model.eval() to be sure."
)
aten = torch.ops.aten
# TorchScript's numbers for dtypes are their positions here.
_DTYPES = ("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
_DTYPE_CODES = {getattr(torch, name): code for code, name in enumerate(_DTYPES)} | {torch.bool: 11}
_NARROW_FLOATS = (5, 15)  # float16 and bfloat16
_TAKE_NUMBERS = ("add", "sub", "mul", "div", "floor_divide", "rsub")  # in place of their second tensor


def only_computes(namespace: str, name: str) -> bool:
    """Operators are code too, and a few of torch's own read or write files."""
    return namespace in _NAMESPACES and name not in _SIDE_EFFECTS and "file" not in name


def by_name(op: Any, args: Any) -> dict[str, Any]:
    """Positional arguments under their names in the operator's schema."""
    return dict(zip((name for name, _, _ in schema_of(op)), args, strict=False))


def call(op: Any, named: dict[str, Any]) -> Any:
    """Call with arguments by position where possible, since one of them is usually named `self`."""
    named, args = dict(named), []
    for name, _, keyword_only in schema_of(op):
        if keyword_only or name not in named:
            break
        args.append(named.pop(name))
    return op(*args, **named)


def eval_changes(named: dict[str, Any]) -> dict[str, Any]:
    """The arguments that would be different, had the graph been saved in eval mode."""
    if "momentum" in named and named.get("running_mean") is None:
        return {}  # without running statistics, it uses the batch's in eval mode too
    changes: dict[str, Any] = {
        flag: False for flag in ("train", "training", "use_input_stats") if named.get(flag) is True
    }
    return changes | ({"dropout_p": 0.0} if named.get("dropout_p") else {})


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) else value


def _divide(a: Any, b: Any, rounding: str | None = None) -> Any:
    if rounding == "floor" or (rounding == "trunc" and a >= 0 and b > 0):
        return a // b
    return math.trunc(a / b) if rounding else a / b


def _append(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


def _raise(message: str, *_: Any) -> None:
    raise RuntimeError(message)


SCRIPT_BUILTINS: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::TupleIndex": operator.getitem,
    "prim::NumToTensor": lambda value: value,
    "prim::unchecked_cast": lambda value: value,
    "prim::data": lambda x: x,
    "prim::Uninitialized": lambda: None,
    "prim::RaiseException": _raise,
    "prim::Print": lambda *_: None,
    "prim::device": lambda x: torch.device("cpu"),
    "prim::dtype": lambda x: _DTYPE_CODES[x.dtype],
    "prim::layout": lambda x: 0,
    "prim::shape": lambda x: list(x.shape),
    "prim::is_cuda": lambda x: False,
    "prim::is_nested": lambda x: False,
    "prim::requires_grad": lambda x: False,
    "prim::type": lambda device: device.type,
    "prim::min": lambda *xs: min(*xs) if len(xs) == 1 else torch.sym_min(*xs),
    "prim::max": lambda *xs: max(*xs) if len(xs) == 1 else torch.sym_max(*xs),
    "prim::abs": abs,
    "aten::warn": lambda *_: None,
    "aten::size": lambda x, axis=None: list(x.shape) if axis is None else x.shape[axis],
    "aten::dim": lambda x: x.dim(),
    "aten::numel": lambda x: x.numel(),
    "aten::len": lambda x: x.shape[0] if isinstance(x, torch.Tensor) else len(x),
    "aten::Int": lambda x: torch.sym_int(_number(x)),
    "aten::IntImplicit": lambda x: torch.sym_int(_number(x)),
    "aten::Float": lambda x: torch.sym_float(_number(x)),
    "aten::FloatImplicit": lambda x: torch.sym_float(_number(x)),
    "aten::ScalarImplicit": _number,
    "aten::Bool": bool,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__not__": operator.not_,
    "aten::__getitem__": operator.getitem,
    "aten::__contains__": operator.contains,
    "aten::__range_length": lambda start, stop, step: len(range(start, stop, step)),
    "aten::__derive_index": lambda index, start, step: start + index * step,
    "aten::_set_item": operator.setitem,
    "aten::_unwrap_optional": lambda value: value,
    "aten::append": _append,
    "aten::extend": list.extend,
    "aten::insert": list.insert,
    "aten::pop": lambda items, *where: items.pop(*where),
    "aten::reverse": list.reverse,
    "aten::list": list,
    "aten::dict": dict,
    "aten::keys": list,
    "aten::values": lambda table: list(table.values()),
    "aten::items": lambda table: list(table.items()),
    "aten::format": lambda text, *items: text.replace("%", "%%").replace("{}", "%s") % items,
    "aten::is_grad_enabled": lambda: True,  # keeps torch's attention off its fused path, which ONNX lacks
    "aten::is_autocast_enabled": lambda *_: False,
}

_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "mul", "neg", "pow")},
    "add": lambda a, b, alpha=1: a + (b if alpha == 1 else alpha * b),
    "add_": lambda a, b, alpha=1: a.__iadd__(b) if isinstance(a, list) else a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "div": _divide,
    "floordiv": operator.floordiv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "floor": math.floor,
    "ceil": math.ceil,
    "sqrt": torch.sym_sqrt,
    "__and__": operator.and_,
    "__or__": operator.or_,
    "detach": lambda value: value,
    "slice": lambda items, start, stop, step: items[start:stop:step],
}


def run_operator(kind: str, overload: str, args: list[Any]) -> Any:
    namespace, name = kind.split("::")
    if name in _ON_NUMBERS and not any(isinstance(arg, torch.Tensor) for arg in args):
        return _ON_NUMBERS[name](*args)
    if name == "_convolution":
        return _convolution(*args[:9])
    op = getattr(getattr(getattr(torch.ops, namespace), name), overload)
    named = by_name(op, args)
    for place, (key, type_name, _) in enumerate(schema_of(op)):
        is_number = isinstance(named[key], int | float | torch.SymInt | torch.SymFloat)
        if type_name == "Tensor" and is_number and not (place == 1 and name.rstrip("_") in _TAKE_NUMBERS):
            named[key] = torch.full((), named[key])
    if named.get("dtype") in _NARROW_FLOATS:
        named["dtype"] = torch.float32
    return call(op, named | eval_changes(named))


def _convolution(x: Any, weight: Any, bias: Any, *settings: Any) -> torch.Tensor:
    """Tracing records one operator for all convolutions; the passes know them by their usual names."""
    stride, padding, dilation, transposed, output_padding, groups = settings
    if transposed:
        transpose = getattr(torch, f"conv_transpose{weight.dim() - 2}d")
        return transpose(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return getattr(torch, f"conv{weight.dim() - 2}d")(x, weight, bias, stride, padding, dilation, groups)
