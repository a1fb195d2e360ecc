"""The decoding loop: prompts in, new tokens or text out."""

import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from nnexport.errors import InputError, first_line
from nnexport.runtimes.decoder import TOKENS, Decoder
from nnexport.tensors import BATCH, Batch

TOKENIZER_FILE = "tokenizer.json"
_NEW_TOKENS = 128  # by default, if the context has room for them
_MOST_TOKENS = 1 << 31


@dataclass(frozen=True)
class Sampling:
    """Greedy without a temperature. `top_k` applies before `top_p`."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        _check_number("temperature", self.temperature, numbers.Real, 0, math.inf, "a number from 0 up")
        _check_number("top_k", self.top_k, numbers.Integral, 1, math.inf, "a whole number from 1 up")
        _check_number("top_p", self.top_p, numbers.Real, 1e-30, 1, "a number above 0, up to 1")
        _check_number("seed", self.seed, numbers.Integral, 0, math.inf, "a whole number from 0 up")

    def generators(self, rows: int) -> list[np.random.Generator]:
        """One for each row, so that what a row draws does not depend on the other rows."""
        return np.random.default_rng(self.seed).spawn(rows) if self.temperature else []

    def choose(self, logits: np.ndarray, generators: Sequence[np.random.Generator]) -> np.ndarray:
        best = logits.argmax(1)
        if not np.isfinite(logits[np.arange(len(best)), best]).all():
            raise InputError("The model's scores are NaN or infinite. Check the inputs.")
        return np.array(list(map(self._draw, logits, generators))) if self.temperature else best

    def _draw(self, logits: np.ndarray, random: np.random.Generator) -> int:
        ids = np.arange(len(logits))
        if self.top_k is not None and self.top_k < len(logits):
            ids = np.sort(np.argpartition(logits, -self.top_k)[-self.top_k :])
        if self.top_p is not None:
            ids = ids[np.argsort(-logits[ids])]
        with np.errstate(over="ignore"):
            mass = np.exp((logits[ids].astype(np.float64) - logits.max()) / self.temperature).cumsum()
        total = mass[-1] if self.top_p is None else mass[np.searchsorted(mass, self.top_p * mass[-1])]
        return int(ids[np.searchsorted(mass, random.random() * total, side="right")])


def _check_number(name: str, value: Any, kind: Any, least: float, most: float, wanted: str) -> None:
    fits = isinstance(value, kind) and not isinstance(value, bool) and least <= value <= most
    if value is not None and not (fits and value != math.inf):
        raise InputError(f"{name} takes {wanted}, not {value!r}.")


def split_inputs(decoder: Decoder, inputs: dict[str, Any]) -> tuple[list[np.ndarray], dict[str, Any]]:
    """The prompts without their padding, and the encoder's inputs."""
    names, generation, others = decoder.names, decoder.generation, dict(inputs)
    specs = {spec.name: spec for spec in decoder.others}
    name = names.tokens if names.tokens in others or TOKENS in specs else TOKENS
    tokens, mask = others.pop(name, None), others.pop(names.mask, None)
    if "attention_mask" in specs and "attention_mask" not in others and TOKENS in others:
        others["attention_mask"] = np.ones(np.shape(others[TOKENS]), specs["attention_mask"].dtype)
    elif "attention_mask" not in specs and np.all(others.get("attention_mask", 0)):
        del others["attention_mask"]  # it hides nothing
    takes = f"The model takes {', '.join([*specs, names.tokens, names.mask])}."
    if unknown := [name for name in others if name not in specs]:
        raise InputError(f"There is no input {unknown[0]!r}. {takes}")
    needed = [name for name in specs if name not in others]
    if missing := needed + [names.tokens] * (tokens is None and not generation.start):
        raise InputError(f"Input {missing[0]!r} is missing. {takes}")
    shapes = ((np.shape(others[name]), spec.shape) for name, spec in specs.items() if BATCH in spec.shape)
    count = next((own[axes.index(BATCH)] for own, axes in shapes if len(own) == len(axes)), None)
    tokens = [generation.start] * (count or 1) if tokens is None else tokens
    rows = _prompt_rows(names.tokens, tokens, mask, generation.vocabulary)
    if count not in (None, len(rows)):
        raise InputError(f"{names.tokens} has {len(rows)} rows, and the other inputs have {count}.")
    return rows, others


def _prompt_rows(name: str, tokens: Any, mask: Any, vocabulary: int) -> list[np.ndarray]:
    """Each prompt's ids without its padding, from an array or from lists of any lengths."""
    try:
        rows = [np.asarray(row) for row in tokens]
        masks = [np.ones(row.shape, bool) for row in rows] if mask is None else list(map(np.asarray, mask))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} and its mask must be arrays of shape (batch, time).") from error
    if any(row.ndim != 1 for row in rows):
        raise InputError(f"{name} must have shape (batch, time). For one prompt, add the batch axis: [ids].")
    if [x.shape for x in masks] != [row.shape for row in rows] or not all(
        np.isin(x, (0, 1)).all() for x in masks
    ):
        raise InputError(
            f"The attention mask must have the shape of {name}, with 1 for a token and 0 for padding."
        )
    rows = [row[real != 0] for row, real in zip(rows, masks, strict=True)]
    if not rows or not all(map(len, rows)):
        raise InputError("A prompt is empty. Give at least one token to continue from.")
    if any(row.dtype.kind not in "iu" for row in rows):
        raise InputError(f"{name} must hold whole numbers, not {rows[0].dtype}.")
    if outside := [int(x) for row in rows for x in (row.min(), row.max()) if not 0 <= x < vocabulary]:
        raise InputError(f"{name} holds {outside[0]}, and the model's ids are 0 to {vocabulary - 1}.")
    return rows


def new_tokens(
    decoder: Decoder,
    prompts: Sequence[np.ndarray],
    others: Batch,
    count: int | None,
    stops: np.ndarray,
    sampling: Sampling,
) -> Iterator[np.ndarray]:
    """One token for each row at a time, until every row has stopped. A stopped row repeats its stop token."""
    count = _checked_count(count, max(map(len, prompts)), decoder.generation.context)
    lengths, generators = np.array(list(map(len, prompts))), sampling.generators(len(prompts))
    alike = [np.flatnonzero(lengths == n) for n in np.unique(lengths)]
    groups = [np.arange(len(prompts))] if decoder.takes_padding else alike
    decodings, feeds = [], []
    for rows in groups if count else ():
        width = lengths[rows].max()
        mask = np.arange(width) >= width - lengths[rows, None]
        tokens = np.zeros(mask.shape, np.int64)
        tokens[mask] = np.concatenate([prompts[n] for n in rows])
        decodings.append(decoder.start(decoder.rows_of(others, rows), len(rows), width + count))
        feeds.append((tokens, mask))
    order = np.argsort(np.concatenate(groups))
    chosen, stopped = np.zeros(len(prompts), np.int64), np.zeros(len(prompts), bool)
    for _ in range(count):
        parts = [decoding.feed(*feed)[:, 0] for decoding, feed in zip(decodings, feeds, strict=True)]
        logits = np.concatenate(parts)[order] if parts[1:] else parts[0]
        chosen = np.where(stopped, chosen, sampling.choose(logits, generators))
        yield chosen
        if stops.size and (stopped := (chosen[:, None] == stops).any(1)).all():
            return
        feeds = [(chosen[rows, None], None) for rows in groups]  # type: ignore[misc]


def _checked_count(count: int | None, prompt: int, context: int | None) -> int:
    """The last new token is never fed back, so it needs no place in the context."""
    _check_number("max_new_tokens", count, numbers.Integral, 0, _MOST_TOKENS, "a whole number from 0 up")
    room = _MOST_TOKENS if context is None else context + 1 - prompt
    if room < 1:
        raise InputError(
            f"The prompt has {prompt:,} tokens, and the model's context is {context:,}. Shorten it."
        )
    if count is not None and count > room:
        raise InputError(
            f"After a prompt of {prompt:,} tokens, the model's context of {context:,} has room for {room:,} "
            f"new ones, not {count:,}. Ask for fewer, or shorten the prompt."
        )
    return min(_NEW_TOKENS, room) if count is None else int(count)


def checked_stops(stop: Any) -> np.ndarray:
    ids = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(x, numbers.Integral) for x in ids):
        raise InputError(f"stop takes token ids, such as (2,), not {stop!r}.")
    return np.array(ids, np.int64)


class TextPrompts:
    """One text or several, with the tokenizer of a result folder."""

    def __init__(self, folder: Path, prompt: Any, on_text: Callable[[str], object] | None) -> None:
        self._single, self._on_text = isinstance(prompt, str), on_text
        texts = prompt if isinstance(prompt, list | tuple) else [prompt]
        if not all(isinstance(text, str) for text in texts):
            raise InputError(
                "A prompt is a string or a list of strings. Give token ids by name: input_ids=ids."
            )
        if not texts or not all(texts):
            raise InputError("A prompt is empty. Give some text to continue from.")
        if on_text is not None and not (self._single and callable(on_text)):
            raise InputError("on_text takes a function, and needs a single prompt.")
        self._tokenizer = _load_tokenizer(folder)
        try:
            self._rows = self._before = [self._tokenizer.encode(text).ids for text in texts]
        except Exception as error:  # the library raises the base class
            raise InputError(f"The tokenizer fails on the prompt: {first_line(error)}") from error

    def inputs(self, decoder: Decoder, given: dict[str, Any]) -> dict[str, Any]:
        """The text goes to the encoder, if there is one."""
        if TOKENS in given or "attention_mask" in given:
            raise InputError(f"Give a prompt as text or as {TOKENS}, not both.")
        if not decoder.others:
            return given | {TOKENS: self._rows}
        if TOKENS not in (names := [spec.name for spec in decoder.others]):
            raise InputError(
                f"This model's encoder takes {', '.join(names)}, not text. Give that in Python: "
                f"session.generate({names[0]}=...)."
            )
        self._before, width = [[] for _ in self._rows], max(map(len, self._rows))
        tokens = np.array([row + [0] * (width - len(row)) for row in self._rows], np.int64)
        mask = np.array([[n < len(row) for n in range(width)] for row in self._rows], np.int64)
        return given | {TOKENS: tokens, "attention_mask": mask}

    def answers(self, steps: Iterable[np.ndarray], stops: np.ndarray) -> str | list[str]:
        """The new text, without the stop token."""
        rows, shown = [list[int]() for _ in self._rows], ""
        for chosen in steps:
            for row, token in zip(rows, chosen.tolist(), strict=True):
                row += [] if token in stops else [token]
            if self._on_text and not (text := self._text(0, rows[0])).endswith("\ufffd"):  # half a character
                shown = self._show(text, shown)
        texts = [self._text(number, row) for number, row in enumerate(rows)]
        self._show(texts[0], shown)
        return texts[0] if self._single else texts

    def _show(self, text: str, shown: str) -> str:
        if self._on_text and len(text) > len(shown):
            self._on_text(text[len(shown) :])
        return max(shown, text, key=len)

    def _text(self, row: int, new: list[int]) -> str:
        """Decoded after the prompt's end, since a tokenizer may drop the space before a text's first word."""
        end = self._before[row][-8:]
        before, whole = self._tokenizer.decode(end), self._tokenizer.decode(end + new)
        return whole[len(before) :] if whole.startswith(before) else self._tokenizer.decode(new)


def _load_tokenizer(folder: Path) -> Any:
    if not (file := folder / TOKENIZER_FILE).is_file():
        raise InputError(
            f"{folder} has no {TOKENIZER_FILE}, so it takes no text. In Python, give token ids: "
            "session.generate(input_ids=ids)."
        )
    try:
        return _read_tokenizer(file, file.stat().st_mtime_ns)
    except ImportError as error:
        raise InputError("Text needs a tokenizer library: pip install tokenizers") from error
    except Exception as error:
        raise InputError(f"Cannot load {file}: {first_line(error)}") from error


@lru_cache(maxsize=4)
def _read_tokenizer(file: Path, _changed: int) -> Any:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(file))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
