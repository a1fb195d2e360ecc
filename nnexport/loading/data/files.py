"""Reads a data file or folder for a model whose inputs are known. Only a .pt file imports torch."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from nnexport.errors import InputError
from nnexport.loading.data.arrays import (
    Array,
    cast,
    count_rows,
    read,
    read_rows,
    require_numbers,
    with_batch_axis,
)
from nnexport.loading.data.batches import RawBatch, arrays_in, flat_name, listed_keys, lone_input, not_finite
from nnexport.loading.data.readers import read_path
from nnexport.loading.data.specs import check_shapes, fixed_rows, lacks_batch_axis, named_batch_axes
from nnexport.loading.messages import listed
from nnexport.tensors import BATCH, Batch, TensorSpec


def read_batches(
    path: str | os.PathLike[str],
    specs: Sequence[TensorSpec],
    batch_size: int = 32,
    incomplete: Collection[str] = (),
) -> Iterator[Batch]:
    """A file's rows in order, in chunks, or a folder's files in natural order, each whole."""
    data = read_path(path, len(specs))
    return matched_batches(data.batches, specs, batch_size if data.is_table else None, incomplete)


def matched_batches(
    batches: Iterable[RawBatch],
    specs: Sequence[TensorSpec],
    batch_size: int | None = None,
    incomplete: Collection[str] = (),
) -> Iterator[Batch]:
    """Without `batch_size`, each batch stays whole where the model allows it. `incomplete` may hold NaN."""
    for raw in batches:
        arrays = _match(raw, specs)
        if lacks_batch_axis(_shapes(arrays), specs):
            arrays = {name: with_batch_axis(array) for name, array in arrays.items()}
        for batch in _cut(arrays, specs, batch_size, raw.origin):
            check_shapes(_shapes(batch), specs, f"a batch of {raw.origin}" if batch_size else raw.origin)
            yield {
                s.name: _usable(batch[s.name], s, f"{s.name} in {raw.origin}", s.name in incomplete)
                for s in specs
            }


def matched_inputs(raw: RawBatch, specs: Sequence[TensorSpec], incomplete: Collection[str] = ()) -> Batch:
    """One item's arrays as the model's inputs for a batch of one, on whichever axis it counts items."""
    arrays, batch = _match(raw, specs), {}
    for spec in specs:
        x = _usable(read(arrays[spec.name]), spec, f"{spec.name} in {raw.origin}", spec.name in incomplete)
        x = x[None] if x.ndim < len(spec.shape) else x
        is_later = BATCH in spec.shape[1:] and x.ndim == len(spec.shape) and len(x) == 1
        batch[spec.name] = np.moveaxis(x, 0, spec.shape.index(BATCH)) if is_later else x
    return batch


def _usable(saved: np.ndarray, spec: TensorSpec, what: str, may_be_missing: bool) -> np.ndarray:
    values = cast(saved, spec.dtype, what)
    if not may_be_missing and not_finite(spec.name, values).any():  # rounding to int8 would hide it
        raise InputError(f"{what} holds NaN or infinity. Remove or repair those samples.")
    return values


def _match(raw: RawBatch, specs: Sequence[TensorSpec]) -> dict[str, Array]:
    found = arrays_in(raw.content)
    names = [spec.name for spec in specs]
    by_key = {flat_name(path): array for path, array in found.items()}
    matched = _by_name(by_key, names)
    if isinstance(raw.content, list | tuple) or list(by_key) == [f"arr_{i}" for i in range(len(by_key))]:
        matched = dict(zip(names, found.values(), strict=False))
    elif len(names) == 1 and not matched and (lone := lone_input(found)) is not None:
        matched = {names[0]: found[lone]}
    if missing := [name for name in names if name not in matched]:
        raise InputError(
            f"There is no {listed(missing)} in {raw.origin}, which holds {listed_keys(found)}. "
            f"Key the arrays by the model's inputs: {listed(names)}."
        )
    return require_numbers(matched, raw.origin)


def _by_name(by_key: dict[str, Array], names: list[str]) -> dict[str, Array]:
    """The members of a lone dict argument, `batch_image` and `batch_depth`, may be saved without `batch_`."""
    for key in by_key if not by_key.keys() & set(names) else ():
        prefix = names[0].removesuffix(key)
        members = {prefix + other: array for other, array in by_key.items()}
        if prefix.endswith("_") and members.keys() >= set(names):
            by_key = members
            break
    return {name: by_key[name] for name in names if name in by_key}


def _cut(
    arrays: dict[str, Array], specs: Sequence[TensorSpec], batch_size: int | None, origin: str
) -> Iterator[Batch]:
    shapes = _shapes(arrays)
    ranked = [spec for spec in specs if spec.shape and len(spec.shape) == len(shapes[spec.name])]
    if fixed := fixed_rows(shapes, ranked):
        axes = {s.name: 0 for s in ranked if s.shape[0] == fixed and shapes[s.name][0] != fixed}
    else:
        axes = _sample_axes(ranked)
    step = fixed or batch_size
    if not axes or not step:
        yield read_rows(arrays, {}, 0)
        return
    count = count_rows(arrays, axes, origin)
    if fixed and count % fixed:
        raise InputError(
            f"{origin} holds {count} samples, but the model takes exactly {fixed} at a time. "
            f"Save a multiple of {fixed}."
        )
    for start in range(0, count, step):
        yield read_rows(arrays, axes, step, start)


def _sample_axes(specs: Sequence[TensorSpec]) -> dict[str, int]:
    """The axis named `batch`, or else the dynamic first axis that every input shares."""
    if named := named_batch_axes(specs):
        return named
    dynamic = [spec for spec in specs if isinstance(spec.shape[0], str)]
    shared = len({spec.shape[0] for spec in dynamic}) == 1
    return {spec.name: 0 for spec in dynamic} if shared else {}


def _shapes(arrays: Mapping[str, Array]) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}
