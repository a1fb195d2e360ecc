"""Sort a call's inputs into the decoder's prompts and what an encoder reads."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnexport.errors import InputError
from nnexport.runtimes.decoder import TOKENS, Decoder
from nnexport.runtimes.decoding.options import Options
from nnexport.tensors import BATCH, Batch, TensorSpec


def first_tokens(decoder: Decoder, options: Options) -> list[int]:
    """What a decoder begins with if it is given no prompt."""
    named = [options.decoder_start_token_id] * bool(decoder.others) + [options.bos_token_id]
    return [token for token in named if token is not None][:1] or decoder.generation.start


def split_inputs(
    decoder: Decoder, inputs: dict[str, Any], start: list[int], pad: int | None = None
) -> tuple[list[list[int]], dict[str, Any]]:
    """The prompts without their padding, and the encoder's inputs. `start` stands in for a missing prompt.

    As in transformers, a prompt without a mask has its padding where it holds the token `pad`.
    """
    names, generation, others = decoder.names, decoder.generation, dict(inputs)
    specs = {spec.name: spec for spec in decoder.others}
    name = names.tokens if names.tokens in others or TOKENS in specs else TOKENS
    tokens, mask = others.pop(name, None), others.pop(names.mask, None)
    if TOKENS in others and TOKENS in specs:
        others |= _source_inputs(others[TOKENS], others.get("attention_mask"), specs)
    if "attention_mask" not in specs and np.all(others.get("attention_mask", 0)):
        del others["attention_mask"]  # it hides nothing
    takes = f"The model takes {', '.join([*specs, names.tokens, names.mask])}."
    if unknown := [name for name in others if name not in specs]:
        raise InputError(f"There is no input {unknown[0]!r}, and no such setting. {takes}")
    needed = [name for name in specs if name not in others]
    if missing := needed + [names.tokens] * (tokens is None and not start):
        raise InputError(f"Input {missing[0]!r} is missing. {takes}")
    shapes = ((np.shape(others[name]), spec.shape) for name, spec in specs.items() if BATCH in spec.shape)
    count = next((own[axes.index(BATCH)] for own, axes in shapes if len(own) == len(axes)), None)
    pad = None if specs or tokens is None else pad
    tokens = [start] * (count or 1) if tokens is None else tokens
    rows = _prompt_rows(names.tokens, tokens, mask, generation.vocabulary, pad)
    if count not in (None, len(rows)):
        raise InputError(f"{names.tokens} has {len(rows)} rows, and the other inputs have {count}.")
    return [row.tolist() for row in rows], others


def _source_inputs(tokens: Any, mask: Any, specs: Mapping[str, TensorSpec]) -> dict[str, Any]:
    """The encoder's ids and mask. Lists of any lengths are padded at their ends."""
    rows = _prompt_rows(TOKENS, tokens, mask)
    if mask is not None:
        return {}
    real = np.arange(max(map(len, rows))) < np.array([[len(row)] for row in rows])
    padded = np.zeros(real.shape, specs[TOKENS].dtype)
    padded[real] = np.concatenate(rows)
    return {TOKENS: padded, "attention_mask": real.astype(specs.get("attention_mask", specs[TOKENS]).dtype)}


def _prompt_rows(
    name: str, tokens: Any, mask: Any = None, vocabulary: int | None = None, pad: int | None = None
) -> list[np.ndarray]:
    """Each prompt's ids without its padding, from an array or from lists of any lengths."""
    try:
        rows = [np.asarray(row) for row in tokens]
        masks = [row != pad for row in rows] if mask is None else list(map(np.asarray, mask))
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
    ends = (int(x) for row in rows for x in (row.min(), row.max()))
    if outside := [x for x in ends if not 0 <= x < (vocabulary or math.inf)]:
        ids = f"are 0 to {vocabulary - 1}" if vocabulary else "begin at 0"
        raise InputError(f"{name} holds {outside[0]}, and the model's ids {ids}.")
    return rows


def text_inputs(decoder: Decoder, prompts: list[list[int]], given: dict[str, Any]) -> dict[str, Any]:
    """A text's ids go to the encoder, if there is one."""
    if TOKENS in given or "attention_mask" in given:
        raise InputError(f"Give a prompt as text or as {TOKENS}, not both.")
    if decoder.others and TOKENS not in (names := [spec.name for spec in decoder.others]):
        raise InputError(
            f"This model's encoder takes {', '.join(names)}, not text. Use `nnexport run`, or in Python "
            "session.predict(items)."
        )
    return given | {TOKENS: prompts}


def source_rows(others: Batch, count: int) -> list[list[int]]:
    """The tokens that the encoder reads for each of `count` rows, if it reads any."""
    if TOKENS not in others or len(others[TOKENS]) != count:
        return [[] for _ in range(count)]
    masks = others.get("attention_mask", np.ones(others[TOKENS].shape))
    return [row[real != 0].tolist() for row, real in zip(others[TOKENS], masks, strict=True)]
