"""`--code`: import the user's file, and build a model from it."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from nnexport.errors import InputError
from nnexport.loading.devices import on_cpu
from nnexport.loading.importing import import_location, split_name
from nnexport.loading.messages import listed


@dataclass
class UserCode:
    location: str  # as the user typed it, without :NAME
    module: ModuleType
    factory: str | None
    root: Path  # the folder that its imports start from

    def owns(self, module_name: str) -> bool:
        """Whether an imported module is the user's own: this file, or one that is found from its folder."""
        module = sys.modules.get(module_name)
        if module is self.module:
            return True
        file = getattr(module, "__file__", None)
        top = module_name.partition(".")[0]
        if not file or top in ("torch", "nnexport", "__main__"):
            return False
        folders = (self.root, Path.cwd()) if self.location.endswith(".py") else (self.root,)
        if "site-packages" in self.root.parts:  # its neighbours there are other people's packages
            return top == self.module.__name__.partition(".")[0]
        stem = Path(file).resolve().with_suffix("")
        return any(stem.is_relative_to(folder / top) for folder in folders)

    def model_classes(self) -> list[str]:
        """The names of its own module classes, last first, since the whole model tends to come last."""
        return [
            name
            for name, value in reversed(vars(self.module).items())
            if isinstance(value, type) and issubclass(value, nn.Module) and self.owns(value.__module__)
        ]

    def classes(self) -> list[type]:
        """Those that this file and the factory's own file define or import, other than libraries'."""
        home = inspect.getmodule(self.find_factory()) or self.module
        found = (value for module in (home, self.module) for value in vars(module).values())
        return list(dict.fromkeys(x for x in found if isinstance(x, type) and self.owns(x.__module__)))

    def find_factory(self) -> Callable[..., Any]:
        """The class or function named after the colon."""
        name = self.factory or ""
        factory = find_attribute(self.module, name) or getattr(self.module, name, None)
        if factory is None:
            choices = f" It defines {listed(self.model_classes(), 4)}." if self.model_classes() else ""
            raise InputError(f"{self.location} has nothing named {self.factory}.{choices}")
        if isinstance(factory, nn.Module) or not callable(factory):
            what = "a model already built" if callable(factory) else f"a {type(factory).__name__}"
            raise InputError(f"{self.factory} is {what}. Name a class or a function instead.")
        return factory


def import_code(spec: str) -> UserCode:
    """Import `FILE.py[:NAME]` or `package.module[:NAME]`."""
    location, factory = split_name(spec)
    with on_cpu():
        module, root = import_location("--code", location)
    return UserCode(location, module, factory or None, root)


def find_attribute(owner: object, dotted: str) -> Any:
    """`Outer.Inner` in a module, or None. It sets off no lazy import, and `torch.os.x` leads nowhere."""
    first, *rest = dotted.split(".")
    value = inspect.getattr_static(owner, first, None)
    for name in rest:
        value = getattr(value, name, None) if inspect.isclass(value) else None
    return value
