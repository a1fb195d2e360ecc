"""`--code`: import the user's file, and build a model from it."""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from nnexport.errors import InputError
from nnexport.loading.devices import on_cpu
from nnexport.loading.messages import failure, listed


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
    location, colon, factory = spec.rpartition(":")
    if not colon or not all(part.isidentifier() for part in factory.split(".")) or factory.endswith(".py"):
        location, factory = spec, ""
    is_file = location.endswith(".py") or os.sep in location
    path = Path(os.path.expanduser(location))
    if is_file and not os.path.isfile(path):
        raise InputError(f"--code {location}: there is no such file.")
    try:
        with on_cpu():
            module, root = _import_file(path.resolve()) if is_file else _import_name(location)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise failure(f"Cannot import {location}", error, _import_remedy(error)) from error
    return UserCode(location, module, factory or None, root)


def _import_remedy(error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError):
        return "Install that package or, if it is your own code, run nnexport from the folder that holds it."
    if isinstance(error, ImportError) and "relative import" in str(error):
        return "Run nnexport from the folder above its package, and name it with dots: package.module:NAME."
    if isinstance(error, SyntaxError | ImportError | NameError):
        return "Python itself cannot import it here: correct that line, or the package that it needs."
    return 'Importing runs that line: keep training and argument parsing under `if __name__ == "__main__":`.'


def find_attribute(owner: object, dotted: str) -> Any:
    """`Outer.Inner` in a module, or None. It sets off no lazy import, and `torch.os.x` leads nowhere."""
    first, *rest = dotted.split(".")
    value = inspect.getattr_static(owner, first, None)
    for name in rest:
        value = getattr(value, name, None) if inspect.isclass(value) else None
    return value


def _import_name(name: str) -> tuple[ModuleType, Path]:
    with _searching(Path.cwd()):
        module = importlib.import_module(name)
    if not module.__file__:
        raise InputError(f"--code {name} is a folder. Give the Python file that defines the model.")
    file = Path(module.__file__).resolve()
    return module, file.parents[name.count(".") + (file.stem == "__init__")]


def _import_file(path: Path) -> tuple[ModuleType, Path]:
    root = path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    name = ".".join(path.relative_to(root).with_suffix("").parts)
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name += "_"  # another model.py is already imported
    if name in sys.modules:
        return sys.modules[name], root
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise InputError(f"--code {path}: give a Python file, ending in .py.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        with _searching(root, path.parent, Path.cwd()):
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module, root


@contextmanager
def _searching(*folders: Path) -> Iterator[None]:
    """Search `folders` first, as `python file.py` would, and last from then on, for imports in forward."""
    added = [str(folder) for folder in dict.fromkeys(folders)]
    sys.path[:0] = added
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for folder in added:
            sys.path.remove(folder)
            if folder not in sys.path:
                sys.path.append(folder)
