"""What `session.generate` does: prompts, chats or recordings in; texts or token ids out."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnexport.errors import InputError
from nnexport.keywords import FROM_PYTHON
from nnexport.loading.raw.saved import SavedFiles
from nnexport.progress import ShownWarning
from nnexport.runtimes.checks import checked_batch, failures_explained
from nnexport.runtimes.decoder import TOKENS, Decoder
from nnexport.runtimes.decoding.continuation import Continuation
from nnexport.runtimes.decoding.inputs import (
    first_tokens,
    source_rows,
    split_inputs,
    text_inputs,
)
from nnexport.runtimes.decoding.options import CONFIG_FILE, NAMES, Options, make_options, stop_tokens
from nnexport.runtimes.decoding.search import decode
from nnexport.runtimes.decoding.speech import Speech
from nnexport.runtimes.decoding.text import TextStream, Vocabulary
from nnexport.tensors import Batch


class Generator:
    """`files` hold the model's generation configuration and tokenizer, if it has them."""

    def __init__(self, decoder: Decoder, files: SavedFiles | Path) -> None:
        files = files if isinstance(files, SavedFiles) else SavedFiles(files)
        context = None if decoder.others else decoder.generation.context  # a text then goes to the encoder
        self.decoder, self.vocabulary = decoder, Vocabulary(files, context)
        self.config = files.settings(CONFIG_FILE)
        self.config["stop"] = stop_tokens(self.config, decoder.generation.stop)
        is_speech = decoder.others and Speech.is_described_by(self.config)
        self.speech = Speech(decoder, self.config) if is_speech else None

    def generate(
        self, prompt: Any, messages: Any, on_text: Callable[[str], object] | None, named: Mapping[str, Any]
    ) -> Any:
        """`named` holds options, and the model's inputs."""
        given = {name: x for name, x in named.items() if name in NAMES}
        inputs = {name: x for name, x in named.items() if name not in NAMES}
        if prompt is None and messages is None:
            options = make_options(self.config, given)
            pad = (
                None
                if options.pad_token_id in (*options.stop, *self.config["stop"])
                else options.pad_token_id
            )
            rows = self.answers(inputs, options, pad=pad)
            width = max(map(len, rows))
            return np.array([row + row[-1:] * (width - len(row)) for row in rows], np.int64)
        prompts, is_single = self._prompts(prompt, messages)
        if on_text is not None and not (is_single and callable(on_text)):
            raise InputError("on_text takes a function, and needs a single prompt.")
        stop = self.config["stop"] + ([] if messages is None else self.vocabulary.end_of_turn)
        options = make_options(self.config | {"stop": list(dict.fromkeys(stop))}, given)
        continues = messages is None and not self.decoder.others
        streams = [TextStream(self.vocabulary, ids * continues, on_text) for ids in prompts]

        def show(token: int, row: int = 0) -> None:
            if token not in options.stop:
                streams[row].add(token)

        inputs = text_inputs(self.decoder, prompts, inputs)
        rows = self.answers(inputs, options, show if is_single else lambda _: None)
        for number, row in enumerate(() if is_single else rows):
            for token in row:
                show(token, number)
        texts = [stream.finish() for stream in streams]
        return texts[0] if is_single else texts

    def answers(
        self,
        inputs: Mapping[str, Any],
        options: Options,
        on_token: Callable[[int], object] = lambda _: None,
        pad: int | None = None,
    ) -> list[list[int]]:
        """Each row's new tokens, with its stop token."""
        decoder = self.decoder
        speech = None if decoder.names.tokens in inputs else self.speech
        if not speech and (options.language or options.task or options.return_timestamps):
            raise InputError("language, task and return_timestamps are for a speech model's own prompt.")
        prompts, others = split_inputs(decoder, dict(inputs), first_tokens(decoder, options), pad)
        batch = checked_batch(others, speech.inputs() if speech else decoder.others)
        rows = self.rows(prompts, batch, options)
        with failures_explained(batch):
            if speech:
                each = (decoder.rows_of(batch, [n]) for n in range(len(rows)))
                return [speech.transcribe(own, row, on_token) for own, row in zip(each, rows, strict=True)]
            decode(decoder, rows, batch, on_token)
        return [row.new for row in rows]

    def rows(self, prompts: Sequence[list[int]], others: Batch, options: Options) -> list[Continuation]:
        """Each has its own random numbers, so that what it draws does not depend on the other rows."""
        context, randoms = self.decoder.generation.context, np.random.default_rng(options.seed)
        parts = zip(prompts, source_rows(others, len(prompts)), randoms.spawn(len(prompts)), strict=True)
        return [Continuation(prompt, options, context, source, random) for prompt, source, random in parts]

    def text(self, tokens: list[int]) -> str:
        """Without special tokens and timestamps."""
        words = [token for token in tokens if token not in self.config["stop"]]
        text = self.vocabulary.tokenizer.decode(self.speech.words(words) if self.speech else words)
        return self.vocabulary.cleaned_up(text)

    def _prompts(self, prompt: Any, messages: Any) -> tuple[list[list[int]], bool]:
        """The ids of each, and whether a single one was given."""
        if messages is not None:
            is_single = _is_chat(messages)
            chats = [messages] if is_single else messages
            if prompt is not None or not (
                isinstance(chats, list | tuple) and chats and all(map(_is_chat, chats))
            ):
                raise InputError(
                    'Give either a prompt or messages, such as [{"role": "user", "content": "Hello"}].'
                )
            return [self.vocabulary.chat(chat) for chat in chats], is_single
        texts = prompt if isinstance(prompt, list | tuple) else [prompt]
        if not all(isinstance(text, str) for text in texts):
            raise InputError(
                f"A prompt is a string or a list of strings. Give token ids by name: {TOKENS}=ids."
            )
        if not texts or not all(texts):
            raise InputError("A prompt is empty. Give some text to continue from.")
        if self.vocabulary.has_template and not self.vocabulary.marks(texts[0]):
            warnings.warn(
                "This model has a chat template, and may answer a bare prompt with nothing. To ask it "
                f"something, {'give `messages=`' if FROM_PYTHON.get() else 'add --chat'}.",
                ShownWarning,
                stacklevel=4,
            )
        return [self.vocabulary.ids(text) for text in texts], isinstance(prompt, str)


def _is_chat(messages: Any) -> bool:
    is_list = isinstance(messages, list | tuple) and bool(messages)
    return is_list and all(isinstance(turn, Mapping) and "role" in turn for turn in messages)
