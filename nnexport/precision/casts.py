"""Turn chosen nodes of a standard ONNX model to fp16, with casts where the precisions meet."""

from collections.abc import Collection, Container, Iterable, Iterator

import numpy as np
import onnx
import onnx_ir as ir

from nnexport.export.editing import MOVING, Editor, array, attribute, source, subgraphs
from nnexport.export.exporter import OPSET

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
MASKED = -30000.0  # what a score that a mask hides becomes in fp16: two masks still sum to a finite number
QDQ = ("QuantizeLinear", "DequantizeLinear")
_ANY_TYPE = {"Shape", "Size", "Cast"}  # these read fp16 as well as fp32
_MOVING = {*MOVING, "Tile", "Gather", "GatherElements", "GatherND"}
# The input at which a weight makes a node's result an activation, even in a model without float inputs.
_WEIGHT_AT = {"Gather": 0, "Transpose": 0} | dict.fromkeys(
    ("Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU", "RNN"), 1
)


def activation_nodes(model: ir.Model) -> list[ir.Node]:
    """The nodes that compute activations, in order.

    Floats that come from sizes and positions are left out: fp16 counts exactly only to 2048, which no
    calibration on shorter inputs would show.
    """
    active = {value for value in model.graph.inputs if value.dtype == _FLOAT}
    found = []
    for node in model.graph:
        weight = node.inputs[_WEIGHT_AT[node.op_type]] if node.op_type in _WEIGHT_AT else None
        results = [value for value in node.outputs if value.dtype == _FLOAT]
        read = (x for reader in (node, *_body(node)) for x in reader.inputs)
        if node.op_type in QDQ or (results and (array(weight) is not None or active.intersection(read))):
            active.update(results)
            found += [node] * (node.op_type not in _ANY_TYPE)
    return found


def without_needless_rounding(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    """A node that only moves values runs in fp16 only between others that do, or if it reads a weight."""
    half: dict[ir.Node | None, ir.Node] = {}
    for node in nodes:
        if all(x.producer() in half for x in _moved(node)):
            half[node] = node
    for node in reversed(list(half.values())):
        readers = (user for y in node.outputs for user in y.consumers() if user.op_type not in _ANY_TYPE)
        if _moved(node) and not all(user in half for user in readers):
            del half[node]
    return list(half.values())


def _moved(node: ir.Node) -> list[ir.Value]:
    inputs = [source(node, n) for n in _data_inputs(node)] if node.op_type in _MOVING else []
    return [x for x in inputs if array(x) is None]


def int8_groups(model: ir.Model) -> dict[ir.Node, set[ir.Node]]:
    """Each int8 layer with its Q and DQ nodes. They share a type, or a Cast would end their fusion."""
    groups: dict[ir.Node, set[ir.Node]] = {}
    for node in model.graph:
        if node.op_type in QDQ:
            linked = (node, *node.outputs[0].consumers())
            group = set().union(*(groups.get(member, {member}) for member in linked))
            groups |= dict.fromkeys(group, group)
    return groups


def has_fp16_kernel(node: ir.Node) -> bool:
    """Whether fp16 inputs give it fp16 results. A loop's or a branch's body is left as it is."""
    if node.domain or _body(node):
        return False
    if any(
        x is not None and x.name and not isinstance(x.type, ir.TensorType)
        for x in (*node.inputs, *node.outputs)
    ):
        return False
    return bool(_data_inputs(node))


def floats(node: ir.Node) -> Iterator[ir.Value]:
    """The values that become fp16 with the node."""
    values = [*(node.inputs[n] for n in _data_inputs(node)), *node.outputs] if has_fp16_kernel(node) else []
    return (value for value in values if value is not None and value.name and value.dtype == _FLOAT)


def _data_inputs(node: ir.Node) -> list[int]:
    """The positions of the inputs that have the result's type. The scales of a Resize, for one, do not."""
    if node.op_type in QDQ:
        return [0, 1] if node.op_type == QDQ[0] else [1]
    schema = onnx.defs.get_schema(node.op_type, OPSET)
    result, formal = schema.outputs[0], schema.inputs
    if "tensor(float16)" not in result.types:
        return []
    same = {result.type_str, "T1"} if node.op_type == "Pow" else {result.type_str}
    typed = ((n, x, formal[min(n, len(formal) - 1)].type_str) for n, x in enumerate(node.inputs))
    return [n for n, x, kind in typed if x is not None and x.dtype == _FLOAT and kind in same]


def to_fp16(model: ir.Model, nodes: Collection[ir.Node], masks: Container[str] = ()) -> ir.Model:
    """A copy with `nodes` in fp16. Values keep their names, so the layer map stays true.

    Where one of the values named in `masks` is cast down, it is first raised to at least `MASKED`.
    """
    editor, wanted = Editor(model.clone()), set(nodes)
    conversion = _Conversion(editor, masks)
    for original, node in zip(model.graph, list(editor.model.graph), strict=True):
        editor.anchor = node
        conversion.convert(node, _data_inputs(original) if original in wanted else [])
    conversion.restore_outputs()
    editor.finish()
    return editor.model


class _Conversion:
    def __init__(self, editor: Editor, masks: Container[str]) -> None:
        self._editor, self._masks = editor, masks
        self._in_fp16: set[ir.Value] = set()
        self._casts: dict[ir.Value, ir.Value] = {}  # each value is cast once, however many read it

    def convert(self, node: ir.Node, fp16_inputs: list[int]) -> None:
        """With no `fp16_inputs`, the node stays in fp32, and so does all that its body reads."""
        if fp16_inputs and node.op_type in QDQ and (scale := array(node.inputs[1])) is not None:
            least = np.finfo(np.float16).smallest_subnormal  # an unused channel's scale must stay positive
            node.replace_input_with(1, self._editor.constant(np.maximum(scale, least, dtype=np.float32)))
        for reader in (node, *_body(node)):
            for index, value in enumerate(reader.inputs):
                if value is not None and reader.op_type not in _ANY_TYPE:
                    value = self._shielded(value) if reader.op_type == "MatMul" else value
                    reader.replace_input_with(index, self._cast(value, half=index in fp16_inputs))
        for value in node.outputs if fp16_inputs else ():
            if value.dtype == _FLOAT:
                value.type = ir.TensorType(_HALF)
                self._in_fp16.add(value)

    def restore_outputs(self) -> None:
        graph = self._editor.model.graph
        for index, value in enumerate(graph.outputs):
            if value in self._in_fp16:
                name, value.name = value.name, f"{value.name}.fp16"
                result = graph.outputs[index] = ir.val(name, _FLOAT, value.shape)
                graph.append(ir.node("Cast", [value], {"to": _FLOAT}, outputs=[result], name=f"/{name}.fp32"))

    def _cast(self, value: ir.Value, *, half: bool) -> ir.Value:
        if half == (value in self._in_fp16):
            return value
        if value not in self._casts:
            is_mask = half and str(value.name) in self._masks
            if (known := array(value)) is not None:
                known = np.maximum(known, np.float32(MASKED)) if is_mask else known
                self._casts[value] = self._editor.constant(known.astype(np.float16, order="C"))
            else:
                dtype = _HALF if half else _FLOAT
                bounded = self._editor.op("Max", value, np.float32(MASKED)) if is_mask else value
                cast = self._casts[value] = self._editor.op("Cast", bounded, to=dtype)
                cast.type, cast.shape = ir.TensorType(dtype), value.shape
        return self._casts[value]

    def _shielded(self, value: ir.Value) -> ir.Value:
        """A Reshape that changes nothing, between an fp16 Transpose and a MatMul.

        ONNX Runtime 1.32 crashes the process as it tries to fuse the two, if the Transpose moves the first
        axis. TensorRT merges the Reshape into the Transpose.
        """
        node = value.producer()
        if value not in self._in_fp16 or node is None or node.op_type != "Transpose":
            return value
        order, earlier = attribute(node, "perm"), source(node).producer()
        if len(order) < 3 or (order[0] == 0 and (earlier is None or earlier.op_type != "Transpose")):
            return value
        same = self._editor.op("Reshape", value, np.zeros(len(order), np.int64))
        same.type, same.shape = value.type, value.shape
        self._in_fp16.add(same)
        return same


def _body(node: ir.Node) -> list[ir.Node]:
    """The nodes inside a loop or a branch."""
    graphs = subgraphs(node)
    return [inner for graph in graphs for inner in ir.traversal.RecursiveGraphIterator(graph)]
