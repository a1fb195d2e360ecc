"""Data that comes from torch: .pt files, and tensors, lists and DataLoaders given in Python."""

import pickle
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch

from nnexport.errors import InputError
from nnexport.loading.data.arrays import DataFile, DiskArray, Spool, member_start
from nnexport.loading.data.batches import RawBatch, RawData, is_batch_list, map_leaves
from nnexport.loading.messages import explained, listed
from nnexport.loading.model.pickled_models import unpickle
from nnexport.loading.model.pickles import record_type
from nnexport.torch_private import storage_file_offset

MAX_STREAM_BATCHES = 100_000
MAX_STREAM_BYTES = 8 << 30

# What a pickled numpy array or number is rebuilt from. These are read as records and built afterwards,
# because numpy's own would let a file declare its bytes to be pointers to objects.
_NUMPY_NAMES = [("numpy", "ndarray"), ("numpy", "dtype")] + [
    (f"numpy.{core}.multiarray", name) for core in ("core", "_core") for name in ("_reconstruct", "scalar")
]


class _Repacked(Exception):
    """Another tool has packed the archive again, so its tensors are not where torch expects them."""


def open_pt(path: Path) -> Any:
    """Loading onto the meta device reads no values, and tells where in the file each tensor lies."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive, path.open("rb") as file:
            plain = [member for member in archive.infolist() if member.compress_type == zipfile.ZIP_STORED]
            starts = {member_start(file, member) for member in plain}
        content = _load(path, "meta")
        with suppress(_Repacked):
            return map_leaves(lambda leaf: _locate(leaf, path, starts), content)
    return map_leaves(_to_array, _load(path, "cpu"))


def _load(path: Path, device: str) -> Any:
    records: list[Any] = [(record_type(module, name), f"{module}.{name}") for module, name in _NUMPY_NAMES]
    with torch.serialization.safe_globals(records):
        try:
            content = torch.load(path, map_location=device, weights_only=True, mmap=False)
        except pickle.UnpicklingError as error:
            is_archive = zipfile.is_zipfile(path)
            classes = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_archive else []
            if not classes:
                raise ValueError("it is no pickle of plain tensors") from error
            raise _holds_objects(path, listed(sorted(classes), 3)) from error
    try:
        return unpickle(content, None, path)
    except InputError as error:
        raise _holds_objects(path, "a numpy array of something other than numbers") from error


def _holds_objects(path: Path, what: str) -> InputError:
    return InputError(
        f"{path} holds Python objects ({what}), and data files never get to run code. "
        "Save plain tensors instead, as in torch.save(dict(batch), path)."
    )


def read_python(data: Any, input_count: int) -> RawData:
    if isinstance(data, torch.Tensor | np.ndarray | Mapping | tuple | list):
        content = map_leaves(_to_array, data)
        if not is_batch_list(content, input_count):
            return RawData([RawBatch("the data", content)], is_table=True)
        return RawData([RawBatch(f"batch {index}", item) for index, item in enumerate(content)])
    if isinstance(data, torch.utils.data.Dataset):
        data = torch.utils.data.DataLoader(data)
    if not isinstance(data, Iterable):
        raise InputError(
            f"data cannot be of type {type(data).__name__}. Give a path, a tensor, a dict, a DataLoader "
            "or a list of batches."
        )
    with explained("Cannot read the data", "Check that a plain loop over it works."):
        return _read_stream(data)


def _read_stream(stream: Iterable[Any]) -> RawData:
    """A stream is read once, to disk: it may shuffle, reuse its buffers or never end."""
    spool = Spool()
    batches: list[RawBatch] = []

    def store(leaf: Any) -> Any:
        leaf = _to_array(leaf)
        return spool.add(leaf) if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject else leaf

    for index, item in enumerate(stream):
        if index >= MAX_STREAM_BATCHES or spool.size >= MAX_STREAM_BYTES:
            return RawData(batches, notes=[f"Only the first {index} batches of the data were read."])
        batches.append(RawBatch(f"batch {index}", map_leaves(store, item)))
    return RawData(batches)


def _to_array(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    _require_dense(leaf)
    return (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).numpy(force=True)


def _locate(leaf: Any, path: Path, starts: set[int]) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    _require_dense(leaf)
    if storage_file_offset(leaf) not in starts:
        raise _Repacked
    name = str(leaf.dtype).removeprefix("torch.")
    dtype = np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
    offset = storage_file_offset(leaf) + int(leaf.storage_offset()) * dtype.itemsize
    return DiskArray(
        DataFile(path), offset, tuple(leaf.shape), dtype, tuple(s * dtype.itemsize for s in leaf.stride())
    )


def _require_dense(tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise InputError("The data holds a sparse, nested or quantized tensor. Give plain dense tensors.")
