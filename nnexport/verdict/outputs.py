"""Drift of a model's outputs from those of the original: the plain figures, and those that are judged."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nnexport.compare import informative
from nnexport.compare.added import added_squares
from nnexport.compare.bounds import FOLDS, WHOLE, Ratio, interval
from nnexport.compare.closeness import alike, beyond_noise, difference
from nnexport.compare.metrics import ScoreTally, Tally, finite
from nnexport.compare.parts import Channels, Labels, Magnitudes
from nnexport.graph.original import Original
from nnexport.results.records import Figure, Metric, Output
from nnexport.tensors import BATCH, Batch, Dims
from nnexport.verdict.expected import Expected, Reference
from nnexport.verdict.rule import limit_used
from nnexport.verdict.ties import Aligned, align

_PADDING_ALLOWANCE = 2  # known padding is seldom read, but the file must not give nonsense there
# Scores with the budget's error flip about a third as many clear decisions as the budget's own figure.
_CLEAR_ALLOWANCE = 1 / 3
_FLOAT_TIES = 1e-4
_PIECE = 1 << 18  # values
_REAL = "the real positions"

# From a batch and an output's name and shape: which of its positions are known to be padding, if any.
KnownPadding = Callable[[Batch, str, tuple[int, ...]], np.ndarray | None]


class Scores(NamedTuple):
    """What is known or guessed of an output's meaning, and why."""

    reason: str
    axis: int | None = None  # of its classes, if it is likely to hold class or token scores
    probabilities: bool = False
    certain: bool = False  # a softmax is known to follow, so only the differences between classes matter
    kl_axis: int | None = None  # along which a softmax may follow, however unlikely
    bounded: bool = False  # it comes from a sigmoid or a softmax, where a value near 0 is a clear no


@dataclass(frozen=True)
class Limits:
    """What outputs are held to, and the facts about them."""

    max_drift: float
    max_kl: float | None
    scores: Mapping[str, Scores]
    shapes: Mapping[str, Dims] = field(default_factory=dict)  # as the file declares its inputs and outputs
    padding: KnownPadding = lambda *_: None
    states: Collection[str] = ()  # the inputs that are fed back
    rounded: bool = True  # false for a float export, which has no error that the samples could miss


class OutputTally:
    """All outputs, batch after batch."""

    def __init__(self, limits: Limits) -> None:
        self.limits, self._drifts = limits, [_Drift(name, limits) for name in limits.scores]

    def add(self, batch: Batch, expected: Expected, actual: Batch) -> None:
        aligned, shapes = align(expected, actual), self.limits.shapes
        axes = {name: shapes[name].index(BATCH) for name in batch if BATCH in shapes.get(name, ())}
        inputs = {name: np.moveaxis(batch[name], axis, 0) for name, axis in axes.items()} or batch
        for drift in self._drifts:
            drift.add_plain(expected.outputs[drift.name], actual[drift.name])
            drift.add_judged(aligned.get(drift.name), expected, batch, inputs)

    def record(self, looks: int = 1) -> list[Output]:
        return [drift.record(looks) for drift in self._drifts if drift.plain.count]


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


@dataclass
class _Reading:
    """An output's errors and KL, by one opinion on which of its positions count."""

    channels: Channels
    kl: np.ndarray = field(default_factory=lambda: np.zeros((FOLDS, 2)))  # by fold: a total and a count


class _Drift:
    """One output, batch after batch."""

    def __init__(self, name: str, limits: Limits) -> None:
        self.name, self.limits, self.scores = name, limits, limits.scores[name]
        self.shape = limits.shapes.get(name, ())
        self.kl_axis = None if limits.max_kl is None else self.scores.kl_axis
        self.logits = self.scores.certain and self.kl_axis is not None
        self.plain, self.differing, self.dtype = Tally(), 0, np.dtype(np.float32)
        self.scored = (
            None if self.scores.axis is None else ScoreTally(self.scores.axis, self.scores.probabilities)
        )
        self._plain_kl: tuple[tuple[int, ...], np.ndarray | None] = (), None
        self.samples = self.values = self.tied = 0
        self.sound, self.decides, self.guessed_padding = True, False, False
        self.whole, self.magnitudes, self.labels, self.real_labels = (
            Channels(),
            Magnitudes(),
            Labels(),
            Labels(),
        )
        self.readings: dict[str, _Reading] = {}
        self.added: dict[
            str, np.ndarray
        ] = {}  # by input and fold: the error, what the model adds, and the whole
        # A trained classifier's winner stands far out from the other classes, whose spread matters little. So
        # the spread of logits is at least that of the normal scores whose best would lead by as much.
        self.leads, self.lost = np.zeros(2), np.zeros((FOLDS, 2))  # each is a total and a count

    def add_plain(self, reference: np.ndarray, result: np.ndarray) -> None:
        self.dtype = reference.dtype
        self.plain.add(reference, result)
        if self.scored:
            self._plain_kl = reference.shape, self.scored.add(reference, result)
        if reference.dtype.kind != "f" and alike(reference, result):
            self.differing += int((reference.ravel() != result.ravel()).sum())

    def add_judged(self, pair: Aligned | None, expected: Expected, batch: Batch, inputs: Batch) -> None:
        """`inputs` are `batch` with the samples along axis 0."""
        if pair is None:
            self.sound = False
            return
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
        self.values, self.tied, self.decides = (
            self.values + result.size,
            self.tied + pair.tied,
            expected.decides,
        )
        known = self.limits.padding(batch, self.name, pair.reference.shape)
        guessed = informative.padding(inputs, reference.shape, positions) if known is None else None
        self.guessed_padding |= guessed is not None
        counted = np.broadcast_to(True if known is None else ~arranged(known), reference.shape)
        real = counted if guessed is None else counted & ~guessed
        if self.dtype.kind != "f":
            self.labels.add(folds, reference, result, counted)
            self.real_labels.add(folds, reference, result, real)
            return
        kl, noise = self._kl(pair), expected.noise.get(self.name, 0.0)
        # A guess at the padding may only tighten the verdict, so the output is judged with it and without.
        counting = {"counted": counted} | ({"real": real} if positions and known is None else {})
        counting |= {} if known is None else {"padded": ~counted}
        classes = order.index(self.kl_axis or 0)
        for piece in _pieces(reference.shape, [n for n in positions if n != classes] * self.logits):
            values, actual = reference[piece], result[piece]
            live = ~informative.filled(values, actual)
            error = np.where(live, beyond_noise(values, actual, noise), 0)
            if not np.isfinite(error).all():
                self.sound = False
                return
            low = informative.masked(values) & live
            live &= ~low
            self.whole.add(folds, values, error, live & counted[piece])
            self._reading("masked", channels, order).channels.add(folds, values, error, low)
            scored = values > informative.MASKED  # a row in which every class is masked would dilute the KL
            if self.logits:
                values, error = _centred(values, live, classes), _centred(error, live, classes)
                leads = values.max(classes, where=live & real[piece], initial=-np.inf)
                leads = leads[np.isfinite(leads)] ** 2 / (2 * math.log(max(values.shape[classes], 2)))
                self.leads += leads.sum(), leads.size
            else:
                self._add_values(folds, (values, error, live & counted), channels, positions, inputs)
            for name, where in counting.items():
                reading = self._reading(name, [] if self.logits else channels, order)
                reading.channels.add(folds, values, error, live & where[piece])
                if kl is not None and name != "padded":
                    rows = (where[piece] & scored).any(classes, keepdims=True)
                    terms = (np.where(rows, arranged(kl)[piece], 0), rows)
                    np.add.at(
                        reading.kl, folds, np.stack([x.reshape(len(folds), -1).sum(1) for x in terms], 1)
                    )

    def _reading(self, name: str, channels: list[int], order: list[int]) -> _Reading:
        return self.readings.setdefault(name, _Reading(Channels(channels, order)))

    def _add_values(
        self,
        folds: np.ndarray,
        arrays: tuple[np.ndarray, ...],
        channels: list[int],
        positions: list[int],
        inputs: Batch,
    ) -> None:
        """`arrays` are the reference, the error, and which values count."""
        if not self.scores.bounded:
            # Where every axis is fixed, only a picture's first one is taken for a position's features.
            features = channels if set(positions) - set(channels) else channels[:1] * (len(channels) > 2)
            by_position = (np.moveaxis(x, features, range(-len(features), 0)) for x in arrays)
            self.magnitudes.add(
                folds, tuple(by_position), math.prod(arrays[0].shape[n] for n in features), inputs
            )
        reference, error, where = (x[..., 0] for x in arrays) if arrays[0].shape[-1] == 1 else arrays
        for name, x in inputs.items():
            if name not in self.limits.states and (added := added_squares(x, reference, where)) is not None:
                errors = np.square(error * where, dtype=float).reshape(len(folds), -1).sum(1)
                np.add.at(
                    self.added.setdefault(name, np.zeros((FOLDS, 3))), folds, np.stack([errors, *added], 1)
                )

    def _layout(self, shape: tuple[int, ...], count: int) -> tuple[list[int], list[int], list[int]]:
        """An order of the axes, and of one more of size 1, that begins with the samples; and in that order,
        the axes of fixed size, and those that may count positions.
        """
        declared = self.shape if len(self.shape) == len(shape) else ("",) * len(shape)
        first = declared.index(BATCH) if BATCH in declared else 0 if shape[:1] == (count,) else len(shape)
        order = [first, *(n for n in range(len(shape) + 1) if n != first)]
        inner = [(n, axis) for n, axis in enumerate(order) if n and axis < len(shape) and shape[axis] > 1]
        channels = [n for n, axis in inner if isinstance(declared[axis], int)]
        varying = [n for n, _ in inner if n not in channels]
        return order, channels, varying or (channels if len(channels) > 1 else [])

    def _kl(self, pair: Aligned) -> np.ndarray | None:
        """Of each row of classes."""
        if self.kl_axis is None:
            return None
        shape, rows = self._plain_kl
        if pair.tied or shape != pair.reference.shape or rows is None:
            return ScoreTally(self.kl_axis, self.scores.probabilities).add(pair.reference, pair.result)
        return rows

    def record(self, looks: int) -> Output:
        plain, comparable = self.plain, not math.isnan(self.plain.difference)
        parts = [Figure(part=WHOLE, metric="error", value=None, limit=self.limits.max_drift)]
        if self.sound:
            parts = [self._figure(ratio, metric, looks) for metric, ratio in self._ratios()]
        output = Output(
            name=self.name,
            dtype=self.dtype.name,
            error=finite(plain.error),
            max_abs=finite(plain.largest) if comparable else None,
            cosine=finite(plain.cosine) if comparable else None,
            class_axis=self.scores.axis,
            probabilities=self.scores.probabilities,
            logits=self.scores.certain,
            kl_axis=self.scores.kl_axis,
            bounded=self.scores.bounded,
            scores_reason=self.scores.reason,
            parts=parts,
            worst_part=max(parts, key=limit_used).part if parts else None,
            tied=self.tied / max(self.values, 1),
        )
        if self.scored:
            output.kl, output.top1_agreement = finite(self.scored.kl), self.scored.agreement
        if self.dtype.kind != "f":
            output.mismatch = self.differing / plain.count if comparable else 1.0
        return output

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
        if self.dtype.kind == "f":
            yield from (("error", ratio) for ratio in self._errors())
        allowance = _CLEAR_ALLOWANCE if self.decides else 1.0
        yield from (("mismatch", ratio) for ratio in self.labels.ratios(allowance))
        for ratio in self.real_labels.ratios(allowance) if self.guessed_padding else ():
            yield "mismatch", ratio._replace(part=f"{ratio.part} at {_REAL}")
        for name, part in self._parts():
            if self.readings[name].kl.any():
                yield "KL", Ratio(part, np.abs(self.readings[name].kl[:, 0]), self.readings[name].kl[:, 1])
        if self.lost.any():
            yield "mismatch", Ratio("the listed items", self.lost[:, 0], self.lost[:, 1], _CLEAR_ALLOWANCE)

    def _has(self, name: str) -> bool:
        return name in self.readings and bool(self.readings[name].channels.sums)

    def _parts(self) -> list[tuple[str, str]]:
        """The readings that are judged, each with the name of its positions."""
        found = [
            ("counted", _REAL if self._has("padded") else WHOLE),
            *[("real", _REAL)] * self.guessed_padding,
        ]
        return [(name, part) for name, part in found if self._has(name)]

    def _errors(self) -> Iterator[Ratio]:
        yield self.whole.against_size() if self.whole.sums else Ratio(WHOLE, *np.zeros((2, FOLDS)))
        variance = self.readings["counted"].channels.variance() if self._has("counted") else 0.0
        for name, part in self._parts():
            channels, at = self.readings[name].channels, "" if part == WHOLE else f" at {part}"
            floor = self.leads[0] / max(self.leads[1], 1)
            yield channels.against_deviation(f"the standard deviation{at}", not self.logits, floor)
            yield from (
                ratio._replace(part=ratio.part + at) for ratio in channels.ratios(self.scores.bounded)
            )
        yield from self.magnitudes.ratios()
        for name, sums in self.added.items():
            if 2 * sums[:, 1].sum() < sums[:, 2].sum():  # the input explains most of the output
                yield Ratio(f"what the model adds to {name}", sums[:, 0], sums[:, 1])
        if self._has("padded"):
            padded = self.readings["padded"].channels.against_deviation(
                "the padded positions", False, variance
            )
            yield padded._replace(allowance=_PADDING_ALLOWANCE)
        if self._has("masked"):
            yield self.readings["masked"].channels.against_deviation("the masked values", True, variance)


def _pieces(shape: tuple[int, ...], positions: list[int]) -> Iterator[tuple[slice, ...]]:
    """Indices that step along the first of `positions`, so that a vocabulary's logits take little memory."""
    if not positions:
        yield ()
        return
    axis = positions[0]
    step = max(1, _PIECE * shape[axis] // math.prod(shape))
    yield from ((*[slice(None)] * axis, slice(n, n + step)) for n in range(0, shape[axis], step))


def _centred(values: np.ndarray, live: np.ndarray, axis: int) -> np.ndarray:
    """A shift of all of a row's logits changes nothing."""
    total = np.where(live, values, 0).sum(axis, keepdims=True)
    return values - total / live.sum(axis, values.dtype, keepdims=True).clip(1)
