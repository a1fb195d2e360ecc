"""Prove which positions of a padded batch can reach an output.

Suppose that the per-token layers give wrong values at some positions. Those are followed forward through the
graph, until a mask or a slice stops them. Each such place then names the positions that it does read.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import onnx_ir as ir
import sympy

from nnexport.export.editing import array, attribute, operand, rank, source, subgraphs
from nnexport.graph import positions
from nnexport.graph.layers import TokenOrder
from nnexport.graph.positions import Formula, dependents

_POINTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Sqrt", "Reciprocal", "Exp", "Erf", "Min", "Max"),
    *("Relu", "LeakyRelu", "Gelu", "Elu", "Selu", "Mish", "Softplus", "Sigmoid", "Tanh", "HardSigmoid"),
    *("HardSwish", "Clip", "Cast", "Identity", "Where", "Greater", "Less", "Sin", "Cos"),
}
_RESHAPES = {"Reshape", "Squeeze", "Unsqueeze", "Flatten"}
_REDUCTIONS = {"ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2"}
_STARTS = ("Linear", "LayerNormalization")
_MAKE_MASKS = {"Cast", "Not", "Equal", "Greater", "Less", "Sub", "And", "Or", "Expand", "Slice", "Transpose"}
_FIRST_PRIME = 100_000  # stands for a dynamic size, which then divides no fixed one


class _Leak(Exception):
    """Wrong values get past the node in hand."""


class Stride(NamedTuple):
    """Where the batch or the positions lie in a tensor: along `axis`, in steps of `step` elements."""

    axis: int
    step: int = 1


@dataclass(frozen=True)
class Spoiled:
    """At a position that was left out, a value is `wrong` along some places, or a softmax made it `zero`."""

    batch: Stride
    wrong: frozenset[Stride]
    zero: frozenset[Stride] = frozenset()


class Slicing(NamedTuple):
    """A Slice or Gather that reads some positions."""

    node: ir.Node


class Cutoff(NamedTuple):
    """A mask that lets a position pass where it is not zero, or if `inverted`, where it is."""

    mask: ir.Value
    inverted: bool
    rank: int
    batch: Stride
    positions: int


class MaskStep(NamedTuple):
    """What a mask does to scores: add `value` or, where `condition` is `when`, put it in their place."""

    value: ir.Value | float
    condition: ir.Value | None = None
    when: bool = True


class MaskedSoftmax(NamedTuple):
    """A masked softmax along the axis `keys`. `queries` is set if some of its rows may be left out."""

    terms: tuple[MaskStep, ...]
    rank: int
    batch: Stride
    keys: int
    queries: int | None


@dataclass
class Proof:
    """Unless there is a `leak`, the `packed` nodes need to run only at the positions that `readers` read."""

    graph: ir.Graph
    batch: int | ir.SymbolicDim
    length: int | ir.SymbolicDim
    packed: list[ir.Node] = field(default_factory=list)
    readers: list[Slicing | Cutoff | MaskedSoftmax] = field(default_factory=list)
    spoiled: dict[ir.Value, Spoiled] = field(default_factory=dict)
    orders: dict[ir.Value, TokenOrder] = field(default_factory=dict)  # of what `packed` nodes read and make
    leak: ir.Node | ir.Value | None = None  # what mixes padded positions in, or the output that holds them

    def __post_init__(self) -> None:
        self._primes: dict[str, int] = {}
        self._evaluated = cache(self._evaluate)
        self._rows, self._positions = self._number(self.batch), self._number(self.length)
        starts = [y for node in self.graph if self._starting_order(node) for y in node.outputs]
        # All else is known before the first per-token layer.
        self._late = dependents(starts, ((_reads(node), node.outputs) for node in self.graph))
        self._masks = {node: self._mask_of(node) for node in self.graph if node.op_type == "Softmax"}
        self._masking = {step for steps in self._masks.values() for step, _ in steps}
        self._made: set[ir.Value] = set()
        for node in self.graph:
            try:
                if self._pack(node) or not any(x in self.spoiled for x in _reads(node)):
                    continue
                found = self._follow(node)
            except _Leak:
                self.leak = node
                return
            if found and (found.wrong or found.zero):
                self.spoiled.update(dict.fromkeys(node.outputs, found))
        self.leak = next(filter(self.is_wrong, self.graph.outputs), None)

    @property
    def met_padding(self) -> bool:
        """Whether some mask comes from the inputs' values. A causal one follows from their sizes alone."""
        values = ((node.inputs, node.outputs) for node in self.graph if node.op_type != "Shape")
        given = dependents(self.graph.inputs, values)
        steps = (step for x in self.readers if isinstance(x, MaskedSoftmax) for step in x.terms)
        masks = [x.mask for x in self.readers if isinstance(x, Cutoff)]
        return not given.isdisjoint([*masks, *(x for step in steps for x in (step.value, step.condition))])

    def is_wrong(self, value: ir.Value | None) -> bool:
        return value in self.spoiled and bool(self.spoiled[value].wrong)

    def _number(self, size: int | ir.SymbolicDim) -> int:
        """-1 if it is unknown."""
        return size if isinstance(size, int) else self._evaluated(size.value or "-1")

    def _evaluate(self, size: str) -> int:
        def prime(name: re.Match[str]) -> str:
            last = max(self._primes.values(), default=_FIRST_PRIME)
            return str(self._primes.setdefault(name[0], int(sympy.nextprime(last))))

        found = sympy.sympify(re.sub(r"[^\W\d]\w*\b(?!\()", prime, size))
        return int(found) if found.is_Integer else -1

    def _sizes(self, value: ir.Value | None) -> list[int]:
        return [] if value is None or value.shape is None else [self._number(size) for size in value.shape]

    # The per-token layers

    def _layouts(self, value: ir.Value) -> Iterator[tuple[TokenOrder, Spoiled]]:
        """The ways in which `value` can be a list of tokens, each with a fixed number of features."""
        *leading, _ = self._sizes(value) or [0]
        if value.shape is None or not leading or not isinstance(value.shape[-1], int):
            return
        rows, length = self._rows, self._positions
        if leading == [rows, length]:
            yield "batch_first", Spoiled(Stride(0), frozenset({Stride(1)}))
        if leading == [length, rows]:
            yield "time_first", Spoiled(Stride(1), frozenset({Stride(0)}))
        if leading == [rows * length]:
            yield "batch_first", Spoiled(Stride(0, length), frozenset({Stride(0)}))
            yield "time_first", Spoiled(Stride(0), frozenset({Stride(0, rows)}))

    def _starting_order(self, node: ir.Node) -> bool:
        return node.op_type in _STARTS and rank(source(node)) == 3 and any(self._layouts(source(node)))

    def _pack(self, node: ir.Node) -> bool:
        """Take in a node that treats each token alone, if it is costly or its input is packed already."""
        if not (node.op_type in _STARTS or self._made.intersection(node.inputs)):
            return False
        if node.op_type in (*_RESHAPES, "Transpose"):
            return self._pack_view(node)
        if not self._is_per_token(node) or self._gate(node) or node in self._masking:  # masks act on padding
            return False
        tokens = [x for x in node.inputs if x is not None and any(self._layouts(x))]
        tokens = (
            tokens if node.op_type in (*_POINTWISE, "Concat") else [x for x in tokens if x is source(node)]
        )
        others = [x for x in node.inputs if x is not None and x not in tokens]
        if node.op_type in _POINTWISE and any(
            x.shape is None or math.prod(self._sizes(x)[:-1]) != 1 for x in others
        ):
            return False
        states = {self.spoiled[x] for x in tokens if x in self.spoiled}
        if not tokens or self._late.intersection(others) or not (states or self._starting_order(node)):
            return False
        for order, state in self._layouts(tokens[0]):
            if states <= {state} and all(
                (order, state) in self._layouts(x) for x in (*tokens, *node.outputs)
            ):
                self.orders.update(dict.fromkeys(tokens, order))
                return self._take(node, order, state)
        return False

    def _pack_view(self, node: ir.Node) -> bool:
        x, y = source(node), node.outputs[0]
        if x not in self._made or self._sizes(x)[-1:] != self._sizes(y)[-1:]:
            return False
        found = self._follow(node) if any(self._layouts(y)) else None
        return any(self._take(node, order, state) for order, state in self._layouts(y) if state == found)

    def _take(self, node: ir.Node, order: TokenOrder, state: Spoiled) -> bool:
        self.packed.append(node)
        self._made.update(node.outputs)
        self.orders.update(dict.fromkeys(node.outputs, order))
        self.spoiled.update(dict.fromkeys(node.outputs, state))
        return True

    def _is_per_token(self, node: ir.Node) -> bool:
        if node.op_type in _POINTWISE:
            return True
        return _worked_axes(node) == [(rank(source(node)) or 0) - 1] and node.op_type != "Gather"

    # Everything else

    def _follow(self, node: ir.Node) -> Spoiled | None:
        """What becomes of the wrong values that `node` reads."""
        if node.op_type in ("Shape", "Size"):
            return None
        if node.op_type == "Attention":
            return self._attention(node)
        if gate := self._gate(node):
            self.readers.append(gate)
            return None
        if node.op_type == "Softmax" and (masked := self._softmax(node)):
            return masked
        x = operand(node, 0)
        alone = x in self.spoiled and not any(map(self.is_wrong, node.inputs[1:]))
        if alone and node.op_type in _RESHAPES:
            return self._reshaped(node, self.spoiled[source(node)])
        if alone and node.op_type in ("Slice", "Gather") and len(axes := _worked_axes(node) or []) == 1:
            state, place = self.spoiled[source(node)], Stride(axes[0])
            if place in state.wrong and self._sizes(x)[place.axis] == self._positions:
                if self._late.intersection(node.inputs[1:]):
                    raise _Leak
                self.readers.append(Slicing(node))
                return _moved(node, {source(node): Spoiled(state.batch, state.wrong - {place})})
        return _moved(node, self.spoiled)

    def _reshaped(self, node: ir.Node, state: Spoiled) -> Spoiled:
        """A reshape keeps the distance in memory between one position and the next."""
        before, after = self._sizes(source(node)), self._sizes(node.outputs[0])

        def moved(place: Stride, size: int) -> Stride:
            distance = place.step * math.prod(before[place.axis + 1 :])
            for axis in range(len(after)) if -1 not in (*before, *after) else ():
                inner = math.prod(after[axis + 1 :])
                if inner and distance % inner == 0 and inner * after[axis] % (distance * size) == 0:
                    return Stride(axis, distance // inner)
            raise _Leak

        wrong, zero = (frozenset(moved(x, self._positions) for x in y) for y in (state.wrong, state.zero))
        return Spoiled(moved(state.batch, self._rows), wrong, zero)

    def _attention(self, node: ir.Node) -> Spoiled | None:
        query, key, value = (source(node, n) for n in range(3))
        usual, mask = Spoiled(Stride(0), frozenset({Stride(2)})), operand(node, 3)
        wrong = [x for x in (query, key, value) if self.is_wrong(x)]
        if mask in self._late or any(rank(x) != 4 or self.spoiled[x] != usual for x in wrong):
            raise _Leak
        if key in wrong or value in wrong:
            if mask is None:
                raise _Leak
            term = MaskStep(-math.inf, mask, when=False) if mask.dtype == ir.DataType.BOOL else MaskStep(mask)
            self.readers.append(MaskedSoftmax((term,), 4, Stride(0), 3, 2 if query in wrong else None))
        return usual if query in wrong else None

    def _mask_of(self, softmax: ir.Node) -> list[tuple[ir.Node, MaskStep]]:
        """The nodes that put a mask on its scores, the last one first."""
        steps: list[tuple[ir.Node, MaskStep]] = []
        node = source(softmax).producer()
        while node is not None and sum(x in self._late for x in node.inputs) == 1:
            late = next(n for n, x in enumerate(node.inputs) if x in self._late)
            if node.op_type == "Add":
                steps.append((node, MaskStep(source(node, 1 - late))))
            elif node.op_type == "Where" and late:
                steps.append((node, MaskStep(source(node, 3 - late), source(node), when=late == 2)))
            elif steps or late or node.op_type not in ("Reshape", "Cast"):
                break
            node = source(node, late).producer()
        return steps

    def _softmax(self, node: ir.Node) -> Spoiled | None:
        steps, state = self._masks[node], self.spoiled[source(node)]
        if not steps or (scores := steps[0][0].outputs[0]) not in self.spoiled:
            return None
        own, sizes, (axis,) = self.spoiled[scores], self._sizes(scores), _worked_axes(node) or [-1]
        keys = axis + len(sizes) - len(self._sizes(source(node)))
        is_same_axis = scores is source(node) or keys == len(sizes) - 1
        if not is_same_axis or Stride(keys) not in own.wrong or Stride(axis) not in state.wrong:
            return None
        queries = [place.axis for place in own.wrong - {Stride(keys)}]
        is_plain = all(sizes[n] == self._positions for n in (keys, *queries)) and self._leads(own, sizes)
        if not is_plain or len(queries) > 1 or self._sizes(source(node))[axis] != self._positions:
            raise _Leak
        terms = tuple(term for _, term in reversed(steps))
        self.readers.append(MaskedSoftmax(terms, len(sizes), own.batch, keys, next(iter(queries), None)))
        return Spoiled(state.batch, state.wrong - {Stride(axis)}, frozenset({Stride(axis)}))

    def _leads(self, state: Spoiled, sizes: Sequence[int]) -> bool:
        """Whether the batch is the outermost part of its axis, which it shares with nothing dynamic."""
        return sizes[state.batch.axis] == self._rows * state.batch.step and state.batch.step < _FIRST_PRIME

    def _gate(self, node: ir.Node) -> Cutoff | None:
        """x * mask, or where(mask, x, fill)."""
        late = [n for n, x in enumerate(node.inputs) if x in self._late]
        if node.op_type not in ("Mul", "Where") or len(late) != 1 or node in self._masking:
            return None
        x, mask = source(node, late[0]), source(node, 1 - late[0] if node.op_type == "Mul" else 0)
        sizes = self._sizes(node.outputs[0])
        if mask is x or not self.is_wrong(x) or rank(x) != len(sizes) or not _is_mask(mask):
            return None
        state, own = self.spoiled[x], ([1] * len(sizes) + self._sizes(mask))[-len(sizes) :]
        place, *others = state.wrong
        if others or own[place.axis] != self._positions or not self._leads(state, sizes):
            return None
        return Cutoff(mask, late == [2], len(sizes), state.batch, place.axis)


def _reads(node: ir.Node) -> Iterator[ir.Value | None]:
    """Its inputs, and what its subgraphs read."""
    yield from node.inputs
    for body in subgraphs(node):
        yield from (x for inner in body for x in _reads(inner))
        yield from body.outputs


def _is_mask(value: ir.Value) -> bool:
    """Whether it is one of the model's inputs, but for its shape, its type or a comparison."""
    node = value.producer()
    if node is None:
        return value.is_graph_input()
    return node.op_type in _MAKE_MASKS | _RESHAPES and any(x is not None and _is_mask(x) for x in node.inputs)


def _worked_axes(node: ir.Node) -> list[int] | None:
    """The axes of its first input that an operation mixes or cuts; None for other kinds of operation."""
    count = rank(source(node)) if node.inputs and node.inputs[0] is not None else None
    if not count:
        return None
    if node.op_type in ("Softmax", "LogSoftmax", "Concat", "Split", "Gather"):
        return [attribute(node, "axis", -1 if "Softmax" in node.op_type else 0) % count]
    if node.op_type in _STARTS:
        return list(range(attribute(node, "axis", -1) % count, count))
    if node.op_type in (*_REDUCTIONS, "Slice"):
        axes = array(operand(node, 3 if node.op_type == "Slice" else 1))
        return None if axes is None or not axes.size else sorted(int(axis) % count for axis in axes.ravel())
    return None


def _formula(node: ir.Node) -> Formula | None:
    ranks = [0 if x is None else rank(x) for x in (*node.inputs, node.outputs[0])]
    *inputs, output = (n or 0 for n in ranks)
    if None in ranks:
        return None
    if node.op_type in (*_POINTWISE, "Expand"):
        return positions.pointwise(inputs, output)
    if node.op_type == "Transpose":
        return positions.permuted(attribute(node, "perm"))
    if node.op_type == "MatMul" and min(inputs) > 1:
        return positions.product(*inputs)
    if node.op_type == "Einsum" and re.fullmatch(r"[a-zA-Z, ]+->[a-zA-Z ]*", attribute(node, "equation")):
        left, right = attribute(node, "equation").replace(" ", "").split("->")
        return Formula(left.split(","), right)
    if worked := _worked_axes(node):
        return positions.along(worked, inputs[0], output, len(inputs) if node.op_type == "Concat" else 1)
    return None


def _moved(node: ir.Node, spoiled: dict[ir.Value, Spoiled]) -> Spoiled | None:
    """A product with a softmax's zeros ends what is wrong along their axis."""
    inputs, output = formula = _formula(node) or Formula([], [])
    named = [(spoiled[x], labels) for x, labels in zip(node.inputs, inputs, strict=False) if x in spoiled]
    if any(x in spoiled and spoiled[x].wrong for x in list(_reads(node))[len(inputs) :]):
        raise _Leak
    batch = {(labels[state.batch.axis], state.batch.step) for state, labels in named}
    wrong = {(labels[axis], step) for state, labels in named for axis, step in state.wrong}
    zero = {(labels[axis], step) for state, labels in named for axis, step in state.zero}
    if node.op_type in ("Mul", "MatMul", "Einsum"):
        wrong, zero = wrong - zero, set()
    elif node.op_type not in ("Transpose", "Cast", "Identity"):
        zero = set()
    if not wrong and not zero:
        return None
    if len(batch) > 1 or any(formula.destination(label) is None for label, _ in (*batch, *wrong, *zero)):
        raise _Leak
    (place,), *others = ([Stride(output.index(x), step) for x, step in each] for each in (batch, wrong, zero))
    return Spoiled(place, *map(frozenset, others))
