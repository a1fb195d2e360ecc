"""Batches as the user gave them: arrays, alone or nested in dicts and tuples, and the names they go by.

An array stays on disk until a piece is asked for, so that memory does not grow with the data.
"""

import math
import mmap
import re
import struct
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from nnexport.errors import InputError, first_line
from nnexport.loading.messages import listed

CHUNK_BYTES = 4 << 20
KeyPath = tuple[str | int, ...]

MAX_NESTING = 16
_LABEL = re.compile(r"(.*_)?(labels?|targets?|y|ys|class|classes|gt)(_.*)?|idx|index|indices", re.IGNORECASE)


class Spool:
    """A temporary file for data that cannot be read in place. It goes with the last array stored in it."""

    def __init__(self) -> None:
        self.size = 0
        self._file: IO[bytes] | None = None

    def fileno(self) -> int:
        assert self._file is not None
        return self._file.fileno()

    def add(self, array: np.ndarray) -> "DiskArray":
        stored = DiskArray(self, self.size, array.shape, array.dtype)
        self._write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return stored

    def add_stream(self, stream: IO[bytes]) -> int:
        """Copy the rest of `stream`, and give the offset where it starts."""
        start = self.size
        while piece := stream.read(CHUNK_BYTES):
            self._write(piece)
        return start

    def _write(self, data: bytes | memoryview) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 - closed by the finalizer
                weakref.finalize(self, self._file.close)
            self.size += self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"Cannot keep the samples in {tempfile.gettempdir()}: {first_line(error)}. "
                "Free some space, or point TMPDIR at another disk."
            ) from error


@dataclass(frozen=True)
class DiskArray:
    """An array inside a file. Each read maps the file anew, because pages left mapped count as memory."""

    file: Path | Spool
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...] | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: Any) -> np.ndarray:
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)[index]
        if isinstance(self.file, Spool):
            mapped = mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ)
        else:
            with self.file.open("rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        whole = np.ndarray(self.shape, self.dtype, mapped, self.offset, self.strides)
        return np.array(whole[index], order="C")


Array = np.ndarray | DiskArray


class RawBatch(NamedTuple):
    """Arrays, alone or in dicts and tuples, as the user gave them. `origin` names the place in messages."""

    origin: str
    content: Any


@dataclass
class RawData:
    """What reading gives, before the model has had a say."""

    batches: list[RawBatch]
    is_table: bool = False  # one batch that holds all the data, and whose first axis counts samples
    notes: list[str] = field(default_factory=list)
    dtypes: dict[str, str] = field(default_factory=dict)  # of inputs that were made up for the model


def shapes_of(arrays: Mapping[str, Array]) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}


def byte_size(array: Array) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def read(array: Array, axis: int | None = None, start: int = 0, stop: int | None = None) -> np.ndarray:
    """A fresh contiguous copy of `start:stop` along `axis`, or of everything if there is no axis."""
    piece = array[... if axis is None else (slice(None),) * axis + (slice(start, stop),)]
    return piece if isinstance(array, DiskArray) else np.array(piece, order="C")


def chunks(array: Array) -> Iterator[tuple[int, np.ndarray]]:
    """The whole array in small pieces along its first axis, each with the row it starts at."""
    if not array.ndim:
        yield 0, read(array)
        return
    step = max(1, CHUNK_BYTES * array.shape[0] // max(1, byte_size(array)))
    for start in range(0, array.shape[0], step):
        yield start, read(array, 0, start, start + step)


def with_batch_axis(array: Array) -> Array:
    if isinstance(array, DiskArray):
        return replace(array, shape=(1, *array.shape), strides=array.strides and (0, *array.strides))
    return array[None]


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


def is_numeric(dtype: np.dtype) -> bool:
    return is_float(dtype) or dtype.kind in "iub"


def require_numbers(array: Array, what: str) -> None:
    if array.dtype.kind == "O":
        raise InputError(
            f"{what} is a pickled object array, which is how numpy saves rows of unequal length. "
            "Pad the rows to one length, or save a folder with one batch a file."
        )
    if not is_numeric(array.dtype):
        kind = "text" if array.dtype.kind in "US" else f"{array.dtype.name} values"
        raise InputError(f"{what} holds {kind}. Save the real numbers that the model takes.")
    if 0 in array.shape:
        raise InputError(f"{what} is empty, with shape {array.shape}. Give some samples.")


def cast(array: np.ndarray, dtype: str, what: str) -> np.ndarray:
    """Floats may be rounded to another float type; any other cast must keep every value."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        rounding = is_float(array.dtype) and is_float(result.dtype)
        if rounding or (np.array_equal(result, array) and np.array_equal(result.astype(array.dtype), array)):
            return result
    raise InputError(
        f"{what} holds {array.dtype.name} values that {dtype} cannot represent, "
        f"and the model takes {dtype} there. Save it as {dtype}."
    )


def map_leaves(function: Callable[[Any], Any], value: Any, depth: int = 0) -> Any:
    """`value` as plain dicts, lists and tuples, with `function` applied to everything else."""
    if depth > MAX_NESTING:
        raise InputError(f"The data is nested over {MAX_NESTING} levels deep. Save a flat dict of arrays.")
    if isinstance(value, Mapping):
        return {key: map_leaves(function, item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_leaves(function, item, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def leaves(value: Any, path: KeyPath = ()) -> dict[KeyPath, Any]:
    """Every array by its path. A container without any array, such as a list of sizes, is one leaf."""
    if not isinstance(value, dict | list | tuple):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    found = {inner: leaf for key, item in items for inner, leaf in leaves(item, (*path, key)).items()}
    return found if any(isinstance(leaf, Array) for leaf in found.values()) else {path: value}


def arrays_in(value: Any, path: KeyPath = ()) -> dict[KeyPath, Array]:
    return {inner: leaf for inner, leaf in leaves(value, path).items() if isinstance(leaf, Array)}


def flat_name(path: KeyPath) -> str:
    return "_".join(map(str, path))


def is_label(key: str | int) -> bool:
    return bool(_LABEL.fullmatch(str(key)))


def is_mask(name: str) -> bool:
    return "mask" in name.lower()


def not_finite(name: str, values: np.ndarray) -> np.ndarray:
    """An additive attention mask may hold minus infinity."""
    bad = np.asarray(~np.isfinite(values))
    if bad.any():
        masked = np.isneginf(values)
        if is_mask(name) or "bias" in name.lower() or (masked | (values == 0)).all():
            return bad & ~masked
    return bad


def lone_input(paths: Iterable[KeyPath]) -> KeyPath | None:
    """The only array, or the only one that is not a label."""
    paths = list(paths)
    if len(paths) > 1:
        paths = [path for path in paths if not is_label(flat_name(path))]
    return paths[0] if len(paths) == 1 else None


def listed_keys(paths: Iterable[KeyPath], quote: str = "") -> str:
    """Paths as a message names them: keys, or positions in a tuple."""

    def name(path: KeyPath) -> str:
        return f"item {flat_name(path)}" if isinstance(path[0], int) else quote + flat_name(path) + quote

    return listed(name(path) if path else "one unnamed array" for path in paths)


def is_batch_list(content: Any, input_count: int) -> bool:
    """A list holds batches, unless it can only be the arguments of one call, as [x, labels] is."""
    if not isinstance(content, list):
        return False
    kinds = {(item.ndim, item.dtype.kind) if isinstance(item, Array) else type(item) for item in content}
    if any(isinstance(item, Array) for item in content):
        return len(kinds) == 1 and input_count <= 1
    return True


def member_start(file: IO[bytes], member: zipfile.ZipInfo) -> int:
    """A zip member's bytes follow a 30-byte header, which ends with the lengths of two more fields."""
    file.seek(member.header_offset)
    return member.header_offset + 30 + sum(struct.unpack("<26xHH", file.read(30)))
