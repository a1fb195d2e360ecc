"""The layers as an outline that folds by module.

A report lists a container after its children, and never lists one that is not called, such as a
ModuleList. The outline puts a row for either above its children, and keeps the order of execution.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from nnexport.results.records import Layer
from nnexport.verdict.rule import severity


@dataclass
class Row:
    name: str
    depth: int
    layer: Layer | None = None  # None: a module that holds layers but was not itself called
    order: int | None = None  # the layer's place in the report
    inside: int = 0  # layers below this row
    worst_inside: float = 0.0


def outline(layers: Sequence[Layer]) -> list[Row]:
    rows: list[Row] = []
    open_rows: list[Row] = []  # one for each leading part of the latest layer's path
    for order, layer in enumerate(layers):
        parts = layer.name.split(".")
        for depth in range(len(parts)):
            path = ".".join(parts[: depth + 1])
            if depth >= len(open_rows) or open_rows[depth].name != path:
                rows.append(Row(path, depth))
                open_rows[depth:] = rows[-1:]
        *open_rows, row = open_rows[: len(parts)]  # its call has ended, so a later call gets a new row
        row.layer, row.order = layer, order
        for parent in open_rows:
            parent.inside += 1
            if layer.status == "measured":
                parent.worst_inside = max(parent.worst_inside, severity(layer.local_error))
    return rows
