"""The optimization profile: the least, the usual and the greatest size of each dynamic axis."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import median_low

import numpy as np

from nnexport.errors import InputError
from nnexport.graph import axes
from nnexport.graph.conditions import Condition, broken, sizes_of
from nnexport.graph.graph import Graph
from nnexport.loading.data.samples import Samples
from nnexport.loading.data.split import Part
from nnexport.report.records import Range
from nnexport.tensors import TensorSpec, resized

_BATCH = (1, 8, 32)  # data does not tell the batch size in service; `nnexport run` uses up to 32
_IMAGE_RANK = 4


def make_profile(graph: Graph, samples: Samples, given: Mapping[str, Range]) -> dict[str, Range]:
    """Ranges that are not `given` come from the data. All are tried on the original model."""
    groups = axes.named_axes(graph.inputs)
    by_number = {f"{x}_{axis}": name for name, group in groups.items() for x, axis in group}
    given = {name if name in groups else by_number.get(name, name): sizes for name, sizes in given.items()}
    for name in given:
        if name not in groups:
            known = f"The dynamic axes are: {', '.join(groups)}." if groups else "Every axis is fixed."
            raise InputError(f"--shape-range names '{name}', which is not a dynamic axis. {known}")
    seen = samples.sizes(groups)
    trial = _SizeTrial(graph, samples)
    profile: dict[str, Range] = {}
    for names in trial.tied(seen):
        if chosen := [name for name in names if name in given]:
            sizes = _checked(trial, names, chosen, given)
        elif set(groups[names[0]]) & set(samples.batch_axes.items()):
            sizes = _for_batch(trial, names)
        else:
            is_image = all(len(samples.shapes(0)[x]) >= _IMAGE_RANK for x, _ in groups[names[0]])
            sizes = _from_data(trial, names, seen[names[0]], widen=not is_image)
        profile |= dict.fromkeys(names, sizes)
    return _within_conditions(graph, {name: profile[name] for name in groups}, samples, given)


def _within_conditions(
    graph: Graph, profile: dict[str, Range], samples: Samples, given: Mapping[str, Range]
) -> dict[str, Range]:
    """The builder runs the file's size check at the profile's corners. A batch that we chose gives way."""
    groups = axes.named_axes(graph.inputs)

    def unmet() -> list[Condition]:
        corners = ({axis: profile[name][n] for name in groups for axis in groups[name]} for n in range(3))
        return [condition for sizes in corners for condition in broken(graph.conditions, sizes)]

    rows = [
        name for name in groups if name not in given and set(groups[name]) & set(samples.batch_axes.items())
    ]
    while rows and unmet() and (most := profile[rows[0]][2] // 2):
        profile |= dict.fromkeys(rows, (1, min(_BATCH[1], most), most))
    if remaining := unmet():
        sizes = " ".join(f"{name}={':'.join(map(str, sizes))}" for name, sizes in profile.items())
        raise InputError(
            f"The model was captured for {remaining[0].text(graph.inputs)}, and the engine's sizes {sizes} "
            "go beyond that. Give a --shape-range that stays within it."
        )
    return profile


def within_profile(profile: Mapping[str, Range], inputs: Sequence[TensorSpec], part: Part) -> Part:
    """The samples that the engine takes, in batches of a size that it takes."""
    named = [
        (x.name, n, profile[str(size)]) for x in inputs for n, size in enumerate(x.shape) if size in profile
    ]
    rows = [sizes for name, axis, sizes in named if part.samples.batch_axes.get(name) == axis]
    size = min(max(part.batch_size, rows[0][0]), rows[0][2]) if rows else part.batch_size
    groups: dict[tuple, list[int]] = {}
    for index in part.indices:
        shapes = part.samples.shapes(index)
        others = ((shapes[x][n], sizes) for x, n, sizes in named if part.samples.batch_axes.get(x) != n)
        if all(least <= actual <= most for actual, (least, _, most) in others):
            groups.setdefault(tuple(shapes.values()), []).append(index)
    for group in groups.values():
        if rows and (rest := len(group) % size) < rows[0][0]:
            del group[len(group) - rest :]
    return replace(part, indices=[index for group in groups.values() for index in group], batch_size=size)


class _SizeTrial:
    """Runs the original model on one sample, cut or repeated to other sizes."""

    def __init__(self, graph: Graph, samples: Samples) -> None:
        self._original, self._sample = graph.original, samples[0]
        self._conditions = graph.conditions
        self._groups = axes.named_axes(graph.inputs)
        self._batch_axes = set(samples.batch_axes.items())

    def accepts(self, names: Sequence[str], size: int) -> bool:
        chosen = [axis for name in names for axis in self._groups[name]]
        if self._batch_axes.issuperset(chosen):  # rows are independent, so a huge batch tells no more
            size = min(size, _BATCH[-1])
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


def _checked(trial: _SizeTrial, names: list[str], chosen: list[str], given: Mapping[str, Range]) -> Range:
    if len({given[name] for name in chosen}) > 1:
        raise InputError(f"The axes {' and '.join(chosen)} have to be equal. Give them one --shape-range.")
    for size in dict.fromkeys(given[chosen[0]]):
        if not trial.accepts(names, size):
            raise InputError(
                f"--shape-range {chosen[0]} includes size {size}, at which the model itself fails. "
                "Give only sizes that it accepts."
            )
    return given[chosen[0]]


def _for_batch(trial: _SizeTrial, names: list[str]) -> Range:
    least, usual, most = _BATCH
    while most > least and not trial.accepts(names, most):
        most //= 2
    return least, min(usual, most), most


def _from_data(trial: _SizeTrial, names: list[str], seen: list[int], *, widen: bool) -> Range:
    """Shorter sequences cost an engine no memory, so it takes them too, as far as the model does."""
    least = min(seen)
    while widen and least > 1 and trial.is_captured(names, least // 2) and trial.accepts(names, least // 2):
        least //= 2
    return least, median_low(seen), max(seen)
