"""Tokenize as much of a long text as the model takes, with the ids that the whole text gives."""

import re
from collections.abc import Sequence
from typing import Any

from nnexport.errors import InputError
from nnexport.loading.messages import explained, shown
from nnexport.loading.raw.media import library
from nnexport.loading.raw.saved import RECOPY, TOKENIZER_FILE, SavedFiles

MOST_CHARACTERS = 1_000_000  # of one item

_MARGIN = 256  # tokens between those that are kept and the place where the text was cut
_SPACE, _NO_DIGIT = re.compile(r"(?<=\S) "), re.compile(r"\D")  # digits are grouped from a number's start


def open_tokenizer(files: SavedFiles) -> Any:
    """It neither cuts nor pads."""
    with explained(f"Cannot load {files.folder / TOKENIZER_FILE}", RECOPY):
        tokenizer = library("tokenizers", "hf").Tokenizer.from_buffer(files.contents[TOKENIZER_FILE])
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def no_tokenizer(files: SavedFiles, remedy: str) -> InputError:
    """transformers saves which library runs a tokenizer, and only `tokenizers` has a tokenizer.json."""
    settings = files.settings("tokenizer_config.json")
    if settings.get("backend", "tokenizers") != "tokenizers":
        return InputError(
            f"The model's {shown(settings.get('tokenizer_class'))} exists only as Python code. "
            f"It has no {TOKENIZER_FILE}, which nnexport needs to read a text. {remedy}"
        )
    lost = f"{files.folder} has no {TOKENIZER_FILE}, so it takes no text."
    return InputError(f"{lost} {RECOPY if settings else remedy}")


def check_size(texts: Sequence[str], origin: str) -> None:
    if (size := sum(map(len, texts))) > MOST_CHARACTERS:
        raise InputError(
            f"There are {size:,} characters in {origin}, and the limit is {MOST_CHARACTERS:,}. "
            "Shorten or split it."
        )


def truncated(tokenizer: Any, texts: Sequence[str], longest: int, side: str) -> tuple[Any, bool]:
    """The encoding of a text or a pair, cut on `side` to `longest` tokens, and whether it was cut.

    The library's own truncation gives the same ids, but it also builds every combination of the pieces that
    it cuts off a pair.
    """
    if sum(map(len, texts)) <= 4 * longest and len(whole := tokenizer.encode(*texts)) <= longest:
        return whole, False
    room = max(longest - tokenizer.num_special_tokens_to_add(len(texts) == 2), 0)
    parts = [at_least(tokenizer, text, room + 1, side, second=n == 1) for n, text in enumerate(texts)]
    lengths = [len(part) for part in parts]
    if len(texts) == 2 and room % 2 and min(lengths) > room:  # the odd token goes to the longer text
        lengths = [len(tokenizer.encode(text, add_special_tokens=False)) for text in texts]
    for part, share in zip(parts, _shares(lengths, room), strict=True):
        part.truncate(share + 1, direction=side)
        part.truncate(share, direction=side)  # an encoding keeps only what its last cut took off
    return tokenizer.post_process(*parts), sum(lengths) > room


def at_least(tokenizer: Any, text: str, count: int, side: str = "right", second: bool = False) -> Any:
    """An encoding without special tokens, whose first `count` tokens are those of the whole text.

    With `side` "left", its last ones are. The `second` text of a pair has its own token type.
    """
    size = 4 * (count + _MARGIN)
    while True:
        near = size if side == "right" else max(len(text) - size, 0)
        end = _SPACE.search(text, near, near + _MARGIN) or _NO_DIGIT.search(text, near)
        if size >= len(text) or not end:
            end, piece = None, text
        else:
            piece = text[: end.start()] if side == "right" else text[end.start() :]
        encoding = tokenizer.encode(*[""] * second, piece, add_special_tokens=False)
        spare = encoding.word_ids[:: 1 if side == "right" else -1][count:] if end else []
        # A token depends on the rest of its word. A tokenizer that tells no words apart breaks at a space.
        if not end or (len(spare) >= _MARGIN and (spare[0] != spare[-1] or end.re is _SPACE)):
            return encoding
        size = 2 * max(size, len(piece))


def _shares(lengths: list[int], room: int) -> list[int]:
    """The shorter text of a pair keeps up to half of the room, and the longer one gets the rest."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]
