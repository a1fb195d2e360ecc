"""Arrays that stay on disk until a piece is asked for, so that memory does not grow with the data."""

import math
import mmap
import struct
import tempfile
import weakref
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from nnexport.errors import InputError, first_line
from nnexport.loading.messages import listed
from nnexport.paths import file_version, reading
from nnexport.tensors import Batch

Shape = tuple[int, ...]
Axes = dict[str, int]  # an axis of each input that has one

CHUNK_BYTES = 4 << 20
_MAX_BATCH_BYTES = 256 << 20
MAX_TRIAL_BYTES = 64 << 20  # of a batch whose size or axes are only a guess


class Spool:
    """A temporary file for data that cannot be read in place. It goes with the last array stored in it."""

    def __init__(self) -> None:
        self.size = 0
        self.handle: IO[bytes] | None = None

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

    def reading(self) -> AbstractContextManager[IO[bytes]]:
        assert self.handle is not None
        return nullcontext(self.handle)

    def _write(self, data: bytes | memoryview) -> None:
        try:
            if self.handle is None:
                self.handle = tempfile.TemporaryFile()  # noqa: SIM115 - closed by the finalizer
                weakref.finalize(self, self.handle.close)
            self.size += self.handle.write(data)
            self.handle.flush()
        except OSError as error:
            raise InputError(
                f"Cannot keep the samples in {tempfile.gettempdir()}: {first_line(error)}. "
                "Free some space, or point TMPDIR at another disk."
            ) from error


class DataFile:
    """One of the user's files. It is read many times, and must stay as it was when it was opened."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._version = file_version(path)

    def reading(self) -> AbstractContextManager[IO[bytes]]:
        return reading(self.path, self._version)


@dataclass(frozen=True)
class DiskArray:
    """An array inside a file. Each read maps the file anew, because pages left mapped count as memory."""

    file: DataFile | Spool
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
        with self.file.reading() as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            whole = np.ndarray(self.shape, self.dtype, mapped, self.offset, self.strides)
            return np.array(whole[index], order="C")


Array = np.ndarray | DiskArray


def byte_size(array: Array) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def read(array: Array, axis: int | None = None, start: int = 0, stop: int | None = None) -> np.ndarray:
    """A fresh contiguous copy of `start:stop` along `axis`, or of everything if there is no axis."""
    piece = array[... if axis is None else (slice(None),) * axis + (slice(start, stop),)]
    return piece if isinstance(array, DiskArray) else np.array(piece, order="C")


def read_rows(arrays: Mapping[str, Array], axes: Axes, count: int, start: int = 0) -> Batch:
    """`count` entries along `axes`, and all of each array that has no such axis."""
    return {name: read(array, axes.get(name), start, start + count) for name, array in arrays.items()}


def whole(arrays: Mapping[str, Array]) -> Batch | None:
    """All the values, unless they are too many to be one batch."""
    return read_rows(arrays, {}, 0) if sum(map(byte_size, arrays.values())) <= _MAX_BATCH_BYTES else None


def count_rows(arrays: Mapping[str, Array], axes: Mapping[str, int], origin: str) -> int:
    """The length of `axes`, on which the inputs must agree; 1 if there are none."""
    counts = {name: arrays[name].shape[axis] for name, axis in axes.items()}
    if len(set(counts.values())) > 1:
        sizes = listed(f"{name} has {count}" for name, count in counts.items())
        raise InputError(
            f"The inputs in {origin} differ in their number of samples: {sizes}. Give as many of each."
        )
    return max(counts.values(), default=1)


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


def require_numbers(arrays: dict[str, Array], origin: str) -> dict[str, Array]:
    for name, array in arrays.items():
        what = f"{name} in {origin}"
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
    return arrays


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


def member_start(file: IO[bytes], member: zipfile.ZipInfo) -> int:
    """A zip member's bytes follow a 30-byte header, which ends with the lengths of two more fields."""
    file.seek(member.header_offset)
    return member.header_offset + 30 + sum(struct.unpack("<26xHH", file.read(30)))
