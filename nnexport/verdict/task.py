"""The task's score of the original and of the result, on the same samples."""

import inspect
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from nnexport.compare.metrics import finite
from nnexport.errors import InputError
from nnexport.loading.data.arrays import Array
from nnexport.loading.data.labels import (
    SampleLabels,
    as_written,
    has_lists,
    numbered,
    stored_labels,
    written_labels,
)
from nnexport.loading.data.samples import Samples
from nnexport.loading.data.split import Part
from nnexport.loading.messages import explained
from nnexport.results.records import Settings, TaskScore
from nnexport.tensors import Batch
from nnexport.verdict.outputs import Scores

_RESAMPLES = 200
_FEWEST, _FAR_BETTER = 20, 0.25  # answers; a share of them
_IGNORED = -100  # torch's and transformers' label of a position that does not count
_LABELS_FIRST = ("y_true", "labels", "label", "targets", "target", "references")


@dataclass(frozen=True)
class Task:
    metric: str  # one of `settings.METRICS`, or the name of `function`
    output: str | None  # that holds the answers; the user's function may do without
    labels: SampleLabels | None
    max_loss: float | None
    function: Callable[..., Any] | None = None
    axis: int | None = None  # of the classes; None where the output is the answer, or one score for yes
    notes: Sequence[str] = ()
    classes: int = 0  # how many the model has

    def tally(self, part: Part) -> "TaskTally":
        return TaskTally(self, part)


def find_task(
    settings: Settings,
    function: Callable[..., Any] | None,
    samples: Samples,
    outputs: Batch,
    scores: Mapping[str, Scores],
    names: Sequence[str] | None,
) -> Task | None:
    """`outputs` are the original's for the first sample. Without a flag, only labels that fit make a task."""
    metric, asked = (
        settings.metric or "accuracy",
        settings.metric is not None or settings.max_loss is not None,
    )
    if metric == "off":
        return None
    if samples.synthetic:
        return _lacking(asked, "needs real samples. Give --data")
    if metric == "perplexity" and function is None:
        name = next((name for name, y in outputs.items() if y.ndim == 3 and y.dtype.kind == "f"), None)
        if name is None or _token_ids(samples[0], outputs[name]) is None:
            raise InputError("--metric perplexity needs a model that scores the next token at each position.")
        return Task(metric, name, None, settings.max_loss, axis=2)
    written = bool(written_labels(samples))
    labels = as_written(samples) if written else stored_labels(samples)
    if labels is None and not function:
        remedy = "Add subfolders, a `label` column (or --label NAME) or a `labels` array"
        return _lacking(asked, f"needs labels. {remedy}; for a language model, --metric perplexity")
    # An output with a value for each value of the labels: a regression, a ranker, or independent labels.
    paired = next((name for name, y in outputs.items() if labels and _pairs_with(y, labels)), None)
    classifies = any(x.axis is not None for x in scores.values()) and metric != "mse"
    if labels and classifies and labels[0].size == len(labels[0]) and _are_classes(labels, 1 << 30):
        paired = None  # a classifier may have a second output of one value
    if paired and labels and not function:
        is_yes_or_no = _are_classes(labels, 2)
        if settings.metric is None and labels[0].size == len(labels[0]) and not is_yes_or_no:
            metric = "mse"
        if metric == "mse" or (metric == "auc" and is_yes_or_no):
            return Task(metric, paired, labels, settings.max_loss, notes=_notes(labels))
    if labels and not function and all(map(_is_one_hot, labels.arrays)):
        labels.arrays = [np.asarray(array[...]).argmax(1) for array in labels.arrays]
    name, axis, classes = _answers(outputs, scores, labels[0].shape if labels else None, asked, written)
    is_regression = metric == "mse" or (paired and labels and not _are_classes(labels, 2))
    if written and classes and (asked or axis is not None) and not (is_regression or has_lists(samples)):
        labels = numbered(samples, classes, names)
    if function:
        return Task(metric, name, labels, settings.max_loss, function, axis, _notes(labels))
    if metric == "mse" or labels is None or name is None or not _are_classes(labels, classes):
        needs = "a value for each label" if metric == "mse" else "a score for each of the labels' classes"
        needs = f"needs an output with {needs}. Give --metric FILE.py:NAME"
        samples.notes += [f"The labels were not used: the task's score {needs}."] * written
        return _lacking(asked, needs)
    if metric == "top5" and (axis is None or classes <= 5 or outputs[name].ndim > 2):
        raise InputError("--metric top5 needs one score for each of more than five classes. Use accuracy.")
    if metric == "auc" and classes != 2:
        raise InputError("--metric auc needs two classes, or a 0 or 1 for each of the outputs. Use f1.")
    return Task(metric, name, labels, settings.max_loss, axis=axis, notes=_notes(labels), classes=classes)


def _pairs_with(y: np.ndarray, labels: SampleLabels) -> bool:
    numeric = all(array.dtype.kind in "biuf" for array in labels.arrays)
    return numeric and y.dtype.kind == "f" and y.squeeze().shape == labels[0].squeeze().shape


def _lacking(asked: bool, what: str) -> Task | None:
    if asked:
        raise InputError(f"The task's score, which --max-loss and --metric ask for, {what}.")
    return None


def _notes(labels: SampleLabels | None) -> list[str]:
    return [labels.note] if labels and labels.note else []


def _answers(
    outputs: Batch, scores: Mapping[str, Scores], shape: tuple[int, ...] | None, asked: bool, written: bool
) -> tuple[str | None, int | None, int]:
    """The first output with an answer for each label, its class axis, and how many classes there are."""

    def fits(rest: tuple[int, ...]) -> bool:
        return (
            len(rest) <= 1 if shape is None else [n for n in rest if n != 1] == [n for n in shape if n != 1]
        )

    for name, y in outputs.items():
        axis = scores[name].axis if scores[name].axis is not None else 1 if asked and y.ndim == 2 else None
        if axis is not None and axis < y.ndim and y.shape[axis] > 1 and y.dtype.kind == "f":
            if fits(y.shape[:axis] + y.shape[axis + 1 :]):
                return name, axis, y.shape[axis]
        elif (asked or written) and y.shape[1:] in ((), (1,)) and fits(y.shape[:1]):
            return name, None, 1 << 30 if y.dtype.kind in "iu" else 2
    return None, None, 0


def _is_one_hot(array: Array) -> bool:
    values = np.asarray(array[...]) if array.ndim == 2 and array.shape[1] > 1 else np.zeros((1, 1))
    return bool(np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all())


def _are_classes(labels: SampleLabels, classes: int) -> bool:
    for array in labels.arrays:
        if array.dtype.kind in "OU":
            return False
        values = np.asarray(array[...], np.float64)
        if not (
            (values == _IGNORED) | ((values == values.round()) & (values >= 0) & (values < classes))
        ).all():
            return False
    return True


def _token_ids(batch: Batch, logits: np.ndarray) -> np.ndarray | None:
    ids = (x for name, x in batch.items() if x.dtype.kind == "i" and "mask" not in name)
    found = batch.get("decoder_input_ids", next((x for x in ids if x.shape == logits.shape[:2]), None))
    return found if found is not None and found.max(initial=0) < logits.shape[2] else None


@dataclass
class TaskTally:
    """Keeps of each row only what the metric needs. It is shown the batches of `part` in their order."""

    task: Task
    part: Part
    kept: tuple[list[Any], list[Any]] = field(default_factory=lambda: ([], []))
    answers: tuple[list[np.ndarray], list[np.ndarray]] = field(default_factory=lambda: ([], []))
    labels: list[np.ndarray] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._groups = self.part.groups()

    def add(self, batch: Batch, reference: Batch, result: Batch) -> None:
        task, group = self.task, next(self._groups)
        if task.labels:
            self.labels.extend(row for index in group for row in task.labels[index])
        for side, outputs in enumerate((reference, result)):
            y = None if task.output is None else outputs[task.output].reshape(result[task.output].shape)
            if y is not None and task.metric in ("mse", "auc"):
                self.kept[side].extend(y if task.axis is None else np.diff(y, axis=task.axis))
            elif y is not None:
                self.answers[side].extend(np.atleast_1d(y if task.axis is None else y.argmax(task.axis)))
            if task.function:
                rows = len(group) if self.part.samples.batch_axes else len(next(iter(outputs.values())))
                split = {name: x for name, x in outputs.items() if x.shape[:1] == (rows,)}
                self.kept[side].extend({name: x[n] for name, x in split.items()} for n in range(rows))
            elif task.metric == "top5" and y is not None:
                self.kept[side].extend(y)
            elif task.metric == "perplexity" and y is not None:
                self.kept[side].extend(_surprise(batch, y))

    def record(self, interval: bool = True) -> TaskScore:
        """The interval is that of the loss, from resampling the samples (a paired bootstrap)."""
        answers = self._decided()
        count = len(self.kept[0] or answers[0])
        before, after = (self._score(side, answers[side], np.arange(count)) for side in (0, 1))
        is_ratio = self.task.metric in ("perplexity", "mse")  # for these, lower is better
        scale = 100 if not is_ratio and 0 <= before <= 1 else 1

        def loss(a: float, b: float) -> float:
            return 100 * (b - a) / max(a, sys.float_info.min) if is_ratio else scale * (a - b)

        found = loss(before, after)
        low = high = found
        if interval:
            draws = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))
            losses = [loss(*(self._score(side, answers[side], rows) for side in (0, 1))) for rows in draws]
            # Resampling cannot show an answer that changes more rarely than these samples reveal.
            unseen = 0 if is_ratio or scale == 1 else 300 / max(sum(x.size for x in answers[0]), count)
            low, high = np.nanquantile([found, *losses], [0.025, 0.975]).tolist()
            low, high = min(low, found - unseen), max(high, found + unseen)
        changed = sum(int((a != b).sum()) for a, b in zip(*answers, strict=True))
        return TaskScore(
            metric=self.task.metric,
            reference=finite(scale * before),
            result=finite(scale * after),
            samples=count,
            loss=finite(found),
            low=finite(low),
            high=finite(high),
            answers=sum(x.size for x in answers[0]),
            changed=changed if answers[0] else None,
            mismatched=interval and self._are_mismatched(answers[0]),
        )

    def _are_mismatched(self, answers: list[np.ndarray]) -> bool:
        """The original is no better than chance, or far better with the classes in another order."""
        if self.task.function or not self.labels or not answers:
            return False
        truth, given = (
            np.concatenate([np.ravel(x) for x in rows]).astype(int) for rows in (self.labels, answers)
        )
        truth, given = truth[truth != _IGNORED], given[truth != _IGNORED]
        pairs = Counter(zip(given.tolist(), truth.tolist(), strict=True))
        usual = {
            answer: count - 1 for (answer, _), count in reversed(pairs.most_common())
        }  # one is no evidence
        right, commonest = int((truth == given).sum()), max(Counter(truth.tolist()).values(), default=0)
        is_chance = right <= commonest and 2 * right <= len(truth)
        return len(truth) >= _FEWEST and (is_chance or sum(usual.values()) > right + _FAR_BETTER * len(truth))

    def _decided(self) -> list[list[np.ndarray]]:
        """One float for each sample is a probability of yes, or if it leaves 0 to 1, its logit."""
        if not self.answers[0] or self.answers[0][0].dtype.kind != "f":
            return list(self.answers)
        threshold = 0.5 if 0 <= np.min(self.answers[0]) <= np.max(self.answers[0]) <= 1 else 0
        return [[y > threshold for y in side] for side in self.answers]

    def _score(self, side: int, answers: list[np.ndarray], rows: np.ndarray) -> float:
        kept = [self.kept[side][n] for n in rows] if self.kept[side] else []
        labels = [self.labels[n] for n in rows] if self.labels else []
        if self.task.function:
            return _users_score(self.task.function, kept, labels)
        if self.task.metric == "perplexity":
            total, tokens = np.sum(kept, 0)
            return float(np.exp(total / tokens))
        truth = _flat(labels)
        if self.task.metric == "mse":
            return float(np.square(_flat(kept) - truth)[~np.isnan(truth)].mean())
        counts = truth != _IGNORED
        if self.task.metric == "top5":
            best = np.argpartition(np.nan_to_num(np.array(kept)), -5)[:, -5:]
            return float((best == truth[:, None]).any(1)[counts].mean())
        given = _flat(kept or [answers[n] for n in rows])[counts]
        if self.task.metric == "accuracy":
            return float((given == truth[counts]).mean())
        from sklearn import metrics  # slow to import

        with warnings.catch_warnings(action="ignore"):  # of few samples among many classes
            if self.task.metric == "auc":
                return float(metrics.roc_auc_score(truth[counts], np.nan_to_num(given)))
            average = "binary" if self.task.classes == 2 else "macro"
            return float(metrics.f1_score(truth[counts], given, average=average))


def _flat(rows: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(rows, axis=None).astype(np.float64)


def _surprise(batch: Batch, logits: np.ndarray) -> list[tuple[float, int]]:
    """For each row, the summed negative log-likelihood of its next tokens, and their number."""
    ids = _token_ids(batch, logits)
    assert ids is not None
    masks = (x for name, x in batch.items() if "mask" in name and x.shape == ids.shape)
    real = next(masks, np.ones_like(ids)) != 0
    found = []
    for row, tokens, counted in zip(logits[:, :-1], ids[:, 1:], real[:, :-1] & real[:, 1:], strict=True):
        surprise = torch.logsumexp(torch.from_numpy(row), 1).numpy() - row[np.arange(len(tokens)), tokens]
        found.append((float(surprise[counted].sum(dtype=np.float64)), int(counted.sum())))
    return found


def _users_score(function: Callable[..., Any], rows: list[Batch], labels: list[np.ndarray]) -> float:
    """It gets the outputs, and then the labels if it takes them; scikit-learn's order is followed too."""

    def stacked(arrays: list[np.ndarray]) -> Any:
        return np.stack(arrays) if len({np.shape(x) for x in arrays}) == 1 else arrays

    outputs = {name: stacked([row[name] for row in rows]) for name in rows[0]}
    arguments = [next(iter(outputs.values())) if len(outputs) == 1 else outputs]
    remedy = "It takes the outputs (a dict, if there are several) and the labels, and returns one number."
    with explained("--metric fails", remedy + ("" if labels else " The data has no labels.")):
        parameters = list(inspect.signature(function).parameters.values())
        if parameters[1:] and (labels or parameters[1].default is inspect.Parameter.empty):
            arguments.insert(parameters[0].name not in _LABELS_FIRST, stacked(labels) if labels else None)
        return float(function(*arguments))
