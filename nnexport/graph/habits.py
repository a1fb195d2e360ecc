"""Habits of model code that go wrong in a trace, where a size is a symbol and not an `int`.

Runs of the model find them. During a trace, then, a size passes for an `int`, `len(tensor)` gives the traced
size, and every cache that is kept by size misses, so that the graph computes what it would hold.
"""

import contextlib
import dis
import itertools
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from nnexport import torch_private
from nnexport.graph import axes
from nnexport.graph.conditions import is_models, sizes_of
from nnexport.graph.recurrent import lists
from nnexport.loading.model.attributes import undone
from nnexport.tensors import Axis, Batch, TensorSpec, resized

Namespace = dict[str, Any]


@dataclass
class Habits:
    namespaces: dict[str, Namespace] = field(default_factory=dict, compare=False)  # the globals of its code
    calling_len: set[str] = field(default_factory=set)  # those of them whose code takes `len(tensor)`
    listing: set[str] = field(default_factory=set)  # and those that make a list of lengths, and pack with it
    caches: set[str] = field(default_factory=set)  # the attributes and globals that a call writes
    shared: list[Any] = field(default_factory=list)  # dicts and `lru_cache`s outside the model's attributes

    def plain(self) -> "Habits":
        """Without what only keeps axes dynamic."""
        return Habits(self.namespaces)

    def reads_cache(self, frame: FrameType) -> bool:
        """Whether the line that is running names a cache, or a local variable that is one."""
        if not self.caches:
            return False
        modules = [x for x in frame.f_locals.values() if isinstance(x, nn.Module)]
        held = [getattr(module, name, None) for module in modules for name in self.caches]
        caches = {id(x) for x in held if isinstance(x, torch.Tensor | dict | list)}
        aliases = {name for name, x in frame.f_locals.items() if id(x) in caches}
        for step in dis.get_instructions(frame.f_code):
            if "LOAD" in step.opname and step.positions and step.positions.lineno == frame.f_lineno:
                known = aliases if "FAST" in step.opname else () if "CONST" in step.opname else self.caches
                if any(x in known for x in (step.argval if type(step.argval) is tuple else [step.argval])):
                    return True
        return False

    def _reads_text(self, frame: FrameType) -> bool:
        """Whether the text that the model is making of a size may steer it: it is no message or cache key."""
        if not is_models(frame.f_globals.get("__name__", "")) or self.caches & set(frame.f_code.co_names):
            return False
        later = (step.opname for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti)
        end = next(filter(re.compile("POP_|RAISE|STORE|RETURN|YIELD").match, later), "")
        return end not in ("POP_TOP", "RAISE_VARARGS")

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Afterwards the shared caches hold nothing of the trace."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch_private.sizes_as_text(self._reads_text))
            for module, namespace in self.namespaces.items():
                builtins = _FOR_TYPES | ({"len": _len} if module in self.calling_len else {})
                for name, stand_in in (builtins | (_FOR_LENGTHS if module in self.listing else {})).items():
                    if name not in namespace:
                        namespace[name] = stand_in
                        stack.callback(namespace.pop, name, None)
            for cache in self.shared:
                if isinstance(cache, dict):
                    stack.callback(cache.update, dict(cache))
                stack.callback(cache.clear if isinstance(cache, dict) else cache.cache_clear)
            yield


def find_habits(
    module: nn.Module, run: Callable[[Batch], Any], example: Batch, specs: Sequence[TensorSpec]
) -> Habits:
    """Run the model at its own and at twice the sizes. State has been refused, so a write is a cache's."""
    calls, names = _Calls(), set[str]()

    def listen(batch: Batch) -> bool:
        with undone(module) as before, contextlib.suppress(Exception):  # it may not be meant for this size
            calls.listen_to(run, batch)
            names.update(re.sub(r"\[.*?\]", "", place.path).rpartition(".")[2] for place in before.changes())
            return True
        return False

    listen(example)
    classes = {kind for part in module.modules() for kind in type(part).__mro__ if is_models(kind.__module__)}
    namespaces: list[Mapping[str, Any]] = [*calls.torch_callers.values(), *map(vars, classes)]
    members = [
        (name, getattr(x, "__func__", x) if type(x) is staticmethod else x)
        for space in namespaces
        for name, x in space.items()
    ]
    counted = [(name, x, count) for name, x in members if (count := _entries(x)) is not None]
    _at_twice_the_sizes(listen, example, specs)
    grown = {name: x for name, x, count in counted if _entries(x) != count and not name.startswith("__")}
    listing = calls.using("tolist", "numpy", "unbind") if calls.using("_pack_padded_sequence") else set()
    lens = calls.using("__len__")
    spaces = calls.testing_types | {name: calls.torch_callers[name] for name in lens | listing}
    return Habits(spaces, lens, listing, names | grown.keys(), list(grown.values()))


def _at_twice_the_sizes(
    accepts: Callable[[Batch], bool], example: Batch, specs: Sequence[TensorSpec]
) -> None:
    """Axes of one size grow together if the model lets them, and the others shrink if it takes that."""
    groups, sizes = axes.named_axes(specs), sizes_of(example)

    def doubles(chosen: list[Axis]) -> bool:
        small = axes.shrunk(example, specs, chosen)
        starts = [example] if small is example else [small, example]
        return any(accepts(resized(start, chosen, 2 * sizes[chosen[0]])) for start in starts)

    for size in {sizes[group[0]] for group in groups.values()}:
        alike = [group for group in groups.values() if sizes[group[0]] == size]
        if not doubles([axis for group in alike for axis in group]) and alike[1:]:
            for group in alike:
                doubles(group)


def _entries(value: Any) -> int | None:
    if hasattr(type(value), "cache_info"):
        return value.cache_info().misses
    return len(value) if isinstance(value, dict) else None


class _Calls(TorchFunctionMode):
    """Collects the globals of the model's code as it runs, and the names of the torch functions it calls."""

    def __init__(self) -> None:
        self.testing_types: dict[str, Namespace] = {}
        self.torch_callers: dict[str, Namespace] = {}
        self._calls: set[tuple[str, str]] = set()

    def using(self, *functions: str) -> set[str]:
        return {module for module, function in self._calls if function in functions}

    def listen_to(self, run: Callable[[Batch], Any], batch: Batch) -> None:
        start = sys._getframe()

        def entered(frame: FrameType, _event: str, _value: Any) -> None:
            module = frame.f_globals.get("__name__", "")
            if module in self.testing_types or _FOR_TYPES.keys().isdisjoint(frame.f_code.co_names):
                return
            if is_models(module) and not module.startswith(("numpy", "nnexport.torch_private")):
                callers = itertools.takewhile(lambda x: x[0] is not start, traceback.walk_stack(frame))
                if all(caller.f_code.co_name != "<module>" for caller, _ in callers):  # not a lazy import
                    self.testing_types[module] = frame.f_globals

        debugger = sys.gettrace()
        sys.settrace(entered)
        try:
            with self:
                run(batch)
        finally:
            sys.settrace(debugger)

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():  # inside torch.cond, which allows no side effects
            frame = sys._getframe(1)
            while frame.f_back and (
                frame.f_code.co_name == "__torch_function__"
                or not is_models(frame.f_globals.get("__name__", ""))
            ):
                frame = frame.f_back
            module = frame.f_globals.get("__name__", "")
            self.torch_callers[module] = frame.f_globals
            self._calls.add((module, getattr(func, "__name__", "")))
        return func(*args, **(kwargs or {}))


def _eager(value: Any) -> Any:
    """A value of the type that `value` has outside a trace."""
    kinds = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
    return kinds.get(type(value), value)


def _isinstance(value: Any, kinds: Any) -> bool:
    return isinstance(value, kinds) or isinstance(_eager(value), kinds)


def _like(kind: Any, call: Callable[..., Any]) -> type:
    """Stands for the class `kind` in `isinstance` and in annotations, and is `call` when it is called."""

    class Like(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, kind)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return call(*args, **kwargs)

        def __getattribute__(cls, name: str) -> Any:
            return getattr(kind, name)

        def __getitem__(cls, item: Any) -> Any:
            return kind[item]

    return Like(kind.__name__, (), {})


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


_FOR_TYPES = {"isinstance": _isinstance, "type": _like(type, lambda x, *rest: type(_eager(x), *rest))}
_FOR_LENGTHS = {"list": _like(list, lists.listed), "max": lists.longest}
