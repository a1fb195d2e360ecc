"""From raw items to one answer for each: its outputs and what its task makes of them, or generated text."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from os import PathLike
from typing import Any, NamedTuple, cast

import numpy as np

from nnexport.errors import InputError
from nnexport.loading.data.batches import RawBatch
from nnexport.loading.data.files import matched_inputs
from nnexport.loading.raw.items import Item
from nnexport.loading.raw.media import read_picture
from nnexport.loading.raw.preparing import Preparer
from nnexport.loading.raw.processors import Processors
from nnexport.loading.raw.running import frame_rows, python_preparer, set_up, warn_of
from nnexport.loading.raw.saved import SavedFiles
from nnexport.runtimes.decoding.generator import Generator
from nnexport.runtimes.decoding.options import NAMES, make_options
from nnexport.tasks.answering import answering_tasks, finished
from nnexport.tasks.items import ItemOutputs, split_batch
from nnexport.tasks.task import Answer, Task, padded_positions
from nnexport.tensors import BATCH, Batch, TensorSpec

_BATCH_SIZE = 32
_WINDOW, _WINDOW_BYTES = 1024, 64 << 20  # the most items that are sorted into batches at a time


class _Single(NamedTuple):
    """The inputs of an item, or of one window of a long one."""

    item: Item
    inputs: Batch
    source: Any
    is_last: bool  # of its item


class Predictor:
    """Only items of one shape share a batch, so that each gets the answer that it gets alone.

    `generator` is None unless the result generates.
    """

    def __init__(self, session: Any, files: SavedFiles, generator: Generator | None) -> None:
        self.session, self.report, self.own = session, session.report, Processors(files)
        self._generator = generator
        self.inputs: list[TensorSpec] = generator.decoder.others if generator else session.inputs
        self.config = files.settings("config.json")
        self._shapes = {spec.name: spec.shape for spec in (*session.inputs, *session.outputs)}

    def predict(self, items: Iterable[Any], preprocess: Any, options: Mapping[str, Any]) -> list[Answer]:
        if isinstance(items, str | bytes | PathLike | Mapping) or not isinstance(items, Iterable):
            raise InputError("predict takes a list of items. For one, call session.predict([item])[0].")
        values = frame_rows(items) if hasattr(items, "columns") else list(items)
        if not values:
            return []
        preparer = python_preparer(values, preprocess, self.own, self.report)
        answers = [answer for _, answer in self.answers(preparer, options)]
        warn_of(preparer)
        return answers

    def answers(self, preparer: Preparer, options: Mapping[str, Any]) -> Iterator[tuple[Item, Answer]]:
        """In order, and as they come: memory does not grow with the number of items."""
        set_up(preparer, self.report, self.inputs)
        if self._generator:
            yield from self._generated(self._generator, preparer, dict(options))
            return
        tasks, windows = self.tasks(options), list[ItemOutputs]()
        for single, window in self._in_windows(self._inputs(preparer, tasks), preparer, tasks):
            window.source, window.picture_size = single.source, _picture_size(preparer, single.item)
            windows.append(window)
            if single.is_last:
                yield single.item, finished(tasks, windows)
                windows = []

    def tasks(self, options: Mapping[str, Any]) -> list[Task]:
        """Those of the result, or the one that the `options` name."""
        for name in (name for name, value in options.items() if value is not None and name != "task"):
            raise InputError(f"{name} is for a result of `optimize --generate`. Leave it out.")
        if options.get("task") is None:
            return self._own_tasks
        return answering_tasks(
            self.report, self.own, self.session.inputs, self.session.outputs, options["task"]
        )

    @cached_property
    def _own_tasks(self) -> list[Task]:
        return answering_tasks(self.report, self.own, self.session.inputs, self.session.outputs)

    def _in_windows(
        self, singles: Iterator[_Single], preparer: Preparer, tasks: Sequence[Task]
    ) -> Iterator[tuple[_Single, ItemOutputs]]:
        """Each with its outputs. So many are sorted into batches at a time as take little memory."""
        count = _BATCH_SIZE
        while window := list(islice(singles, count)):
            alike = defaultdict(list)
            for number, batch in enumerate(batches := self._padded([x.inputs for x in window], preparer)):
                alike[tuple(x.shape for x in batch.values())].append(number)
            found = dict[int, ItemOutputs]()
            for numbers in alike.values():
                found.update(zip(numbers, self._run([batches[n] for n in numbers], tasks), strict=True))
            size = sum(x.nbytes for n in found for x in (*batches[n].values(), *found[n].outputs.values()))
            count = min(_WINDOW, 1 + _WINDOW_BYTES * len(window) // max(size, 1))
            yield from ((single, found[number]) for number, single in enumerate(window))

    def _inputs(self, preparer: Preparer, tasks: Sequence[Task]) -> Iterator[_Single]:
        length = next((x.shape[-1] for x in self.inputs if x.name == "input_ids" and x.shape), None)
        can_pad = isinstance(length, int) and "attention_mask" in (x.name for x in self.inputs)
        is_own_text = preparer.function is None and preparer.items.kind == "text" and "text" in self.own.kinds
        if cutter := next((task for task in tasks if task.has_windows and is_own_text), None):
            pieces = ((item, cutter.windows(item.source, item.origin)) for item in preparer.items.items)
        else:
            contents = preparer.singly(preparer.items.items)
            pieces = ((item, [(content, item.source if is_own_text else None)]) for item, content in contents)
        for item, windows in pieces:
            for number, (content, source) in enumerate(windows, 1):
                if is_own_text:
                    self.check_left_out(content)
                    content = self.own.padded(content, cast(int, length)) if can_pad else content
                inputs = matched_inputs(
                    RawBatch(item.origin, content), self.inputs, self.report.incomplete_inputs
                )
                yield _Single(item, inputs, source, number == len(windows))

    def _padded(self, singles: list[Batch], preparer: Preparer) -> list[Batch]:
        """Texts of similar length get one shape, if the result is proved to skip the padding after them."""
        axes = {x for spec in self.session.outputs for x in spec.shape if isinstance(x, str)}
        skips = any(x.name == "skip_padding" and x.applied for x in self.report.passes)
        can_strip = any(x.name == "attention_mask" and axes <= set(x.shape) for x in self.inputs)
        is_own = preparer.items.kind == "text" and preparer.function is None
        if not (skips and can_strip and is_own) or self.own.text.get("padding_side") == "left":
            return singles
        lengths = sorted(x["input_ids"].shape[1] for x in singles)
        longest = lengths[::-_BATCH_SIZE][::-1]
        return [self.own.padded(x, longest[bisect_left(longest, x["input_ids"].shape[1])]) for x in singles]

    def check_left_out(self, made: Batch) -> None:
        """The tokenizer may make an input that the file lacks, which is harmless only at its default."""
        defaults = {"attention_mask": 1} | (
            {"token_type_ids": 0} if self.config.get("type_vocab_size", 0) > 1 else {}
        )
        for name in defaults.keys() & made.keys() - {spec.name for spec in self.inputs}:
            if (made[name] != defaults[name]).any():
                raise InputError(
                    f"These texts need {name}, which the result was made without, so its answers would be "
                    "wrong. Optimize again, with texts as --data."
                )

    def _run(self, singles: Sequence[Batch], tasks: Sequence[Task]) -> Iterator[ItemOutputs]:
        """A model whose batch size is fixed gets its last batch filled up with copies."""
        axes = {x.name: x.shape.index(BATCH) for x in self.inputs if BATCH in x.shape}
        least, _, most = self.report.ranges.get(BATCH, (1, 1, _BATCH_SIZE))
        most = max(least, min(most, _BATCH_SIZE))
        if not axes:
            axes = {x.name: 0 for x in self.inputs if x.shape}
            least = most = next(
                (x.shape[0] for x in self.inputs if x.shape and isinstance(x.shape[0], int)), 1
            )
        elif len(axes) < len(self.inputs) or not all(BATCH in y.shape for y in self.session.outputs):
            most = least  # nothing shows which part of such an input or output is whose
        for start in range(0, len(singles), most):
            group = list(singles[start : start + most])
            filled = group + group[-1:] * (least - len(group))
            batch = group[0] | {
                x: np.concatenate([one[x] for one in filled], axis) for x, axis in axes.items()
            }
            yield from islice(self.split(batch, len(filled), tasks), len(group))

    def split(self, batch: Batch, rows: int, tasks: Sequence[Task]) -> Iterator[ItemOutputs]:
        """Run a batch of `rows` items, and give each its part of the outputs, without padding."""
        outputs = self.session(**batch)
        for item in split_batch(batch, outputs, self._shapes, rows, padded_positions(tasks, batch, outputs)):
            if item.shared:
                raise InputError(f"{item.shared[0]} has no batch axis, so it has no rows. Use -o OUT.npz.")
            yield item

    def _generated(
        self, generator: Generator, preparer: Preparer, given: dict[str, Any]
    ) -> Iterator[tuple[Item, Answer]]:
        chat = given.pop("chat", False)
        if isinstance(given.get("task"), list):  # from the command line; to Whisper it is a setting
            given["task"] = given["task"][-1]
        if unknown := sorted(given.keys() - NAMES):
            raise InputError(f"There is no setting {unknown[0]!r}. Those of `generate` apply.")
        if preparer.items.kind == "text" and preparer.function is None:
            for item in preparer.items.items:
                if not isinstance(item.source, str):
                    raise InputError(
                        f"A prompt is one text, and {item.origin} is a pair. Use --columns NAME."
                    )
                prompt, messages = (
                    (None, [{"role": "user", "content": item.source}]) if chat else (item.source, None)
                )
                try:
                    yield item, {"text": generator.generate(prompt, messages, None, given)}
                except InputError as error:
                    raise InputError(f"Cannot answer {item.origin}. {error}") from error
            return
        if chat:
            raise InputError("--chat is for texts that the model's own tokenizer prepares. Leave it out.")
        options, specs = make_options(generator.config, given), self.inputs or self.session.inputs
        specs, preparer.whole = (generator.speech.inputs(), True) if generator.speech else (specs, False)
        for item, content in preparer.singly(preparer.items.items):
            if preparer.cut:
                raise InputError(
                    f"{item.origin} is longer than the model takes, so its text would cover only the "
                    "beginning. Split it into shorter recordings."
                )
            (ids,) = generator.answers(matched_inputs(RawBatch(item.origin, content), specs), options)
            yield item, {"text": generator.text(ids)}


def _picture_size(preparer: Preparer, item: Item) -> Callable[[], tuple[int, int]] | None:
    """Only the model's own processor is known to keep all of a picture."""
    if preparer.function or preparer.items.kind != "picture":
        return None
    return lambda: read_picture(item.source, item.origin, on_white=False).size[::-1]
