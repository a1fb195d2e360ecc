"""A chain of operations that is one linear map, its merged weights, and the merge that a rule proposes."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import fx

from nnexport.graph.affine import Affine, NormAffine, outputs_first
from nnexport.graph.graph import Graph, layers_of
from nnexport.passes.merge_linears.operations import Linear, LinearOp, View, replay

# A shift in front of a layer centres the input. Once folded, the product is computed far from zero and the
# bias cancels it. For outputs of order one, terms up to this size keep the float32 error under 1e-5.
_LARGEST_CANCELLED = 32
_BLOCK_ELEMENTS = 1 << 21


class Weights(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None

    def is_finite(self) -> bool:
        return all(part.amax().isfinite() and part.amin().isfinite() for part in self if part is not None)


def composable(ops: Sequence[LinearOp]) -> bool:
    """Whether all of them work on the same channels, and one layer could do the work of all the layers."""
    axis, lost = None, False
    for op in ops:
        if isinstance(op, View):
            if axis is not None:
                axis = op.axis_after(axis)
                lost = axis is None
        elif op.axis is not None:
            if lost or axis not in (None, op.axis):
                return False
            axis = op.axis
    layers = [op for op in ops if isinstance(op, Linear)]
    if not all(layer.dense for layer in layers):  # only a scale or shift after it folds
        return layers == [ops[0]]
    return sum(not layer.pointwise for layer in layers) <= 1


class Chain:
    """`factor` times `composable` operations, with a layer or more. The merged one is shaped like `main`."""

    def __init__(self, ops: Sequence[LinearOp], factor: float = 1) -> None:
        self.ops, self.factor, self.end = ops, factor, ops[-1].node
        self.layers = [op for op in ops if isinstance(op, Linear)]
        self.main = next((layer for layer in self.layers if not layer.pointwise), self.layers[-1])
        self.leading = ops[: ops.index(self.main)]
        self.trailing = ops[len(self.leading) + 1 :]
        self.work = [op.node for op in ops if not isinstance(op, View)]

    @property
    def doing(self) -> list[fx.Node]:
        """The nodes whose owners own the merged layer. A norm goes on owning only what is left of it."""
        scales = [op for op in self.ops if isinstance(op, Affine) and not isinstance(op, NormAffine)]
        return [layer.node for layer in self.layers] + [scale.node for scale in scales]

    @property
    def size(self) -> int:
        inputs = self.layers[0].inputs // self.main.groups
        return self.layers[-1].outputs * inputs * math.prod(self.main.kernel)

    @property
    def keeps_weight(self) -> bool:
        """Whether only the bias changes, so that even a tied weight can stay as it is."""
        scaled = any(isinstance(op, Affine) and op.scale is not None for op in self.ops)
        return len(self.layers) == 1 and self.factor == 1 and not scaled

    def key(self) -> Hashable:
        return self.factor, tuple(op.key() for op in self.ops if not isinstance(op, View))

    def obstacle(self) -> str | None:
        if self.main.padded and any(map(_shifts, self.leading)):
            return "the convolution pads with zeros, to which a shift or bias in front of it does not apply"
        first = self.ops[0]
        if isinstance(first, Affine) and not isinstance(first, NormAffine) and self._cancels(first):
            return "the shift is so large that the merged layer would lose precision by cancelling it"
        return None

    def _cancels(self, affine: Affine) -> bool:
        if affine.shift is None:
            return False
        weight = self.layers[0].weight
        largest = torch.maximum(weight.amax(0), -weight.amin(0)).reshape(weight.shape[1], -1).amax(1)
        return bool((largest * affine.shift.abs()).max() > _LARGEST_CANCELLED)

    def build(self, graph: Graph, weights: Weights, x: fx.Node, done: dict[fx.Node, fx.Node]) -> fx.Node:
        """Add the merged layer, and the views around it. It reads `x`; `done` is as for `replay`."""
        first = self.ops[0]
        axis = first.axis if isinstance(first, Linear) else None  # where the width changes
        x = replay(graph, self.leading, x, axis, done)
        return replay(graph, self.trailing, self.main.call(graph, x, *weights), None, {})


def _shifts(op: LinearOp) -> bool:
    shift = op.bias if isinstance(op, Linear) else op.shift if isinstance(op, Affine) else None
    return shift is not None and bool(shift.any())


def summed(chains: Sequence[Chain]) -> Weights:
    """The one layer that computes the sum of these chains; in float64, a block of rows at a time."""
    main = chains[0].main
    biases = [chain.factor * bias for chain in chains if (bias := _bias(chain)) is not None]
    bias = torch.stack(biases).sum(0).to(main.weight.dtype) if biases else None
    if len(chains) == 1 and chains[0].keeps_weight:
        return Weights(main.weight, bias)
    outputs = chains[0].layers[-1].outputs
    weight = main.weight.new_empty(outputs, chains[0].size // outputs)
    for block in _blocks(weight):
        weight[block] = sum(_rows(chain, block) for chain in chains).flatten(1)  # type: ignore[union-attr]
    weight = weight.reshape(outputs, -1, *main.kernel)
    return Weights(outputs_first(weight, main.transposed, main.groups), bias)


def _rows(chain: Chain, block: slice) -> torch.Tensor:
    """Some rows of the chain's weight, as (output, input, kernel), multiplied up from its end."""
    last = chain.layers[-1]
    split = chain.ops.index(last)
    rows = _matrix(last)[block].double() * chain.factor
    for op in chain.ops[split + 1 :]:
        if isinstance(op, Affine) and op.scale is not None:
            rows *= op.scale.expand(last.outputs)[block, None, None]
    for op in reversed(chain.ops[:split]):
        if isinstance(op, Linear):  # at most one of the two kernels has more than one element
            rows = torch.einsum("omk,mil->oikl", rows, _matrix(op).double()).flatten(2)
        elif isinstance(op, Affine) and op.scale is not None:
            rows *= op.scale[:, None]
    return rows


def _bias(chain: Chain) -> torch.Tensor | None:
    """What the chain makes of an input of zeros."""
    bias: torch.Tensor | None = None
    for op in chain.ops:
        shift = None
        if isinstance(op, Linear):
            bias, shift = None if bias is None else _product(op, bias), op.bias
        elif isinstance(op, Affine):
            bias, shift = bias if bias is None or op.scale is None else bias * op.scale, op.shift
        if shift is not None:
            bias = shift.double() if bias is None else bias + shift
    return None if bias is None else bias.expand(chain.layers[-1].outputs)


def _product(layer: Linear, vector: torch.Tensor) -> torch.Tensor:
    matrix = _matrix(layer)
    vector = vector.expand(layer.inputs).repeat_interleave(matrix.shape[2])
    return torch.cat([matrix[block].flatten(1).double() @ vector for block in _blocks(matrix)])


def _matrix(layer: Linear) -> torch.Tensor:
    weight = outputs_first(layer.weight, layer.transposed, layer.groups)
    return weight.reshape(*weight.shape[:2], -1)


def _blocks(matrix: torch.Tensor) -> Iterator[slice]:
    rows = max(1, _BLOCK_ELEMENTS // matrix[0].numel())
    return (slice(start, start + rows) for start in range(0, len(matrix), rows))


class Merge:
    """Each of `chains` becomes one layer. Subclasses combine them in other ways.

    Merges are proposed before any is applied, so `apply` must look its inputs up afresh.
    """

    def __init__(self, chains: Sequence[Chain], summary: str, refusal: str | None = None) -> None:
        self.chains, self.summary, self._refusal = chains, summary, refusal
        self.layers = [layer for chain in chains for layer in chain.layers]
        self.nodes: list[fx.Node] = [op.node for chain in chains for op in chain.ops]  # what it replaces

    def names(self) -> list[str]:
        return layers_of(*(node for chain in self.chains for node in chain.work))

    def obstacle(self) -> str | None:
        """Why it cannot be done, whatever it would cost."""
        return self._refusal or next(filter(None, (chain.obstacle() for chain in self.chains)), None)

    def key(self) -> Hashable:
        """Equal for merges whose `weights` are equal."""
        return type(self).__name__, tuple(chain.key() for chain in self.chains)

    def size(self) -> int:
        """How many new weights it stores. Biases are too small to count."""
        return sum(chain.size for chain in self.chains if not chain.keeps_weight)

    def weights(self) -> list[Weights]:
        return [summed([chain]) for chain in self.chains]

    def apply(self, graph: Graph, weights: list[Weights]) -> None:
        first = self.chains[0].ops[0]  # all chains begin with it
        x = first.remainder(graph) if isinstance(first, Affine) else first.x
        done: dict[fx.Node, fx.Node] = {}
        for chain, new in zip(self.chains, weights, strict=True):
            with graph.editing(chain.end, doing=chain.doing):
                graph.replace(chain.end, chain.build(graph, new, x, done))
