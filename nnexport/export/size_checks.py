"""Make an ONNX file fail at the sizes for which it was not captured, or that lie outside --shape-range.

    x -> layers   becomes   x -> Reshape -> layers

ONNX has no assertion. The `Reshape` asks for the shape that `x` has, or for a longer one if a condition is
broken. Its name states the conditions, and runtimes quote the name of a node that fails.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from nnexport.export.editing import Editor, source
from nnexport.graph.conditions import Condition, Operation, Term, requirement
from nnexport.runtimes.refusals import check_name
from nnexport.tensors import Axis, Range, TensorSpec, ranges_by_axis

_KIND, _RANGE = "nnexport.check", "range"  # marks the checks of --shape-range
_INT, _BOOL = ir.DataType.INT64, ir.DataType.BOOL
_ARITHMETIC = {"+": "Add", "*": "Mul", "min": "Min", "max": "Max", "abs": "Abs"}
_COMPARISONS = {"==": "Equal", "<": "Less", "<=": "LessOrEqual", ">": "Greater", ">=": "GreaterOrEqual"}
_LOGIC = {"and": "And", "or": "Or", "not": "Not"}
_IN_FLOAT = {"/": "Div", "**": "Pow", "sqrt": "Sqrt", "float": "Identity"}
_ROUNDING = {"floor": "Floor", "ceil": "Ceil", "round": "Round", "trunc": "Identity"}

_Typed = tuple[ir.Value, ir.DataType]


def with_size_checks(
    model: ir.Model,
    conditions: Sequence[Condition],
    inputs: Sequence[TensorSpec],
    floats: ir.DataType = ir.DataType.DOUBLE,
    ranges: Mapping[str, Range] | None = None,
) -> ir.Model:
    """The last edit before a file is saved, so no clean-up can drop it. Python computes in double.

    The `ranges` of --shape-range get checks of their own, which come first.
    """
    model = _with_checks(model, conditions, inputs, floats, "size")
    return _with_checks(model, range_conditions(ranges or {}, inputs), inputs, floats, _RANGE)


def range_conditions(ranges: Mapping[str, Range], inputs: Sequence[TensorSpec]) -> list[Condition]:
    return [
        Condition(Operation(name, (axis, size)))
        for axis, (least, _, most) in ranges_by_axis(ranges, inputs).items()
        for name, size in ((">=", least), ("<=", most))
        if (name, size) != (">=", 1)
    ]


def without_range_checks(model: ir.Model) -> ir.Model:
    """Edits `model`."""
    for node in model.graph:
        if node.metadata_props.get(_KIND) == _RANGE:
            node.outputs[0].replace_all_uses_with(source(node))
    Editor(model).finish()
    return model


def _with_checks(
    model: ir.Model,
    conditions: Sequence[Condition],
    inputs: Sequence[TensorSpec],
    floats: ir.DataType,
    kind: str,
) -> ir.Model:
    if not conditions:
        return model
    editor = Editor(model.clone())
    graph = editor.model.graph
    editor.anchor = graph[0]
    values = {str(value.name): value for value in graph.inputs}
    axes = dict(axis for condition in conditions for axis in condition.axes)
    readers = {name: list(values[name].uses()) for name in axes}
    terms = _Terms(editor, values, floats)
    holds, *others = (terms.of(condition.term)[0] for condition in conditions)
    for other in others:
        holds = editor.op("And", holds, other)
    excess = editor.op("Where", holds, [0], [1])

    checked = []
    for name, axis in axes.items():
        x = values[name]
        assert x.shape is not None
        size = editor.op("Add", terms.of((name, axis))[0], excess)
        # A zero keeps an axis as it is. ONNX Runtime would replace a Concat of sizes by a constant with -1.
        shape = editor.op("Mul", size, (np.arange(len(x.shape)) == axis).astype(np.int64))
        node = editor.node("Reshape", x, shape)
        node.name = check_name(kind, name, requirement(conditions, inputs))
        node.metadata_props[_KIND] = kind
        node.outputs[0].type, node.outputs[0].shape = x.type, x.shape
        for reader, index in readers[name]:
            reader.replace_input_with(index, node.outputs[0])
        checked.append(node.outputs[0])
    _tie_remaining_outputs(editor, checked, next(iter(axes.values())))
    editor.finish()
    return editor.model


def _tie_remaining_outputs(editor: Editor, checked: Sequence[ir.Value], axis: int) -> None:
    """An output that reads no checked input is picked out by an index that does: a zero."""
    graph, reached = editor.model.graph, set(checked)
    for node in graph:
        if reached.intersection(node.inputs):
            reached.update(node.outputs)
    for position, y in enumerate(graph.outputs):
        if y not in reached:
            end = editor.anchor = ir.node("Identity", [y], name="/end")
            graph.append(end)
            size = editor.op("Squeeze", editor.op("Shape", checked[0], start=axis, end=axis + 1), [0])
            tied = editor.op("Gather", editor.op("Unsqueeze", y, [0]), editor.op("Min", size, np.int64(0)))
            name, y.name = y.name, editor.fresh("t")
            tied.name, tied.type, tied.shape = name, y.type, y.shape
            graph.outputs[position] = tied


class _Terms:
    """Each term as a tensor of one element, with Python's arithmetic."""

    def __init__(self, editor: Editor, inputs: dict[str, ir.Value], floats: ir.DataType) -> None:
        self._editor, self._inputs, self._float = editor, inputs, floats
        self._sizes: dict[Axis, ir.Value] = {}

    def of(self, term: Term) -> _Typed:
        if isinstance(term, Operation):
            return self._operation(term.name, [self.of(operand) for operand in term.operands])
        if isinstance(term, tuple):
            if term not in self._sizes:
                name, axis = term
                self._sizes[term] = self._editor.op("Shape", self._inputs[name], start=axis, end=axis + 1)
            return self._sizes[term], _INT
        dtype = self._float if isinstance(term, float) else _BOOL if isinstance(term, bool) else _INT
        return self._editor.constant(np.array([term], dtype.numpy())), dtype

    def _operation(self, name: str, operands: list[_Typed]) -> _Typed:
        op = self._editor.op
        if name in _LOGIC:
            return op(_LOGIC[name], *(x for x, _ in operands)), _BOOL
        is_float = name in _IN_FLOAT or any(kind == self._float for _, kind in operands)
        dtype = self._float if is_float else _INT
        values = [x if kind == dtype else op("Cast", x, to=dtype) for x, kind in operands]
        if name == "!=":
            return op("Not", op("Equal", *values)), _BOOL
        if name in _COMPARISONS:
            return op(_COMPARISONS[name], *values), _BOOL
        if name in _ROUNDING:
            return op("Cast", op(_ROUNDING[name], *values), to=_INT) if is_float else values[0], _INT
        if name in ("//", "%"):
            a, b = values
            quotient = op("Floor", op("Div", a, b)) if is_float else self._floor_divided(a, b)
            return quotient if name == "//" else op("Sub", a, op("Mul", quotient, b)), dtype
        return op((_ARITHMETIC | _IN_FLOAT)[name], *values), dtype

    def _floor_divided(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """ONNX rounds an integer quotient towards zero, and some runtimes crash on a divisor of zero."""
        op = self._editor.op
        b = op("Where", op("Equal", b, [0]), [1], b)
        quotient = op("Div", a, b)
        rounded_up = op("Less", op("Mul", op("Sub", a, op("Mul", quotient, b)), b), [0])
        return op("Sub", quotient, op("Where", rounded_up, [1], [0]))
