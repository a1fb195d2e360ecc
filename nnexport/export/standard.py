"""Lower our `Linear` and `Attention` nodes to standard ONNX."""

import numpy as np
import onnx_ir as ir

from nnexport.export.editing import DOMAIN, Editor, array, attribute, operand, rank, source


def lowered(model: ir.Model) -> ir.Model:
    """A copy that any runtime opens."""
    editor = Editor(model.clone())
    lower_remaining(editor)
    return editor.model


def lower_remaining(editor: Editor) -> None:
    """Lower whatever nodes of our domain a target has not replaced with something better."""
    editor.finish()
    masks = Masks(editor)
    for node in editor.each("Linear", "Attention", domain=DOMAIN):
        new = linear(editor, node) if node.op_type == "Linear" else attention(editor, node, masks)
        editor.replace(node.outputs[0], new)
    editor.finish()


def linear(editor: Editor, node: ir.Node) -> ir.Value:
    x, weight, bias = source(node), source(node, 1), operand(node, 2)
    if rank(x) == 2:
        return editor.op("Gemm", x, weight, bias, transB=1)
    matrix = array(weight)
    if matrix is not None and len(weight.uses()) == 1:
        product = editor.op("MatMul", x, matrix.T)
    else:  # a shared weight is stored once; runtimes transpose it when they load the file
        product = editor.op("MatMul", x, editor.op("Transpose", weight, perm=[1, 0]))
    return product if bias is None else editor.op("Add", product, bias)


def attention(editor: Editor, node: ir.Node, masks: "Masks") -> ir.Value:
    query, key, value = (source(node, n) for n in range(3))
    assert key.shape is not None
    axes = list(range(len(key.shape)))
    keys = editor.op("Transpose", _repeat_heads(editor, key, query), perm=[*axes[:-2], axes[-1], axes[-2]])
    scores = editor.op("MatMul", query, keys)
    if attribute(node, "scale") != 1:
        scores = editor.op("Mul", scores, attention_scale(editor, node))
    bias, live = masks.of(node)
    if attribute(node, "is_causal"):
        bias = masks.causal(query, key)
    weights = editor.op("Softmax", scores if bias is None else editor.op("Add", scores, bias), axis=-1)
    result = editor.op("MatMul", weights, _repeat_heads(editor, value, query))
    return result if live is None else editor.op("Mul", result, live)


def attention_scale(editor: Editor, node: ir.Node) -> np.ndarray | ir.Value:
    query = source(node)
    assert query.shape is not None and query.dtype is not None
    width = query.shape[-1]
    if isinstance(width, int) or "scale" in node.attributes:
        scale = attribute(node, "scale") if "scale" in node.attributes else int(str(width)) ** -0.5
        return np.array(scale, query.dtype.numpy())
    size = editor.op("Cast", editor.op("Shape", query, start=-1), to=query.dtype)
    return editor.op("Reciprocal", editor.op("Sqrt", size))


def _repeat_heads(editor: Editor, x: ir.Value, query: ir.Value) -> ir.Value:
    """Grouped-query attention: each key or value head serves several query heads."""
    assert x.shape is not None and query.shape is not None
    if min(len(x.shape), len(query.shape)) < 3:
        return x
    few, many = x.shape[-3], query.shape[-3]
    if not isinstance(few, int) or not isinstance(many, int) or few in (1, many) or many == 1:
        return x
    return editor.op("Gather", x, np.arange(many) // (many // few), axis=-3)


class Masks:
    """Attention masks as additive biases, computed once for all the layers that share them.

    torch returns zeros for a query that may attend to nothing, where a plain softmax gives NaN. The stock
    exporter tests every softmax's output for NaN. We find such queries in the mask instead, let them
    attend to everything, and multiply their result by zero; for a constant mask that has none, we do nothing.
    """

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._made: dict[object, tuple[ir.Value | None, ir.Value | None]] = {}
        self._raised: dict[ir.Value, ir.Value] = {}

    def of(self, node: ir.Node) -> tuple[ir.Value | None, ir.Value | None]:
        """The bias to add to the scores, and the factor (0 or 1) for each query's result."""
        mask, dtype = operand(node, 3), source(node).dtype
        if mask is None or dtype is None:
            return None, None
        key = (mask, dtype, node.graph)
        if key not in self._made:
            self._made[key] = self._split(mask, dtype)
        return self._made[key]

    def _split(self, mask: ir.Value, dtype: ir.DataType) -> tuple[ir.Value, ir.Value | None]:
        op = self._editor.op
        zero, never = np.zeros((), dtype.numpy()), np.full((), -np.inf, dtype.numpy())
        bias = op("Where", mask, zero, never) if mask.dtype == ir.DataType.BOOL else mask
        known = array(mask)
        if known is not None and (known if known.dtype == bool else known > never).any(-1).all():
            return bias, None
        # Not the maximum of the bias: OpenVINO's is never below the lowest finite float.
        seen = mask if mask.dtype == ir.DataType.BOOL else op("Greater", bias, never)
        live = op("ReduceMax", op("Cast", seen, to=dtype), [-1])
        return op("Where", op("Greater", live, zero), bias, zero), live

    def above_lowest(self, bias: ir.Value, mask: ir.Value) -> ir.Value:
        """`bias` with the lowest float raised by one step, which changes no softmax.

        A row of `finfo.min` gives the mean of the values in torch. ONNX Runtime's fused kernel takes that
        number for minus infinity, and gives zeros.
        """
        lowest, known = np.array(np.finfo(np.float32).min), array(mask)
        if mask.dtype == ir.DataType.BOOL or (known is not None and (known > lowest).any(-1).all()):
            return bias
        if bias not in self._raised:
            op, raised = self._editor.op, np.nextafter(lowest, np.float32(0))
            self._raised[bias] = op("Where", op("Equal", bias, lowest), raised, bias)
        return self._raised[bias]

    def in_four_axes(self, x: ir.Value, mask: ir.Value) -> ir.Value:
        """`x`, which has the rank of `mask`, as (batch, heads, queries, keys)."""
        missing = 4 - (rank(mask) or 0)
        return self._editor.op("Unsqueeze", x, list(range(missing))) if missing else x

    def spread(self, bias: ir.Value, node: ir.Node, *merged: ir.Value) -> ir.Value:
        """A bias with a row for every query and a column for every key, as the fused kernel needs.

        `merged` are the node's query and key as (batch, time, features).
        """
        query, key, mask = source(node), source(node, 1), source(node, 3)
        assert mask.shape is not None and query.shape is not None and key.shape is not None
        op, bias = self._editor.op, self.in_four_axes(bias, mask)
        if len(mask.shape) >= 2 and list(mask.shape[-2:]) == [query.shape[2], key.shape[2]]:
            return bias
        return op("Expand", bias, op("Concat", *(op("Shape", x, start=1, end=2) for x in merged), axis=0))

    def causal(self, query: ir.Value, key: ir.Value) -> ir.Value:
        """Query `i` sees keys 0 to `i`, so every query sees something."""
        assert query.dtype is not None
        op, dtype = self._editor.op, query.dtype.numpy()
        rows, columns = (
            op("Range", np.int64(0), op("Squeeze", op("Shape", x, start=-2, end=-1), [0]), np.int64(1))
            for x in (query, key)
        )
        later = op("Greater", columns, op("Unsqueeze", rows, [1]))
        return op("Where", later, np.full((), -np.inf, dtype), np.zeros((), dtype))
