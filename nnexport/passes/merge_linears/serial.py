"""Rules for operations that follow one another.

linear(x, A, a) -> linear(B, b)   becomes   linear(x, BA, Ba + b)
linear(x, W, b) * s + t           becomes   linear(x, sW, sb + t)
linear(x * s + t, W, b)           becomes   linear(x, Ws, Wt + b)
linear(one_hot(ids), W, b)        becomes   embedding(W^T + b, ids)
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import fx

from nnexport.graph.affine import Affine, BatchNorm, NormAffine
from nnexport.graph.graph import Graph, layers_of, same, same_shape, shape
from nnexport.passes.merge_linears.chains import Chain, Merge, Weights, composable
from nnexport.passes.merge_linears.operations import Linear, LinearOp, LinearOps, View, WeightSharing, replay

aten = torch.ops.aten

_ROOTS: dict[Any, Any] = {aten.mul.Tensor: aten.rsqrt.default, aten.div.Tensor: aten.sqrt.default}
_ZEROS = (aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)
_ONE_HOT_FORMS = (aten.one_hot.default, aten.scatter.value, aten.index.Tensor, aten.embedding.default)


def consecutive_layers(ops: LinearOps, _: WeightSharing) -> Iterator[Merge]:
    """Longer chains merge pair by pair, which leaves at most their narrowest bottleneck standing."""
    for second in ops.of(Linear):
        first, views = ops.before(second)
        if not isinstance(first, Linear) or (views and not first.pointwise):
            continue
        if composable([first, *views, second]):
            needed = len(first.node.users) > 1 or any(len(view.node.users) > 1 for view in views)
            refusal = "the first layer's output is also used elsewhere" if needed else None
            yield Merge([Chain([first, *views, second])], "a chain of layers became one", refusal)


def scales_after(ops: LinearOps, _: WeightSharing) -> Iterator[Merge]:
    """A constant scale or shift folds into the layer in front of it."""
    for affine in ops.of(Affine):
        layer, views = ops.before(affine)
        if not isinstance(layer, Linear) or isinstance(affine, NormAffine):
            continue
        if isinstance(affine, BatchNorm) and not views and not layer.node.meta.get("merged"):
            continue  # fold_batchnorm has refused it, or was skipped on purpose
        members: list[LinearOp] = [layer, *views, affine]
        if all(len(op.x.users) == 1 for op in members[1:]) and composable(members):
            yield Merge([Chain(members)], "a constant scale or shift was folded into the layer")


def scales_before(ops: LinearOps, _: WeightSharing) -> Iterator[Merge]:
    """A constant scale or shift, a norm's included, folds into every layer that reads it.

    That of a written-out RMSNorm stays, because runtimes make one kernel of the norm only with its scale.
    """
    for affine in (affine for affine in ops.of(Affine) if not _divides_by_a_root(affine.x)):
        readers = list(ops.after(affine.node))
        chains = [
            Chain([affine, *views, layer])
            for views, layer in readers
            if isinstance(layer, Linear) and composable([affine, *views, layer])
        ]
        is_norm = isinstance(affine, NormAffine | BatchNorm)
        what = "the norm's weight and bias were" if is_norm else "a constant scale or shift was"
        if chains and len(chains) == len(readers):
            chains = sorted({chain.end: chain for chain in chains}.values(), key=lambda chain: chain.end)
            yield Merge(chains, f"{what} folded into the layers that follow")
        elif chains and is_norm:
            yield _KeptNorm(
                chains, "", "the norm's output is also used by something other than a linear layer"
            )


def _divides_by_a_root(node: fx.Node) -> bool:
    root = _ROOTS.get(node.target)
    return root is not None and any(x.target is root for x in node.all_input_nodes)


class _KeptNorm(Merge):
    def names(self) -> list[str]:
        """Only the norm: its layers may well have been merged in other ways."""
        return layers_of(self.chains[0].ops[0].node)


def lookups(ops: LinearOps, sharing: WeightSharing) -> Iterator[Merge]:
    """A layer that reads one-hot vectors only picks columns of its weight."""
    for node in ops.graph.nodes(*_ONE_HOT_FORMS):
        alike: dict[Hashable, list[Chain]] = defaultdict(list)  # one lookup serves all steps of a loop
        for views, layer in ops.after(node, ignore=lambda user: user.target is aten._to_copy.default):
            if isinstance(layer, Linear) and layer.pointwise and _last_axis_after(node, views) == layer.axis:
                alike[layer.key()].append(Chain([*views, layer]))
        if alike and _is_one_hot(ops.graph, node):
            for chains in alike.values():
                yield _Lookup(node, chains, sharing.stores(_table(chains[0].main)))


def _last_axis_after(node: fx.Node, views: list[View]) -> int | None:
    axis: int | None = len(shape(node)) - 1
    for view in views:
        axis = None if axis is None else view.axis_after(axis)
    return axis


def _is_one_hot(graph: Graph, node: fx.Node) -> bool:
    args: Any = node.args
    if node.target is aten.one_hot.default:
        return True
    if node.target is aten.scatter.value:
        zeros, axis, index, value = args
        along_last = axis in (-1, len(shape(node)) - 1) and same_shape(shape(index), (*shape(node)[:-1], 1))
        return zeros.target in _ZEROS and value == 1 and along_last
    if node.target is aten.index.Tensor and (
        len(args[1]) != 1 or args[1][0].meta["val"].dtype != torch.int64
    ):
        return False
    sizes = shape(args[0])
    table = graph.constant(args[0]) if len(sizes) == 2 and same(*sizes) else None
    return table is not None and bool((table.diagonal() == 1).all() and table.count_nonzero() == len(table))


def _table(layer: Linear) -> torch.Tensor:
    return layer.weight.flatten(1).t()


class _Lookup(Merge):
    """A table that the model stores anyway, as with tied weights, is used as it is, and the bias is added."""

    def __init__(self, one_hot: fx.Node, chains: list[Chain], is_stored: bool) -> None:
        super().__init__(chains, "a product with one-hot vectors became a lookup")
        self.one_hot, self.is_stored, self.layer = one_hot, is_stored, chains[0].main
        self.nodes = [chain.end for chain in chains]

    def key(self) -> Hashable:
        return self.layer.key()

    def size(self) -> int:
        return 0 if self.is_stored else self.layer.size

    def weights(self) -> list[Weights]:
        table, bias = _table(self.layer), self.layer.bias
        if self.is_stored:
            return [Weights(table, bias)]
        table = table.clone(memory_format=torch.contiguous_format)
        return [Weights(table if bias is None else table.add_(bias), None)]

    def apply(self, graph: Graph, weights: list[Weights]) -> None:
        table, bias = weights[0]
        with graph.editing(self.one_hot, doing=self.nodes):
            rows = self._look_up(graph, table)
            rows = rows if bias is None else graph.call(aten.add.Tensor, rows, bias)
        done: dict[fx.Node, fx.Node] = {}
        results = []
        for chain in sorted(self.chains, key=lambda chain: chain.end):
            with graph.editing(chain.end):
                results.append((chain.end, replay(graph, chain.ops, rows, len(shape(rows)) - 1, done)))
        for old, new in results:
            graph.replace(old, new)

    def _look_up(self, graph: Graph, table: torch.Tensor) -> fx.Node:
        target, args = self.one_hot.target, self.one_hot.args
        if target is aten.one_hot.default:
            return graph.call(aten.embedding.default, table, args[0])
        if target is aten.scatter.value:
            return graph.call(aten.embedding.default, table, graph.call(aten.squeeze.dim, args[2], -1))
        assert callable(target)  # rows of an identity matrix: indexing also allows negative ids
        return graph.call(target, table, args[1])
