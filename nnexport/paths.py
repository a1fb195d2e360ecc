"""The paths that the user gives: whether they can be used, and whether their files stay as they were read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nnexport.errors import InputError

FileVersion = tuple[int, int, int] | None  # inode, size and time of the last write; None if it is gone


def checked_path(what: str, value: Any) -> Path:
    """A path that the system can look up. It need not exist."""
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
    files = []
    for argument in arguments:
        if isinstance(argument, str | os.PathLike):
            with suppress(OSError, ValueError):  # whoever reads it says what is wrong
                path = Path(os.path.expanduser(argument))
                files += filter(os.path.isfile, path.iterdir() if path.is_dir() else [path])
    return files


def file_version(path: Path) -> FileVersion:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def check_version(path: Path, version: FileVersion) -> None:
    if file_version(path) != version:
        raise InputError(
            f"{path} changed while it was being read. Run again, or give a copy that nothing writes to."
        )


@contextmanager
def unchanged(*paths: Path) -> Iterator[None]:
    """Refuse what was read from files that were written to meanwhile: it may be half old and half new."""
    versions = {path: file_version(path) for path in paths}
    try:
        yield
    finally:  # if reading failed, the change is the likely cause
        for path, version in versions.items():
            check_version(path, version)
