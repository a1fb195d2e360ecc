"""The task's score against labels: that of the original and that of the result, on the same items."""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nnexport.compare.metrics import finite
from nnexport.loading.messages import explained
from nnexport.results.records import TaskScore
from nnexport.tasks.classify import Classify
from nnexport.tasks.items import ItemOutputs
from nnexport.tasks.task import Scorer, Task
from nnexport.tensors import Batch

_RESAMPLES = 200
_FEWEST, _FAR_BETTER = 20, 0.25  # answers; a share of them
_LABELS_FIRST = ("y_true", "labels", "label", "targets", "target", "references")


@dataclass(frozen=True)
class Scoring:
    task: Task
    metric: str
    scorer: Scorer
    labels: Any  # the samples' `SampleLabels`, if the metric has any
    is_users: bool = False  # the user's function, which gets the outputs with their padding

    def label(self, sample: int, row: int) -> Any:
        if not self.labels:
            return None
        return (self.labels.verbatim(sample) if self.scorer.labels == "text" else self.labels[sample])[row]


class ScoringTally:
    """Keeps of each item only what the metric needs."""

    def __init__(self, scoring: Scoring) -> None:
        self.scoring, self.rows = scoring, (list[Any](), list[Any]())
        self.answers = self.changed = 0
        self.confusion = Counter[tuple[int, int]]()  # of the original's class and the true one

    def add(self, original: ItemOutputs, ours: ItemOutputs, label: Any) -> None:
        task, scorer = self.scoring.task, self.scoring.scorer
        for rows, item in zip(self.rows, (original, ours), strict=True):
            rows.append(
                scorer.row(
                    task, replace(item, label=label) if self.scoring.is_users else item.labelled(label)
                )
            )
        if isinstance(task, Classify) and scorer.labels != "text":
            before, after = task.decided(original), task.decided(ours)
            self.answers, self.changed = (
                self.answers + before.size,
                self.changed + int((before != after).sum()),
            )
            if scorer.labels == "classes":
                truth, given = task.against_labels(original.labelled(label))
                pairs, counts = np.unique((given << 32) + truth, return_counts=True)
                self.confusion.update(
                    {divmod(int(x), 1 << 32): int(n) for x, n in zip(pairs, counts, strict=True)}
                )

    def record(self, interval: bool = True) -> TaskScore:
        """The interval is that of the loss, from resampling the items (a paired bootstrap)."""
        scorer, count = self.scoring.scorer, len(self.rows[0])
        before, after = map(scorer.score, self.rows)
        scale = 1 if scorer.kind == "loss" or (self.scoring.is_users and not 0 <= before <= 1) else 100

        def loss(a: float, b: float) -> float:
            if scorer.kind == "loss":
                return 100 * (b - a) / max(a, sys.float_info.min)
            return scale * (b - a if scorer.kind == "rate" else a - b)

        low = high = found = loss(before, after)
        if interval:
            draws = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count)).tolist()
            losses = [loss(*(scorer.score([rows[n] for n in draw]) for rows in self.rows)) for draw in draws]
            # Resampling cannot show an answer that changes more rarely than these samples reveal.
            unseen = 0 if scale == 1 else 300 / max(self.answers, count)
            low, high = np.nanquantile([found, *losses], [0.025, 0.975]).tolist()
            low, high = min(low, found - unseen), max(high, found + unseen)
        return TaskScore(
            metric=self.scoring.metric,
            reference=finite(scale * before),
            result=finite(scale * after),
            samples=count,
            loss=finite(found),
            low=finite(low),
            high=finite(high),
            answers=self.answers,
            changed=self.changed if self.answers else None,
            mismatched=_are_mismatched(self.confusion),
        )


def _are_mismatched(confusion: Counter[tuple[int, int]]) -> bool:
    """The original is no better than chance, or far better with the classes in another order."""
    truths, total = Counter[int](), confusion.total()
    for (_, truth), count in confusion.items():
        truths[truth] += count
    usual = {
        answer: count - 1 for (answer, _), count in reversed(confusion.most_common())
    }  # one is no evidence
    right = sum(count for (answer, truth), count in confusion.items() if answer == truth)
    is_chance = right <= max(truths.values(), default=0) and 2 * right <= total
    return total >= _FEWEST and (is_chance or sum(usual.values()) > right + _FAR_BETTER * total)


def users_scorer(function: Callable[..., Any]) -> Scorer:
    """It gets the outputs, and then the labels if it takes them; scikit-learn's order is followed too."""

    def stacked(arrays: Sequence[np.ndarray]) -> Any:
        return np.stack(arrays) if len({np.shape(x) for x in arrays}) == 1 else list(arrays)

    def score(rows: Sequence[tuple[Batch, Any]]) -> float:
        outputs = {name: stacked([row[name] for row, _ in rows]) for name in rows[0][0]}
        labels = None if rows[0][1] is None else stacked([label for _, label in rows])
        arguments = [next(iter(outputs.values())) if len(outputs) == 1 else outputs]
        remedy = "It takes the outputs (a dict, if there are several) and the labels, and returns one number."
        with explained("--metric fails", remedy + " The data has no labels." * (labels is None)):
            parameters = list(inspect.signature(function).parameters.values())
            if parameters[1:] and (labels is not None or parameters[1].default is inspect.Parameter.empty):
                arguments.insert(parameters[0].name not in _LABELS_FIRST, labels)
            return float(function(*arguments))

    return Scorer(None, lambda _, item: (item.padded, item.label), score)
