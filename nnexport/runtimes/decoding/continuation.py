"""One answer as it grows: which tokens the options allow next, and which of them it takes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from nnexport.errors import InputError
from nnexport.runtimes.decoding.options import Options

_NEW_TOKENS = 128  # if neither the call nor the model says how many

Rule = Callable[[np.ndarray, list[int]], None]  # changes the scores that follow these new tokens


@dataclass
class Continuation:
    """`source` are the tokens that an encoder reads. `last_rule` comes after those of the options."""

    prompt: list[int]
    options: Options
    context: int | None
    source: list[int] = field(default_factory=list)
    random: np.random.Generator = field(default_factory=np.random.default_rng)
    last_rule: Rule | None = None
    new: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.limit = _limit(self.options, len(self.prompt), self.context)

    @property
    def done(self) -> bool:
        return self.ends(self.new)

    def ends(self, new: list[int]) -> bool:
        return len(new) >= self.limit or any(token in self.options.stop for token in new[-1:])

    def extend(self, logits: np.ndarray) -> int:
        scores = self.scores(logits, self.new)
        best = int(scores.argmax())
        check_finite(scores[best])
        self.new.append(self._drawn(scores) if self.options.do_sample else best)
        return self.new[-1]

    def scores(self, logits: np.ndarray, new: list[int]) -> np.ndarray:
        """For the token after `new`. The rules apply in the order in which transformers applies them."""
        options, tokens, scores = self.options, self.prompt + new, logits.copy()
        source = self.source or self.prompt
        for sequence, bias in options.sequence_bias:
            scores[_completing(tokens, sequence)] += bias
        _penalize(scores, source, 1 / options.encoder_repetition_penalty)
        _penalize(scores, tokens, options.repetition_penalty)
        banned = [
            *_repeating(tokens, tokens, options.no_repeat_ngram_size),
            *_repeating(tokens, source, options.encoder_no_repeat_ngram_size),
        ]
        for sequence in options.bad_words_ids:
            banned += _completing(tokens, sequence) if sequence[1:] or sequence[0] not in options.stop else []
        least = options.min_new_tokens
        if len(new) < (options.min_length - len(self.prompt) if least is None else least):
            banned += options.stop
        _ban(scores, banned)
        if len(tokens) == 1:
            _force(scores, options.forced_bos_token_id)
        if len(new) == self.limit - 1:
            _force(scores, options.forced_eos_token_id)
        first = int(len(self.prompt) == 1 and bool(options.forced_bos_token_id))
        _ban(scores, options.suppress_tokens + options.begin_suppress_tokens * (len(new) == first))
        if self.last_rule:
            self.last_rule(scores, new)
        return log_softmax(scores) if options.renormalize_logits else scores

    def _drawn(self, scores: np.ndarray) -> int:
        options, ids = self.options, np.arange(len(scores))
        if 0 < options.top_k < len(scores):
            ids = np.sort(np.argpartition(scores, -options.top_k)[-options.top_k :])
        if options.top_p < 1:
            ids = ids[np.argsort(-scores[ids])]
        with np.errstate(over="ignore"):
            weights = np.exp((scores[ids].astype(np.float64) - scores.max()) / options.temperature)
        mass = weights.cumsum()
        weights[np.searchsorted(mass, options.top_p * mass[-1]) + 1 :] = 0
        mass = np.where(weights < options.min_p, 0, weights).cumsum()
        return int(ids[np.searchsorted(mass, self.random.random() * mass[-1], side="right")])


def check_finite(best: float) -> None:
    if not np.isfinite(best):
        raise InputError("The model's scores are NaN or infinite, or the options allow no token.")


def log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores - scores.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _limit(options: Options, prompt: int, context: int | None) -> int:
    """The last new token is never fed back, so it needs no place in the context."""
    count, room = options.max_new_tokens, (context or 1 << 32) + 1 - prompt
    if room < 1:
        raise InputError(
            f"The prompt has {prompt:,} tokens, and the model's context is {context:,}. Shorten it."
        )
    if count is None and options.max_length is not None:
        if options.max_length <= prompt:
            raise InputError(
                f"The prompt has {prompt:,} tokens, and max_length, which counts them too, is "
                f"{options.max_length:,}. Give max_new_tokens, or shorten the prompt."
            )
        count = options.max_length - prompt
    elif count is None:
        count = _NEW_TOKENS
    elif count > room and options.count_is_asked:
        raise InputError(
            f"After a prompt of {prompt:,} tokens, the model's context of {context:,} has room for {room:,} "
            f"new ones, not {count:,}. Ask for fewer, or shorten the prompt."
        )
    return min(count, room)


def _completing(tokens: list[int], sequence: Sequence[int]) -> list[int]:
    """The last token of `sequence`, if `tokens` end with all the others."""
    *before, last = sequence
    return [last] if not before or tokens[-len(before) :] == before else []


def _repeating(tokens: list[int], text: list[int], size: int) -> Iterator[int]:
    """The tokens that would repeat an n-gram of `text`."""
    for start in range(len(text) - size + 1) if size else ():
        yield from _completing(tokens, text[start : start + size])


def _penalize(scores: np.ndarray, tokens: list[int], penalty: float) -> None:
    if penalty != 1:
        seen = _scored(scores, tokens)
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)


def _ban(scores: np.ndarray, tokens: list[int]) -> None:
    scores[_scored(scores, tokens)] = -np.inf


def _force(scores: np.ndarray, tokens: list[int]) -> None:
    if tokens:
        scores[:], scores[tokens] = -np.inf, 0


def _scored(scores: np.ndarray, tokens: list[int]) -> list[int]:
    """A model may read tokens that it never writes."""
    return [token for token in tokens if token < len(scores)]
