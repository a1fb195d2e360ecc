"""What the data's labels say: which output they belong to, and by which metric they score it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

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
from nnexport.results.records import Purpose, Settings
from nnexport.tasks import METRICS, TASKS
from nnexport.tasks.classify import Classify
from nnexport.tasks.items import ItemOutputs
from nnexport.tasks.multilabel import Multilabel
from nnexport.tasks.regress import Regress
from nnexport.tasks.scoring import Scoring, users_scorer
from nnexport.tasks.segment import Segment
from nnexport.tasks.task import OutputFacts, Scorer, Task

_MANY = 1 << 30  # classes, of an output that does not tell
_NEEDS = {
    "classes": "an output with a score for each of the labels' classes",
    "yes or no": "a 0 or 1 for each value of an output",
    "numbers": "an output with a value for each label",
    "text": "labels that are text",
}


class GivenLabels:
    """`first` is the original's first item, and `names` are those that the model gives its classes."""

    def __init__(self, samples: Samples, first: ItemOutputs, names: Sequence[str] | None) -> None:
        self.samples, self.first, self.names = samples, first, names
        self.written = not samples.synthetic and bool(written_labels(samples))
        self.found = (
            None if samples.synthetic else as_written(samples) if self.written else stored_labels(samples)
        )

    def purpose(
        self, outputs: Mapping[str, OutputFacts], settings: Settings, make: Callable[[Purpose], Task]
    ) -> list[Purpose]:
        """Class labels say that the first output which they fit scores their classes."""
        asked, metric = settings.metric is not None or settings.max_loss is not None, settings.metric
        if not self.found or metric == "off" or not (self._are_text or self._are_classes(_MANY)):
            return []
        for y in sorted(
            outputs.values(), key=lambda y: y.classes == 1
        ):  # a classifier may have a second output
            kinds = [Segment if y.positions > 1 or metric == "miou" else Classify, Multilabel]
            for kind in (x for x in kinds if x.suits(y) and (metric in x.scorers or metric not in METRICS)):
                task = make(purpose := kind.reading([y], "the data has class labels for it"))
                # An embedding, too, has an axis that is long enough for the labels' numbers.
                is_head = (
                    y.ending in ("layer", "softmax", "log_softmax", "sigmoid", "integers") or y.classes == 1
                )
                if (asked or is_head or self._distinct == task.count) and self._of_kind(
                    task, _usual(task), strict=is_head and y.classes != 1
                ):
                    return [purpose]
        return []

    def scoring(
        self, tasks: Sequence[Task], settings: Settings, function: Callable[..., Any] | None
    ) -> Scoring | None:
        """Without a flag, only labels that fit give a score. `tasks` are those that could be scored."""
        metric = settings.metric
        if metric == "off":
            return None
        if self.samples.synthetic and (metric or settings.max_loss is not None):
            raise _lacking("needs real samples. Give --data")
        if function:
            classified = ((x, self._of_kind(x, _usual(x))) for x in tasks if isinstance(x, Classify))
            task, labels = next(((x, y) for x, y in classified if y), (tasks[0], self.found))
            return Scoring(task, str(metric), users_scorer(function), labels, is_users=True)
        for task, name, scorer in self._scorers(tasks, metric):
            if scorer.labels is None:
                return Scoring(task, name, scorer, None)
            if labels := self._of_kind(task, scorer):
                return Scoring(task, name, scorer, labels)
        if not metric:
            if self.found and (self.written or any(task.scorers for task in tasks[:1])):
                self.samples.notes.append(
                    "The labels were not used: they fit no output's answers. Classes count from 0."
                )
            return None
        owner = next(task for task in TASKS.values() if metric in task.scorers)
        if (kind := owner.scorers[metric].labels) is None:
            raise InputError(f"--metric {metric} needs a model that scores the next token at each position.")
        if not self.found:
            remedy = "Add subfolders, a `label` column (or --label NAME) or a `labels` array"
            raise _lacking(f"needs labels. {remedy}; for a language model, --metric perplexity")
        needs = _NEEDS[kind] if owner in (Classify, Regress) else f"{_NEEDS[kind]}, with --task {owner.name}"
        raise _lacking(f"needs {needs}. Or give --metric FILE.py:NAME")

    def _scorers(self, tasks: Sequence[Task], metric: str | None) -> Iterator[tuple[Task, str, Scorer]]:
        for task in tasks:
            for name, scorer in task.scorers.items():
                if name == metric or (not metric and scorer.labels):
                    yield task, name, scorer

    def _of_kind(self, task: Task, scorer: Scorer, strict: bool = True) -> SampleLabels | None:
        """The labels as the scorer needs them, if they fit. With `strict`, an unknown class is an error."""
        if not (labels := self.found) or scorer.labels == "text":
            return labels if self.written else None
        is_wide = scorer.labels == "classes" and labels[0].shape[1:] == (task.count,)
        if is_wide and all(map(_is_one_hot, labels.arrays)):
            arrays: list[Array] = [np.asarray(array[...]).argmax(1) for array in labels.arrays]
            labels = SampleLabels(self.samples, arrays, note=labels.note)
        item = self.first.labelled(labels[0][0])
        if np.squeeze(item.label).shape != task.for_labels(item).squeeze().shape:
            return None
        count = task.count or _MANY if scorer.labels == "classes" else 2
        if scorer.labels != "numbers" and self.written and not has_lists(self.samples):
            is_plain = self._are_classes(count) or (self._are_text and self._distinct <= count)
            return numbered(self.samples, count, self.names) if is_plain or (strict and count > 2) else None
        if scorer.labels == "numbers":
            return None if self._are_text else labels
        return labels if labels is not self.found or self._are_classes(count, task.ignored) else None

    @cached_property
    def _values(self) -> np.ndarray:
        """The distinct ones."""
        arrays = self.found.arrays if self.found else []
        return np.unique(np.concatenate([np.unique(np.asarray(array[...])) for array in arrays]))

    @property
    def _are_text(self) -> bool:
        return self._values.dtype.kind in "OU"

    @property
    def _distinct(self) -> int:
        return len(self._values) if self._are_text else int(self._values.max()) + 1

    def _are_classes(self, count: int, ignored: Sequence[int] = Classify.ignored) -> bool:
        values = self._values if self._are_text else self._values[~np.isin(self._values, ignored)]
        return not self._are_text and bool(((values == values // 1) & (values >= 0) & (values < count)).all())


def _usual(task: Task) -> Scorer:
    return next(iter(task.scorers.values()))


def _is_one_hot(array: Array) -> bool:
    values = np.asarray(array[...]) if array.ndim == 2 and array.shape[1] > 1 else np.zeros((1, 1))
    return bool(np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all())


def _lacking(what: str) -> InputError:
    return InputError(f"The task's score, which --max-loss and --metric ask for, {what}.")
