"""Keep what a run has worked out, for a later run on the same model and samples.

An entry is one ZIP file, named after the hash of all that it depends on. It holds JSON, NumPy arrays and ONNX
files, none of which runs code, and ZIP's checksums show any damage. It appears by a rename, so runs need no
lock. Whatever goes wrong in reading or writing one costs only the time to compute it.
"""

import hashlib
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

MOST_BYTES = 5 * 10**9
_SHARE_OF_ROOM = 0.1  # of the disk's free space, most of which a run needs for its own files
_LEAST_BYTES = 10**6  # an entry counts as at least so large, which limits their number
_SUFFIX, _UNFINISHED = ".zip", ".part"
_VALUE, _ARRAY = "value.json", "$array"


@dataclass(frozen=True)
class Cache:
    """A place in the cache. `at` leads to a narrower one, which depends on more.

    Values are plain data: what JSON holds, and NumPy arrays. Without a `folder`, the values that hold no
    array still last for this run.
    """

    folder: Path | None = None
    key: str = ""
    stage: str = ""  # what is kept here, in the summary's words
    reused: list[str] = field(default_factory=list)  # the stages for which an earlier run left an entry
    _recent: dict[str, "_Entry"] = field(default_factory=dict)
    _written: set[str] = field(default_factory=set)  # by this run

    def at(self, *parts: Any, stage: str | None = None) -> "Cache":
        hashed = hashlib.sha256()
        for piece in _pieces([self.key, stage, parts]):
            hashed.update(piece)
        return replace(self, key=hashed.hexdigest(), stage=stage or self.stage)

    def kept(self, compute: Callable[[], Any]) -> Any:
        """A value that is computed here comes back as a later run will read it, with lists for tuples."""
        value = self.read()
        return self.write(compute()) if value is None else value

    def read(self) -> Any:
        """None if there is no entry, or a damaged one."""
        if self.key in self._recent:
            return self._recent[self.key].value()
        return self._loaded(lambda archive: _Entry.load(archive).value())

    def write(self, value: Any) -> Any:
        """Returns what `read` would."""
        entry = _Entry.of(value)
        if not entry.arrays:
            self._recent[self.key] = entry
        self._store(entry.size, entry.save)
        return entry.value()

    def kept_files(self, folder: Path, names: Sequence[str], make: Callable[[], object]) -> None:
        """`make` writes files of some of these names into `folder`. They are copied in pieces."""

        def copy_out(archive: zipfile.ZipFile) -> bool:
            for name in json.loads(archive.read(_VALUE)):
                archive.extract(names[names.index(name)], folder)
            return True

        def copy_in(archive: zipfile.ZipFile) -> None:
            archive.writestr(zipfile.ZipInfo(_VALUE), json.dumps([file.name for file in made]))
            for file in made:
                archive.write(file, file.name)

        if not self._loaded(copy_out):
            for name in names:
                (folder / name).unlink(missing_ok=True)  # from a damaged entry
            make()
            made = [folder / name for name in names if (folder / name).exists()]
            self._store(sum(file.stat().st_size for file in made), copy_in)

    def _loaded(self, load: Callable[[zipfile.ZipFile], Any]) -> Any:
        if self.folder is None:
            return None
        try:
            with zipfile.ZipFile(file := self.folder / f"{self.key}{_SUFFIX}") as archive:
                if archive.comment != self.key.encode():
                    return None
                value = load(archive)
        except Exception:  # damage shows as any error of zipfile's, NumPy's or json's
            return None
        with suppress(OSError):
            os.utime(file)
        if self.key not in self._written and self.stage not in self.reused:
            self.reused.append(self.stage)
        return value

    def _store(self, size: int, save: Callable[[zipfile.ZipFile], None]) -> None:
        self._written.add(self.key)
        with suppress(OSError), ExitStack() as stack:
            if self.folder is None or not _make_room(self.folder, size):
                return
            handle, unfinished = tempfile.mkstemp(_UNFINISHED, dir=self.folder)  # for this user alone
            stack.callback(Path(unfinished).unlink, missing_ok=True)
            with open(handle, "wb") as file, zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
                archive.comment = self.key.encode()
                save(archive)
            os.replace(unfinished, self.folder / f"{self.key}{_SUFFIX}")


def private_folder() -> Path | None:
    """The user's cache folder, which nobody else may enter. None if there can be no such folder."""
    try:
        base = Path(os.environ.get("XDG_CACHE_HOME", ""))
        folder = (base if base.is_absolute() else Path.home() / ".cache") / "nnexport"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if os.name == "posix":
            if folder.stat().st_uid != os.geteuid():
                return None
            if folder.stat().st_mode & 0o077:
                folder.chmod(0o700)
    except (OSError, RuntimeError):  # the latter, if there is no home
        return None
    return folder


def _pieces(part: Any) -> Iterator[Any]:
    """The bytes of a key's part. Anything whose text could hold an address is refused."""
    if isinstance(part, np.ndarray):
        yield f"{part.dtype}{part.shape}".encode()
        yield np.ascontiguousarray(part).reshape(-1).view(np.uint8).data
    elif isinstance(part, bytes):
        yield from (f"b{len(part)}:".encode(), part)
    elif part is None or isinstance(part, str | int | float | np.generic):
        yield f"{part!a},".encode()
    elif isinstance(part, BaseModel | Mapping):
        yield from _pieces(list(dict(part).items()))
    elif isinstance(part, Sequence):
        yield f"[{len(part)}:".encode()
        for item in part:
            yield from _pieces(item)
    else:
        raise TypeError(f"a {type(part).__name__} cannot be part of a key")


class _Entry(NamedTuple):
    text: str  # JSON, in which each array is replaced by its number
    arrays: list[np.ndarray]

    @classmethod
    def of(cls, value: Any) -> "_Entry":
        """Views of the same memory are stored once, and stay one array."""
        arrays: dict[tuple, tuple[int, np.ndarray]] = {}

        def plain(x: np.ndarray | np.generic) -> Any:
            if isinstance(x, np.generic):
                return x.item()
            view = (x.ctypes.data, x.shape, x.strides, x.dtype)
            return {_ARRAY: arrays.setdefault(view, (len(arrays), x))[0]}

        text = json.dumps(value, default=plain)
        # A file holds rows or columns in order. The layout can change how sums are rounded, so it must stay.
        return cls(text, [x if x.flags.forc else x.copy() for _, x in arrays.values()])

    def value(self) -> Any:
        return json.loads(self.text, object_hook=lambda x: self.arrays[x[_ARRAY]] if _ARRAY in x else x)

    @property
    def size(self) -> int:
        return len(self.text) + sum(x.nbytes for x in self.arrays)

    @classmethod
    def load(cls, archive: zipfile.ZipFile) -> "_Entry":
        arrays = []
        for number in range(len(archive.infolist()) - 1):
            with archive.open(f"{number}.npy") as stream:
                arrays.append(np.lib.format.read_array(stream, allow_pickle=False))
                stream.read()  # the checksum is tested at the member's end
        return cls(archive.read(_VALUE).decode(), arrays)

    def save(self, archive: zipfile.ZipFile) -> None:
        archive.writestr(zipfile.ZipInfo(_VALUE), self.text)
        for number, x in enumerate(self.arrays):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, x, allow_pickle=False)


def _make_room(folder: Path, size: int) -> bool:
    """Drops the entries that were used longest ago, unless `size` would not fit even alone."""
    files = []
    for file in os.scandir(folder):
        with suppress(FileNotFoundError):  # another run has just dropped it
            if file.name.endswith((_SUFFIX, _UNFINISHED)):
                files.append((file.stat().st_mtime_ns, file.stat().st_size, file.path))
    free = shutil.disk_usage(folder).free + sum(own for _, own, _ in files)
    room = min(MOST_BYTES, _SHARE_OF_ROOM * free) - max(size, _LEAST_BYTES)
    if room < 0:
        return False
    for _, own, path in sorted(files, reverse=True):
        if (room := room - max(own, _LEAST_BYTES)) < 0:
            Path(path).unlink(missing_ok=True)
    return True
