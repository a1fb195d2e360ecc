"""Capture the model and apply the exact passes."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

from torch.export import ExportedProgram

from nnexport.drift.outputs import Scores
from nnexport.drift.scores import find_scores
from nnexport.graph import axes, loops
from nnexport.graph.capture import capture
from nnexport.graph.graph import Graph
from nnexport.graph.original import Original
from nnexport.graph.outcome import Outcome
from nnexport.graph.rolling import roll_loops
from nnexport.loading.data.samples import Samples
from nnexport.passes.fold_batchnorm import fold_batchnorm
from nnexport.passes.fuse_activations import fuse_activations
from nnexport.passes.merge_linears import merge_linears
from nnexport.passes.pack_gates import pack_gates
from nnexport.passes.prune_rows import prune_rows
from nnexport.report.records import Pass
from nnexport.tensors import Batch, TensorSpec, resized

EXACT_PASSES: tuple[Callable[[Graph], Iterator[Outcome]], ...] = (
    pack_gates,
    fold_batchnorm,
    fuse_activations,
    merge_linears,
    prune_rows,
)
_FIXED_BY_CODE = "the model's code turns its size into a plain number, as len() does"


@dataclass
class Rewritten:
    graph: Graph
    program: ExportedProgram  # before the passes
    passes: list[Pass]
    scores: dict[str, Scores]


def rewrite(
    original: Original,
    samples: Samples,
    skip: Collection[str] = (),
    *,
    kl_forced: bool = False,
    pinned: Mapping[str, str] | None = None,
) -> Rewritten:
    """`pinned` names the axes to fix at the sample's size, each with the reason."""
    pinned = dict(pinned or {})
    index = min(
        range(min(len(samples), 256)), key=lambda n: sum(s.count(1) for s in samples.shapes(n).values())
    )
    sample = samples[index]
    named = axes.requested(sample, samples.batch_axes, samples.specs or ())
    earlier: list[Pass] = []
    while True:
        wanted = axes.pinned(named, sample, list(pinned))
        example = _example(original, samples, sample, wanted, skip)
        graph, program = capture(original, example, wanted)
        graph.sample = sample
        scores = find_scores(graph, kl_forced)
        graph, rolled = (graph, []) if "pack_gates" in skip else roll_loops(graph)
        passes = [outcome.record("pack_gates") for outcome in rolled] + _apply_passes(graph, skip)
        stuck = _fixed_at_another_size(graph, wanted, sample)
        if not stuck:
            break
        pinned |= stuck
        earlier += [entry for entry in passes if entry.name == "pack_gates" and not entry.applied]
        loops.check_unrollable(original, sample, next(iter(stuck.values())))
    for name, reason in pinned.items():
        graph.fixed.update(dict.fromkeys(axes.named_axes(named).get(name, ()), reason))
    graph.wanted = named
    return Rewritten(graph, program, [e for e in earlier if e not in passes] + passes, scores)


def _example(
    original: Original, samples: Samples, sample: Batch, wanted: list[TensorSpec], skip: Collection[str]
) -> Batch:
    """torch.export fixes every axis of size 1, so those known to vary get size 2."""
    declared = axes.named_axes(samples.specs or ())
    example = sample
    for name, group in axes.named_axes(wanted).items():
        is_batch = any(samples.batch_axes.get(input_name) == axis for input_name, axis in group)
        if (is_batch or name in declared) and sample[group[0][0]].shape[group[0][1]] == 1:
            larger = resized(example, group, 2)
            example = larger if is_batch or original.attempt(larger) is not None else example
    if "pack_gates" in skip:
        loops.check_unrollable(original, example, "of --skip pack_gates")
        return example
    return loops.shortened(original, example, wanted)


def _apply_passes(graph: Graph, skip: Collection[str]) -> list[Pass]:
    records: list[Pass] = []
    for exact_pass in EXACT_PASSES:
        name = exact_pass.__name__
        if name not in skip:
            try:
                records += [outcome.record(name) for outcome in exact_pass(graph)]
                graph.tidy()
            except Exception as error:
                error.add_note(f"This is a fault in the pass {name}; --skip {name} avoids it.")
                raise
    merged = {name for r in records if r.name == "merge_linears" and r.applied for name in r.layers}
    for record in records:
        if record.name == "fold_batchnorm" and not record.applied and merged.intersection(record.layers[-1:]):
            record.reason = f"{record.reason}; merge_linears took it up instead"
    return records


def _fixed_at_another_size(graph: Graph, wanted: list[TensorSpec], sample: Batch) -> dict[str, str]:
    """Axes that we resized for capture, and that turned out not to be dynamic."""
    return {
        name: graph.fixed.get((spec.name, axis), _FIXED_BY_CODE)
        for spec, got in zip(wanted, graph.inputs, strict=True)
        for axis, (name, size) in enumerate(zip(spec.shape, got.shape, strict=True))
        if isinstance(name, str) and isinstance(size, int) and size != sample[spec.name].shape[axis]
    }
