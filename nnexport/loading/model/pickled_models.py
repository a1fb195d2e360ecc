"""Build a pickled module from its records, using only classes and functions that need no --trust-pickle.

Names are looked up among what is already imported, or in the few packages of `_MODEL_ZOOS`. No constructor
of a layer runs: an object is made blank and given its attributes, as ordinary unpickling does.
"""

import argparse
import enum
import functools
import importlib
import importlib.util
import inspect
import pathlib
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from nnexport.errors import InputError
from nnexport.loading.messages import explained, listed, needs_trust
from nnexport.loading.model.pickles import COMPILED, Pickled
from nnexport.loading.model.private_copy import WEIGHT_HOOKS, WRAPPERS
from nnexport.loading.model.source import too_deep
from nnexport.loading.model.user_code import UserCode, find_attribute

# Wrappers are never rebuilt: theirs is the code that wants a GPU, a process group or a compiler.
_WRAPPERS = [f"{wrapper.__module__}.{wrapper.__name__}" for wrapper in WRAPPERS]
_NUMPY = ("dtype", "scalar", "_reconstruct", "_frombuffer")
_TRAINING_HOOKS = (
    "_backward_hooks",
    "_backward_pre_hooks",
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
# Copying an object calls these, and then calls whatever they return.
_COPY_METHODS = ("__deepcopy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
_VALUES: dict[str, Callable[..., Any]] = {
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.slice": slice,
    "builtins.complex": complex,
    "builtins.bytes": lambda: b"",
    "builtins.range": range,
    "builtins.xrange": range,
    "collections.Counter": Counter,
    "collections.defaultdict": defaultdict,
    "collections.deque": deque,
    "argparse.Namespace": argparse.Namespace,
    "types.SimpleNamespace": SimpleNamespace,
    "pathlib.PosixPath": pathlib.Path,
    "pathlib.WindowsPath": pathlib.PureWindowsPath,
    "pathlib._local.PosixPath": pathlib.Path,
    "torch.Size": torch.Size,
    "torch.device": lambda *_: torch.device("cpu"),
}
_PLAIN = (argparse.Namespace, SimpleNamespace, OrderedDict, dict, list, tuple, set, int, float, bool, str)
_MODEL_ZOOS = ("torchvision.models.", "torchvision.ops.", "timm.models.", "timm.layers.")
_FUNCTION_HOMES = ("torch", "torch.nn.functional", "torch._C._nn", "torch._C._special", "torch.functional")


def unpickle(pickled: Any, code: UserCode | None, file: pathlib.Path) -> Any:
    builder = _ObjectBuilder(code)
    saved_with = f"{code.location} is the code" if code else "its packages have the versions"
    with explained(f"Cannot rebuild the model in {file}", f"Check that {saved_with} that it was saved with."):
        try:
            module = builder.value(pickled)
        except RecursionError:
            raise too_deep(f"The model in {file}") from None
        except Exception:
            if not builder.refused:  # otherwise the gaps left by refusals are the cause
                raise
    if any("quantized" in name or "qtensor" in name for name in builder.refused):
        raise InputError(f"The model in {file} is already quantized. Give the float model.")
    if builder.refused:
        remedy = f"import it in {code.location}" if code else "give its file with --code FILE.py"
        problem = f"{file} needs code that is not among torch's layers: {listed(builder.refused, 6)}"
        zoos = {name.partition(".")[0] for name in builder.refused if name.startswith(_MODEL_ZOOS)}
        if absent := sorted(zoo for zoo in zoos if importlib.util.find_spec(zoo) is None):
            raise InputError(f"{problem}. Install the package: pip install {' '.join(absent)}")
        raise needs_trust(problem, f"If the code is yours, {remedy}")
    return module


class _ObjectBuilder:
    def __init__(self, code: UserCode | None) -> None:
        self.code = code
        self.refused: dict[str, None] = {}  # an ordered set
        self.done: dict[int, Any] = {}

    def value(self, pickled: Any) -> Any:
        if id(pickled) not in self.done:
            self.done[id(pickled)] = self._convert(pickled)
        return self.done[id(pickled)]

    def _convert(self, pickled: Any) -> Any:
        if isinstance(pickled, Pickled):
            return self._object(pickled)
        if inspect.isclass(pickled) and issubclass(pickled, Pickled):
            return self._resolve(pickled)
        if type(pickled) in (dict, OrderedDict):
            result = self.done[id(pickled)] = type(pickled)()
            result.update({self.value(key): self.value(item) for key, item in dict.items(pickled)})
            return result
        if type(pickled) is list:
            result = self.done[id(pickled)] = []
            result.extend(map(self.value, pickled))
            return result
        if type(pickled) in (tuple, set, frozenset):
            return type(pickled)(map(self.value, pickled))
        return pickled

    def _resolve(self, kind: type[Pickled]) -> Any:
        found = _allowed(kind.module, kind.name, self.code)
        return self._refuse(kind.full_name()) if found is None else found

    def _refuse(self, what: str) -> Any:
        """Note it and carry on with None in its place, so that one message can name them all."""
        self.refused[what] = None

    def _object(self, pickled: Pickled) -> Any:
        name = pickled.full_name()
        if name in _WRAPPERS:
            return self.value(pickled.state["_modules"]["module"])
        if name == COMPILED:
            return self.value(pickled.args[0])
        if name in _VALUES:
            return self._fill(_VALUES[name](*self.value(pickled.args)), pickled)
        if name == "builtins.getattr":
            return self._method(*pickled.args)
        if name == "functools.partial":
            return self._partial(pickled)
        if pickled.module.startswith("numpy") and pickled.name in _NUMPY:
            return self._numpy(pickled)
        kind = _zoo_record(pickled.module, pickled.name) or self._resolve(type(pickled))
        if kind is None:
            return self.value(pickled.state) and None  # look inside, to name every missing class at once
        if inspect.isclass(kind) and issubclass(kind, enum.Enum):
            return kind(*self.value(pickled.args))
        if pickled.called or not inspect.isclass(kind):
            return self._refuse(f"a call of {name}")
        if issubclass(kind, tuple):
            return tuple.__new__(kind, self.value(pickled.args))
        base: Any = next(base for base in (dict, list, object) if issubclass(kind, base))
        return self._fill(base.__new__(kind), pickled)

    def _fill(self, blank: Any, pickled: Pickled) -> Any:
        self.done[id(pickled)] = blank
        for key, item in self.value(pickled.entries).items():
            blank[key] = item
        if pickled.elements:
            blank.extend(self.value(pickled.elements))
        if isinstance(blank, nn.Module) and isinstance(pickled.state, dict):
            for hooks in pickled.state.keys() & _TRAINING_HOOKS:
                pickled.state[hooks].clear()
        if pickled.state is not None:
            self._set_state(blank, self.value(pickled.state))
        return blank

    def _set_state(self, blank: Any, state: Any) -> None:
        if isinstance(blank, nn.Module) and isinstance(state, dict):
            for (
                key,
                item,
            ) in state.items():  # a label such as `type = "conv"` hides a method, but runs nothing
                if key != "forward" and callable(item) and inspect.isroutine(getattr(nn.Module, key, None)):
                    self._refuse(f"a replacement for {type(blank).__name__}.{key}")
        for attributes in state if isinstance(state, tuple) else [state]:
            for key, item in attributes.items() if isinstance(attributes, dict) else ():
                if key in _COPY_METHODS and callable(item):
                    self._refuse(f"a replacement for {type(blank).__name__}.{key}")
        if self.refused:
            return
        if hasattr(blank, "__setstate__"):
            blank.__setstate__(state)
            return
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        if attributes:
            vars(blank).update(attributes)
        for key, item in slots.items():
            object.__setattr__(blank, key, item)

    def _method(self, owner: Any, name: str) -> Any:
        """`torch.tanh`, an enum's member, or a method that the user wrote."""
        if getattr(owner, "name", None) == "_VariableFunctionsClass":
            function = vars(torch).get(name)  # pickled as an attribute of a hidden class
            return function if _is_library_code(function) else self._refuse(f"torch.{name}")
        owner = self.value(owner)
        if isinstance(owner, enum.EnumType):
            return owner[name]
        method = inspect.getattr_static(owner, name, None)
        is_own = inspect.isfunction(method) and self.code and self.code.owns(method.__module__)
        if is_own or (name == "forward" and isinstance(owner, nn.Module)):
            return getattr(owner, name)
        return None if owner is None else self._refuse(f"the attribute {name} of {type(owner).__name__}")

    def _partial(self, pickled: Pickled) -> Any:
        """`partial(nn.LayerNorm, eps=1e-6)`. Not for other code, to which it would pass the file's text."""
        function, args, keywords, _ = self.value(pickled.state)
        numbers = all(isinstance(arg, int | float) for arg in (*args, *(keywords or {}).values()))
        if function is not None and (numbers or _is_library_code(function)):
            return functools.partial(function, *args, **(keywords or {}))
        return self._refuse(pickled.full_name())

    def _numpy(self, pickled: Pickled) -> Any:
        """Arrays from their raw bytes. numpy's own unpickling would believe a forged dtype."""
        if pickled.name == "dtype":
            dtype = np.dtype(str(pickled.args[0])).newbyteorder(pickled.state[1])
            return dtype if dtype.kind in "biufcSU" else self._refuse("a numpy array of objects")
        if pickled.name == "scalar":
            (dtype, data), shape, fortran = self.value(pickled.args), (), False
        elif pickled.name == "_frombuffer":
            data, dtype, shape, order = self.value(pickled.args)
            fortran = order == "F"
        else:
            _, shape, dtype, fortran, data = self.value(pickled.state)
        if dtype is None:
            return None
        array = np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C").copy()
        return array[()] if pickled.name == "scalar" else array


def _allowed(module: str, name: str, code: UserCode | None) -> Any:
    """The allowed class or function of that name, or None."""
    if module.startswith("nnexport.models"):
        importlib.import_module("nnexport.models")
    _import_zoo(module)
    value = find_attribute(sys.modules.get(module), name) if module in sys.modules else None
    if _is_library_code(value) or any(value is plain for plain in _PLAIN):
        return value
    if code is None:
        return None
    if _comes_with(code, value):
        return value
    if module.partition(".")[0] in ("torch", "builtins", *sys.stdlib_module_names):
        return None
    # Saved from __main__, or from the same file under another name.
    value = find_attribute(code.module, name)
    return value if _comes_with(code, value) else None


def _import_zoo(module: str) -> None:
    if module.startswith(_MODEL_ZOOS) and importlib.util.find_spec(package := module.partition(".")[0]):
        importlib.import_module(package)  # which imports all its models


def _zoo_record(module: str, name: str) -> type | None:
    """A class whose objects only describe a model, such as its stages' widths. It is never called."""
    _import_zoo(module)
    kind = find_attribute(sys.modules[module], name) if module in sys.modules else None
    if not (
        inspect.isclass(kind) and kind.__module__.startswith(_MODEL_ZOOS) and kind.__bases__ == (object,)
    ):
        return None
    acts = {"__call__", "__del__", "__getattr__", "__setattr__", *_COPY_METHODS}
    return None if acts & vars(kind).keys() else kind


def _is_library_code(value: Any) -> bool:
    """torch's layers and tensor functions, the zoos' models and ours: they compute, and do nothing else."""
    home = getattr(value, "__module__", None) or ""
    if inspect.isclass(value):
        if issubclass(value, tuple(WEIGHT_HOOKS)):
            return home.startswith("torch.nn.utils.")
        if home.startswith("nnexport.models."):
            return True
        if home.startswith(_MODEL_ZOOS):
            return issubclass(value, nn.Module | enum.Enum)
        return issubclass(value, nn.Module) and home.startswith("torch.nn.modules.")
    if inspect.isbuiltin(value):
        known = home in _FUNCTION_HOMES and not value.__name__.startswith("_")
        return known and value.__name__ != "from_file" and hasattr(torch.ops.aten, value.__name__)
    return inspect.isfunction(value) and home == "torch.nn.functional" and value.__name__[0] != "_"


def _comes_with(code: UserCode, value: Any) -> bool:
    """The user's own code, the classes that their file imports, and those packages' layers."""
    if not (inspect.isclass(value) or inspect.isfunction(value)):
        return False
    if code.owns(value.__module__):
        return True
    package = value.__module__.partition(".")[0]
    if not inspect.isclass(value) or package in ("torch", *sys.stdlib_module_names):
        return False
    if any(value is named for named in vars(code.module).values()):
        return True
    return issubclass(value, nn.Module | enum.Enum) and package in _imported_packages(code)


def _imported_packages(code: UserCode) -> set[str]:
    homes = (
        value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
        for value in vars(code.module).values()
    )
    return {home.partition(".")[0] for home in homes if isinstance(home, str)}
