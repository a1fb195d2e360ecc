"""Hold an exported model to the original at shapes other than the one that it was captured on."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from nnexport.compare.closeness import FLOAT_NOISE
from nnexport.errors import InputError, first_line
from nnexport.graph import axes
from nnexport.graph.capture import size_tests
from nnexport.graph.conditions import (
    Condition,
    Operation,
    Sizes,
    broken,
    counterexamples,
    simplified,
    sizes_of,
    tightest,
)
from nnexport.graph.graph import Graph
from nnexport.graph.original import Original
from nnexport.loading.data.split import Part
from nnexport.results.records import Check
from nnexport.runtimes.refusals import refused_conditions
from nnexport.tensors import Axis, Batch, Range, Runner, TensorSpec, resized
from nnexport.verdict.outputs import batch_error

_FARTHEST = 4096  # the longest axis that is tried, unless the data's own is near that
_MOST_ELEMENTS = 1 << 16  # and likewise the largest input
_INDEX_LIMIT = 2**28  # elements; a limit of torch's beyond this is that of a kernel's 32-bit indices
_FAR, _FEW_ELEMENTS = 16, 1 << 15
_MOST_ROWS, _BATCH_BYTES = 64, 8 << 20  # rows are independent, so a larger batch tells no more


def necessary_conditions(graph: Graph, run: Runner, recorded: Sequence[Condition]) -> list[Condition]:
    """Those of the `recorded` conditions that the float export `run` needs, so as never to answer wrongly.

    A branch in the model's code is needed. Most of what torch records only chose a kernel or a memory layout,
    so it is tried at sizes that break it, and is needed if the export gives a wrong answer there.
    """
    return tightest(_BreakingTrial(graph.original, run, graph.example, graph.inputs).necessary(recorded))


class _BreakingTrial:
    """Runs the original and the export on the example, cut or repeated to sizes that break a condition."""

    def __init__(self, original: Original, run: Runner, example: Batch, specs: Sequence[TensorSpec]) -> None:
        self._original, self._run, self._example, self._specs = original, run, example, specs
        self._own = sizes_of(example)
        self._groups = list(axes.named_axes(specs).values())
        self._errors: dict[tuple[int, ...], float | None] = {}
        self._explored: set[tuple[Axis, ...]] = set()

    def necessary(self, recorded: Sequence[Condition]) -> list[Condition]:
        kept = [each for each in recorded if each.is_branch and not self._may_be_idle(each)]
        for condition in recorded:
            if condition in kept:
                continue
            if self._is_wrong(condition, self._cases(condition, kept), kept):
                kept.append(condition)
                continue
            shortcuts = self._shortcuts(condition)
            kept += self._nested(condition, shortcuts, kept)
            around = [other for sizes in shortcuts for other in self._around(sizes)]
            if condition not in kept and self._is_wrong(condition, around, kept):
                kept.append(condition)
        return kept

    def _may_be_idle(self, branch: Condition) -> bool:
        """A shortcut for a size of 1 may compute the same, and a test for equal sizes may be an assertion."""
        cases = self._cases(branch)
        if branch.term.name == "==" and all(isinstance(operand, tuple) for operand in branch.term.operands):
            return all(self._original.attempt(self._batch(sizes)) is None for sizes in cases)
        return bool(cases) and all(any(sizes[axis] == 1 for axis in branch.axes) for sizes in cases)

    def _is_wrong(self, condition: Condition, cases: Sequence[Sizes], kept: Sequence[Condition]) -> bool:
        """Whether the export answers wrongly in a case that `kept` lets in, or all are too large to run."""
        cases = [sizes for sizes in cases if not broken(kept, sizes)]
        if not (feasible := list(filter(self._is_feasible, cases))):
            return bool(cases)
        if condition.is_branch:
            return any(map(self._differs, feasible))
        if condition.term.name == "!=" and condition.term.operands[1] == 1:  # these cases are all alike
            feasible = list(itertools.islice((x for x in feasible if self._error(x) is not None), 1))
        return any(
            not self._agrees_when_small(condition, sizes) and self._differs(sizes) for sizes in feasible
        )

    def _differs(self, sizes: Sizes) -> bool:
        error = self._error(sizes) or 0
        return error > FLOAT_NOISE and error > 10 * (self._error(self._own) or 0)

    def _agrees_when_small(self, condition: Condition, sizes: Sizes) -> bool:
        """Spares a run that is larger than the example."""
        if self._elements(sizes) <= self._elements(self._own):
            return False
        moved = [axis for axis, size in sizes.items() if size != self._own[axis]]
        error = self._error(sizes_of(axes.shrunk(self._batch(sizes), self._specs, condition.axes + moved)))
        return error is not None and error <= FLOAT_NOISE

    def _shortcuts(self, condition: Condition) -> list[Sizes]:
        """The sizes on the other side of a branch that may be idle, with the axes of one name equal."""
        cases = self._cases(condition) if condition.is_branch else []
        return [x for x in cases if all(len({x[axis] for axis in group}) == 1 for group in self._groups)]

    def _nested(
        self, branch: Condition, shortcuts: Sequence[Sizes], kept: Sequence[Condition]
    ) -> list[Condition]:
        """Under `if batch == 1 and length > 1000`, the trace never came to the second test.

        If the model runs further code at a size of 1, a trace at that size listens for such tests.
        """
        found = []
        for sizes in shortcuts:
            ones = tuple(axis for axis, size in sizes.items() if size == 1 != self._own[axis])
            if not ones or ones in self._explored or broken(kept, sizes) or self._error(sizes) is None:
                continue
            self._explored.add(ones)
            batch, two = self._batch(sizes), dict.fromkeys(ones, 2)
            usual = resized(batch, ones, 2) if branch.holds({**sizes, **two}) else self._example
            if self._original.instructions(batch) <= self._original.instructions(usual):
                continue
            names = [name for name, group in axes.named_axes(self._specs).items() if group[0] in ones]
            specs = axes.pinned(self._specs, batch, names)
            tests, is_whole = size_tests(self._original, batch, specs)
            tests = [Condition(each.term, True) for each in simplified(tests, specs) if each not in kept]
            if not is_whole or not all(each.is_computable for each in tests):
                return [branch]
            for test in _BreakingTrial(self._original, self._run, batch, specs).necessary(tests):
                found.append(Condition(Operation("or", (branch.term, test.term)), is_branch=True))
        return found

    def _around(self, sizes: Sizes) -> Iterator[Sizes]:
        """The untraced side of a branch may differ only at other sizes of the other axes."""
        for group in (group for group in self._groups if sizes[group[0]] == self._own[group[0]]):
            for size in (1, _FAR * sizes[group[0]]):
                if self._elements(other := {**sizes, **dict.fromkeys(group, size)}) <= _FEW_ELEMENTS:
                    yield other

    def _cases(self, condition: Condition, kept: Sequence[Condition] = ()) -> list[Sizes]:
        cases = counterexamples(condition, self._own, self._groups, kept)
        return [sizes for sizes in cases if condition.is_branch or self._elements(sizes) < _INDEX_LIMIT]

    def _elements(self, sizes: Sizes) -> int:
        inputs = self._example.items()
        return max(math.prod(sizes[name, axis] for axis in range(x.ndim)) for name, x in inputs)

    def _is_feasible(self, sizes: Sizes) -> bool:
        is_short = all(size <= max(_FARTHEST, 2 * self._own[axis]) for axis, size in sizes.items())
        return is_short and self._elements(sizes) <= max(_MOST_ELEMENTS, 8 * self._elements(self._own))

    def _batch(self, sizes: Sizes) -> Batch:
        batch = self._example
        for axis, size in sizes.items():
            batch = batch if size == self._own[axis] else resized(batch, [axis], size)
        return batch

    def _error(self, sizes: Sizes) -> float | None:
        """None if either of the two fails."""
        if (key := tuple(sizes.values())) not in self._errors:
            self._errors[key], batch = None, self._batch(sizes)
            # The export refuses most of these sizes at once, which spares a run of the original. It goes
            # second at small ones: they are cheap, and a runtime may crash on a size that is rounded to 0.
            is_small = any(2 * size < self._own[axis] for axis, size in sizes.items())
            with contextlib.suppress(Exception):  # ONNX Runtime's errors share no base class
                actual = None if is_small else self._run(batch)
                if (expected := self._original.attempt(batch)) is not None:
                    self._errors[key] = batch_error(
                        self._original, batch, expected, actual or self._run(batch)
                    )
        return self._errors[key]


def check_axes(
    graph: Graph, run: Runner, varying: Collection[str], explain: Callable[[], str]
) -> tuple[dict[str, str], list[str]]:
    """The dynamic axes along which the float export goes wrong, each with the reason; and warnings.

    We try a few ordinary sizes, within the graph's conditions. `varying` axes are known to vary.
    """
    sample = graph.sample
    try:
        base = batch_error(graph.original, sample, graph.original(sample), run(sample))
    except Exception as error:
        raise InputError(f"ONNX Runtime fails on the exported model: {first_line(error)}") from error
    faults: dict[str, str] = {}
    warnings = (
        [f"Even in fp32, the export differs from the original by {base:.2g}. {explain()}".strip()]
        if base > FLOAT_NOISE
        else []
    )
    for name, group in axes.named_axes(graph.inputs).items():
        own = sample[group[0][0]].shape[group[0][1]]
        accepted = []
        small = axes.shrunk(sample, graph.inputs, group)
        for size in _sizes_to_try(own):
            if small is not sample and agrees(graph.original, run, resized(small, group, size)):
                accepted.append(size)
                continue
            batch, expected = resized_case(graph.original, graph.inputs, sample, name, size)
            if expected is None:
                continue
            accepted.append(size)
            if broken(graph.conditions, sizes_of(batch)):
                continue
            try:
                if batch_error(graph.original, batch, expected, run(batch)) > max(FLOAT_NOISE, 10 * base):
                    faults[name] = f"at size {size} the model computes something that the trace did not see"
            except Exception:  # not silent, so it is bearable at a size that is unlikely to be wanted
                if name == "batch" or own / 4 < size < 2 * own:
                    faults[name] = f"the export does not run at size {size}"
                else:
                    warnings.append(f"The export does not run when axis '{name}' has size {size}.")
            if name in faults:
                break
        if name in faults or name in varying:
            continue
        rigid = all(abs(size - own) < own / 4 for size in accepted)
        if rigid and resized_case(graph.original, graph.inputs, sample, name, 2 * own)[1] is None:
            faults[name] = "the model itself fails at other sizes"
    return faults, warnings


def agrees(original: Original, run: Runner, batch: Batch) -> bool:
    """Whether the original takes `batch`, and its float export gives the same."""
    expected = original.attempt(batch)
    return expected is not None and _check(original, run, 0, FLOAT_NOISE, "", batch, expected).passed


def _sizes_to_try(own: int) -> list[int]:
    ordinary = (own - 1, own + 1, own // 2, own + own // 2, 3, 1)
    return [n for n in dict.fromkeys(ordinary) if n not in (0, own)]


def resized_case(
    original: Original, specs: Sequence[TensorSpec], sample: Batch, name: str, size: int
) -> tuple[Batch, Batch | None]:
    """`sample` with one axis resized, and the original's outputs for it: None if it refuses that size.

    Axes may have to be equal without the trace saying so, so we also try with all those of the same size.
    Some tokens may not occur twice, such as a picture's in a prompt, so we also try repeating the last alone.
    """
    groups = axes.named_axes(specs)
    sizes = {other: sample[group[0][0]].shape[group[0][1]] for other, group in groups.items()}
    alike = [axis for other, group in groups.items() if sizes[other] == sizes[name] for axis in group]
    for chosen in dict.fromkeys((tuple(groups[name]), tuple(alike))):
        batch = resized(sample, chosen, size)
        if (expected := original.attempt(batch)) is not None:
            return batch, expected
    if size > sizes[name] and all(sample[key].dtype.kind in "ib" for key, _ in groups[name]):
        batch = dict(sample)
        for key, axis in groups[name]:
            batch[key] = np.take(batch[key], np.arange(size), axis, mode="clip")
        expected = original.attempt(batch)
    return batch, expected


def check_other_shapes(
    original: Original,
    specs: Sequence[TensorSpec],
    samples: Part,
    run: Runner,
    max_drift: float,
    ranges: Mapping[Axis, Range],
) -> Iterator[Check]:
    """Try the shipped file at another size of each dynamic axis: with a range, the least or the most rows.

    One batch is a small sample, and a cut input is not a real one, so the limit is twice the budget: this
    looks for a file that is wrong there, not for a little more drift.
    """
    sample = samples.sample()
    usual = batch_error(original, sample, outputs := original(sample), run(sample), max_drift)
    check = partial(_check, original, run, max_drift, max(2 * max_drift, 2 * usual, FLOAT_NOISE))
    for name, group in axes.named_axes(specs).items():
        own, limits = sample[group[0][0]].shape[group[0][1]], ranges.get(group[0])
        if set(group) <= set(samples.samples.batch_axes.items()):
            shapes = samples.samples.shapes
            alike = [n for n in samples.indices if shapes(n) == shapes(samples.indices[0])]
            room = _BATCH_BYTES // max(sum(x.nbytes for x in (*sample.values(), *outputs.values())), 1)
            rows = min(limits[2], _MOST_ROWS, max(room, 3)) if limits else 3
            (batch,) = replace(samples, indices=(alike * rows)[:rows], batch_size=rows, first_draw=None)
            yield check(f"{name} of size {rows}", batch, original.attempt(batch))
            continue
        for size in limits[:1] if limits else (own - own // 4, own // 2, own + 1, 2 * own):
            batch, expected = (
                resized_case(original, specs, sample, name, size) if size not in (0, own) else (sample, None)
            )
            if expected is not None:
                yield check(f"{name} of size {size}", batch, expected)
                break


def _check(
    original: Original,
    run: Runner,
    drift: float,
    limit: float,
    name: str,
    batch: Batch,
    expected: Batch | None,
) -> Check:
    if expected is None:
        return Check(name=name, passed=True, detail="not compared: the original refuses this size")
    try:
        error = batch_error(original, batch, expected, run(batch), drift)
    except Exception as failure:
        if conditions := refused_conditions(failure):
            return Check(name=name, passed=True, detail=f"not compared: the file takes only {conditions}")
        return Check(name=name, passed=False, detail=f"the file does not run: {first_line(failure, 160)}")
    return Check(name=name, passed=error <= limit, detail=f"error {error:.3g} (limit {limit:.3g})")
