"""A causal convolution along the sequence has its last few inputs as its cache.

    conv(x, padding=p)[..., :length]   and   conv(pad(x, (p, 0)))   become   conv(with_history(x, p))

The cache then stands where the zeros stood.
"""

import torch
from torch import fx

from nnexport.generation.operators import WITH_HISTORY
from nnexport.generation.timeline import Timeline
from nnexport.graph.graph import arguments, same, shape

aten = torch.ops.aten


def cache_convolutions(line: Timeline) -> set[fx.Node]:
    """Returns the new nodes, which connect positions in a way that the cache knows."""
    made: set[fx.Node] = set()
    for node in line.graph.nodes(aten.conv1d.default, aten.convolution.default):
        named = arguments(node)
        is_plain = list(named["stride"]) == [1] and not named.get("transposed") and len(shape(node)) == 3
        if not (is_plain and node in line.stream and line.time_axes(node) == [2]):
            continue
        reach = (shape(named["weight"])[2] - 1) * named["dilation"][0]
        if not reach or not (ends := _causal(line, node, reach)):
            continue
        with line.graph.editing(node):
            longer = line.call(WITH_HISTORY, ends[0], reach)
            weights = (named["weight"], named["bias"])
            new = line.graph.call(
                aten.conv1d.default, longer, *weights, [1], [0], named["dilation"], named["groups"]
            )
        line.graph.replace(ends[1], new)
        made |= {new, longer, *longer.all_input_nodes}
        line.refresh()
    return made


def _causal(line: Timeline, node: fx.Node, reach: int) -> tuple[fx.Node, fx.Node] | None:
    """The input before its padding and the result after its cut, if the convolution only looks back."""
    x, (padding,) = arguments(node)["input"], arguments(node)["padding"]
    if not padding and x.target in (aten.pad.default, aten.constant_pad_nd.default):
        named = arguments(x)
        (left, right, *others), with_zeros = named["pad"], named.get("mode", "constant") == "constant"
        fits = (left, right) == (reach, 0) and with_zeros and not (named["value"] or any(others))
        return (named["input"], node) if fits and line.time_axis(named["input"]) == 2 else None
    cut, *others = (user for user in node.users if user in line.stream)
    if padding != reach or others or cut.target is not aten.slice.Tensor or line.time_axis(x) != 2:
        return None
    named = arguments(cut)
    fits = named["dim"] % 3 == 2 and not named["start"] and named["step"] == 1
    return (x, cut) if fits and same(shape(cut)[2], shape(x)[2]) else None
