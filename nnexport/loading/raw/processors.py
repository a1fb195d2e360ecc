"""A model's own tokenizer or processor, opened from the files that transformers saves."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nnexport.errors import InputError
from nnexport.loading.messages import explained
from nnexport.loading.raw import media
from nnexport.loading.raw.items import Kind
from nnexport.loading.raw.saved import RECOPY, SENTENCE_SETTINGS, TOKENIZER_FILE, SavedFiles
from nnexport.loading.raw.tokens import check_size, no_tokenizer, open_tokenizer, truncated
from nnexport.results.folder import LABELS_FILE
from nnexport.tensors import Batch

NO_LIMIT = 1 << 20  # transformers writes 1e30 for a tokenizer without a longest length

# What follows a classifier's logits, by torch's names.
ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": lambda y: y,
    "Sigmoid": lambda y: np.exp(-np.logaddexp(0, -y)),
    "Softmax": lambda y: np.exp(y - np.logaddexp.reduce(y, -1, keepdims=True)),
    "Tanh": np.tanh,
}

_ENCODED = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


def read_settings(file: Path | None) -> dict[str, Any]:
    """Empty if there is no such file."""
    with explained(f"Cannot read {file}", RECOPY):
        return dict(json.loads(file.read_bytes())) if file and file.is_file() else {}


def default_prompt(settings: dict[str, Any]) -> str:
    """What sentence-transformers puts before each text, or before the first of a pair."""
    return (settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or ""


def cross_encoder_activation(config: Mapping[str, Any], settings: dict[str, Any]) -> str | None:
    """The class that sentence-transformers applies to the logits, from where any of its releases keeps it."""
    older = (config.get("sentence_transformers") or {}).get("activation_fn")
    return settings.get("activation_fn") or older or config.get("sbert_ce_default_activation_function")


class Processors:
    """Each is opened on first use. Using them changes nothing, so threads may share them."""

    def __init__(self, files: SavedFiles | Path) -> None:
        self.files = files = files if isinstance(files, SavedFiles) else SavedFiles(files)
        self.text = files.settings("tokenizer_config.json")
        self.media = files.settings("preprocessor_config.json")
        self.sentence_settings = files.settings(SENTENCE_SETTINGS)
        self.prompt, self.has_tokenizer = (
            default_prompt(self.sentence_settings),
            TOKENIZER_FILE in files.contents,
        )
        self.longest = int(min(self.text.get("model_max_length") or NO_LIMIT, NO_LIMIT))
        self.text_inputs = [name for name in self.text.get("model_input_names", _ENCODED) if name in _ENCODED]
        self.sample_rate: int | None = self.media.get("sampling_rate")
        self.kinds: list[Kind] = ["recording" if self.sample_rate else "picture"] if self.media else []
        self.kinds += ["text"] if self.text else []
        self._longest_whole = 0  # of the recordings that the feature extractor did not cut

    @cached_property
    def classes(self) -> list[str]:
        """Their names in labels.txt."""
        return self.files.contents.get(LABELS_FILE, b"").decode("utf-8", "replace").splitlines()

    @cached_property
    def tokenizer(self) -> Any:
        if not self.has_tokenizer:
            raise no_tokenizer(
                self.files, "Name your own function from a text to the inputs: --preprocess FILE.py:NAME"
            )
        tokenizer = open_tokenizer(self.files)
        tokenizer.encode_special_tokens = bool(self.text.get("split_special_tokens"))
        return tokenizer

    @cached_property
    def processor(self) -> Any:
        transformers = media.library("transformers", "hf")
        loader = transformers.AutoFeatureExtractor if self.sample_rate else transformers.AutoImageProcessor
        remedy = "Give your own function with --preprocess."
        with explained("Cannot load the model's processor", remedy), self.files.on_disk() as folder:
            return loader.from_pretrained(folder, trust_remote_code=False)

    @property
    def pad_id(self) -> int | None:
        """None if texts cannot be padded."""
        pad = self.text.get("pad_token")
        can_pad = isinstance(pad, str) and "attention_mask" in self.text_inputs
        return self.tokenizer.token_to_id(pad) if can_pad else None

    def encode(self, text: str | Sequence[str], origin: str) -> tuple[Any, bool]:
        """The tokenizer's encoding of a text or a pair, cut to the model's length, and whether it was cut."""
        first, *second = texts = [text] if isinstance(text, str) else text
        check_size(texts, origin)
        side = self.text.get("truncation_side", "right")
        with explained(f"The tokenizer fails on {origin}", "Repair that text."):
            encoded, cut = truncated(self.tokenizer, [self.prompt + first, *second], self.longest, side)
        if not len(encoded):
            raise InputError(f"The tokenizer makes no token of {origin}. Leave out that text.")
        return encoded, cut

    def tokenize(self, text: str | Sequence[str], origin: str) -> tuple[Batch, bool]:
        """A batch of one, and whether the text was cut."""
        encoded, cut = self.encode(text, origin)
        return self.arrays(encoded), cut

    def arrays(self, encoded: Any) -> Batch:
        return {x: np.array([getattr(encoded, _ENCODED[x])], np.int64) for x in self.text_inputs}

    def padded(self, batch: Batch, length: int) -> Batch:
        missing = max(length - batch["input_ids"].shape[1], 0)
        sides = (0, 0), ((missing, 0) if self.text.get("padding_side") == "left" else (0, missing))
        fill = {"input_ids": self.pad_id or 0}
        return {name: np.pad(x, sides, constant_values=fill.get(name, 0)) for name, x in batch.items()}

    def process(self, value: Any, origin: str, whole: bool = False) -> tuple[Batch, bool]:
        """The same for a picture or a waveform. A waveform was cut if its end makes no difference."""
        if whole and len(value) > self.media.get("n_samples", len(value)):
            return self._processed(value, origin, truncation=False, padding="longest"), False
        batch = self._processed(value, origin)
        if not self.sample_rate or len(value) <= self._longest_whole:
            return batch, False
        other, end = value.copy(), slice(-self.sample_rate // 20, None)
        other[end] += np.random.default_rng(0).uniform(-1, 1, len(other[end]))
        cut = all(map(np.array_equal, batch.values(), self._processed(other, origin).values()))
        self._longest_whole = self._longest_whole if cut else len(value)
        return batch, cut

    def _processed(self, value: Any, origin: str, **options: Any) -> Batch:
        options |= {"sampling_rate": self.sample_rate} if self.sample_rate else {}
        with explained(f"The model's processor fails on {origin}", "Remove that file."):
            found = self.processor(value, **options)
            return {name: np.stack([np.asarray(y) for y in x]) for name, x in found.items()}
