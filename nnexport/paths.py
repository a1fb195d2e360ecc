"""The paths that the user gives: whether they can be used, and whether their files stay as they were read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from nnexport.errors import InputError
from nnexport.keywords import option

FileVersion = tuple[int, int, int] | None  # inode, size and time of the last write; None if it is gone


def checked_path(what: str, value: Any) -> Path:
    """A path that the system can look up. It need not exist."""
    what = option(what)
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{what} must be a path, not a {type(value).__name__}.")
    if not os.fspath(value):  # pathlib would take it for the working directory
        raise InputError(f"{what} is empty. Give a path.")
    try:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.stat(value)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"Cannot use {str(value)[:200]!r} as {what}: {reason}.") from error
    return Path(value)


def files_in(*arguments: Any) -> list[Path]:
    """The files that these arguments name, and those directly in the folders that they name."""
    files: list[Path] = []
    for argument in arguments:
        if isinstance(argument, str | os.PathLike):
            with suppress(OSError, ValueError):  # whoever reads it says what is wrong
                path = Path(os.path.expanduser(argument))
                files += filter(os.path.isfile, path.iterdir() if path.is_dir() else [path])
    return files


def file_version(file: Path | int) -> FileVersion:
    """Of a path, or of an open file's descriptor."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def reading(path: Path, version: FileVersion = None) -> Iterator[IO[bytes]]:
    """Open a file, and refuse what was read if it was written to meanwhile: it may be half old, half new.

    Renaming another file over it does no harm once it is open. Give `version` to come back to a file.
    """
    if version:
        _check_version(path, file_version(path), version)
    with path.open("rb") as file:
        version = version or file_version(file.fileno())
        try:
            yield file
        finally:  # if reading failed, the change is the likely cause
            _check_version(path, file_version(file.fileno()), version)


@contextmanager
def unchanged(*paths: Path) -> Iterator[None]:
    """The same as `reading`, around a library that opens the files itself."""
    versions = {path: file_version(path) for path in paths}
    try:
        yield
    finally:
        for path, version in versions.items():
            _check_version(path, file_version(path), version)


def _check_version(path: Path, now: FileVersion, before: FileVersion) -> None:
    if now != before:
        raise InputError(
            f"{path} changed while it was being read. Run again, or give a copy that nothing writes to."
        )
