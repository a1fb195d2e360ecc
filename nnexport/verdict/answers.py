"""The verdict on generated text. Scores on given tokens hide that one flipped token changes all that follows.

The result answers held-out prompts freely, and the original scores each answer in one pass. Up to the first
token that the original would not have chosen, the two answers are the same. The gap there is how much less
likely the original found our token, in nats. It is near 0 where the answers part at a near tie.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnexport.compare.bounds import FOLDS, Ratio, interval
from nnexport.graph.original import Original
from nnexport.loading.data.split import Part
from nnexport.results.records import AnswerPair, Answers, Figure
from nnexport.runtimes.decoder import LOGITS, TOKENS, Decoder
from nnexport.runtimes.decoding.continuation import Continuation
from nnexport.runtimes.decoding.generator import Generator
from nnexport.runtimes.decoding.options import LACKING, make_options
from nnexport.runtimes.decoding.search import decode
from nnexport.tensors import Batch
from nnexport.verdict import rule
from nnexport.verdict.agreement import without_folder
from nnexport.verdict.outputs import Limits

_PROMPT, _ANSWER = 32, 32  # the most tokens of each
_DRAWS = (16, 32, 64, 128)  # prompts, while the verdict is in doubt
_SHOWN, _SHOWN_TOKENS = 3, 6  # answers that part, and how far the original goes on from there
_GREEDY = {"do_sample": False, "num_beams": 1, "min_length": None, **dict.fromkeys(LACKING)}


def gap_limit(max_kl: float) -> float:
    """At a KL of k, the difference of two logits moves by about 2 * sqrt(k). A near tie is little wider."""
    return 2.5 * math.sqrt(max_kl)


class _Compared(NamedTuple):
    sample: int
    row: Continuation
    others: Batch
    shared: int  # tokens before the answers part
    gap: float


@dataclass
class Questioner:
    """`files` is a folder with the model's generation configuration and tokenizer."""

    original: Original
    files: Path

    def judge(
        self, decoder: Decoder, samples: Part, limits: Limits, looks: int, shown: bool, provisional: bool
    ) -> tuple[Answers, list[Figure]]:
        """Without a limit on KL, there is no figure to hold. Answers that are `shown` come with examples.

        A `provisional` decoder gets no more prompts once the figure itself is over the limit.
        """
        generator, found, figures = Generator(decoder, self.files), list[_Compared](), list[Figure]()
        for look, count in enumerate(_DRAWS, looks + 1):
            batches = {index: samples.samples[index] for index in samples.indices[len(found) : count]}
            found += (self._compared(decoder, *each) for each in _answered(generator, batches))
            if limits.max_kl is None:
                break
            figures = [_figure([x.gap for x in found], gap_limit(limits.max_kl), look, limits.rounded)]
            is_over = rule.limit_used(figures[0]) > 1 if provisional else rule.is_over(figures[0])
            if rule.is_within(figures[0]) or is_over or len(found) == len(samples):
                break
        parted = sorted((x for x in found if x.shared < len(x.row.new)), key=lambda x: -x.gap)
        answers = Answers(
            prompts=len(found),
            tokens=max(x.row.limit for x in found),
            equal=len(found) - len(parted),
            usual_gap=float(np.median([x.gap for x in parted])) if parted else 0.0,
            largest_gap=parted[0].gap if parted else 0.0,
        )
        if shown:
            answers.examples = [self._pair(generator, x, samples) for x in (parted or found)[:_SHOWN]]
        return answers, figures

    def _compared(self, decoder: Decoder, sample: int, row: Continuation, others: Batch) -> _Compared:
        for position, logits in enumerate(self._logits(decoder, row, others)):
            scores = row.scores(logits, row.new[:position])
            if (gap := float(scores.max() - scores[row.new[position]])) != 0:
                return _Compared(sample, row, others, position, gap)
        return _Compared(sample, row, others, len(row.new), 0.0)

    def _logits(self, decoder: Decoder, row: Continuation, others: Batch) -> Iterator[np.ndarray]:
        """The original's, for each of the row's new tokens."""
        if decoder.generation.last_only:
            yield from (
                self._scored(decoder, row.prompt + row.new[:n], others)[-1] for n in range(len(row.new))
            )
        else:
            yield from self._scored(decoder, row.prompt + row.new[:-1], others)[len(row.prompt) - 1 :]

    def _scored(self, decoder: Decoder, tokens: list[int], others: Batch) -> np.ndarray:
        return self.original(others | {decoder.names.tokens: np.array([tokens], np.int64)})[LOGITS][0]

    def _pair(self, generator: Generator, compared: _Compared, part: Part) -> AnswerPair:
        sample, row, others, shared, gap = compared
        own = replace(row, new=row.new[:shared])
        while not own.done and len(own.new) < shared + _SHOWN_TOKENS:
            own.extend(self._scored(generator.decoder, own.prompt + own.new, others)[-1])

        def text(tokens: list[int]) -> str:
            return generator.text(tokens) if generator.vocabulary.exists else "".join(f" {n}" for n in tokens)

        before = row.prompt if generator.decoder.names.tokens == TOKENS else []
        prompt, common = text(before), text(before + row.new[:shared])
        reference, result = (text(before + new[: shared + _SHOWN_TOKENS]) for new in (own.new, row.new))
        return AnswerPair(
            item=without_folder(part.samples.origins[part.samples.locate(sample)[0]]),
            prompt=prompt or text(row.source[-2 * _PROMPT :]),
            shared=common.removeprefix(prompt),
            reference=reference.removeprefix(common),
            result=result.removeprefix(common),
            gap=gap,
        )


def _answered(generator: Generator, batches: dict[int, Batch]) -> Iterator[tuple[int, Continuation, Batch]]:
    """A decoder continues the first half of each sample. After an encoder, it begins as it does in use."""
    decoder, alike = generator.decoder, defaultdict[float, dict[int, Continuation]](dict)
    options, context = make_options(generator.config, _GREEDY), decoder.generation.context
    for sample, batch in batches.items():
        others = {spec.name: batch[spec.name] for spec in decoder.others}
        tokens = batch[decoder.names.tokens][0].tolist()
        prompt = decoder.generation.start or tokens[: min(_PROMPT, len(tokens) // 2)]
        heard = decoder.encoded(others)
        prompt = generator.speech.start(heard, options) if generator.speech else prompt
        count = min(_ANSWER, (context or math.inf) - len(prompt))
        (row,) = generator.rows([prompt], others, options.model_copy(update={"max_new_tokens": count}))
        if others:
            decode(decoder, [row], heard)
            yield sample, row, others
        else:
            alike[count][sample] = row
    for rows in alike.values():
        for start in range(0, len(rows), _DRAWS[0]):
            decode(decoder, list(rows.values())[start : start + _DRAWS[0]], {})
        yield from ((sample, row, {}) for sample, row in rows.items())


def _figure(gaps: list[float], limit: float, looks: int, rounded: bool) -> Figure:
    """The root mean square, in which a clear choice outweighs many near ties."""
    folds, part = np.arange(len(gaps)) % FOLDS, "generated answers"
    ratio = Ratio(part, np.bincount(folds, np.square(gaps), FOLDS), np.bincount(folds, minlength=FOLDS))
    value, low, high = np.sqrt(interval(ratio, len(gaps), looks)).tolist()
    low, high = (low, high) if rounded else (value, value)
    return Figure(part=part, metric="gap", value=value, low=low, high=high, limit=limit)
