"""Linear layers and tables on ONNX Runtime's integer kernels, and the forms that only it has.

`DynamicQuantizeMatMul` finds one range for the whole batch, which would let a row's result depend on the
other rows, so no form uses it.
"""

from collections.abc import Callable, Container, Sequence
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import torch

from nnexport.export.editing import RECURRENT, Editor, array, attribute, is_lookup, operand, rank, source
from nnexport.export.layer_map import Moved
from nnexport.export.needs import EIGHT_BIT_BLOCKS
from nnexport.precision.forms import (
    DYNAMIC,
    INT4,
    INT8,
    STATIC,
    WEIGHT_ONLY,
    Form,
    QParams,
    QuantizedWeight,
    rounded_to,
)
from nnexport.runtimes.versions import OLDEST, Version

_PRODUCT = "com.microsoft.MatMulIntegerToFloat"
_UNIT = QParams(1 / INT8.largest, 128)  # for values from -1 to 1
WITH_ROW_TESTS = (1, 21)  # the first ONNX Runtime that adds and compares uint8 values


class Blockwise(Form):
    """The kernel finds a scale for each block of a row of the input."""

    name, nominal_time = "blockwise", 0.7
    ops: tuple[str, ...] = ("Linear", *RECURRENT)
    block = 128
    readable = False

    def round_input(self, x: torch.Tensor, weight: QuantizedWeight) -> torch.Tensor:
        blocks = x.split(self.block_size(weight), -1)
        return torch.cat([rounded_to(b, b.abs().amax(-1, keepdim=True) / INT8.largest) for b in blocks], -1)

    def block_size(self, weight: QuantizedWeight) -> int:
        """The kernel takes powers of two from 16."""
        return min(self.block, max(16, 1 << (weight.values.shape[1] - 1).bit_length()))

    def stored(self, editor: Editor, weight: QuantizedWeight) -> ir.Value:
        """Unsigned, as the kernel takes them: converting them on loading would take four copies."""
        (rows, columns), block = weight.values.shape, self.block_size(weight)
        shape = (rows, columns) if columns % block else (rows, columns // block, block)
        return _made_on_saving(editor, weight, shape, lambda: weight.values.view(np.uint8) ^ 128)

    def blocks(self, editor: Editor, weight: QuantizedWeight) -> tuple[ir.Value, ir.Value]:
        """The kernel wants whole blocks, each with a scale."""
        op, (rows, columns), block = editor.op, weight.values.shape, self.block_size(weight)
        blocks, values = -(-columns // block), self.stored(editor, weight)
        if columns % block:
            padded = op("Pad", values, [0, 0, 0, -columns % block], np.uint8(128))
            values = op("Reshape", padded, [rows, blocks, block])
        return values, op("Expand", weight.row_scale(), [rows, blocks])

    def rows(self, editor: Editor, table: QuantizedWeight, ids: ir.Value) -> ir.Value:
        """Of a table that shares the stored weight, in blocks."""
        op, stored = editor.op, self.stored(editor, table)
        rows = op("Sub", op("Cast", op("Gather", stored, ids), to=ir.DataType.FLOAT), np.float32(128))
        return op("Mul", rows, op("Gather", table.scale.reshape(-1, *[1] * ((rank(stored) or 0) - 1)), ids))


class Decoding8Bit(Blockwise):
    """For one token at a time. Shorter blocks take longer, and an outlier spoils fewer inputs in them."""

    ops = ("Linear",)
    readable, smoothed, centred = True, True, False  # a product alone fuses with the RMSNorm before it

    def __init__(self, block: int, nominal_time: float) -> None:
        self.name, self.block, self.nominal_time = f"blockwise {block}", block, nominal_time

    def block_size(self, weight: QuantizedWeight) -> int:
        """A step reads the padding of a row's last block too, so a shorter block may be less to read."""
        columns, block = weight.values.shape[1], super().block_size(weight)
        padding = -columns % block
        return block // 2 if block > 32 and padding >= max(block // 2, columns / 20) else block


class Decoding4Bit(Blockwise):
    """Two weights to a byte, with a scale for each block of them."""

    name, nominal_time, weight_format, block = "4-bit blockwise", 0.18, INT4, 64
    precision, ops = "int4", ("Linear",)
    readable, smoothed, centred = True, True, False

    def stored(self, editor: Editor, weight: QuantizedWeight) -> ir.Value:
        (rows, columns), block = weight.values.shape, self.block_size(weight)

        def packed() -> np.ndarray:
            unsigned = (np.pad(weight.values, [(0, 0), (0, -columns % block)]) + 8).view(np.uint8)
            return unsigned[:, ::2] | unsigned[:, 1::2] << 4

        return _made_on_saving(editor, weight, (rows, -(-columns // block), block // 2), packed)

    def blocks(self, editor: Editor, weight: QuantizedWeight) -> tuple[ir.Value, ir.Value]:
        return self.stored(editor, weight), editor.constant(weight.scale)

    def rows(self, editor: Editor, table: QuantizedWeight, ids: ir.Value) -> ir.Value:
        op, (packed, scale) = editor.op, self.blocks(editor, table)
        pairs = np.stack(np.divmod(np.arange(256), 16)[::-1], 1).astype(np.float32) - 8
        rows = op("Gather", pairs, op("Cast", op("Gather", packed, ids), to=ir.DataType.INT32))
        return op("Mul", rows, op("Unsqueeze", op("Gather", scale, ids), [-2, -1]))


def _made_on_saving(
    editor: Editor, weight: QuantizedWeight, shape: tuple[int, ...], make: Callable[[], np.ndarray]
) -> ir.Value:
    """Bytes that stand for the weight, and take no memory until the file is written."""
    if (key := (weight.values.ctypes.data, weight.values.strides, shape)) not in editor.shared:
        tensor = ir.LazyTensor(lambda: ir.tensor(make().reshape(shape)), ir.DataType.UINT8, ir.Shape(shape))
        editor.shared[key] = editor.initializer(tensor)
        editor.shared[key].shape = tensor.shape
    return editor.shared[key]


BLOCKWISE = Blockwise()
FORMS = (STATIC, DYNAMIC, BLOCKWISE, WEIGHT_ONLY)  # from the fastest to the most exact
# Their times are those of a step whose weights do not fit into the CPU's caches.
DECODING_FORMS = (Decoding4Bit(), Decoding8Bit(128, 0.26), Decoding8Bit(32, 0.33))


def oldest_runtime(form: Form) -> Version:
    return EIGHT_BIT_BLOCKS if isinstance(form, Blockwise) else OLDEST


def lower_linear(
    editor: Editor, node: ir.Node, weight: QuantizedWeight, moved: Moved, measured: Container[str]
) -> None:
    """Layers that were merged side by side share their rounded input. Each then gets a product of its own,
    which spares the copy that splitting one result takes. A result that is `measured` stays whole.
    """
    x, tied = weight.smoothed_input(editor, node, moved), any(map(is_lookup, source(node, 1).consumers()))
    y, bias = node.outputs[0], weight.bias(node)
    if weight.form is not STATIC or tied or y.name in measured or not (pieces := _pieces(y)):
        editor.replace(y, product(editor, x, weight, bias, tied=tied))
        return
    parts = [
        _Part(editor.constant(weight.values[rows].T), weight, rows, None if bias is None else bias[rows])
        for rows in pieces.values()
    ]
    for old, new in zip(pieces, _static_products(editor, x, weight.input, parts), strict=True):
        editor.replace(old, new)


def _pieces(y: ir.Value) -> dict[ir.Value, slice]:
    """If a split of its features is all that reads `y`: the pieces, each with its features."""
    if [node.op_type for node in y.consumers()] != ["Split"] or y.is_graph_output():
        return {}
    (split,) = y.consumers()
    sizes = array(operand(split, 1))
    if sizes is None or attribute(split, "axis", 0) not in (-1, (rank(y) or 0) - 1):
        return {}
    return dict(zip(split.outputs, starmap(slice, pairwise([0, *sizes.cumsum()])), strict=True))


def product(
    editor: Editor, x: ir.Value, weight: QuantizedWeight, bias: np.ndarray | None, *, tied: bool = False
) -> ir.Value:
    """x @ weight.T + bias. A weight that is `tied` to a table is stored once, and transposed on loading."""
    op, form = editor.op, weight.form
    if isinstance(form, Blockwise):
        rows, columns = weight.values.shape
        return op(
            "com.microsoft.MatMulNBits",
            x,
            *form.blocks(editor, weight),
            None,
            None,
            bias,
            K=columns,
            N=rows,
            bits=form.weight_format.bits,
            block_size=form.block_size(weight),
            accuracy_level=4,  # quantize the activations too
        )
    matrix = op("Transpose", weight.values, perm=[1, 0]) if tied else editor.constant(weight.values.T)
    if form is STATIC:
        return _static_products(editor, x, weight.input, [_Part(matrix, weight, slice(None), bias)])[0]
    zero_point = weight.input.zero_point
    above = op("Mul", op("ReduceMax", x, [-1]), np.float32(1 / (255 - zero_point)))
    below = op("Mul", op("ReduceMin", x, [-1]), np.float32(-1 / zero_point))
    row_scale = op("Max", above, below, np.float32(1e-30))
    one, zero = QParams(1.0, zero_point).operands()
    integers = op("QuantizeLinear", op("Mul", x, op("Reciprocal", row_scale)), one, zero)
    y = op("Mul", op(_PRODUCT, integers, matrix, one, weight.scale, zero), row_scale)
    return y if bias is None else op("Add", y, bias)


class _Part(NamedTuple):
    """Some `rows` of a weight, with their integers as the kernel takes them, and their bias."""

    matrix: ir.Value
    weight: QuantizedWeight
    rows: slice
    bias: np.ndarray | None


def _static_products(editor: Editor, x: ir.Value, fixed: QParams, parts: list[_Part]) -> Sequence[ir.Value]:
    """With one fixed scale, but for the rows that it would clip: each of those gets a scale of its own.

        x -> QuantizeLinear -> is no integer 0 or 255? -> If -> the product

    Calibration leaves those two integers to what lies outside its range. The other rows keep their integers,
    so they give the same result in both branches. A range that holds its activation's floor has only one end
    to test. It is mirrored, which puts that end at 0, where NaN goes too.
    """
    op = editor.op
    scale, zero = (QParams(-fixed.scale, 255 - fixed.zero_point) if fixed.floored else fixed).operands()
    integers = op("QuantizeLinear", x, scale, zero)
    # 255 becomes 0, so that one minimum finds both ends.
    marks, least = (integers, 1) if fixed.floored else (op("Add", integers, np.uint8(1)), 2)

    def times(integers: ir.Value, part: _Part) -> ir.Value:
        return op(_PRODUCT, integers, part.matrix, scale, part.weight.scale[part.rows], zero, None, part.bias)

    with editor.branch() as usual:
        usual.outputs.extend(times(integers, part) for part in parts)
    with editor.branch() as rescaling:
        outside = op("Less", op("ReduceMin", marks, [-1], keepdims=0), np.uint8(least))
        rows = op("Transpose", op("NonZero", outside), perm=[1, 0])
        values = op("GatherND", x, rows)
        size = op("ReduceMax", op("Abs", values), [-1])
        centred = op("QuantizeLinear", op("Div", values, size), *_UNIT.operands())
        mended = op("ScatterND", integers, rows, centred)
        # The product takes these integers for those of the fixed range: undo its offset and its scale.
        shift = np.float64(scale) * (_UNIT.zero_point - int(zero))
        factor = op("Mul", size, np.float32(_UNIT.scale) / scale)
        for part in parts:
            y, (_, weight, features, bias) = times(mended, part), part
            offset = shift * weight.scale[features] * weight.values[features].sum(1)
            offset += 0 if bias is None else bias
            own = op("Mul", op("Sub", op("GatherND", y, rows), offset.astype(np.float32)), factor)
            rescaling.outputs.append(op("ScatterND", y, rows, own if bias is None else op("Add", own, bias)))
    for y in (*usual.outputs, *rescaling.outputs):
        y.dtype = ir.DataType.FLOAT
    inside = op("Greater", op("ReduceMin", marks, keepdims=0), np.uint8(least - 1))
    return editor.node("If", inside, outputs=len(parts), then_branch=usual, else_branch=rescaling).outputs


def look_up(editor: Editor, table: QuantizedWeight, ids: ir.Value) -> ir.Value:
    if not isinstance(table.form, Blockwise):
        return table.rows(editor, ids)
    op, rows = editor.op, table.form.rows(editor, table, ids)
    rows = op("Reshape", rows, op("Concat", op("Shape", ids), [-1], axis=0))
    rows = op("Slice", rows, [0], [table.values.shape[1]], [-1])
    return rows if table.smoothing is None else op("Div", rows, table.smoothing)
