"""Replace a loop's steps with one operation: a standard recurrence, or a scan."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from nnexport.graph.graph import Graph, ancestors, same, same_shape, shape
from nnexport.graph.loops import traced_size
from nnexport.graph.recurrent.scan import SCAN, can_encode, encode
from nnexport.graph.recurrent.standard import RECURRENCE
from nnexport.graph.rolling.cells import Cell, input_weight
from nnexport.graph.rolling.detection import Loop
from nnexport.graph.rolling.polynomials import Atom, whole
from nnexport.graph.rolling.sequences import STARTS_LATE, Read, become_reads, joined, part_of, read, sequence

aten = torch.ops.aten


def fits_recurrence(loop: Loop, cell: Cell) -> bool:
    """The standard operations return h at every step but nothing else, and need at least one step."""
    return set(loop.used_outside()[1]) <= {loop.updated[cell.states[0]]} and not _starts_late(loop)


def _starts_late(loop: Loop) -> bool:
    """As in `range(1, time)`, which has no step at all on the shortest input."""
    return all(
        min(r.step for r in map(read, reads) if r) > 0
        or any(x.meta.get(STARTS_LATE) for x in ancestors(reads[:1], lambda x: x.target is aten.cat.default))
        for reads in map(loop.family, loop.reads)
    )


def as_recurrence(graph: Graph, loop: Loop, cell: Cell) -> None:
    h = cell.states[0]
    with graph.appending(loop.members()):
        initial = [_initial(graph, loop, state) for state in cell.states]
        rows = [graph.size(initial[0], axis) for axis in range(len(shape(h)) - 1)]
        atoms, weight = input_weight(cell)
        parts = [_input(graph, loop, atom, h, rows) for atom in atoms]
        x = joined(graph, parts)
        if len(rows) != 1:  # the operation wants exactly one axis for the batch
            x = graph.call(aten.reshape.default, x, [len(loop.steps), -1, shape(x)[-1]])
            initial = [graph.call(aten.reshape.default, part, [-1, shape(h)[-1]]) for part in initial]
        recurrent = torch.cat([gate.recurrent for gate in cell.gates])
        bias = torch.cat([gate.bias for gate in cell.gates] + [gate.recurrent_bias for gate in cell.gates])
        weights = (tensor[None].to(h.meta["val"].dtype) for tensor in (weight, recurrent, bias))
        initial = [graph.call(aten.unsqueeze.default, part, 0) for part in initial]
        node = graph.call(
            RECURRENCE, x, *weights, None, initial, cell.kind, "reverse" if loop.reverse else "forward"
        )

        def result(index: int, leading: list[int]) -> fx.Node:
            y = graph.call(aten.squeeze.dim, graph.call(operator.getitem, node, index), len(leading))
            return (
                y if len(rows) == 1 else graph.call(aten.reshape.default, y, [*leading, *rows, shape(h)[-1]])
            )

        finals = {loop.updated[state]: result(1 + n, []) for n, state in enumerate(cell.states)}
        _hand_over(graph, loop, finals, {loop.updated[h]: result(0, [len(loop.steps)])})


def _input(graph: Graph, loop: Loop, atom: Atom, h: fx.Node, rows: Sequence[Any]) -> fx.Node:
    """One of a cell's inputs as (time, *rows, features)."""
    x = atom.node
    if atom.time is not None:
        axis = atom.time.axis % len(shape(x))
        x = part_of(graph, Read(x, axis, atom.time.first), atom.time.last)
    elif x in loop.reads:
        x = sequence(graph, loop.family(x))
    else:
        x = graph.call(aten.unsqueeze.default, x, 0)
    if atom.span != whole(x):
        x = graph.call(aten.slice.Tensor, x, -1, *atom.span)
    while len(shape(x)) <= len(shape(h)):
        x = graph.call(aten.unsqueeze.default, x, 1)
    if not same_shape(shape(x)[:-1], (len(loop.steps), *shape(h)[:-1])):
        x = graph.call(aten.expand.default, x, [len(loop.steps), *rows, -1])
    return x


def _initial(graph: Graph, loop: Loop, state: fx.Node) -> fx.Node:
    """The initial state in the shape of the later ones; the first step may have broadcast it."""
    x = loop.initial[state]
    if x.meta["val"].dtype != state.meta["val"].dtype:
        x = graph.call(aten._to_copy.default, x, dtype=state.meta["val"].dtype)
    if same_shape(shape(x), shape(state)):
        return x
    members = set(loop.members())
    around = ancestors([state])
    tensors = [y for y in around if y not in members and isinstance(y.meta["val"], torch.Tensor)]
    sources = [(y, axis, size) for y in tensors for axis, size in enumerate(shape(y))]
    sizes = [
        size
        if isinstance(size, int)
        else next(graph.size(y, axis) for y, axis, other in sources if same(size, other))
        for size in shape(state)
    ]
    return graph.call(aten.expand.default, x, sizes)


def can_scan(loop: Loop) -> bool:
    results = loop.used_outside()[1]
    operands = [x.meta.get("val") for x in loop.shared]
    return (
        all(map(can_encode, loop.body))
        and all(isinstance(value, torch.Tensor | torch.SymInt) for value in operands)
        and all(isinstance(node.meta["val"], torch.Tensor) for node in results)
    )


def as_scan(graph: Graph, loop: Loop) -> None:
    """ONNX Runtime cannot scan nothing, so a loop that may be empty gets one more, idle step."""
    results = loop.used_outside()[1]
    lengths = [traced_size(shape(r.source)[r.axis]) for r in map(read, loop.reads) if r]
    padded = _starts_late(loop) or len(loop.steps) not in lengths
    with graph.appending(loop.members()):
        initial = [_initial(graph, loop, state) for state in loop.initial]
        sequences = [sequence(graph, loop.family(x)) for x in loop.reads]
        if padded:
            sequences = [
                graph.call(aten.constant_pad_nd.default, x, [0, 0] * (len(shape(x)) - 1) + [0, 1])
                for x in sequences
            ]
            positions = graph.call(aten.arange.default, len(loop.steps) + 1)
            sequences.append(graph.call(aten.lt.Scalar, positions, len(loop.steps)))
        shared = [graph.call(aten.zeros.default, [x]) if _is_size(x) else x for x in loop.shared]
        node = graph.call(SCAN, _step_text(loop, results, padded), initial, sequences, shared, loop.reverse)
        outputs = [graph.call(operator.getitem, node, n) for n in range(len(initial) + len(results))]
        stacks = [
            graph.call(aten.slice.Tensor, y, 0, 0, -1) if padded else y for y in outputs[len(initial) :]
        ]
        for y in stacks:
            y.meta[STARTS_LATE] = padded
        finals = dict(zip(loop.updated.values(), outputs, strict=False))
        _hand_over(graph, loop, finals, dict(zip(results, stacks, strict=True)))


def _is_size(node: fx.Node) -> bool:
    """A scan takes only tensors, so a size travels as a tensor of that length."""
    return isinstance(node.meta["val"], torch.SymInt)


def _step_text(loop: Loop, results: Sequence[fx.Node], padded: bool) -> str:
    step = fx.Graph()
    names = (f"x{n}" for n in range(len(loop.initial) + len(loop.reads) + len(loop.shared) + 1))
    copies = {node: step.placeholder(next(names)) for node in (*loop.initial, *loop.reads)}
    live = step.placeholder(next(names)) if padded else None
    copies |= {node: step.placeholder(next(names)) for node in loop.shared}
    copies |= {x: step.call_function(aten.sym_size.int, (copies[x], 0)) for x in loop.shared if _is_size(x)}
    for node in loop.body:
        copies[node] = step.node_copy(node, copies.__getitem__)
    states = [
        step.call_function(aten.where.self, (live, copies[new], copies[old])) if live else copies[new]
        for old, new in loop.updated.items()
    ]
    step.output([*states, *(copies[node] for node in results)])
    return encode(step)


def _hand_over(
    graph: Graph, loop: Loop, finals: dict[fx.Node, fx.Node], sequences: dict[fx.Node, fx.Node]
) -> None:
    """Give the loop's results to whatever used its steps."""
    only_final, stacked = loop.used_outside()
    kept = [*finals.values(), *sequences.values()]
    guard = graph.module.graph.call_function(tuple, (kept,))  # so that none is erased before its turn
    for node in stacked:
        become_reads(graph, loop.family(node), sequences[node])
    for node in only_final:
        graph.replace(loop.steps[-1][node], finals[node])
    graph.module.graph.erase_node(guard)
