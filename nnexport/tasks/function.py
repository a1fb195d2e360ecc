"""The user's own function from one item's outputs to its answer."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from nnexport.compare.readings import Reading, as_numbers
from nnexport.errors import InputError
from nnexport.loading.messages import explained
from nnexport.tasks.classify import overlaps
from nnexport.tasks.detect import Detections, described_boxes, same_boxes
from nnexport.tasks.items import ItemOutputs
from nnexport.tasks.shares import Counts, words_that_stay
from nnexport.tasks.task import Answer, Task
from nnexport.tensors import Dims

ITEMS_TO_TRY = 16
_CLOSE = 0.1  # of the standard deviation of the original's answer
_RETURNS = "an array, a label, a string, or a dict with boxes, scores and labels"
_AGREEMENTS = {
    "f1": "F1 of the boxes {} on",
    "words": "{} of the words stay, in",
    "same_label": "same answer for {} of",
    "same_values": "{} of the answers' values are the same, in",
    "miou": "mean IoU {} on",
    "close_values": "{} of the answers' values stay within a tenth of their spread, in",
}


class Function(Task):
    name, derives, metric = "function", True, "same_label"
    function: Callable[[dict[str, np.ndarray]], Any]

    def readings(self, name: str) -> list[Reading]:
        return [] if name in self.purpose.outputs else as_numbers()

    def derived(self, original: ItemOutputs, ours: ItemOutputs) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        before, after = self._result(original), self._result(ours)
        return {"the answer": (before, np.asarray(after))} if isinstance(before, np.ndarray) else {}

    def derived_dims(self, shape: tuple[int, ...]) -> Dims:
        """An axis is fixed if the first items, which are tried before the long work, all had its size."""
        if len(self._shapes) < ITEMS_TO_TRY:
            self._shapes.append(shape)
        return tuple(
            size if all(x[n:][:1] == (size,) for x in self._shapes) else "" for n, size in enumerate(shape)
        )

    @cached_property
    def _shapes(self) -> list[tuple[int, ...]]:
        return []

    def answer(self, item: ItemOutputs) -> Answer:
        found = self._result(item)
        return {"answer": found[()] if isinstance(found, np.ndarray) else found}

    def described(self, item: ItemOutputs) -> str:
        if isinstance(found := self._result(item), dict):
            return described_boxes(found["labels"], found["scores"])
        return (
            np.array2string(found, precision=3, threshold=16) if isinstance(found, np.ndarray) else str(found)
        )

    def compared(self, original: ItemOutputs, ours: ItemOutputs) -> Counts:
        metric, counts = _compared(self._result(original), self._result(ours))
        if self.metric == "same_label":  # a text of one word looks like a label
            self.metric = metric
        self.phrase = _AGREEMENTS[self.metric]
        return counts

    def _result(self, item: ItemOutputs) -> Any:
        """A label, a string, a dict of boxes, or an array."""
        if self.name not in item.found:
            remedy = (
                f"It is given a dict of one item's outputs, without the batch axis, and returns {_RETURNS}."
            )
            with explained("--task fails", remedy):
                item.found[self.name] = _checked(
                    self.function({x: y.copy() for x, y in item.outputs.items()})
                )
        return item.found[self.name]


def _checked(found: Any) -> Any:
    if isinstance(found, Mapping) and set(Detections._fields) <= found.keys():
        _detections(found)
        return dict(found)
    if isinstance(found, str):
        return found
    if (array := np.asarray(found)).dtype.kind not in "biufU":
        raise InputError(f"--task returns a {type(found).__name__}. It has to return {_RETURNS}.")
    if array.dtype.kind == "U":
        return array.tolist()
    return array if array.ndim or array.dtype.kind == "f" else array.item()


def _detections(found: Mapping[str, Any]) -> Detections:
    boxes = np.asarray(found["boxes"], float).reshape(-1, 4)
    return Detections(boxes, *(np.asarray(found[name]).reshape(len(boxes)) for name in ("scores", "labels")))


def _compared(before: Any, after: Any) -> tuple[str, Counts]:
    if isinstance(before, dict) and isinstance(after, dict):
        return "f1", same_boxes(_detections(before), _detections(after))
    if (
        isinstance(before, str)
        and isinstance(after, str)
        and max(len(x.split()) for x in (before, after)) > 1
    ):
        return "words", words_that_stay(before, after)
    if not (isinstance(before, np.ndarray) and isinstance(after, np.ndarray)):
        return "same_label", {
            None: (np.array_equal(np.asarray(before, object), np.asarray(after, object)), 1)
        }
    metric = "close_values" if before.dtype.kind == "f" else "miou" if before.ndim > 1 else "same_values"
    if before.shape != after.shape:
        return metric, {None: (0, max(before.size, after.size))}
    if metric == "miou":
        return metric, overlaps(before.ravel(), after.ravel())
    finite = before[np.isfinite(before)]
    spread = (finite.std() or np.abs(finite).max()) if metric == "close_values" and finite.size else 0
    return metric, {None: (np.isclose(after, before, 0, _CLOSE * spread, equal_nan=True).sum(), before.size)}
