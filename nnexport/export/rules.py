"""What the export writes in other operations before it translates them: by torch's rules, and by ours."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from nnexport import torch_private
from nnexport.export.ordering import ORDERING
from nnexport.export.running import RUNNING
from nnexport.export.solving import SOLVING
from nnexport.export.stable import STABLE
from nnexport.graph.decompositions import DECOMPOSITIONS
from nnexport.graph.graph import Graph

aten = torch.ops.aten

Rules = dict[Any, Callable[..., Any]]

# The exporter translates these wrongly for some arguments, and torch has a definition that is right.
_MISTRANSLATED = (aten.logit.default, aten._native_batch_norm_legit_functional.default)


def _signbit(self: Tensor) -> Tensor:
    return (self < 0) | (self.reciprocal() < 0) if self.is_floating_point() else self < 0


def _adding_zero(self: Tensor, other: Any, *, alpha: Any = 1) -> Any:
    """`x + 0.0` turns -0 into 0, and optimizers drop it."""
    is_zero = isinstance(other, int | float) and not other and self.is_floating_point()
    return torch.where(self == 0, 0, self) if is_zero else NotImplemented


def _diagonal(self: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    """The exporter multiplies by a mask and adds up, so that one infinity spoils a whole column."""
    if self.is_complex():
        return NotImplemented
    x, top, left = self.movedim((dim1, dim2), (-2, -1)), max(-offset, 0), max(offset, 0)
    rows, columns = x.shape[-2:]
    steps = torch.arange(torch.sym_max(torch.sym_min(rows - top, columns - left), 0))
    return x.flatten(-2).index_select(-1, (steps + top) * columns + steps + left)


def _split(self: Tensor, split_size: Any, dim: int = 0) -> Any:
    """`chunk` along a dynamic axis. The exporter makes a sequence of that, on which its optimizer crashes."""
    if isinstance(split_size, int):
        return NotImplemented
    count = int((self.shape[dim] + split_size - 1) // split_size)
    ends = [*(n * split_size for n in range(count)), None]
    return [aten.slice(self, dim, start, end) for start, end in itertools.pairwise(ends)]


def _distances(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None) -> Tensor:
    apart = x1.unsqueeze(-2) - x2.unsqueeze(-3)
    return torch.linalg.vector_norm(apart, p, -1) if p else apart.abs().ceil().clamp(max=1).sum(-1)


# Each of these takes many nodes, so on weights alone it is computed beforehand.
LONG = {**ORDERING, **RUNNING, **SOLVING}

_OURS: Rules = {
    **STABLE,
    **LONG,
    aten.signbit.default: _signbit,
    aten.heaviside.default: lambda self, values: torch.where(self == 0, values, self > 0),
    **dict.fromkeys((aten.diagonal.default, aten.diagonal_copy.default), _diagonal),
    aten._cdist_forward.default: _distances,
    aten.grid_sampler_3d.default: aten.grid_sampler.default,
}


def stock_rules(translated: Rules, opset: int) -> Rules:
    return {op: rule for op, rule in torch_private.onnx_decompositions(opset).items() if op not in translated}


def rules_for(graph: Graph, translated: Rules, opset: int) -> Rules:
    """An operator with a rule costs a second trace, so the common ones have one only where it is needed."""
    rules = stock_rules(translated, opset) | torch_private.own_decompositions(_MISTRANSLATED) | _OURS
    if any(graph.nodes(aten.signbit.default)):
        rules[aten.add.Tensor] = _adding_zero
    for node in graph.nodes(aten.split.Tensor, aten.unsafe_split.Tensor, aten.unsafe_chunk.default):
        if node.target is aten.unsafe_chunk.default or isinstance(node.args[1], fx.Node):
            rules |= dict.fromkeys((aten.split.Tensor, aten.unsafe_split.Tensor), _split)
    return rules


def with_capture_rules(rules: Rules) -> Rules:
    """What a rule gives is rewritten in its turn, as it would have been in the model's own code."""

    def either(op: Any, *args: Any, **kwargs: Any) -> Any:
        result = DECOMPOSITIONS[op](*args, **kwargs)
        return rules[op](*args, **kwargs) if result is NotImplemented and op in rules else result

    return rules | {op: partial(either, op) for op in DECOMPOSITIONS}
