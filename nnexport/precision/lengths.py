"""Samples at the longest size that the file accepts, which the data seldom shows.

New positions bring new activations, so a model with normalized linear layers is calibrated, searched and
judged on these too. Convolutions need none, since the guard tests each input, unless --shape-range asks.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from nnexport.cache import Cache
from nnexport.errors import InputError, first_line
from nnexport.export import standard
from nnexport.export.editing import source
from nnexport.export.exporter import Exported
from nnexport.graph import axes
from nnexport.graph.conditions import broken, sizes_of
from nnexport.graph.cost import largest_value
from nnexport.graph.graph import Graph
from nnexport.loading.data.split import Part, Split
from nnexport.precision.bounds import normalized_values
from nnexport.runtimes.scratch import Scratch
from nnexport.tensors import Axis, Batch, Range, Runner, is_ascending
from nnexport.verdict.shapes import agrees

_FARTHEST = 2048  # a sequence is tried up to this length, or to twice the data's
_MOST_FLOPS, _MOST_VALUES = 1e12, 64 << 20  # of one long sample, and in one of its tensors
_PART_FLOPS, _MOST_SAMPLES = 3e11, 8  # for the long samples of a part


@dataclass
class LongPart(Part):
    """Each sample is continued with those that follow it in `pool`, and then repeated, up to `sizes`."""

    pool: Sequence[int] = ()
    sequences: Sequence[Sequence[Axis]] = ()  # each with the axes that count its positions

    def __iter__(self) -> Iterator[Batch]:
        for (index,), batch in zip(self.groups(), super().__iter__(), strict=True):
            start = self.pool.index(index)
            for group in self.sequences:
                following = (self.samples[n] for n in (*self.pool[start:], *self.pool[:start]))
                batch |= _joined(following, group, self.sizes[group[0]])
            yield batch


def _joined(samples: Iterator[Batch], group: Sequence[Axis], size: int) -> Batch:
    """The first sample's two ends, where a text has its special tokens, around the middle of each sample."""
    pieces = ([x.swapaxes(0, axis) for name, axis in group for x in [sample[name]]] for sample in samples)
    first = _without_padding(next(pieces))
    parts = [[x[: max(len(x) - 1, 1)]] for x in first]
    while sum(map(len, parts[0])) < size and (piece := next(pieces, None)):
        for own, x in zip(parts, _without_padding(piece), strict=True):
            own.append(x[1:-1])
    found = {}
    for (name, axis), own, end in zip(group, parts, first, strict=True):
        body = np.concatenate(own)
        places = np.concatenate([[0], 1 + np.arange(size) % max(len(body) - 1, 1)])[: size - 1]
        whole = np.concatenate([body.take(places, 0, mode="clip"), end[-1:]])
        found[name] = np.ascontiguousarray(whole.swapaxes(0, axis))
    return found


def _without_padding(inputs: list[np.ndarray]) -> list[np.ndarray]:
    """Neighbouring positions that are equal in every input count as padding. A wrong guess does no harm."""
    equal = np.all([(x[1:] == x[:-1]).all(tuple(range(1, x.ndim))) for x in inputs], axis=0)
    real = ~(np.append(equal, False) | np.insert(equal, 0, False))
    return [x[real] for x in inputs] if real.any() else inputs


def with_long_samples(
    split: Split,
    graph: Graph,
    exported: Exported,
    profile: Mapping[str, Range],
    sample_flops: float,
    scratch: Scratch,
    kept: Cache,
) -> Split:
    """An axis in the `profile` goes to its greatest size, and any other as far as the model does."""
    normalized = normalized_values(exported.model.graph)
    linears = (node for node in exported.model.graph if node.op_type == "Linear")
    is_fitted = bool(split.calibration) and any(source(node) in normalized for node in linears)
    left_out = {*split.held_out.samples.batch_axes.items(), *([(split.tokens, 1)] if split.tokens else [])}
    groups = {name: x for name, x in axes.named_axes(graph.inputs).items() if left_out.isdisjoint(x)}
    given = {name: profile[name][2] for name in groups if name in profile}
    if not (groups if is_fitted else given):
        return split
    opened = cache(lambda: scratch.open(standard.lowered(exported.model)))
    lengthening = _Lengthening(graph, groups, split.held_out, sample_flops, opened)
    seen = {name: max(sizes) for name, sizes in split.held_out.samples.sizes(groups).items()}
    free = [name for name in groups if name not in given and is_fitted]
    kept = kept.at(
        seen | given, free, [x.text(graph.inputs) for x in graph.conditions], stage="longest sizes"
    )
    longest = kept.kept(lambda: lengthening.longest(seen | given, free) or {})
    sizes = longest or (seen | given if given else None)
    if sizes is None or (given and not lengthening.runs_as_promised(sizes)):
        return split
    parts = {name: getattr(split, name) for name in ("held_out", *("calibration", "search") * is_fitted)}
    return replace(split, **{name: replace(x, larger=lengthening.of(x, sizes)) for name, x in parts.items()})


_Sizes = dict[str, int]  # by the axes' names


@dataclass
class _Lengthening:
    """Finds how far the axes of `groups` can grow, by trying the first sample of `trial`."""

    graph: Graph
    groups: Mapping[str, Sequence[Axis]]
    trial: Part
    sample_flops: float
    opened: Callable[[], Runner]  # the float export

    @cached_property
    def sequences(self) -> list[str]:
        """The axes that are their inputs' only dynamic one, unlike a picture's."""
        owners = [name for group in self.groups.values() for name, _ in group]
        alone = {x for x in owners if owners.count(x) == 1 and not is_ascending(self.graph.sample[x])}
        return [name for name, group in self.groups.items() if alone.issuperset(x for x, _ in group)]

    def longest(self, sizes: _Sizes, free: list[str]) -> _Sizes | None:
        """The `free` axes grow together, as they may have to be equal, and then each sequence alone."""
        found = self._grown(sizes, free) if free else None
        for name in (name for name in free if name in self.sequences and free[1:]):
            found = self._grown(found or sizes, [name], limit=max(_FARTHEST, 2 * sizes[name])) or found
        return found

    def runs_as_promised(self, sizes: _Sizes) -> bool:
        """Whether the model takes these sizes. If so the export has to, since a profile names them."""
        batch = self._part(self.trial, sizes).sample()
        if broken(self.graph.conditions, sizes_of(batch)) or self.graph.original.attempt(batch) is None:
            return False
        try:
            self.opened()(batch)
        except Exception as error:  # the runtimes' errors share no base class
            shapes = ", ".join(f"{name} {x.shape}" for name, x in batch.items())
            raise InputError(
                f"The export does not run on {shapes}: {first_line(error)}\nGive a smaller --shape-range."
            ) from error
        return True

    def of(self, part: Part, sizes: _Sizes) -> LongPart | None:
        """Integers beside the sequences may be lengths or indices, which suit only some long samples."""
        count = int(np.clip(_PART_FLOPS / max(self._flops(sizes), 1), 1, _MOST_SAMPLES))
        long = self._part(part, sizes, count)
        joined = {x for name in self.sequences for x, _ in self.groups[name]}
        if any(x.dtype.kind == "i" for name, x in self.graph.sample.items() if name not in joined):
            alone = {n: replace(long, indices=[n]) for n in long.indices}
            long.indices = [
                n for n, x in alone.items() if self.graph.original.attempt(x.sample()) is not None
            ]
        return long or None

    def _grown(self, sizes: _Sizes, names: list[str], limit: int | None = None) -> _Sizes | None:
        """Sequences go to one length, and other axes keep their proportions."""
        own = max(sizes[name] for name in names)

        def at(size: int) -> _Sizes:
            return sizes | {x: size if x in self.sequences else sizes[x] * size // own for x in names}

        def accepts(size: int) -> bool:
            batch = self._part(self.trial, at(size)).sample()
            is_captured = not broken(self.graph.conditions, sizes_of(batch))
            return is_captured and agrees(self.graph.original, self.opened(), batch)

        farthest = limit or max(_FARTHEST * set(self.sequences).issuperset(names), 2 * own)
        while farthest > own and not self._is_affordable(at(farthest)):
            farthest = max(farthest // 2, own)
        size = _longest(cache(accepts), own, farthest)
        return None if size is None else at(size)

    def _part(self, part: Part, sizes: _Sizes, count: int = 1) -> LongPart:
        firsts = part.indices[:: max(len(part) // count, 1)][:count]
        sequences = [self.groups[name] for name in self.sequences]
        return LongPart(part.samples, firsts, 1, self._by_axis(sizes), pool=part.indices, sequences=sequences)

    def _by_axis(self, sizes: _Sizes) -> dict[Axis, int]:
        return {axis: size for name, size in sizes.items() for axis in self.groups[name]}

    def _is_affordable(self, sizes: _Sizes) -> bool:
        values = largest_value(self.graph, sizes_of(self.graph.sample) | self._by_axis(sizes))
        return values <= _MOST_VALUES and self._flops(sizes) <= _MOST_FLOPS

    def _flops(self, sizes: _Sizes) -> float:
        """Roughly: they follow the input that grows most."""
        growth = dict.fromkeys(self.graph.sample, 1.0)
        for (name, axis), size in self._by_axis(sizes).items():
            growth[name] *= size / max(self.graph.sample[name].shape[axis], 1)
        return self.sample_flops * max(growth.values())


def _longest(accepts: Callable[[int], bool], own: int, farthest: int) -> int | None:
    """From the far end, because a size that fails costs little. Most tables end at a power of two."""
    halves = (size for n in range(farthest.bit_length()) if (size := farthest >> n) > own)
    if (good := next(filter(accepts, (*halves, own)), None)) is None:
        return None
    bad = min(2 * good, farthest) if good < farthest and accepts(good + 1) else good
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if accepts(middle) else (good, middle)
    return good
