"""Replace a folder whole, so that no failure leaves half a result or loses the earlier one.

.NAME.nnexport-XXXX/     a sibling of NAME, so that renames stay on one file system
    lock                 held while the run lives: how another run tells it from a leftover
    new/                 the result being written
    old/                 the earlier result, between the two renames
"""

import errno
import glob
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from nnexport.errors import InputError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NEARLY_FULL_BYTES = 1 << 20


@contextmanager
def staging_folder(path: Path) -> Iterator[Path]:
    """An empty folder on the file system of `path`, which is gone afterwards whatever happens."""
    clear_leftovers(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        root = Path(tempfile.mkdtemp(prefix=_prefix(path), dir=path.parent))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place with -o.") from error
    try:
        with _unwinding_on_sigterm(), _explaining_a_full_disk(path), FileLock(root / "lock"):
            (root / "new").mkdir()
            yield root / "new"
    finally:
        _dismantle(root, path)


def swap_in(new: Path, path: Path) -> None:
    """Put a staging folder in the place of `path`. If this stops halfway, `_dismantle` undoes it."""
    for file in filter(Path.is_file, new.rglob("*")):
        flush(file)
    if path.exists():
        shutil.copymode(path, new)
        path.rename(new.with_name("old"))
    new.rename(path)


def flush(file: Path) -> None:
    """Some file systems report a full disk only now, and the earlier result must outlive that."""
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())


def clear_leftovers(path: Path) -> None:
    """Remove what killed runs left beside `path`, and bring back a result that one had moved aside."""
    for root in path.parent.glob(glob.escape(_prefix(path)) + "?" * 8):
        with suppress(OSError):  # it is another user's, or its run is alive and holds the lock
            if root.is_symlink() or not set(os.listdir(root)) <= {"lock", "new", "old"}:
                continue  # only its name is like ours
            with FileLock(root / "lock", blocking=False):
                pass
            _dismantle(root, path)


def _prefix(path: Path) -> str:
    return f".{path.name}.nnexport-"


def _dismantle(root: Path, path: Path) -> None:
    if (root / "old").exists() and (root / "new").exists() and not path.exists():
        (root / "old").rename(path)
    shutil.rmtree(root, ignore_errors=True)


@contextmanager
def _explaining_a_full_disk(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        # NumPy's and torch's writers drop the error number, so ask the disk as well.
        no_room = getattr(error, "errno", None) in _NO_ROOM
        if no_room or shutil.disk_usage(path.parent).free < _NEARLY_FULL_BYTES:
            raise InputError(
                f"There is no room on the disk for {path}; nothing was changed. "
                "Free some space, or choose another place with -o."
            ) from error
        raise


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """By default SIGTERM ends Python without running `finally`. A program's own handler stays."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def unwind(number: int, _frame: object) -> None:
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
