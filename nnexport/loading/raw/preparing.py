"""Turn items into `forward`'s inputs, with the model's own tokenizer or processor, or the user's function."""

import inspect
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np

from nnexport.errors import InputError
from nnexport.loading.data.arrays import Array, Spool, with_batch_axis
from nnexport.loading.data.batches import Label, RawBatch, RawData, arrays_in, map_leaves
from nnexport.loading.importing import import_function
from nnexport.loading.messages import explained
from nnexport.loading.raw import media
from nnexport.loading.raw.items import Item, Items, find_items
from nnexport.paths import checked_path
from nnexport.progress import counted

# More than calibration, the search and the final measurement use of a model of the usual size.
_MOST = {"picture": 1024, "recording": 1024, "text": 4096}
_MOST_BYTES = 2 << 30
_TEXTS_IN_A_BATCH, _LENGTH_STEP = 16, 8
_ENCODED = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
_RATE_NAMES = ("sr", "rate", "sample_rate", "sampling_rate")
_GIVE_FUNCTION = "Name your own function from one of them to forward's inputs: --preprocess FILE.py:NAME"
_GIVEN = {
    "picture": "an RGB picture of Pillow's",
    "recording": "a mono float32 NumPy array, then the sample rate if it takes a second argument",
    "text": "a string",
}
_NO_LIMIT = 1 << 20  # transformers writes 1e30 for a tokenizer without a longest length


@dataclass
class Preparer:
    """`function` is the user's. Without one, `files` holds a tokenizer's or processor's usual files."""

    items: Items
    function: Callable[..., Any] | None
    files: Path | None
    sample_rate: int | None = None
    notes: Sequence[str] = ()  # why a tokenizer or processor is missing from `files`
    warnings: list[str] = field(default_factory=list)

    def sampled(self) -> RawData:
        """Some of the items, evenly spread, prepared once and kept on disk."""
        found, notes = self.items.items, list(self.items.notes)
        if self.items.kind == "text":  # copies that are padded differently would not be seen later
            distinct = list({item.source: item for item in found}.values())
            if len(distinct) < 0.9 * len(found):
                self.warnings.append(
                    f"The texts are repeated: only {len(distinct):,} of {len(found):,} are distinct. "
                    "Copies are no evidence, and were left out."
                )
            found = distinct
        spread = np.unique(np.linspace(0, len(found) - 1, _MOST[self.items.kind]).round().astype(int))
        chosen = [found[n] for n in np.random.default_rng(0).permutation(spread)]
        spool, batches = Spool(), []
        for batch in self.prepared(chosen):
            content = map_leaves(lambda x: spool.add(x) if isinstance(x, np.ndarray) else x, batch.content)
            batches.append(batch._replace(content=content))
            if spool.size > _MOST_BYTES:
                break
        if (used := sum(len(batch.labels) for batch in batches)) < len(found):
            notes.append(f"Used {used:,} of the {len(found):,} {self.items.kind}s, spread evenly over them.")
        return RawData(batches, notes=notes, warnings=self.warnings, sample_rate=self.sample_rate)

    def prepared(self, items: Sequence[Item]) -> Iterator[RawBatch]:
        if self.function is None and self.items.kind == "text":
            yield from self._tokenized(items)
            return
        prepare = self._processor() if self.function is None else self._users(self.function)
        if self.items.kind == "recording":
            self._choose_rate(items)
        for item in counted(items, f"Preparing {len(items):,} {self.items.kind}s"):
            yield _batch([item], prepare(item))

    def _read(self, item: Item) -> Any:
        if not isinstance(item.source, Path):
            return item.source
        if self.items.kind == "picture":
            return media.read_picture(item.source)
        return media.read_recording(item.source, cast(int, self.sample_rate))

    def _choose_rate(self, items: Sequence[Item]) -> None:
        """The user's function expects one rate, which is most likely that of most files."""
        if self.sample_rate is None:
            rates = media.sample_rates(cast(Path, item.source) for item in items)
            self.sample_rate, count = rates.most_common(1)[0]
            if count < len(items):
                self.warnings.append(
                    f"{len(items) - count:,} of {len(items):,} recordings were resampled to "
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

    def _processor(self) -> Callable[[Item], Any]:
        settings = self._settings("preprocessor_config.json", "processor")
        is_audio = self.items.kind == "recording"
        if is_audio != ("sampling_rate" in settings):
            raise self._unprepared(f"processor for {self.items.kind}s")
        transformers = media.library("transformers", "hf")
        loader = transformers.AutoFeatureExtractor if is_audio else transformers.AutoImageProcessor
        with explained("Cannot load the model's processor", _GIVE_FUNCTION):
            processor = loader.from_pretrained(self.files, trust_remote_code=False)
        self.sample_rate = settings.get("sampling_rate")
        options = {"sampling_rate": self.sample_rate} if is_audio else {}

        def prepare(item: Item) -> Any:
            value = self._read(item)
            with explained(f"The model's processor fails on {item.origin}", "Remove that file."):
                found = processor(value, **options)
                return {name: np.stack([np.asarray(y) for y in x]) for name, x in found.items()}

        return prepare

    def _tokenized(self, items: Sequence[Item]) -> Iterator[RawBatch]:
        """In padded batches, as text is served, so that the padding is calibrated and measured too."""
        settings = self._settings("tokenizer_config.json", "tokenizer")
        with explained("Cannot load the model's tokenizer.json", _GIVE_FUNCTION):
            file = cast(Path, self.files) / "tokenizer.json"
            tokenizer = media.library("tokenizers", "hf").Tokenizer.from_file(str(file))
        longest = int(min(settings.get("model_max_length") or _NO_LIMIT, _NO_LIMIT))
        tokenizer.enable_truncation(longest, direction=settings.get("truncation_side", "right"))
        names = [name for name in settings.get("model_input_names", _ENCODED) if name in _ENCODED]
        pad = settings.get("pad_token")
        pad_id = tokenizer.token_to_id(pad) if isinstance(pad, str) and "attention_mask" in names else None
        tokenizer.no_padding()
        if pad_id is not None:
            side, step = settings.get("padding_side", "right"), 1 if longest % _LENGTH_STEP else _LENGTH_STEP
            tokenizer.enable_padding(direction=side, pad_id=pad_id, pad_token=pad, pad_to_multiple_of=step)
        cut, size = 0, 1 if pad_id is None else _TEXTS_IN_A_BATCH
        for start in counted(range(0, len(items), size), f"Tokenizing {len(items):,} texts"):
            group = items[start : start + size]
            with explained(f"The tokenizer fails on {_place(group)}", "Repair that text."):
                encoded = tokenizer.encode_batch([item.source for item in group])
            cut += sum(bool(each.overflowing) for each in encoded)
            yield _batch(
                group, {x: np.array([getattr(e, _ENCODED[x]) for e in encoded], np.int64) for x in names}
            )
        if cut:
            self.warnings.append(
                f"{cut:,} of {len(items):,} texts were longer than the model's {longest:,} tokens, and "
                "were cut."
            )

    def _settings(self, name: str, what: str) -> dict[str, Any]:
        if self.files is None or not (self.files / name).is_file():
            raise self._unprepared(what)
        with explained(f"Cannot read {self.files / name}", "Copy the whole result folder."):
            return dict(json.loads((self.files / name).read_bytes()))

    def _unprepared(self, what: str) -> InputError:
        return InputError(
            f"{self.items.path} holds {self.items.kind}s, and the model brings no {what}. "
            + "".join(f"{note.rstrip('.')}. " for note in self.notes)
            + _GIVE_FUNCTION
        )


def find_preparer(data: Any, preprocess: Any, files: Callable[[], Path]) -> Preparer | None:
    """None if `data` holds arrays. `files` gives the folder of the model's tokenizer or processor."""
    items = find_items(checked_path("--data", data)) if isinstance(data, str | os.PathLike) else None
    if items and preprocess is not None:
        return Preparer(items, import_function("--preprocess", preprocess), None)
    if preprocess is not None and (not isinstance(data, str | os.PathLike) or Path(data).exists()):
        raise InputError(
            "--preprocess prepares pictures, text or WAV files, and --data names none. Give those, or "
            "leave it out."
        )
    if items is None or (items.beside_arrays and not (files() / "preprocessor_config.json").exists()):
        return None
    return Preparer(items, None, files())


def _place(items: Sequence[Item]) -> str:
    return items[0].origin if len(items) == 1 else f"the batch of texts that begins with {items[0].origin}"


def _batch(items: Sequence[Item], content: Any) -> RawBatch:
    return RawBatch(_place(items), content, tuple(Label(item.label, item.origin) for item in items))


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
