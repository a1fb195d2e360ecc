"""What a step computes, as a polynomial in its states, its inputs and its activations.

Fused or separate gates, a concatenation or two products, `lerp` or `(1 - z) * n + z * h`: all give the same
polynomial, so the matcher needs one rule for each cell.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from nnexport.graph.graph import Graph, arguments, same_shape, shape
from nnexport.graph.normalize import axis_order
from nnexport.graph.rolling.detection import Loop
from nnexport.graph.rolling.sequences import concatenated, read

aten = torch.ops.aten

Span = tuple[int, int]  # a range of features
_FUNCTIONS = {aten.sigmoid: "sigmoid", aten.tanh: "tanh", aten.relu: "relu", aten.exp: "exp"}


class Time(NamedTuple):
    """How a whole sequence is read: along `axis`, counted from the end, at these positions."""

    axis: int
    first: int
    last: int


@dataclass(frozen=True)
class Atom:
    """Some features of a node that the expansion does not take apart."""

    kind: str  # "state", "input", a function's name, "left" or "right" for a factor, or "other"
    node: fx.Node
    span: Span
    time: Time | None = None
    inner: Any = field(default=None, compare=False)  # the polynomial inside a function or a factor


# A product of atoms -> its coefficient: a vector that scales each feature, or a matrix that mixes them.
Polynomial = dict[tuple[Atom, ...], Tensor]


def plus(a: Polynomial, b: Polynomial, factor: Tensor | float = 1.0) -> Polynomial:
    total = dict(a)
    for term, coefficient in b.items():
        scale = torch.as_tensor(factor, dtype=torch.float64)
        new = coefficient * (scale.reshape(-1, 1) if coefficient.ndim == 2 else scale)
        old = total.get(term)
        total[term] = new if old is None else old + new if old.ndim == new.ndim else matrix(old) + matrix(new)
    return {term: c for term, c in total.items() if c.ndim == 2 or c.any()}


def matrix(coefficient: Tensor) -> Tensor:
    return coefficient if coefficient.ndim == 2 else coefficient.diag()


def product(*atoms: Atom) -> tuple[Atom, ...]:
    return tuple(sorted(atoms, key=lambda atom: (atom.node.name, atom.span, atom.kind)))


def whole(node: fx.Node) -> Span:
    return 0, shape(node)[-1]


class Expansion:
    def __init__(self, graph: Graph, loop: Loop) -> None:
        self._graph, self._loop = graph, loop
        self._body = set(loop.body)
        self._known: dict[tuple, Polynomial] = {}

    def of(self, node: Any, span: Span, time: Time | None = None) -> Polynomial:
        """The features `span` of a node of the step or, given `time`, of a whole sequence."""
        if (node, span, time) not in self._known:
            self._known[node, span, time] = self._expand(node, span, time)
        return self._known[node, span, time]

    def _expand(self, node: Any, span: Span, time: Time | None) -> Polynomial:
        ones = torch.ones(span[1] - span[0], dtype=torch.float64)
        if (row := self._row(node)) is not None:
            return plus({}, {(): ones}, row if len(row) == 1 else row[slice(*span)])
        if not isinstance(node.meta["val"], Tensor) or not shape(node) or not _spans(node, span):
            return {(Atom("other", node, span),): ones}
        leaf = self._leaf(node, span, time)
        if leaf.node is not node:
            return self.of(leaf.node, span, leaf.time)
        is_leaf = node in self._loop.initial or node in self._loop.reads
        result = None if is_leaf else self._operation(node, span, time)
        return {(leaf,): ones} if result is None else result

    def _leaf(self, node: fx.Node, span: Span, time: Time | None) -> Atom:
        if node in self._loop.reads:
            first, *_, last = map(read, self._loop.family(node))
            assert first and last
            if first.axis == len(shape(node)):  # time is the last axis, so there are no features to look into
                return Atom("input", node, span)
            return Atom(
                "input", first.source, span, Time(first.axis - len(shape(node)) - 1, first.step, last.step)
            )
        kind = "state" if node in self._loop.initial else "other" if node in self._body else "input"
        return Atom(kind, node, span, time)

    def _row(self, node: Any) -> Tensor | None:
        """A constant that is the same for every row of the batch."""
        if not isinstance(node, fx.Node):
            return torch.tensor([node], dtype=torch.float64)
        if node.target in (aten.ones_like.default, aten.ones.default, aten.new_ones.default):
            return torch.ones(1, dtype=torch.float64)
        if node in self._body or node in self._loop.reads or node in self._loop.initial:
            return None
        value = self._graph.constant(node.args[0] if node.target is aten.expand.default else node)
        return None if value is None or value.shape[:-1].numel() > 1 else value.double().flatten()

    def _operation(self, node: Any, span: Span, time: Time | None) -> Polynomial | None:
        kind, in_step = getattr(node.target, "overloadpacket", None), node in self._body
        if kind is aten.linear:
            return self._linear(node, span, time)
        if kind in (aten.slice, aten.select, aten.permute, aten.transpose):
            return self._view(node, span, time)
        given = [x for x in node.args if isinstance(x, fx.Node) and self._row(x) is None]
        if not in_step and not all(
            isinstance(x.meta["val"], Tensor) and same_shape(shape(x), shape(node)) for x in given
        ):
            return None
        if kind in (aten.add, aten.sub, aten.rsub):
            a, b = (self.of(x, span, time) for x in node.args[:2])
            alpha = arguments(node)["alpha"]
            return (
                plus(b, a, -alpha) if kind is aten.rsub else plus(a, b, alpha if kind is aten.add else -alpha)
            )
        if kind is aten.neg:
            return plus({}, self.of(node.args[0], span, time), -1.0)
        if kind is aten.div and not node.kwargs and (row := self._row(node.args[1])) is not None:
            return plus(
                {}, self.of(node.args[0], span, time), 1 / (row if len(row) == 1 else row[slice(*span)])
            )
        if kind is aten.mul and (in_step or (len(given) == 1 and node.args[0] is not node.args[1])):
            return self._times(node, span, *(self.of(x, span, time) for x in node.args))
        return self._nonlinear(node, kind, span) if in_step else None

    def _nonlinear(self, node: Any, kind: Any, span: Span) -> Polynomial | None:
        ones = torch.ones(span[1] - span[0], dtype=torch.float64)
        if kind in _FUNCTIONS:
            return {(Atom(_FUNCTIONS[kind], node, span, inner=self.of(node.args[0], span)),): ones}
        if kind is aten.lerp:
            start, end, weight = (self.of(x, span) for x in node.args)
            return plus(start, self._times(node, span, weight, plus(end, start, -1.0)))
        if kind is aten.addcmul:
            start, a, b = (self.of(x, span) for x in node.args)
            return plus(start, self._times(node, span, a, b), node.kwargs.get("value", 1))
        if kind is aten.reciprocal:  # 1 / (1 + exp(-x))
            inner = self.of(node.args[0], span)
            for power in (term[0] for term in inner if len(term) == 1 and term[0].kind == "exp"):
                if equals(inner, {(): 1, (power,): 1}):
                    return {(Atom("sigmoid", node, span, inner=plus({}, power.inner, -1.0)),): ones}
        return None

    def _times(self, node: fx.Node, span: Span, a: Polynomial, b: Polynomial) -> Polynomial:
        for constant, other in ((a, b), (b, a)):
            if set(constant) <= {()}:
                return plus({}, other, constant.get((), 0.0))
        a, b = (self._elementwise(node, span, side, kind) for side, kind in ((a, "left"), (b, "right")))
        total: Polynomial = {}
        for term, coefficient in a.items():
            total = plus(total, {product(*term, *other): c for other, c in b.items()}, coefficient)
        return total

    @staticmethod
    def _elementwise(node: fx.Node, span: Span, side: Polynomial, kind: str) -> Polynomial:
        """A product cannot be spread over a matrix, so an operand with one becomes an atom."""
        if len(side) <= 4 and all(c.ndim == 1 for c in side.values()):
            return side
        return {(Atom(kind, node, span, inner=side),): torch.ones(span[1] - span[0], dtype=torch.float64)}

    def _view(self, node: Any, span: Span, time: Time | None) -> Polynomial | None:
        x, named, rank = node.args[0], arguments(node), len(shape(node))
        if node.target is aten.slice.Tensor:
            start = named["start"] or 0
            if named["dim"] % rank != rank - 1 or named["step"] != 1 or not isinstance(start, int):
                return None
            start = start % shape(x)[-1] if isinstance(shape(x)[-1], int) else None
            return None if start is None else self.of(x, (span[0] + start, span[1] + start), time)
        if node.target is aten.select.int:  # gates.view(batch, 4, hidden)[:, k]
            is_split = x.target is aten.reshape.default and same_shape(
                shape(x.args[0])[:-1], shape(node)[:-1]
            )
            if not is_split or named["dim"] != rank - 1 or not isinstance(named["index"], int):
                return None
            start = named["index"] * shape(node)[-1]
            return self.of(x.args[0], (span[0] + start, span[1] + start), time)
        if time is None:
            return None
        order = axis_order(node)
        source = order.pop(time.axis)
        return (
            self.of(x, span, time._replace(axis=source - rank))
            if order == sorted(order) and source < rank - 1
            else None
        )

    def _linear(self, node: Any, span: Span, time: Time | None) -> Polynomial | None:
        x, weight, bias = node.args
        weight = self._graph.constant(weight)
        if weight is None or weight.ndim != 2:
            return None
        total = {} if bias is None else self.of(bias, span) if self._row(bias) is not None else None
        if total is None:
            return None
        for part, columns in self._parts(x):
            block = weight[slice(*span), columns].double()
            if part not in self._body:
                total = plus(total, {(self._leaf(part, whole(part), time),): block})
                continue
            for term, coefficient in self.of(part, whole(part)).items():
                if coefficient.ndim == 2:
                    return None
                total = plus(total, {term: block * coefficient if term else block @ coefficient})
        return total

    def _parts(self, x: Any, start: int = 0) -> Iterator[tuple[fx.Node, slice]]:
        """A linear layer's input, taken apart if the step concatenates it."""
        if x in self._body and (parts := concatenated(x)) != [x]:
            for part in parts:
                yield from self._parts(part, start)
                start += shape(part)[-1]
        else:
            yield x, slice(start, start + shape(x)[-1])


def _spans(node: fx.Node, span: Span) -> bool:
    """False for a value that is broadcast along the features, such as a mask."""
    width = shape(node)[-1]
    return isinstance(width, int) and span[1] <= width


def equals(polynomial: Polynomial, expected: dict[tuple[Atom, ...], int]) -> bool:
    expected = {product(*term): value for term, value in expected.items()}
    return polynomial.keys() == expected.keys() and all(
        c.ndim == 1 and bool((c == expected[term]).all()) for term, c in polynomial.items()
    )
