"""The vocabulary of unrolled loops.

A *read* is `select(x, axis, t)`: one step of a sequence. A *family* is the list of nodes that do the same
job in each step. Rolling a family computes it as one sequence, and turns its members into reads of that.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from nnexport.graph.graph import Graph, arguments, shape, taps
from nnexport.graph.normalize import moved

aten = torch.ops.aten

MIN_STEPS = 3  # steps that make a family
STARTS_LATE = "starts_late"  # in `meta`: this sequence leaves out the first step of another


class Read(NamedTuple):
    source: fx.Node
    axis: int
    step: int


def read(node: Any) -> Read | None:
    if not isinstance(node, fx.Node) or node.target is not aten.select.int:
        return None
    source, axis, step = node.args
    is_plain = isinstance(source, fx.Node) and isinstance(axis, int) and isinstance(step, int)
    return Read(source, axis, step) if is_plain else None  # type: ignore[arg-type]


def stride(nodes: Sequence[Any]) -> int | None:
    """1 or -1 if `nodes` read one sequence in that direction, 0 if they are all one node, else None."""
    if all(node is nodes[0] for node in nodes):
        return 0
    reads = [read(node) for node in nodes]
    if (first := reads[0]) is None or first.step < 0:
        return None
    runs = {way: [first._replace(step=first.step + way * t) for t in range(len(nodes))] for way in (1, -1)}
    return next((way for way, run in runs.items() if run == reads), None)


def sequence(graph: Graph, reads: Sequence[fx.Node], axis: int = 0) -> fx.Node:
    """What `stack(reads, axis)` would give, taken straight from their source."""
    first, last = read(reads[0]), read(reads[-1])
    assert first and last
    return part_of(graph, first, last.step, axis)


def part_of(graph: Graph, first: Read, last: int, axis: int = 0) -> fx.Node:
    """The steps from `first` to `last`, in that order, along `axis`."""
    x, (low, high) = first.source, sorted((first.step, last))
    size = shape(x)[first.axis]
    if not isinstance(size, int) or size != high + 1 - low:
        x = graph.call(aten.slice.Tensor, x, first.axis, low, high + 1)
        x.meta[STARTS_LATE] = low > 0
    if first.step > last:
        x = graph.call(aten.flip.default, x, [first.axis])
    return moved(graph, x, first.axis, axis)


def become_reads(graph: Graph, family: Sequence[fx.Node | None], whole: fx.Node) -> None:
    """Replace member `t` by step `t` of `whole`, which also takes the taps that every step has."""
    whole.meta["taps"] = taps(whole) + _stacked_taps(graph, family)
    for t, member in enumerate(family):
        if member is not None and member.users:  # else it went with an earlier one that needed it
            graph.replace(member, graph.call(aten.select.int, whole, 0, t))


def _stacked_taps(graph: Graph, family: Sequence[fx.Node | None]) -> list:
    """Taps of the modules that run exactly once in each step, and nowhere else."""
    if family[0] is None:
        return []
    stacked = []
    for tap in taps(family[0]):
        calls = [call for call in graph.layers if call.name == tap.call.name]
        way = 1 if tap.call.number == 0 else -1
        if tap.side == "out" and len(calls) == len(family):
            expected = (dataclasses.replace(tap, call=call) for call in calls[::way])
            if all(
                node is not None and one in taps(node) for node, one in zip(family, expected, strict=True)
            ):
                stacked.append(dataclasses.replace(tap, call=calls[0], steps=way))
    return stacked


def signature(node: fx.Node, operand: Callable[[fx.Node], Any] = lambda node: node) -> tuple:
    """A hashable description of an operation, with each operand described by `operand`."""

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(plain, value))
        return operand(value) if isinstance(value, fx.Node) else repr(value)

    return node.target, plain(node.args), plain(sorted(node.kwargs.items()))


def operands(node: fx.Node) -> list[fx.Node]:
    """Unlike `all_input_nodes`, one for each place among the arguments."""
    found: list[fx.Node] = []
    fx.node.map_arg((node.args, node.kwargs), found.append)
    return found


def concatenated(x: Any) -> list[fx.Node]:
    is_cat = x.target is aten.cat.default and (arguments(x)["dim"] + 1) % len(shape(x)) == 0
    return list(x.args[0]) if is_cat else [x]


def joined(graph: Graph, parts: Sequence[fx.Node], axis: int = -1) -> fx.Node:
    return graph.call(aten.cat.default, list(parts), axis) if parts[1:] else parts[0]
