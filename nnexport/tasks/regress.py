"""Numbers that are the answer as they stand."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from nnexport.compare.readings import Reading, as_numbers
from nnexport.loading.raw.processors import cross_encoder_activation
from nnexport.results.records import Purpose
from nnexport.tasks.classify import OF_ITEMS
from nnexport.tasks.items import ItemOutputs
from nnexport.tasks.shares import Counts
from nnexport.tasks.task import OutputFacts, Pretrained, Scorer, Task


def _squared_error(task: Task, item: ItemOutputs) -> Counts:
    known = ~np.isnan(truth := np.ravel(item.label).astype(float))
    return {None: (np.square(item.outputs[task.output].ravel() - truth)[known].sum(), known.sum())}


MSE = Scorer("numbers", _squared_error, kind="loss")


class Regress(Task):
    name, takes = "regress", "an output of floats"
    scorers: ClassVar[Mapping[str, Scorer]] = {"mse": MSE}

    @classmethod
    def is_likely(cls, output: OutputFacts) -> bool:
        return output.is_float

    @classmethod
    def of_model(cls, model: Pretrained, outputs: Mapping[str, OutputFacts]) -> Purpose | None:
        is_regression = model.config.get("problem_type") == "regression"
        is_regression &= not cross_encoder_activation(model.config, model.own.sentence_settings)
        return cls.of_head(model, OF_ITEMS * is_regression, outputs, "logits") or cls.of_head(
            model, ["DEPTH_ESTIMATION"], outputs, "predicted_depth"
        )

    @classmethod
    def of_outputs(cls, outputs: Sequence[OutputFacts], reason: str) -> list[Purpose]:
        """It holds for every output of floats."""
        return [cls.reading([y], reason) for y in cls.chosen(outputs, max(sum(map(cls.suits, outputs)), 1))]

    def readings(self, name: str) -> list[Reading]:
        return as_numbers(columns=len(self.shapes.get(name, ())) == 2)
