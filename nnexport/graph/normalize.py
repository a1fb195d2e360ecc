"""Bring each common operation into one canonical form, so that every pass has one case to match.

Afterwards:
- a product with a constant matrix is `linear(x, weight, bias)`, on `x` in its own shape;
- a convolution is `convolution(x, weight, bias, stride, padding, dilation, transposed, out_padding, groups)`;
- rows picked from a constant matrix are `embedding(table, ids)`;
- a size that is fixed is a plain number;
- the constant weights of both, and of `embedding`, are attributes;
- `view` is `reshape`, and what does nothing at inference (dropout, clones, idle casts, views that
  undo or repeat one another) is gone.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from nnexport.graph.complex_parts import split_complex
from nnexport.graph.graph import Graph, arguments, same, same_shape, same_type, shape, taps
from nnexport.graph.substitutes import for_each_axis

aten = torch.ops.aten

_COPIES = (aten.clone.default, aten.alias.default, aten.detach.default, aten.contiguous.default)
_SAME_IF_UNCHANGED = (aten._to_copy.default, aten.reshape.default, aten.expand.default)
_PERMUTATIONS = (aten.permute.default, aten.transpose.int, aten.t.default)
_CONVOLUTIONS = {
    **{op.default: False for op in (aten.conv1d, aten.conv2d, aten.conv3d)},
    **{op.padding: False for op in (aten.conv1d, aten.conv2d, aten.conv3d)},
    aten.conv_transpose1d.default: True,
    aten.conv_transpose2d.input: True,
    aten.conv_transpose3d.input: True,
}
_PRODUCTS = (aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default)
_PRODUCTS_AND_SUMS = (aten.addmm.default, aten.baddbmm.default, aten.addmv.default)


def normalize(graph: Graph) -> None:
    _inline_fixed_sizes(graph)
    split_complex(graph)
    for node in graph.nodes(aten.view.default, aten._unsafe_view.default):
        node.target = aten.reshape.default  # a view would fail once a pass changes its input's strides
    for node in graph.nodes(aten.where.Scalar):
        if node.meta["val"].is_floating_point():  # torch 2.11's exporter fails on an int beside a float
            node.args = tuple(float(x) if isinstance(x, int) else x for x in node.args)
    if not any(graph.nodes(aten.as_strided.default, aten.view.dtype, aten.view_as_complex.default)):
        for node in graph.nodes(*_COPIES, *_SAME_IF_UNCHANGED):
            if node.target in _COPIES or same_type(node.args[0], node):
                graph.replace(node, node.all_input_nodes[0])
    for node in graph.nodes():
        with graph.editing(node):
            if new := _as_linear(graph, node) or _as_convolution(graph, node) or _as_embedding(graph, node):
                graph.replace(node, new)
    for node in graph.nodes(aten.linear.default):
        _drop_flattening(graph, node)
    _simplify_views(graph)
    for node in graph.nodes(aten.linear.default, aten.convolution.default, aten.embedding.default):
        _store_weights(graph, node)
    graph.tidy()


def _inline_fixed_sizes(graph: Graph) -> None:
    """A weight that is split at `x.size(-1)` is still a constant, if that size is one."""

    def inlined(arg: fx.Node) -> Any:
        size = arg.meta.get("val")
        return int(size) if isinstance(size, int | torch.SymInt) and is_concrete_int(size) else arg

    for node in graph.nodes():
        if isinstance(node.meta.get("val"), torch.Tensor | tuple | list):
            node.args, node.kwargs = fx.node.map_arg((node.args, node.kwargs), inlined)


def _as_embedding(graph: Graph, node: fx.Node) -> fx.Node | None:
    args: Any = node.args
    if node.target is aten.index.Tensor and len(args[1]) == 1:
        table, ids = args[0], args[1][0]
    elif node.target is aten.index_select.default and args[1] in (0, -2) and shape(args[2]):
        table, ids = args[0], args[2]
    else:
        return None
    if len(shape(table)) != 2 or not table.meta["val"].is_floating_point() or graph.constant(table) is None:
        return None
    if ids.meta["val"].dtype not in (torch.int32, torch.int64) or graph.constant(ids) is not None:
        return None
    if node.target is aten.index.Tensor:  # it counts negative indices from the end, and `embedding` does not
        wrapped = graph.call(aten.add.Tensor, ids, shape(table)[0])
        ids = graph.call(aten.where.self, graph.call(aten.lt.Scalar, ids, 0), wrapped, ids)
    return graph.call(aten.embedding.default, table, ids)


def _simplify_views(graph: Graph) -> None:
    """Drop views that undo each other, and keep one of each repeated view."""
    seen: dict[tuple, fx.Node] = {}
    for node in graph.nodes(aten.reshape.default, *_PERMUTATIONS):
        key = (node.target, *map(str, node.args))
        if _undoes_its_input(node):
            graph.replace(node, node.all_input_nodes[0].all_input_nodes[0])
        elif key in seen and seen[key].users:
            graph.replace(node, seen[key])
        else:
            seen[key] = node


def _undoes_its_input(view: fx.Node) -> bool:
    inner = view.all_input_nodes[0]
    if any(tap.side != "in" for tap in taps(inner)):  # a layer's output, which is to be measured
        return False
    if view.target is inner.target is aten.reshape.default:
        return same_shape(shape(inner.args[0]), shape(view))
    if view.target not in _PERMUTATIONS or inner.target not in _PERMUTATIONS:
        return False
    return [axis_order(inner)[axis] for axis in axis_order(view)] == list(range(len(shape(view))))


def axis_order(permutation: Any) -> list[int]:
    """For each axis of a `permute` or a `transpose`, which axis of its input that is."""
    axes = list(range(len(shape(permutation))))
    if permutation.target is aten.permute.default:
        return [axes[axis] for axis in permutation.args[1]]
    if axes:
        a, b = permutation.args[1:] or (0, -1)
        axes[a], axes[b] = axes[b], axes[a]
    return axes


def _as_convolution(graph: Graph, node: fx.Node) -> fx.Node | None:
    if node.target not in _CONVOLUTIONS:
        return None
    named = arguments(node)
    x, kernel = named["input"], shape(named["weight"])[2:]

    def per_axis(key: str) -> list[int]:
        return for_each_axis(named.get(key, 0), len(kernel))

    if named["padding"] == "valid":
        named["padding"] = 0
    elif named["padding"] == "same":
        spans = [step * (size - 1) for step, size in zip(per_axis("dilation"), kernel, strict=True)]
        named["padding"] = [span // 2 for span in spans]
        if any(span % 2 for span in spans):  # torch puts the odd element at the end
            x = graph.call(aten.constant_pad_nd.default, x, [n for s in spans[::-1] for n in (0, s % 2)])
    unbatched = len(shape(x)) == len(kernel) + 1
    y = graph.call(
        aten.convolution.default,
        graph.call(aten.unsqueeze.default, x, 0) if unbatched else x,
        named["weight"],
        named["bias"],
        *map(per_axis, ("stride", "padding", "dilation")),
        _CONVOLUTIONS[node.target],
        per_axis("output_padding"),
        named["groups"],
    )
    return graph.call(aten.squeeze.dim, y, 0) if unbatched else y


def _drop_flattening(graph: Graph, linear: fx.Node) -> None:
    """x.reshape(-1, K) -> linear -> reshape(*x.shape[:-1], N)   becomes   linear(x)"""
    flat, back = linear.all_input_nodes[0], next(iter(linear.users), None)
    if flat.target is not aten.reshape.default or back is None or len(linear.users) > 1:
        return
    x = flat.all_input_nodes[0]
    if back.target is not aten.reshape.default or not shape(x) or not same(shape(x)[-1], shape(flat)[-1]):
        return
    if same_shape(shape(x)[:-1], shape(back)[:-1]) and not linear.meta.get("taps"):
        with graph.editing(back, doing=[linear]):
            graph.replace(back, graph.call(aten.linear.default, x, *linear.args[1:]))


def _store_weights(graph: Graph, node: fx.Node) -> None:
    for arg in node.args[:1] if node.target is aten.embedding.default else node.args[1:3]:
        if isinstance(arg, fx.Node) and arg.op != "get_attr" and (value := graph.constant(arg)) is not None:
            with graph.editing(arg, doing=[node]):
                graph.replace(arg, graph.weight(value))


def _as_linear(graph: Graph, node: fx.Node) -> fx.Node | None:
    """Add the same value as `node`, computed by `linear`; None if it is no such product."""
    args: Any = node.args
    if node.target is aten.linear.default:
        node.args, node.kwargs = tuple(arguments(node).values()), {}
    if node.target in _PRODUCTS:
        return _product(graph, *args)
    if node.target in _PRODUCTS_AND_SUMS and node.kwargs.get("beta", 1) != 0:
        return _product_and_sum(graph, **arguments(node) | {"factors": args[1:]})
    if node.target is aten.einsum.default and len(args[1]) == 2:
        return _einsum(graph, args[0], args[1])
    if node.target is aten.tensordot.default and len(args[2]) == 1:
        return _contraction(graph, args[:2], [args[2][0], args[3][0]])
    if node.target is aten.inner.default and shape(args[0]) and shape(args[1]):
        return _contraction(graph, args, [-1, -1])
    return None


def _matrix(graph: Graph, node: Any, x: fx.Node) -> torch.Tensor | None:
    """The one constant matrix that `node` holds, perhaps repeated for each matrix of `x`, which varies."""
    sizes = shape(node)[:-2]
    if len(sizes) > max(len(shape(x)) - 2, 0):
        return None
    if not all(same(a, 1) or same(a, b) for a, b in zip(sizes[::-1], shape(x)[-3::-1], strict=False)):
        return None
    while node.target is aten.expand.default and same_shape(shape(node)[-2:], shape(node.args[0])[-2:]):
        node = node.args[0]
    if len(shape(node)) < 2 or not all(same(size, 1) for size in shape(node)[:-2]):
        return None
    value = graph.constant(node)
    if value is None or not value.is_floating_point() or graph.constant(x) is not None:
        return None
    return value.reshape(value.shape[-2:])


def _product(graph: Graph, left: fx.Node, right: fx.Node, bias: Any = None) -> fx.Node | None:
    if (weight := _matrix(graph, right, left)) is not None:
        return graph.call(aten.linear.default, left, weight.t(), bias)
    if bias is not None or (weight := _matrix(graph, left, right)) is None:
        return None
    axis = -min(len(shape(right)), 2)
    return moved(
        graph, graph.call(aten.linear.default, moved(graph, right, axis, -1), weight, None), -1, axis
    )


def _product_and_sum(
    graph: Graph, factors: Sequence[fx.Node], input: fx.Node, alpha: float, beta: float, **_: Any
) -> fx.Node | None:
    is_bias = alpha == beta == 1 and len(shape(input)) == 1 and same(shape(input)[0], shape(factors[1])[-1])
    if is_bias and (y := _product(graph, factors[0], factors[1], input)):
        return y
    if (y := _product(graph, factors[0], factors[1])) is None:
        return None
    y = y if alpha == 1 else graph.call(aten.mul.Tensor, y, alpha)
    return graph.call(aten.add.Tensor, y, input if beta == 1 else graph.call(aten.mul.Tensor, input, beta))


def _contraction(graph: Graph, operands: Sequence[fx.Node], axes: Sequence[int]) -> fx.Node | None:
    """A sum over one axis of each operand, written out as an einsum."""
    labels = [
        [chr(ord(start) + n) for n in range(len(shape(x)))] for start, x in zip("aA", operands, strict=True)
    ]
    labels[0][axes[0]] = labels[1][axes[1]] = "z"
    left, right = map("".join, labels)
    return _einsum(graph, f"{left},{right}->{(left + right).replace('z', '')}", operands)


def _einsum(graph: Graph, equation: str, operands: Sequence[fx.Node]) -> fx.Node | None:
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    pairs = list(zip(inputs.split(","), operands, strict=True))
    for (labels, x), (sides, matrix) in (pairs, pairs[::-1]):
        rest = "".join(map(str, range(len(shape(x)) - len(labels.replace("...", "")))))
        labels, wanted = labels.replace("...", rest), result.replace("...", rest)
        summed = [label for label in sides if label in labels]
        if not arrow or len(sides) != 2 or len(summed) != 1 or len(set(labels)) < len(labels):
            continue
        produced = labels.replace(summed[0], "") + sides.replace(summed[0], "")
        weight, axis = _matrix(graph, matrix, x), labels.index(summed[0])
        if weight is None or sorted(produced) != sorted(wanted):
            continue
        weight = weight.t() if sides[0] == summed[0] else weight
        if same(weight.shape[1], shape(x)[axis]):  # else einsum broadcasts one of them
            y = graph.call(aten.linear.default, moved(graph, x, axis, -1), weight, None)
            return _permuted(graph, y, [produced.index(label) for label in wanted])
    return None


def moved(graph: Graph, x: fx.Node, source: int, destination: int) -> fx.Node:
    order = list(range(len(shape(x))))
    axis = order.pop(source)
    order.insert(destination % len(shape(x)), axis)
    return _permuted(graph, x, order)


def _permuted(graph: Graph, x: fx.Node, order: list[int]) -> fx.Node:
    return x if order == sorted(order) else graph.call(aten.permute.default, x, order)
