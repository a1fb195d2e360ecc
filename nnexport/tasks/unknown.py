"""Outputs that have no task. They give no answer, and nothing in them may be taken for unread."""

from nnexport.compare.parts import FEW_CHANNELS
from nnexport.compare.readings import Reading, as_numbers
from nnexport.compare.scores import BestTwo, Differences, Divergence, YesOrNo
from nnexport.tasks.task import Task


class Features(Task):
    """Known to be no scores, such as the hidden states that a model of transformers returns too."""

    name = "features"

    def readings(self, name: str) -> list[Reading]:
        return as_numbers(self.is_bounded)


class Unknown(Features):
    """Every reading has to hold: as numbers, as the scores of classes, and as a yes or no."""

    name = "unknown"

    def readings(self, name: str) -> list[Reading]:
        readings, axis, classes = super().readings(name), self.purpose.axis, self.classes
        if axis is not None and classes != 1:
            readings += [kind(axis, self.has_softmax) for kind in (Differences, BestTwo, Divergence)]
        if isinstance(classes, int) and classes <= FEW_CHANNELS:
            readings.append(YesOrNo(axis, self.gives_probabilities))
        return readings
