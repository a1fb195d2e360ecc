"""Give the exported model its cache: the inputs and outputs through which one call continues another."""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir

from nnexport.export import standard
from nnexport.export.editing import DOMAIN, RECURRENT, Editor, array, attribute, operand, source
from nnexport.export.exporter import origin
from nnexport.generation.operators import HIDDEN
from nnexport.graph.positions import dependents
from nnexport.runtimes.decoder import KEEP, LOGITS, Names
from nnexport.tensors import BATCH

_FLOAT, _INT = ir.DataType.FLOAT, ir.DataType.INT64
_HEAD_MULTIPLE = 8  # GroupQueryAttention takes no other widths
_STEP = "nnexport.step"


def runs_each_step(node: ir.Node) -> bool:
    """As opposed to the encoder's nodes, which run once."""
    return _STEP in node.metadata_props


def add_cache(model: ir.Model, tokens: str, recurrences: Collection[str]) -> None:
    """`recurrences` are the origins of the nodes that loop over the tokens."""
    cache = _CacheEditor(model, Names(tokens))
    for node in cache.each(domain=DOMAIN):
        if lower := getattr(cache, f"lower_{node.op_type.lower()}", None):
            cache.replace(node.outputs[0], lower(node))
    for node in cache.each(*RECURRENT, "Scan"):
        if origin(node) in recurrences:
            cache.carry_state(node)
    _take_shared_sizes_from_the_encoder(cache)
    cache.finish()
    for node in descendants(model.graph, [x for x in model.graph.inputs if cache.names.is_ours(str(x.name))]):
        node.metadata_props[_STEP] = ""
    masks = standard.Masks(cache)
    for node in cache.each("Attention", domain=DOMAIN):
        if runs_each_step(node):  # the fused kernel would transpose the encoder's keys again in every step
            cache.replace(node.outputs[0], standard.attention(cache, node, masks))
    _divide_by_roots(cache)
    cache.finish()


def descendants(graph: ir.Graph, values: Collection[ir.Value]) -> set[ir.Node]:
    made = dependents(values, ((node.inputs, node.outputs) for node in graph))
    return {node for node in graph if not made.isdisjoint(node.inputs)}


def _take_shared_sizes_from_the_encoder(editor: "_CacheEditor") -> None:
    """The exporter may read the batch size off the tokens, which would tie the encoder to them."""
    others = [x for x in editor.model.graph.inputs if not editor.names.is_ours(str(x.name))]
    axes = {
        str(size): (x, n) for x in others for n, size in enumerate(x.shape or ()) if not isinstance(size, int)
    }
    for node in editor.each("Shape"):
        sizes = list(source(node).shape or ())[attribute(node, "start", 0) : attribute(node, "end")]
        if source(node).name == editor.names.tokens and len(sizes) == 1 and str(sizes[0]) in axes:
            x, axis = axes[str(sizes[0])]
            editor.replace(node.outputs[0], editor.op("Shape", x, start=axis, end=axis + 1))


def _divide_by_roots(editor: Editor) -> None:
    """x * (1 / sqrt(v)) becomes x / sqrt(v): the form of RMSNorm that ONNX Runtime makes one kernel."""
    for node in editor.each("Mul", domain=""):
        inverse = source(node, 1).producer()
        root = source(inverse).producer() if inverse and inverse.op_type == "Reciprocal" else None
        if root and root.op_type == "Sqrt":
            editor.replace(node.outputs[0], editor.op("Div", source(node), root.outputs[0]))


class _CacheEditor(Editor):
    def __init__(self, model: ir.Model, names: Names) -> None:
        super().__init__(model)
        self.names, self._layers, self._states = names, 0, 0
        self._tokens = self._input(names.tokens)
        assert self._tokens.shape is not None
        self._time = str(self._tokens.shape[1])
        if any(node.op_type == "Attend" for node in model.graph):
            self._input(names.mask, _INT, [BATCH, f"total_{self._time}"])
            self._positions()

    def _input(self, name: str, dtype: ir.DataType = _FLOAT, shape: Any = None) -> ir.Value:
        inputs = self.model.graph.inputs
        if not any(value.name == name for value in inputs):
            inputs.append(ir.val(name, dtype, shape))
        return next(value for value in inputs if value.name == name)

    def _output(self, value: ir.Value, name: str, shape: Any) -> None:
        value.name, value.type, value.shape = name, ir.TensorType(_FLOAT), ir.Shape(shape)
        self.model.graph.outputs.append(value)

    def _positions(self) -> ir.Value:
        return self._input(self.names.positions, _INT, [BATCH, self._time])

    def _once(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """A node that all layers share."""
        key = (op_type, *(x if isinstance(x, ir.Value) else repr(x) for x in inputs), repr(attributes))
        if key not in self.shared:
            self.shared[key] = self.op(op_type, *inputs, **attributes)
        return self.shared[key]

    def lower_tablerows(self, node: ir.Node) -> ir.Value:
        return self.op("Range", np.int64(0), np.int64(attribute(node, "count")), np.int64(1))

    def lower_positions(self, _node: ir.Node) -> ir.Value:
        return self.op("Identity", self._positions())

    def lower_rotate(self, node: ir.Node) -> ir.Value:
        return self.op(
            "com.microsoft.RotaryEmbedding",
            *node.inputs,
            num_heads=attribute(node, "heads"),
            interleaved=attribute(node, "interleaved"),
            rotary_embedding_dim=2 * attribute(node, "pairs"),
        )

    def lower_kept(self, node: ir.Node) -> ir.Value:
        """The count is an input with a default, so that the very file that ships can be measured everywhere.

        The logits are declared as they are by default, from which onnxruntime-genai sizes its buffer.
        """
        count = self._input(KEEP, _INT, [1])
        count.const_value = ir.tensor(np.ones(1, np.int64), name=KEEP)
        self.model.graph.register_initializer(count)
        for value in dependents(node.outputs, ((x.inputs, x.outputs) for x in self.model.graph)):
            if value.shape is not None:
                sizes = [n if self._time not in str(n) else None for n in value.shape]
                value.shape = ir.Shape([BATCH, 1, sizes[2]] if value.name == LOGITS else sizes)
        end = [np.iinfo(np.int64).max]
        return self.op("Slice", source(node), self.op("Neg", count), end, [attribute(node, "axis")])

    def lower_attend(self, node: ir.Node) -> ir.Value:
        """The kernel appends to the cache in place if its past and its present are one buffer."""
        heads, kv_heads = attribute(node, "heads"), attribute(node, "kv_heads")
        key_width, value_width = attribute(node, "key_width"), attribute(node, "value_width")
        width = -(-max(key_width, value_width) // _HEAD_MULTIPLE) * _HEAD_MULTIPLE
        names = [self.names.cache(self._layers, part) for part in ("key", "value")]
        self._layers += 1
        total = self._once("Cast", self._length(self.names.mask), to=ir.DataType.INT32)
        rows = self._once("Shape", self._tokens, end=1)
        y, *present = self.node(
            "com.microsoft.GroupQueryAttention",
            self._widened(source(node, 0), heads, key_width, width),
            self._widened(source(node, 1), kv_heads, key_width, width),
            self._widened(source(node, 2), kv_heads, value_width, width),
            *(self._input(past, _FLOAT, [BATCH, kv_heads, f"past_{self._time}", width]) for past, _ in names),
            self._once("Expand", self._once("Sub", total, np.int32(1)), rows),
            total,
            *[None] * 3,
            self._bias(operand(node, 3), attribute(node, "window")),
            outputs=3,
            num_heads=heads,
            kv_num_heads=kv_heads,
            scale=attribute(node, "scale"),
            softcap=attribute(node, "softcap") or None,
            local_window_size=attribute(node, "window") or None,
        ).outputs
        for value, (_, name) in zip(present, names, strict=True):
            self._output(value, name, [BATCH, kv_heads, f"present_{self._time}", width])
        return self._widened(y, heads, width, value_width)

    def _length(self, name: str) -> ir.Value:
        return self._once("Squeeze", self._once("Shape", self._input(name), start=1), [0])

    def _widened(self, x: ir.Value, heads: int, width: int, wanted: int) -> ir.Value:
        """Each head padded with zeros, or cut."""
        if width == wanted:
            return x
        padded = self.op("Pad", self.op("Reshape", x, [0, 0, heads, width]), [0] * 7 + [wanted - width])
        return self.op("Reshape", padded, [0, 0, heads * wanted])

    def _bias(self, relative: ir.Value | None, window: int) -> ir.Value:
        """(batch, heads or 1, new tokens, all tokens). It hides the padding; the kernel hides the future.

        It also hides what lies outside the window, which older kernels take to be one position wider.
        """
        op, zero, one, hidden = self._once, np.int64(0), np.int64(1), np.float32(HIDDEN)
        mask, total = self._input(self.names.mask), self._length(self.names.mask)
        bias = op("Unsqueeze", op("Where", op("Equal", mask, zero), hidden, np.float32(0)), [1, 2])
        if relative is None and not window:
            return op("Expand", bias, op("Concat", op("Shape", self._tokens, start=1), [1], axis=0))
        queries = op("Range", op("Sub", total, self._length(self.names.tokens)), total, one)
        distance = op("Sub", op("Unsqueeze", queries, [1]), op("Range", zero, total, one))
        if relative is not None:
            table = array(relative)
            assert table is not None
            farthest = np.int64(table.shape[1] - 1)
            bias = op("Add", bias, op("Gather", relative, op("Clip", distance, zero, farthest), axis=1))
        return op("Where", op("Less", distance, np.int64(window)), bias, hidden) if window else bias

    def carry_state(self, node: ir.Node) -> None:
        """The loop starts from the state in which the last call left it, and at position 0 from its own."""
        if node.op_type == "Scan":
            places = {n: n for n in range(len(node.inputs) - attribute(node, "num_scan_inputs"))}
        else:
            places = {5: 1, 6: 2} if node.op_type == "LSTM" else {5: 1}
            node.resize_outputs(1 + len(places))
        for place, result in places.items():
            initial, final = source(node, place), node.outputs[result]
            assert initial.shape is not None
            shape = [n if isinstance(n, int) else str(n) for n in initial.shape]
            final.name = final.name or self.fresh("t")
            node.replace_input_with(place, self._carried(initial, shape))
            self._keep(final, shape)

    def lower_withhistory(self, node: ir.Node) -> ir.Value:
        count = attribute(node, "count")
        shape = [BATCH, attribute(node, "channels"), count]
        longer = self.op("Concat", self._carried(np.float32(0), shape), source(node), axis=2)
        self._keep(self.op("Slice", longer, [-count], [np.iinfo(np.int64).max], [2]), shape)
        return longer

    def _carried(self, initial: Any, shape: list[Any]) -> ir.Value:
        """The next state as an input. `_keep` gives it its output."""
        first = self._once("Equal", self._once("ReduceMin", self._positions(), keepdims=0), np.int64(0))
        return self.op("Where", first, initial, self._input(self.names.state(self._states)[0], _FLOAT, shape))

    def _keep(self, final: ir.Value, shape: list[Any]) -> None:
        copy = ir.node("Identity", [final], name=(present := self.names.state(self._states)[1]))
        self.model.graph.append(copy)
        self._output(copy.outputs[0], present, shape)
        self._states += 1
