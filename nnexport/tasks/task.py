"""What every task says: how outputs become an answer, how two answers agree, and what the budget must see."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from nnexport.compare.readings import Reading
from nnexport.errors import InputError
from nnexport.loading.messages import listed, shown
from nnexport.loading.raw.processors import ACTIVATIONS, Processors
from nnexport.results.records import Ending, Purpose
from nnexport.tasks.items import ItemOutputs
from nnexport.tasks.shares import Counts, Share, mean_share, share_of
from nnexport.tensors import BATCH, Batch, Dims, TensorSpec

Answer = dict[str, Any]

_OBSTACLES = {
    "one_sign": " A score for yes must be a logit or a probability, and this output never changes its sign.",
    "reshaped": " A reshape hides which axis holds the classes. End the model in a log_softmax along it.",
}


class OutputFacts(NamedTuple):
    """What the graph says of an output."""

    name: str
    sizes: Dims  # of one item
    is_float: bool
    axis: int | None = None  # of the whole output, where its classes would be
    ending: Ending = "other"
    classes: int | str = 1  # the size of that axis

    @property
    def rank(self) -> int:
        """Of one item, without its axes of size 1."""
        return sum(size != 1 for size in self.sizes)

    def with_fixed_classes(self) -> "OutputFacts":
        """For a task whose classes cannot vary in number: a dynamic axis then counts positions."""
        return self._replace(axis=None, classes=1) if isinstance(self.classes, str) else self

    @property
    def has_decisions(self) -> bool:
        """It is known where its classes are, or if it has only one, where yes begins."""
        return self.ending != "reshaped" and (self.ending != "one_sign" or self.classes != 1)

    @property
    def positions(self) -> int:
        """How many axes an item has beside that of the classes."""
        return self.rank - (self.is_float and self.classes != 1)


def output_facts(
    spec: TensorSpec, inputs: Sequence[TensorSpec], axis: int | None, ending: Ending
) -> OutputFacts:
    """Where the batch's size is fixed, it is that of the first axis of the first input."""
    first = next((x.shape[0] for x in inputs if x.shape), None)
    has_rows = bool(spec.shape) and (spec.shape[0] == first or any(BATCH in x.shape for x in inputs))
    batch = spec.shape.index(BATCH) if BATCH in spec.shape else 0 if has_rows else None
    sizes = tuple(size for n, size in enumerate(spec.shape) if n != batch)
    axis = None if axis == batch or (axis or 0) >= len(spec.shape) else axis
    classes = 1 if axis is None else spec.shape[axis]
    return OutputFacts(spec.name, sizes, spec.dtype.startswith("float"), axis, ending, classes)


class Pretrained(NamedTuple):
    """What transformers and sentence-transformers say of a model."""

    name: str  # of its class
    heads: Collection[str]  # the X of each list MODEL_FOR_X_MAPPING that has the class; "BASE" for no head
    config: Mapping[str, Any]
    own: Processors


class Scorer(NamedTuple):
    """A metric against labels. `row` is what is kept of one item, and `score` makes a figure of the rows."""

    labels: str | None  # what it needs: "classes", "yes or no", "numbers" or "text"
    row: Callable[[Any, ItemOutputs], Any]  # of the task and the item
    score: Callable[[Sequence[Any]], float] = mean_share
    kind: str = "share"  # higher is better; a "rate" of errors; or a "loss", whose rise counts in percent


class Task:
    """`own` are the files that come with the model, and `shapes` those that its file declares."""

    name: ClassVar[str]
    reads: ClassVar[int] = 1  # outputs
    takes: ClassVar[str] = ""  # those, in words
    most_items: ClassVar[float] = math.inf  # that `agreement` is given
    scorers: ClassVar[Mapping[str, Scorer]] = {}  # the first that the labels fit is the default
    has_windows: ClassVar[bool] = False  # it goes through a long text piece by piece
    reads_positions: ClassVar[bool] = False  # its answer must leave out the padded ones
    derives: ClassVar[bool] = False  # it has arrays in `derived`
    ignored: ClassVar[tuple[int, ...]] = ()  # labels that name no class
    padding_fill: ClassVar[float | None] = None  # what the file may give at padded positions
    metric: str | None = None  # of the agreement
    phrase: str = ""  # for the summary, with {} for the share and its interval, before the number of items

    def __init__(self, purpose: Purpose, own: Processors, shapes: Mapping[str, Dims]) -> None:
        self.purpose, self.own, self.shapes = purpose, own, shapes
        self.output, self.config = purpose.outputs[0], own.files.settings("config.json")

    # Which outputs it reads.

    @classmethod
    def suits(cls, output: OutputFacts) -> bool:
        return output.is_float

    @classmethod
    def is_likely(cls, output: OutputFacts) -> bool:
        """Whether the summary should name this task, if it would buy speed for such an output."""
        return False

    @classmethod
    def of_model(cls, model: Pretrained, outputs: Mapping[str, OutputFacts]) -> Purpose | None:
        """Its purpose in a model of transformers, if that has this task."""
        return None

    @classmethod
    def of_outputs(cls, outputs: Sequence[OutputFacts], reason: str) -> list[Purpose]:
        """The user has said that one of `outputs` has this task."""
        return [cls.reading(cls.chosen(outputs, cls.reads), reason)]

    @classmethod
    def chosen(cls, outputs: Sequence[OutputFacts], count: int) -> list[OutputFacts]:
        suited = list(filter(cls.suits, outputs))
        if len(suited) < count:
            shapes = listed(f"{y.name} ({', '.join(map(str, y.sizes)) or 'one value'})" for y in outputs)
            hint = next((_OBSTACLES[y.ending] for y in outputs if y.ending in _OBSTACLES), "")
            raise InputError(
                f"--task {cls.name} needs {cls.takes}. For one item, the model gives {shapes}.{hint}"
            )
        if len(suited) > count:
            raise InputError(
                f"--task {cls.name} could mean {listed(y.name for y in suited)}. Say which, as in "
                f"--task {suited[0].name}={cls.name}."
            )
        return suited

    @classmethod
    def reading(cls, outputs: Sequence[OutputFacts], reason: str) -> Purpose:
        names, first = [y.name for y in outputs], outputs[0]
        return Purpose(task=cls.name, outputs=names, reason=reason, axis=first.axis, ending=first.ending)

    @classmethod
    def of_head(
        cls, model: Pretrained, heads: Collection[str], outputs: Mapping[str, OutputFacts], *fields: str
    ) -> Purpose | None:
        """For a class with one of `heads`, whose result has `fields` by transformers' own convention."""
        if not (
            set(heads) & set(model.heads) and all(x in outputs and cls.suits(outputs[x]) for x in fields)
        ):
            return None
        return cls.reading([outputs[name] for name in fields], f"the model is a {model.name}")

    # What the budget holds.

    def readings(self, name: str) -> list[Reading]:
        """Of one of its outputs, or of an array from `derived`. The error of the whole is always held."""
        return []

    def derived(self, original: ItemOutputs, ours: ItemOutputs) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Further arrays that the budget holds, by the name of their part: the original's, and ours."""
        return {}

    def derived_dims(self, shape: tuple[int, ...]) -> Dims:
        """Which axes of such an array have a fixed size."""
        return ("",) * len(shape)

    def probes(self, outputs: Batch, noise: Batch) -> Batch:
        """For the search, as `Reading.probe`: the errors that `derived` is sensitive to."""
        return {}

    # The answer.

    def windows(self, text: Any, origin: str) -> list[tuple[Batch, Any]]:
        """If it `has_windows`: the inputs for each piece of a text, with that piece's `source`."""
        raise NotImplementedError

    def answer(self, item: ItemOutputs) -> Answer:
        """What `predict` adds to the outputs."""
        return {}

    def best(self, windows: Sequence[ItemOutputs]) -> ItemOutputs:
        """The one that holds the answer."""
        return windows[0]

    def described(self, item: ItemOutputs) -> str:
        """The answer, for the report's page."""
        return ""

    # How two answers agree.

    def compared(self, original: ItemOutputs, ours: ItemOutputs) -> Any:
        """What `agreement` needs of one item: by default, `Counts` of what agrees."""
        return {}

    def agreement(self, items: Sequence[Any]) -> Share | None:
        return share_of(items)

    def changes(self, items: Sequence[Any], names: Callable[[int], str]) -> Iterator[tuple[int, str, str]]:
        """For a task whose answers depend on the other items: the numbers of those that changed most, each
        with the two answers. `names` names an item by its number.
        """
        return iter(())

    # Labels.

    def for_labels(self, item: ItemOutputs) -> np.ndarray:
        """What has to have the shape of an item's labels."""
        return item.outputs[self.output]

    @property
    def count(self) -> int:
        """Of the classes that labels may name; 0 if the output does not tell."""
        return 2

    # For all tasks.

    @property
    def is_bounded(self) -> bool:
        """A value near 0 is then a clear no."""
        return self.purpose.ending in ("softmax", "sigmoid")

    @property
    def gives_probabilities(self) -> bool:
        """And not logits, if it is read as a yes or no."""
        return self.is_bounded or self.purpose.ending in ("mixture", "probability")

    @property
    def has_softmax(self) -> bool:
        """The output is a distribution already."""
        return self.purpose.ending in ("softmax", "mixture")

    @property
    def classes(self) -> int | str:
        """The declared size of the axis of the classes."""
        dims, axis = self.shapes.get(self.output, ()), self.purpose.axis
        return 1 if axis is None else dims[axis] if axis < len(dims) else ""

    def classes_last(self, item: ItemOutputs) -> np.ndarray:
        y, axis, dims = item.outputs[self.output], self.purpose.axis, self.shapes.get(self.output, ())
        if axis is None or not y.ndim:
            return y[..., None]
        batch = dims.index(BATCH) if BATCH in dims else 0
        return np.moveaxis(y, axis - (y.ndim != len(dims) and axis > batch), -1)

    def label(self, number: int) -> int | str:
        """A class's name in the configuration or in labels.txt, or else its number."""
        own = self._configured.get(str(number), f"LABEL_{number}") if self.config else number
        is_placeholder = own in (number, f"LABEL_{number}")
        return self.own.classes[number] if is_placeholder and 0 <= number < len(self.own.classes) else own

    def activation(self, usual: str) -> Callable[[np.ndarray], np.ndarray]:
        if (name := self.purpose.activation or usual) not in ACTIVATIONS:
            raise InputError(f"The model's activation, {shown(name)}, is unknown. Call the session itself.")
        return ACTIVATIONS[name]

    def added_tokens(self, ids: np.ndarray) -> np.ndarray:
        """Where the tokenizer's own tokens stand, such as [CLS] and [SEP]."""
        return np.isin(ids, self._added)

    @cached_property
    def _added(self) -> list[int]:
        if not self.own.has_tokenizer:
            return []
        return self.own.tokenizer.encode("", "").ids + self.own.tokenizer.encode("").ids

    @cached_property
    def _configured(self) -> dict[str, str]:
        return self.config.get("id2label") or {}


def padded_positions(tasks: Iterable[Task], inputs: Batch, outputs: Batch) -> dict[str, np.ndarray]:
    """For `split_batch`: the padding that the tasks' answers must not read."""
    return {
        task.output: padding.where(outputs | inputs, task.output, outputs[task.output].shape)
        for task in tasks
        if task.reads_positions and (padding := task.purpose.padding)
    }


def same(before: Any, after: Any) -> Counts:
    return {None: (int(np.sum(np.equal(before, after))), np.size(before))}
