"""Any number of labels for each item, each a yes or no of its own."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from nnexport.compare.readings import Reading, Spread
from nnexport.compare.scores import YesOrNo
from nnexport.loading.raw.processors import ACTIVATIONS
from nnexport.results.records import Purpose
from nnexport.tasks.classify import OF_ITEMS, auc
from nnexport.tasks.items import ItemOutputs
from nnexport.tasks.shares import Counts, matched
from nnexport.tasks.task import Answer, OutputFacts, Pretrained, Scorer, Task, same


def _f1(before: np.ndarray, after: np.ndarray) -> Counts:
    return matched(before.sum(), after.sum(), (before & after).sum())


class Multilabel(Task):
    name, takes = "multilabel", "one score for each label"
    metric, phrase = "f1", "F1 of the labels {} on"
    scorers: ClassVar[Mapping[str, Scorer]] = {
        "f1": Scorer("yes or no", lambda task, item: _f1(np.ravel(item.label) == 1, task.decided(item))),
        "accuracy": Scorer("yes or no", lambda task, item: same(np.ravel(item.label), task.decided(item))),
        "auc": Scorer("yes or no", lambda task, item: (np.ravel(item.label), task.scores(item)), auc),
    }

    @classmethod
    def suits(cls, output: OutputFacts) -> bool:
        return output.is_float and not output.positions and output.ending != "one_sign"

    @classmethod
    def is_likely(cls, output: OutputFacts) -> bool:
        return output.ending in ("sigmoid", "probability") and cls.suits(output)

    @classmethod
    def of_model(cls, model: Pretrained, outputs: Mapping[str, OutputFacts]) -> Purpose | None:
        is_multi = model.config.get("problem_type") == "multi_label_classification"
        return cls.of_head(model, OF_ITEMS * is_multi, outputs, "logits")

    def readings(self, name: str) -> list[Reading]:
        return [
            Spread(),
            YesOrNo(self.purpose.axis if isinstance(self.classes, int) else None, self.gives_probabilities),
        ]

    def answer(self, item: ItemOutputs) -> Answer:
        """The labels whose probability is over one half, the likeliest first."""
        scores = self.scores(item)
        order = np.argsort(-scores, kind="stable")[: self.decided(item).sum()]
        return {"labels": [self.label(n) for n in order.tolist()], "scores": scores[order].tolist()}

    def described(self, item: ItemOutputs) -> str:
        return ", ".join(map(str, self.answer(item)["labels"]))

    def compared(self, original: ItemOutputs, ours: ItemOutputs) -> Counts:
        return _f1(self.decided(original), self.decided(ours))

    def scores(self, item: ItemOutputs) -> np.ndarray:
        y = item.outputs[self.output].astype(np.float64).ravel()
        return y if self.gives_probabilities else ACTIVATIONS["Sigmoid"](y)

    def decided(self, item: ItemOutputs) -> np.ndarray:
        return self.scores(item) > 0.5
