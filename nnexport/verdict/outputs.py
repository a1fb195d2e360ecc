"""Drift of a model's outputs from those of the original: the plain figures, and those that are judged."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from nnexport.graph.original import Original
from nnexport.report.wording import WHOLE, limit_used
from nnexport.results.records import Figure, Metric, Output
from nnexport.tensors import BATCH, Batch, Dims
from nnexport.verdict import informative
from nnexport.verdict.agreement import alike, beyond_noise, difference
from nnexport.verdict.expected import Expected, Reference
from nnexport.verdict.metrics import ScoreTally, Tally, finite
from nnexport.verdict.parts import FOLDS, Estimate, Labels, Loudness, Spread, estimate, leave_one_out
from nnexport.verdict.ties import Aligned, align

_PADDING_ALLOWANCE = 2  # padded positions are seldom read, but the file must not give nonsense there
# Scores with the budget's error flip about a third as many clear decisions as the budget's own figure.
_CLEAR_ALLOWANCE = 1 / 3
_FLOAT_TIES = 1e-4


class Scores(NamedTuple):
    """Whether an output holds class or token scores (then `axis` is set), and why we think so."""

    reason: str
    axis: int | None = None
    probabilities: bool = False
    certain: bool = False  # so only the differences between its classes matter


def compare_outputs(
    cases: Iterable[tuple[Batch, Expected, Batch]],
    scores: Mapping[str, Scores],
    shapes: Mapping[str, Dims],
    limits: tuple[float, float | None],
) -> list[Output]:
    """`shapes` are those that the file declares for its inputs and outputs; `limits`, of error and of KL."""
    drifts = {name: _Drift(name, kind, shapes.get(name, ()), *limits) for name, kind in scores.items()}
    for batch, expected, actual in cases:
        aligned = align(expected, actual)
        axes = {name: shapes[name].index(BATCH) for name in batch if BATCH in shapes.get(name, ())}
        inputs = {name: np.moveaxis(batch[name], axis, 0) for name, axis in axes.items()} or batch
        for name, drift in drifts.items():
            drift.add_plain(expected.outputs[name], actual[name])
            drift.add_judged(aligned.get(name), expected, inputs)
    return [drift.record() for drift in drifts.values() if drift.plain.count]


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


class _Drift:
    """One output, batch after batch."""

    def __init__(self, name: str, scores: Scores, shape: Dims, max_drift: float, max_kl: float | None):
        self.name, self.scores, self.shape = name, scores, shape
        self.max_drift, self.max_kl = max_drift, max_kl
        self.logits = scores.certain and max_kl is not None
        self.plain, self.differing, self.dtype = Tally(), 0, np.dtype(np.float32)
        self.scored = None if scores.axis is None else ScoreTally(scores.axis, scores.probabilities)
        self._plain_kl: tuple[np.ndarray, np.ndarray | None] | None = None
        self.samples = self.values = self.tied = 0
        self.sound, self.decides = True, False
        self.spreads: dict[str, Spread] = {}
        self.loudness, self.labels = Loudness(), Labels()
        # A trained classifier's winner stands far out from the other classes, whose spread matters little. So
        # the spread of logits is at least that of the normal scores whose best would lead by as much.
        self.leads = np.zeros(2)
        self.kl, self.lost = np.zeros((2, FOLDS, 2))  # each is a total and a count, by fold

    def add_plain(self, reference: np.ndarray, result: np.ndarray) -> None:
        self.dtype = reference.dtype
        self.plain.add(reference, result)
        if self.scored:
            self._plain_kl = reference, self.scored.add(reference, result)
        if reference.dtype.kind != "f" and alike(reference, result):
            self.differing += int((reference.ravel() != result.ravel()).sum())

    def add_judged(self, pair: Aligned | None, expected: Expected, inputs: Batch) -> None:
        if pair is None:
            self.sound = False
            return
        count = next((len(x) for x in inputs.values() if x.ndim), 1)
        order, channels, positions = self._layout(pair.reference.shape, count)
        reference, result = (y[..., None].transpose(order) for y in (pair.reference, pair.result))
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
        padded = informative.padding(inputs, reference.shape, positions)
        real = np.broadcast_to(True if padded is None else ~padded, reference.shape)
        if self.dtype.kind != "f":
            self.labels.add(folds, reference, result, real)
            return
        live = ~informative.filled(reference, result)
        error = np.where(live, beyond_noise(reference, result, expected.noise.get(self.name, 0.0)), 0)
        if not np.isfinite(error).all():
            self.sound = False
            return
        low = informative.masked(reference) & live
        live &= ~low
        classes = None if self.scores.axis is None else order.index(self.scores.axis)
        if classes is not None and self.max_kl is not None:
            self._add_kl(folds, pair, order, (real & (reference > -1e5)).any(classes, keepdims=True))

        def add(part: str, where: np.ndarray, axes: list[int]) -> None:
            self.spreads.setdefault(part, Spread(axes, order)).add(folds, values, error, where)

        values = reference
        add("all", live, [])
        add("masked", low, channels)
        if self.logits and classes is not None:
            values, error, channels = _centred(values, live, classes), _centred(error, live, classes), []
            leads = np.where(live & real, values, -np.inf).max(classes)
            leads = leads[np.isfinite(leads)] ** 2 / (2 * math.log(max(values.shape[classes], 2)))
            self.leads += leads.sum(), leads.size
        add("real", live & real, channels)
        if padded is not None:
            add("padded", live & ~real, channels)
        if not self.logits:
            self.loudness.add(values, error, live & real)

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

    def _add_kl(self, folds: np.ndarray, pair: Aligned, order: list[int], counted: np.ndarray) -> None:
        """Padded and fully masked rows would dilute it."""
        assert self.scored and self._plain_kl
        plain, rows = self._plain_kl
        if pair.tied or plain.shape != pair.reference.shape or rows is None:
            rows = ScoreTally(self.scored.axis, self.scored.probabilities).add(pair.reference, pair.result)
        if rows is not None:
            terms = (np.where(counted, rows[..., None].transpose(order), 0), counted)
            np.add.at(self.kl, folds, np.stack([x.reshape(len(folds), -1).sum(1) for x in terms], 1))

    def record(self) -> Output:
        plain, comparable = self.plain, not math.isnan(self.plain.difference)
        parts = list(self._figures())
        output = Output(
            name=self.name,
            dtype=self.dtype.name,
            error=finite(plain.error),
            max_abs=finite(plain.largest) if comparable else None,
            cosine=finite(plain.cosine) if comparable else None,
            class_axis=self.scores.axis,
            probabilities=self.scores.probabilities,
            logits=self.scores.certain,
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

    def _figures(self) -> Iterator[Figure]:
        if not self.sound:
            yield Figure(part=WHOLE, metric="error", value=None, limit=self.max_drift)
            return
        allowance = _CLEAR_ALLOWANCE if self.decides else 1.0
        if self.dtype.kind != "f":
            found = self.labels.estimates(self.max_drift, allowance)
            yield from (_figure(x, "mismatch", self.max_drift) for x in found)
        else:
            yield from (_figure(x, "error", self.max_drift) for x in self._errors())
        if self.max_kl is not None and self.kl.any():
            part = "the real positions" if self._has("padded") else WHOLE
            yield _figure(_mean(part, self.kl), "KL", self.max_kl)
        if self.lost.any():
            yield _figure(_mean("the listed items", self.lost, _CLEAR_ALLOWANCE), "mismatch", self.max_drift)

    def _has(self, part: str) -> bool:
        return part in self.spreads and bool(self.spreads[part].sums)

    def _errors(self) -> Iterator[Estimate]:
        if not self._has("all"):
            yield Estimate(WHOLE, 0.0, 0.0, 0.0)
        else:
            yield estimate(WHOLE, self.spreads["all"].against_size())
        if self._has("real"):
            real = self.spreads["real"]
            part = "the real positions' spread" if self._has("padded") else "the spread"
            yield estimate(part, real.against_spread(not self.logits, self.leads[0] / max(self.leads[1], 1)))
            yield from real.channels(self.max_drift)
            yield from self.loudness.quiet()
            yield from self.loudness.within(real.variance())
        if self._has("padded"):
            figures = self.spreads["padded"].against_spread(False, self.spreads["real"].variance())
            yield estimate("the padded positions", figures, _PADDING_ALLOWANCE)
        if self._has("masked"):
            figures = self.spreads["masked"].against_spread(True, self.spreads["real"].variance())
            yield estimate("the masked values", figures)


def _centred(values: np.ndarray, live: np.ndarray, axis: int) -> np.ndarray:
    """A shift of all of a row's logits changes nothing."""
    total = np.where(live, values, 0).sum(axis, keepdims=True)
    return values - total / live.sum(axis, values.dtype, keepdims=True).clip(1)


def _mean(part: str, sums: np.ndarray, allowance: float = 1.0) -> Estimate:
    total, count = leave_one_out(sums, np.asarray(sums.any(1))).T
    return estimate(part, np.abs(total) / np.maximum(count, 1), allowance)


def _figure(found: Estimate, metric: Metric, budget: float) -> Figure:
    return Figure(
        part=found.part,
        metric=metric,
        value=finite(found.value),
        low=min(found.low, 1e30) if found.low >= 0 else 0.0,
        high=finite(found.high),
        limit=found.allowance * budget,
        picked=found.picked,
    )
