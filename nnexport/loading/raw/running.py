"""What `nnexport run` feeds a result: arrays, or every raw file in order, prepared as the samples were."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from nnexport.errors import InputError
from nnexport.loading.data.files import matched_batches, read_batches
from nnexport.loading.raw.preparing import find_preparer
from nnexport.progress import ShownWarning
from nnexport.results.records import Report
from nnexport.tensors import Batch, TensorSpec


def batches_to_run(
    data: Path, preprocess: str | None, folder: Path, report: Report, specs: Sequence[TensorSpec]
) -> Iterator[Batch]:
    incomplete = report.incomplete_inputs
    if (preparer := find_preparer(data, preprocess, lambda: folder)) is None:
        yield from read_batches(data, specs, incomplete=incomplete)
        return
    if report.settings.preprocess and preprocess is None:  # a result folder never makes us run code
        raise InputError(
            f"The result's samples were prepared by {report.settings.preprocess}. Name it again with "
            "--preprocess."
        )
    preparer.sample_rate = report.data.sample_rate
    yield from matched_batches(preparer.prepared(preparer.items.items), specs, incomplete=incomplete)
    for text in (*preparer.items.notes, *preparer.warnings):
        warnings.warn(text, ShownWarning, stacklevel=2)
