"""Exact fusions that steer ONNX Runtime to its faster kernels."""

import numpy as np
import onnx_ir as ir

from nnexport.export.editing import DOMAIN, Editor, attribute, operand, rank, source
from nnexport.export.standard import Masks

_ATTENTION_OPSET = 23
_SWAP_HEADS = [0, 2, 1, 3]


def fuse_attention(editor: Editor) -> None:
    """One `Attention` node on (batch, time, heads * width), which spares the transposes around it."""
    masks = Masks(editor)
    op = editor.op
    for node in editor.each("Attention", domain=DOMAIN):
        if not can_fuse(node):
            continue
        query, key, value = (source(node, n) for n in range(3))
        assert query.shape is not None and key.shape is not None and value.shape is not None
        key_heads = key.shape[1]
        if key_heads != query.shape[1] and _differs_by_head(operand(node, 3)):  # wrong before 1.28
            group = int(str(query.shape[1])) // int(str(key_heads))
            heads, key_heads = np.arange(int(str(query.shape[1]))) // group, query.shape[1]
            given = [op("Gather", x, heads, axis=1) for x in (key, value)]
        else:
            given = [key, value]
        inputs = [_heads_merged(editor, x) for x in (query, *given)]
        bias, live = masks.of(node)
        if bias is not None:
            bias = masks.spread(masks.above_lowest(bias, source(node, 3)), node, *inputs[:2])
        merged = op(
            "Attention",
            *inputs,
            bias,
            q_num_heads=query.shape[1],
            kv_num_heads=key_heads,
            is_causal=attribute(node, "is_causal"),
            scale=attribute(node, "scale"),
        )
        live = None if live is None else masks.in_four_axes(live, source(node, 3))
        if live is not None and not _differs_by_head(operand(node, 3)):
            merged, live = op("Mul", merged, op("Squeeze", live, [1])), None
        result = op("Reshape", merged, [0, 0, query.shape[1], value.shape[3]])
        if live is not None:
            result = op("Mul", result, op("Transpose", live, perm=_SWAP_HEADS))
        elif (again := _merged_again(node.outputs[0])) is not None:
            editor.replace(again, merged)
        editor.replace(node.outputs[0], op("Transpose", result, perm=_SWAP_HEADS))
        editor.model.opset_imports[""] = _ATTENTION_OPSET


def can_fuse(node: ir.Node) -> bool:
    """Four axes, of which heads and width are fixed, and no broadcasting between query, key and value."""
    shapes = [source(node, n).shape for n in range(3)]
    if node.outputs[0].dtype != ir.DataType.FLOAT or any(
        shape is None or len(shape) != 4 for shape in shapes
    ):
        return False
    query, key, value = (list(shape or ()) for shape in shapes)
    mask = operand(node, 3)
    return (
        all(isinstance(shape[axis], int) for shape in (query, key, value) for axis in (1, 3))
        and (query[0] == 1) == (key[0] == 1) == (value[0] == 1)
        and key[1] == value[1]
        and int(str(query[1])) % int(str(key[1])) == 0
        and (mask is None or rank(mask) is not None)
    )


def _differs_by_head(mask: ir.Value | None) -> bool:
    return mask is not None and mask.shape is not None and len(mask.shape) > 2 and mask.shape[-3] != 1


def _heads_merged(editor: Editor, x: ir.Value) -> ir.Value:
    """What the model split into heads, if it did. A runtime does not cancel reshapes of dynamic sizes."""
    swap = x.producer()
    if swap is None or not _swaps_heads(swap):
        return editor.op("Reshape", editor.op("Transpose", x, perm=_SWAP_HEADS), [0, 0, -1])
    split = source(swap).producer()
    if split is not None and split.op_type == "Reshape" and _differ_in_heads(source(split), source(swap)):
        return source(split)
    return editor.op("Reshape", source(swap), [0, 0, -1])


def _merged_again(y: ir.Value) -> ir.Value | None:
    """The value in which the model merges the heads of `y`."""
    swapped = (swap.outputs[0] for swap in y.consumers() if _swaps_heads(swap))
    reshaped = ((node.outputs[0], x) for x in swapped for node in x.consumers() if node.op_type == "Reshape")
    return next((merged for merged, x in reshaped if _differ_in_heads(merged, x)), None)


def _swaps_heads(node: ir.Node) -> bool:
    return node.op_type == "Transpose" and list(attribute(node, "perm")) == _SWAP_HEADS


def _differ_in_heads(merged: ir.Value, split: ir.Value) -> bool:
    """Whether (batch, time, heads * width) and (batch, time, heads, width) are known to share two axes."""
    a, b = merged.shape, split.shape
    if a is None or b is None or len(a) != 3:
        return False
    return a[:2] == b[:2] and not any(a.is_unknown_dim(axis) for axis in range(2))


def residual_norms(graph: ir.Graph) -> list[ir.Node]:
    """The additions of two tensors that feed a LayerNorm."""
    return [
        node
        for node in graph
        if node.op_type == "Add"
        and all(rank(source(node, n)) == 3 for n in range(2))
        and any(user.op_type == "LayerNormalization" for user in node.outputs[0].consumers())
    ]


def separate_norms(editor: Editor) -> None:
    """Make those additions `Sum` nodes, or ONNX Runtime fuses each into a slower SkipLayerNormalization."""
    for node in residual_norms(editor.model.graph):
        node.op_type = "Sum"
