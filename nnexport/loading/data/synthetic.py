"""Seeded stand-in samples, for when the user gives no data.

Their shapes come from `--input`, from the model's file, or from a search. The search changes one thing at a
time (an input's axes and dtype, the sequence length or the picture size) and keeps the change that gets
furthest through the model.
"""

import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from nnexport.errors import InputError
from nnexport.keywords import arguments
from nnexport.loading.data.arrays import Spool
from nnexport.loading.data.batches import RawBatch, RawData
from nnexport.loading.data.binding import Forward
from nnexport.loading.data.likely_inputs import concrete, likely_sizes, likely_specs, make_batch
from nnexport.loading.data.specs import named_batch_axes
from nnexport.loading.data.trial import Trial, find_batch_axes, try_model
from nnexport.loading.model import Source
from nnexport.tensors import Batch, TensorSpec

Specs = tuple[TensorSpec, ...]  # of all inputs; in a `template`, named axes are still to be sized
Guess = tuple[Specs, dict[str, int]]  # sized on every axis but `batch`, and the embedding size of each input

_SAMPLES = 64
_MIN_BATCHES = 4
_MAX_VALUES = 32 << 20
_BATCH = 2
_MAX_SECONDS = 30
_MAX_BATCH_VALUES = 1 << 28
_MAX_EXTENT = 1 << 20  # steps of a sequence, or pixels of a picture


def synthetic_data(source: Source, declared: Sequence[TensorSpec], typed: Collection[str]) -> RawData:
    specs, table_sizes = _guess_inputs(source, declared, typed)
    lead = specs[0].shape
    rows = _BATCH if any("batch" in spec.shape for spec in specs) else int(lead[0]) if lead else 1
    count = max(_MIN_BATCHES, min(_SAMPLES // rows, _MAX_VALUES // _value_count(specs)))
    random, spool = np.random.default_rng(0), Spool()
    raws = []
    for index in range(count):
        batch = make_batch(specs, _BATCH, random, table_sizes)
        raws.append(RawBatch(f"synthetic batch {index}", {name: spool.add(a) for name, a in batch.items()}))
    flags = arguments(
        [x for spec in specs if spec not in _name_batch(declared) for x in ("--input", str(spec))]
    )
    notes = [f"Assumed {flags}. Pass --input to choose otherwise."] if flags else []
    return RawData(raws, notes=notes, dtypes={spec.name: spec.dtype for spec in specs}, synthetic=True)


def _guess_inputs(source: Source, declared: Sequence[TensorSpec], typed: Collection[str]) -> Guess:
    module, forward, hints = source.module, Forward(source.module.forward), source.hints
    failure, fallback, furthest = None, None, Trial(steps=-1)
    for options in _option_sets(source, forward, declared, typed):
        search = _ShapeSearch(module, forward, options)
        guess = search.run()
        if guess and (declared or hints or search.is_good(guess[0])):
            return guess
        fallback = fallback or guess
        failure = failure or search.failure()
        furthest = max(furthest, *search.trials.values(), key=lambda trial: trial.steps)
    if fallback:
        return fallback
    if furthest.own_fault:
        raise InputError(furthest.own_fault)
    if declared and failure:
        remedy = "Correct --input, or give samples with --data."
        if furthest.passed_a_layer:
            remedy = "If it was trained on that size, the fault is in the model, or it needs real --data."
        raise InputError(f"The model does not run on {failure}. {remedy}")
    name = (forward.required or forward.named or ["x"])[0]
    example = _sized(likely_specs(module, name)[0], {"side": 224})
    raise InputError(
        f"Cannot work out the input shapes of forward{forward}"
        + (f" (tried {failure})" if failure else "")
        + f". Give samples with --data, or each input's shape, as in --input {example}."
    )


def _option_sets(
    source: Source, forward: Forward, declared: Sequence[TensorSpec], typed: Collection[str]
) -> Iterator[list[list[TensorSpec]]]:
    """Sets of inputs to try, each input with its possible shapes and dtypes."""
    module, hints = source.module, source.hints
    known = [
        [spec, *([] if spec.name in typed else [spec._replace(dtype="int64")])]
        for spec in _name_batch(declared)
    ]
    names = [spec.name for spec in declared]
    if hints and not declared:
        yield [[spec] for spec in _name_batch(hints)]
    filled = {path[0] for path in forward.bind_names(names).paths.values()}
    missing = [name for name in forward.required if name not in filled]
    if not missing and not declared and (first := forward.slot(0)):
        missing = [forward.input_name(first)]
    if not missing and not declared:
        return
    options = known + [likely_specs(module, name) for name in missing]
    yield options
    if not declared:  # the model may take one sample at a time
        yield [[_sized(spec, {"batch": 1}) for spec in specs] for specs in options]


def _name_batch(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """Unless an axis is called `batch`, the first input's leading axis gets that name."""
    leading = [spec.shape[0] for spec in specs if spec.shape and isinstance(spec.shape[0], str)]
    name = "batch" if named_batch_axes(specs) or not leading else leading[0]
    return [_sized(spec, {name: "batch"}) for spec in specs]


def _sized(spec: TensorSpec, sizes: dict[str, int] | dict[str, str]) -> TensorSpec:
    return spec._replace(shape=tuple(sizes.get(a, a) if isinstance(a, str) else a for a in spec.shape))


class _ShapeSearch:
    def __init__(self, module: torch.nn.Module, forward: Forward, options: list[list[TensorSpec]]) -> None:
        self.module = module
        self.options = options
        self.binding = forward.bind_names([specs[0].name for specs in options])
        self.trials: dict[Specs, Trial] = {}
        self.deadline = time.thread_time() + _MAX_SECONDS
        self.likely_sizes = {rank: likely_sizes(module, rank) for rank in (1, 2, 3)}

    def run(self) -> Guess | None:
        template = tuple(options[0] for options in self.options)
        best = self._size(template)
        while not self.is_good(best):
            before = best
            for changed in self._changes(template, self._try(best).last_inputs):
                specs = self._size(changed)
                is_simpler = best != before and _rank(specs) < _rank(best)
                if (self._score(specs), is_simpler) > (self._score(best), False):
                    template, best = changed, specs
                if self.is_good(best):
                    break
            if best == before:
                break
        if not self._try(best).ran:
            return None
        template = self._without_broadcast(template)
        best = self._time_major(template, self._size(template))
        return best, self._try(best).table_sizes

    def failure(self) -> str:
        specs = max(self.trials, key=self._score)
        return f"{' '.join(map(str, specs))}: {self.trials[specs].error}"

    def _changes(self, template: Specs, suspects: Collection[str]) -> Iterator[Specs]:
        for index in sorted(range(len(template)), key=lambda index: template[index].name not in suspects):
            for option in self.options[index]:
                yield (*template[:index], option, *template[index + 1 :])

    def _try(self, specs: Specs) -> Trial:
        if specs not in self.trials:
            if self.trials and time.thread_time() > self.deadline:
                return Trial(error="too many tries", steps=-1)
            if _value_count(specs) > _MAX_BATCH_VALUES:
                self.trials[specs] = Trial(error=f"a batch would hold over {_MAX_BATCH_VALUES:,} values")
            else:
                self.trials[specs] = self._run(specs)
        return self.trials[specs]

    def _run(self, specs: Specs) -> Trial:
        """Ids of 0 and 1 reveal their tables. Then real ones follow, since padding ids can hide a limit."""
        trial = try_model(self.module, self.binding, _example(specs, {}))
        if trial.ran and trial.table_sizes:
            trial = try_model(self.module, self.binding, _example(specs, trial.table_sizes))
        trial.outputs = [output.to("meta") for output in trial.outputs]  # only the shapes are kept
        return trial

    def is_good(self, specs: Specs) -> bool:
        """A wrong size can slip through `view(-1, n)`, but then the batch axis is not in the output."""
        trial = self._try(specs)
        if not any("batch" in spec.shape for spec in specs):
            return trial.ran
        lead = concrete(specs[0], _BATCH)
        tokens = math.prod(lead[:2]) if len(lead) < 4 else _BATCH  # as in (batch * time, classes)
        shapes = [output.shape for output in trial.outputs if output.ndim]
        return any(
            shape[0] in (_BATCH, tokens) or (len(shape) > 2 and shape[1] == _BATCH) for shape in shapes
        )

    def _score(self, specs: Specs) -> tuple[bool, bool, int]:
        trial = self._try(specs)
        return self.is_good(specs), trial.ran, 0 if trial.ran else trial.steps

    def _size(self, template: Specs) -> Specs:
        """The sizes of the named axes that get furthest. Lengths are all equal, and so are sides."""
        ranks = {
            axis: 1 if len(spec.shape) < 4 or axis == "time" else min(3, len(spec.shape) - 2)
            for spec in template
            for axis in spec.shape
            if isinstance(axis, str) and axis != "batch"
        }
        sizes = {rank: self.likely_sizes[rank][0] for rank in ranks.values()}
        for rank in sorted(sizes, reverse=True):
            sizes[rank] = self._best_size(partial(_with_size, template, ranks, sizes, rank), rank)
        return tuple(_sized(spec, {axis: sizes[rank] for axis, rank in ranks.items()}) for spec in template)

    def _best_size(self, build: Callable[[int], Specs], rank: int) -> int:
        tried = []
        for size in _sizes_to_try(self.likely_sizes[rank], rank, lambda size: self._try(build(size))):
            tried.append(size)
            if self.is_good(build(size)):
                break
        return max(tried, key=lambda size: self._score(build(size)))

    def _without_broadcast(self, template: Specs) -> Specs:
        """One number a sample also runs with a needless axis, which then broadcasts into the outputs."""

        def output_rank(template: Specs) -> int:
            return sum(output.ndim for output in self._try(self._size(template)).outputs)

        for index in range(1, len(template)):
            flat = template[index]._replace(shape=("batch",))
            if flat in self.options[index]:
                changed = (*template[:index], flat, *template[index + 1 :])
                if self.is_good(self._size(changed)) and output_rank(changed) < output_rank(template):
                    template = changed
        return template

    def _time_major(self, template: Specs, specs: Specs) -> Specs:
        """A time-major model also runs on a batch-first guess, but then reads the time axis as its batch."""
        name, leading = template[0].name, template[0].shape[:2]
        other = next((axis for axis in leading if isinstance(axis, str) and axis != "batch"), None)
        if other is None or "batch" not in leading:
            return specs
        batch = _example(specs, self._try(specs).table_sizes)
        axes = find_batch_axes(partial(try_model, self.module, self.binding), batch, template)
        if axes.get(name) != leading.index(other):
            return specs
        swapped = self._size(tuple(_sized(spec, {"batch": other, other: "batch"}) for spec in template))
        return swapped if self._try(swapped).ran else specs


def _value_count(specs: Specs) -> int:
    return sum(math.prod(concrete(spec, _BATCH)) for spec in specs)


def _rank(specs: Specs) -> int:
    return sum(len(spec.shape) for spec in specs)


def _example(specs: Specs, table_sizes: dict[str, int]) -> Batch:
    return make_batch(specs, _BATCH, np.random.default_rng(0), table_sizes)


def _with_size(template: Specs, ranks: dict[str, int], sizes: dict[int, int], rank: int, size: int) -> Specs:
    by_axis = {axis: size if of_rank == rank else sizes[of_rank] for axis, of_rank in ranks.items()}
    return tuple(_sized(spec, by_axis) for spec in template)


def _sizes_to_try(likely: list[int], rank: int, outcome: Callable[[int], Trial]) -> Iterator[int]:
    """The likely sizes, then a bisection towards the one that a flatten-then-linear head needs."""
    low, high, bisecting = 0, round(_MAX_EXTENT ** (1 / rank)), False
    queue, first = list(likely), likely[0]
    while queue:
        size = queue.pop(0)
        yield size
        trial, initial = outcome(size), outcome(first)
        same_mismatch = trial.width_ratio is not None and trial.width_ratio == initial.width_ratio
        same_numbers = trial.error == initial.error and any(map(str.isdigit, trial.error or ""))
        if not trial.ran and (same_mismatch or same_numbers) and max(size, first) >= 2 * min(size, first):
            return  # the failure does not depend on this size
        if trial.width_ratio:
            low, high = (size, high) if trial.width_ratio < 1 else (low, size)
            bisecting = True
        elif bisecting and not queue:
            low = size  # too small to get as far as the head
        queue = [size for size in queue if low < size < high]
        if bisecting and not queue and high - low > 1:
            queue = [min((low + high) // 2, 2 * low + 2)]
