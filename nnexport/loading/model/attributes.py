"""Everything that a model holds, at any depth; what a call changes there; and how to take that back."""

import contextlib
import copy
import functools
import operator
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from nnexport import torch_private

_LARGEST_ARRAY = 1 << 20  # elements; no kernel tells of a write to a NumPy array, so it is copied in advance
_DEEPEST = 6  # objects inside objects, counted from the nearest module
_PLAIN = (str, bytes, int, float, type(None), type, types.ModuleType)
_TABLES = (dict, OrderedDict, set)
_MISSING = object()


def reachable(root: Any, *, through_functions: bool = True) -> Iterator[tuple[str, Any]]:
    """Each object that `root` holds, once, with a shortest path such as `encoder.cache['keys']`."""
    seen: dict[int, Any] = {}
    pending = deque([("", root, 0)])
    functions: deque[tuple[str, Any, int]] = deque()  # last, so that an attribute gives the name if one can
    while pending or functions:
        path, value, depth = (pending or functions).popleft()
        if id(value) in seen or depth > _DEEPEST:
            continue
        seen[id(value)] = value
        yield path, value
        for step, item in () if type(value) in _TABLES and not value else _held(value):
            if isinstance(item, _PLAIN):
                continue
            entry = (f"{path}{step}".lstrip("."), item, 0 if isinstance(item, nn.Module) else depth + 1)
            if not isinstance(item, types.FunctionType):
                pending.append(entry)
            elif through_functions and not (item.__module__ or "").startswith("nnexport.graph"):
                functions.append(entry)


def _held(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from ((f"[{key!r}]", item) for key, item in list(value.items()))
    elif isinstance(value, list | tuple | deque):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, functools.partial):
        yield from (("", item) for item in (value.func, *value.args, *value.keywords.values()))
    elif isinstance(value, types.MethodType | types.BuiltinMethodType):
        yield from (("", item) for item in (value.__self__, getattr(value, "__func__", None)))
    elif isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        yield from ((f".{name}", cell) for name, cell in cells)
        yield from (("", item) for item in (value.__defaults__, value.__kwdefaults__))
    elif isinstance(value, types.CellType):
        yield from (("", item) for item in _contents(value).values())
    elif _has_attributes(value):
        for table in _tables(value):
            yield from ((f".{name}", item) for name, item in list(table.items()))


def _has_attributes(value: Any) -> bool:
    """Loggers, locks and the standard library's other objects are not the model's to change or to restore."""
    library = type(value).__module__.partition(".")[0]
    is_own = library not in sys.stdlib_module_names or isinstance(value, types.SimpleNamespace)
    return (
        is_own and not isinstance(value, torch.Tensor | torch.jit.ScriptModule) and hasattr(value, "__dict__")
    )


def _tables(value: Any) -> list[dict[str, Any]]:
    """The dicts that assignments to an object's attributes go to."""
    return [*(torch_private.member_tables(value) if isinstance(value, nn.Module) else ()), vars(value)]


def _contents(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, types.CellType):
        with contextlib.suppress(ValueError):  # it is empty
            return {None: holder.cell_contents}
        return {}
    return dict(holder) if isinstance(holder, dict) else dict(enumerate(holder))


def _refill(holder: Any, contents: dict[Any, Any]) -> None:
    if isinstance(holder, types.CellType):
        holder.cell_contents = contents.get(None)
        return
    holder.clear()
    if isinstance(holder, dict):
        for key, item in contents.items():
            holder[key] = item
    else:
        (holder.update if isinstance(holder, set) else holder.extend)(contents.values())


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, str | int | float) and a == b)


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return value.clone() if type(value) is torch.Tensor else value


class Place:
    """An attribute, a container or an array that a call may change."""

    def __init__(self, path: str, holder: Any, key: Any = _MISSING) -> None:
        self.path, self._holder, self._key = path, holder, key

    def get(self) -> Any:
        """Its value now, which later writes do not reach."""
        if self._key is not _MISSING:
            return _copied(_contents(self._holder).get(self._key))
        if isinstance(self._holder, torch.Tensor):
            return self._holder.detach().clone()
        return (
            self._holder.copy() if isinstance(self._holder, np.ndarray) else _copied(_contents(self._holder))
        )

    def set(self, value: Any) -> None:
        if self._key is not _MISSING:
            _refill(self._holder, _contents(self._holder) | {self._key: _copied(value)})
        elif isinstance(self._holder, torch.Tensor):
            self._holder.data.copy_(value)
        elif isinstance(self._holder, np.ndarray):
            self._holder[...] = value
        else:
            _refill(self._holder, _copied(value))


class Snapshot:
    """What a model holds now. As a context it puts that back, but tensors' values only within `undone`.

    Inside a trace it must go without `tensors`, since looking at one would be traced.
    """

    def __init__(self, module: nn.Module, *, tensors: bool = True) -> None:
        self._holders: dict[int, tuple[str, Any, dict[Any, Any], bool]] = {}
        self._tensors: list[tuple[str, torch.Tensor, torch.Tensor]] = []  # each with the memory that it views
        self._arrays: list[tuple[str, np.ndarray, np.ndarray]] = []
        self._written: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        for path, value in reachable(module):
            if isinstance(value, dict | list | deque | set | types.CellType):
                is_cell = isinstance(value, types.CellType)
                self._holders.setdefault(id(value), (path, value, _contents(value), is_cell))
            elif isinstance(value, torch.Tensor):
                if tensors and _memory(value):
                    self._tensors.append((path, value, value.data))
            elif isinstance(value, np.ndarray):
                if value.size <= _LARGEST_ARRAY and value.flags.writeable and value.dtype != object:
                    self._arrays.append((path, value, value.copy()))
            elif _has_attributes(value):
                self._holders |= {id(table): (path, table, dict(table), True) for table in _tables(value)}
        self._memory = {_memory(view) for _, _, view in self._tensors}

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def before_write(self, tensor: torch.Tensor) -> None:
        """Weights are large, so one is copied only when a kernel is about to write to it."""
        if (memory := _memory(tensor)) in self._memory and memory not in self._written:
            self._written[memory] = (tensor.untyped_storage(), tensor.untyped_storage().clone())

    def changes(self) -> list[Place]:
        found = []
        for path, holder, before, by_name, now in self._touched():
            keys = [
                key for key in before | now if not _same(before.get(key, _MISSING), now.get(key, _MISSING))
            ]
            if by_name:
                found += [Place(f"{path}.{key or ''}".strip("."), holder, key) for key in keys]
            elif keys:
                found.append(Place(path, holder))
        for path, tensor, view in self._tensors:
            if _memory(view) in self._written or _memory(tensor) != _memory(view):
                found.append(Place(path, tensor))
        return found + [Place(path, now) for path, now, old in self._arrays if now.tobytes() != old.tobytes()]

    def restore(self) -> None:
        for _, holder, before, _, now in self._touched():
            if list(now) != list(before) or not all(map(_same, now.values(), before.values())):
                _refill(holder, before)
        for storage, saved in list(self._written.values()):
            storage.copy_(saved)
        for _, tensor, view in self._tensors:
            if _memory(tensor) != _memory(view):  # as after `weight.data = ...`
                tensor.data = view
        for _, array, old in self._arrays:
            if array.tobytes() != old.tobytes():
                array[...] = old

    def _touched(self) -> Iterator[tuple[str, Any, dict[Any, Any], bool, dict[Any, Any]]]:
        """The holders that do not hold the very same objects as before, each with its contents now."""
        for path, holder, before, by_name in self._holders.values():
            if before or holder:  # most are a module's empty tables of hooks
                now = _contents(holder)
                if list(now) != list(before) or not all(map(operator.is_, now.values(), before.values())):
                    yield path, holder, before, by_name, now

    def detached(self, result: Any) -> Any:
        """What `forward` returned, safe from `restore`: it may be one of the model's own tensors or lists."""
        is_own = (id(x) in self._holders or _memory(x) in self._written for _, x in reachable(result))
        return copy.deepcopy(result) if any(is_own) and self.changes() else result


def _memory(value: Any) -> int:
    """Where a plain tensor's storage begins; 0 for anything else."""
    is_plain = type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided
    return value.untyped_storage().data_ptr() if is_plain and not value.is_nested else 0


@contextlib.contextmanager
def undone(module: nn.Module, *, keep_new_layers: bool = True) -> Iterator[Snapshot]:
    """Take back all that is written to the model meanwhile. A call that builds lazy layers may stand."""
    before, weights = Snapshot(module), {name for name, _ in module.named_parameters()}
    try:
        with torch_private.watching_writes(before.before_write):
            yield before
    finally:
        if not keep_new_layers or weights.issuperset(name for name, _ in module.named_parameters()):
            before.restore()
