"""Whisper's conventions: the tokens that set its language and task, and timestamps for long recordings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from nnexport.errors import InputError
from nnexport.loading.messages import listed, shown
from nnexport.runtimes.decoder import Decoder
from nnexport.runtimes.decoding.continuation import Continuation
from nnexport.runtimes.decoding.inputs import first_tokens
from nnexport.runtimes.decoding.options import CONFIG_FILE, Options
from nnexport.runtimes.decoding.search import decode
from nnexport.tensors import Batch, TensorSpec

_FRAMES_IN_A_TICK = 2  # timestamps count the encoder's positions


@dataclass
class Speech:
    """`config` is the model's generation configuration."""

    decoder: Decoder
    config: Mapping

    def __post_init__(self) -> None:
        self._plain = self.config.get("no_timestamps_token_id")
        self._first_tick = self.decoder.generation.vocabulary if self._plain is None else self._plain + 1

    @staticmethod
    def is_described_by(config: Mapping) -> bool:
        return any(config.get(x) for x in ("no_timestamps_token_id", "lang_to_id", "forced_decoder_ids"))

    def window(self) -> tuple[str, int]:
        """The input that holds the features, and the number of frames that it takes."""
        spec = next(spec for spec in self.decoder.others if spec.dtype == "float32")
        return spec.name, int(spec.shape[-1])

    def inputs(self) -> list[TensorSpec]:
        """The encoder's, for a recording of any length."""
        name, specs = self.window()[0], self.decoder.others
        return [x._replace(shape=(*x.shape[:-1], "frames")) if x.name == name else x for x in specs]

    def words(self, tokens: list[int]) -> list[int]:
        return [token for token in tokens if token < self._first_tick]

    def start(self, heard: Batch, options: Options) -> list[int]:
        """The decoder's prompt for one recording. Its language is detected unless it is given."""
        languages, tasks = self.config.get("lang_to_id") or {}, self.config.get("task_to_id") or {}
        start, forced = first_tokens(self.decoder, options), list[int | None]()
        if options.language is None and options.task is None:
            forced = [token for _, token in self.config.get("forced_decoder_ids") or ()]
        if options.language is not None:
            forced = [_chosen("language", f"<|{_code(options.language)}|>", languages)]
        elif languages and forced[:1] in ([], [None]):
            scores = self.decoder.start(heard, 1, len(start)).feed(np.array([start]))[0, 0]
            forced[:1] = [max(languages.values(), key=scores.__getitem__)]
        if options.task is not None or (options.language is not None and tasks):
            forced.append(_chosen("task", options.task or "transcribe", tasks))
        prompt = [*start, *(token for token in forced if token not in (None, self._plain))]
        return prompt if options.return_timestamps or self._plain is None else [*prompt, self._plain]

    def transcribe(self, inputs: Batch, row: Continuation, on_token: Callable[[int], object]) -> list[int]:
        """One recording. Each window begins where the last whole segment of the one before ends."""
        (name, window), options = self.window(), row.options
        features, prompt, tokens, offset = inputs[name], list[int](), list[int](), 0
        if features.shape[-1] > window:
            options = options.model_copy(update={"return_timestamps": True})
        if options.return_timestamps and self._plain is None:
            raise InputError(
                f"A recording that is longer than the model's window needs timestamps, and its {CONFIG_FILE} "
                "has no no_timestamps_token_id. Split the recording."
            )
        rule = self._keep_time if options.return_timestamps else None
        while offset < features.shape[-1]:
            part = features[..., offset : offset + window]
            heard = inputs | {name: np.pad(part, [(0, 0)] * (part.ndim - 1) + [(0, window - part.shape[-1])])}
            heard = self.decoder.encoded(heard) if options.num_beams == 1 else heard
            prompt = prompt or self.start(heard, options)
            longest = min((options.max_length or 1 << 31) + len(prompt), row.context or 1 << 31)
            own = options.model_copy(update={"max_length": longest})  # it does not count the prompt here
            row = replace(row, prompt=prompt, options=own, last_rule=rule, new=[])
            decode(self.decoder, [row], heard)
            new, ticks = self._whole_segments([token for token in row.new if token not in options.stop])
            for token in self.words(new):
                on_token(token)
            tokens += new
            offset += ticks * _FRAMES_IN_A_TICK or window
        return tokens + [token for token in row.new[-1:] if token in options.stop]

    def _whole_segments(self, new: list[int]) -> tuple[list[int], int]:
        """The tokens to keep, and the time up to which they reach; 0 for the whole window.

        Two timestamps in a row close one segment and open the next. A single one at the end closes the last.
        """
        is_tick = [token >= self._first_tick for token in new]
        joints = [n for n in range(len(new) - 1) if is_tick[n] and is_tick[n + 1]]
        if not joints or is_tick[-2:] == [False, True]:
            return new, 0
        return new[: joints[-1] + 2], new[joints[-1]] - self._first_tick

    def _keep_time(self, scores: np.ndarray, new: list[int]) -> None:
        """Each segment stands between two timestamps, and time never runs backwards."""
        first, ticks = self._first_tick, [token for token in new if token >= self._first_tick]
        after_tick = bool(new) and new[-1] >= first
        has_closed = after_tick and len(new) > 1 and new[-2] < first
        scores[self._plain] = -np.inf
        if has_closed:
            scores[: min(self.config["stop"], default=first)] = -np.inf
        elif after_tick:
            scores[first:] = -np.inf
        if ticks:
            scores[first : ticks[-1] + (not has_closed)] = -np.inf
        if not new and (latest := self.config.get("max_initial_timestamp_index")) is not None:
            scores[first + latest + 1 :] = -np.inf
        if not new or np.logaddexp.reduce(scores[first:]) > scores[:first].max():
            scores[:first] = -np.inf


def _code(language: str) -> str:
    """From "fr", "<|fr|>" or "French"."""
    if len(name := language.lower().strip("<|>")) <= 3 and name != "lao":
        return name
    try:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE
    except ImportError as error:
        raise InputError(f"Give the language {shown(language)} by its code, such as 'fr'.") from error
    return TO_LANGUAGE_CODE.get(name, name)


def _chosen(what: str, name: str, known: Mapping[str, int]) -> int:
    if name not in known:
        choices = f"It knows {listed([x.strip('<|>') for x in known], 8)}." if known else "Leave it out."
        raise InputError(f"The model has no {what} {shown(name.strip('<|>'))}. {choices}")
    return known[name]
