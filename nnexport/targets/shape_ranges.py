"""The sizes that --shape-range gives, tried on the model."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from nnexport.errors import InputError
from nnexport.graph import axes
from nnexport.graph.conditions import broken, sizes_of
from nnexport.graph.graph import Graph
from nnexport.loading.data.samples import Samples
from nnexport.tensors import Range, named_ranges, resized

_MOST_ROWS = 32  # on which the model is tried


def given_profile(
    graph: Graph, samples: Samples, given: Mapping[str, Range], others: Collection[str] = ()
) -> dict[str, Range]:
    """The range of each axis that is `given`, or has to equal one that is. `others` may be named too."""
    groups, profile = axes.named_axes(graph.inputs), dict[str, Range]()
    for name in given:
        if name not in others and not named_ranges({name: given[name]}, graph.inputs):
            listed = ", ".join([*groups, *others])
            known = f"The dynamic axes are: {listed}." if listed else "Every axis is fixed."
            raise InputError(f"--shape-range names '{name}', which is not a dynamic axis. {known}")
    given, trial = named_ranges(given, graph.inputs), SizeTrial(graph, samples)
    for names in trial.tied(samples.sizes(groups)) if given else ():
        if chosen := [name for name in names if name in given]:
            profile |= dict.fromkeys(names, _checked(trial, names, chosen, given))
    for corner in range(3):
        sizes = {axis: sizes[corner] for name, sizes in profile.items() for axis in groups[name]}
        for condition in broken((x for x in graph.conditions if sizes.keys() >= set(x.axes)), sizes):
            raise InputError(
                f"The model was captured for {condition.text(graph.inputs)}, and --shape-range goes beyond "
                "that. Give a range that stays within it."
            )
    return profile


class SizeTrial:
    """Runs the original model on one sample, cut or repeated to other sizes."""

    def __init__(self, graph: Graph, samples: Samples) -> None:
        self._original, self._sample = graph.original, samples[0]
        self._conditions = graph.conditions
        self._groups = axes.named_axes(graph.inputs)
        self._batch_axes = set(samples.batch_axes.items())

    def accepts(self, names: Sequence[str], size: int) -> bool:
        chosen = [axis for name in names for axis in self._groups[name]]
        if self._batch_axes.issuperset(chosen):  # rows are independent, so a huge batch tells no more
            size = min(size, _MOST_ROWS)
        batch = resized(self._sample, chosen, size)
        if self._original.attempt(batch) is not None:
            return True
        # An integer input may hold lengths, which have to be cut with the sequences.
        clipped = {name: x.clip(None, size) for name, x in batch.items() if x.dtype in (np.int32, np.int64)}
        return bool(clipped) and self._original.attempt(batch | clipped) is not None

    def is_captured(self, names: Sequence[str], size: int) -> bool:
        chosen = (axis for name in names for axis in self._groups[name])
        return not broken(self._conditions, sizes_of(self._sample) | dict.fromkeys(chosen, size))

    def tied(self, seen: Mapping[str, list[int]]) -> Iterator[list[str]]:
        """Axes may have to be equal without the trace saying so. Those share one range."""
        pending = list(seen)
        while pending:
            name = pending[0]
            alike = [other for other in pending if seen[other] == seen[name]]
            own = seen[name][0]
            others = [size for size in (own // 2, 2 * own) if size > 1]  # a size of 1 would broadcast
            free = len(alike) == 1 or any(self.accepts([name], size) for size in others)
            names = [name] if free else alike
            pending = [other for other in pending if other not in names]
            yield names


def _checked(trial: SizeTrial, names: list[str], chosen: list[str], given: Mapping[str, Range]) -> Range:
    if len({given[name] for name in chosen}) > 1:
        raise InputError(f"The axes {' and '.join(chosen)} have to be equal. Give them one --shape-range.")
    for size in dict.fromkeys(given[chosen[0]]):
        if not trial.accepts(names, size):
            raise InputError(
                f"--shape-range {chosen[0]} includes size {size}, at which the model itself fails. "
                "Give only sizes that it accepts."
            )
    return given[chosen[0]]
