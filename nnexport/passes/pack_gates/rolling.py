"""Roll every loop of a graph, from the inputs towards the outputs."""

import copy
import dataclasses
from collections import Counter
from dataclasses import dataclass, field

from torch import fx

from nnexport.graph.graph import Graph, layers_of, owners
from nnexport.graph.outcome import Applied, Outcome
from nnexport.passes.pack_gates import cycles, hoist, products, roll, spelling, steps
from nnexport.passes.pack_gates.cells import standard_cell

_NAMES = {
    "lstm": "LSTM",
    "gru": "GRU",
    "gru_reset_first": "GRU that resets before its product",
    "rnn_tanh": "RNN (tanh)",
    "rnn_relu": "RNN (ReLU)",
}


@dataclass
class Rolled:
    graph: Graph
    outcomes: list[Outcome] = field(default_factory=list)  # one for each loop with a state
    repeated: set[str] = field(default_factory=set)  # the modules that ran in every step

    def note(self, nodes: list[fx.Node]) -> None:
        counts = Counter(call.name for call in owners(*nodes))
        self.repeated |= {name for name, count in counts.items() if count >= steps.FEWEST}


def rolled(graph: Graph) -> Rolled:
    """Works on a copy, so that a loop that turns out not to roll can be left exactly as it was."""
    result = Rolled(graph := _copy(graph))
    spelling.respell(graph)
    while hoist.gather(graph) or _hoist(result) or _roll_loop(result) or _map(result):
        steps.put_in_order(graph)
        graph.tidy()
        spelling.merge_duplicates(graph)
    graph.tidy()
    counts = Counter(call.name for call in graph.layers)
    for call, info in graph.layers.items():  # inner calls finish first, so this climbs all the way
        if call.name in result.repeated and info.parent and counts[info.parent.name] >= steps.FEWEST:
            result.repeated.add(info.parent.name)
    return result


def _copy(graph: Graph) -> Graph:
    body = fx.Graph()
    body.output(body.graph_copy(graph.module.graph, {}))
    parts = {name: copy.copy(getattr(graph, name)) for name in ("inputs", "fixed", "_attributes")}
    return dataclasses.replace(
        graph, module=fx.GraphModule(graph.module, body), layers=copy.deepcopy(graph.layers), **parts
    )


def _hoist(result: Rolled) -> bool:
    changed = False
    for family in hoist.stateless_families(result.graph):
        if all(member.users for member in family) and hoist.can_hoist(family):
            result.note(family)
            hoist.hoist(result.graph, family)
            changed = True
    return changed


def _roll_loop(result: Rolled) -> bool:
    graph = result.graph
    if (loop := cycles.find_loop(graph)) is None:
        return False
    result.note(loop.members())
    names, cell = layers_of(*loop.members()), standard_cell(graph, loop)
    if cell and roll.fits_recurrence(loop, cell):
        roll.as_recurrence(graph, loop, cell)
        result.outcomes.append(Applied(names, f"the loop is one {_NAMES[cell.kind]}, with its gates packed"))
    elif not roll.can_scan(loop):
        return False
    elif not products.pack_step(graph, loop):
        roll.as_scan(graph, loop)
        why = "needs more than the standard operation gives" if cell else "is no standard LSTM, GRU or RNN"
        result.outcomes.append(Applied(names, f"the loop is one Scan, because its step {why}"))
    return True


def _map(result: Rolled) -> bool:
    """An operation that cannot take all steps at once is scanned over them."""
    for family in hoist.stateless_families(result.graph):
        if roll.can_scan(loop := cycles.stateless(family)):
            result.note(family)
            roll.as_scan(result.graph, loop)
            return True
    return False
