"""Boxes with labels, from the queries of one of transformers' detectors, as its pipeline gives them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnexport.compare.readings import Reading
from nnexport.compare.scores import YesOrNo
from nnexport.errors import InputError
from nnexport.results.records import Purpose
from nnexport.tasks.items import ItemOutputs
from nnexport.tasks.shares import Counts, matched
from nnexport.tasks.task import Answer, OutputFacts, Pretrained, Task
from nnexport.tensors import Batch

_SURE, _SAME_BOX = 0.5, 0.5  # the pipeline's threshold on the score; an IoU
_MOST = 100  # that the processors keep of a detector with a sigmoid, unless that is its number of queries
_BOXES, _SCORES = "the matched boxes", "the matched boxes' scores"


class Detections(NamedTuple):
    boxes: np.ndarray  # left, top, right and bottom
    scores: np.ndarray
    labels: np.ndarray


def same_boxes(before: Detections, after: Detections) -> Counts:
    """The surest box first takes the one of its label that overlaps it most."""
    a, b = before.boxes[:, None], after.boxes[None]
    inner = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(-1)
    union = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - inner
    overlap = np.where((a == b).all(-1), 1, inner / union.clip(1e-30)) * (
        before.labels[:, None] == after.labels
    )
    both = 0
    for row in np.argsort(-before.scores) if overlap.size else ():
        if overlap[row].max() >= _SAME_BOX:
            both, overlap[:, overlap[row].argmax()] = both + 1, 0
    return matched(len(before.boxes), len(after.boxes), both)


def described_boxes(labels: Sequence[object], scores: Sequence[float]) -> str:
    return ", ".join(f"{label} ({score:.2f})" for label, score in zip(labels, scores, strict=True))


class Detect(Task):
    name, reads, derives = "detect", 2, True
    metric, phrase = "f1", "F1 of the boxes {} on"

    @classmethod
    def of_model(cls, model: Pretrained, outputs: Mapping[str, OutputFacts]) -> Purpose | None:
        """With a class for no object, a softmax follows. Without one, each label has a sigmoid."""
        if not (found := cls.of_head(model, ["OBJECT_DETECTION"], outputs, "logits", "pred_boxes")):
            return None
        has_nothing = outputs["logits"].sizes[-1] == len(model.config.get("id2label", "ab")) + 1
        return found.model_copy(update={"activation": "Softmax" if has_nothing else "Sigmoid"})

    @classmethod
    def of_outputs(cls, outputs: Sequence[OutputFacts], reason: str) -> list[Purpose]:
        raise InputError(
            "--task detect is for transformers' detectors. For another, give --task FILE.py:NAME, a function "
            "that returns a dict with boxes, scores and labels."
        )

    def readings(self, name: str) -> list[Reading]:
        return [YesOrNo(None, probabilities=True)] if name == _SCORES else []

    def derived(self, original: ItemOutputs, ours: ItemOutputs) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Each box that one side gives, or its best if it gives none, beside the other side's nearest query.

        A box is measured from its own centre, in halves of its own sides.
        """
        sides, boxes, scores = [self._queries(item.outputs) for item in (original, ours)], [], []
        for own, ((corners, table), (others, other_table)) in enumerate((sides, sides[::-1])):
            queries, labels = self._kept(table, at_least=1)
            centres = np.tile(corners[queries, :2] + corners[queries, 2:], 2)[:, None] / 2
            halves = np.tile(corners[queries, 2:] - corners[queries, :2], 2).clip(1e-3)[:, None] / 2
            mine, theirs = (corners[queries, None] - centres) / halves, (others - centres) / halves
            gaps = table[queries, labels, None] - other_table[:, labels].T
            nearest = (np.square(theirs - mine).mean(-1) + np.square(gaps)).argmin(1)
            order = slice(None, None, -1 if own else 1)
            boxes.append(np.stack([mine[:, 0], theirs[np.arange(len(queries)), nearest]])[order])
            scores.append(np.stack([table[queries, labels], other_table[nearest, labels]])[order])
        return {_BOXES: tuple(np.concatenate(boxes, 1)), _SCORES: tuple(np.concatenate(scores, 1))}

    def probes(self, outputs: Batch, noise: Batch) -> Batch:
        logits, boxes = self.purpose.outputs
        weights = {name: np.zeros_like(outputs[name]) for name in (logits, boxes)}
        for row in range(len(outputs[logits])):
            table = self._queries({name: outputs[name][row] for name in weights})[1]
            queries, labels = self._kept(table, at_least=1)
            share = (len(queries) * len(outputs[logits])) ** -0.5
            halves = np.tile(outputs[boxes][row, queries, 2:], 2).clip(1e-3) / 2
            weights[boxes][row, queries] = noise[boxes][row, queries] * share / (2 * halves)
            weights[logits][row, queries, labels] = noise[logits][row, queries, labels] * share
            weights[logits][row, queries, labels] *= 1 - table[queries, labels]
        return weights

    def answer(self, item: ItemOutputs) -> Answer:
        """`boxes` are in whole pixels of the picture, or of the input where the picture is not known."""
        found = self._found(item)
        pixels = next((x.shape[-2:] for x in item.inputs.values() if x.ndim == 3), (1, 1))
        height, width = item.picture_size() if item.picture_size else pixels
        boxes = (found.boxes * np.array([width, height] * 2, np.float32)).astype(int)
        labels = [self.label(number) for number in found.labels.tolist()]
        return {"boxes": boxes, "scores": found.scores.tolist(), "labels": labels}

    def described(self, item: ItemOutputs) -> str:
        answer = self.answer(item)
        return described_boxes(answer["labels"], answer["scores"])

    def compared(self, original: ItemOutputs, ours: ItemOutputs) -> Counts:
        return same_boxes(self._found(original), self._found(ours))

    def _found(self, item: ItemOutputs) -> Detections:
        corners, table = self._queries(item.outputs)
        queries, labels = self._kept(table)
        return Detections(corners[queries], table[queries, labels], labels)

    def _queries(self, outputs: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Each query's corners, as shares of the picture, and its probability of each label."""
        logits, boxes = (outputs[name] for name in self.purpose.outputs)
        table = self.activation("Softmax")(logits.astype(np.float64))
        corners = np.concatenate([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], 1)
        return corners, table[:, :-1] if self.purpose.activation == "Softmax" else table

    def _kept(self, table: np.ndarray, at_least: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Queries and their labels: in the queries' order after a softmax, and else the surest first."""
        most = (
            len(table) if "use_focal_loss" in self.config or self.purpose.activation == "Softmax" else _MOST
        )
        best = np.argsort(-table, None, kind="stable")[: np.clip((table > _SURE).sum(), at_least, most)]
        return np.divmod(np.sort(best) if self.purpose.activation == "Softmax" else best, table.shape[1])
