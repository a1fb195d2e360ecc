"""Turn items into `forward`'s inputs, with the model's own tokenizer or processor, or the user's function."""

import inspect
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np

from nnexport.errors import InputError
from nnexport.loading.data.arrays import Array, Spool, with_batch_axis
from nnexport.loading.data.batches import Label, RawBatch, RawData, arrays_in, map_leaves
from nnexport.loading.importing import import_function
from nnexport.loading.messages import explained, listed
from nnexport.loading.raw import media
from nnexport.loading.raw.columns import BY_NAME, REMEDY, Columns
from nnexport.loading.raw.items import Item, Items, find_items
from nnexport.loading.raw.processors import Processors
from nnexport.loading.raw.tables import TABLE_SUFFIXES
from nnexport.paths import checked_path
from nnexport.progress import counted
from nnexport.tensors import TensorSpec

# More than calibration, the search and the final measurement use of a model of the usual size.
_MOST = {"picture": 1024, "recording": 1024, "text": 4096, "row": 65536}
_MOST_BYTES = 2 << 30
_IN_A_BATCH, _LENGTH_STEP = {"text": 16, "row": 256}, 8
_RATE_NAMES = ("sr", "rate", "sample_rate", "sampling_rate")
_GIVEN = {
    "picture": "an RGB picture of Pillow's",
    "recording": "a mono float32 NumPy array, then the sample rate if it takes a second argument",
    "text": "a string",
    "row": "a float32 NumPy array",
}


@dataclass
class Preparer:
    """`function` is the user's. Without one, the model's own `processors` prepare all but rows of numbers."""

    items: Items
    function: Callable[..., Any] | None
    processors: Processors | None
    sample_rate: int | None = None
    specs: Sequence[TensorSpec] = ()  # of the model's inputs, as far as they are known
    notes: Sequence[str] = ()  # why a tokenizer or processor is missing
    warnings: list[str] = field(default_factory=list)
    whole: bool = False  # the model takes a long recording window by window, so it is not cut
    continued: int | None = None  # for a decoder: so many tokens of each text are used, without padding
    cut: list[str] = field(default_factory=list)  # where the items are that were too long
    count: int = 0  # of the items that were prepared

    def sampled(self) -> RawData:
        """Some of the items, evenly spread, prepared once and kept on disk."""
        found, notes, kind = list(self.items.items), list(self.items.notes), self.items.kind
        if kind == "text":  # copies that are padded differently would not be seen later
            distinct = list({item.source: item for item in found}.values())
            if len(distinct) < 0.9 * len(found):
                self.warnings.append(
                    f"The texts are repeated: only {len(distinct):,} of {len(found):,} are distinct. "
                    "Duplicates were removed."
                )
            found = distinct
        spread = np.unique(np.linspace(0, len(found) - 1, _MOST[kind]).round().astype(int))
        chosen = [found[n] for n in np.random.default_rng(0).permutation(spread)]
        self._choose_rate(chosen)
        spool, batches = Spool(), []
        for batch in self.prepared(counted(chosen, f"Preparing {len(chosen):,} {kind}s")):
            content = map_leaves(lambda x: spool.add(x) if isinstance(x, np.ndarray) else x, batch.content)
            batches.append(batch._replace(content=content))
            if spool.size > _MOST_BYTES:
                break
        if self.count < len(found):
            notes.append(f"Used {self.count:,} of the {len(found):,} {kind}s, spread evenly over them.")
        return RawData(batches, notes=notes, warnings=self.all_warnings(), sample_rate=self.sample_rate)

    def prepared(self, items: Iterable[Item]) -> Iterator[RawBatch]:
        """Texts come in padded batches, as they are often served, so that the padding is measured too."""
        singles, own, kind = self.singly(items), cast(Processors, self.processors), self.items.kind
        alone = self.function or (
            kind == "text" and kind in own.kinds and (self.continued or own.pad_id is None)
        )
        while group := list(islice(singles, 1 if alone else _IN_A_BATCH.get(kind, 1))):
            members, contents = zip(*group, strict=True)
            if kind == "text" and not alone:
                step = 1 if own.longest % _LENGTH_STEP else _LENGTH_STEP
                length = step * math.ceil(max(x["input_ids"].shape[1] for x in contents) / step)
                contents = tuple(own.padded(x, length) for x in contents)
            origin = f"the batch of {kind}s that begins with " * (len(group) > 1) + members[0].origin
            yield RawBatch(origin, _joined(contents), tuple(Label(x.label, x.origin) for x in members))

    def singly(self, items: Iterable[Item]) -> Iterator[tuple[Item, Any]]:
        """Each item with its inputs, as a batch of one."""
        self._choose_rate(items)
        prepare = self._users(self.function) if self.function else self._own
        for item in items:
            self.count += 1
            yield item, prepare(item)

    def all_warnings(self) -> list[str]:
        if not self.cut:
            return self.warnings
        kind, own = self.items.kind, cast(Processors, self.processors)
        seconds = f"{own.media['chunk_length']} seconds" if "chunk_length" in own.media else "input"
        limit = f"{own.longest:,} tokens" if kind == "text" else seconds
        return [
            *self.warnings,
            f"{len(self.cut):,} of {self.count:,} {kind}s were longer than the model's {limit}, and were "
            f"cut: {listed(self.cut, 3)}.",
        ]

    def _read(self, item: Item) -> Any:
        if self.items.kind == "picture":
            return media.read_picture(item.source, item.origin, on_white=self.function is not None)
        if self.items.kind == "recording":
            return media.read_recording(item.source, item.origin, cast(int, self.sample_rate))
        return item.source.astype(np.float32) if self.items.kind == "row" else item.source

    def _choose_rate(self, items: Iterable[Item]) -> None:
        """The user's function expects one rate, which is most likely that of most files."""
        if self.processors:
            self.sample_rate = self.processors.sample_rate
        elif self.items.kind == "recording" and self.sample_rate is None:
            rates = media.sample_rates(item.source for item in items)
            self.sample_rate, count = rates.most_common(1)[0]
            if count < rates.total():
                self.warnings.append(
                    f"{rates.total() - count:,} of {rates.total():,} recordings were resampled to "
                    f"{self.sample_rate:,} Hz, the commonest rate. Check that --preprocess expects it."
                )

    def _users(self, function: Callable[..., Any]) -> Callable[[Item], Any]:
        try:
            _, *others = inspect.signature(function).parameters.values()
        except ValueError:
            others = []
        wants_rate = self.items.kind == "recording" and any(
            x.kind is x.POSITIONAL_OR_KEYWORD and (x.default is x.empty or x.name in _RATE_NAMES)
            for x in others[:1]
        )
        remedy = f"It is given {_GIVEN[self.items.kind]}, and returns forward's inputs for that one sample."

        def prepare(item: Item) -> Any:
            value = self._read(item)
            with explained(f"--preprocess fails on {item.origin}", remedy):
                content = _as_arrays(function(value, self.sample_rate) if wants_rate else function(value))
            if not (arrays := arrays_in(content).values()):
                raise InputError(f"--preprocess returns no array for {item.origin}. {remedy}")
            if all(x.shape[:1] == (1,) and x.ndim > 1 for x in arrays):
                return content  # a batch of one, or one channel: trying the model tells which
            return map_leaves(lambda x: with_batch_axis(x) if isinstance(x, Array) else x, content)

        return prepare

    def _own(self, item: Item) -> Any:
        if self.items.kind == "row":
            return item.source if isinstance(item.source, dict) else self._shaped(item)
        if not self.processors or self.items.kind not in self.processors.kinds:
            raise InputError(
                f"{self.items.path} holds {self.items.kind}s, and the model brings no "
                f"{'tokenizer' if self.items.kind == 'text' else 'processor'} for them. "
                + "".join(f"{note.rstrip('.')}. " for note in self.notes)
                + "Name your own function from one of them to forward's inputs: --preprocess FILE.py:NAME"
            )
        own = self.processors
        prepare = own.tokenize if self.items.kind == "text" else partial(own.process, whole=self.whole)
        batch, cut = prepare(self._read(item), item.origin)
        if self.continued and self.items.kind == "text":
            return {name: x[:, : self.continued] for name, x in batch.items()}
        self.cut += [item.origin] * cut
        return batch

    def _shaped(self, item: Item) -> np.ndarray:
        """A row fills the one input, whatever its shape: 784 columns make a picture of 28 by 28."""
        sizes = self.specs[0].shape[1:] if len(self.specs) == 1 else ("unknown",)
        if not all(isinstance(size, int) for size in sizes):
            return item.source[None]
        if item.source.size != math.prod(cast(tuple[int], sizes)):
            raise InputError(
                f"There are {item.source.size} numbers in {item.origin}, and the model takes "
                f"{self.specs[0]}. {REMEDY}"
            )
        return item.source.reshape(1, *sizes)


def find_preparer(
    data: Any, preprocess: Any, files: Callable[[], Path], columns: Columns = BY_NAME
) -> Preparer | None:
    """None if `data` holds arrays. `files` gives the folder of the model's tokenizer or processor."""
    path = checked_path("--data", data) if isinstance(data, str | os.PathLike) else None
    if (columns.fed or columns.label) and not (path and path.suffix.lower() in TABLE_SUFFIXES):
        raise InputError("--columns and --label choose from a .csv, .tsv or .jsonl file. Give one as --data.")
    items = path and find_items(
        path, columns, lambda: None if preprocess else Processors(files()).kinds == ["text"]
    )
    if items and preprocess is not None:
        return Preparer(items, import_function("--preprocess", preprocess), None)
    if preprocess is not None and (path is None or path.exists()):
        raise InputError(
            "--preprocess prepares pictures, text or WAV files, and --data names none. Give those, or "
            "leave it out."
        )
    if not items or (items.beside_arrays and not Processors(files()).media):
        return None
    return Preparer(items, None, Processors(files()))


def _joined(contents: Sequence[Any]) -> Any:
    if len(contents) == 1:
        return contents[0]
    if isinstance(contents[0], dict):
        return {name: np.concatenate([x[name] for x in contents]) for name in contents[0]}
    return np.concatenate(contents)


def _as_arrays(value: Any) -> Any:
    """Tensors and lists of numbers become arrays, and other lists are the arguments of one call."""
    if isinstance(value, Mapping):
        return {key: _as_arrays(item) for key, item in value.items()}
    if isinstance(value, list) and value and (array := _numbers(value)) is not None:
        return array
    if isinstance(value, list | tuple):
        return tuple(map(_as_arrays, value))
    if hasattr(value, "detach"):
        return value.detach().cpu().numpy()
    return np.asarray(value) if isinstance(value, np.generic) else value


def _numbers(values: list) -> np.ndarray | None:
    first = values
    while isinstance(first, list) and first:
        first = first[0]
    return np.asarray(values) if isinstance(first, int | float | np.generic) else None
