"""The order in which ONNX Runtime's integer kernels read a weight's columns.

Without VNNI, they add each two neighbouring uint8 x int8 products in 16 bits, which saturates unless the
two weights add up to at most 128 in size. The quantizer must therefore know which columns are neighbours.
A layout is an array of column numbers in the weight's own shape, with -1 for an added zero.
"""

import numpy as np
import onnx_ir as ir

from nnexport.export.editing import attribute, source


def neighbours(node: ir.Node) -> np.ndarray:
    """Pairs of columns whose products are added first, in any layout that the node may be given."""
    plain = _plain(node)
    if node.op_type == "Conv" and len(plain) == 1 and attribute(node, "group") == _rows(node) > 1:
        return np.zeros((0, 2), int)  # the depthwise kernel widens to 32 bits first
    pairs = []
    for layout in (plain, space_to_depth(node)):
        if layout is not None:
            order = np.moveaxis(layout, 0, -1).ravel()  # convolutions run with the channels last
            pairs.append(order[: len(order) // 2 * 2].reshape(-1, 2))
    joined = np.concatenate(pairs)
    return joined[(joined >= 0).all(1)]


def _rows(node: ir.Node) -> int:
    return _weight_shape(node)[0]


def _weight_shape(node: ir.Node) -> tuple[int, ...]:
    weight = source(node, 1).const_value
    assert weight is not None
    return tuple(weight.shape.numpy())


def _plain(node: ir.Node) -> np.ndarray:
    shape = _weight_shape(node)[1:]
    return np.arange(np.prod(shape)).reshape(shape)


def space_to_depth(node: ir.Node) -> np.ndarray | None:
    """A stride-2 stem as a stride-1 convolution over 2x2 blocks of pixels; None for any other node.

    The fast kernel needs a multiple of four input channels, and a picture has three.
    """
    plain = _plain(node)
    if node.op_type != "Conv" or plain.ndim != 3 or len(plain) > 3 or attribute(node, "group") != 1:
        return None
    channels, size, width = plain.shape
    pad = size // 2
    settings = [list(attribute(node, name)) for name in ("strides", "dilations", "pads")]
    if size != width or size % 2 == 0 or size == 1 or settings != [[2, 2], [1, 1], [pad] * 4]:
        return None
    before = pad % 2  # so that the window starts on a block's edge
    padded = np.pad(plain, [(0, 0), *[(before, 1 - before)] * 2], constant_values=-1)
    half = padded.shape[1] // 2
    return padded.reshape(channels, half, 2, half, 2).transpose(4, 2, 0, 1, 3).reshape(-1, half, half)
