"""SHA-256 hashes of a model's weights and of its samples, in hexadecimal.

They cover names, dtypes, shapes and values, and never a path, a date or a file's format. Arrays are read in
small pieces, so memory does not grow with them.
"""

import hashlib
import re
from collections.abc import Container, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from nnexport.loading.data.arrays import CHUNK_BYTES, Array, chunks
from nnexport.loading.data.batches import map_leaves
from nnexport.loading.data.labels import stored_labels
from nnexport.loading.data.samples import Samples
from nnexport.loading.model.attributes import reachable
from nnexport.loading.model.source import Source
from nnexport.results.records import Origin

_UNSTABLE_KEY = re.compile(r"\[[^'\"][^\]]*\]")  # such as a hook's number, or an object with its address


def origin_of(source: Source, samples: Samples) -> Origin:
    """Both hashes, as the report has them. A weight that the checkpoint lacks is random, and never read."""
    hub = source.repository if source.repository and source.repository.commit else None
    return Origin(
        weights_sha256=weights_fingerprint(source.module, source.missing.keys if source.missing else ()),
        samples_sha256=samples_fingerprint(samples),
        hub_name=hub.name if hub else None,
        revision=hub.commit if hub else None,
    )


def weights_fingerprint(module: nn.Module, left_out: Container[str] = ()) -> str:
    """Of the parameters, the buffers, and every other tensor or NumPy array that the module holds."""
    named: list[tuple[str, Any]] = [
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ]
    registered = {id(tensor) for _, tensor in named}
    named = [(name, tensor) for name, tensor in named if name not in left_out]
    named += [
        (_UNSTABLE_KEY.sub("[]", path), value)
        for path, value in reachable(module)
        if isinstance(value, torch.Tensor | np.ndarray) and id(value) not in registered
    ]
    distinct = {id(value): value for _, value in named}  # a tied weight is read once
    hashes = {key: _hashed(_described(value)) for key, value in distinct.items()}
    return _hashed((name, hashes[id(value)]) for name, value in sorted(named, key=lambda pair: pair[0]))


def tensor_fingerprint(tensor: torch.Tensor) -> str:
    return _hashed(_described(tensor))


def samples_fingerprint(samples: Samples) -> str:
    """Of what `forward` is given, batch by batch and in order, and of the labels."""
    return _hashed(_sample_parts(samples))


def _sample_parts(samples: Samples) -> Iterator[Any]:
    layout, binding, labels = samples.layout, samples.binding, stored_labels(samples)
    yield sorted(layout.axes.items()), layout.step
    for name, value in sorted((binding.constants | binding.inner_constants).items(), key=str):
        yield name, map_leaves(_constant, value)
    for batch, arrays in enumerate(samples.batches):
        for name, array in sorted(arrays.items()):
            yield name, layout.dtypes[name], array.shape
            yield from (samples.cast(piece, name, batch) for _, piece in chunks(array))
        yield [label.text for label in samples.given[batch].labels]
        if labels:
            yield from _described(labels.arrays[batch])


def _constant(value: Any) -> Any:
    """An argument that is no input. The `repr` of an arbitrary object would hold its address."""
    if isinstance(value, torch.Tensor | Array):
        return _hashed(_described(value))
    return type(value).__name__ if " at 0x" in repr(value) else value


def _described(value: torch.Tensor | Array) -> Iterator[Any]:
    """Its dtype and shape, and then its values."""
    if isinstance(value, torch.Tensor) and value.is_nested:  # only its rows have a shape
        yield [_hashed(_described(row)) for row in value.unbind()]
        return
    yield str(value.dtype).removeprefix("torch."), tuple(value.shape)
    if isinstance(value, torch.Tensor):
        yield from _tensor_values(value.detach())
    elif value.dtype.hasobject:
        yield map_leaves(_constant, value[...].tolist())
    else:
        yield from (piece for _, piece in chunks(value))


def _tensor_values(tensor: torch.Tensor) -> Iterator[np.ndarray]:
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        yield from (*_tensor_values(sparse.indices()), *_tensor_values(sparse.values()))
    elif tensor.numel() and not tensor.is_meta:
        rows = torch.atleast_1d(tensor.dequantize() if tensor.is_quantized else tensor)
        for piece in rows.split(max(1, CHUNK_BYTES // (rows[0].numel() * rows.element_size()))):
            # As bytes, since NumPy has no bfloat16. The copy is contiguous, whatever the strides were.
            yield torch.empty(piece.shape, dtype=piece.dtype).copy_(piece).view(torch.uint8).numpy()


def _hashed(parts: Iterable[Any]) -> str:
    """An array counts as its bytes, so something before it must give its shape. The rest counts as text."""
    hashed = hashlib.sha256()
    for part in parts:
        is_array = isinstance(part, np.ndarray)
        hashed.update(part.reshape(-1).view(np.uint8).data if is_array else f"{part!a}\n".encode())
    return hashed.hexdigest()
