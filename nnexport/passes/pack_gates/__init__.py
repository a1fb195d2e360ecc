"""Turn unrolled recurrences into single operations that take any sequence length.

spelling -> hoist (work without state) -> cycles (find a loop) -> algebra, cells (is it standard?)
         -> roll (one operation) -> lengths (make time dynamic, and verify it) -> identity
"""

import operator
from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from nnexport.errors import InputError
from nnexport.graph import axes, loops
from nnexport.graph.capture import capture
from nnexport.graph.graph import Graph, layers_of
from nnexport.graph.loops import STEPS, TimeAxis
from nnexport.graph.outcome import Applied, Outcome, Refused
from nnexport.graph.recurrent.builtins import PROJECTED_STEPS
from nnexport.graph.recurrent.scan import SCAN
from nnexport.graph.recurrent.standard import RECURRENCE
from nnexport.passes.pack_gates import identity, lengths, products, steps
from nnexport.passes.pack_gates.lengths import Stuck
from nnexport.passes.pack_gates.rolling import Rolled, rolled
from nnexport.tensors import Batch, resized

aten = torch.ops.aten


def pack_gates(graph: Graph) -> Iterator[Outcome]:
    """for t in range(time): h = cell(x[t], h)   becomes   recurrence(x, h, packed weights)

    A step that is not exactly an LSTM, a GRU or an RNN becomes a scan. A cell outside any loop that can be
    rolled keeps its place, and gets its gates packed into one product.
    """
    yield from _store_builtin_weights(graph)
    times = _time_axes(graph)
    if times or _reads_steps(graph):
        yield from _roll(graph, times)
    yield from products.pack_cells(graph)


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
        yield Applied(list(names), "the built-in layer is one operation, with its gates packed")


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
    return max(counts.values(), default=0) > steps.FEWEST and any(graph.nodes(*products.ACTIVATIONS))


def _roll(graph: Graph, times: Sequence[TimeAxis]) -> Iterator[Outcome]:
    """Free all the axes, else one of them, else keep what rolls at the fixed lengths."""
    shapes = {spec.name: spec.shape for spec in graph.inputs}
    if any(isinstance(shapes[name][axis], str) for time in times for name, axis in time.axes):
        # A loop after a strided convolution, say, limits the length without fixing it.
        vars(graph).update(vars(_captured(graph, graph.example, times)))
    reasons: dict[TimeAxis, str] = {}
    attempts = [times, *([time] for time in times if len(times) > 1), *([[]] if times else [])]
    for attempt in attempts:
        result = rolled(graph)
        if not attempt and not result.outcomes:
            break
        try:
            _free(result, graph, attempt)
        except Stuck as stuck:
            reasons.update(dict.fromkeys(attempt, str(stuck)))
            continue
        identity.merge_calls(result.graph, result.repeated)
        vars(graph).update(vars(result.graph))
        yield from result.outcomes or [Applied(sorted(result.repeated), "all steps of the loop run at once")]
        times = [time for time in times if time not in attempt]
        break
    for time in times:
        graph.fixed.update(dict.fromkeys(time.axes, reasons[time]))
        name, axis = time.axes[0]
        repeated = [layer for layer, count in identity.call_counts(graph).items() if count >= steps.FEWEST]
        yield Refused(repeated, f"axis {axis} of {name} stays fixed, because {reasons[time]}")


def _free(result: Rolled, unrolled: Graph, times: Sequence[TimeAxis]) -> None:
    graph = result.graph
    if times:
        other = _at_other_lengths(unrolled, times)
        ours, theirs = identity.call_counts(unrolled), identity.call_counts(other)
        result.repeated |= {name for name in ours if ours[name] != theirs[name]}
        lengths.free_lengths(graph, rolled(other).graph)
        graph.tidy()
    lengths.verify(graph, times)
    if times:
        lengths.name_axes(graph, times)


def _at_other_lengths(graph: Graph, times: Sequence[TimeAxis]) -> Graph:
    """Each axis grows by another amount, so that their lengths can be told apart."""
    example = graph.example
    for extra, time in enumerate(times, start=1):
        name, axis = time.axes[0]
        length = (STEPS + extra) * time.stride
        example = resized(example, time.axes, length + time.stride * (length == example[name].shape[axis]))
    try:
        return _captured(graph, example, times)
    except InputError as error:
        raise Stuck("the model cannot be captured at another length") from error


def _captured(graph: Graph, example: Batch, times: Sequence[TimeAxis]) -> Graph:
    """The model again, with `times` and whatever `graph` has fixed at the sizes of `example`."""
    looped = {axis for time in times for axis in time.axes}
    specs = [
        spec._replace(
            shape=tuple(
                example[spec.name].shape[n] if (spec.name, n) in looped or isinstance(size, int) else size
                for n, size in enumerate(spec.shape)
            )
        )
        for spec in graph.inputs
    ]
    other = capture(graph.original, example, specs)[0]
    other.wanted, other.sample = graph.wanted, graph.sample
    list(_store_builtin_weights(other))
    return other
