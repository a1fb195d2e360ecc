"""Rules for branches that read the same value.

linear(x, W) + s * linear(linear(x, A), B)   becomes   linear(x, W + sBA)
linear(x, Q), linear(x, K), linear(x, V)     become    split(linear(x, [Q; K; V]))
"""

import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from nnexport.graph.affine import NormAffine
from nnexport.graph.graph import Graph
from nnexport.passes.merge_linears.chains import Chain, Merge, Weights, composable, summed
from nnexport.passes.merge_linears.operations import Linear, LinearOp, LinearOps, View, WeightSharing

aten = torch.ops.aten

_SIGNS: dict[Any, Any] = {aten.add.Tensor: 1, aten.sub.Tensor: -1}
_FUSED_INTO_CONVOLUTIONS = (aten.relu.default, aten.relu6.default, aten.hardtanh.default)


class _Operand(NamedTuple):
    add: fx.Node
    slot: int

    @property
    def node(self) -> Any:
        return self.add.args[self.slot]

    @property
    def factor(self) -> Any:
        return _SIGNS[self.add.target] * self.add.kwargs.get("alpha", 1) if self.slot else 1


_Term = tuple[_Operand, ...]  # the way down from the outermost addition


def sums(ops: LinearOps, _: WeightSharing) -> Iterator[Merge]:
    """Summed branches, such as a LoRA adapter (Hu et al., 2021) and its base, become one layer.

    Other terms stay. So does a residual `x`: in int8, a diagonal of ones would set every weight's scale.
    """
    for root in ops.graph.nodes(*_SIGNS):
        if not _is_sum(root) or _is_inner_sum(root):
            continue
        terms = list(_terms(root))
        alike: dict[Hashable, dict[_Term, list[LinearOp]]] = defaultdict(dict)
        for term in terms:
            branch = _branch(ops, term[-1].node)
            if any(isinstance(op, Linear) for op in branch):
                alike[_form(Chain(branch))][term] = branch
        yield from (_Sum(terms, branches) for branches in alike.values() if len(branches) > 1)


def _is_sum(node: fx.Node) -> bool:
    if node.target not in _SIGNS or len(node.all_input_nodes) != 2 or node.all_input_nodes != list(node.args):
        return False
    return len({getattr(each.meta["val"], "dtype", None) for each in (node, *node.all_input_nodes)}) == 1


def _is_inner_sum(node: fx.Node) -> bool:
    return len(node.users) == 1 and _is_sum(node) and _is_sum(next(iter(node.users)))


def _terms(root: fx.Node) -> Iterator[_Term]:
    pending: list[_Term] = [(_Operand(root, 1),), (_Operand(root, 0),)]
    while pending:
        term = pending.pop()
        if _is_inner_sum(node := term[-1].node):
            pending += [(*term, _Operand(node, 1)), (*term, _Operand(node, 0))]
        else:
            yield term


def _branch(ops: LinearOps, node: fx.Node) -> list[LinearOp]:
    """The linear ops that lead to `node` and that nothing else needs."""
    branch: list[LinearOp] = []
    while len(node.users) == 1 and (op := ops.by_node.get(node)) and not isinstance(op, NormAffine):
        if isinstance(op, View) and any(isinstance(later, Linear) for later in branch):
            break
        if not composable([op, *branch]):
            break
        branch.insert(0, op)
        node = op.x
    return branch


def _form(chain: Chain) -> Hashable:
    """Equal for chains whose weights can be added."""
    views = tuple(view.key() for view in chain.ops if isinstance(view, View))
    return chain.ops[0].x, chain.main.geometry(), chain.layers[-1].outputs, views


class _Sum(Merge):
    """Only the smallest sum that holds all the branches is rebuilt, so that the values around it remain."""

    def __init__(self, terms: list[_Term], branches: dict[_Term, list[LinearOp]]) -> None:
        depth = next(n for n, ways in enumerate(zip(*branches, strict=False)) if len(set(ways)) > 1)
        self.root = next(iter(branches))[depth].add
        inside = [term for term in terms if len(term) > depth and term[depth].add is self.root]
        factors = {term: math.prod(operand.factor for operand in term[depth:]) for term in inside}
        chains = [Chain(branch, factors[term]) for term, branch in branches.items()]
        super().__init__(chains, "summed branches became one layer")
        self.others = [(term[-1], factors[term]) for term in inside if term not in branches]
        self.nodes += [operand.add for term in inside for operand in term[depth:]]

    def size(self) -> int:
        return self.chains[0].size

    def weights(self) -> list[Weights]:
        return [summed(self.chains)]

    def apply(self, graph: Graph, weights: list[Weights]) -> None:
        layers = [layer.node for layer in self.layers]
        with graph.editing(
            self.root, doing=[*layers, *(node for chain in self.chains for node in chain.doing)]
        ):
            total = self.chains[0].build(graph, weights[0], self.chains[0].ops[0].x, {})
        with graph.editing(self.root):
            for operand, factor in self.others:
                alpha = {} if abs(factor) == 1 else {"alpha": abs(factor)}
                total = graph.call(
                    aten.add.Tensor if factor > 0 else aten.sub.Tensor, total, operand.node, **alpha
                )
            graph.replace(self.root, total)


def siblings(ops: LinearOps, sharing: WeightSharing) -> Iterator[Merge]:
    """Layers that read the same input, such as an attention's query, key and value."""
    families: dict[Hashable, list[Linear]] = defaultdict(list)
    for layer in ops.of(Linear):
        if layer.dense and set(layer.kernel) <= {1}:
            families[layer.x, layer.geometry()].append(layer)
    for family in families.values():
        if len(family) < 2:
            continue
        # A sibling that cannot take part must not hold the others back.
        parts: dict[Hashable, list[Linear]] = defaultdict(list)
        for layer in family:
            parts[layer if _is_fused(layer) else len(sharing.readers(layer))].append(layer)
        yield from (_Siblings(part) for part in parts.values() if len(part) > 1)
        if any(map(_is_fused, family)):
            yield _Siblings(family, "a split would keep the runtime from fusing a convolution with its ReLU")
        elif len(parts) > 1:
            yield _Siblings(family)


def _is_fused(layer: Linear) -> bool:
    return bool(layer.kernel) and all(user.target in _FUSED_INTO_CONVOLUTIONS for user in layer.node.users)


class _Siblings(Merge):
    def __init__(self, layers: list[Linear], refusal: str | None = None) -> None:
        summary = "layers that read the same input became one product and a split"
        super().__init__([Chain([layer]) for layer in layers], summary, refusal)

    def size(self) -> int:
        return sum(layer.size for layer in self.layers)

    def weights(self) -> list[Weights]:
        weight = torch.cat([layer.weight for layer in self.layers])
        if all(layer.bias is None for layer in self.layers):
            return [Weights(weight, None)]
        biases = [weight.new_zeros(each.outputs) if each.bias is None else each.bias for each in self.layers]
        return [Weights(weight, torch.cat(biases))]

    def apply(self, graph: Graph, weights: list[Weights]) -> None:
        first = self.layers[0]
        with graph.editing(first.node, doing=self.nodes):
            product = first.call(graph, first.x, *weights[0])
            widths = [layer.outputs for layer in self.layers]
            split = graph.call(aten.split_with_sizes.default, product, widths, 1 if first.kernel else -1)
        for number, node in enumerate(self.nodes):
            with graph.editing(node):
                graph.replace(node, graph.call(operator.getitem, split, number))
        graph.original.share_memory([x.weight for x in self.layers], weights[0].weight.split(widths))
