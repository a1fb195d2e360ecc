"""A class for each pixel, or for each position of another kind."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from nnexport.results.records import Purpose
from nnexport.tasks.classify import Classify, overlaps
from nnexport.tasks.items import ItemOutputs
from nnexport.tasks.shares import Counts
from nnexport.tasks.task import Answer, OutputFacts, Pretrained, Scorer

_VOID = 255  # in most data sets, the label of a pixel that does not count


class Segment(Classify):
    name, takes = "segment", "class scores for each pixel"
    metric, phrase = "miou", "mean IoU {} on"
    scorers: ClassVar[Mapping[str, Scorer]] = {
        "miou": Scorer("classes", lambda task, item: overlaps(*task.against_labels(item))),
        **{name: Classify.scorers[name] for name in ("accuracy", "f1", "auc")},
    }
    ignored = (*Classify.ignored, _VOID)

    @classmethod
    def suits(cls, output: OutputFacts) -> bool:
        return (output := output.with_fixed_classes()).has_decisions and output.positions > 0

    @classmethod
    def is_likely(cls, output: OutputFacts) -> bool:
        return output.is_float and output.positions > 1 and cls.suits(output)

    @classmethod
    def reading(cls, outputs: Sequence[OutputFacts], reason: str) -> Purpose:
        return super().reading([y.with_fixed_classes() for y in outputs], reason)

    @classmethod
    def of_model(cls, model: Pretrained, outputs: Mapping[str, OutputFacts]) -> Purpose | None:
        found = cls.of_head(model, ["SEMANTIC_SEGMENTATION"], outputs, "logits")
        return found and found.model_copy(update={"axis": 1})

    def answer(self, item: ItemOutputs) -> Answer:
        """A picture that the model's own processor resized gets a mask of its own size."""
        return {"mask": self._mask(item, item.picture_size() if item.picture_size else None)}

    def described(self, item: ItemOutputs) -> str:
        areas = zip(*np.unique(self.decided(item), return_counts=True), strict=True)
        return ", ".join(f"{self.label(int(number))}: {area:,} pixels" for number, area in areas)

    def compared(self, original: ItemOutputs, ours: ItemOutputs) -> Counts:
        return overlaps(self.decided(original).ravel(), self.decided(ours).ravel())

    def for_labels(self, item: ItemOutputs) -> np.ndarray:
        """A model may give its scores at a lower resolution than the labels have."""
        return self._mask(item, np.squeeze(item.label).shape)

    def _mask(self, item: ItemOutputs, size: tuple[int, ...] | None) -> np.ndarray:
        scores = self.classes_last(item)
        if size is None or size == scores.shape[:-1] or len(size) != 2 or scores.shape[2:] != (self.classes,):
            return self.decided(item)
        if self.classes == 1:
            return self.winners(_resized(scores[..., 0], size)[..., None])
        best, mask = np.full(size, -np.inf, np.float32), np.zeros(size, int)
        for number in range(scores.shape[-1]):  # all classes at a photograph's size would take gigabytes
            plane = _resized(scores[..., number], size)
            mask[plane > best] = number
            np.maximum(best, plane, out=best)
        return mask


def _resized(plane: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Bilinear, without aligning the corners, as transformers' processors resize scores."""
    for length in size:
        places = ((np.arange(length) + 0.5) * len(plane) / length - 0.5).clip(0, len(plane) - 1)
        below = places.astype(int)
        above, share = np.minimum(below + 1, len(plane) - 1), (places - below).astype(np.float32)[:, None]
        plane = (plane[below] * (1 - share) + plane[above] * share).T
    return plane
