"""Keep a model's own code in float32, as its weights are."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

_FORCED = "_nnexport_float32"
OTHER_FLOATS = (torch.float64, torch.float16, torch.bfloat16)
# The ways to make a tensor that no `TorchFunctionMode` hears of.
_CONSTRUCTORS: dict[str, Any] = {
    "from_numpy": torch.as_tensor,
    **dict.fromkeys(("DoubleTensor", "HalfTensor", "BFloat16Tensor"), torch.FloatTensor),
}


def force_float32(module: nn.Module, forced: bool = True) -> None:
    """For code that makes tensors of the type that the weights had, and so fails beside float32 ones.

    Other code keeps its float64, which it may need.
    """
    vars(module)[_FORCED] = forced


def is_forced(module: nn.Module) -> bool:
    return vars(module).get(_FORCED, False)


@contextmanager
def float_rules(module: nn.Module) -> Iterator[None]:
    """The surroundings of every call of the model: the reference's, and the one that is traced."""
    with ExitStack() as stack:
        for method in ("__enter__", "__exit__"):  # decorators and the subclasses for each device call these
            stack.enter_context(mock.patch.object(torch.autocast, method, lambda *_: None))
        if is_forced(module):
            stack.enter_context(mock.patch.multiple(torch, **_CONSTRUCTORS))
            stack.enter_context(Float32())
        yield


class Float32(TorchFunctionMode):
    """Every float tensor that an operation takes or makes is float32."""

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("double", "half", "bfloat16"):
            return args[0].float()
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        kept = args[: int(writes)]
        args, kwargs = fx.node.map_aggregate((args[len(kept) :], kwargs), _narrowed)
        result = func(*kept, *args, **kwargs)
        return result if writes else _narrowed(result)


def _narrowed(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value in OTHER_FLOATS:
        return torch.float32
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in OTHER_FLOATS else value
