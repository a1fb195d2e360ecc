"""Divide the samples among calibration, the search and the final measurement."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, pairwise

import numpy as np

from nnexport.errors import InputError
from nnexport.loading.data.samples import Samples
from nnexport.results.records import Data
from nnexport.tensors import Axis, Batch, Range, digest, resized, resized_with_lengths

# For each purpose: the FLOPs that it may spend on one run over its samples, and the fewest and most samples.
_CALIBRATION = (1.2e12, 32, 512)
_SEARCH = (2.5e11, 24, 256)
_HELD_OUT = (5e11, 64, 1024)  # at the first look
_MOST_DRAWN = 16  # times as many, while the verdict is in doubt
_LAYERS = (4e10, 4, 64)
_BATCH = (5e10, 1, 16)
_SMALL_BATCH = (1e9, 1, 16)  # where inner values are kept
_GRADIENT_BATCHES = 4
_INNER_TOKENS = 64  # of a language model's sample, where every layer's values are in memory at once
_SERVED = (6e10, 1, 256)
_FEWEST_TO_CALIBRATE = 8  # ranges from fewer samples clip too much of what comes later
_LAYER_SAMPLES = 16
_USUAL_SHARE = 0.1  # real data may hold so many copies or blank samples without a warning
_NONE_HELD_OUT = "With a single distinct sample, nothing could be held out. Give --data more of them."
_MOST_MEASURED = 256  # samples of which the median size is taken
_MOST_STACKED = 9  # and the median peak
_MOST_COMPARED = 8192  # far more than a split uses, so copies among the rest do no harm


@dataclass
class Part:
    """Some of the samples. Iterating reads them in small batches."""

    samples: Samples
    indices: Sequence[int]
    batch_size: int = 1
    sizes: Mapping[Axis, int] = field(default_factory=dict)  # the samples are repeated or cut to these
    larger: "Part | None" = None  # some of the same samples, at the longest size that the file accepts
    first_draw: int | None = None  # so many are judged first; None for all
    longest: Mapping[Axis, int] = field(default_factory=dict)  # and cut to these
    states: Mapping[int, Batch] = field(default_factory=dict)  # by sample, inputs that replace its own

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Batch]:
        for group in self.groups():
            batch = self.samples.stack(group)
            for name, x in self.states.get(group[0], {}).items():
                rows, along = [self.states[n][name] for n in group], self.samples.batch_axes.get(name)
                batch[name] = x if along is None else np.concatenate(rows, along)
            for axis, size in self.sizes.items():
                batch = resized(batch, [axis], size)
            for (name, n), size in self.longest.items():
                batch = resized(batch, [(name, n)], min(size, batch[name].shape[n]))
            yield batch

    def groups(self) -> Iterator[list[int]]:
        """The samples of each batch."""
        return chain.from_iterable(self.draws())

    def draws(self) -> Iterator[list[list[int]]]:
        """`groups`, in draws that each double the number of samples so far."""
        start, stop, size = 0, self.first_draw or len(self), self.batch_size
        while start < len(self):
            by_shape = defaultdict(list)
            for index in self.indices[start:stop]:
                by_shape[tuple(self.samples.shapes(index).values())].append(index)
            yield [alike[n : n + size] for alike in by_shape.values() for n in range(0, len(alike), size)]
            start, stop = stop, 2 * stop

    def identity(self) -> list:
        """Which of the samples it holds, and in what form: for a key of the cache."""
        own = {name: x for name, x in vars(self).items() if name not in ("samples", "larger")}
        return [own, self.larger.identity() if self.larger else None]

    def sample(self) -> Batch:
        """The first one."""
        return next(iter(self.first(1)))

    def first(self, count: int, batch_size: int | None = None) -> "Part":
        return replace(
            self, indices=self.indices[:count], batch_size=batch_size or self.batch_size, larger=None
        )


@dataclass
class Split:
    calibration: Part  # empty where the samples are synthetic or too few
    search: Part
    held_out: Part
    layers: Part  # the first of `held_out`: comparing every layer costs more than comparing the outputs
    distinct: int
    warnings: list[str]
    most_served: int = 1  # samples in a call that is timed
    ranges: Mapping[Axis, Range] = field(default_factory=dict)  # of --shape-range
    tokens: str | None = None  # of a decoder, the input that grows as it generates

    @cached_property
    def served(self) -> Batch:
        """What is planned for and timed: the usual batch, at the usual size of each axis that has a range."""
        batch = self._usual_batch()
        for axis, (_, size, _) in self.ranges.items():
            batch = resized_with_lengths(batch, [axis], size)
        return batch

    def _usual_batch(self) -> Batch:
        """The data's own batch of median size; of a single table, one sample.

        Its values have the median peak too, since an unusual sample may take a file's slow branch.
        """
        samples, starts = self.held_out.samples, self.held_out.samples.starts
        batches: list[Sequence[int]] = [
            range(start, min(stop, start + self.most_served)) for start, stop in pairwise(starts)
        ]
        if samples.synthetic or len(batches) == 1 or max(map(len, batches)) == 1:
            batches = [[index] for index in self.held_out.indices[:_MOST_MEASURED]]
        sizes = [len(rows) * sum(map(math.prod, samples.shapes(rows[0]).values())) for rows in batches]
        usual = statistics.median_high(sizes)
        alike = [rows for rows, size in zip(batches, sizes, strict=True) if size == usual][:_MOST_STACKED]
        return sorted(map(samples.stack, alike), key=_peak)[(len(alike) - 1) // 2]

    def for_gradients(self) -> Part:
        """A few samples that the verdict does not see."""
        count = min(_GRADIENT_BATCHES * self.layers.batch_size, max(len(self.layers), 2))
        some = (self.calibration or self.search).first(count)
        return replace(some, batch_size=self.layers.batch_size, longest=self.layers.longest)

    def record(self, judged: int) -> Data:
        """`judged` are those of the held-out samples that the verdict drew."""
        samples = self.held_out.samples
        counts = {name: len(part) for name, part in vars(self).items() if isinstance(part, Part)}
        return Data(
            synthetic=samples.synthetic,
            total=len(samples),
            distinct=self.distinct,
            sample_rate=samples.sample_rate,
            **counts | {"held_out": judged},
        )


def _peak(batch: Batch) -> float:
    floats = (x for x in batch.values() if x.dtype.kind == "f")
    return sum(float(np.abs(x).max(initial=0, where=np.isfinite(x))) for x in floats)


def split_samples(
    samples: Samples,
    flops: float,
    *,
    batched: bool,
    lossy: bool,
    effort: int = 1,
    tokens: str | None = None,
    ranges: Mapping[Axis, Range] | None = None,
) -> Split:
    """Two fifths calibrate, a fifth guides the search, and the rest is held out for the verdict.

    `flops` is the cost of one sample. Each part is capped by it, so time stops growing with the data. A
    seeded shuffle keeps data that is sorted by class from biasing any part. Without a `lossy` step
    nothing is fitted, and every sample may serve for measuring. `effort` multiplies the cap on calibration.
    A language model answers at each of its `tokens`, so half as many of its samples are judged at first.
    """

    def cap(work: float, fewest: int, most: int) -> int:
        return int(np.clip(work / max(flops, 1), fewest, most))

    def judged(work: float, fewest: int, most: int) -> int:
        return cap(work, fewest // (2 if tokens else 1), most)

    ranges = ranges or {}
    order, warnings = _usable(samples, np.random.default_rng(0).permutation(len(samples)).tolist(), ranges)
    calibrates = lossy and not samples.synthetic and len(order) >= _FEWEST_TO_CALIBRATE
    calibration = min(math.ceil(0.4 * len(order)), effort * cap(*_CALIBRATION)) if calibrates else 0
    end = calibration + (min((len(order) - calibration + 1) // 3, judged(*_SEARCH)) if lossy else 0)
    most_rows = [ranges[axis][2] for axis in samples.batch_axes.items() if axis in ranges]
    size, small = (min([cap(*limits), *most_rows]) if batched else 1 for limits in (_BATCH, _SMALL_BATCH))
    held_out = Part(
        samples, order[end : end + _MOST_DRAWN * cap(*_HELD_OUT)], size, first_draw=judged(*_HELD_OUT)
    )
    search = order[calibration:end] or (order if lossy else [])  # a single sample has to serve both
    return Split(
        Part(samples, order[:calibration], size),
        Part(samples, search, size),
        held_out,
        replace(held_out.first(judged(*_LAYERS), small), longest=_cut(tokens)),
        len(order),
        warnings + [_NONE_HELD_OUT] * (lossy and len(order) == 1),
        cap(*_SERVED) if batched else 1,
        ranges,
        tokens,
    )


def samples_for(held_out: int) -> int:
    """How many samples in all leave so many to be held out, whatever the model."""
    return min(math.ceil(held_out / 0.4) + 1, held_out + _CALIBRATION[2] + _SEARCH[2])


def _cut(tokens: str | None) -> dict[Axis, int]:
    return {(tokens, 1): _INNER_TOKENS} if tokens else {}


def all_held_out(
    samples: Samples, tokens: str | None = None, ranges: Mapping[Axis, Range] | None = None
) -> Split:
    """For measuring a result again. The layers are compared on a few samples, spread over the data."""
    order, warnings = _usable(samples, range(len(samples)), ranges or {})
    some = [order[n] for n in np.unique(np.linspace(0, len(order) - 1, _LAYER_SAMPLES).astype(int))]
    nothing = Part(samples, [])
    layers = Part(samples, some, longest=_cut(tokens))
    held_out = Part(samples, order)
    return Split(nothing, nothing, held_out, layers, len(order), warnings, ranges=ranges or {}, tokens=tokens)


def _usable(
    samples: Samples, order: Sequence[int], ranges: Mapping[Axis, Range]
) -> tuple[list[int], list[str]]:
    """`order` without copies and without the samples that the file refuses; and warnings."""
    inside = list(order)
    for (name, axis), (least, _, most) in ranges.items():
        if samples.batch_axes.get(name) != axis:
            inside = [index for index in inside if least <= samples.shapes(index)[name][axis] <= most]
            if not inside:
                raise InputError(
                    f"No sample fits --shape-range, by which axis {axis} of {name} has a size from "
                    f"{least} to {most}. Give samples of the sizes that you serve."
                )
    distinct, warnings = _distinct(samples, inside)
    if outside := len(order) - len(inside):
        warnings.append(f"Left out {outside:,} of {len(order):,} samples, whose sizes --shape-range refuses.")
    return distinct, warnings


def _distinct(samples: Samples, order: Sequence[int]) -> tuple[list[int], list[str]]:
    """`order` without copies, which would land on both sides of the split; and warnings."""
    first: dict[str, int] = {}
    constant = 0
    for index in order[:_MOST_COMPARED]:
        sample = samples[index]
        first.setdefault(digest(sample), index)
        several = [x for x in sample.values() if x.size > 1]
        constant += bool(several) and all(x.min() == x.max() for x in several)
    distinct, compared = [*first.values(), *order[_MOST_COMPARED:]], min(len(order), _MOST_COMPARED)
    warnings = list(samples.warnings)
    if len(first) < (1 - _USUAL_SHARE) * compared:
        warnings.append(
            f"The samples are repeated: only {len(distinct):,} of {len(order):,} "
            f"{'is' if len(distinct) == 1 else 'are'} distinct. Duplicates were removed."
        )
    if constant > compared / 2 or (constant > _USUAL_SHARE * compared and constant > 1):
        warnings.append(
            f"{constant:,} of {compared:,} samples are constant, like a dummy batch of zeros, so the figures "
            "say little about real inputs. Give --data real ones."
        )
    return distinct, warnings
