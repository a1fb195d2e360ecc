"""Notice the calls that OpenVINO computes wrongly without failing.

It stores integers in 32 bits, computes some in float32, saturates where ONNX wraps, divides by zero, and
reads zeros outside a table. Each such node gets a limit on its operands. A limit that the graph alone does
not settle is checked in every call: on the inputs, or on inner values that become further outputs.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import inf, isnan
from operator import add, mul, sub
from typing import Any, NamedTuple

import numpy as np

from nnexport.runtimes.checks import is_ordinary
from nnexport.runtimes.contract import Unreliable

Port = Any  # an output of one of OpenVINO's nodes

_EXACT = 2**24  # float32 holds every integer up to here
_LONGEST_TOTAL = 1 << 14
_RESHAPES = {"Reshape", "Squeeze", "Unsqueeze", "Transpose", "Broadcast", "Tile", "Identity"}
_PICKS = {"Gather", "GatherElements", "GatherND", "Slice", "StridedSlice", "Split", "VariadicSplit"}
_JOINS = {"Concat": slice(None), "Select": slice(1, None), "Pad": slice(0, None, 3)}  # with their data
_COUNTS = {"ShapeOf", "NonZero", "NonMaxSuppression", "MaxPool"}
_DIVISIONS = {"Divide", "Mod", "FloorMod"}
_BODIED = {"Loop", "TensorIterator", "If"}
_CORNERS: dict[str, Callable[..., float]] = {"Add": add, "Subtract": sub, "Multiply": mul}
_CORNERS |= {"Minimum": min, "Maximum": max}
_GROWING = {"Power", "BitwiseLeftShift", "MatMul", "ReduceProd"}
_UNDEFINED_SOMEWHERE = {"Log", "Sqrt", "Power", "Divide", "Exp", "Asin", "Acos", "Acosh", "Atanh"}
_ORDERINGS = {"Less", "LessEqual", "Greater", "GreaterEqual"}
# These hand NaN on, or test for it, as IEEE 754 says. A ReLU, a maximum or a sigmoid may make a number of it.
_KEEPS_NAN = _RESHAPES | _PICKS | {*_JOINS, "ShapeOf", "Convert", "Equal", "IsNaN", "IsInf", "IsFinite"}
_KEEPS_NAN |= {"Add", "Subtract", "Multiply", "Divide", "Negative", "Abs", "Sqrt", "ReduceSum", "ReduceMean"}
_LAYERS = {"MatMul", "Convolution", "GroupConvolution", "FakeQuantize"}
_LAYERS |= {"LSTMSequence", "GRUSequence", "RNNSequence"}


class Interval(NamedTuple):
    """The least and the greatest value of a tensor."""

    low: float
    high: float
    values: Any = None  # the tensor, if it is known

    @classmethod
    def of(cls, x: np.ndarray) -> "Interval":
        if x.size == 1:
            return cls(x.item(), x.item(), x)
        return cls(x.item(x.argmin()), x.item(x.argmax()), x) if x.size else cls(0, 0, x)  # quicker than min

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)


_UNKNOWN = Interval(-inf, inf)
_COUNT = Interval(0, _EXACT + 1)  # a size or a position


@dataclass(frozen=True)
class Limit:
    operands: list[Port]
    holds: Callable[..., bool]  # given the span of each operand
    cause: str
    is_error: bool = False  # in ONNX Runtime too


class CallLimits:
    """Adds the inner values that it needs to the outputs of `model`."""

    def __init__(self, model: Any, ops: Any) -> None:
        inputs = [parameter.output(0) for parameter in model.get_parameters()]
        graph = _Graph(model, ops, dict.fromkeys(inputs, _UNKNOWN))
        limits = [limit for x in inputs for limit in _input_limits(x)] + list(graph.limits())
        limits = [replace(limit, operands=list(map(_unmoved, limit.operands))) for limit in limits]
        read = dict.fromkeys(x for limit in limits for x in limit.operands)
        constants = [x for x in read if _kind(x) == "Constant"]
        self._read = [index for index, x in enumerate(inputs) if x in read]
        self._constants = [Interval.of(x.get_node().get_data()) for x in constants]
        ports = [*constants, *(inputs[index] for index in self._read)]
        inner = [x for x in read if x not in ports]
        model.add_results([ops.result(x) for x in inner])
        places = {x: place for place, x in enumerate([*ports, *inner])}
        placed = [(limit, [places[x] for x in limit.operands]) for limit in limits]
        self._before = [(limit, at) for limit, at in placed if max(at, default=-1) < len(ports)]
        self._after = [(limit, at) for limit, at in placed if max(at, default=-1) >= len(ports)]

    def check_inputs(self, arrays: Sequence[np.ndarray]) -> list[Interval]:
        spans = self._constants + [Interval.of(arrays[index]) for index in self._read]
        _check(self._before, spans)
        return spans

    def check_inner(self, spans: list[Interval], arrays: Sequence[np.ndarray]) -> None:
        _check(self._after, spans + [Interval.of(x) for x in arrays])


def _check(limits: list[tuple[Limit, list[int]]], spans: list[Interval]) -> None:
    """In the order of the graph, so the operands of the first limit that is broken are still right."""
    for limit, places in limits:
        if not limit.holds(*[spans[place] for place in places]):
            raise (IndexError if limit.is_error else Unreliable)(limit.cause)


class _Graph:
    """What is known of a model's values before any call. A loop's or a branch's body is a model too."""

    def __init__(self, model: Any, ops: Any, inputs: dict[Port, Interval]) -> None:
        self._model, self._ops, self._spans = model, ops, dict(inputs)
        self._constants: set[Port] = set()
        self._sizes: set[Port] = set()  # computed from shapes alone
        self._counted: set[Port] = set()  # those, and tensors of positions: no input's values take part
        self._selected: set[Port] = set()  # from the places or ranks of flags, which pack and unpack rows
        self._free = {x for x, span in inputs.items() if span is _UNKNOWN and _is_integer(x)}
        self._layered: set[Port] = set()  # behind a layer
        self._undefined: set[Port] = set()  # before any layer, and NaN for some finite inputs
        self._shapes: dict[Port, Port] = {}

    def limits(self) -> Iterator[Limit]:
        for node in self._model.get_ordered_ops():
            kind, operands, results = node.get_type_name(), node.input_values(), node.outputs()
            if kind in ("Parameter", "Result"):
                continue
            varying = [x for x in operands if x not in self._constants]
            if not varying:
                self._constants.update(results)
                continue
            if kind == "ShapeOf" or (self._sizes.issuperset(varying) and kind not in ("Range", "Broadcast")):
                self._sizes.update(results)
            if kind == "ShapeOf" or self._counted.issuperset(varying):
                self._counted.update(results)
            positions = [x for x in varying if x not in self._counted]
            is_rank = kind == "CumSum" and self._span(operands[0])[:2] == (0, 1)
            if kind == "NonZero" or is_rank or (positions and self._selected.issuperset(positions)):
                self._selected.update(results)
            self._spans.update((y, self._result(kind, operands, y)) for y in results)
            self._free.update(y for y in results if self._is_free(kind, operands, y))
            for limit in (*self._integer_limits(kind, node), *self._float_limits(kind, node, varying)):
                if not limit.holds(*map(self._span, limit.operands)):
                    yield limit
            if kind in _BODIED:
                yield from self._body_limits(kind, node)

    def _span(self, x: Port) -> Interval:
        if x not in self._spans and _kind(x) == "Constant" and (_is_integer(x) or _is_scalar_float(x)):
            self._spans[x] = Interval.of(x.get_node().get_data())
        return (
            Interval(0, 1)
            if x.get_element_type().get_type_name() == "boolean"
            else self._spans.get(x, _UNKNOWN)
        )

    def _is_free(self, kind: str, operands: list[Port], y: Port) -> bool:
        """Whether `y` can be any integer. The others count or index elements, and so stay small."""
        if not _is_integer(y) or y in self._sizes or _is_position(kind, y):
            return False
        if _kind(operands[0]) == "FakeQuantize":
            return False
        if np.iinfo(y.get_element_type().to_dtype()).bits < 32 and kind not in _RESHAPES | _PICKS:
            return True
        if kind in _GROWING:
            return True
        if kind == "Convert" and operands[0].get_element_type().is_real():
            return y not in self._counted and self._span(y).magnitude > 1
        if kind == "Multiply" and not any(x in self._sizes or x in self._constants for x in operands):
            return True
        data = operands[:1] if kind in _RESHAPES | _PICKS else operands
        is_large = any(self._span(x).magnitude ** 2 > _EXACT for x in data if _kind(x) == "Constant")
        return is_large or bool(self._free.intersection(data))

    def _result(self, kind: str, operands: list[Port], y: Port) -> Interval:
        if _is_position(kind, y):
            return _COUNT
        if kind in _JOINS or kind in _RESHAPES | _PICKS | {"Convert", "ReduceMax", "ReduceMin"}:
            spans = [self._span(x) for x in operands[_JOINS.get(kind, slice(1))]]
            return Interval(min(x.low for x in spans), max(x.high for x in spans))
        return _corners(kind, *map(self._span, operands)) if kind in _CORNERS else _UNKNOWN

    def _integer_limits(self, kind: str, node: Any) -> Iterator[Limit]:
        operands, y = node.input_values(), node.output(0)
        what = f"the {kind} at {node.get_friendly_name()!r}"
        inexact = f"OpenVINO cannot compute {what} exactly on integers of this size, as it uses float32."
        if kind in _DIVISIONS and _is_integer(y):
            yield Limit(operands[1:], _is_nonzero, f"OpenVINO would divide by zero in {what}.")
            yield from (Limit([x], _is_exact, inexact) for x in operands)  # a size may be large, too
            return
        if kind == "Gather" and y not in self._sizes:
            yield from self._lookup_limits(*operands)
        if kind in _BODIED or kind in _COUNTS or self._free.isdisjoint([*operands, y]):
            return
        if kind == "Convert":
            if y in self._free:
                fits = partial(_within, *_type_range(y))
                if _is_integer(operands[0]) and fits(Interval(*_type_range(operands[0]))):
                    return
                yield Limit(operands, fits, f"A value does not fit OpenVINO's integers in {what}.")
        elif kind in _JOINS or kind in _RESHAPES | _PICKS:
            stored = (x for x in operands[_JOINS.get(kind, slice(1))] if _kind(x) == "Constant")
            if _is_integer(y) and not all(_within(*_type_range(y), self._span(x)) for x in stored):
                yield Limit([y], _is_exact, inexact)  # OpenVINO has clamped that constant to 32 bits
        elif kind in _ORDERINGS | {"Minimum", "Maximum", "Clamp"} and _is_integer(operands[0]):
            compared = (x for x in (*operands, y) if _kind(x) != "Constant" or not _is_far(self._span(x)))
            yield from (Limit([x], _is_exact, inexact) for x in compared)
        elif _is_integer(operands[0]):
            yield from self._arithmetic_limits(kind, operands, y, inexact)

    def _arithmetic_limits(self, kind: str, operands: list[Port], y: Port, cause: str) -> Iterator[Limit]:
        yield from (Limit([x], _is_exact, cause) for x in operands if _is_integer(x))
        if not _is_integer(y):
            return
        low, high = _type_range(y)
        fits = partial(_within, max(low, -_EXACT), min(high, _EXACT))
        if kind in _CORNERS:
            yield Limit(operands, lambda a, b: fits(_corners(kind, a, b)), cause)
        elif kind in _GROWING or kind == "ReduceSum":
            yield Limit([*operands[:2], y], lambda a, b, c: fits(_reach(kind, a, b, c)), cause)
        else:
            yield Limit([y], fits, cause)

    def _lookup_limits(self, table: Port, ids: Port, axis: Port) -> Iterator[Limit]:
        """OpenVINO checks the indices of its other gathers and scatters itself."""
        at, shape = axis.get_node().get_data().item(), table.get_partial_shape()
        cause = "an index is out of data bounds"
        if shape.rank.is_static and (length := list(shape)[at]).is_static:
            rows = length.get_length()
            yield Limit([ids], partial(_indexes, rows), f"{cause}, for a table of {rows} rows", True)
        elif ids not in self._selected and not _indexes(1, self._span(ids)):
            operands = [self._shape(table), ids]
            yield Limit(
                operands, lambda s, x: s.values is not None and _indexes(s.values[at], x), cause, True
            )

    def _shape(self, x: Port) -> Port:
        if x not in self._shapes:
            self._shapes[x] = self._ops.shape_of(x).output(0)
        return self._shapes[x]

    def _running_total_limits(self, x: Port, axis: Port) -> Iterator[Limit]:
        """The file keeps a long running total in float64, which OpenVINO takes for float32."""
        cause = f"OpenVINO's cumsum drifts over more than {_LONGEST_TOTAL:,} values, as it adds in float32."
        at, shape = axis.get_node().get_data().item(), x.get_partial_shape()
        if shape.rank.is_dynamic or not 0 <= list(shape)[at].max_length <= _LONGEST_TOTAL:
            yield Limit(
                [self._shape(x)], lambda s: s.values is not None and s.values[at] <= _LONGEST_TOTAL, cause
            )

    def _float_limits(self, kind: str, node: Any, varying: list[Port]) -> Iterator[Limit]:
        """A logarithm or a quotient of finite inputs can be NaN, which a later step may then hide."""
        results = node.outputs()
        if kind == "CumSum" and results[0].get_element_type().get_type_name() == "f64":
            yield from self._running_total_limits(*node.input_values())
        for x in self._undefined.intersection(varying):
            cause = "The model makes NaN or infinity of these inputs, which OpenVINO could hide."
            if kind in _LAYERS:
                yield Limit([x], lambda span: span.values is not None and is_ordinary(span.values), cause)
            elif kind not in _KEEPS_NAN and not _tells_infinities_apart(node, x):
                yield Limit([x], lambda span: span.values is not None and not isnan(span.low), cause)
        if kind in _LAYERS or self._layered.intersection(varying):
            self._layered.update(results)
        elif results[0].get_element_type().is_real() and results[0] not in self._counted:
            is_partial = kind in _UNDEFINED_SOMEWHERE and (kind != "Divide" or node.input_value(1) in varying)
            if is_partial or self._undefined.intersection(varying):
                self._undefined.update(results)
            elif kind == "Gather" and node.input_value(0) in self._constants:
                self._layered.update(results)

    def _body_limits(self, kind: str, node: Any) -> Iterator[Limit]:
        """A body's values cannot be outputs. Its limits are checked on the tensors that they come from."""
        for place in [(0,), (1,)] if kind == "If" else [()]:
            body, outer, inputs = node.get_function(*place), {}, {}
            parameters = [parameter.output(0) for parameter in body.get_parameters()]
            for link in node.get_input_descriptions(*place):
                x, source = parameters[link.body_parameter_index], node.input_value(link.input_index)
                if not hasattr(link, "body_value_index"):
                    outer[x], inputs[x] = source, self._span(source)
                elif source not in self._constants | self._sizes:  # a state, and not a counter
                    inputs[x] = _UNKNOWN
            counters = {x: _COUNT for x in parameters if x not in inputs and _is_integer(x)}
            graph = _Graph(body, self._ops, inputs | counters)
            graph._sizes.update(counters, (x for x, source in outer.items() if source in self._sizes))
            graph._counted.update(counters, (x for x, source in outer.items() if source in self._counted))
            graph._free.difference_update(x for x, source in outer.items() if source not in self._free)
            graph._free.update(x for x, source in outer.items() if source in self._free)
            graph._constants.update(x for x, source in outer.items() if source in self._constants)
            graph._layered.update(parameters)
            for limit in graph.limits():
                origins = [_picked_from(x) for x in limit.operands]
                if all(x in outer or _kind(x) == "Constant" for x in origins):
                    yield Limit([outer.get(x, x) for x in origins], limit.holds, f"In a loop: {limit.cause}")
                elif graph._free.intersection(limit.operands):
                    cause = "The model computes integers inside a loop, where OpenVINO's cannot be checked."
                    yield Limit([], lambda: False, cause)


def _input_limits(x: Port) -> Iterator[Limit]:
    if _is_integer(x) and np.iinfo(x.get_element_type().to_dtype()).max > (ends := _type_range(x))[1]:
        cause = f"Input {x.get_any_name()!r} has integers beyond 32 bits, which OpenVINO would cut off."
        yield Limit([x], partial(_within, *ends), cause)


def _kind(x: Port) -> str:
    return x.get_node().get_type_name()


def _is_integer(x: Port) -> bool:
    return x.get_element_type().is_integral_number()


def _is_scalar_float(x: Port) -> bool:
    return x.get_element_type().get_type_name() == "f32" and all(size == 1 for size in x.get_shape())


def _is_position(kind: str, y: Port) -> bool:
    return _is_integer(y) and (kind in _COUNTS or (kind == "TopK" and y.get_index() == 1))


def _type_range(x: Port) -> tuple[int, int]:
    """As OpenVINO stores the type."""
    declared, stored = np.iinfo(x.get_element_type().to_dtype()), np.iinfo(np.int32)
    return max(declared.min, stored.min), min(declared.max, stored.max)


def _unmoved(x: Port) -> Port:
    """An input with the same values is cheaper to look at than a further output."""
    source = x
    while _kind(source) in _RESHAPES:
        source = source.get_node().input_value(0)
    return source if _kind(source) == "Parameter" else x


def _picked_from(x: Port) -> Port:
    while _kind(x) in _RESHAPES | _PICKS:
        x = x.get_node().input_value(0)
    return x


def _tells_infinities_apart(node: Any, x: Port) -> bool:
    """`x > 0 and isinf(x)` is false for NaN, whatever the comparison makes of it."""
    readers = [reader.get_node() for reader in node.output(0).get_target_inputs()]
    return all(
        reader.get_type_name() == "LogicalAnd"
        and any(_kind(y) == "IsInf" and y.get_node().input_value(0) == x for y in reader.input_values())
        for reader in readers
    )


def _within(low: int, high: int, x: Interval) -> bool:
    return low <= x.low and x.high <= high


def _is_exact(x: Interval) -> bool:
    return x.magnitude <= _EXACT


def _is_far(x: Interval) -> bool:
    """No rounding takes such a bound past an exact value. It may be the largest int64."""
    return x.low > _EXACT + 1 or x.high < -_EXACT - 1


def _is_nonzero(x: Interval) -> bool:
    return x.low > 0 or x.high < 0 or (x.values is not None and x.values.all())


def _indexes(rows: int, ids: Interval) -> bool:
    return _within(-rows, rows - 1, ids) or (ids.values is not None and not ids.values.size)


def _corners(kind: str, a: Interval, b: Interval) -> Interval:
    if kind == "Multiply" and inf in (a.magnitude, b.magnitude):
        return _UNKNOWN
    ends = [_CORNERS[kind](x, y) for x, y in product(a[:2], b[:2])]
    return _UNKNOWN if any(end != end for end in ends) else Interval(min(ends), max(ends))


def _reach(kind: str, a: Interval, b: Interval, y: Interval) -> Interval:
    """A bound on the result and on its partial results. `y` gives only its shape: its values may wrap."""
    if a.values is None or y.values is None:
        return _UNKNOWN
    base, terms = np.float64(a.magnitude), a.values.size // max(y.values.size, 1)
    with np.errstate(over="ignore"):
        if kind == "MatMul":
            most = base * b.magnitude * max(a.values.shape[-2:])
        elif kind == "Power":
            most = base**b.high if b.low >= 0 else inf
        elif kind == "BitwiseLeftShift":
            most = base * np.exp2(np.float64(b.high))
        else:
            most = base * terms if kind == "ReduceSum" else base**terms
    return Interval(-most if min(a.low, y.low) < 0 else 0, most)
