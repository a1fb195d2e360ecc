"""`nnexport run`: arrays or raw items in; one .npz file of outputs, or a row for each item, out."""

import math
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nnexport.errors import InputError
from nnexport.loading.data.files import matched_batches, read_batches
from nnexport.loading.raw.preparing import Preparer
from nnexport.loading.raw.running import set_up
from nnexport.results.folder import OUTPUTS_MARK
from nnexport.results.staging import flush, staging_folder
from nnexport.runtimes.session import Session
from nnexport.tasks.answering import finished
from nnexport.tensors import BATCH, Batch, TensorSpec

_ROWS = 32  # of a table, in one call


def batches_to_run(session: Session, data: Path, preparer: Preparer | None) -> Iterator[Batch]:
    """`preparer` is None if `data` holds arrays. No batch is larger than the result's range allows."""
    axes = {spec.name: spec.shape.index(BATCH) for spec in session.inputs if BATCH in spec.shape}
    limits = session.report.ranges.get(BATCH)
    for batch in _batches(session, data, preparer):
        if not limits or (rows := batch_size(batch, session.inputs)) <= limits[2]:
            yield batch
            continue
        for part in np.array_split(np.arange(rows), math.ceil(rows / limits[2])):
            yield batch | {name: batch[name].take(part, axis) for name, axis in axes.items()}


def _batches(session: Session, data: Path, preparer: Preparer | None) -> Iterator[Batch]:
    specs, incomplete = session.inputs, session.report.incomplete_inputs
    if preparer is None:
        least, _, most = session.report.ranges.get(BATCH, (1, 1, 1))
        yield from read_batches(data, specs, most if least > 1 else _ROWS, incomplete)
        return
    set_up(preparer, session.report, specs)
    for raw in preparer.prepared(preparer.items.items):
        if preparer.function is None and preparer.items.kind == "text":
            session.predictor.check_left_out(raw.content)
        yield from matched_batches([raw], specs, incomplete=incomplete)


def rows_to_write(
    session: Session, data: Path, preparer: Preparer | None, options: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """Each begins with `item`: the file's path, or the row's number from 0."""
    if preparer:
        for item, answer in session.predictor.answers(preparer, options):
            yield {"item": item.origin if item.row is None else item.row} | answer
        return
    if session.report.generation:
        raise InputError(
            f"{data} holds arrays, and a result of --generate takes texts, pictures or recordings."
        )
    tasks, batches = session.predictor.tasks(options), batches_to_run(session, data, None)
    items = (
        x
        for batch in batches
        for x in session.predictor.split(batch, batch_size(batch, session.inputs), tasks)
    )
    yield from ({"item": number} | finished(tasks, [item]) for number, item in enumerate(items))


def run_to_file(session: Session, batches: Iterable[Batch], out: Path) -> list[TensorSpec]:
    """Write the outputs to `out`, which appears whole or not at all, and return what it holds."""
    if out.suffix != ".npz" or out.is_dir():
        raise InputError(
            f"The outputs are written as one .npz file, or as .csv or .jsonl, and {out} is none of these."
        )
    out = out.resolve()
    with staging_folder(out) as folder:
        sizes, results = [], []
        for batch in batches:
            results.append(session(**batch))
            sizes.append(batch_size(batch, session.inputs))
        if not results:
            raise InputError("The data holds no samples.")
        stored = _write_npz(folder / out.name, _joined(session, results, sizes))
        flush(folder / out.name)
        (folder / out.name).replace(out)
    return stored


def batch_size(batch: Batch, specs: list[TensorSpec]) -> int:
    """The length of the batch axis; where the model has it fixed, of the first axis."""
    for spec in specs:
        if BATCH in spec.shape:
            return batch[spec.name].shape[spec.shape.index(BATCH)]
    return next((len(batch[spec.name]) for spec in specs if spec.shape), 1)


def _joined(session: Session, results: list[Batch], sizes: list[int]) -> Iterator[tuple[str, np.ndarray]]:
    """Each output as one array or, where its batches do not fit together, as NAME/0, NAME/1, ..."""
    for spec in session.outputs:
        parts = [result.pop(spec.name) for result in results]
        axis = _batch_axis(spec, session.inputs, parts, sizes)
        if len(parts) == 1:
            yield spec.name, parts[0]
        elif axis is not None and len({part.shape[:axis] + part.shape[axis + 1 :] for part in parts}) == 1:
            yield spec.name, np.concatenate(parts, axis)
        else:
            yield from ((f"{spec.name}/{index}", part) for index, part in enumerate(parts))


def _batch_axis(
    output: TensorSpec, inputs: list[TensorSpec], parts: list[np.ndarray], sizes: list[int]
) -> int | None:
    if BATCH in output.shape:
        return output.shape.index(BATCH)
    # The batch is fixed, or shape inference lost the name: the first axis will do if it follows the batch.
    if [part.shape[:1] for part in parts] != [(size,) for size in sizes]:
        return None
    input_axes = {axis for spec in inputs for axis in spec.shape if isinstance(axis, str)}
    first = output.shape[0] if output.shape else ""
    is_another_axis = first in input_axes or (isinstance(first, int) and BATCH in input_axes)
    return None if is_another_axis else 0


def _write_npz(file: Path, arrays: Iterable[tuple[str, np.ndarray]]) -> list[TensorSpec]:
    """`np.savez` takes names as keywords, and so cannot store an output that is called "file"."""
    stored = []
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = OUTPUTS_MARK
        for name, array in arrays:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
            stored.append(TensorSpec(name, array.shape, array.dtype.name))
    return stored
