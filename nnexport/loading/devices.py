"""Run code that was written for a GPU on the CPU, where the reference always runs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from nnexport import torch_private

_GPUS = ("cuda", "mps", "xpu")
_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


@contextlib.contextmanager
def on_cpu() -> Iterator[None]:
    """`.cuda()`, `.to("cuda")`, `device="cuda"` and `torch.cuda.FloatTensor` all give tensors on the CPU."""
    torch_private.import_compiler()
    cuda: dict[str, Any] = {f"{kind}Tensor": getattr(torch, f"{kind}Tensor") for kind in _TYPES}
    if not torch.cuda.is_available():
        cuda |= {"set_device": _nothing, "synchronize": _nothing, "current_device": lambda: 0}
    load = functools.partial(_load, torch.load)
    with (
        mock.patch.multiple(torch, load=load, set_default_device=_nothing, set_default_tensor_type=_nothing),
        mock.patch.multiple(torch.cuda, **cuda),
        _OnCpu(),
    ):
        yield


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _load(load: Callable[..., Any], f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    return load(f, "meta" if str(map_location) == "meta" else "cpu", *args, **kwargs)


def _is_gpu(device: Any) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith(_GPUS))


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # inside torch.cond
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in ("cuda", "pin_memory"):
            return args[0]
        if name == "device" and args and _is_gpu(args[0]):
            return func("cpu")
        if name == "to" and len(args) > 1 and _is_gpu(args[1]):
            args = (args[0], "cpu", *args[2:])
        elif name == "type" and len(args) > 1:
            args = (args[0], _cpu_type(args[1]), *args[2:])
        if _is_gpu(kwargs.get("device")):
            kwargs = kwargs | {"device": "cpu"}
        return func(*args, **kwargs)


def _cpu_type(kind: Any) -> Any:
    if isinstance(kind, str):
        return kind.replace(".cuda.", ".")
    return kind.dtype if getattr(kind, "is_cuda", False) is True else kind
