"""Samples at the longest size that the file accepts, which the data seldom shows.

New positions bring new activations, so a model with normalized linear layers is calibrated, searched and
judged on these too. Convolutions need none, since the guard tests each input, unless --shape-range asks.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from nnexport.errors import InputError, first_line
from nnexport.export import standard
from nnexport.export.editing import source
from nnexport.export.exporter import Exported
from nnexport.graph import axes
from nnexport.graph.conditions import broken, sizes_of
from nnexport.graph.graph import Graph
from nnexport.loading.data.split import Part, Split
from nnexport.precision.bounds import normalized_values
from nnexport.runtimes.scratch import Scratch
from nnexport.tensors import Axis, Batch, Range, Runner, is_ascending
from nnexport.verdict.shapes import agrees

_FARTHEST = 2048  # a sequence is tried up to this length, or to twice the data's
_MOST_FLOPS, _MOST_BYTES = 3e11, 256 << 20  # of a part's long samples together; and of one's outputs
_MOST_SAMPLES = 8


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
) -> Split:
    """An axis in the `profile` goes to its greatest size, and any other as far as the model does."""
    samples, model = split.held_out.samples, exported.model.graph
    normalized = normalized_values(model)
    is_fitted = bool(split.calibration) and any(
        x.op_type == "Linear" and source(x) in normalized for x in model
    )
    left_out = {*samples.batch_axes.items(), *split.layers.longest}  # a decoder has a test of its own
    groups = {name: x for name, x in axes.named_axes(graph.inputs).items() if left_out.isdisjoint(x)}
    if not (groups if is_fitted else groups.keys() & profile.keys()):
        return split
    sample, owners = graph.sample, [name for group in groups.values() for name, _ in group]
    sequences = [
        name
        for name, group in groups.items()
        if all(owners.count(x) == 1 and not is_ascending(sample[x]) for x, _ in group)
    ]
    seen = {name: max(sizes) for name, sizes in samples.sizes(groups).items()}
    sizes = seen | {name: profile[name][2] for name in groups if name in profile}

    def at(part: Part, sizes: Mapping[str, int], count: int = 1) -> LongPart:
        firsts = part.indices[:: max(len(part) // count, 1)][:count]
        by_axis = {axis: size for name, size in sizes.items() for axis in groups[name]}
        return LongPart(
            samples, firsts, 1, by_axis, pool=part.indices, sequences=[groups[x] for x in sequences]
        )

    def growth(sizes: Mapping[str, int]) -> float:
        """Against the graph's sample, of the input that grows most."""
        factors = {x: size / sample[x[0]].shape[x[1]] for name, size in sizes.items() for x in groups[name]}
        return max(math.prod(factor for (x, _), factor in factors.items() if x == name) for name in owners)

    run = scratch.open(standard.lowered(exported.model))
    if is_fitted and (free := [name for name in groups if name not in profile]):
        output_bytes = sum(y.nbytes for y in graph.original(sample).values())
        affordable = min(_MOST_FLOPS / max(sample_flops, 1), _MOST_BYTES / max(output_bytes, 1))
        own = seen[max(free, key=seen.__getitem__)]

        def grown(size: int) -> dict[str, int]:
            """Axes of one input keep their proportions. Sequences go to the same length."""
            return sizes | {x: size if x in sequences else seen[x] * size // own for x in free}

        def accepts(size: int) -> bool:
            batch = at(split.held_out, grown(size)).sample()
            return not broken(graph.conditions, sizes_of(batch)) and agrees(graph.original, run, batch)

        farthest = max(_FARTHEST * set(sequences).issuperset(free), 2 * own)
        while farthest > own and growth(grown(farthest)) > affordable:
            farthest = max(farthest // 2, own)
        if longest := _longest(cache(accepts), own, farthest):
            sizes = grown(longest)
        elif groups.keys().isdisjoint(profile):
            return split
    if groups.keys() & profile.keys() and not _takes(graph, run, at(split.held_out, sizes).sample()):
        return split
    count = int(np.clip(_MOST_FLOPS / max(sample_flops * growth(sizes), 1), 1, _MOST_SAMPLES))
    parts = {name: getattr(split, name) for name in ("held_out", *("calibration", "search") * is_fitted)}
    return replace(split, **{name: replace(x, larger=at(x, sizes, count)) for name, x in parts.items() if x})


def _takes(graph: Graph, run: Runner, batch: Batch) -> bool:
    """Whether the model takes this sample. If so the export has to, since the profile promises that size."""
    if broken(graph.conditions, sizes_of(batch)) or graph.original.attempt(batch) is None:
        return False
    try:
        run(batch)
    except Exception as error:  # the runtimes' errors share no base class
        shapes = ", ".join(f"{name} {x.shape}" for name, x in batch.items())
        message = f"The export does not run on {shapes}: {first_line(error)}\nGive a smaller --shape-range."
        raise InputError(message) from error
    return True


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
