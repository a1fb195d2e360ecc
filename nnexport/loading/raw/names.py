"""The usual names of a table's columns, and how a name is found among those of a header or a dict."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache

from nnexport.errors import InputError
from nnexport.loading.messages import listed, shown

TEXTS = {"text", "sentence", "review", "content", "comment", "tweet", "message", "body", "document"}
TEXTS |= {"input", "prompt", "utterance"}
QUESTION = ("question", "context")
PAIRS = [QUESTION, ("sentence1", "sentence2"), ("text1", "text2"), ("texta", "textb"), ("text", "textpair")]
PAIRS += [("sentencea", "sentenceb"), ("premise", "hypothesis"), ("question1", "question2")]
PAIRS += [
    (x, y) for x in ("query", "question") for y in ("passage", "context", "document", "sentence", "text")
]
PATHS = {"path", "filename", "filepath"}
LABELS = {"label", "target", "class", "y"}
TEXT_LABELS = LABELS | {"category", "sentiment", "intent", "labelid", "labeltext"}
TRANSCRIPTS = {"text", "sentence", "transcript", "transcription"}
USUAL = TEXTS | PATHS | TEXT_LABELS | TRANSCRIPTS | {"answer", "id"} | {x for pair in PAIRS for x in pair}


@lru_cache(1 << 14)
def plain(name: str) -> str:
    """A name in any letter case or spacing. A usual one may be plural, or end in a colon or a star."""
    key = re.sub(r"[\s_]|\b-\b", "", name.casefold())
    return next((x for x in (key.rstrip(":*"), key.rstrip(":*").removesuffix("s")) if x in USUAL), key)


def place_of(name: str, names: Sequence[str], taken: Collection[str | None], origin: object) -> int | None:
    """The exact name comes first. Another spelling counts unless it is `taken`: `t` is not also `T`."""
    places = [n for n, x in enumerate(names) if x == name]
    places = places or [n for n, x in enumerate(names) if plain(x) == plain(name) and x not in taken]
    if places[1:]:
        which = listed(names[n] for n in places)
        raise InputError(f"In {origin}, {which} could each be `{shown(name)}`. Rename all but one.")
    return places[0] if places else None


def counts_otherwise(recorded: Sequence[str], names: Sequence[str]) -> bool:
    """Whether `recorded` are numbers of other columns: pandas counts from 0, and `--columns` from 1."""
    return all(map(str.isdecimal, recorded)) and ("0" in recorded) != ("0" in names)


def usual_pair(names: Sequence[str]) -> list[str]:
    """The names of two texts that belong together, in the model's order; empty if there are none."""
    keys = set(map(plain, names))
    return next((list(pair) for pair in PAIRS if keys.issuperset(pair)), [])
