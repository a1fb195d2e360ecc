"""Merge linear maps wherever that makes the model neither slower nor larger.

The rules in `serial` and `parallel` propose merges. Here they run to a fixed point, and each is weighed.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from torch import fx

from nnexport.graph.graph import Graph
from nnexport.graph.outcome import Applied, Outcome, Refused
from nnexport.passes.merge_linears.chains import Merge
from nnexport.passes.merge_linears.operations import LinearOps, WeightSharing
from nnexport.passes.merge_linears.parallel import siblings, sums
from nnexport.passes.merge_linears.serial import consecutive_layers, lookups, scales_after, scales_before

# A rule runs only when those before it have nothing left to do. Siblings come last, because their split
# would hide the layers from the other rules.
_RULES = (sums, scales_after, consecutive_layers, scales_before, lookups, siblings)


def merge_linears(graph: Graph) -> Iterator[Outcome]:
    """Merge chains, sums and siblings of linear layers, fold scales into them, and turn one-hot into lookups.

    Only what still stands at the end is reported as refused, in one outcome for each reason.
    """
    ops = LinearOps(graph)
    while True:
        ops.refresh()
        sharing = WeightSharing(graph)
        refused: dict[str, list[str]] = defaultdict(list)
        for rule in _RULES:
            outcomes = list(_sweep(graph, sharing, rule(ops, sharing)))
            if applied := [outcome for outcome in outcomes if outcome.applied]:
                yield from applied
                break
            for outcome in outcomes:
                refused[outcome.reason] += outcome.layers
        else:
            yield from (Refused(list(dict.fromkeys(names)), reason) for reason, names in refused.items())
            return


def _sweep(graph: Graph, sharing: WeightSharing, merges: Iterable[Merge]) -> Iterator[Outcome]:
    """Merges that need the same new weights, as in a module that runs many times, stand or fall together."""
    groups: dict[Hashable, list[Merge]] = defaultdict(list)
    taken: dict[Hashable, set[fx.Node]] = defaultdict(set)  # the nodes that each group replaces
    for merge in merges:
        if reason := merge.obstacle():
            yield Refused(_names([merge]), reason)
        elif taken[key := merge.key()].isdisjoint(merge.nodes):
            taken[key].update(merge.nodes)
            groups[key].append(merge)
    replaced: set[fx.Node] = set()
    for key, group in groups.items():
        if taken[key].isdisjoint(replaced):  # else it waits for the next sweep
            outcome = _attempt(graph, sharing, group)
            if outcome.applied:
                replaced |= taken[key]
            yield outcome


def _attempt(graph: Graph, sharing: WeightSharing, group: list[Merge]) -> Outcome:
    """A layer multiplies once per weight and position, so a merge that adds no weights adds no work."""
    first, names = group[0], _names(group)
    old = [layer for merge in group for layer in merge.layers]
    if first.size() > sum(layer.size for layer in first.layers):
        return Refused(
            names, "the narrow layer is a bottleneck, and one merged layer would be larger and slower"
        )
    if first.size() > sharing.freed_by(old):
        return Refused(names, "a weight is tied or shared, and merging would store a second copy of it")
    weights = first.weights()
    if not all(new.is_finite() for new in weights):
        return Refused(names, "the merged weights would not be finite")
    for merge in group:
        merge.apply(graph, weights)
    graph.drop_unused_weights()
    return Applied(names, first.summary)


def _names(group: list[Merge]) -> list[str]:
    """The model itself, whose name is empty, is listed only if no module of it is involved."""
    names = list(dict.fromkeys(name for merge in group for name in merge.names()))
    return [name for name in names if name] or names
