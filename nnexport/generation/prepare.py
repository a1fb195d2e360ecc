"""From the user's module to a float ONNX model with a cache, proven against the original's `forward`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import cast

import numpy as np
import onnx_ir as ir

from nnexport.attempts import Faults
from nnexport.compare.closeness import FLOAT_NOISE, difference
from nnexport.errors import InputError, first_line
from nnexport.export import standard
from nnexport.export.exporter import Exported, export
from nnexport.generation import operators
from nnexport.generation.configuration import special_tokens, stated_context
from nnexport.generation.derive import derive
from nnexport.generation.lowering import add_cache
from nnexport.generation.sequences import TokenBinding
from nnexport.generation.timeline import SCORING
from nnexport.graph import conditions
from nnexport.graph.graph import Graph, same, shape
from nnexport.graph.original import Original
from nnexport.loading.data.samples import Samples
from nnexport.prepare import Prepared, rewrite, varying_axes
from nnexport.progress import announce
from nnexport.results.records import Generation, Settings
from nnexport.runtimes.decoder import LOGITS, METADATA_KEY, TARGET, Decoder
from nnexport.runtimes.onnxruntime import OrtRunner
from nnexport.runtimes.scratch import Scratch
from nnexport.tensors import Batch, resized
from nnexport.verdict.shapes import check_axes, necessary_conditions

_LONGEST, _LONGEST_UNSTATED = 8192, 4096  # the context, for a model that states a longer one, or none
_EXAMPLE_LENGTH = 19
_PROOF_LENGTH, _PROOF_LOGITS, _STEPS = 1024, 1 << 25, 32
_COMPARED_LOGITS = 1 << 21  # of one call; with a large vocabulary, those of its last positions


def prepare_decoder(original: Original, samples: Samples, settings: Settings, scratch: Scratch) -> Prepared:
    name = cast(TokenBinding, samples.binding).name
    longest = max(range(len(samples)), key=lambda index: samples.shapes(index)[name][1])
    sample = samples[longest]
    settings = settings.model_copy(update={"skip": [*settings.skip, "prune_rows"]})  # it would cut attention
    decoder = _ProvenDecoder(original, samples, scratch, name, sample)
    lengths = [min(sample[name].shape[1], _EXAMPLE_LENGTH)]
    while True:
        try:
            example = resized(sample, [(name, 1)], lengths[-1])
            rewritten = rewrite(original, samples, settings, decoder.faults, example)
        except _LongerPath as longer:
            lengths.append(longer.args[0])
        except InputError:
            if not lengths[1:]:
                raise
            lengths.pop()  # the longer path has no cache, so the context ends where it begins
        else:
            rewritten.graph.sample = sample  # by which the cost of a sample is reckoned
            return Prepared(**vars(rewritten), exported=decoder.exported, warnings=decoder.warnings)


def with_perplexity(settings: Settings, original: Original, samples: Samples) -> Settings:
    """It is the default score wherever the samples are real text and every position is scored."""
    is_text = settings.generate and not samples.synthetic and TARGET not in samples.binding.paths
    wanted = settings.metric is None and is_text and original(samples[0])[LOGITS].shape[1] > 1
    return settings.model_copy(update={"metric": "perplexity"}) if wanted else settings


def generation_of(model: ir.Model) -> Generation:
    return Generation.model_validate_json(model.metadata_props[METADATA_KEY])


class _LongerPath(Exception):
    """From this length on, the model's code takes another path: it may apply a window only there, say."""


@dataclass
class _ProvenDecoder:
    """Derives the cache of each graph that it is shown, and keeps the latest export."""

    original: Original
    samples: Samples
    scratch: Scratch
    name: str
    sample: Batch  # the longest
    exported: Exported = field(init=False)
    warnings: list[str] = field(init=False)
    _tried: int = 0  # the last length at which a longer path was captured

    def faults(self, graph: Graph) -> Faults:
        self._check_dynamic(graph)
        announce("Deriving the cache")
        time = (self.name, 1)
        recorded = conditions.simplified(graph.conditions, graph.inputs)
        stated = stated_context(self.original.module)
        longest = _LONGEST if stated else _LONGEST_UNSTATED
        limit = self._limit([x for x in recorded if x.axes == [time]], stated, longest)
        _, scored_positions, scored_tokens = shape(graph.results()[0])
        vocabulary = self._vocabulary(scored_tokens)
        try:
            derived = derive(graph, self.name, vocabulary, limit, longest)
        except (RuntimeError, IndexError) as error:  # the model's own operations fail on a probe
            raise InputError(
                f"Cannot derive a cache for this model: {first_line(error)}\n{SCORING}"
            ) from error
        if derived.context is not None and derived.context < self.sample[self.name].shape[1]:
            raise InputError(f"The cache holds {derived.context} tokens. Cut the samples to that length.")
        announce("Exporting to ONNX")
        self.exported = export(graph, operators.TRANSLATIONS)
        add_cache(self.exported.model, self.name, derived.recurrences)
        generation = Generation(
            tokens=self.name,
            context=derived.context,
            vocabulary=vocabulary,
            last_only=same(scored_positions, 1),
            start=self._start(),
            stop=special_tokens(self.original.module, "eos_token_id"),
            padding_token=derived.padding_token,
        )
        announce("Comparing the cache with whole sequences")
        try:
            decoder = Decoder(
                cast(OrtRunner, self.scratch.open(standard.lowered(self.exported.model))), generation
            )
        except OSError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise InputError(
                f"ONNX Runtime cannot run the decoder: {first_line(error)}\n{SCORING}"
            ) from error
        other_paths = [x for x in recorded if x.is_branch and time in x.axes]
        generation.proven_length = _Proof(self.original, decoder, self.sample).hold(graph, other_paths)
        generation.context = _before_untried_paths(graph, generation, other_paths)
        self.exported.model.metadata_props[METADATA_KEY] = generation.model_dump_json()
        assumed = conditions.simplified(recorded + self.exported.assumed, graph.inputs)
        others = [x for x in assumed if time not in x.axes and x.is_computable]
        graph.conditions = necessary_conditions(graph, decoder, others)
        faults, self.warnings = check_axes(graph, decoder, varying_axes(graph, self.samples), str)
        return faults

    def _check_dynamic(self, graph: Graph) -> None:
        spec = next(spec for spec in graph.inputs if spec.name == self.name)
        for axis, what in ((1, "length"), (0, "batch size")):
            if isinstance(spec.shape[axis], int):
                reason = graph.fixed.get((self.name, axis), "the model's code depends on it")
                raise InputError(f"Cannot generate with this model: its {what} is fixed, because {reason}.")

    def _limit(self, on_length: list[conditions.Condition], stated: int | None, longest: int) -> int | None:
        """The longest sequence that the captured path holds for, unless the model goes on along another."""
        bounds = [x for x in on_length if x.is_bound and x.term.operands[0] == (self.name, 1)]
        upper, lower = (
            {cast(int, x.term.operands[1]): x.is_branch for x in bounds if x.term.name == name}
            for name in ("<=", ">=")
        )
        # A loop was traced at one length, which bounds it from both sides. It has been rolled since.
        limits = [n for n, is_branch in upper.items() if n < longest and (is_branch or n not in lower)]
        limit = min([*limits, *([stated] if stated else [])], default=None)
        if limit is not None and upper.get(limit) and limit != stated and limit >= self._tried:
            self._tried = limit + 2
            if self.original.attempt(resized(self.sample, [(self.name, 1)], self._tried)) is not None:
                raise _LongerPath(self._tried)
        return limit

    def _vocabulary(self, scored: int) -> int:
        tokens = np.append(self.sample[self.name][:, :1], [[scored - 1]], 1)
        if self.original.attempt(self.sample | {self.name: tokens}) is None:
            raise InputError(
                f"Cannot generate with this model: it scores {scored:,} tokens, but fails on the id "
                f"{scored - 1} as an input. {SCORING}"
            )
        return max(scored, *(int(self.samples[n][self.name].max()) + 1 for n in range(len(self.samples))))

    def _start(self) -> list[int]:
        """What a decoder begins with: as the model states it, or as every sample does."""
        if self.name != TARGET:
            return []
        firsts = {int(self.samples[n][TARGET][0, 0]) for n in range(len(self.samples))}
        common = list(firsts) if len(firsts) == 1 and not self.samples.synthetic else []
        return special_tokens(self.original.module, "decoder_start_token_id") or common


def _other_lengths(graph: Graph, name: str, branch: conditions.Condition) -> list[int]:
    """Some lengths at which the model's code goes the other way."""
    cases = conditions.counterexamples(branch, conditions.sizes_of(graph.example), [[(name, 1)]])
    return [length for case in cases if (length := case[name, 1]) != graph.example[name].shape[1]]


def _before_untried_paths(
    graph: Graph, generation: Generation, branches: list[conditions.Condition]
) -> int | None:
    """The context, cut where the model takes a path that the comparison did not reach."""
    context = generation.context
    for branch in branches:
        first = (
            min(_other_lengths(graph, generation.tokens, branch), default=0) if branch.is_computable else None
        )
        if first is not None and first <= generation.proven_length:
            continue
        if first is None or branch.axes[1:]:
            raise InputError(
                f"Cannot generate with this model: it takes another path unless {branch.text(graph.inputs)}, "
                f"and the cache cannot be compared with that one. {SCORING}"
            )
        context = min(context or first, first - 1)
    return context


@dataclass
class _Proof:
    """Decodes random tokens through the cache, and holds each position's logits to those of `forward`."""

    original: Original
    decoder: Decoder
    sample: Batch

    def __post_init__(self) -> None:
        self.generation, self.name = self.decoder.generation, self.decoder.generation.tokens
        self.others = {name: x for name, x in self.sample.items() if name != self.name}

    def hold(self, graph: Graph, branches: list[conditions.Condition]) -> int:
        """Returns the length up to which it has compared."""
        generation, own = self.generation, self.sample[self.name].shape[1]
        affordable = min(_PROOF_LENGTH, _PROOF_LOGITS // generation.vocabulary)
        length = min(max(affordable, own + _STEPS), generation.context or _LONGEST)
        tokens = self._tokens(length)
        steps = _STEPS // 8 if self.others else _STEPS  # here, an encoder still runs again in each step
        edges = [*range(3, 3 + steps), *range(length - steps, length + 1)]
        whole = self._forward(tokens)
        for end, logits in self._decode(tokens, sorted({n for n in edges if 0 < n <= length})):
            if end == length or not generation.last_only:
                _compare(end, whole[: len(whole) - length + end], logits, "step by step")
        others = (n for x in branches if x.is_computable for n in _other_lengths(graph, self.name, x))
        for count in sorted({1, 2, 3, 8, 13, length, *others}):
            if count <= length:
                expected = whole if count == length else self._forward(tokens[:count])
                _compare(count, expected, next(self._decode(tokens, [count]))[1], "as a prompt")
        for row, logits in self._padded(tokens):
            _compare(len(row), self._forward(row), logits, "in a batch with padding")
        return length

    def _tokens(self, length: int) -> np.ndarray:
        """A token that the model hides is among them, but never first: nothing could be seen there."""
        tokens = np.random.default_rng(0).integers(self.generation.vocabulary, size=length)
        if (hidden := self.generation.padding_token) is not None:
            tokens[tokens == hidden] = (hidden + 1) % self.generation.vocabulary
            tokens[5::11] = hidden
        return tokens

    def _decode(self, tokens: np.ndarray, ends: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        """For each call, the number of tokens that the cache holds after it, and its logits."""
        most = max(1, _COMPARED_LOGITS // self.generation.vocabulary)
        try:
            decoding = self.decoder.start(self.others, 1, ends[-1])
            for start, end in pairwise([0, *ends]):
                yield end, decoding.feed(tokens[None, start:end], keep=min(end - start, most))
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise InputError(f"The decoder fails with its cache: {first_line(error)}\n{SCORING}") from error

    def _padded(self, tokens: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Three different rows, of different lengths if the cache can hold padding."""
        width = min(len(tokens), 12)
        rows = np.stack([np.roll(tokens, -shift)[:width] for shift in (0, 1, 2)])
        padding = np.array([0, width // 4, width // 2]) * self.decoder.takes_padding
        mask = np.arange(width) >= padding[:, None]
        rows = np.stack([np.roll(row, count) for row, count in zip(rows, padding, strict=True)])
        others = self.decoder.rows_of(self.others, [0, 0, 0])
        prompt = width // 2 + 1
        decoding = self.decoder.start(others, 3, width)
        logits = decoding.feed(rows[:, :prompt], mask[:, :prompt])
        for end in range(prompt, width):
            logits = decoding.feed(rows[:, end : end + 1])
        return ((row[real], y[None]) for row, real, y in zip(rows, mask, logits, strict=True))

    def _forward(self, tokens: np.ndarray) -> Sequence[np.ndarray]:
        """The original's logits, by position."""
        outputs = self.original.attempt(self.others | {self.name: tokens[None]})
        if outputs is None and len(tokens) > 1:  # a model may squeeze away an axis of one token
            raise InputError(
                f"Cannot generate with this model: it fails or gives NaN on {len(tokens)} tokens, so the "
                f"cache cannot be compared with it. {SCORING}"
            )
        return [] if outputs is None else list(outputs[LOGITS][0])


def _compare(length: int, expected: Sequence[np.ndarray], actual: np.ndarray, how: str) -> None:
    """Both hold the logits of the last positions of `length` tokens."""
    for back, (a, b) in enumerate(zip(expected[::-1], actual[0, ::-1], strict=False)):
        if (error := difference(a, b)) > FLOAT_NOISE:
            raise InputError(
                f"Cannot generate with this model: {how}, the derived cache differs from forward by "
                f"{error:.2g} at position {length - 1 - back} of {length}. {SCORING}"
            )
