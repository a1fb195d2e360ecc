"""`pack_padded_sequence(x, lengths.tolist())`: during capture, such a list or array stays a tensor."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from nnexport import torch_private


@contextmanager
def lengths_as_tensors() -> Iterator[None]:
    from_numpy, traced = torch.from_numpy, torch_private.traced_tensor_class()
    tolist = traced.tolist
    with (
        mock.patch.object(traced, "tolist", lambda x: _List(x) if x.ndim == 1 else tolist(x)),
        mock.patch.object(torch, "from_numpy", lambda x: x.tensor if isinstance(x, _List) else from_numpy(x)),
        _Conversions(),
    ):
        yield


def listed(values: Any = ()) -> Any:
    """Stands for `list`."""
    is_lengths = isinstance(values, Tensor) and values.ndim == 1 and not values.is_floating_point()
    return _List(_unwrapped(values)) if is_lengths or isinstance(values, _List) else list(values)


def longest(first: Any, *rest: Any, **options: Any) -> Any:
    """Stands for `max`."""
    is_lengths = isinstance(first, _List) and not (rest or options)
    return first.tensor.max().item() if is_lengths else max(first, *rest, **options)


class _Conversions(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # inside torch.cond
            return func(*args, **kwargs)
        if func is Tensor.numpy and args[0].ndim == 1:
            return _Array(args[0])
        if func in (torch.as_tensor, torch.tensor) and args and isinstance(args[0], _List):
            return args[0].tensor.to(kwargs.get("dtype") or args[0].tensor.dtype)
        if func is Tensor.__getitem__:
            args = fx.node.map_aggregate(args, _unwrapped)
        return func(*args, **kwargs)


def _unwrapped(value: Any) -> Any:
    return value.tensor if isinstance(value, _List) else value


class _List:
    """What it lacks raises an error, and the model is then traced without it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator[Any]:
        return (each.item() for each in self.tensor.unbind())

    def __getitem__(self, index: Any) -> Any:
        is_reversal = isinstance(index, slice) and index == slice(None, None, -1)
        part = self.tensor.flip(0) if is_reversal else self.tensor[_unwrapped(index)]
        return type(self)(part) if part.ndim else part.item()

    def __eq__(self, other: object) -> bool:
        raise TypeError("the lengths cannot be compared in a trace")

    def copy(self) -> "_List":
        return self


def _elementwise(operation: Any) -> Callable[..., "_Array"]:
    return lambda *operands: _Array(operation(*map(_unwrapped, operands)))


class _Array(_List):
    __add__, __sub__, __mul__, __floordiv__, __neg__ = map(
        _elementwise, (operator.add, operator.sub, operator.mul, operator.floordiv, operator.neg)
    )
    argsort = _elementwise(torch.argsort)

    def __array_function__(self, func: Callable, _types: Any, args: tuple, kwargs: dict) -> Any:
        known = {np.sort: lambda: self[self.argsort()], np.argsort: self.argsort, np.max: self.max}
        return known[func]() if func in known and len(args) == 1 and not kwargs else NotImplemented

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise TypeError("numpy cannot read the lengths in a trace")

    def max(self) -> Any:
        return longest(self)

    def astype(self, dtype: Any) -> "_Array":
        return _Array(self.tensor.to(getattr(torch, np.dtype(dtype).name)))

    def tolist(self) -> _List:
        return _List(self.tensor)
