"""Which of the classes and functions that a pickled model names may be used without --trust-pickle.

Names are looked up among what is already imported. A file never causes an import.
"""

import argparse
import enum
import importlib
import inspect
import sys
from collections import OrderedDict
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from nnexport.loading.model.private_copy import WEIGHT_HOOKS
from nnexport.loading.model.user_code import UserCode, find_attribute

_PLAIN = (argparse.Namespace, SimpleNamespace, OrderedDict, dict, list, tuple, set, int, float, bool, str)
_FUNCTION_HOMES = ("torch", "torch.nn.functional", "torch._C._nn", "torch._C._special", "torch.functional")


def resolve(module: str, name: str, code: UserCode | None) -> Any:
    """The allowed class or function of that name, or None."""
    if module.startswith("nnexport.models"):
        importlib.import_module("nnexport.models")
    value = find_attribute(sys.modules.get(module), name) if module in sys.modules else None
    if is_library_code(value) or any(value is plain for plain in _PLAIN):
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


def tensor_function(name: str) -> Any:
    """`torch.tanh` and its kind, which pickle spells as an attribute of a hidden class."""
    value = vars(torch).get(name)
    return value if is_library_code(value) else None


def is_library_code(value: Any) -> bool:
    """torch's layers and tensor functions, and our own models: they compute, and do nothing else."""
    home = getattr(value, "__module__", None) or ""
    if inspect.isclass(value):
        if issubclass(value, tuple(WEIGHT_HOOKS)):
            return home.startswith("torch.nn.utils.")
        if home.startswith("nnexport.models."):
            return True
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
