"""The piece of a context that answers a question, from scores for its first and its last token."""

import string
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from nnexport.compare.bounds import Ratio
from nnexport.compare.readings import Piece, Reading
from nnexport.compare.scores import Differences, Divergence
from nnexport.errors import InputError
from nnexport.loading.messages import explained
from nnexport.loading.raw.processors import ACTIVATIONS
from nnexport.loading.raw.tokens import check_size
from nnexport.results.records import Purpose
from nnexport.tasks.items import IDS, MASK, ItemOutputs
from nnexport.tasks.shares import Counts
from nnexport.tasks.task import Answer, OutputFacts, Pretrained, Scorer, Task
from nnexport.tensors import Batch, Dims

_ARTICLES = {"a", "an", "the"}


def _exact_match(task: "Span", item: ItemOutputs) -> Counts:
    """A sample is a long context's first window, and counts only if that holds an answer."""
    accepted = list(
        map(_normalized, filter(None, [item.label] if isinstance(item.label, str) else item.label))
    )
    if task.own.has_tokenizer and len(ids := item.inputs.get(IDS, np.zeros(0, int))) >= task.own.longest:
        accepted = [x for x in accepted if x in _normalized(task.own.tokenizer.decode(ids.tolist()))]
    return {None: (_normalized(task.answer(item)["answer"]) in accepted, bool(accepted))}


def _normalized(text: str) -> str:
    """As SQuAD compares answers; and without the spaces and accents that a tokenizer does not give back."""
    letters = unicodedata.normalize("NFKD", text.casefold())
    words = "".join(" " if x in string.punctuation else x for x in letters if not unicodedata.combining(x))
    return "".join(word for word in words.split() if word not in _ARTICLES)


class _InContext(Reading):
    """Another reading, of the context's positions alone."""

    by_position, axis = False, 1

    def __init__(self, reading: Reading, context: Callable[[Batch, tuple[int, ...]], np.ndarray]) -> None:
        self.reading, self.context, self.limit = reading, context, reading.limit

    def add(self, piece: Piece) -> None:
        inside = self.context(piece.inputs, piece.reference.shape) & piece.read
        reference, result = (np.where(inside, y, -np.inf) for y in (piece.reference, piece.result))
        self.reading.add(
            replace(piece, reference=reference, result=result, live=piece.live & inside, shared={})
        )

    def ratios(self) -> Iterator[Ratio]:
        return self.reading.ratios()

    def variance(self) -> float:
        return self.reading.variance()

    def probe(self, y: np.ndarray, dims: Dims, inputs: Batch, noise: np.ndarray) -> np.ndarray | None:
        return self.reading.probe(
            np.where(self.context(inputs, y.shape), y, np.float32(-1e9)), dims, inputs, noise
        )


class Span(Task):
    name, takes = "span", "two outputs with a score for each token: for the start, and then for the end"
    metric, phrase = "same_answer", "same answer for {} of"
    scorers: ClassVar[Mapping[str, Scorer]] = {"exact_match": Scorer("text", _exact_match)}
    reads, has_windows = 2, True
    padding_fill = -1e4  # so that no argmax or softmax over all positions finds the padding

    @classmethod
    def suits(cls, output: OutputFacts) -> bool:
        return output.is_float and len(output.sizes) == 1

    @classmethod
    def of_model(cls, model: Pretrained, outputs: Mapping[str, OutputFacts]) -> Purpose | None:
        return cls.of_head(model, ["QUESTION_ANSWERING"], outputs, "start_logits", "end_logits")

    def readings(self, name: str) -> list[Reading]:
        return [_InContext(x, self._context) for x in (Differences(1), Divergence(1, by_class=False))]

    def windows(self, text: Any, origin: str) -> list[tuple[Batch, Any]]:
        """Each window has the whole question, and shares a quarter of its context with the next."""
        if isinstance(text, str):
            raise InputError(f"The model takes a question and a context, and {origin} is a single text.")
        check_size(text, origin)
        tokenizer, fixed = self.own.tokenizer, self.shapes.get(IDS, ("",))[-1]
        with explained(f"The tokenizer fails on {origin}", "Repair that text."):
            question = tokenizer.encode(text[0], add_special_tokens=False)
            context = tokenizer.encode("", text[1], add_special_tokens=False)
        longest = fixed if isinstance(fixed, int) else self.own.longest
        room = longest - tokenizer.num_special_tokens_to_add(True) - len(question)
        if not len(context):
            raise InputError(f"The context of {origin} is empty. Leave out that item.")
        if room < min(len(context), longest // 4):
            raise InputError(
                f"The question of {origin} fills most of the model's {longest:,} tokens. Shorten it, or "
                "check that the question comes before its context."
            )
        context.truncate(room, stride=room // 4)
        whole = tokenizer.post_process(question, context)
        encodings = [whole, *whole.overflowing]
        return [(self.own.arrays(encoded), (text[1], encoded)) for encoded in encodings]

    def best(self, windows: Sequence[ItemOutputs]) -> ItemOutputs:
        """By the scores themselves: a window without the answer is sure of its least bad span too."""
        return max(windows, key=lambda window: self._span(window)[2])

    def answer(self, item: ItemOutputs) -> Answer:
        """`start` and `end` count characters of a context that was given as text, and else tokens."""
        first, last, _, score = self._span(item)
        if item.source is None:
            ids = item.inputs.get(IDS, np.arange(last + 1))[first : last + 1].tolist()
            text = self.own.tokenizer.decode(ids) if self.own.has_tokenizer else " ".join(map(str, ids))
            return {"answer": text, "start": first, "end": last + 1, "score": score}
        context, encoded = item.source
        start, end = encoded.offsets[first][0], encoded.offsets[last][1]
        start = end - len(context[start:end].lstrip())  # a token may begin with its space
        return {"answer": context[start:end], "start": start, "end": end, "score": score}

    def described(self, item: ItemOutputs) -> str:
        return self.answer(item)["answer"]

    def compared(self, original: ItemOutputs, ours: ItemOutputs) -> Counts:
        return {None: (self.described(original) == self.described(ours), 1)}

    def _span(self, item: ItemOutputs) -> tuple[int, int, float, float]:
        """The best span's first and last token, the sum of their scores, and their joint probability."""
        starts, ends = (item.outputs[name].astype(np.float64) for name in self.purpose.outputs)
        if item.source is None:
            inside = self._context({name: x[None] for name, x in item.inputs.items()}, (1, len(starts)))[0]
        else:
            inside = np.array([n == 1 for n in item.source[1].sequence_ids])
        places = np.flatnonzero(inside)
        starts, ends = (
            np.log(y[places].clip(1e-38)) if self.has_softmax else y[places] for y in (starts, ends)
        )
        last = int((np.maximum.accumulate(starts) + ends).argmax())
        first = int(starts[: last + 1].argmax())
        score = ACTIVATIONS["Softmax"](starts)[first] * ACTIVATIONS["Softmax"](ends)[last]
        return int(places[first]), int(places[last]), float(starts[first] + ends[last]), float(score)

    def _context(self, inputs: Batch, shape: tuple[int, ...]) -> np.ndarray:
        """The tokens of each row's second text; all real ones, where the inputs do not show two texts."""
        fitting = {name: x for name, x in inputs.items() if x.shape == shape[:2]}
        real = fitting[MASK] != 0 if MASK in fitting else np.ones(shape[:2], bool)
        second = real & (fitting.get("token_type_ids", 0) == 1)
        if self.own.has_tokenizer and IDS in fitting:
            added = self.added_tokens(fitting[IDS])
            begun = np.logical_or.accumulate(real & ~added, 1)
            second = real & ~added & np.logical_or.accumulate(begun & added, 1)
        inside = np.where(second.any(1, keepdims=True), second, real)
        return inside.reshape(*inside.shape, *[1] * (len(shape) - 2))
