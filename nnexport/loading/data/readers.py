"""Opens data files and folders without reading their arrays, and without running code from them.

To add a format, write its reader and enter it in `READERS`, at the end of this file.
"""

import json
import math
import os
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np
import safetensors

from nnexport.errors import InputError, first_line
from nnexport.loading.data.arrays import DataFile, DiskArray, Spool, member_start
from nnexport.loading.data.batches import RawBatch, RawData, arrays_in, is_batch_list
from nnexport.paths import checked_path, unchanged

_SAFETENSORS_TYPES = {"BOOL": "bool", "BF16": ml_dtypes.bfloat16, "C64": "complex64"} | {
    f"{letter}{8 * size}": f"<{letter.lower()}{size}" for letter in "FIU" for size in (1, 2, 4, 8)
}


def read_path(given: str | os.PathLike[str], input_count: int) -> RawData:
    path, spool = checked_path("--data", given), Spool()
    files = _data_files(path) if path.is_dir() else [path]
    batches = []
    for file in files:
        content = _open_file(file, spool)
        if is_batch_list(content, input_count):
            batches += [RawBatch(f"batch {index} of {file}", item) for index, item in enumerate(content)]
        else:
            batches.append(RawBatch(str(file), content))
    return RawData(batches, is_table=len(batches) == 1 and not path.is_dir())


def _data_files(folder: Path) -> list[Path]:
    try:
        files = [f for f in folder.iterdir() if f.suffix.lower() in READERS and not f.name.startswith(".")]
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from error
    if not files:
        raise InputError(
            f"{folder} holds no pictures, no WAV files and no {_FORMATS} file. Give a folder of those."
        )
    return sorted(files, key=natural_order)


def natural_order(file: Path) -> list[int | str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", file.name))]


def _open_file(path: Path, spool: Spool) -> Any:
    if not checked_path("--data", path).exists():
        raise InputError(f"{path} does not exist. --data takes {_ANYTHING}.")
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"{path} is of a kind that cannot be read. --data takes {_ANYTHING}.")
    if not path.is_file():
        raise InputError(f"{path} is not a regular file. Save the samples in one.")
    if not path.stat().st_size:
        raise InputError(f"{path} is empty. Save the samples again.")
    try:
        with unchanged(path):
            content = reader(path.absolute(), spool)
    except InputError:
        raise
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # each parser has its own ways to fail on a damaged file
        raise InputError(
            f"{path} is truncated, damaged or not a {path.suffix} file ({first_line(error, 100)}). "
            "Save the samples again."
        ) from error
    if not arrays_in(content):
        raise InputError(f"{path} holds no arrays. Save a tensor, or a dict of tensors keyed by input name.")
    return content


def _npy_header(stream: IO[bytes], size: int) -> tuple[tuple[int, ...], np.dtype, tuple[int, ...] | None]:
    """Shape, dtype and strides of the array that follows in a stream of `size` bytes."""
    first = np.lib.format.read_magic(stream) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = read_header(stream)
    if not dtype.hasobject and stream.tell() + math.prod(shape) * dtype.itemsize > size:
        raise ValueError("it ends before its array does")
    strides = tuple(dtype.itemsize * math.prod(shape[:axis]) for axis in range(len(shape)))
    return shape, dtype, strides if fortran else None


def _open_npy(path: Path, spool: Spool) -> DiskArray:
    with path.open("rb") as file:
        header = _npy_header(file, path.stat().st_size)
        return DiskArray(DataFile(path), file.tell(), *header)


def _open_npz(path: Path, spool: Spool) -> dict[str, DiskArray]:
    arrays = {}
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        for member in archive.infolist():
            if not member.filename.endswith(".npy"):
                continue
            with archive.open(member) as stream:
                header = _npy_header(stream, member.file_size)
                if member.compress_type == zipfile.ZIP_STORED:
                    stored = DiskArray(DataFile(path), member_start(file, member) + stream.tell(), *header)
                    while stream.read(1 << 20):  # reading to the end verifies the checksum
                        pass
                else:
                    stored = DiskArray(spool, spool.add_stream(stream), *header)
            arrays[member.filename.removesuffix(".npy")] = stored
    return arrays


def _open_safetensors(path: Path, spool: Spool) -> dict[str, DiskArray]:
    with path.open("rb") as file, safetensors.safe_open(path, "numpy") as checked:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        entries = {name: header[name] for name in checked.offset_keys()}
    return {
        name: DiskArray(
            DataFile(path),
            8 + length + entry["data_offsets"][0],
            tuple(entry["shape"]),
            np.dtype(_SAFETENSORS_TYPES[entry["dtype"]]),
        )
        for name, entry in entries.items()
    }


def _open_pt(path: Path, spool: Spool) -> Any:
    from nnexport.loading.data.torch_readers import open_pt  # only this format needs torch

    return open_pt(path)


# A reader returns one batch or a list of batches. What it cannot leave in the file, it adds to the spool.
READERS: dict[str, Callable[[Path, Spool], Any]] = {
    ".npy": _open_npy,
    ".npz": _open_npz,
    ".safetensors": _open_safetensors,
    ".pt": _open_pt,
    ".pth": _open_pt,
}
_FORMATS = ".npz, .npy, .pt or .safetensors"  # as messages name them
_ANYTHING = (
    f"a {_FORMATS} file; a folder of those, of pictures or of WAV files; or .txt, .csv, .tsv or .jsonl"
)
