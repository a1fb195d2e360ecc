"""Import the user's own code, which `--code`, `--preprocess` and `--metric` name as FILE.py:NAME."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from nnexport.errors import InputError
from nnexport.keywords import arguments, option
from nnexport.loading.edits import forget_edited, remember, watching
from nnexport.loading.messages import failure


def split_name(spec: str) -> tuple[str, str]:
    """The location, and the NAME after it if there is one."""
    location, colon, name = spec.rpartition(":")
    if not colon or not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        return spec, ""
    return location, name


def import_location(flag: str, location: str) -> tuple[ModuleType, Path]:
    """A file or a module's name; with the folder that its imports start from."""
    is_file = location.endswith(".py") or os.sep in location
    path = Path(os.path.expanduser(location))
    if is_file and not os.path.isfile(path):
        raise InputError(f"{arguments([flag, location])}: there is no such file.")
    try:
        return _import_file(flag, path.resolve()) if is_file else _import_name(flag, location)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise failure(f"Cannot import {location}", error, _import_remedy(error)) from error


def _import_remedy(error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError):
        return "Install that package or, if it is your own code, run nnexport from the folder that holds it."
    if isinstance(error, ImportError) and "relative import" in str(error):
        return "Run nnexport from the folder above its package, and name it with dots: package.module:NAME."
    if isinstance(error, SyntaxError | ImportError | NameError):
        return "Python itself cannot import it here: correct that line, or the package that it needs."
    return 'Importing runs that line: keep training and argument parsing under `if __name__ == "__main__":`.'


def import_function(flag: str, given: Any) -> Callable[..., Any]:
    """`given` is FILE.py:NAME, package.module:NAME or the function itself."""
    if callable(given):
        return given
    location, name = split_name(given) if isinstance(given, str) else ("", "")
    if not name:
        raise InputError(f"{option(flag)} takes a function as FILE.py:NAME, not {given!r}.")
    found: Any = import_location(flag, location)[0]
    for part in name.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        raise InputError(f"{option(flag)}: {location} has no function named {name}.")
    return found


def _import_name(flag: str, name: str) -> tuple[ModuleType, Path]:
    with _searching(Path.cwd()):
        forget_edited(name, _file_of(name), [Path.cwd()])
        module = importlib.import_module(name)
    if not module.__file__:
        raise InputError(f"{arguments([flag, name])} is a folder. Give the Python file itself.")
    file = Path(module.__file__).resolve()
    return module, file.parents[name.count(".") + (file.stem == "__init__")]


def _file_of(name: str) -> str | None:
    """The file that the module was imported from, or would be. It imports nothing."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None)
    spec = None
    for part in name.split("."):
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations or ()) if spec else None)
        if spec is None:
            return None
    return spec.origin if spec else None


def _import_file(flag: str, path: Path) -> tuple[ModuleType, Path]:
    root = path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    name = ".".join(path.relative_to(root).with_suffix("").parts)
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name += "_"  # another model.py is already imported
    folders = root, path.parent, Path.cwd()
    forget_edited(name, str(path), folders)
    if name in sys.modules:
        return sys.modules[name], root
    remember(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise InputError(f"{arguments([flag, str(path)])}: give a Python file, ending in .py.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        with _searching(*folders):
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
        with watching():
            yield
    finally:
        for folder in added:
            sys.path.remove(folder)
            if folder not in sys.path:
                sys.path.append(folder)
