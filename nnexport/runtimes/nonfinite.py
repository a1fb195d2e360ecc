"""Find the calls in which NaN or infinity would reach a layer, where each runtime treats it in its own way.

OpenVINO's ReLU turns NaN into 0, and its `NaN > 0` is true. A model may replace such values first, or take
them as a mask.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import onnx

from nnexport.runtimes.checks import is_ordinary
from nnexport.runtimes.excerpts import LAYERS, MOVES, integer_attribute, open_excerpt, reads
from nnexport.runtimes.onnxruntime import InMemory, OrtRunner
from nnexport.tensors import Batch

_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)
_ORDERINGS = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_TESTS = _ORDERINGS | {"IsNaN", "IsInf", "Equal", "Shape", "Size"}
# Runtimes agree on these for every value, except on the orderings of NaN.
_AGREED = MOVES | _TESTS | {"Where", "Add", "Sub", "Mul", "Div", "Neg", "Abs"}


class FiniteCheck:
    def __init__(self, stored: InMemory) -> None:
        self._stored = stored

    def doubt(self, batch: Batch) -> str | None:
        unusual = next((name for name, x in batch.items() if not is_ordinary(x)), None)
        if unusual is None:
            return None
        excerpt, tests = self._first_steps
        for name, x in excerpt(batch).items() if excerpt else ():
            if not tests[name](x):
                return f"NaN, infinity or a huge number in input {unusual!r} reaches the model's layers."
        return None

    @cached_property
    def _first_steps(self) -> tuple[OrtRunner | None, dict[str, Callable[[np.ndarray], bool]]]:
        """What the agreed operations compare or hand on to the others, and the test that each must pass."""
        model = onnx.load_from_string(self._stored.model)
        graph, readers = model.graph, defaultdict(list)
        early = {value.name for value in (*graph.input, *graph.initializer)}
        exposed = {value.name for value in graph.input if value.type.tensor_type.elem_type in _FLOATS}
        handed_on: dict[str, None] = {}
        for node in graph.node:
            names = list(reads(node))
            is_agreed = node.op_type in _AGREED or _is_float_cast(node)
            if not exposed.intersection(names):
                if node.op_type not in LAYERS and early.issuperset(names):
                    early.update(node.output)
            elif is_agreed and early.issuperset(names):
                early.update(node.output)
                exposed.update(() if node.op_type in _TESTS else node.output)
            else:
                handed_on.update(dict.fromkeys(exposed.intersection(names)))
            for name in () if early.issuperset(node.output) else names:
                readers[name].append(node)

        def masks_softmax(node: onnx.NodeProto) -> bool:
            if node.op_type == "Softmax":
                return integer_attribute(node, "axis", -1) == -1
            if node.op_type in ("Add", "Where") or _is_float_cast(node):
                return all(map(masks_softmax, readers[node.output[0]]))
            return node.op_type in _TESTS

        tests: dict[str, Callable[[np.ndarray], bool]] = {
            x: _has_no_nan for x in _ordered(graph) if x in exposed
        }
        tests |= {x: _is_mask if all(map(masks_softmax, readers[x])) else is_ordinary for x in handed_on}
        return open_excerpt(self._stored, model, tests) if tests else None, tests


def _ordered(graph: onnx.GraphProto) -> Iterator[str]:
    """The values whose order counts. For NaN, it does not in `x > 0 and isinf(x)`, as nan_to_num has it."""
    infinite = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "IsInf"}
    guards: dict[str, list[set[str | None]]] = defaultdict(list, {y.name: [set()] for y in graph.output})
    for node in graph.node:
        for name in reads(node):
            guards[name].append(set(map(infinite.get, node.input)) if node.op_type == "And" else set())
    for node in graph.node:
        if node.op_type in _ORDERINGS:
            yield from (x for x in node.input if not all(x in guard for guard in guards[node.output[0]]))


def _has_no_nan(x: np.ndarray) -> bool:
    return not np.isnan(x).any()


def _is_mask(x: np.ndarray) -> bool:
    """Each row leaves the softmax something to choose."""
    return is_ordinary(x) or (x.ndim > 0 and is_ordinary(x.max(-1)))


def _is_float_cast(node: onnx.NodeProto) -> bool:
    return node.op_type == "Cast" and integer_attribute(node, "to") in _FLOATS
