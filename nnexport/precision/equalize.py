"""Cross-layer equalization (Nagel et al., 2019), so that one scale suits all channels between convolutions.

    conv(W1) -> relu -> conv(W2)   becomes   conv(W1 / s) -> relu -> conv(W2 * s)

with one positive s for each channel. This is exact. It reaches through pools and residual additions,
where all the convolutions that write or read the stream share one s, and it is what makes depthwise
networks work: their channels' ranges differ widely, and their weights absorb any s for free.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import torch

from nnexport.export.editing import Editor, array, operand, source
from nnexport.export.exporter import Exported
from nnexport.export.probes import Encoding
from nnexport.precision import regions
from nnexport.precision.statistics import ChannelPeaks
from nnexport.precision.weights import Weight

_MOST_RAISED = 7  # the factor: a channel that was small in calibration may not be later
_SCALE_FREE = {"Relu", "LeakyRelu", "Add", "MaxPool", "AveragePool", "ReduceMean", "Resize", "Pad"}


@dataclass
class _Stream:
    """Values that must share their channels' scales."""

    values: list[ir.Value] = field(default_factory=list)
    writers: list[Weight] = field(default_factory=list)
    readers: list[Weight] = field(default_factory=list)
    closed: bool = True  # nothing else writes or reads them


def equalize(exported: Exported, weights: Sequence[Weight], ranges: Mapping[str, ChannelPeaks]) -> None:
    """Edit the weights, record each value's scales in `exported`, and rescale `ranges` to match."""
    editor = Editor(exported.model)
    for stream in _streams(weights):
        found = {name: ranges[name] for value in stream.values if (name := str(value.name)) in ranges}
        shapes = {x.low.shape for x in found.values()}  # they differ where an addition broadcasts
        if not stream.closed or not stream.readers or [len(shape) for shape in shapes] != [1]:
            continue
        scale = _scale(found.values())
        for known in found.values():
            known.low, known.high = known.low / scale, known.high / scale
        _apply(editor, exported, stream, scale.numpy())


def rescale(exported: Exported, weights: Sequence[Weight], scales: Mapping[str, np.ndarray]) -> None:
    """Edit the weights as `equalize` did when it found these `scales`, unless it has just done so."""
    editor = Editor(exported.model)
    for stream in _streams(weights):
        names = [str(value.name) for value in stream.values]
        if names and names[0] in scales and names[0] not in exported.encodings:
            _apply(editor, exported, stream, scales[names[0]])


def _apply(editor: Editor, exported: Exported, stream: _Stream, scale: np.ndarray) -> None:
    for value in stream.values:
        exported.encodings[str(value.name)] = Encoding(scale=scale, axis=1)
    for weight in stream.writers:
        _scale_outputs(editor, weight, 1 / scale)
    for weight in stream.readers:
        _scale_inputs(weight, scale)


def _scale(ranges: Collection[ChannelPeaks]) -> torch.Tensor:
    """A channel that peaks alike in every sample is raised to the size of the largest channel.

    One that only a few samples excite may well be larger in a later sample, so it is hardly raised.
    """
    extreme, typical = torch.stack([x.size for x in ranges]), torch.stack([x.typical for x in ranges])
    largest = extreme.amax(1, keepdim=True).clamp(min=1e-30)
    extreme, typical = (extreme / largest).amax(0), (typical / largest).amax(0)
    steadiness = typical / extreme.clamp(min=1e-30)
    return (extreme.clamp(min=_MOST_RAISED**-2) ** steadiness).clamp(min=1 / _MOST_RAISED)


def _streams(weights: Sequence[Weight]) -> Iterator[_Stream]:
    alone = {weight.nodes[0]: weight for weight in weights if len(weight.nodes) == 1 and not weight.lookups}
    convolutions = {node: weight for node, weight in alone.items() if weight.op == "Conv"}
    visited: set[ir.Value] = set()
    for start in convolutions:
        stream, pending = _Stream(), [start.outputs[0]]
        while pending:
            value = pending.pop()
            if value in visited:
                continue
            visited.add(value)
            stream.values.append(value)
            producer = value.producer()
            stream.closed &= producer is not None and not value.is_graph_output()
            if producer in convolutions:
                stream.writers.append(convolutions[producer])
            elif producer is not None and (inputs := _passes_scales(producer)):
                pending += inputs
            else:
                stream.closed = False
            for user, index in value.uses():
                if index == 0 and (user in convolutions or (user in alone and _is_flat(value))):
                    stream.readers.append(alone[user])
                elif value in _passes_scales(user):
                    pending.append(user.outputs[0])
                elif user.op_type != "Shape":
                    stream.closed = False
        yield stream


def _passes_scales(node: ir.Node) -> list[ir.Value]:
    """The inputs of a node with f(s * x) = s * f(x) for each channel; empty for any other."""
    if node.op_type == "Reshape":  # flattening after a global pool
        before, after = source(node).shape, node.outputs[0].shape
        flattens = before is not None and len(before) > 2 and all(size == 1 for size in before[2:])
        kept = flattens and after is not None and before is not None and list(after) == list(before[:2])
        return [source(node)] if kept else []
    if node.op_type not in _SCALE_FREE:
        return []
    inputs, after = regions.integer_inputs(node), node.outputs[0].shape
    if node.op_type == "Pad":  # not along the channels
        pads = array(operand(node, 1))
        if pads is None or operand(node, 3) is not None or pads.reshape(2, -1)[:, 1].any():
            return []
    keeps = after is not None and all(x.shape is not None and x.shape[1:2] == after[1:2] for x in inputs)
    return inputs if keeps else []


def _is_flat(value: ir.Value) -> bool:
    return value.shape is not None and len(value.shape) == 2


def _scale_outputs(editor: Editor, weight: Weight, factor: np.ndarray) -> None:
    _assign(weight, weight.array * factor.reshape(-1, *[1] * (weight.array.ndim - 1)))
    if (bias := array(operand(weight.nodes[0], 2))) is not None:
        weight.nodes[0].replace_input_with(2, editor.constant(bias * factor))


def _scale_inputs(weight: Weight, factor: np.ndarray) -> None:
    values, groups = weight.array, weight.groups
    grouped = values.reshape(groups, len(values) // groups, values.shape[1], -1)
    _assign(weight, (grouped * factor.reshape(groups, 1, -1, 1)).reshape(values.shape))


def _assign(weight: Weight, values: np.ndarray) -> None:
    weight.value.const_value = ir.tensor(values, name=weight.name)
