"""Read the graph as the three kinds of operation in a linear map: layers, affine maps and views."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import fx

from nnexport.graph.affine import Affine, read_affine
from nnexport.graph.graph import Graph, owners, same, shape
from nnexport.graph.normalize import axis_order

aten = torch.ops.aten

_PICKING = (aten.select.int, aten.slice.Tensor, aten.squeeze.dim)
_VIEWS = (aten.reshape.default, aten.permute.default, aten.transpose.int, aten.unsqueeze.default, *_PICKING)


@dataclass(eq=False)
class View:
    """It moves or drops positions, so a map over channels can be applied on either side of it."""

    node: fx.Node

    @property
    def x(self) -> fx.Node:
        return self.node.all_input_nodes[0]

    def key(self) -> Hashable:
        return self.node.target, str(self.node.args[1:])

    def axis_after(self, axis: int) -> int | None:
        """Where the input's `axis` is in the result; None if it is cut, split or joined with another."""
        before, after = shape(self.x), shape(self.node)
        target = self.node.target
        args: Any = self.node.args[1:]
        if target is aten.reshape.default:
            return _axis_after_reshape(before, after, axis)
        if target in (aten.permute.default, aten.transpose.int):
            return axis_order(self.node).index(axis)
        dim = args[0] % max(len(before), len(after)) if args else 0
        if target in _PICKING and dim == axis:
            return None
        return axis if axis < dim else axis + len(after) - len(before)


def _axis_after_reshape(before: tuple, after: tuple, axis: int) -> int | None:
    stride = math.prod(before[axis + 1 :])
    for new, size in enumerate(after):
        if same(size, before[axis]) and same(math.prod(after[new + 1 :]), stride):
            return new
    return None


def replay(
    graph: Graph, ops: Iterable[object], x: fx.Node, axis: int | None, done: dict[fx.Node, fx.Node]
) -> fx.Node:
    """`x` through each view among `ops`. Its `axis` may have another length than that of their old input.

    `done` holds the copies made so far, for chains that begin alike.
    """
    for view in (op for op in ops if isinstance(op, View)):
        if view.node not in done:
            old: Any = view.node
            args = list(old.args[1:])
            if axis is not None and old.target is aten.reshape.default:
                args[0] = list(args[0])
                args[0][view.axis_after(axis)] = int(shape(x)[axis])
            done[old] = graph.call(old.target, x, *args, **old.kwargs)
            done[old].meta["owners"] = owners(old)
        x, axis = done[view.node], None if axis is None else view.axis_after(axis)
    return x


class Linear:
    """A linear layer or a convolution, with constant weights."""

    def __init__(self, graph: Graph, node: fx.Node) -> None:
        args: Any = node.args
        self.node, self._module, self.options = node, graph.module, args[3:]
        self.weight_name, self._bias_name = args[1].target, args[2] and args[2].target
        is_linear = node.target is aten.linear.default
        self.axis = len(shape(node)) - 1 if is_linear else 1
        self.kernel, self.size = shape(args[1])[2:], args[1].meta["val"].numel()
        options: Any = self.options or ((), (), (), False, (), 1)
        stride, padding, _, self.transposed, _, self.groups = options
        rows, columns = shape(args[1])[0], shape(args[1])[1] * self.groups
        self.inputs, self.outputs = (rows, columns) if self.transposed else (columns, rows)
        self.padded = any(padding)
        self.dense = self.groups == 1 and not self.transposed  # each output reads every input channel
        self.pointwise = self.dense and not self.padded and set(self.kernel) | set(stride) <= {1}

    @property
    def x(self) -> fx.Node:
        return self.node.all_input_nodes[0]

    @property
    def weight(self) -> torch.Tensor:
        return getattr(self._module, self.weight_name)

    @property
    def bias(self) -> torch.Tensor | None:
        return getattr(self._module, self._bias_name) if self._bias_name else None

    def key(self) -> Hashable:
        return self.weight_name, self._bias_name, self.geometry()

    def geometry(self) -> Hashable:
        """Equal for layers that read the same positions of their input."""
        return self.node.target, self.kernel, str(self.options)

    def call(self, graph: Graph, x: fx.Node, weight: torch.Tensor, bias: torch.Tensor | None) -> fx.Node:
        """Add a layer like this one."""
        assert callable(self.node.target)
        node = graph.call(self.node.target, x, weight, bias, *self.options)
        node.meta["merged"] = True
        return node


LinearOp = Linear | Affine | View
_Kind = TypeVar("_Kind", Linear, Affine, View)


class LinearOps:
    """Each node is read once, however many sweeps the pass takes."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.by_node: dict[fx.Node, LinearOp | None] = {}
        self._varying: set[fx.Node] = set(graph.module.graph.find_nodes(op="placeholder"))

    def refresh(self) -> None:
        known, self.by_node = self.by_node, {}
        for node in self.graph.nodes():
            self.by_node[node] = known[node] if node in known else self._read(node)

    def of(self, kind: type[_Kind]) -> Iterator[_Kind]:
        return (op for op in self.by_node.values() if isinstance(op, kind))

    def before(self, op: LinearOp) -> tuple[LinearOp | None, list[View]]:
        """The operation that feeds this one, and the views between the two."""
        views: list[View] = []
        while isinstance(source := self.by_node.get((views[0] if views else op).x), View):
            views.insert(0, source)
        return source, views

    def after(
        self, node: fx.Node, ignore: Callable[[fx.Node], bool] = lambda _: False
    ) -> Iterator[tuple[list[View], LinearOp | None]]:
        """What reads `node`, each with the views on the way there. Nodes to `ignore` are passed through."""
        for user in node.users:
            op = self.by_node.get(user)
            if ignore(user):
                yield from self.after(user, ignore)
            elif isinstance(op, View):
                yield from (([op, *views], last) for views, last in self.after(user, ignore))
            else:
                yield [], op

    def _read(self, node: fx.Node) -> LinearOp | None:
        if self._varying.isdisjoint(node.all_input_nodes):
            return None
        self._varying.add(node)
        value = node.meta.get("val")
        if not isinstance(value, torch.Tensor):
            return None
        if node.target in _VIEWS:
            return View(node) if self._varies(node.args[0]) else None
        if not value.is_floating_point():
            return None
        if node.target in (aten.linear.default, aten.convolution.default):
            return Linear(self.graph, node) if _has_plain_weights(node) else None
        return read_affine(self.graph, node, self._varies)

    def _varies(self, arg: Any) -> bool:
        return isinstance(arg, fx.Node) and arg in self._varying


def _has_plain_weights(node: fx.Node) -> bool:
    weight, bias = node.args[1:3]
    if any(isinstance(arg, fx.Node) and arg.op != "get_attr" for arg in (weight, bias)):
        return False
    if node.target is aten.linear.default and (
        len(shape(weight)) != 2 or (bias and shape(bias) != shape(weight)[:1])
    ):
        return False
    return 0 not in shape(weight)


class WeightSharing:
    """Which operations read each weight's memory now. A transpose is tied, and separate slices are not."""

    def __init__(self, graph: Graph) -> None:
        self._users: dict[str, set[fx.Node]] = defaultdict(set)
        for node in graph.module.graph.find_nodes(op="get_attr", sort=False):
            self._users[str(node.target)].update(node.users)
        self._module = graph.module
        self._by_storage: dict[int, list[str]] = defaultdict(list)
        for name in self._users:
            if isinstance(tensor := getattr(graph.module, name), torch.Tensor):
                self._by_storage[tensor.untyped_storage().data_ptr()].append(name)
        self._readers: dict[str, set[fx.Node]] = {}

    def readers(self, layer: Linear) -> set[fx.Node]:
        """The operations that read any part of the layer's weight, its own included."""
        if layer.weight_name not in self._readers:
            weight = layer.weight.numpy()
            self._readers[layer.weight_name] = {
                user
                for name, other in self._neighbours(layer.weight)
                if other.dtype == layer.weight.dtype and np.shares_memory(weight, other.numpy())
                for user in self._users[name]
            }
        return self._readers[layer.weight_name]

    def freed_by(self, layers: Iterable[Linear]) -> int:
        """How many weights nothing reads any more once these layers are gone."""
        gone = {layer.node: layer for layer in layers}
        distinct = {layer.weight_name: layer for layer in gone.values()}.values()
        free = [layer for layer in distinct if self.readers(layer) <= gone.keys()]
        return sum({frozenset(self.readers(layer)): layer.size for layer in free}.values())

    def stores(self, tensor: torch.Tensor) -> bool:
        """Whether this very view of memory is a weight of the graph."""
        return any(other.is_set_to(tensor) for _, other in self._neighbours(tensor))

    def _neighbours(self, tensor: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
        names = self._by_storage[tensor.untyped_storage().data_ptr()]
        return [(name, getattr(self._module, name)) for name in names if hasattr(self._module, name)]
