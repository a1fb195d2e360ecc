"""One class for each item, or for each of its positions, as a language model gives them."""

import math
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np

from nnexport.compare.readings import Reading, Spread
from nnexport.compare.scores import BestTwo, Differences, Divergence, YesOrNo
from nnexport.errors import InputError
from nnexport.results.records import Purpose
from nnexport.tasks.items import ItemOutputs
from nnexport.tasks.shares import Counts, mean_share
from nnexport.tasks.task import Answer, OutputFacts, Pretrained, Scorer, Task, same

IGNORED = -100  # torch's and transformers' label of a position that does not count
OF_ITEMS = (
    *("SEQUENCE_CLASSIFICATION", "IMAGE_CLASSIFICATION", "AUDIO_CLASSIFICATION", "VIDEO_CLASSIFICATION"),
    "TIME_SERIES_CLASSIFICATION",
)
_OF_TOKENS = ("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT")


def _accuracy(task: "Classify", item: ItemOutputs) -> Counts:
    return same(*task.against_labels(item))


def _top5(task: "Classify", item: ItemOutputs) -> Counts:
    if (scores := task.classes_last(item).squeeze()).ndim != 1 or len(scores) <= 5:
        raise InputError("--metric top5 needs one score for each of more than five classes. Use accuracy.")
    best, counts = np.argpartition(np.nan_to_num(scores), -5)[-5:], (item.label != IGNORED).all()
    return {None: (np.isin(item.label, best).sum(), int(counts))}


def _f1(task: "Classify", item: ItemOutputs) -> Counts:
    """That of class 1 for a model with two classes, and otherwise the macro average."""
    counts = overlaps(*task.against_labels(item))
    return {n: (2 * both, either + both) for n, (both, either) in counts.items() if n == 1 or task.count != 2}


def _scores_for_yes(task: "Classify", item: ItemOutputs) -> tuple[np.ndarray, np.ndarray]:
    if task.count != 2:
        raise InputError("--metric auc needs two classes, or a 0 or 1 for each of the outputs. Use f1.")
    scores = task.classes_last(item)
    return np.ravel(item.label), np.ravel(np.diff(scores) if scores.shape[-1] == 2 else scores)


def auc(rows: Sequence[tuple[np.ndarray, np.ndarray]]) -> float:
    from sklearn.metrics import roc_auc_score  # slow to import

    truth, scores = (np.concatenate(column) for column in zip(*rows, strict=True))
    with warnings.catch_warnings(action="ignore"):  # a resample may hold one class alone
        return float(roc_auc_score(truth[truth != IGNORED], np.nan_to_num(scores[truth != IGNORED])))


def _surprise(task: "Classify", item: ItemOutputs) -> Counts:
    """The summed negative log-likelihood of the next tokens, and their number."""
    scores = task.classes_last(item)
    ids = (x for name, x in item.inputs.items() if x.dtype.kind == "i" and "mask" not in name)
    tokens = item.inputs.get("decoder_input_ids", next((x for x in ids if x.shape == scores.shape[:1]), None))
    if tokens is None or scores.ndim != 2 or tokens.max(initial=0) >= scores.shape[1]:
        raise InputError("--metric perplexity needs a model that scores the next token at each position.")
    masks = (x != 0 for name, x in item.inputs.items() if "mask" in name and x.shape == tokens.shape)
    real = next(masks, np.ones(len(tokens), bool))
    scores = np.log(scores[:-1]) if task.has_softmax else scores[:-1] - scores[:-1].max(1, keepdims=True)
    surprise = np.log(np.exp(scores).sum(1, float)) - scores[np.arange(len(scores)), tokens[1:]]
    return {None: (surprise[counted := real[:-1] & real[1:]].sum(), counted.sum())}


def overlaps(before: np.ndarray, after: np.ndarray) -> Counts:
    """For each class, the positions that have it in both arrays, and those that have it in either."""
    equal = before == after
    both = dict(zip(*np.unique(before[equal], return_counts=True), strict=True))
    either = zip(*np.unique(np.append(before, after[~equal]), return_counts=True), strict=True)
    return {int(number): (both.get(number, 0), count) for number, count in either}


class Classify(Task):
    """A single score is one for yes, and an integer output is the class itself."""

    name, takes = "classify", "a score for each class"
    metric = "same_label"
    ignored: ClassVar[tuple[int, ...]] = (IGNORED,)
    scorers: ClassVar[Mapping[str, Scorer]] = {
        "accuracy": Scorer("classes", _accuracy),
        "top5": Scorer("classes", _top5),
        "f1": Scorer("classes", _f1),
        "auc": Scorer("classes", _scores_for_yes, auc),
        "perplexity": Scorer(None, _surprise, lambda rows: math.exp(mean_share(rows)), "loss"),
    }

    @classmethod
    def suits(cls, output: OutputFacts) -> bool:
        return output.has_decisions and (output.is_float or not output.rank)

    @classmethod
    def is_likely(cls, output: OutputFacts) -> bool:
        return output.ending == "layer" and output.classes != 1 and output.positions < 2

    @classmethod
    def of_model(cls, model: Pretrained, outputs: Mapping[str, OutputFacts]) -> Purpose | None:
        is_single = model.config.get("problem_type") in (None, "single_label_classification")
        heads = (*OF_ITEMS * is_single, *_OF_TOKENS, "MULTIPLE_CHOICE", "NEXT_SENTENCE_PREDICTION")
        found = cls.of_head(model, heads, outputs, "logits")
        return found if found and outputs["logits"].classes != 1 else None

    def readings(self, name: str) -> list[Reading]:
        if (axis := self.purpose.axis) is None or self.classes == 1:
            return [Spread(), YesOrNo(None, self.gives_probabilities)]
        return [kind(axis, self.has_softmax) for kind in (Differences, BestTwo, Divergence)]

    def answer(self, item: ItemOutputs) -> Answer:
        if (best := self.decided(item)).size != 1 or (self.has_positions and best.ndim):
            return {}
        label = {"label": self.label(int(best.item()))}
        if item.outputs[self.output].dtype.kind != "f":
            return label
        return label | {"score": float(self.probabilities(item).ravel()[best.item()])}

    def label(self, number: int) -> int | str:
        """A configuration with a single class names the yes."""
        if len(self._configured) == 1 and self.purpose.activation is None:
            return "not " * (not number) + str(super().label(0))
        return super().label(number)

    def described(self, item: ItemOutputs) -> str:
        if answer := self.answer(item):
            return f"{answer['label']}" + (f" ({answer['score']:.2f})" if "score" in answer else "")
        classes = self.decided(item).ravel().tolist()
        if self.own.has_tokenizer and not self.config.get("id2label"):
            return self.own.tokenizer.decode(classes)
        return " ".join(str(self.label(number)) for number in classes)

    def compared(self, original: ItemOutputs, ours: ItemOutputs) -> Counts:
        return same(self.decided(original), self.decided(ours))

    @cached_property
    def phrase(self) -> str:  # type: ignore[override]
        return "same label for {} of" + " the positions in" * self.has_positions

    @property
    def count(self) -> int:
        return (
            0 if self.purpose.ending == "integers" or isinstance(self.classes, str) else max(self.classes, 2)
        )

    @property
    def has_positions(self) -> bool:
        dims = self.shapes.get(self.output, ())
        return sum(size != 1 for n, size in enumerate(dims) if n != self.purpose.axis) > 1

    def decided(self, item: ItemOutputs) -> np.ndarray:
        if (y := item.outputs[self.output]).dtype.kind != "f":
            return y.astype(int)
        return self.winners(self.classes_last(item))

    def winners(self, scores: np.ndarray) -> np.ndarray:
        if scores.shape[-1] == 1 and self.purpose.activation is None:
            return (scores[..., 0] > 0.5 * self.gives_probabilities).astype(int)
        return scores.argmax(-1)

    def probabilities(self, item: ItemOutputs) -> np.ndarray:
        """With the classes along the last axis."""
        scores, is_ready = self.classes_last(item).astype(np.float64), self.gives_probabilities
        if scores.shape[-1] == 1 and self.purpose.activation is None:
            scores = np.concatenate([1 - scores if is_ready else np.zeros_like(scores), scores], -1)
        return self.activation("Identity" if is_ready else "Softmax")(scores)

    def against_labels(self, item: ItemOutputs) -> tuple[np.ndarray, np.ndarray]:
        """The true classes and the model's, wherever there is a label."""
        truth, given = np.ravel(item.label).astype(int), self.for_labels(item).ravel()
        counted = ~np.isin(truth, [n for n in self.ignored if not 0 <= n < self.count])
        return truth[counted], given[counted]

    def for_labels(self, item: ItemOutputs) -> np.ndarray:
        return self.decided(item)
