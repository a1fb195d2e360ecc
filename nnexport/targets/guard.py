"""Let a file protect its integer convolutions, whose ranges are fixed, from samples that do not fit them.

    x -> int8 convolutions -> y -------------------------------------> If -> y, chosen row by row
    |          '-> is each sample inside the calibrated ranges? -------'|
    '-> only if one is not: the same layers in float, on the same int8 weights

All of it is standard ONNX, so it serves any target. `regions.mark_stretches` has said where it goes.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx_ir as ir

from nnexport.export.editing import Editor, extracted, rank
from nnexport.precision import regions
from nnexport.precision.forms import STATIC, QParams
from nnexport.precision.frames import Frames
from nnexport.precision.plan import Plan
from nnexport.runtimes.scratch import Scratch
from nnexport.tensors import Batch

_FLAGS = "outside_ranges."  # begins the name of each tensor that says which rows take the float branch
_INNER_TESTS = 6  # for one stretch; each takes about twenty microseconds
_ROW_BY_ROW = {
    *(
        "Conv",
        "ConvTranspose",
        "Linear",
        "Add",
        "Sub",
        "Mul",
        "Div",
        "Concat",
        "Gelu",
        "Tanh",
        "Erf",
        "PRelu",
    ),
    *("Elu", "Mish", "Softplus", "InstanceNormalization", "BatchNormalization", "DepthToSpace"),
    *regions.SELECTING,
    *regions.UNARY,
}
_END = np.iinfo(np.int32).max
_FLOAT, _ZERO = ir.DataType.FLOAT, np.float32(0)

FloatWeight = Callable[
    [ir.Node], ir.Value
]  # of a convolution, from its stored integers; it may move the anchor


@contextmanager
def guarded(
    editor: Editor, plan: Plan, float_weight: FloatWeight, *, picks_rows: bool
) -> Iterator[dict[str, ir.Value]]:
    """Lower the convolutions inside this block, and note each value that is rounded, by its name.

    A value may be noted as its integers, or turned back into float. If the target `picks_rows`, the float
    branch computes only the rows that need it, which takes tensors whose size depends on the data.
    """
    graph = editor.model.graph
    wanted = (x for x in regions.stretches(graph) if any(_is_static(node, plan) for node in x.nodes))
    guards = [_Guard(editor, plan, stretch, float_weight, picks_rows) for stretch in wanted]
    if guards:
        graph.sort()
    rounded: dict[str, ir.Value] = {}
    yield rounded
    for guard in guards:
        guard.finish(rounded)
    if guards:
        graph.sort()


def open_range_test(file: Path, scratch: Scratch) -> Callable[[Batch], bool] | None:
    """Tells whether any of a batch takes a float branch. None if the file has none."""
    model = ir.load(file)
    names = [str(y.name) for node in model.graph for y in node.outputs if str(y.name).startswith(_FLAGS)]
    if not names:
        return None
    run = scratch.open(extracted(model, names))
    return lambda batch: any(flags.any() for flags in run(batch).values())


def _is_static(node: ir.Node, plan: Plan) -> bool:
    return node.op_type.startswith("Conv") and plan.form_of(node) is STATIC


class _Guard:
    """The `If` is added while the graph is still in float. Its tests follow, since they read int8 values."""

    def __init__(
        self,
        editor: Editor,
        plan: Plan,
        stretch: regions.Stretch,
        float_weight: FloatWeight,
        picks_rows: bool,
    ) -> None:
        self.editor, self.plan, self.stretch = editor, plan, stretch
        self.inner = [str(y.name) for node in stretch.nodes for y in node.outputs]
        self.inputs = [str(x.name) for x in stretch.inputs]
        self.outputs = {str(y.name): n for n, y in enumerate(stretch.results) if y.is_graph_output()}
        self.has_positions = any(map(_has_positions, stretch.results))  # else a quiet part counts little
        self.flags = ir.Value(name=editor.fresh("t"))
        readers = [stretch.readers(y) for y in stretch.results]
        with editor.branch() as in_float:
            in_float.outputs.extend(self._in_float(float_weight, picks_rows and _is_row_by_row(stretch)))
        with editor.branch() as unchanged:
            unchanged.outputs.extend(_like(y, editor.op("Identity", y)) for y in stretch.results)
        editor.anchor = stretch.nodes[-1]
        any_outside = editor.op("Greater", editor.op("ReduceMax", self.flags, keepdims=0), _ZERO)
        self.choice = editor.node(
            "If", any_outside, outputs=len(readers), then_branch=in_float, else_branch=unchanged
        )
        self.choice.metadata_props.clear()  # it belongs to no layer
        for y, chosen, uses in zip(stretch.results, self.choice.outputs, readers, strict=True):
            for node, index in uses:
                node.replace_input_with(index, _like(y, chosen))

    def finish(self, rounded: Mapping[str, ir.Value]) -> None:
        """Every input is tested, and every inner value that may not clip at all.

        Of the other inner values, those that are tested lie evenly apart, and include the last.
        """
        editor, graph, op = self.editor, self.editor.model.graph, self.editor.op
        editor.anchor = self.choice
        values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
        known = {name: qparams for name, qparams in self.plan.activations.items() if qparams.test}
        inner = [name for name in self.inner if name in known and name in rounded]
        whole = [name for name in inner if (test := known[name].test) and not test.most_clipped]
        inner = [name for name in inner if name not in whole]
        picks = np.linspace(len(inner) - 1, 0, min(len(inner), _INNER_TESTS)).round().astype(int)
        # Integers are quicker to read, but show nothing beyond an end of the range that is zero.
        in_int8 = {
            name: x
            for name, x in rounded.items()
            if name in known and 0 < known[name].zero_point < 255 and not known[name].pixels
        }
        tested = [(name, in_int8.get(name, values[name])) for name in self.inputs if name in known]
        tested += [(name, rounded[name]) for name in (*whole, *(inner[n] for n in picks))]
        figures = [
            x
            for name, value in tested
            for x in _figures(editor, value, known[name], rank(values[name]) or 0, name in self.inputs)
        ]
        for name in self.inputs:
            test = known[name].test if name in known else None
            if test and test.frames and self.has_positions:
                figures.append(_quietest_frame(editor, values[name], test.frames))
            if test and name not in in_int8:  # a maximum passes over NaN, which rounding takes to an end
                total = op("ReduceSum", op("Flatten", values[name]), [1])
                figures.append((op("Cast", op("IsNaN", total), to=_FLOAT), 0, 1))
            if test and test.steepest:
                figures.append((_steepest(editor, values[name]), test.steepest, 1))
        limits, signs = np.array([x[1:] for x in figures], np.float32).T
        failed = op(
            "Greater", op("Mul", op("Concat", *(x[0] for x in figures), axis=1), signs), limits * signs
        )
        flags = op("ReduceMax", op("Cast", failed, to=_FLOAT), [1], keepdims=0)
        flags.name, flags.type = editor.fresh(_FLAGS), ir.TensorType(_FLOAT)
        self.flags.replace_all_uses_with(flags)
        for name, number in self.outputs.items():
            y, chosen = values[name], self.choice.outputs[number]
            y.name, chosen.name = editor.fresh("t"), name
            graph.outputs[graph.outputs.index(y)] = _like(y, chosen)

    def _in_float(self, float_weight: FloatWeight, picks_rows: bool) -> Iterator[ir.Value]:
        editor, op, stretch = self.editor, self.editor.op, self.stretch
        outside, end = op("Greater", self.flags, _ZERO), editor.anchor
        copies: dict[ir.Value | None, ir.Value] = {}
        if picks_rows:
            rows = op("Transpose", op("NonZero", outside), perm=[1, 0])
            copies = {x: _like(x, op("GatherND", x, rows), any_rows=True) for x in stretch.inputs}
        for node in stretch.nodes:
            inputs = [copies.get(x, x) for x in node.inputs]
            if _is_static(node, self.plan):
                inputs[1], editor.anchor = float_weight(node), end
            copy = editor.node(node.op_type, *inputs, outputs=len(node.outputs), **node.attributes)
            copy.domain = node.domain
            copies |= {
                y: _like(y, new, picks_rows) for y, new in zip(node.outputs, copy.outputs, strict=True)
            }
        for y, axis in stretch.results.items():
            if picks_rows:
                yield _like(y, op("ScatterND", y, rows, copies[y]))
            else:
                shape = [-1 if n == axis else 1 for n in range(rank(y) or 0)]
                yield _like(y, op("Where", op("Reshape", outside, shape), copies[y], y))


def _figures(
    editor: Editor, x: ir.Value, qparams: QParams, axes: int, is_input: bool
) -> Iterator[tuple[ir.Value, float, int]]:
    """Figures of each row of `x`, each with its limit, and 1 if that is an upper limit or else -1."""
    op, test = editor.op, qparams.test
    assert test is not None
    is_integer = x.dtype in (ir.DataType.UINT8, ir.DataType.INT8)
    step, zero = (qparams.scale, qparams.zero_point) if is_integer else (1.0, 0)
    low, high, spread = test.low / step + zero, test.high / step + zero, test.least_spread / step
    if test.pixels:
        (lows, steps), positions = test.pixels.along_channels(0), list(range(2, axes))
        greatest, least = (op(end, x, positions, keepdims=0) for end in ("ReduceMax", "ReduceMin"))
        above, below = op("Sub", greatest, lows + 255.5 * steps), op("Sub", lows - 0.5 * steps, least)
        yield op("ReduceMax", op("Max", above, below), [1]), 0, 1
        yield op("Sub", op("ReduceMax", greatest, [1]), op("ReduceMin", least, [1])), spread, -1
        return
    if test.stride > 1:
        starts, ends, strides = ([n] * (axes - 2) for n in (0, _END, test.stride))
        x = op("Slice", x, starts, ends, list(range(2, axes)), strides)
    if is_integer and axes > 2 and not is_input:  # the kernels keep the channels last, so this cancels theirs
        x = op("Transpose", x, perm=[0, *range(2, axes), 1])
    x = op("Flatten", x)
    if not test.most_clipped:
        greatest, least = (op("Cast", op(end, x, [1]), to=_FLOAT) for end in ("ReduceMax", "ReduceMin"))
        yield from ((greatest, high, 1), (least, low, -1), (op("Sub", greatest, least), spread, -1))
        return
    x = op("Cast", x, to=_FLOAT)
    yield op("Sub", op("ReduceMax", x, [1]), op("ReduceMin", x, [1])), spread, -1
    for compare, end in (("Greater", high), ("Less", low)):
        if math.isfinite(end):
            clipped = op("Cast", op(compare, x, np.float32(end)), to=_FLOAT)
            yield op("ReduceMean", clipped, [1]), test.most_clipped, 1


def _quietest_frame(editor: Editor, x: ir.Value, frames: Frames) -> tuple[ir.Value, float, int]:
    """As one of `_figures`. It reads floats, since in integers a quiet frame looks like a constant one."""
    op, count = editor.op, len(frames.points)
    if max(frames.strides) > 1:
        x = op("Slice", x, [0] * count, [_END] * count, list(range(2, 2 + count)), list(frames.strides))
    window = {"kernel_shape": frames.points, "strides": frames.points, "auto_pad": "SAME_UPPER"}
    spreads = op("Add", op("MaxPool", x, **window), op("MaxPool", op("Neg", x), **window))
    spreads = op("Flatten", op("ReduceMax", spreads, [1]))
    spreads = op("Where", op("Greater", spreads, _ZERO), spreads, np.float32(2 * frames.least_spread))
    return op("ReduceMin", spreads, [1]), frames.least_spread, -1


def _steepest(editor: Editor, x: ir.Value) -> ir.Value:
    """For each row, the most by which a value lies below one of its next neighbours."""
    highest = editor.op("MaxPool", x, kernel_shape=[2] * ((rank(x) or 0) - 2), auto_pad="SAME_UPPER")
    return editor.op("ReduceMax", editor.op("Flatten", editor.op("Sub", highest, x)), [1])


def _has_positions(value: ir.Value) -> bool:
    """Whether more than its rows and channels are left of the convolutions' axes."""
    return value.shape is None or any(size != 1 for size in value.shape[2:])


def _is_row_by_row(stretch: regions.Stretch) -> bool:
    """Whether the stretch gives the same rows when it is fed only some of them."""
    values = [*stretch.inputs, *(y for node in stretch.nodes for y in node.outputs)]
    return (
        not isinstance(stretch.rows, int)
        and all(node.op_type in _ROW_BY_ROW for node in stretch.nodes)
        and all(regions.rows_of(x) == stretch.rows for x in values)
    )


def _like(value: ir.Value, new: ir.Value, any_rows: bool = False) -> ir.Value:
    new.type = value.type
    new.shape = ir.Shape([None, *value.shape[1:]]) if any_rows and value.shape else value.shape
    return new
