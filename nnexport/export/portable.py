"""Equivalent forms of the operations that some releases of ONNX Runtime compute wrongly."""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import fx

from nnexport.export.editing import (
    NORMS,
    WEIGHTED,
    Editor,
    array,
    attribute,
    is_lookup,
    source,
    worked_axes,
)
from nnexport.graph.graph import Graph, arguments

aten = torch.ops.aten

WIDE = "wide"  # marks a ReduceMax or ReduceMin whose integers may need more than 32 bits
_OFFSET = (
    10  # standard deviations; a norm whose input has a mean beyond this loses two digits of its variance
)


def norms_of_offset_values(graph: Graph) -> set[str]:
    """The names of the norms whose input, in the example, has a mean far beyond its spread."""
    names: set[str] = set()
    norms = set(graph.nodes(aten.layer_norm.default, aten.group_norm.default, aten.instance_norm.default))

    class Watcher(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            if node in norms:
                given = fx.node.map_arg(arguments(node), self.env.__getitem__)
                x: Any = given["input"]
                if node.target is aten.layer_norm.default:
                    rows = x.flatten(-len(given["normalized_shape"]))
                else:
                    rows = x.unflatten(1, (given.get("num_groups", x.shape[1]), -1)).flatten(2)
                if (rows.mean(-1).square() > _OFFSET**2 * (rows.var(-1, correction=0) + given["eps"])).any():
                    names.add(node.name)
            return super().run_node(node)

    if norms:
        with torch.no_grad():
            Watcher(graph.module).run(*(torch.tensor(graph.example[spec.name]) for spec in graph.inputs))
    return names


def centre_norms(model: ir.Model, offset: Collection[str]) -> None:
    """norm(x)   becomes   norm(x - mean(x))   where `x` has passed no layer, or the origin is in `offset`.

    Before 1.27, LayerNormalization takes the variance as mean(x^2) - mean(x)^2, which is negative for air
    pressures. In every release, InstanceNormalization's mean of such values is off by more than their spread.
    """
    editor, raw = Editor(model), before_layers(model)
    for node in editor.each(*NORMS):
        if node in raw or node.metadata_props.get("origin") in offset:
            x, axes = source(node), worked_axes(node)
            if axes and x.shape is not None:
                mean = editor.op("ReduceMean", x, axes)
                mean.type = x.type
                mean.shape = ir.Shape([1 if axis in axes else size for axis, size in enumerate(x.shape)])
                node.replace_input_with(0, _like(x, editor.op("Sub", x, mean)))


def before_layers(model: ir.Model) -> set[ir.Node]:
    """The nodes whose inputs have passed no layer."""
    raw, layered = set(), set[ir.Value | None]()
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if is_raw := layered.isdisjoint(node.inputs):
            raw.add(node)
        if not is_raw or node.op_type in (*WEIGHTED, *NORMS, "MatMul") or is_lookup(node):
            layered.update(node.outputs)
    return raw


def compare_wide_integers(model: ir.Model) -> None:
    """Max(a, b)   becomes   Where(a > b, a, b)   for int64, and likewise Min, Clip and Sign.

    From 1.21 to 1.31, those kernels order values from 2^31 on wrongly. Sizes are never that large.
    """
    editor, wide = Editor(model), set[ir.Value | None](model.graph.inputs)
    wide.update(x for x in model.graph.initializers.values() if _has_wide_values(x))

    for node in editor.each():
        y, bodies = node.outputs[0], (x.as_graph() for x in node.attributes.values() if x.name == "body")
        wide.update(x for body in bodies for x in body.inputs)
        if wide.isdisjoint(node.inputs) or node.op_type in ("Shape", "Size"):
            continue
        wide.update(node.outputs)
        if y.dtype != ir.DataType.INT64:
            continue
        if node.op_type in ("ReduceMax", "ReduceMin"):
            node.metadata_props[WIDE] = "1"
        elif node.op_type in ("Max", "Min", "Clip", "Sign"):
            result = source(node)
            for comparison, limit in _limits(editor, node):
                condition = _like(y, editor.op(comparison, result, limit))
                condition.type = ir.TensorType(ir.DataType.BOOL)
                result = _like(y, editor.op("Where", condition, result, limit))
            if result is not source(node):
                editor.replace(y, result)
                wide.add(result)
    editor.finish()


def _limits(editor: Editor, node: ir.Node) -> list[tuple[str, ir.Value]]:
    """The node's first input stays as it is where it passes each of these comparisons."""
    if node.op_type == "Sign":
        return [("Greater", editor.constant(np.int64(-1))), ("Less", editor.constant(np.int64(1)))]
    count = len(node.inputs)
    names = {"Clip": ["Greater", "Less"], "Max": ["Greater"] * count, "Min": ["Less"] * count}[node.op_type]
    return [(name, x) for name, x in zip(names, node.inputs[1:], strict=False) if x is not None]


def select_wide_extremes(editor: Editor) -> None:
    """The reductions that are marked `WIDE` become TopK, which only ONNX Runtime takes for int64."""
    for node in editor.each("ReduceMax", "ReduceMin"):
        if WIDE in node.metadata_props and (axes := worked_axes(node)):
            y, largest = source(node), int(node.op_type == "ReduceMax")
            for axis in axes:
                y = editor.node("TopK", y, [1], outputs=2, axis=axis, largest=largest).outputs[0]
            editor.replace(
                node.outputs[0], y if attribute(node, "keepdims", 1) else editor.op("Squeeze", y, axes)
            )


def count_only_real_values(model: ir.Model) -> None:
    """Before 1.21, `count_include_pad` also counts what `ceil_mode` adds. Without padding it can be off."""
    for node in Editor(model).each("AveragePool"):
        if attribute(node, "ceil_mode") and not any(attribute(node, "pads", ())):
            node.attributes.pop("count_include_pad", None)


def _has_wide_values(constant: ir.Value) -> bool:
    values = array(constant) if constant.dtype == ir.DataType.INT64 else None
    return values is not None and bool((values != values.astype(np.int32)).any())


def _like(old: ir.Value, new: ir.Value) -> ir.Value:
    new.type, new.shape = old.type, old.shape
    return new
