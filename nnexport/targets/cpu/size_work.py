"""Store what depends on sizes alone, such as a resized position table, for the sizes of the samples.

Resize(table, sizes)   becomes   If(sizes are the samples', the stored result, Resize(table, sizes))
"""

import math
import re
from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import onnx_ir as ir

from nnexport.export import standard
from nnexport.export.editing import SEEN, Editor, attribute, extracted, is_lookup, source, subgraphs
from nnexport.export.exporter import Exported
from nnexport.graph.outcome import Applied, Outcome
from nnexport.loading.data.split import Split
from nnexport.runtimes.scratch import Scratch
from nnexport.targets.cpu.pools import adaptive_pools

# Times, counted in elements of a simple operation.
_NODE, _BRANCH = 1500, 15000
_FOR_EACH_ELEMENT = {"Resize": 30, "Sin": 8, "Cos": 8, "Pow": 8, "Log": 4, "Exp": 4}
_USUAL_SHARE = 0.25
_LARGE_TABLE = 4096  # elements; such a table is left where int8 can reach it
_ROOM_BYTES, _ROOM_SHARE = 1 << 16, 0.01  # for what is stored: this much, and this share of the float weights


def store_size_work(exported: Exported, split: Split, scratch: Scratch) -> tuple[Exported, list[Outcome]]:
    exported, pools = _with_plain_pools(exported, split, scratch)
    exported, stored = _with_stored_values(exported, split, scratch)
    return exported, pools + stored


def _with_plain_pools(exported: Exported, split: Split, scratch: Scratch) -> tuple[Exported, list[Outcome]]:
    """An adaptive pool gathers its windows in dozens of nodes. At many sizes, a plain pool equals it."""
    result, outcomes = exported.copy(), list[Outcome]()
    editor, graph = Editor(result.model), result.model.graph
    shapes = [node for node in graph if node.op_type == "Shape"]
    work = dict.fromkeys(shapes) | _size_work(graph, {node.outputs[0] for node in shapes})
    if not (pools := list(adaptive_pools(graph, work))):
        return exported, []
    names = {str(x.name) for pool in pools for x in pool.read} | {str(x.outputs[0].name) for x in shapes}
    seen = scratch.open(standard.lowered(extracted(result.model, sorted(names))))(split.served)
    for pool in pools:
        x, *rest = (seen[f"{value.name}{SEEN}"] for value in pool.read)
        if (kernel := pool.kernel(x.shape, rest)) is not None:
            own, editor.anchor = {*work, *pool.nodes}, pool.nodes[-1]
            nodes = _needed_by(pool.nodes[-1].outputs[0], [node for node in graph if node in own])
            roots = (n.outputs[0] for table in pool.read[1:] for n in _needed_by(table, nodes) if n in shapes)
            usual = {size: seen[f"{size.name}{SEEN}"] for size in roots}
            usual[editor.op("Shape", pool.read[0], start=2)] = np.array(x.shape[2:])
            plain = partial(editor.op, pool.op_type, pool.read[0], kernel_shape=kernel, strides=kernel)
            layers = [call.name for call in result.owners_of(nodes[-1])]
            _branch(editor, nodes[-1].outputs[0], nodes, usual, plain)
            outcomes.append(Applied(layers, "at the samples' size, it is a plain pool"))
    editor.finish()
    return result, outcomes


def _with_stored_values(exported: Exported, split: Split, scratch: Scratch) -> tuple[Exported, list[Outcome]]:
    result, sample = exported.copy(), split.served
    editor, graph = Editor(result.model), result.model.graph
    steady = _steady_axes(graph, split)
    sizes = {y for node in graph if _reads_only(node, steady) for y in node.outputs}
    work = _size_work(graph, sizes)
    ends = [y for node in work for y in node.outputs if not work.keys() >= set(y.consumers())]
    ends = [y for y in ends if y.shape is not None and not y.shape.is_static()]
    if not ends:
        return exported, []
    names = [str(y.name) for y in (*sizes, *(y for node in work for y in node.outputs))]
    seen = scratch.open(standard.lowered(extracted(result.model, names)))(sample)
    known = {name: seen[name + SEEN] for name in names}
    weights = (x.const_value.nbytes for x in graph.initializers.values() if x.const_value is not None)
    room, outcomes = _ROOM_BYTES + _ROOM_SHARE * sum(weights), list[Outcome]()
    made = []
    for end, nodes in [(end, _needed_by(end, work)) for end in reversed(ends)]:
        stored = known[str(end.name)]
        time = sum(
            _NODE + _FOR_EACH_ELEMENT.get(x.op_type, 1) * known[str(x.outputs[0].name)].size for x in nodes
        )
        if time > 2 * (_BRANCH + stored.size) and stored.nbytes <= room:
            room -= stored.nbytes
            made.append(end.name)
            layers = list(dict.fromkeys(call.name for node in nodes for call in result.owners_of(node)))
            roots = dict.fromkeys(x for node in nodes for x in node.inputs if x in sizes)
            usual = {x: known[str(x.name)] for x in roots if x is not None}
            _branch(editor, end, nodes, usual, partial(editor.op, "Constant", value=ir.tensor(stored)))
            outcomes.append(
                Applied(layers, "it depends on sizes alone, and is stored for those of the samples")
            )
    editor.finish()
    if outcomes:  # a fault costs only this pass if it shows here
        scratch.open(standard.lowered(extracted(result.model, [str(x) for x in made])))(sample)
    return result, outcomes


def _steady_axes(graph: ir.Graph, split: Split) -> set[str]:
    """The dynamic axes, but for the batch, that many samples have at the size of the timed one."""
    samples = split.held_out.samples
    shapes = [samples.shapes(index) for index in split.held_out.indices]
    return {
        str(size)
        for name, x in ((str(x.name), x) for x in graph.inputs)
        for axis, size in enumerate(x.shape or ())
        if not isinstance(size, int) and axis != samples.batch_axes.get(name)
        if np.mean([shape[name][axis] == split.served[name].shape[axis] for shape in shapes]) >= _USUAL_SHARE
    }


def _reads_only(node: ir.Node, axes: Collection[str]) -> bool:
    """Whether this is a `Shape` whose result follows from these axes."""
    if node.op_type != "Shape" or (shape := source(node).shape) is None:
        return False
    sizes = [x for x in shape[attribute(node, "start", 0) : attribute(node, "end")] if not isinstance(x, int)]
    return all(x.value and set(re.findall(r"[^\W\d]\w*\b(?!\()", x.value)) <= set(axes) for x in sizes)


def _size_work(graph: ir.Graph, sizes: set[ir.Value]) -> dict[ir.Node, None]:
    """The nodes that read nothing but `sizes` and constants, in order."""
    work: dict[ir.Node, None] = {}
    for node in graph:
        has_body = bool(subgraphs(node))
        is_large = is_lookup(node) and math.prod((source(node).shape or ir.Shape([])).numpy()) > _LARGE_TABLE
        inputs = [x for x in node.inputs if x is not None and x not in sizes and not x.is_initializer()]
        is_plain = not (node.domain or has_body or is_large or node.op_type in ("Conv", "ConvTranspose"))
        are_tensors = all(isinstance(y.type, ir.TensorType) for y in node.outputs)
        if (
            is_plain
            and are_tensors
            and node.outputs[0] not in sizes
            and all(x.producer() in work for x in inputs)
        ):
            work[node] = None
    return work


def _needed_by(end: ir.Value, work: Collection[ir.Node]) -> list[ir.Node]:
    needed = {end.producer()}
    for node in reversed(list(work)):
        if node in needed:
            needed.update(x.producer() for x in node.inputs if x is not None)
    return [node for node in work if node in needed]


def _branch(
    editor: Editor,
    end: ir.Value,
    nodes: list[ir.Node],
    usual: dict[ir.Value, np.ndarray],
    shortcut: Callable[[], ir.Value],
) -> None:
    """The other branch gets copies of `nodes`, and those that nothing else needs are removed later."""
    editor.anchor, op = nodes[-1], editor.op
    copies: dict[ir.Value | None, ir.Value] = {}
    body = []
    for node in nodes:
        outputs = [ir.Value(name=editor.fresh("t"), type=y.type, shape=y.shape) for y in node.outputs]
        inputs = [copies.get(x, x) for x in node.inputs]
        body.append(ir.node(node.op_type, inputs, node.attributes, outputs=outputs, name=editor.fresh("n")))
        copies.update(zip(node.outputs, outputs, strict=True))
    with editor.branch() as short:
        short.outputs.append(shortcut())
        short.outputs[0].type = end.type
    values = list(usual) or [editor.constant([0])]
    sizes = op("Concat", *values, axis=0) if values[1:] else values[0]
    wanted = np.concatenate([*usual.values()] or [np.array([0])])
    distance = op("ReduceMax", op("Abs", op("Sub", sizes, wanted)))
    other = ir.Graph([], [copies[end]], nodes=body, name="other_sizes")
    editor.replace(end, op("If", op("Equal", distance, [0]), then_branch=short, else_branch=other))
