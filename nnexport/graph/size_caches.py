"""Two habits of model code that would fix an axis for no reason: `len(tensor)`, and caches kept by size.

During a trace `len` gives the traced size, and every cache misses, so the graph computes what it would hold.
"""

import contextlib
import dis
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from nnexport.graph.conditions import is_models
from nnexport.loading.model.attributes import undone
from nnexport.tensors import Batch

Namespace = dict[str, Any]


@dataclass
class SizeCaches:
    names: set[str] = field(default_factory=set)  # of the attributes and globals that a call writes
    shared: list[Any] = field(default_factory=list)  # dicts and `lru_cache`s outside the model's attributes
    calling_len: list[Namespace] = field(default_factory=list)  # the globals of code that takes `len(tensor)`

    def __bool__(self) -> bool:
        return bool(self.names or self.calling_len)

    def are_read_in(self, frame: FrameType) -> bool:
        """Whether the line that is running names a cache, or a local variable that is one."""
        if not self.names:
            return False
        modules = [x for x in frame.f_locals.values() if isinstance(x, nn.Module)]
        held = [getattr(module, name, None) for module in modules for name in self.names]
        caches = {id(x) for x in held if isinstance(x, torch.Tensor | dict | list)}
        aliases = {name for name, x in frame.f_locals.items() if id(x) in caches}
        for step in dis.get_instructions(frame.f_code):
            if "LOAD" in step.opname and step.positions and step.positions.lineno == frame.f_lineno:
                known = aliases if "FAST" in step.opname else () if "CONST" in step.opname else self.names
                if any(x in known for x in (step.argval if type(step.argval) is tuple else [step.argval])):
                    return True
        return False

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Afterwards the shared caches hold nothing of the trace."""
        with contextlib.ExitStack() as stack:
            for namespace in self.calling_len:
                if namespace.setdefault("len", _traced_len) is _traced_len:
                    stack.callback(namespace.pop, "len", None)
            for cache in self.shared:
                if isinstance(cache, dict):
                    stack.callback(cache.update, dict(cache))
                stack.callback(cache.clear if isinstance(cache, dict) else cache.cache_clear)
            yield


def find_caches(
    module: nn.Module, run: Callable[[Batch], Any], example: Batch, others: Iterable[Batch]
) -> SizeCaches:
    """Run the model on the example and at `others` sizes. State has been refused, so a write is a cache's."""
    callers, names = _Callers(), set[str]()

    def listen(batch: Batch) -> None:
        with undone(module) as before, contextlib.suppress(Exception):  # it may not be meant for this size
            with callers:
                run(batch)
            names.update(re.sub(r"\[.*?\]", "", place.path).rpartition(".")[2] for place in before.changes())

    listen(example)
    classes = {kind for part in module.modules() for kind in type(part).__mro__ if is_models(kind.__module__)}
    namespaces: list[Mapping[str, Any]] = [*callers.namespaces.values(), *map(vars, classes)]
    members = [
        (name, getattr(x, "__func__", x) if type(x) is staticmethod else x)
        for space in namespaces
        for name, x in space.items()
    ]
    counted = [(name, x, count) for name, x in members if (count := _entries(x)) is not None]
    for batch in others:
        listen(batch)
    grown = {name: x for name, x, count in counted if _entries(x) != count and not name.startswith("__")}
    return SizeCaches(names | grown.keys(), list(grown.values()), list(callers.calling_len.values()))


def _entries(value: Any) -> int | None:
    if hasattr(type(value), "cache_info"):
        return value.cache_info().misses
    return len(value) if isinstance(value, dict) else None


def _traced_len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


class _Callers(TorchFunctionMode):
    """Collects the globals of the model's code, as it calls torch."""

    def __init__(self) -> None:
        self.namespaces: dict[int, Namespace] = {}
        self.calling_len: dict[int, Namespace] = {}

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():  # inside torch.cond, which allows no side effects
            frame = sys._getframe(1)
            while frame.f_back and (
                frame.f_code.co_name == "__torch_function__"
                or not is_models(frame.f_globals.get("__name__", ""))
            ):
                frame = frame.f_back
            self.namespaces[id(frame.f_globals)] = frame.f_globals
            if getattr(func, "__name__", "") == "__len__":
                self.calling_len[id(frame.f_globals)] = frame.f_globals
        return func(*args, **(kwargs or {}))
