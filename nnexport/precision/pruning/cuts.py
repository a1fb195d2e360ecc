"""The two ways to make linear layers smaller: fewer neurons between two of them, or a lower rank of one."""

import dataclasses
import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import fx

from nnexport.graph import positions
from nnexport.graph.graph import Graph, ancestors, layers_of, shape, taps
from nnexport.graph.layers import lineage, matches
from nnexport.precision.sensitivity import Traced
from nnexport.precision.statistics import Moments

aten = torch.ops.aten

_RIDGE = 0.05  # of the mean variance
_MULTIPLE = 16  # kernels work on blocks of this many
_NARROWEST, _WIDEST = 32, 8192
_SECOND_PRODUCT = 128  # a factored layer writes and rounds once more, which costs as much as this much rank
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default)


class LinearWeights(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor


class Cut(ABC):
    """Units that can go, ranked by the budget that each would spend. `last` makes up for them."""

    importance: np.ndarray  # falling

    def __init__(self, graph: Graph, nodes: Sequence[fx.Node], work_for_each: int) -> None:
        self.graph, self.nodes, self.last, self._work_for_each = graph, nodes, nodes[-1], work_for_each
        self.weights = [_linear(graph, node) for node in nodes if node.target is aten.linear.default]
        self.inputs, self.samples = Moments(full=True), 0

    def observe(self, seen: Mapping[str, Traced]) -> None:
        """Of one sample. Rows that no output depends on, such as padding, are left out."""
        (x, *_), _, gradient = seen[self.last.name]
        if gradient is not None:
            x, gradient = x.detach().reshape(-1, x.shape[-1]), gradient.reshape(-1, gradient.shape[-1])
            live = gradient.any(1)
            self.samples += 1
            self.inputs.add(x[live])
            self._add(x[live], gradient[live])

    def finish(self) -> bool:
        """False if the samples say nothing of these layers."""
        if (
            self.inputs.count < 2
            or not (variance := self.inputs.variance).isfinite().all()
            or not variance.any()
        ):
            return False
        self.covariance = _ridged(self.inputs.take_covariance())
        self._rank()
        return bool(np.isfinite(self.importance).all())

    def work(self, size: int | None) -> float:
        """Multiplications for one sample, with `size` units left; None is the layers as they are."""
        whole = sum(x.weight.numel() for x in self.weights)
        return self.inputs.count / self.samples * (whole if size is None else self._work_of(size))

    def _work_of(self, size: int) -> int:
        return size * self._work_for_each

    def size_at(self, price: float) -> int | None:
        """The size at which lost importance and the `price` of the work add up to least."""
        lost = np.append(self.importance[::-1].cumsum()[::-1], 0)
        sizes = [None, *range(_MULTIPLE, len(self.importance), _MULTIPLE)]
        return min(sizes, key=lambda size: (0 if size is None else lost[size]) + price * self.work(size))

    def _with_mean_kept(self, weight: torch.Tensor) -> LinearWeights:
        old = self.weights[-1]
        return LinearWeights(weight, old.bias + (old.weight - weight) @ self.inputs.mean)

    @abstractmethod
    def _add(self, x: torch.Tensor, gradient: torch.Tensor) -> None: ...

    @abstractmethod
    def _rank(self) -> None: ...

    @abstractmethod
    def dense(self, size: int) -> LinearWeights:
        """Weights of the old shape with which `last` gives what the pruned layers would."""

    @abstractmethod
    def apply(self, size: int) -> str:
        """Edit the graph, and say what was done."""


class Neurons(Cut):
    """linear -> activation -> linear, with or without a gate. The last layer is fitted again."""

    def __init__(self, graph: Graph, nodes: Sequence[fx.Node]) -> None:
        self.width = shape(nodes[-1].args[0])[-1]
        weights = (shape(node.args[1]) for node in nodes if node.target is aten.linear.default)
        super().__init__(graph, nodes, sum(rows * columns for rows, columns in weights) // self.width)
        self._sums = torch.zeros(3, self.width, dtype=torch.float64)

    def _add(self, x: torch.Tensor, gradient: torch.Tensor) -> None:
        """The terms of (sum over the rows of (x - mean) * gradient) ** 2, for when the mean is known."""
        own = gradient @ self.weights[-1].weight
        product, plain = (x * own).sum(0).double(), own.sum(0).double()
        self._sums += torch.stack([product**2, product * plain, plain**2])

    def _rank(self) -> None:
        mean, (squares, mixed, plain) = self.inputs.mean.double(), self._sums / self.samples
        importance, self.order = (squares - 2 * mean * mixed + mean**2 * plain).sort(descending=True)
        self.importance = importance.clamp(min=0).numpy()

    def _kept(self, size: int) -> torch.Tensor:
        return self.order[:size].sort().values

    def dense(self, size: int) -> LinearWeights:
        kept, gone, old = self._kept(size), self.order[size:], self.weights[-1].weight
        factor = torch.linalg.cholesky(self.covariance[kept][:, kept])
        weight = torch.zeros_like(old)
        taken_over = torch.cholesky_solve(self.covariance[kept][:, gone] @ old[:, gone].T, factor)
        weight[:, kept] = old[:, kept] + taken_over.T
        return self._with_mean_kept(weight)

    def apply(self, size: int) -> str:
        graph, kept, last = self.graph, self._kept(size), self.dense(size)
        copies: dict[fx.Node, fx.Node] = {}
        for node in self.nodes[:-1]:
            with graph.editing(node):
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda x: copies.get(x, x))
                rows = kept
                if node.target is aten.linear.default:
                    weight, bias = _linear(graph, node)
                    rows = torch.cat([kept + start for start in range(0, len(weight), self.width)])
                    copy = graph.call(node.target, args[0], weight[rows], bias[rows])
                elif node.target in _SPLITS:
                    copy = graph.call(aten.split.Tensor, args[0], size, -1)
                else:
                    assert callable(node.target)
                    copy = graph.call(node.target, *args, **kwargs)
            copies[node], channels = copy, tuple(rows.tolist())
            copy.meta["taps"] = [dataclasses.replace(tap, channels=channels) for tap in taps(node)]
            node.meta["taps"] = []
        with graph.editing(self.last):
            x = copies[self.last.all_input_nodes[0]]
            graph.replace(self.last, graph.call(aten.linear.default, x, last.weight[:, kept], last.bias))
        return f"kept {size:,} of {self.width:,} neurons"


class LowRank(Cut):
    """One layer as two thin ones, along the directions that its inputs and gradients make matter most."""

    def __init__(self, graph: Graph, node: fx.Node) -> None:
        super().__init__(graph, [node], sum(shape(node.args[1])))
        self._gradients = torch.zeros([shape(node.args[1])[0]] * 2)

    def _work_of(self, size: int) -> int:
        return (size + _SECOND_PRODUCT // 2) * self._work_for_each

    def _add(self, x: torch.Tensor, gradient: torch.Tensor) -> None:
        self._gradients.addmm_(gradient.T, gradient)

    def _rank(self) -> None:
        after = torch.linalg.cholesky(_ridged(self._gradients / self.samples))
        seen = after.T @ self.weights[0].weight
        directions, strengths, _ = torch.linalg.svd(seen @ torch.linalg.cholesky(self.covariance), False)
        self.down = directions.T @ seen
        self.up = torch.linalg.solve_triangular(after.T, directions, upper=True)
        self.importance = strengths.double().square().numpy()
        del self.covariance, self._gradients

    def dense(self, size: int) -> LinearWeights:
        return self._with_mean_kept(self.up[:, :size] @ self.down[:size])

    def apply(self, size: int) -> str:
        graph, scale = self.graph, self.up[:, :size].norm(dim=0)
        with graph.editing(self.last):
            down = self.down[:size] * scale[:, None]
            thin = graph.call(aten.linear.default, self.last.args[0], down, -down @ self.inputs.mean)
            bias = self.weights[0].bias + self.weights[0].weight @ self.inputs.mean
            graph.replace(self.last, graph.call(aten.linear.default, thin, self.up[:, :size] / scale, bias))
        return f"kept a rank of {size:,} of {len(self.importance):,}"


def find_cuts(graph: Graph, keep_float: Sequence[str]) -> list[Cut]:
    """No layer is in two of them. One whose weight is shared, or that the user keeps in float, is in none."""

    def is_free(node: fx.Node) -> bool:
        weight = node.args[1]
        if not isinstance(weight, fx.Node) or weight.op != "get_attr" or len(shape(weight)) != 2:
            return False
        uses = sum(len(x.users) for x in graph.module.graph.find_nodes(op="get_attr", target=weight.target))
        names = [name for layer in layers_of(node) for name in lineage(layer)]
        is_kept = any(matches(name, pattern) for name in names for pattern in keep_float)
        has_fixed_bias = all(x is None or graph.constant(x) is not None for x in node.args[2:])
        return uses == 1 and not is_kept and has_fixed_bias and weight.meta["val"].dtype == torch.float32

    free = dict.fromkeys(filter(is_free, graph.nodes(aten.linear.default)))
    cuts: list[Cut] = []
    for node in reversed(list(free)):
        if node in free and (nodes := _feed_forward(node, free)):
            cuts.append(Neurons(graph, nodes))
            free = {x: None for x in free if x not in nodes}
    sizes = {node: shape(node.args[1]) for node in free}
    return cuts + [
        LowRank(graph, x) for x, own in sizes.items() if min(own) > _SECOND_PRODUCT and max(own) <= _WIDEST
    ]


def _feed_forward(last: fx.Node, free: Mapping[fx.Node, None]) -> list[fx.Node]:
    """The nodes from the linear layers that make `last`'s neurons to `last`, if nothing else reads those."""
    hidden, width = last.all_input_nodes[0], shape(last.args[0])[-1]
    nodes, pending = set[fx.Node](), [hidden]
    while pending:
        nodes.add(node := pending.pop())
        if node in free:
            continue
        if node.target in _SPLITS:
            is_fit = all(piece.shape[-1] == width for piece in node.meta["val"]) and node.args[0] in free
            is_fit = is_fit and shape(node.args[0])[-1] == width * len(node.meta["val"])
        else:
            is_fit = node.target is operator.getitem or positions.is_pointwise(node)
            is_fit = is_fit and isinstance(node.meta["val"], torch.Tensor) and shape(node)[-1:] == (width,)
        if not is_fit:
            return []
        pending += node.all_input_nodes
    is_closed = all(user in nodes or user is last for node in nodes for user in node.users)
    is_even = all(shape(node)[-1] % width == 0 for node in nodes if node in free)
    fits = is_closed and is_even and _NARROWEST <= width <= _WIDEST
    return [*ancestors([hidden], lambda node: node not in nodes), last] if fits else []


def _linear(graph: Graph, node: fx.Node) -> LinearWeights:
    weight, bias = (graph.constant(arg) for arg in (*node.args, None)[1:3])
    assert weight is not None
    return LinearWeights(weight, torch.zeros(len(weight)) if bias is None else bias.expand(len(weight)))


def _ridged(covariance: torch.Tensor | None) -> torch.Tensor:
    assert covariance is not None
    covariance.diagonal().add_(_RIDGE * covariance.diagonal().mean() + 1e-30)
    return covariance
