"""Cut a batch into items, as `predict` and the verdict both show them to a task."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nnexport.tensors import BATCH, Batch, Dims

IDS, MASK = "input_ids", "attention_mask"  # as transformers' tokenizers name them


@dataclass
class ItemOutputs:
    """One item's arrays, without the batch axis and without padding."""

    outputs: Batch
    inputs: Batch = field(default_factory=dict)
    source: Any = None  # the text that the model's own tokenizer prepared, or a window of it
    picture_size: Callable[[], tuple[int, int]] | None = None  # before the model's own processor resized it
    label: Any = None
    shared: list[str] = field(default_factory=list)  # outputs that belong to the whole batch
    kept: np.ndarray | None = None  # which positions of the outputs are no padding
    found: dict[str, Any] = field(default_factory=dict)  # what tasks have worked out of it
    padded: Batch = field(default_factory=dict)  # the outputs with their padding

    def labelled(self, label: Any) -> "ItemOutputs":
        """A label for each position loses its padding too."""
        has_positions = (
            self.kept is not None and isinstance(label, np.ndarray) and label.shape[:1] == self.kept.shape
        )
        return replace(self, label=label[self.kept] if has_positions else label)


def split_batch(
    inputs: Batch, outputs: Batch, shapes: Mapping[str, Dims], rows: int, padded: Mapping[str, Any] = {}
) -> Iterator[ItemOutputs]:
    """`padded` marks the padding of some outputs, ready to broadcast. For the others, the mask does."""
    mask = inputs[MASK] != 0 if len(shapes.get(MASK, ())) == 2 and MASK in inputs else None
    is_fixed = not any(BATCH in shapes.get(name, ()) for name in inputs)
    for row in range(rows):
        item = ItemOutputs({})
        for name, whole in (*inputs.items(), *outputs.items()):
            dims = shapes.get(name, ())
            axis = _batch_axis(whole, dims, rows, is_fixed)
            y, dims = (
                (whole, dims) if axis is None else (whole.take(row, axis), dims[:axis] + dims[axis + 1 :])
            )
            kept = None
            if axis is not None and padded.get(name) is not None:
                hidden = np.broadcast_to(padded[name], whole.shape).take(row, axis)
                kept = ~hidden.reshape(len(hidden), -1).all(1) if hidden.size else None
            elif mask is not None and dims[:1] == shapes[MASK][1:] and len(mask) == rows:
                kept = mask[row] if isinstance(dims[0], str) or y.ndim > 1 or name in inputs else None
            (item.outputs if name in outputs else item.inputs)[name] = y if kept is None else y[kept]
            if name in outputs:
                item.shared += [name] * (axis is None and rows > 1)
                item.padded |= {} if name in item.shared else {name: y}
                item.kept = kept if item.kept is None else item.kept
        yield item


def _batch_axis(y: np.ndarray, dims: Dims, rows: int, is_fixed: bool) -> int | None:
    """Where the batch's size is fixed, a dynamic axis is another one, such as that of the boxes found."""
    if BATCH in dims:
        return dims.index(BATCH)
    return 0 if y.shape[:1] == (rows,) and not (is_fixed and dims and isinstance(dims[0], str)) else None
