"""From raw items to one answer for each: its outputs, a classifier's label and score, or generated text."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from os import PathLike
from typing import Any, cast

import numpy as np

from nnexport.errors import InputError
from nnexport.loading.data.batches import RawBatch
from nnexport.loading.data.files import matched_inputs
from nnexport.loading.messages import shown
from nnexport.loading.raw.items import Item
from nnexport.loading.raw.preparing import Preparer
from nnexport.loading.raw.processors import ACTIVATIONS, Processors, cross_encoder_activation
from nnexport.loading.raw.running import python_preparer, set_up, warn_of
from nnexport.loading.raw.saved import SENTENCE_SETTINGS, SavedFiles
from nnexport.results.folder import LABELS_FILE
from nnexport.runtimes.decoding.generator import Generator
from nnexport.runtimes.decoding.options import NAMES, make_options
from nnexport.tensors import BATCH, Batch, TensorSpec

Answer = dict[str, Any]

_BATCH_SIZE = 32
_WINDOW, _WINDOW_BYTES = 1024, 64 << 20  # the most items that are sorted into batches at a time


class Predictor:
    """Only items of one shape share a batch, so that each gets the answer that it gets alone.

    `generator` is None unless the result generates.
    """

    def __init__(self, session: Any, files: SavedFiles, generator: Generator | None) -> None:
        self.session, self.report, self.own = session, session.report, Processors(files)
        self._generator = generator
        self.inputs: list[TensorSpec] = generator.decoder.others if generator else session.inputs
        self.config = files.settings("config.json")
        self._sentence_settings = files.settings(SENTENCE_SETTINGS)
        self._names = files.contents.get(LABELS_FILE, b"").decode("utf-8", "replace").splitlines()

    def predict(self, items: Iterable[Any], preprocess: Any, options: Mapping[str, Any]) -> list[Answer]:
        if isinstance(items, str | bytes | PathLike | Mapping) or not isinstance(items, Iterable):
            raise InputError("predict takes a list of items. For one, call session.predict([item])[0].")
        values = list(cast(Any, items).to_dict("records") if hasattr(items, "columns") else items)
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
        for name in (name for name, value in options.items() if value is not None):
            raise InputError(f"{name} is for a result of `optimize --generate`. Leave it out.")
        singles, count = self._inputs(preparer), _BATCH_SIZE
        while window := list(islice(singles, count)):
            alike = defaultdict(list)
            for number, batch in enumerate(batches := self._padded([batch for _, batch in window], preparer)):
                alike[tuple(x.shape for x in batch.values())].append(number)
            found = dict[int, Answer]()
            for numbers in alike.values():
                found.update(zip(numbers, self._run([batches[n] for n in numbers]), strict=True))
            size = sum(
                np.asarray(x).nbytes for n in found for x in (*batches[n].values(), *found[n].values())
            )
            count = min(_WINDOW, 1 + _WINDOW_BYTES * len(window) // max(size, 1))
            yield from ((item, found[number]) for number, (item, _) in enumerate(window))

    def _inputs(self, preparer: Preparer) -> Iterator[tuple[Item, Batch]]:
        length = next((x.shape[-1] for x in self.inputs if x.name == "input_ids" and x.shape), None)
        for item, content in preparer.singly(preparer.items.items):
            if preparer.function is None and preparer.items.kind == "text":
                self.check_left_out(content)
                can_pad = isinstance(length, int) and "attention_mask" in (x.name for x in self.inputs)
                content = self.own.padded(content, cast(int, length)) if can_pad else content
            yield (
                item,
                matched_inputs(RawBatch(item.origin, content), self.inputs, self.report.incomplete_inputs),
            )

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

    def _run(self, singles: Sequence[Batch]) -> Iterator[Answer]:
        """A model whose batch size is fixed gets its last batch filled up with copies."""
        axes = {x.name: x.shape.index(BATCH) for x in self.inputs if BATCH in x.shape}
        least, _, most = (self.report.gpu.profile if self.report.gpu else {}).get(BATCH, (1, 1, _BATCH_SIZE))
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
            yield from islice(self.split(batch, len(filled)), len(group))

    def split(self, batch: Batch, rows: int) -> Iterator[Answer]:
        """Run a batch of `rows` items, and give each its part of the outputs, without padding."""
        outputs = self.session(**batch)
        mask = next((x for x in self.inputs if x.name == "attention_mask" and len(x.shape) == 2), None)
        for row in range(rows):
            answer: Answer = {}
            for spec in self.session.outputs:
                y, shape = outputs[spec.name], spec.shape
                axis = shape.index(BATCH) if BATCH in shape else 0 if y.shape[:1] == (rows,) else None
                if axis is None and rows > 1:
                    raise InputError(f"{spec.name} has no batch axis, so it has no rows. Use -o OUT.npz.")
                if axis is not None:
                    y, shape = y.take(row, axis), shape[:axis] + shape[axis + 1 :]
                if mask and shape[:1] == mask.shape[1:] and (isinstance(shape[0], str) or y.ndim > 1):
                    y = y[batch[mask.name][row] != 0]
                answer[spec.name] = y
            yield answer | {name: x for name, x in self._decision(answer).items() if name not in answer}

    def _decision(self, outputs: Answer) -> Answer:
        """A classifier's best class, and its score after the activation."""
        name, activation = self._classifier()
        if name not in outputs or (y := np.atleast_1d(outputs[name])).ndim != 1:
            return {}
        if len(y) == 1 and not self.config:  # one score for yes
            y = np.append(1 - y if activation == "Identity" else 0, y)
        best, names = int(y.argmax()), self.config.get("id2label") or {}
        own = names.get(str(best), f"LABEL_{best}") if self.config else best
        label = self._names[best] if best < len(self._names) and own in (best, f"LABEL_{best}") else own
        return {"label": label, "score": float(ACTIVATIONS[activation](y.astype(np.float64))[best])}

    def _classifier(self) -> tuple[str, str]:
        """The output that scores the classes, if any, and its activation, as the model's library has it."""
        if not self.config:
            metric, outputs = self.report.task.metric if self.report.task else None, self.report.outputs
            found = [y for y in outputs if y.class_axis is not None and metric != "mse"]
            if metric in (
                "accuracy",
                "f1",
                "auc",
            ):  # an older report does not say if a sigmoid ends the model
                found += [y for y in outputs if y.dtype == "float32" and "bounded" in y.model_fields_set]
            for y in found[:1]:
                return y.name, "Identity" if y.probabilities or y.bounded else "Softmax"
            return "", ""
        if not any(
            y.name == "logits" and y.shape and isinstance(y.shape[-1], int) for y in self.session.outputs
        ):
            return "", ""  # a score for each token is none for each class
        if chosen := cross_encoder_activation(self.config, self._sentence_settings):
            if (name := chosen.rpartition(".")[2]) not in ACTIVATIONS:
                raise InputError(
                    f"The model's activation, {shown(chosen)}, is unknown. Call the session itself."
                )
            return "logits", name
        problem, single = self.config.get("problem_type"), len(self.config.get("id2label", "ab")) == 1
        independent = single or problem == "multi_label_classification"
        return "logits", "Identity" if problem == "regression" else "Sigmoid" if independent else "Softmax"

    def _generated(
        self, generator: Generator, preparer: Preparer, given: dict[str, Any]
    ) -> Iterator[tuple[Item, Answer]]:
        chat = given.pop("chat", False)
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
