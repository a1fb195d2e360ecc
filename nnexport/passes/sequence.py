"""The exact passes, in the order in which they run."""

from collections.abc import Callable, Collection, Iterator

from nnexport.graph.graph import Graph
from nnexport.graph.outcome import Outcome
from nnexport.optional import optional
from nnexport.passes.fold_batchnorm import fold_batchnorm
from nnexport.passes.fuse_activations import fuse_activations
from nnexport.passes.merge_convolutions import merge_convolutions
from nnexport.passes.merge_linears import merge_linears
from nnexport.passes.pack_gates import pack_gates
from nnexport.passes.prune_rows import prune_rows
from nnexport.results.records import Pass

EXACT_PASSES: tuple[Callable[[Graph], Iterator[Outcome]], ...] = (
    pack_gates,
    merge_convolutions,
    fold_batchnorm,
    fuse_activations,
    merge_linears,
    prune_rows,
)


def apply_passes(graph: Graph, skip: Collection[str]) -> list[Pass]:
    records: list[Pass] = []
    for exact_pass in EXACT_PASSES:
        name = exact_pass.__name__
        if name not in skip:
            with optional(f"the pass {name}"), graph.all_or_nothing():
                outcomes = [outcome.record(name) for outcome in exact_pass(graph)]
                graph.tidy()
                records += outcomes
    merged = {name for r in records if r.name == "merge_linears" and r.applied for name in r.layers}
    for record in records:
        if record.name == "fold_batchnorm" and not record.applied and merged.intersection(record.layers[-1:]):
            record.reason = f"{record.reason}; merge_linears took it up instead"
    return records
