"""Check a call's indices and integer divisors on the CPU, for a runtime that would not notice a bad one.

TensorRT reads zeros outside a table. So ONNX Runtime computes the indices first, from the inputs alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx

from nnexport.runtimes.excerpts import LAYERS, MOVES, bodies, integer_attribute, open_excerpt, reads
from nnexport.runtimes.onnxruntime import InMemory, OrtRunner
from nnexport.tensors import Batch

_LOOKUPS = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")
_INTEGERS = {number for name, number in onnx.TensorProto.DataType.items() if "INT" in name}
# Whatever values these are given, they return a size, a position, a remainder or a flag.
_BOUNDED = {"Shape", "Size", "ArgMax", "ArgMin", "TopK", "NonZero", "NonMaxSuppression", "Mod"}
_BOUNDED |= {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}


@dataclass(frozen=True)
class _Indexing:
    indices: str
    sizes: list[int | tuple[str, int]]  # of each axis that is indexed: a number, or an axis of some value
    is_certain: bool  # to be read: not so in a branch, or where a loop picks from the indices


class Uses:
    """Where a graph uses an integer as an index or a divisor, and whether it is cheap to compute."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.lookups: list[_Indexing] = []
        self.divisions: list[str] = []
        self.unchecked: list[onnx.NodeProto] = []
        self._types: dict[str, int] = {}
        self._shapes: dict[str, list[int | str]] = {}
        self._constants: set[str] = set()
        self._early = {value.name for value in graph.input}  # known before any layer runs
        self._picked: dict[str, str] = {}  # in a body: the early value that holds all of its values
        self._smaller: dict[str, list[str]] = {}  # a condition -> the two values of `a < b`
        self._declare(graph)
        self._free = {name for name in self._early if self._types[name] in _INTEGERS}  # can be anything
        self._axes = {
            size: (name, axis) for name in self._early for axis, size in enumerate(self._shapes.get(name, ()))
        }
        self._visit(graph, is_body=False)

    def _declare(self, graph: onnx.GraphProto) -> None:
        for value in (*graph.input, *graph.value_info, *graph.output):
            tensor = value.type.tensor_type
            self._types[value.name] = tensor.elem_type
            if tensor.HasField("shape"):
                self._shapes[value.name] = [size.dim_value or size.dim_param for size in tensor.shape.dim]
        for weight in graph.initializer:
            self._types[weight.name], self._shapes[weight.name] = weight.data_type, list(weight.dims)
            self._constants.add(weight.name)

    def _visit(self, graph: onnx.GraphProto, is_body: bool) -> None:
        for node in graph.node:
            names = [name for name in node.input if name]
            varying = set(reads(node)) - self._constants
            if not varying:
                self._constants.update(node.output)
                continue
            if not is_body and node.op_type not in LAYERS and not bodies(node) and varying <= self._early:
                self._early.update(node.output)
            elif is_body and node.op_type in MOVES - {"Concat", "Pad"} and (origin := self._origin(names[0])):
                self._picked.update(dict.fromkeys(node.output, origin))
            if node.op_type == "Less":
                self._smaller[node.output[0]] = names
            self._note(node, is_body)
            for body in bodies(node):
                self._enter(node, body)
            if self._is_free(node, names):
                self._free.update(node.output)

    def _is_free(self, node: onnx.NodeProto, names: list[str]) -> bool:
        if node.op_type == "Cast":
            source = self._types.get(names[0])
            is_number = source not in _INTEGERS and source != onnx.TensorProto.BOOL
            return integer_attribute(node, "to") in _INTEGERS and (is_number or names[0] in self._free)
        if bounds := self._upper_bounds(node, names):
            return self._free.issuperset(bounds)
        is_integer = self._types.get(node.output[0], 0) in (0, *_INTEGERS)
        sources = names[:1] if node.op_type in MOVES - {"Concat"} else names
        return is_integer and node.op_type not in _BOUNDED and bool(self._free.intersection(sources))

    def _upper_bounds(self, node: onnx.NodeProto, names: list[str]) -> list[str]:
        """Values that the result does not exceed. For int64, a minimum is written `Where(a < b, a, b)`."""
        if node.op_type == "Where" and self._smaller.get(names[0]) == names[1:]:
            return names[1:]
        if node.op_type == "Clip" and any(node.input[2:]):
            return [names[0], names[-1]]
        return names if node.op_type == "Min" else []

    def _enter(self, node: onnx.NodeProto, body: onnx.GraphProto) -> None:
        self._declare(body)
        scanned = len(node.input) - integer_attribute(node, "num_scan_inputs")
        for place, (outer, inner) in enumerate(zip(node.input, body.input, strict=False)):
            if outer in self._free:
                self._free.add(inner.name)
            if place >= scanned and (origin := self._origin(outer)):
                self._picked[inner.name] = origin
        self._visit(body, is_body=True)

    def _origin(self, name: str) -> str | None:
        return name if name in self._early else self._picked.get(name)

    def _note(self, node: onnx.NodeProto, is_body: bool) -> None:
        if node.op_type in _LOOKUPS and (indices := node.input[1]) not in self._constants:
            origin, sizes = self._origin(indices), list(self._sizes(node))
            known = [size for size in sizes if size is not None]
            if origin and known == sizes and (origin == indices or len(known) == 1):
                self.lookups.append(_Indexing(origin, known, not is_body))
            elif indices in self._free:
                self.unchecked.append(node)
        elif node.op_type in ("Div", "Mod") and (divisor := node.input[1]) in self._free:
            if divisor in self._early:
                self.divisions.append(divisor)
            else:
                self.unchecked.append(node)

    def _sizes(self, node: onnx.NodeProto) -> Iterator[int | tuple[str, int] | None]:
        table, axes = node.input[0], [integer_attribute(node, "axis")]
        if node.op_type.endswith("ND"):
            first, depth = integer_attribute(node, "batch_dims"), self._shapes.get(node.input[1], [""])[-1]
            if isinstance(depth, str):
                yield None
                return
            axes = list(range(first, first + depth))
        for axis in axes:
            size = self._shapes[table][axis] if table in self._shapes else ""
            if isinstance(size, int):
                yield size
            elif size and size in self._axes:
                yield self._axes[size]
            else:
                yield (table, axis) if table in self._early or table in self._constants else None


def find_uses(model: onnx.ModelProto) -> Uses:
    """Shapes are inferred without the weights' values, so that the model is not copied."""
    graph = model.graph
    small = [weight for weight in graph.initializer if weight.data_type == onnx.TensorProto.INT64]
    hollow = [
        onnx.TensorProto(name=weight.name, data_type=weight.data_type, dims=weight.dims)
        for weight in graph.initializer
        if weight.data_type != onnx.TensorProto.INT64
    ]
    outline = onnx.helper.make_graph(
        graph.node, "outline", graph.input, graph.output, small + hollow, value_info=graph.value_info
    )
    outlined = onnx.helper.make_model(outline, ir_version=model.ir_version, opset_imports=model.opset_import)
    return Uses(onnx.shape_inference.infer_shapes(outlined, data_prop=True).graph)


class IndexCheck:
    def __init__(self, stored: InMemory) -> None:
        self._stored, model = stored, onnx.load_from_string(stored.model)
        uses = find_uses(model)
        self._lookups, self._divisors = uses.lookups, uses.divisions
        self._obstacle = next((f"{node.op_type} {node.name!r}" for node in uses.unchecked), None)
        tables = (size[0] for lookup in self._lookups for size in lookup.sizes if isinstance(size, tuple))
        needed = {*(lookup.indices for lookup in self._lookups), *tables, *self._divisors}
        self._inner = sorted(needed - {value.name for value in model.graph.input})

    def doubt(self, batch: Batch) -> str | None:
        """Raises for an index that is certainly out of range."""
        if self._obstacle:
            return f"The integers of the {self._obstacle} cannot be checked before it runs."
        values = batch | self._excerpt(batch) if self._inner else batch
        if not all(values[name].all() for name in self._divisors):
            return "The model divides an integer by zero."
        for lookup in self._lookups:
            rows = np.array([n if isinstance(n, int) else values[n[0]].shape[n[1]] for n in lookup.sizes])
            indices = values[lookup.indices]
            if ((indices >= rows) | (indices < -rows)).any():
                if lookup.is_certain:
                    sizes = " by ".join(map(str, rows))
                    raise IndexError(f"an index is out of data bounds, for a table of {sizes} rows")
                return "A loop or a branch may read outside a table."
        return None

    @cached_property
    def _excerpt(self) -> OrtRunner:
        return open_excerpt(self._stored, onnx.load_from_string(self._stored.model), self._inner)
