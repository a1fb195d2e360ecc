"""Drift of a model's outputs from those of the original: the plain figures, and those that are judged.

This file finds which values count: not the padding, the masks, or what near ties and float32 rounding
explain. Which figures are made of them is up to each output's task.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from nnexport.compare import informative
from nnexport.compare.bounds import FOLDS, WHOLE, Ratio, interval
from nnexport.compare.closeness import alike, beyond_noise, difference
from nnexport.compare.metrics import ScoreTally, Tally, finite
from nnexport.compare.parts import Channels, Labels
from nnexport.compare.readings import Piece, Reading
from nnexport.compare.scores import Divergence
from nnexport.graph.original import Original
from nnexport.results.records import Figure, Metric, Output
from nnexport.tasks import TASKS
from nnexport.tasks.task import Task
from nnexport.tensors import BATCH, Batch, Dims
from nnexport.verdict.expected import Expected, Reference
from nnexport.verdict.rule import urgency
from nnexport.verdict.ties import Aligned, align

_PADDING_ALLOWANCE = 2  # known padding is seldom read, but the file must not give nonsense there
# Scores with the budget's error flip about a third as many clear decisions as the budget's own figure.
_CLEAR_ALLOWANCE = 1 / 3
_FLOAT_TIES = 1e-4
_PIECE = 1 << 18  # values
_LIKE_SCORES = ("layer", "softmax", "log_softmax", "mixture", "sigmoid")  # endings
LISTED = "the listed items"
REAL = "the real positions"

# From a batch and an output's name and shape: which of its positions are known to be padding, if any.
KnownPadding = Callable[[Batch, str, tuple[int, ...]], np.ndarray | None]


@dataclass(frozen=True)
class Limits:
    """What outputs are held to, and the facts about them."""

    max_drift: float
    max_kl: float | None
    tasks: Mapping[str, Task]  # of each output, in the outputs' order
    shapes: Mapping[str, Dims] = field(default_factory=dict)  # as the file declares its inputs and outputs
    padding: KnownPadding = lambda *_: None
    states: Collection[str] = ()  # the inputs that are fed back
    rounded: bool = True  # false for a float export, which has no error that the samples could miss

    def readings(self, task: Task, name: str) -> list[Reading]:
        """Those of the task's that have a limit."""
        return [x for x in task.readings(name) if x.limit != "KL" or self.max_kl is not None]


class OutputTally:
    """All outputs, batch after batch."""

    def __init__(self, limits: Limits) -> None:
        self.limits, self._outputs = limits, [_Output(name, limits) for name in limits.tasks]

    def add(self, batch: Batch, expected: Expected, actual: Batch) -> None:
        aligned, shapes = align(expected, actual), self.limits.shapes
        axes = {name: shapes[name].index(BATCH) for name in batch if BATCH in shapes.get(name, ())}
        inputs = {name: np.moveaxis(batch[name], axis, 0) for name, axis in axes.items()} or batch
        for output in self._outputs:
            output.add(aligned.get(output.name), expected, actual[output.name], batch, inputs)

    @property
    def is_sound(self) -> bool:
        """No output has had a NaN or a wrong shape."""
        return all(output.judged.sound for output in self._outputs)

    def record(self, looks: int = 1) -> list[Output]:
        return [output.record(looks) for output in self._outputs if output.plain.count]


def batch_error(original: Original, batch: Batch, outputs: Batch, actual: Batch, drift: float = 0.0) -> float:
    """One figure for one batch, whose `outputs` are the original's: enough to see that a file is wrong.

    `drift` is the budget of a file that is rounded on purpose. Without one, an offset counts for nothing.
    """

    def worst(expected: Expected) -> float:
        aligned = align(expected, actual)
        errors = (_error(aligned.get(name), expected.noise.get(name, 0.0), bool(drift)) for name in outputs)
        return max(math.inf if math.isnan(error) else error for error in errors)

    width = max(drift, _FLOAT_TIES)
    error = worst(Expected(outputs))
    return error if error <= width else worst(Reference(original, width)(batch, outputs))


def _error(pair: Aligned | None, noise: float, rounded: bool) -> float:
    if pair is None:
        return math.inf
    reference, result = pair.reference, pair.result
    lost = max(0, pair.lost - rounded) / max(pair.items, 1)  # among a few decisions, one may go wrong
    if reference.dtype.kind != "f":
        return max(lost, (int((reference != result).sum()) - rounded) / max(reference.size, 1))
    return max(lost, difference(reference, result, noise, centred=not rounded))


class _Output:
    """One output, batch after batch."""

    def __init__(self, name: str, limits: Limits) -> None:
        self.name, self.limits, self.task = name, limits, limits.tasks[name]
        self.judged = ArrayTally(
            limits, limits.shapes.get(name, ()), partial(limits.readings, self.task, name)
        )
        self.plain, self.differing, self.tied, self.values = Tally(), 0, 0, 0
        self.dtype = np.dtype(np.float32)
        self.kl_axis = next((x.axis for x in self.task.readings(name) if isinstance(x, Divergence)), None)
        self.is_known = self.task.name in TASKS
        self.scored = None
        if self.kl_axis is not None and (self.is_known or self.task.purpose.ending in _LIKE_SCORES):
            self.scored = ScoreTally(self.kl_axis, self.task.has_softmax)

    def add(
        self, pair: Aligned | None, expected: Expected, result: np.ndarray, batch: Batch, inputs: Batch
    ) -> None:
        """`inputs` are `batch` with the samples along axis 0."""
        reference = expected.outputs[self.name]
        self.dtype = reference.dtype
        if (fill := self.task.padding_fill) is not None and reference.shape == result.shape:
            computed = (reference != fill) | (result != fill)  # the fill would dwarf the error
            self.plain.add(reference[computed], result[computed])
        else:
            self.plain.add(reference, result)
        kl = self.scored.add(reference, result) if self.scored and self.dtype.kind == "f" else None
        if self.dtype.kind != "f" and alike(reference, result):
            self.differing += int((reference.ravel() != result.ravel()).sum())
        if pair is None:
            self.judged.sound = False
            return
        self.tied, self.values = self.tied + pair.tied, self.values + pair.result.size
        self.judged.decides = expected.decides
        padding = self.limits.padding(batch, self.name, pair.reference.shape)
        kl = None if pair.tied or pair.reference.shape != reference.shape else kl
        self.judged.add(pair, inputs, padding, expected.noise.get(self.name, 0.0), kl)

    def record(self, looks: int) -> Output:
        plain, comparable, parts = (
            self.plain,
            not math.isnan(self.plain.difference),
            self.judged.figures(looks),
        )
        output = Output(
            name=self.name,
            dtype=self.dtype.name,
            error=finite(plain.error),
            max_abs=finite(plain.largest) if comparable else None,
            cosine=finite(plain.cosine) if comparable else None,
            probabilities=self.task.has_softmax,
            logits=self.is_known and self.kl_axis is not None,
            kl_axis=self.kl_axis,
            bounded=self.task.is_bounded,
            scores_reason=self.task.purpose.reason,
            parts=parts,
            worst_part=max(parts, key=urgency).part if parts else None,
            tied=self.tied / max(self.values, 1),
        )
        if self.scored and self.dtype.kind == "f":
            output.class_axis = self.scored.axis
            output.kl, output.top1_agreement = finite(self.scored.kl), self.scored.agreement
        if self.dtype.kind != "f":
            output.mismatch = self.differing / plain.count if comparable else 1.0
        return output


class ArrayTally:
    """The figures that the budget holds of one array of the declared shape `dims`, batch after batch."""

    def __init__(self, limits: Limits, dims: Dims, readings: Callable[[], list[Reading]]) -> None:
        self.limits, self.dims, self.samples = limits, dims, 0
        self.sound, self.decides, self.guessed_padding, self.is_float = True, False, False, True
        # A guess at the padding may only tighten the verdict, so the array is judged with it and without.
        self.readings, self.at_real = readings(), [x for x in readings() if x.by_position]
        self.whole, self.padded, self.masked = Channels(), Channels(), Channels()
        self.labels, self.real_labels = Labels(), Labels()
        self.lost = np.zeros((FOLDS, 2))  # by fold: the items that a list lost, and its items

    def add(
        self,
        pair: Aligned,
        inputs: Batch,
        known: np.ndarray | None = None,
        noise: float = 0.0,
        kl: np.ndarray | None = None,
    ) -> None:
        """`inputs` have the samples along axis 0, `known` marks the padding, and `kl` spares its work."""
        count = next((len(x) for x in inputs.values() if x.ndim), 1)
        order, channels, positions = self._layout(pair.reference.shape, count)

        def arranged(y: np.ndarray) -> np.ndarray:
            return y[..., None].transpose(order)

        reference, result = arranged(pair.reference), arranged(pair.result)
        folds = (self.samples + np.arange(len(reference))) % FOLDS
        self.samples += len(reference)
        self.lost[folds[0] if len(folds) else 0] += pair.lost, pair.items
        if not reference.size:
            return
        guessed = informative.padding(inputs, reference.shape, positions) if known is None else None
        self.guessed_padding, self.is_float = (
            self.guessed_padding or guessed is not None,
            reference.dtype.kind == "f",
        )
        counted = np.broadcast_to(True if known is None else ~arranged(known), reference.shape)
        real = counted if guessed is None else counted & ~guessed
        if not self.is_float:
            self.labels.add(folds, reference, result, counted)
            self.real_labels.add(folds, reference, result, real)
            return
        if not (self.padded.sums or self.masked.sums):
            self.padded, self.masked = Channels(channels, order), Channels(channels, order)
        classes = {None if x.axis is None else order.index(x.axis) for x in self.readings}
        for at in _slices(
            reference.shape, [] if None in classes else [n for n in positions if n not in classes]
        ):
            values, actual = reference[at], result[at]
            live = ~informative.filled(values, actual)
            error = np.where(live, beyond_noise(values, actual, noise), 0)
            if not np.isfinite(error).all():
                self.sound = False
                return
            low = informative.masked(values, next(iter(classes)) if len(classes) == 1 else None) & live
            live &= ~low
            self.whole.add(folds, values, error, live & counted[at])
            self.masked.add(folds, values, error, low)
            if known is not None:
                self.padded.add(folds, values, error, live & ~counted[at])
            layout = (inputs, self.limits.states, order, channels, positions)
            piece = Piece(folds, values, actual, error, live, counted[at], real[at], *layout)
            piece.shared |= {} if kl is None else {"KL": arranged(kl)[at]}
            for reading in self.readings:
                reading.add(piece)
            for reading in self.at_real if positions and known is None else ():
                reading.add(replace(piece, read=real[at]))

    def _layout(self, shape: tuple[int, ...], count: int) -> tuple[list[int], list[int], list[int]]:
        """An order of the axes, and of one more of size 1, that begins with the samples; and in that order,
        the axes of fixed size, and those that may count positions.
        """
        declared = self.dims if len(self.dims) == len(shape) else ("",) * len(shape)
        has_rows = shape[:1] == (count,) and all(x.axis != 0 for x in self.readings)
        first = declared.index(BATCH) if BATCH in declared else 0 if has_rows else len(shape)
        order = [first, *(n for n in range(len(shape) + 1) if n != first)]
        inner = [(n, axis) for n, axis in enumerate(order) if n and axis < len(shape) and shape[axis] > 1]
        channels = [n for n, axis in inner if isinstance(declared[axis], int)]
        varying = [n for n, _ in inner if n not in channels]
        return order, channels, varying or (channels if len(channels) > 1 else [])

    def figures(self, looks: int) -> list[Figure]:
        if not self.sound:
            return [Figure(part=WHOLE, metric="error", value=None, limit=self.limits.max_drift)]
        return [self._figure(ratio, metric, looks) for metric, ratio in self._ratios()]

    def _figure(self, ratio: Ratio, metric: Metric, looks: int) -> Figure:
        found = interval(ratio, self.samples, looks, least=metric == "mismatch")
        value, low, high = np.power(found, 0.5 if metric == "error" else 1).tolist()
        if not self.limits.rounded:
            low = high = value
        budget = self.limits.max_kl if metric == "KL" else self.limits.max_drift
        return Figure(
            part=ratio.part,
            metric=metric,
            value=finite(value),
            low=finite(low) or 0.0,
            high=finite(high),
            limit=ratio.allowance * (budget or 0),
        )

    def _ratios(self) -> Iterator[tuple[Metric, Ratio]]:
        if self.is_float:
            yield from self._of_floats()
        allowance = _CLEAR_ALLOWANCE if self.decides else 1.0
        yield from (("mismatch", ratio) for ratio in self.labels.ratios(allowance))
        for ratio in self.real_labels.ratios(allowance) if self.guessed_padding else ():
            yield "mismatch", _at_real(ratio)
        if self.lost.any():
            yield "mismatch", Ratio(LISTED, self.lost[:, 0], self.lost[:, 1], _CLEAR_ALLOWANCE)

    def _of_floats(self) -> Iterator[tuple[Metric, Ratio]]:
        yield "error", self.whole.against_size() if self.whole.sums else Ratio(WHOLE, *np.zeros((2, FOLDS)))
        for reading in self.readings:
            has_padding = bool(self.padded.sums) and reading.by_position
            yield from ((reading.limit, _at_real(x) if has_padding else x) for x in reading.ratios())
        for reading in self.at_real if self.guessed_padding else ():
            yield from ((reading.limit, _at_real(x)) for x in reading.ratios())
        variance = next(filter(None, (reading.variance() for reading in self.readings)), 0.0)
        if self.padded.sums:
            padded = self.padded.against_deviation("the padded positions", False, variance)
            yield "error", padded._replace(allowance=_PADDING_ALLOWANCE)
        if self.masked.sums:
            yield "error", self.masked.against_deviation("the masked values", True, variance)


def _at_real(ratio: Ratio) -> Ratio:
    return ratio._replace(part=REAL if ratio.part == WHOLE else f"{ratio.part} at {REAL}")


def _slices(shape: tuple[int, ...], positions: list[int]) -> Iterator[tuple[slice, ...]]:
    """Indices that step along the first of `positions`, so that a vocabulary's logits take little memory."""
    if not positions:
        yield ()
        return
    axis = positions[0]
    step = max(1, _PIECE * shape[axis] // math.prod(shape))
    yield from ((*[slice(None)] * axis, slice(n, n + step)) for n in range(0, shape[axis], step))
