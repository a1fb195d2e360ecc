"""Run the rules to a fixed point, and weigh what each of them proposes."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from torch import fx

from nnexport.graph.graph import Graph
from nnexport.graph.outcome import Applied, Outcome, Refused
from nnexport.passes.merge_linears.chains import chains
from nnexport.passes.merge_linears.merge import Merge
from nnexport.passes.merge_linears.one_hot import lookups
from nnexport.passes.merge_linears.scales import scales_after, scales_before
from nnexport.passes.merge_linears.sharing import Sharing
from nnexport.passes.merge_linears.siblings import siblings
from nnexport.passes.merge_linears.steps import Steps
from nnexport.passes.merge_linears.sums import sums

# A rule runs only when those before it have nothing left to do. Siblings come last, because their split
# would hide the layers from the other rules.
_RULES = (sums, scales_after, chains, scales_before, lookups, siblings)


def merge_linears(graph: Graph) -> Iterator[Outcome]:
    """Merge chains, sums and siblings of linear layers, fold scales into them, and turn one-hot into lookups.

    Only what still stands at the end is reported as refused, in one outcome for each reason.
    """
    steps = Steps(graph)
    while True:
        steps.refresh()
        sharing = Sharing(graph)
        refused: dict[str, list[str]] = defaultdict(list)
        for rule in _RULES:
            outcomes = list(_sweep(graph, sharing, rule(steps, sharing)))
            if applied := [outcome for outcome in outcomes if outcome.applied]:
                yield from applied
                break
            for outcome in outcomes:
                refused[outcome.reason] += outcome.layers
        else:
            yield from (Refused(list(dict.fromkeys(names)), reason) for reason, names in refused.items())
            return


def _sweep(graph: Graph, sharing: Sharing, merges: Iterable[Merge]) -> Iterator[Outcome]:
    """Merges that need the same new weights, as in a module that runs many times, stand or fall together."""
    groups: dict[Hashable, list[Merge]] = defaultdict(list)
    for merge in merges:
        if reason := merge.obstacle():
            yield Refused(_names([merge]), reason)
        else:
            groups[merge.key()].append(merge)
    replaced: set[fx.Node] = set()
    for group in map(_disjoint, groups.values()):
        nodes = {node for merge in group for node in merge.nodes}
        if nodes.isdisjoint(replaced):  # else it waits for the next sweep
            outcome = _attempt(graph, sharing, group)
            if outcome.applied:
                replaced |= nodes
            yield outcome


def _disjoint(group: list[Merge]) -> list[Merge]:
    taken: set[fx.Node] = set()
    kept = []
    for merge in group:
        if taken.isdisjoint(merge.nodes):
            taken.update(merge.nodes)
            kept.append(merge)
    return kept


def _attempt(graph: Graph, sharing: Sharing, group: list[Merge]) -> Outcome:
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
