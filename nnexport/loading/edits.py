"""Python imports a module once. This makes it import the user's own again after an edit."""

import ast
import importlib
import os
import sys
import sysconfig
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import cache_from_source, resolve_name
from pathlib import Path
from typing import Any

_NOT_THE_USERS = ("__main__", "nnexport", "torch")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


@dataclass
class _Source:
    text: bytes
    imports: set[str]


_sources: dict[str, _Source] = {}  # by file, as it was when it was imported


def forget_edited(name: str, file: str | None, folders: Sequence[Path]) -> None:
    """Remove from `sys.modules` what is out of date of this module and of the user's that it imports.

    A module is out of date if its file has changed, if `folders` hold another one of its name, or if it
    imports one that is out of date.
    """
    if not (start := _own_file(name, file)):
        return
    importlib.invalidate_caches()
    files, waiting, stale = {name: start}, [name], set()
    while waiting:
        module = waiting.pop()
        if module in sys.modules and _is_outdated(module, files[module], folders):
            stale.add(module)
        found = {x: own for x in _imports(module, files[module]) - files.keys() if (own := _loaded_file(x))}
        files |= found
        waiting += found
    if not stale:
        return
    files = {x: own for x in list(sys.modules) if (own := _loaded_file(x))}
    imports = {x: _imports(x, own) for x, own in files.items()}
    while more := {x for x in files.keys() - stale if imports[x] & stale}:
        stale |= more
    for module in stale:
        old, (package, _, attribute) = sys.modules.pop(module, None), module.rpartition(".")
        if (members := getattr(sys.modules.get(package), "__dict__", {})).get(attribute, stale) is old:
            del members[attribute]  # or `from package import module` would still find it
        if module in files:
            remember(module, files[module])  # `forward` may import it, when nothing watches


def remember(name: str, file: str) -> None:
    """Call it before the file is imported."""
    with suppress(OSError):
        _sources[file] = _read(name, file)
        # Python trusts bytecode by the source's size and its time in whole seconds.
        if os.stat(bytecode := cache_from_source(file)).st_mtime <= _changed_at(file):
            os.unlink(bytecode)


@contextmanager
def watching() -> Iterator[None]:
    """Remember each of the user's modules that is imported meanwhile."""
    sys.meta_path.insert(sys.meta_path.index(PathFinder), watcher := _ImportWatcher())
    try:
        yield
    finally:
        sys.meta_path.remove(watcher)


class _ImportWatcher:
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> None:
        spec = PathFinder.find_spec(name, path)
        if file := _own_file(name, spec.origin if spec else None):
            remember(name, file)


def _loaded_file(name: str) -> str | None:
    return _own_file(name, getattr(sys.modules.get(name), "__dict__", {}).get("__file__"))


def _own_file(name: str, file: Any) -> str | None:
    """None for a library's."""
    if not isinstance(file, str) or not file.endswith(".py") or name.partition(".")[0] in _NOT_THE_USERS:
        return None
    is_installed = "site-packages" in file or "dist-packages" in file or file.startswith(_STANDARD_LIBRARY)
    return None if is_installed or not os.path.isfile(file) else file


def _is_outdated(name: str, file: str, folders: Sequence[Path]) -> bool:
    nearest = None if "." in name else PathFinder.find_spec(name, list(map(str, folders)))
    if nearest and nearest.origin and not os.path.samefile(nearest.origin, file):
        return True
    if file in _sources:
        return _sources[file].text != Path(file).read_bytes()
    if _changed_at(file) >= _process_start():  # the user's program imported it, before or after that edit
        return True
    _sources[file] = _read(name, file)
    return False


def _imports(name: str, file: str) -> set[str]:
    """A module that imports by a computed name may import any of those beside it."""
    source = _sources.get(file) or _read(name, file)
    if b"import_module" not in source.text and b"__import__" not in source.text:
        return source.imports
    root = file.rsplit(os.sep, 1 + name.count(".") + (Path(file).stem == "__init__"))[0]
    beside = {x for x in list(sys.modules) if (own := _loaded_file(x)) and Path(own).is_relative_to(root)}
    return source.imports | beside


def _read(name: str, file: str) -> _Source:
    """The imports include those inside functions, and the packages around each module."""
    text, names = Path(file).read_bytes(), {name}
    package = name if Path(file).stem == "__init__" else name.rpartition(".")[0]
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError):  # importing it will say so
        nodes = []
    for node in nodes:
        if isinstance(node, ast.Import):
            names |= {x.name for x in node.names}
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = resolve_name("." * node.level + (node.module or ""), package)
                names |= {f"{base}.{x.name}" for x in node.names}
    return _Source(text, {x.rsplit(".", n)[0] for x in names for n in range(x.count(".") + 1)})


def _changed_at(file: str) -> float:
    status = os.stat(file)
    return max(status.st_mtime, status.st_ctime)  # a copy may keep an old time of modification


def _process_start() -> float:
    """0 where the system does not say, so that any file may have changed since."""
    if sys.platform != "linux":
        return 0
    try:
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    except OSError:
        return 0
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
