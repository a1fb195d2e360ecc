"""The files that belong with a model: they prepare its raw data, and go into the result folder."""

import inspect
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nnexport.errors import InputError
from nnexport.loading.data.samples import Samples, load_samples
from nnexport.loading.data.specs import parse_inputs
from nnexport.loading.messages import listed
from nnexport.loading.model import Source, huggingface
from nnexport.loading.raw.columns import BY_NAME, REMEDY, Columns
from nnexport.loading.raw.preparing import find_preparer
from nnexport.loading.raw.processors import Processors
from nnexport.results.folder import LABELS_FILE
from nnexport.tensors import BATCH, TensorSpec


class Companions:
    """A Hugging Face model's configuration, tokenizer and processor, saved to `folder` on first use."""

    def __init__(self, source: Source, folder: Path, columns: Columns = BY_NAME) -> None:
        self.source, self._folder, self._given, self.notes = source, folder, columns, list[str]()
        self.columns = list[str]()  # the names of those of a table that `samples` fed

    def folder(self, needed: bool = True) -> Path:
        if not self._folder.exists():
            self._folder.mkdir()
            self.notes = huggingface.save_processors(self.source, self._folder, needed)
        return self._folder

    def samples(
        self,
        data: Any,
        inputs: Sequence[str],
        preprocess: Any,
        rate: int | None = None,
        continued: int | None = None,
    ) -> Samples:
        """`data` may be arrays or raw files. `rate` is that to which recordings were resampled before.

        A decoder takes the first `continued` tokens of each text.
        """
        if not (preparer := find_preparer(data, preprocess, self.folder, self._given)):
            source = replace(self.source, hints=self._hints()) if data is None and not inputs else self.source
            return load_samples(source, data, inputs)
        preparer.sample_rate, preparer.notes, self.columns = rate, self.notes, preparer.items.columns
        preparer.continued = continued
        preparer.specs = parse_inputs(inputs)[0] or self.source.declared or ()
        raw = preparer.sampled()
        try:
            return load_samples(self.source, raw, inputs)
        except InputError as error:
            if preparer.items.kind != "row":
                raise
            raise InputError(
                f"{error} Each row fed {listed(self.columns) or 'every column'}. {REMEDY}"
            ) from error

    def _hints(self) -> list[TensorSpec] | None:
        """Without data, the inputs are those that the model's own tokenizer or processor makes."""
        own, hints = Processors(self.folder(needed=False)), {x.name: x for x in self.source.hints or ()}
        made = {name: TensorSpec(name, (BATCH, "sequence"), "int64") for name in own.text_inputs if own.text}
        made = made if "input_ids" in hints else {}
        if own.media and hints.keys() - {"input_ids", "attention_mask", "token_type_ids"}:
            with suppress(InputError):  # as for a video's processor; the configuration's sizes then stand
                blank = np.zeros(own.sample_rate) if own.sample_rate else np.zeros((224, 224, 3), np.uint8)
                for name, x in own.process(blank, "a blank")[0].items():
                    dtype = "float32" if x.dtype.kind == "f" else "int64"
                    if name not in hints or x.ndim == len(hints[name].shape):
                        made[name] = TensorSpec(name, (BATCH, *x.shape[1:]), dtype)
        accepted = inspect.signature(self.source.module.forward).parameters
        return list((hints | {name: x for name, x in made.items() if name in accepted}).values()) or None

    def write(self, result: Path, class_names: Sequence[str] | None) -> None:
        """`class_names` are those that the data gave, for a model that has none."""
        shutil.copytree(self.folder(needed=False), result, dirs_exist_ok=True)
        if names := huggingface.class_names(self.source.module) or class_names:
            lines = "".join(f"{' '.join(name.split())}\n" for name in names)
            (result / LABELS_FILE).write_text(lines, "utf-8", errors="replace")
