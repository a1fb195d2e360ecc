"""A captured graph seen along its sequence: what depends on the tokens, and what on their positions alone."""

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from nnexport.errors import InputError
from nnexport.generation.operators import POSITIONS, TABLE_ROWS
from nnexport.graph.capture import source_line
from nnexport.graph.graph import Graph, ancestors, arguments, layers_of, shape
from nnexport.graph.original import inference
from nnexport.graph.positions import dependents
from nnexport.tensors import BATCH
from nnexport.torch_private import example_size, size_expression

aten = torch.ops.aten

Given = Mapping[fx.Node, Any]
SCORING = "Without --generate it is exported to score whole sequences."


def refusal(node: fx.Node, what: str) -> InputError:
    """`what` continues a sentence whose subject is the layer of `node`."""
    layer = next((f"'{name}'" for name in layers_of(node) if name), "the model's own forward")
    return InputError(f"Cannot generate with this model: {layer}{source_line(node)} {what}. {SCORING}")


def is_size(node: fx.Node) -> bool:
    return node.target in (aten.sym_size.int, aten.sym_numel.default)


def is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


@dataclass
class Timeline:
    """`name` is the input that holds the tokens, as (batch, time). Call `refresh` after editing the graph."""

    graph: Graph
    name: str
    vocabulary: int  # every id below it is valid
    context: int = 0  # the length for which tables are made
    tabulated: bool = False  # something has been made for that length, and holds no further
    stream: set[fx.Node] = field(default_factory=set)  # depends on the tokens
    timed: set[fx.Node] = field(default_factory=set)  # on the tokens, or on how many there are
    encoded: set[fx.Node] = field(default_factory=set)  # on the other inputs

    def __post_init__(self) -> None:
        placeholders = self.graph.module.graph.find_nodes(op="placeholder")
        self._inputs = {spec.name: node for spec, node in zip(self.graph.inputs, placeholders, strict=True)}
        self.tokens = self._inputs[self.name]
        self._batch, self._time = map(size_expression, shape(self.tokens))
        self._example = {
            size_expression(size): example_size(size, 1) for node in placeholders for size in shape(node)
        }
        self._copies: dict[fx.Node, Any] = {}
        self._positions: fx.Node | None = None
        self.refresh()

    def refresh(self) -> None:
        steps = [(node.all_input_nodes, [node]) for node in self.graph.nodes() if not is_size(node)]
        lengths = [x for x in self.graph.nodes() if is_size(x) and self.counts_time(x.meta["val"])]
        self.stream = dependents([self.tokens], steps)
        self.timed = dependents([self.tokens, *lengths], steps)
        self.encoded = dependents(set(self._inputs.values()) - {self.tokens}, steps)

    def counts_time(self, size: Any) -> bool:
        return self._time in size_expression(size).free_symbols

    def time_axes(self, node: fx.Node) -> list[int]:
        return [n for n, size in enumerate(shape(node) if is_tensor(node) else ()) if self.counts_time(size)]

    def time_axis(self, node: fx.Node) -> int | None:
        """The one axis that counts positions, if it counts nothing else."""
        axes = self.time_axes(node)
        return axes[0] if len(axes) == 1 and size_expression(shape(node)[axes[0]]) == self._time else None

    def batch_axis(self, node: fx.Node) -> int | None:
        """It may count heads as well."""
        found = (n for n, size in enumerate(shape(node)) if self._batch in size_expression(size).free_symbols)
        return next(found, None)

    def size(self, size: Any, length: int, rows: int = 1) -> int:
        sizes = self._example | {self._batch: rows, self._time: length}
        return int(size_expression(size).xreplace({x: n for x, n in sizes.items() if x.is_Symbol}))

    def sizes(self, node: fx.Node, length: int, rows: int = 1) -> list[int]:
        return [self.size(size, length, rows) for size in shape(node)]

    def random_tokens(self, rows: int, length: int) -> Tensor:
        return torch.randint(self.vocabulary, (rows, length), generator=torch.Generator().manual_seed(0))

    def run(
        self, targets: Sequence[fx.Node], length: int, rows: int = 1, given: Given | None = None
    ) -> Iterator[tuple[fx.Node, Any]]:
        """Each value that `targets` need, in order. Those in `given` are taken as they are."""
        values = dict(given or {})
        needed = set(ancestors(targets, lambda node: node in values or is_size(node)))
        order = [node for node in self.graph.module.graph.nodes if node in needed]
        readers = Counter(x for node in order for x in node.all_input_nodes)

        def read(x: fx.Node) -> Any:
            return values[x] if x in values else self.size(x.meta["val"], length, rows)

        for node in order:
            with inference():
                values[node] = self._compute(node, read, length, rows)
            yield node, values[node]
            readers.subtract(node.all_input_nodes)
            for x in node.all_input_nodes:
                if not readers[x]:
                    values.pop(x, None)

    def value(self, node: fx.Node, length: int, rows: int = 1, given: Given | None = None) -> Any:
        if given and node in given:
            return given[node]
        return next(value for found, value in self.run([node], length, rows, given) if found is node)

    def _compute(self, node: fx.Node, read: Callable[[fx.Node], Any], length: int, rows: int) -> Any:
        if node is self.tokens:
            return self.random_tokens(rows, length)
        if node.op == "get_attr":
            return getattr(self.graph.module, str(node.target))
        if node.op == "placeholder":
            spec = next(spec for spec in self.graph.inputs if self._inputs[spec.name] is node)
            x = self.graph.example[spec.name]
            if BATCH in spec.shape:
                x = np.take(x, np.arange(rows), spec.shape.index(BATCH), mode="wrap")
            return torch.tensor(x)
        assert callable(node.target)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), read)
        return node.target(*args, **kwargs)

    def dominators(self, start: fx.Node, passable: Callable[[fx.Node], bool]) -> Iterator[fx.Node]:
        """`start`, then each value through which alone the tokens reach it, as far back as is `passable`."""
        frontier = {start}
        while frontier:
            node = max(frontier)
            if len(frontier) == 1 and is_tensor(node):
                yield node
            if not passable(node):
                return
            frontier = (frontier - {node}) | self.stream.intersection(node.all_input_nodes)

    def call(self, operator_: Any, *args: Any) -> fx.Node:
        """Add one of the decoder's own operators, each of which returns a list of one tensor."""
        return self.graph.call(operator.getitem, self.graph.call(operator_, *args), 0)

    def positions(self) -> fx.Node:
        """The position of each token, as (batch, time)."""
        if self._positions is None:
            with self.graph.editing(next(self.graph.nodes()), doing=[self.tokens]):
                self._positions = self.call(POSITIONS, self.tokens)
        return self._positions

    def table_rows(self, count: int) -> fx.Node:
        self.tabulated = True
        return self.call(TABLE_ROWS, torch.zeros(()), count)

    def tabulate(self, root: fx.Node, given: Given | None = None) -> fx.Node:
        """Add a copy of `root` for one row of the full context. It is a constant, which runtimes fold."""
        self.tabulated = True
        kept = {node: copy for node, copy in self._copies.items() if _is_in_graph(copy)}
        copies = kept | dict(given or {})
        for node in ancestors([root], lambda node: node in copies or is_size(node)):
            sizes = {x: self.size(x.meta["val"], self.context) for x in node.all_input_nodes if is_size(x)}
            copies[node] = self._copy(node, copies | sizes)
        self._copies = {node: copy for node, copy in copies.items() if node not in self.stream}
        return copies[root]

    def _copy(self, node: fx.Node, copies: Given) -> Any:
        if node.op != "call_function" or all(copies[x] is x for x in node.all_input_nodes):
            return node
        assert callable(node.target)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
        if not isinstance(node.meta["val"], Tensor | list | tuple):
            return node.target(*args, **kwargs)
        copy = self.graph.call(node.target, *args, **kwargs)
        if getattr(node.target, "overloadpacket", None) is aten.arange:
            named, count = arguments(copy), shape(copy)[0]
            copy = self.graph.call(
                aten._to_copy.default, self.table_rows(count), dtype=copy.meta["val"].dtype
            )
            copy = self.graph.call(aten.mul.Tensor, copy, named.get("step", 1))
            copy = self.graph.call(aten.add.Tensor, copy, named.get("start", 0))
        copy.meta["owners"] = node.meta.get("owners", ())
        return copy


def _is_in_graph(copy: Any) -> bool:
    return not isinstance(copy, fx.Node) or bool(copy.users)
