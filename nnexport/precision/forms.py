"""The forms in which a layer can run on a quantized weight.

A form says how it stores a weight, how it rounds the layer's input, and whether that can clip. Each target
offers some forms, and lowers them to its own operators. No form lets one row's result depend on another row.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import torch

from nnexport.export.editing import RECURRENT, WEIGHTED, Editor, array, operand, source
from nnexport.export.layer_map import Moved
from nnexport.export.probes import Encoding
from nnexport.precision.frames import Frames
from nnexport.precision.pixels import Pixels
from nnexport.results.records import Precision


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


class RangeTest(NamedTuple):
    """What a sample's values have to meet to stay on the integer path."""

    low: float
    high: float
    least_spread: float  # with less between the greatest and the least of them, the steps are too coarse
    most_clipped: float = 0.0  # the share that may lie outside the two ends
    stride: int = 1  # only every so many positions along each axis are read
    frames: Frames | None = None  # a part of a sample may not be too quiet either
    pixels: Pixels | None = None  # the value is an 8-bit picture, and each channel has its own ends
    steepest: float | None = None  # the most by which neighbouring positions may differ


class QParams(NamedTuple):
    """Of an activation: `real = (integer - zero_point) * scale`, in uint8 or, if `signed`, in int8."""

    scale: float
    zero_point: int
    signed: bool = False
    test: RangeTest | None = None
    floored: bool = False  # the lower end needs no test: no value lies below it, or a later one is flattened

    @classmethod
    def spanning(cls, low: float, high: float, signed: bool = False) -> "QParams":
        low, high = min(low, 0.0), max(high, 0.0)
        scale = max(-low, high) / INT8.largest if signed else (high - low) / 255
        scale = float(np.float32(max(scale, 1e-30))) if scale else 1.0
        return cls(scale, 0 if signed else round(-low / scale), signed)

    @property
    def pixels(self) -> Pixels | None:
        return self.test.pixels if self.test else None

    @property
    def low(self) -> float:
        return (-128 if self.signed else -self.zero_point) * self.scale

    @property
    def high(self) -> float:
        return (127 if self.signed else 255 - self.zero_point) * self.scale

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
            if self.smoothing is not None:
                editor.shared[self] = editor.op("Div", editor.shared[self], self.smoothing)
        return editor.shared[self]

    def expand_in(self, editor: Editor, node: ir.Node) -> None:
        """Let a linear layer or a convolution compute in float on this weight."""
        node.replace_input_with(1, self.expanded(editor))
        if self.correction is not None:
            node.resize_inputs(3)
            node.replace_input_with(2, editor.constant(self.bias(node)))

    def rows(self, editor: Editor, ids: ir.Value) -> ir.Value:
        """Of a table. Only the rows that are read are expanded."""
        rows = editor.op("Cast", editor.op("Gather", self.values, ids), to=ir.DataType.FLOAT)
        rows = editor.op("Mul", rows, editor.op("Gather", self.row_scale(), ids))
        return rows if self.smoothing is None else editor.op("Div", rows, self.smoothing)

    def smoothed_input(self, editor: Editor, node: ir.Node, moved: Moved) -> ir.Value:
        """(x - shift) / smoothing"""
        x = source(node)
        if self.smoothing is None:
            return x
        if norm := feeding_norm(node):
            rest, weight, bias = norm
            offset = sum(sign * part for sign, part in ((1, bias), (-1, self.shift)) if part is not None)
            weight, offset = weight / self.smoothing, np.float32(offset / self.smoothing)
            if (maker := x.producer()) and maker.op_type == "LayerNormalization":
                result = editor.op("LayerNormalization", rest, weight, offset, **maker.attributes)
            else:
                result = editor.op("Mul", rest, weight)
                result = result if self.shift is None else editor.op("Add", result, offset)
            result.type, result.shape = x.type, x.shape
            moved[str(x.name)] = (str(result.name), Encoding(scale=self.smoothing, shift=self.shift))
            return result
        centred = x if self.shift is None else editor.op("Sub", x, self.shift)
        return editor.op("Mul", centred, 1 / self.smoothing)


def feeding_norm(node: ir.Node) -> tuple[ir.Value, np.ndarray, np.ndarray | None] | None:
    """The input, weight and bias of the LayerNorm or constant scale that feeds this node alone.

    These can do the smoothing for free.
    """
    x = source(node)
    norm = x.producer()
    if norm is None or len(x.uses()) > 1 or x.is_graph_output():
        return None
    if norm.op_type not in ("LayerNormalization", "Mul"):
        return None
    rest, *constants = sorted(filter(None, norm.inputs), key=lambda value: array(value) is not None)
    weight, bias = (*map(array, constants), None)[:2]
    if weight is None or weight.ndim != 1 or any(array(value) is None for value in constants):
        return None
    return rest, weight, bias


class Form(ABC):
    name: str  # as the report gives it
    nominal_time: float  # as a share of float's, for a target without a cost model
    precision: Precision = "int8"
    weight_format = INT8
    ops: tuple[str, ...] = ("Linear",)
    integer = True  # it has an arithmetic of its own, and so may be faster than float
    clips = False  # it fixes the range of its input in advance, so the file has to test that
    smoothed = False  # outlier channels in its input waste its range, so SmoothQuant helps
    centred = True  # and that may subtract a shift as well
    readable = True  # an embedding can read its rows from the same stored weight

    @abstractmethod
    def round_input(self, x: torch.Tensor, weight: QuantizedWeight) -> torch.Tensor:
        """What the kernel sees of the smoothed input: the form's error, beside the weight's."""

    def own_rounding(self, weight: np.ndarray) -> QuantizedWeight | None:
        """A form that stores no integers rounds the weight here, in place of `weight_format`."""
        return None

    def __repr__(self) -> str:
        return self.name


class Static(Form):
    """One scale for all of the input, fixed by calibration."""

    name, nominal_time, ops = "static", 0.35, WEIGHTED
    clips = smoothed = True

    def round_input(self, x: torch.Tensor, weight: QuantizedWeight) -> torch.Tensor:
        """A row that reaches either end of the range gets a scale of its own."""
        steps = (x / weight.input.scale).round() + weight.input.zero_point
        inside = ((steps > 0) & (steps < 255)).all(-1, keepdim=True)
        own = rounded_to(x, x.abs().amax(-1, keepdim=True) / INT8.largest)
        return torch.where(inside, weight.input.fake_quantize(x), own)


class Dynamic(Form):
    """Each input row is divided by the smallest scale that fits it, and its result multiplied again."""

    name, nominal_time, ops = "dynamic", 0.45, ("Linear", *RECURRENT)
    smoothed = True

    def round_input(self, x: torch.Tensor, weight: QuantizedWeight) -> torch.Tensor:
        zero = weight.input.zero_point
        above, below = x.amax(-1, keepdim=True) / (255 - zero), x.amin(-1, keepdim=True) / -zero
        return rounded_to(x, torch.maximum(above, below))


class WeightOnly(Form):
    """Float arithmetic on a weight that is expanded when the file is loaded."""

    name, nominal_time, ops = "weight-only", 1.0, (*WEIGHTED, *RECURRENT, "Gather")
    integer = False

    def round_input(self, x: torch.Tensor, weight: QuantizedWeight) -> torch.Tensor:
        return x


STATIC, DYNAMIC, WEIGHT_ONLY = Static(), Dynamic(), WeightOnly()


def rounded_to(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return (x / scale.clamp(min=1e-30)).round() * scale
