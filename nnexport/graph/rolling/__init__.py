"""The stage of capture that turns unrolled loops into single operations, which take any sequence length.

`canonical` gives reading and collecting steps one form. `hoisting` takes out the work that needs no state,
and `detection` finds a loop in the rest. `polynomials` and `cells` decide whether its step is a standard
cell, and `replacement` puts one operation in its place. `lengths` makes time dynamic, and verifies it,
with the help of `limits` and `tested_numbers`.
"""

import dataclasses
import operator
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from nnexport.errors import InputError
from nnexport.graph import axes, loops
from nnexport.graph.capture import capture
from nnexport.graph.graph import Graph, layers_of, owners, put_in_order, taps
from nnexport.graph.layers import Call, LayerInfo, Tap
from nnexport.graph.loops import STEPS, TimeAxis
from nnexport.graph.outcome import Applied, Outcome, Refused
from nnexport.graph.recurrent.builtins import PROJECTED_STEPS
from nnexport.graph.recurrent.scan import SCAN
from nnexport.graph.recurrent.standard import RECURRENCE
from nnexport.graph.rolling import canonical, detection, hoisting, lengths, packing, replacement
from nnexport.graph.rolling.cells import standard_cell
from nnexport.graph.rolling.lengths import FixedLengthError
from nnexport.graph.rolling.sequences import MIN_STEPS
from nnexport.tensors import Batch, TensorSpec, resized

aten = torch.ops.aten

_NAMES = {
    "lstm": "LSTM",
    "gru": "GRU",
    "gru_reset_first": "GRU that resets before its product",
    "rnn_tanh": "RNN (tanh)",
    "rnn_relu": "RNN (ReLU)",
}


class Packed(Applied):
    """A loop whose gates were packed too."""


@dataclass
class _Rolled:
    graph: Graph
    pack: bool
    outcomes: list[Outcome] = field(default_factory=list)  # one for each loop with a state
    repeated: set[str] = field(default_factory=set)  # the modules that ran in every step

    def note(self, nodes: list[fx.Node]) -> None:
        counts = Counter(call.name for call in owners(*nodes))
        self.repeated |= {name for name, count in counts.items() if count >= MIN_STEPS}


def roll_loops(graph: Graph, *, pack: bool = True) -> tuple[Graph, list[Outcome]]:
    """for t in range(time): h = cell(x[t], h)   becomes   recurrence(x, h, packed weights)

    A step that is not exactly an LSTM, a GRU or an RNN becomes a scan, as every step does without `pack`.
    Go on with the returned graph: the given one is edited, and may have been replaced by a new capture.
    """
    stored = list(_store_builtin_weights(graph))
    outcomes = stored if pack else []
    times = _time_axes(graph)
    if times or _reads_steps(graph):
        graph, more = _roll(graph, times, pack)
        outcomes += more
    graph.tidy()
    return graph, outcomes


def _store_builtin_weights(graph: Graph) -> Iterator[Outcome]:
    """Capture has made torch.nn's layers one operation each, which still reorders its gates when it runs."""
    packed = {tuple(layers_of(node)): None for node in graph.nodes(SCAN) if node.args[0] in PROJECTED_STEPS}
    for node in graph.nodes(RECURRENCE):
        for weight in node.all_input_nodes[1:4]:
            if weight.op != "get_attr" and (value := graph.constant(weight)) is not None:
                with graph.editing(node):
                    graph.replace(weight, graph.weight(value))
                packed[tuple(layers_of(node))] = None
    graph.drop_unused_weights()
    for names in packed:
        yield Packed(list(names), "the built-in layer is one operation, with its gates packed")


def _time_axes(graph: Graph) -> list[TimeAxis]:
    """The axes that were wanted dynamic, and that a Python loop has fixed."""
    if _reads_steps(graph):
        return loops.time_axes(graph.original, graph.example, graph.wanted)
    pairs = zip(graph.wanted, graph.inputs, strict=True)
    fixed = {b for want, got in pairs for a, b in zip(want.shape, got.shape, strict=True) if a != b}
    others = [
        name
        for name, ((key, axis), *_) in axes.named_axes(graph.wanted).items()
        if graph.example[key].shape[axis] not in fixed
    ]
    return loops.time_axes(graph.original, graph.example, axes.pinned(graph.wanted, graph.example, others))


def _reads_steps(graph: Graph) -> bool:
    """Whether something is taken apart step by step: a loop over an axis that was declared fixed."""
    pieces = graph.nodes(aten.select.int, aten.slice.Tensor, operator.getitem)
    counts = Counter(node.args[0] for node in pieces)
    return max(counts.values(), default=0) > MIN_STEPS and any(graph.nodes(*detection.ACTIVATIONS))


def _roll(graph: Graph, times: Sequence[TimeAxis], pack: bool) -> tuple[Graph, list[Outcome]]:
    """Free all the axes, else one of them, else keep what rolls at the fixed lengths."""
    shapes, asked = {spec.name: spec.shape for spec in graph.inputs}, graph.wanted
    if any(isinstance(shapes[name][axis], str) for time in times for name, axis in time.axes):
        # A loop after a strided convolution, say, limits the length without fixing it.
        asked = _with_fixed(graph.inputs, graph.example, times)
        graph = _captured(graph, graph.example, asked)
    outcomes: list[Outcome] = []
    reasons: dict[TimeAxis, str] = {}
    attempts = [times, *([time] for time in times if len(times) > 1), *([[]] if times else [])]
    for attempt in attempts:
        result = _rolled(graph, pack)
        if not attempt and not result.outcomes:
            break
        try:
            _free(result, graph, attempt, asked)
        except FixedLengthError as error:
            reasons.update(dict.fromkeys(attempt, str(error)))
            continue
        _merge_calls(result.graph, result.repeated)
        graph = result.graph
        graph.rolled = [axis for time in attempt for axis in time.axes]
        outcomes += result.outcomes or [Applied(sorted(result.repeated), "all steps of the loop run at once")]
        times = [time for time in times if time not in attempt]
        break
    for time in times:
        graph.fixed.update(dict.fromkeys(time.axes, reasons[time]))
        name, axis = time.axes[0]
        repeated = [layer for layer, count in _call_counts(graph).items() if count >= MIN_STEPS]
        outcomes.append(Refused(repeated, f"axis {axis} of {name} stays fixed, because {reasons[time]}"))
    return graph, outcomes


def _free(result: _Rolled, unrolled: Graph, times: Sequence[TimeAxis], asked: Sequence[TensorSpec]) -> None:
    graph = result.graph
    if times:
        other = _at_other_lengths(unrolled, times, asked)
        ours, theirs = _call_counts(unrolled), _call_counts(other)
        result.repeated |= {name for name in ours if ours[name] != theirs[name]}
        lengths.free_lengths(graph, _rolled(other, result.pack).graph)
        graph.tidy()
    lengths.verify(graph, times)
    if times:
        lengths.name_axes(graph, times)


def _at_other_lengths(graph: Graph, times: Sequence[TimeAxis], asked: Sequence[TensorSpec]) -> Graph:
    """Each axis grows by another amount, so that their lengths can be told apart.

    It asks for the same dynamic axes as `graph` did, since a plain number changes the trace of `x[:length]`.
    """
    example = graph.example
    for extra, time in enumerate(times, start=1):
        name, axis = time.axes[0]
        length = (STEPS + extra) * time.stride
        example = resized(example, time.axes, length + time.stride * (length == example[name].shape[axis]))
    try:
        return _captured(graph, example, _with_fixed(asked, example))
    except InputError as error:
        raise FixedLengthError("the model cannot be captured at another length") from error


def _with_fixed(
    specs: Sequence[TensorSpec], example: Batch, times: Sequence[TimeAxis] = ()
) -> list[TensorSpec]:
    """`specs` with their fixed axes and `times` at the sizes of `example`."""
    looped = {axis for time in times for axis in time.axes}
    return [
        spec._replace(
            shape=tuple(
                example[spec.name].shape[n] if (spec.name, n) in looped or isinstance(size, int) else size
                for n, size in enumerate(spec.shape)
            )
        )
        for spec in specs
    ]


def _captured(graph: Graph, example: Batch, specs: Sequence[TensorSpec]) -> Graph:
    other = capture(graph.original, example, specs)
    other.wanted, other.sample, other.fixings = graph.wanted, graph.sample, graph.fixings
    other.conditions = graph.conditions + other.conditions
    list(_store_builtin_weights(other))
    return other


def _rolled(graph: Graph, pack: bool) -> _Rolled:
    """Roll every loop, from the inputs on. Works on a copy, so that a failure leaves `graph` as it was."""
    result = _Rolled(graph := graph.copy(), pack)
    canonical.canonicalize(graph)
    while hoisting.gather(graph) or _hoist(result) or _roll_loop(result) or _map(result):
        put_in_order(graph)
        graph.tidy()
        canonical.merge_duplicates(graph)
    graph.tidy()
    counts = _call_counts(graph)
    for call, info in graph.layers.items():  # inner calls finish first, so this climbs all the way
        if call.name in result.repeated and info.parent and counts[info.parent.name] >= MIN_STEPS:
            result.repeated.add(info.parent.name)
    return result


def _hoist(result: _Rolled) -> bool:
    changed = False
    for family in hoisting.stateless_families(result.graph):
        if all(member.users for member in family) and hoisting.can_hoist(family):
            result.note(family)
            hoisting.hoist(result.graph, family)
            changed = True
    return changed


def _roll_loop(result: _Rolled) -> bool:
    graph = result.graph
    if (loop := detection.find_loop(graph)) is None:
        return False
    result.note(loop.members())
    names, cell = layers_of(*loop.members()), standard_cell(graph, loop) if result.pack else None
    if cell and replacement.fits_recurrence(loop, cell):
        replacement.as_recurrence(graph, loop, cell)
        result.outcomes.append(Packed(names, f"the loop is one {_NAMES[cell.kind]}, with its gates packed"))
    elif not replacement.can_scan(loop):
        return False
    elif not result.pack:
        replacement.as_scan(graph, loop)
        result.outcomes.append(Applied(names, "the loop is one Scan of its step as it is written"))
    elif not packing.pack_step(graph, loop):
        replacement.as_scan(graph, loop)
        why = "needs more than the standard operation gives" if cell else "is no standard LSTM, GRU or RNN"
        result.outcomes.append(Applied(names, f"the loop is one Scan, because its step {why}"))
    return True


def _map(result: _Rolled) -> bool:
    """An operation that cannot take all steps at once is scanned over them."""
    for family in hoisting.stateless_families(result.graph):
        if replacement.can_scan(loop := detection.stateless(family)):
            result.note(family)
            replacement.as_scan(result.graph, loop)
            return True
    return False


def _call_counts(graph: Graph) -> Counter[str]:
    return Counter(call.name for call in graph.layers)


def _merge_calls(graph: Graph, names: Collection[str]) -> None:
    """A module that runs once in every step becomes one layer, however long the sequence is.

    It is measured if one value holds all its steps, and else absorbed where its work ends.
    """
    names = {*names, *(tap.call.name for node in graph.nodes() for tap in taps(node) if tap.steps)}

    def merged(call: Call) -> Call:
        return Call(call.name) if call.name in names else call

    def kept(tap: Tap) -> Tap:
        return tap if tap.call.name not in names or tap.steps else Tap(merged(tap.call), "absorbed")

    layers: dict[Call, LayerInfo] = {}
    for call, info in graph.layers.items():
        layers.setdefault(merged(call), dataclasses.replace(info, parent=info.parent and merged(info.parent)))
    graph.layers = layers
    for node in graph.module.graph.nodes:
        node.meta["owners"] = tuple(dict.fromkeys(map(merged, node.meta.get("owners", ()))))
        remaining = (tap for tap in taps(node) if tap.side != "in" or tap.call.name not in names)
        node.meta["taps"] = list(dict.fromkeys(map(kept, remaining)))
        for tap in taps(node):
            if tap.side != "in" and tap.call.name in names:
                layers[tap.call].unmeasured = None  # only some step's value may have gone unused
