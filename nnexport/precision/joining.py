"""Two pointwise convolutions that are summed, as at a projection shortcut, can run as one.

    conv(a, A) + conv(b, B)   becomes   conv(concat(a, b), concat(A, B))

That spares a pass over the values, and neither addend is rounded. The inputs keep their own integers, so the
weights' scales have to give all products of a row the same unit.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from nnexport.export.editing import array, attribute, operand, source
from nnexport.precision.forms import STATIC, QParams
from nnexport.precision.plan import Plan
from nnexport.precision.regions import integer_inputs

_MOST_CHANNELS = 1 << 14  # so that 32 bits hold the sum of both layers' products


def partner(node: ir.Node, activations: Mapping[str, QParams]) -> ir.Node | None:
    """The convolution with which this one could run."""
    readers = node.outputs[0].consumers()
    if len(readers) != 1 or readers[0].op_type != "Add" or not (addends := integer_inputs(readers[0])):
        return None
    layers = [layer for x in addends if (layer := x.producer()) is not None and _is_pointwise_addend(layer)]
    if len(layers) < 2 or addends[0].shape != addends[1].shape:
        return None
    first, second = (activations.get(str(source(layer).name)) for layer in layers)
    if first is None or second is None or first.zero_point != second.zero_point:
        return None
    return layers[layers[0] is node]


def is_joined(node: ir.Node, plan: Plan) -> bool:
    """Whether it has a partner, and `plan` has rounded the two alike."""
    if (other := partner(node, plan.activations)) is None:
        return False
    units = []
    for layer in (node, other):
        if (weight := plan.weight_of(layer)) is None or weight.form is not STATIC or weight.shift is not None:
            return False
        units.append(weight.scale * np.float64(plan.activations[str(source(layer).name)].scale))
    return np.allclose(units[0], units[1], rtol=1e-5, atol=0)


def _is_pointwise_addend(node: ir.Node) -> bool:
    if node.op_type != "Conv" or len(node.outputs[0].uses()) > 1 or node.outputs[0].is_graph_output():
        return False
    weight = array(operand(node, 1))
    if weight is None or attribute(node, "group", 1) > 1 or any(attribute(node, "pads")):
        return False
    channels = weight.shape[1]  # an odd count would shift the pairs that a kernel adds first
    return weight[0].size == channels <= _MOST_CHANNELS and channels % 2 == 0
