"""Static int8 for convolutions, and for the activations, pools and additions between them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from nnexport.export.editing import Editor, attribute, rank, source
from nnexport.export.layer_map import Moved
from nnexport.export.probes import Encoding
from nnexport.precision import regions
from nnexport.precision.forms import STATIC, QParams, QuantizedWeight
from nnexport.precision.joining import is_joined
from nnexport.precision.pixels import Pixels
from nnexport.precision.plan import Plan
from nnexport.targets.cpu import layouts
from nnexport.targets.guard import guarded

_MS = "com.microsoft."
_END = np.iinfo(np.int32).max
_NEAR_A_TIE = 0.48  # of a step: from here on, float32 noise could decide which way a pixel is rounded


def lower_convolutions(editor: Editor, plan: Plan, scaled: dict[str, Encoding], *, fast_stem: bool) -> Moved:
    def float_weight(node: ir.Node) -> ir.Value:
        """Expanded only when the float branch runs, so that it takes no memory otherwise."""
        weight = plan.weights[str(source(node, 1).name)]
        real = editor.op("DequantizeLinear", weight.values, weight.scale, axis=0)
        return real if weight.smoothing is None else editor.op("Div", real, weight.smoothing)

    integer = _IntegerRegions(editor, plan, fast_stem)
    with guarded(editor, plan, float_weight, picks_rows=True) as rounded:
        return _lower_regions(editor, plan, scaled, integer, rounded)


def _lower_regions(
    editor: Editor,
    plan: Plan,
    scaled: dict[str, Encoding],
    integer: "_IntegerRegions",
    rounded: dict[str, ir.Value],
) -> Moved:
    """Each int8 result is also turned back into float; where nobody reads that, it is removed later."""
    graph = editor.model.graph
    static = {node for node in graph if node.op_type == "Conv" and plan.form_of(node) is STATIC}
    moved: Moved = {}
    results = []
    nodes = dict(regions.integer_nodes(graph, static))
    for node, inputs in nodes.items():
        if is_joined(node, plan):  # the sum computes it
            continue
        editor.anchor = node
        ends = regions.results_of(node)
        qparams = plan.activations[str(ends[0].value.name)]
        made = integer.split(node) if ends[1:] else [integer.lower(node, inputs, qparams)]
        for output, (value, clip), stored in zip(node.outputs, ends, made, strict=True):
            integer.integers[value] = stored
            stored.name, stored.dtype, stored.shape = f"{value.name}.int8", ir.DataType.UINT8, value.shape
            if node.op_type == "ReduceMean" and nodes.keys().isdisjoint(value.consumers()):
                results.append((value, integer.mean_in_float(node)))
                continue
            results.append((value, editor.op("DequantizeLinear", stored, *qparams.operands())))
            update = {
                "step": qparams.scale,
                "zero": qparams.zero_point,
                "clip": clip,
                "floored": qparams.floored,
            }
            encoding = scaled.get(str(value.name), Encoding()).model_copy(update=update)
            moved[str(value.name)] = moved[str(output.name)] = (stored.name, encoding)
    rounded |= {str(value.name): stored for value, stored in integer.integers.items()}
    for value, real in results:
        editor.replace(value, real)
    return moved


class _IntegerRegions:
    def __init__(self, editor: Editor, plan: Plan, fast_stem: bool) -> None:
        self.node, self.op, self.plan, self.fast_stem = editor.node, editor.op, plan, fast_stem
        self.integers: dict[ir.Value, ir.Value] = {}

    def operands(self, value: ir.Value) -> tuple[ir.Value, np.ndarray, np.ndarray]:
        """A value in int8, with its scale and zero point. It is quantized once, however many read it."""
        qparams = self.plan.activations[str(value.name)].operands()
        if value not in self.integers:
            self.integers[value] = self.op("QuantizeLinear", value, *qparams)
            self.integers[value].dtype = ir.DataType.UINT8
        return self.integers[value], *qparams

    def split(self, node: ir.Node) -> Sequence[ir.Value]:
        x = self.operands(source(node))[0]
        return self.node("Split", x, *node.inputs[1:], outputs=len(node.outputs), **node.attributes).outputs

    def lower(self, node: ir.Node, inputs: list[ir.Value], qparams: QParams) -> ir.Value:
        op, out, attributes = self.op, qparams.operands(), dict(node.attributes)
        if node.op_type == "Conv":
            return self.convolution(node, qparams)
        addends = [maker for x in inputs if (maker := x.producer()) and is_joined(maker, self.plan)]
        if addends:
            return self.joined(addends, qparams)
        given = [part for value in inputs for part in self.operands(value)]
        match node.op_type:
            case "Mul" if regions.silu_input(node):  # one float kernel beats a table and an integer product
                real = op(_MS + "QuickGelu", op("DequantizeLinear", *given), alpha=1.0)
                return op("QuantizeLinear", real, *out)
            case "MaxPool" | "Resize" | "Slice" | "Split":
                return op(node.op_type, given[0], *node.inputs[1:], **attributes)
            case "Pad":
                return op("Pad", given[0], node.inputs[1], given[2], *node.inputs[3:], **attributes)
            case "Concat":
                return op(_MS + "QLinearConcat", *out, *given, **attributes)
            case "Relu" | "Clip":  # the new range does the clipping
                return op(_MS + "QLinearLeakyRelu", *given, *out, alpha=1.0)
            case "HardSigmoid":
                slope, offset = attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)
                return self.ramp(given, slope, offset, qparams)
            case "HardSwish":
                unit = QParams.spanning(0, 1)
                return op(
                    _MS + "QLinearMul", *given, self.ramp(given, 1 / 6, 0.5, unit), *unit.operands(), *out
                )
            case "ReduceMean":
                pooled = op(_MS + "QLinearGlobalAveragePool", *given, *out, channels_last=0)
                spatial = list(range(2, rank(inputs[0]) or 0))
                return pooled if attribute(node, "keepdims", 1) else op("Squeeze", pooled, spatial)
        attributes.pop("dilations", None)
        return op(f"{_MS}QLinear{node.op_type}", *given, *out, **attributes)

    def mean_in_float(self, node: ir.Node) -> ir.Value:
        """A mean is far finer than a step, so it is rounded only for an integer reader.

        A product with ones adds the integers, several times faster than a mean of floats. The kernels keep
        the channels last, so ONNX Runtime cancels the Transpose.
        """
        op, (integers, scale, zero) = self.op, self.operands(source(node))
        spatial = list(range(2, rank(source(node)) or 0))
        last = op("Transpose", integers, perm=[0, *spatial, 1])
        count = op("ReduceProd", op("Shape", last, start=1, end=-1))
        rows = op("Reshape", last, op("Concat", [0], count, op("Shape", last, start=-1), axis=0))
        ones = op("ConstantOfShape", count, value=ir.tensor(np.ones(1, np.uint8)))
        total = op("Cast", op("MatMulInteger", ones, rows, np.uint8(0), zero), to=ir.DataType.FLOAT)
        mean = op("Mul", total, op("Div", scale, op("Cast", count, to=ir.DataType.FLOAT)))
        return op("Unsqueeze", mean, spatial) if attribute(node, "keepdims", 1) else mean

    def ramp(self, given: list, slope: float, offset: float, qparams: QParams) -> ir.Value:
        """clip(slope * x + offset, 0, 1), as an addition that saturates at the ends of its range."""
        x, scale, zero = given
        constant = (np.uint8(1), np.float32(offset), np.uint8(0))
        return self.op(_MS + "QLinearAdd", x, np.float32(scale * slope), zero, *constant, *qparams.operands())

    def convolution(self, node: ir.Node, qparams: QParams) -> ir.Value:
        quantized, given = self.weight_and_input(node)
        x, weight, pads = source(node), quantized.values, list(attribute(node, "pads"))
        attributes: dict[str, Any] = dict(node.attributes)
        if given.pixels and quantized.shift is not None:
            (integers, fills), given = self.pixels(x, given.pixels), quantized.input
        else:
            integers, fills = self.operands(x)[0], [given.zero_point]
        if (layout := layouts.space_to_depth(node) if self.fast_stem else None) is not None:
            weight = np.pad(weight.reshape(len(weight), -1), [(0, 0), (0, 1)])[:, layout]
            before = (pads[0] + 1) // 2
            attributes, pads = {}, [before] * 2 + [layout.shape[1] - 1 - before] * 2
        # The kernel pads every channel with the same integer.
        own, pads = ([0] * len(pads), pads) if len(set(fills)) == 1 else (pads, [0] * len(pads))
        if layout is not None:
            integers = self.blocks(integers, x, [2 * size for size in own], fills, len(layout))
        elif any(own):
            integers = self.padded(
                integers, [0, 0, *own[: len(own) // 2], 0, 0, *own[len(own) // 2 :]], fills
            )
        bias = quantized.bias(node)
        if bias is not None:
            bias = np.rint(bias / (quantized.scale.astype(np.float64) * given.scale)).astype(np.int32)
        return self.op(
            "QLinearConv",
            integers,
            *given.operands(),
            weight,
            quantized.scale,
            np.int8(0),
            *qparams.operands(),
            bias,
            **attributes | {"pads": pads},
        )

    def weight_and_input(self, node: ir.Node) -> tuple[QuantizedWeight, QParams]:
        return self.plan.weights[str(source(node, 1).name)], self.plan.activations[str(source(node).name)]

    def joined(self, addends: list[ir.Node], qparams: QParams) -> ir.Value:
        """conv(a, A) + conv(b, B)   becomes   conv(concat(a, b), concat(A, B))"""
        weight, given = self.weight_and_input(addends[0])
        inputs, weights, bias = [], [], np.zeros(len(weight.scale))
        for node in addends:
            x, strides = self.operands(source(node))[0], list(attribute(node, "strides"))
            if max(strides) > 1:
                axes = list(range(2, 2 + len(strides)))
                x = self.op("Slice", x, [0] * len(axes), [_END] * len(axes), axes, strides)
            own, _ = self.weight_and_input(node)
            inputs.append(x)
            weights.append(own.values)
            bias += 0 if (offset := own.bias(node)) is None else offset
        return self.op(
            "QLinearConv",
            self.op("Concat", *inputs, axis=1),
            *given.operands(),
            self.op("Concat", *weights, axis=1),  # on loading, since the float branch reads the parts
            weight.scale,
            np.int8(0),
            *qparams.operands(),
            np.rint(bias / (weight.scale.astype(np.float64) * given.scale)).astype(np.int32),
        )

    def pixels(self, x: ir.Value, pixels: Pixels) -> tuple[ir.Value, list[int]]:
        """The integers of the picture that `x` was made from, and in each channel the one nearest to zero."""
        (lows, steps), zeros = pixels.along_channels((rank(x) or 0) - 2), pixels.zeros.round()
        fills = zeros.astype(int).tolist()
        if np.abs(pixels.zeros - zeros).max() > _NEAR_A_TIE:
            x, zeros = self.op("Sub", x, lows), 0 * zeros
        integers = self.op("QuantizeLinear", x, steps.ravel(), zeros.astype(np.uint8), axis=1)
        return integers, fills

    def padded(self, integers: ir.Value, pads: Any, fills: list[int]) -> ir.Value:
        """With one fill for all channels, or one for each."""
        if len(set(fills)) == 1:
            return self.op("Pad", integers, pads, np.uint8(fills[0]))
        channels = self.node("Split", integers, [1] * len(fills), outputs=len(fills), axis=1).outputs
        parts = (self.op("Pad", x, pads, np.uint8(fill)) for x, fill in zip(channels, fills, strict=True))
        return self.op("Concat", *parts, axis=1)

    def blocks(
        self, integers: ir.Value, x: ir.Value, pads: list[int], fills: list[int], channels: int
    ) -> ir.Value:
        """2x2 blocks of pixels as channels. An odd height or width gets the zeros that padding would add.

        This is several times faster than SpaceToDepth: it moves whole rows, and then only makes the change
        to channels-last that the kernel needs anyway. ONNX Runtime cancels the last Transpose.
        """
        assert x.shape is not None
        op, front = self.op, [0, 0, *pads[:2], 0, 0]
        if any(pads) or not all(isinstance(size, int) and size % 2 == 0 for size in x.shape[2:]):
            ends = op("Add", op("Mod", op("Shape", integers, start=2), [2]), pads[2:])
            integers = self.padded(integers, op("Concat", front, ends, axis=0), fills)
        rows = op("Reshape", op("Unsqueeze", integers, [3]), [0, 0, -1, 2, 0])  # (batch, C, H/2, 2, W)
        planes = op("Reshape", op("Transpose", rows, perm=[0, 3, 1, 2, 4]), [0, 1, -1, 0, 0])
        pixels = op("Transpose", op("Squeeze", planes, [1]), perm=[0, 2, 3, 1])  # (batch, H/2, W, 2C)
        return op("Transpose", op("Reshape", pixels, [0, 0, -1, channels]), perm=[0, 3, 1, 2])
