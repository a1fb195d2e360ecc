"""Recognize an adaptive pool over dynamic axes. For each axis, it is exported as

Gather(x, positions) -> Reshape to (windows, length) -> Mul(weights) -> ReduceSum,  or -> ReduceMax
"""

import math
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from nnexport.export.editing import array, attribute, operand, rank, source

_LARGEST_WINDOW = 4096  # a plain pool adds one float32 after another


class Windows(NamedTuple):
    """The work along one axis."""

    axis: int
    number: int  # of windows
    nodes: list[ir.Node]
    tables: list[ir.Value]  # the positions and, for a mean, their weights


class Pool(NamedTuple):
    axes: list[Windows]

    @property
    def op_type(self) -> str:
        return "AveragePool" if self.axes[0].tables[1:] else "MaxPool"

    @property
    def nodes(self) -> list[ir.Node]:
        return [node for windows in self.axes for node in windows.nodes]

    @property
    def read(self) -> list[ir.Value]:
        """Its input, and then its tables."""
        return [source(self.nodes[0]), *(x for windows in self.axes for x in windows.tables)]

    def kernel(self, shape: Sequence[int], tables: Sequence[np.ndarray]) -> list[int] | None:
        """Of the plain pool that equals it, for an input and tables like these. None if there is none."""
        kernel, given = [1] * (len(shape) - 2), iter(tables)
        for axis, count, _, own in self.axes:
            positions, *weights = (next(given).reshape(count, -1) for _ in own)
            size = kernel[axis - 2] = shape[axis] // count
            windows = np.arange(count)[:, None] * size + np.arange(positions.shape[1]).clip(max=size - 1)
            if (
                size * count != shape[axis]
                or size > positions.shape[1]
                or not np.array_equal(positions, windows)
            ):
                return None
            shares = (np.add.reduceat(x, np.arange(size), 1, np.float64) for x in weights)  # of each element
            if not all(np.allclose(x, 1 / size, 1e-6, 0) for x in shares):
                return None
        return kernel if 0 < math.prod(kernel) <= _LARGEST_WINDOW else None


def adaptive_pools(graph: ir.Graph, size_work: Container[ir.Node | None]) -> Iterator[Pool]:
    """Those after the last convolution: between two, a branch would keep them from sharing a guard."""
    pools: dict[ir.Value, list[Windows]] = {}
    for node in graph:
        if node.op_type == "Conv":
            pools.clear()
        elif windows := _windows(node, size_work):
            x = source(windows.nodes[0])
            goes_on = x in pools and len(x.uses()) == 1 and not x.is_graph_output()
            goes_on = goes_on and all(
                y.axis != windows.axis and len(y.tables) == len(windows.tables) for y in pools[x]
            )
            pools[node.outputs[0]] = [*(pools.pop(x) if goes_on else ()), windows]
    yield from map(Pool, pools.values())


def _windows(end: ir.Node, size_work: Container[ir.Node | None]) -> Windows | None:
    kinds = {"ReduceMax": ["Reshape", "Gather"], "ReduceSum": ["Mul", "Reshape", "Gather"]}.get(end.op_type)
    nodes = [end]
    for kind in kinds or ():
        if (maker := source(nodes[0]).producer()) is None or maker.op_type != kind:
            return None
        nodes.insert(0, maker)
    if not kinds or end.outputs[0].dtype != ir.DataType.FLOAT or attribute(end, "keepdims", 1):
        return None
    before, after, reduced = source(nodes[0]).shape, end.outputs[0].shape, array(operand(end, 1))
    if before is None or after is None or reduced is None or len(before) != len(after):
        return None
    axis = attribute(nodes[0], "axis", 0) % len(after)
    tables = [source(node, 1) for node in nodes if node.op_type in ("Gather", "Mul")]
    fits = (
        axis >= 2
        and all(before[n] == after[n] for n in range(len(after)) if n != axis)
        and list(reduced.ravel() % (len(after) + 1)) == [axis + 1]
        and all(rank(x) == wanted for x, wanted in zip(tables, (1, len(after) + 1 - axis), strict=False))
        and all(table.producer() in size_work for table in tables)
    )
    return Windows(axis, count, nodes, tables) if fits and isinstance(count := after[axis], int) else None
