"""A score by which items are put in order: one for each item, or one for each entry of an item's list."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np

from nnexport.compare.readings import Reading, Spread
from nnexport.compare.scores import Differences
from nnexport.loading.raw.processors import cross_encoder_activation
from nnexport.results.records import Purpose
from nnexport.tasks.classify import OF_ITEMS, auc
from nnexport.tasks.items import ItemOutputs
from nnexport.tasks.regress import MSE
from nnexport.tasks.shares import Counts, Share, share_of
from nnexport.tasks.task import Answer, OutputFacts, Pretrained, Scorer, Task, same

Scores = Sequence[np.ndarray]  # for each item, the original's and ours


def _accuracy(task: "Rank", item: ItemOutputs) -> Counts:
    return same(np.ravel(item.label), item.outputs[task.output].ravel() > 0.5 * task.gives_probabilities)


class Rank(Task):
    name, takes = "rank", "one score for each item, or a list of scores"
    metric, phrase = "pair_order", "{} of the pairs keep their order, among"
    most_items = 4096
    scorers: ClassVar[Mapping[str, Scorer]] = {
        "auc": Scorer("yes or no", lambda task, x: (np.ravel(x.label), x.outputs[task.output].ravel()), auc),
        "accuracy": Scorer("yes or no", _accuracy),
        "mse": MSE,
    }

    @classmethod
    def suits(cls, output: OutputFacts) -> bool:
        return output.is_float and output.rank <= 1

    @classmethod
    def of_model(cls, model: Pretrained, outputs: Mapping[str, OutputFacts]) -> Purpose | None:
        """Both libraries put a sigmoid behind a single score, unless the configuration names another."""
        if not (found := cls.of_head(model, OF_ITEMS, outputs, "logits")) or outputs["logits"].rank:
            return None
        chosen = cross_encoder_activation(model.config, model.own.sentence_settings) or "Sigmoid"
        return found.model_copy(update={"activation": chosen.rpartition(".")[2]})

    def readings(self, name: str) -> list[Reading]:
        dims = self.shapes.get(name, ())
        lists = [n for n, size in enumerate(dims) if size != 1][1:]
        return [Spread(), *map(Differences, lists)]

    def answer(self, item: ItemOutputs) -> Answer:
        scores = item.outputs[self.output].astype(np.float64).squeeze()
        return {"score": self.activation("Identity")(scores).tolist()}

    def compared(self, original: ItemOutputs, ours: ItemOutputs) -> np.ndarray:
        return np.stack([item.outputs[self.output].ravel() for item in (original, ours)])

    def agreement(self, items: Scores) -> Share | None:
        if any(x.shape[1] > 1 for x in items):
            return share_of([{None: (kept.sum(), ordered.sum())} for kept, ordered in map(_pairs, items)])
        kept, ordered = (x.sum(1) for x in _pairs(np.concatenate(items, 1)))
        # Every pair counts for both of its items, so their mean varies four times as much as it seems to.
        return share_of([{None: (a / 2, b / 2)} for a, b in zip(kept, ordered, strict=True)], dependence=4)

    def changes(self, items: Scores, names: Callable[[int], str]) -> Iterator[tuple[int, str, str]]:
        """The items that moved furthest, or the lists whose order changed."""
        if any(x.shape[1] > 1 for x in items):
            orders = ([" ".join(map(str, np.argsort(-side))) for side in x] for x in items)
            return ((n, before, after) for n, (before, after) in enumerate(orders) if before != after)
        before, after = 1 + (-np.concatenate(items, 1)).argsort(1, kind="stable").argsort(1)
        moved = (n for n in np.argsort(-abs(before - after), kind="stable").tolist() if before[n] != after[n])
        return ((n, f"place {before[n]}", f"place {after[n]}") for n in moved)


def _pairs(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which pairs keep their order, and which have one in the original."""
    before, after = (np.sign(side[:, None] - side) for side in scores)
    return (before == after) & (before != 0), before != 0
