"""The files that belong with a model: they prepare its raw data, and go into the result folder."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nnexport.loading.data.samples import Samples, load_samples
from nnexport.loading.model import Source, huggingface
from nnexport.loading.raw.columns import BY_NAME, Columns
from nnexport.loading.raw.preparing import find_preparer
from nnexport.paths import files_in
from nnexport.results.folder import LABELS_FILE


class Companions:
    """A Hugging Face model's configuration, tokenizer and processor, saved to `folder` on first use."""

    def __init__(self, source: Source, folder: Path, columns: Columns = BY_NAME) -> None:
        self._columns = columns
        self.source, self._folder, self.notes = source, folder, list[str]()

    def folder(self, needed: bool = True) -> Path:
        if not self._folder.exists():
            self._folder.mkdir()
            self.notes = huggingface.save_companions(self.source, self._folder, needed)
        return self._folder

    def samples(self, data: Any, inputs: Sequence[str], preprocess: Any, rate: int | None = None) -> Samples:
        """`data` may be arrays or raw files. `rate` is that to which recordings were resampled before."""
        if preparer := find_preparer(data, preprocess, self.folder):
            preparer.sample_rate, preparer.notes = rate, self.notes
            data = preparer.sampled()
        return load_samples(self.source, data, inputs)

    def write(self, result: Path, class_names: Sequence[str] | None) -> None:
        """`class_names` are those that the data gave, for a model that has none."""
        for file in files_in(self.folder(needed=False)):
            shutil.copyfile(file, result / file.name)
        if names := huggingface.class_names(self.source.module) or class_names:
            lines = "".join(f"{' '.join(name.split())}\n" for name in names)
            (result / LABELS_FILE).write_text(lines, "utf-8", errors="replace")
