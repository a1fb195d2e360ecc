"""Texts and chats into token ids, and new tokens back into text."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from nnexport.errors import InputError
from nnexport.loading.messages import explained
from nnexport.loading.raw.media import library
from nnexport.loading.raw.saved import RECOPY, TEMPLATE_FILE, TOKENIZER_FILE, SavedFiles
from nnexport.loading.raw.tokens import at_least, check_size, no_tokenizer, open_tokenizer

_UNFINISHED = "\ufffd"
_ATTACHED = (".", "?", "!", ",", "' ", "n't", "'m", "'s", "'ve", "'re")  # a space before these is dropped
_MAY_ATTACH = re.compile(r"( [ 'nrv]*)?\Z")  # the end of a text, where one of those may be beginning


class Vocabulary:
    """The tokenizer and the chat template of a result. Each is opened on first use.

    `context` is the most tokens that a prompt may have.
    """

    def __init__(self, files: SavedFiles, context: int | None = None) -> None:
        self.folder, self._files, self._context = files.folder, files, context
        self._settings = files.settings("tokenizer_config.json")
        self.exists, self.has_template = TOKENIZER_FILE in files.contents, TEMPLATE_FILE in files.contents

    @cached_property
    def tokenizer(self) -> Any:
        if not self.exists:
            raise no_tokenizer(self._files, "In Python, give token ids: session.generate(input_ids=ids).")
        return open_tokenizer(self._files)

    def ids(self, text: str, add_special_tokens: bool = True) -> list[int]:
        tokenizer, context = self.tokenizer, self._context
        check_size([text], "the prompt")
        with explained("The tokenizer fails on the prompt", "Repair that text."):
            if context and len(at_least(tokenizer, text, context + 1)) > context:
                raise InputError(f"The prompt is longer than the model's context of {context:,} tokens.")
            return tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    @cached_property
    def cleans_up(self) -> bool:
        """transformers ignores this setting for BPE, whose tokens hold their own spaces."""
        is_asked = bool(self._settings.get("clean_up_tokenization_spaces"))
        return is_asked and type(self.tokenizer.model).__name__ != "BPE"

    def cleaned_up(self, text: str) -> str:
        for mark in _ATTACHED if self.cleans_up else ():
            text = text.replace(f" {mark}", mark.strip())
        return text

    def chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The conversation, up to where the model's turn begins. The template writes the special tokens."""
        return self.ids(self._rendered(messages, add_generation_prompt=True), add_special_tokens=False)

    @cached_property
    def end_of_turn(self) -> list[int]:
        """The special token with which the template closes an answer. A configuration may not list it."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "<answer>"}]
        _, found, after = self._rendered(turns, add_generation_prompt=False).rpartition("<answer>")
        return self.marks(after)[:1] if found else []

    def marks(self, text: str) -> list[int]:
        """The special tokens that are written out in a text."""
        added = self.tokenizer.get_added_tokens_decoder()
        return [token for token in self.ids(text, False) if token in added and added[token].content.strip()]

    def _rendered(self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool) -> str:
        template = self._template
        tokens = {name: x for name, x in self._settings.items() if name.endswith("_token") and type(x) is str}
        with explained("The model's chat template fails on these messages", "Check their roles and order."):
            return template.render(
                tokens, messages=messages, add_generation_prompt=add_generation_prompt, tools=None
            )

    @cached_property
    def _template(self) -> Any:
        """It is code from a stranger, so it runs in Jinja's sandbox, with the names that templates expect."""
        if not self.has_template:
            raise InputError(
                f"{self.folder} has no {TEMPLATE_FILE}, so it takes no chat. Give a bare prompt."
            )
        sandbox, extensions = (library(f"jinja2.{name}", "hf") for name in ("sandbox", "ext"))

        class AnswerMark(extensions.Extension):  # type: ignore[name-defined]
            """`{% generation %}` marks the answers for training, and changes no text."""

            tags = frozenset({"generation"})

            def parse(self, parser: Any) -> Any:
                next(parser.stream)
                return parser.parse_statements(("name:endgeneration",), drop_needle=True)

        jinja = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[AnswerMark, extensions.loopcontrols]
        )
        jinja.filters["tojson"] = lambda value, **style: json.dumps(value, **{"ensure_ascii": False} | style)
        jinja.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        with explained(f"Cannot read {self.folder / TEMPLATE_FILE}", RECOPY):
            return jinja.from_string(self._files.contents[TEMPLATE_FILE].decode())


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


class TextStream:
    """An answer's text, piece by piece. It follows `before`, since a text's first word loses its space."""

    def __init__(
        self, vocabulary: Vocabulary, before: list[int], on_text: Callable[[str], object] | None
    ) -> None:
        self._vocabulary, self._tokenizer, self._on_text = vocabulary, vocabulary.tokenizer, on_text
        self._pieces, self._held = list[str](), ""
        self._restart([] if self._tokenizer.decode(before).endswith(_UNFINISHED) else before)

    def add(self, token: int) -> None:
        self._waiting.append(token)
        try:
            piece = self._stream.step(self._tokenizer, token)
        except Exception:  # the library raises the base class, when a stray byte spoils the ones before it
            self._flush()
            return
        if piece is not None:
            self._show(piece)
            self._waiting.clear()

    def finish(self) -> str:
        self._flush()
        self._show("", is_last=True)
        return "".join(self._pieces)

    def _flush(self) -> None:
        self._show(self._tokenizer.decode(self._waiting))
        self._restart([])

    def _restart(self, before: list[int]) -> None:
        self._stream = library("tokenizers.decoders", "hf").DecodeStream(before, skip_special_tokens=True)
        self._waiting = list[int]()

    def _show(self, piece: str, is_last: bool = False) -> None:
        piece, self._held = self._held + piece, ""
        if self._vocabulary.cleans_up and not is_last and (end := _MAY_ATTACH.search(piece)):
            piece, self._held = piece[: end.start()], end[0]
        self._pieces.append(piece := self._vocabulary.cleaned_up(piece))
        if piece and self._on_text:
            self._on_text(piece)
