"""The forms in which a layer can run on a quantized weight.

A form is one class: its weight format, the ONNX Runtime that it needs, its lowering, and the rounding that
this lowering does to the layer's input. No form lets one row's result depend on another row.
`DynamicQuantizeMatMul` would, since it finds one range for the whole batch, so none uses it.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import torch

from nnexport.export.editing import WEIGHTED, Editor, array, is_lookup, operand, source
from nnexport.export.layer_map import Moved
from nnexport.export.needs import EIGHT_BIT_BLOCKS
from nnexport.export.probes import Encoding
from nnexport.runtimes.versions import OLDEST, Version


class WeightFormat(NamedTuple):
    """Symmetric integers, with a scale for each `group_size` columns of a row; None is the whole row."""

    bits: int
    group_size: int | None = None

    @property
    def largest(self) -> int:
        return 2 ** (self.bits - 1) - 1

    def bytes_saved(self, weight: np.ndarray) -> int:
        """Against float32. Each scale is counted twice, for the bias correction that comes with it."""
        scales = weight.size // self.group_size if self.group_size else len(weight)
        return weight.size * (32 - self.bits) // 8 - 8 * scales


INT8, INT4 = WeightFormat(bits=8), WeightFormat(bits=4, group_size=64)


class QParams(NamedTuple):
    """Of an activation: `real = (integer - zero_point) * scale`, in uint8 or, if `signed`, in int8."""

    scale: float
    zero_point: int
    signed: bool = False

    @classmethod
    def spanning(cls, low: float, high: float, signed: bool = False) -> "QParams":
        low, high = min(low, 0.0), max(high, 0.0)
        scale = max(-low, high) / INT8.largest if signed else (high - low) / 255
        scale = float(np.float32(max(scale, 1e-30))) if scale else 1.0
        return cls(scale, 0 if signed else round(-low / scale), signed)

    def operands(self) -> tuple[np.ndarray, np.ndarray]:
        """The scale and the zero point, as ONNX takes them."""
        dtype = np.int8 if self.signed else np.uint8
        return np.array(self.scale, np.float32), np.array(self.zero_point, dtype)

    def fake_quantize(self, x: torch.Tensor) -> torch.Tensor:
        low, high = (-128, 127) if self.signed else (0, 255)
        return (x / self.scale).round().clamp(low - self.zero_point, high - self.zero_point) * self.scale


CENTRED = QParams(1.0, 128)


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A weight, rounded for one form. The layers that use it compute

    y = (values * scale) @ quantized((x - shift) / smoothing) + bias + correction
    """

    form: "Form"
    values: np.ndarray  # int8, in the float weight's shape
    scale: np.ndarray  # one for each output channel, or for each group of its columns
    correction: np.ndarray | None = None
    smoothing: np.ndarray | None = None  # one for each input feature, as is `shift`
    shift: np.ndarray | None = None
    input: QParams = CENTRED  # of a linear layer; in the dynamic form, only its zero point counts
    state: "QuantizedWeight | None" = None  # a recurrent node's second weight

    def row_scale(self) -> np.ndarray:
        """`scale`, shaped to multiply `values`."""
        if group := self.form.weight_format.group_size:
            return self.scale.repeat(group, 1)[:, : self.values.shape[1]]
        return self.scale.reshape(*self.scale.shape, *[1] * (self.values.ndim - self.scale.ndim))

    def bias(self, node: ir.Node) -> np.ndarray | None:
        """The node's bias, with the correction."""
        original = array(operand(node, 2))
        if original is None or self.correction is None:
            return self.correction if original is None else original
        return original + self.correction

    def expanded(self, editor: Editor) -> ir.Value:
        """Cast and Mul, which a runtime folds on loading; DequantizeLinear would run on every call."""
        if self not in editor.shared:
            floats = editor.op("Cast", self.values, to=ir.DataType.FLOAT)
            editor.shared[self] = editor.op("Mul", floats, self.row_scale())
        return editor.shared[self]

    def smoothed_input(self, editor: Editor, node: ir.Node, moved: Moved) -> ir.Value:
        """(x - shift) / smoothing"""
        x = source(node)
        if self.smoothing is None:
            return x
        if norm := feeding_norm(node):
            weight, bias = array(norm.inputs[1]), array(operand(norm, 2))
            offset = sum(sign * part for sign, part in ((1, bias), (-1, self.shift)) if part is not None)
            constants = (weight / self.smoothing, np.float32(offset / self.smoothing))
            result = editor.op("LayerNormalization", norm.inputs[0], *constants, **norm.attributes)
            result.type, result.shape = x.type, x.shape
            moved[str(x.name)] = (str(result.name), Encoding(scale=self.smoothing, shift=self.shift))
            return result
        centred = x if self.shift is None else editor.op("Sub", x, self.shift)
        return editor.op("Mul", centred, 1 / self.smoothing)


def feeding_norm(node: ir.Node) -> ir.Node | None:
    """The LayerNorm that feeds this node alone, whose weight and bias can then do the smoothing for free."""
    x = source(node)
    norm = x.producer()
    if norm is None or norm.op_type != "LayerNormalization" or len(x.uses()) > 1 or x.is_graph_output():
        return None
    constants = [array(value) for value in norm.inputs[1:] if value is not None]
    return norm if all(known is not None and known.ndim == 1 for known in constants) else None


class Form(ABC):
    name: str  # as the report gives it
    nominal_time: float  # as a share of float's, where it is not measured
    weight_format = INT8
    onnxruntime: Version = OLDEST  # the oldest version that runs the lowering
    ops: tuple[str, ...] = ("Linear",)
    integer = True  # it computes in integers, and so may be faster than float
    calibrated = False  # it fixes the range of its input in advance
    smoothed = False  # outlier channels in its input waste that range, so SmoothQuant helps
    centred = True  # and that may subtract a shift as well
    readable = True  # an embedding can read its rows from the same stored weight

    @abstractmethod
    def lower(self, editor: Editor, node: ir.Node, weight: QuantizedWeight, moved: Moved) -> None:
        """Make a linear layer run in this form in ONNX Runtime."""

    @abstractmethod
    def round_input(self, x: torch.Tensor, weight: QuantizedWeight) -> torch.Tensor:
        """What the lowering's kernel sees of the smoothed input: the form's error, beside the weight's."""

    def look_up(self, editor: Editor, table: QuantizedWeight, ids: ir.Value) -> ir.Value:
        """Only the rows that are read are expanded. A tied table is the one that the linear layer uses."""
        rows = editor.op("Cast", editor.op("Gather", table.values, ids), to=ir.DataType.FLOAT)
        rows = editor.op("Mul", rows, editor.op("Gather", table.row_scale(), ids))
        return rows if table.smoothing is None else editor.op("Div", rows, table.smoothing)

    def __repr__(self) -> str:
        return self.name


class Static(Form):
    """One scale for all of the input, fixed by calibration. Each target lowers convolutions its own way."""

    name, nominal_time, ops = "static", 0.35, WEIGHTED
    calibrated = smoothed = True

    def lower(self, editor: Editor, node: ir.Node, weight: QuantizedWeight, moved: Moved) -> None:
        x, matrix = weight.smoothed_input(editor, node, moved), _transposed(editor, node, weight)
        scale, zero_point = weight.input.operands()
        integers = editor.op("QuantizeLinear", x, scale, zero_point)
        y = editor.op(_PRODUCT, integers, matrix, scale, weight.scale, zero_point, None, weight.bias(node))
        editor.replace(node.outputs[0], y)

    def round_input(self, x: torch.Tensor, weight: QuantizedWeight) -> torch.Tensor:
        return weight.input.fake_quantize(x)


class Dynamic(Form):
    """Each input row is divided by the smallest scale that fits it, and its result multiplied again."""

    name, nominal_time = "dynamic", 0.45
    smoothed = True

    def lower(self, editor: Editor, node: ir.Node, weight: QuantizedWeight, moved: Moved) -> None:
        x, matrix = weight.smoothed_input(editor, node, moved), _transposed(editor, node, weight)
        op, zero, bias = editor.op, weight.input.zero_point, weight.bias(node)
        above = op("Mul", op("ReduceMax", x, [-1]), np.float32(1 / (255 - zero)))
        below = op("Mul", op("ReduceMin", x, [-1]), np.float32(-1 / zero))
        scale = op("Max", above, below, np.float32(1e-30))
        one, zero_point = QParams(1.0, zero).operands()
        integers = op("QuantizeLinear", op("Mul", x, op("Reciprocal", scale)), one, zero_point)
        y = op("Mul", op(_PRODUCT, integers, matrix, one, weight.scale, zero_point), scale)
        editor.replace(node.outputs[0], y if bias is None else op("Add", y, bias))

    def round_input(self, x: torch.Tensor, weight: QuantizedWeight) -> torch.Tensor:
        zero = weight.input.zero_point
        above, below = x.amax(-1, keepdim=True) / (255 - zero), x.amin(-1, keepdim=True) / -zero
        return _rounded(x, torch.maximum(above, below))


class Blockwise(Form):
    """The kernel finds a scale for each block of a row of the input."""

    name, nominal_time = "blockwise", 0.7
    block = 128
    onnxruntime, readable = EIGHT_BIT_BLOCKS, False

    def lower(self, editor: Editor, node: ir.Node, weight: QuantizedWeight, moved: Moved) -> None:
        (rows, columns), block = weight.values.shape, self._block_size(weight)
        y = editor.op(
            "com.microsoft.MatMulNBits",
            weight.smoothed_input(editor, node, moved),
            *self._blocks(editor, weight),
            None,
            None,
            weight.bias(node),
            K=columns,
            N=rows,
            bits=self.weight_format.bits,
            block_size=block,
            accuracy_level=4,  # quantize the activations too
        )
        editor.replace(node.outputs[0], y)

    def round_input(self, x: torch.Tensor, weight: QuantizedWeight) -> torch.Tensor:
        blocks = x.split(self._block_size(weight), -1)
        return torch.cat([_rounded(b, b.abs().amax(-1, keepdim=True) / INT8.largest) for b in blocks], -1)

    def _block_size(self, weight: QuantizedWeight) -> int:
        """The kernel takes powers of two from 16."""
        return min(self.block, max(16, 1 << (weight.values.shape[1] - 1).bit_length()))

    def _blocks(self, editor: Editor, weight: QuantizedWeight) -> tuple[ir.Value, ir.Value]:
        """The kernel wants unsigned weights in whole blocks, each with a scale; both are made on loading."""
        op, (rows, columns), block = editor.op, weight.values.shape, self._block_size(weight)
        blocks = -(-columns // block)
        unsigned = op("Cast", op("Add", op("Cast", weight.values, to=ir.DataType.INT32), np.int32(128)), to=2)
        padded = op("Pad", unsigned, [0, 0, 0, blocks * block - columns], np.uint8(128))
        return op("Reshape", padded, [rows, blocks, block]), op("Expand", weight.row_scale(), [rows, blocks])


class Decoding8Bit(Blockwise):
    """For one token at a time. Shorter blocks take longer, and an outlier spoils fewer inputs in them."""

    readable, smoothed, centred = True, True, False  # a product alone fuses with the RMSNorm before it

    def __init__(self, block: int, nominal_time: float) -> None:
        self.name, self.block, self.nominal_time = f"blockwise {block}", block, nominal_time

    def _block_size(self, weight: QuantizedWeight) -> int:
        """A step reads the padding of a row's last block too, so a shorter block may be less to read."""
        columns, block = weight.values.shape[1], super()._block_size(weight)
        padding = -columns % block
        return block // 2 if block > 32 and padding >= max(block // 2, columns / 20) else block


class Decoding4Bit(Blockwise):
    """Two weights to a byte, with a scale for each block of them."""

    name, nominal_time, weight_format, block = "4-bit blockwise", 0.18, INT4, 64
    readable, smoothed, centred = True, True, False

    def look_up(self, editor: Editor, table: QuantizedWeight, ids: ir.Value) -> ir.Value:
        op, (packed, scale) = editor.op, self._blocks(editor, table)
        pairs = np.stack(np.divmod(np.arange(256), 16)[::-1], 1).astype(np.float32) - 8
        rows = op("Gather", pairs, op("Cast", op("Gather", packed, ids), to=ir.DataType.INT32))
        rows = op("Mul", rows, op("Unsqueeze", op("Gather", scale, ids), [-2, -1]))
        rows = op("Reshape", rows, op("Concat", op("Shape", ids), [-1], axis=0))
        rows = op("Slice", rows, [0], [table.values.shape[1]], [-1])
        return rows if table.smoothing is None else op("Div", rows, table.smoothing)

    def _blocks(self, editor: Editor, weight: QuantizedWeight) -> tuple[ir.Value, ir.Value]:
        if (packed := editor.shared.get((weight, "packed"))) is None:
            block = self._block_size(weight)
            padded = np.pad(weight.values, [(0, 0), (0, -weight.values.shape[1] % block)])
            unsigned = (padded + 8).view(np.uint8).reshape(len(padded), -1, block)
            packed = editor.constant(unsigned[..., ::2] | unsigned[..., 1::2] << 4)
        editor.shared[weight, "packed"] = packed
        return packed, editor.constant(weight.scale)


class WeightOnly(Form):
    """Float arithmetic on a weight that is expanded when the file is loaded. It serves convolutions too."""

    name, nominal_time, ops = "weight-only", 1.0, (*WEIGHTED, "Gather")
    integer = False

    def lower(self, editor: Editor, node: ir.Node, weight: QuantizedWeight, moved: Moved) -> None:
        node.replace_input_with(1, weight.expanded(editor))
        if weight.correction is not None:
            node.resize_inputs(3)
            node.replace_input_with(2, editor.constant(weight.bias(node)))

    def round_input(self, x: torch.Tensor, weight: QuantizedWeight) -> torch.Tensor:
        return x


STATIC, DYNAMIC, BLOCKWISE, WEIGHT_ONLY = Static(), Dynamic(), Blockwise(), WeightOnly()
FORMS = (STATIC, DYNAMIC, BLOCKWISE, WEIGHT_ONLY)  # from the fastest to the most exact
# Their times are those of a step whose weights do not fit into the CPU's caches.
DECODING_FORMS = (Decoding4Bit(), Decoding8Bit(128, 0.26), Decoding8Bit(32, 0.33))

_PRODUCT = "com.microsoft.MatMulIntegerToFloat"


def _transposed(editor: Editor, node: ir.Node, weight: QuantizedWeight) -> ir.Value | np.ndarray:
    """A weight that is tied to an embedding is stored once, and transposed on loading."""
    tied = any(map(is_lookup, source(node, 1).consumers()))
    return editor.op("Transpose", weight.values, perm=[1, 0]) if tied else weight.values.T


def _rounded(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return (x / scale.clamp(min=1e-30)).round() * scale
