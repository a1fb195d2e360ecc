"""Make the sequence length dynamic in a rolled graph.

Capture turned the length into plain numbers all over the graph. The model is rolled at a second length, and
whichever numbers differ between the two graphs are computed from a tensor's size instead.
"""

import contextlib
import math
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from nnexport.compare.closeness import same
from nnexport.errors import first_line
from nnexport.graph import axes
from nnexport.graph.capture import size_tests, source_line
from nnexport.graph.conditions import Condition, Operation, broken, sizes_of
from nnexport.graph.graph import Graph, shape
from nnexport.graph.loops import TimeAxis, traced_size
from nnexport.graph.rolling.limits import TracedJoins, Trials, longest_right
from nnexport.graph.rolling.sequences import MIN_STEPS
from nnexport.tensors import Batch, resized
from nnexport.torch_private import python_kernels

aten = torch.ops.aten

_CHECKED_STEPS = (1, 2, 3, 12, 67)
_MOST_STEPS, _MOST_ELEMENTS = 1 << 14, 1 << 26  # of a longer trial, and of any tensor in it

Sizes = dict[tuple[int, int], tuple[fx.Node, int]]  # a size in the two graphs -> a tensor's axis that has it


class FixedLengthError(Exception):
    """Why the length has to stay fixed, worded to follow "because"."""


def free_lengths(graph: Graph, other: Graph) -> None:
    """Rewrite `graph` so that it also computes what `other`, the same model at other lengths, does."""
    nodes, others = list(graph.module.graph.nodes), list(other.module.graph.nodes)
    sizes: Sizes = {}
    peers = dict(zip(nodes, others, strict=False))
    edits = []
    for node, peer in peers.items():
        if node.op == "get_attr" and peer.op == "get_attr":
            a, b = graph.constant(node), other.constant(peer)
            if a is not None and b is not None and not torch.equal(a, b):
                where = source_line(next(iter(node.users)))
                raise FixedLengthError(f"the model builds a constant from the length{where}")
        elif node.op != peer.op or node.target != peer.target or _layout(node, peers) != _layout(peer):
            raise _unlike(node, peer)
        elif _numbers(node) != _numbers(peer):
            edits.append((node, peer, dict(sizes)))
        if isinstance(node.meta.get("val"), torch.Tensor):
            for axis, pair in enumerate(zip(shape(node), shape(peer), strict=True)):
                if all(isinstance(size, int) for size in pair) and pair[0] != pair[1]:
                    sizes.setdefault(pair, (node, axis))
    for node, peer, known in edits:
        with graph.editing(node):
            _free_numbers(graph, node, peer, known)


def _unlike(node: fx.Node, peer: fx.Node) -> FixedLengthError:
    """The two graphs part here. A line that has left several operations is in a loop that did not roll."""
    where = source_line(peer) or source_line(node)
    left = Counter(x.target for x in peer.graph.nodes if x.op == "call_function" and source_line(x) == where)
    if max(left.values(), default=0) >= MIN_STEPS:
        return FixedLengthError(f"its loop does not do the same work in every step{where}")
    return FixedLengthError(f"the model runs other operations at another length{where}")


def _layout(node: fx.Node, renamed: dict[fx.Node, fx.Node] | None = None) -> Any:
    """A node's arguments without their numbers."""

    def plain(x: Any) -> Any:
        return (renamed or {}).get(x, x) if isinstance(x, fx.Node) else 0 if _is_number(x) else x

    return fx.node.map_aggregate((node.args, node.kwargs), plain)


def _is_number(x: Any) -> bool:
    return isinstance(x, int | float) and not isinstance(x, bool) and x == x


def _numbers(node: fx.Node) -> list[Any]:
    found: list[Any] = []
    fx.node.map_aggregate((node.args, node.kwargs), lambda x: found.append(x) if _is_number(x) else None)
    return found


def _free_numbers(graph: Graph, node: Any, peer: Any, sizes: Sizes) -> None:
    if node.target is aten.select.int:  # the last step, say
        ends = {
            n.args[2] - shape(n.args[0])[n.args[1]]
            for n in (node, peer)
            if isinstance(shape(n.args[0])[n.args[1]], int)
        }
        if len(ends) == 1:
            node.args = (*node.args[:2], *ends)
            return
    theirs = iter(_numbers(peer))

    def freed(x: Any) -> Any:
        return _from_a_size(graph, node, (x, next(theirs)), sizes) if _is_number(x) else x

    node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), freed)


def _from_a_size(graph: Graph, node: fx.Node, pair: tuple[Any, Any], sizes: Sizes) -> Any:
    """`slope * size + offset` for some tensor's size, as plain as can be."""
    if pair[0] == pair[1]:
        return pair[0]
    lines = [
        (slope, int(pair[0] - slope * a), source)
        for (a, b), source in sizes.items()
        for slope, rest in [divmod(pair[1] - pair[0], b - a)]
        if not rest and pair[0] == int(pair[0])
    ]
    if not lines:
        raise FixedLengthError(f"the model computes a number from the length{source_line(node)}")
    slope, offset, source = min(lines, key=lambda line: (line[1] != 0, abs(line[0]), abs(line[1])))
    body = graph.module.graph  # not `graph.call`: every `val` is worked out afresh below
    result = body.call_function(aten.sym_size.int, source)
    result = result if slope == 1 else body.call_function(operator.mul, (result, int(slope)))
    return body.call_function(operator.add, (result, offset)) if offset else result


def name_axes(graph: Graph, times: Sequence[TimeAxis]) -> None:
    """Name the axes in `graph.inputs` again, and give every node's `val` symbolic sizes along them."""
    shapes = {spec.name: list(spec.shape) for spec in graph.inputs}
    wanted = {spec.name: spec.shape for spec in graph.wanted}
    for time in times:
        first = wanted[time.axes[0][0]][time.axes[0][1]]
        for name, axis in time.axes:
            shapes[name][axis] = first if wanted[name][axis] == f"{name}_{axis}" else wanted[name][axis]
    specs = [spec._replace(shape=tuple(shapes[spec.name])) for spec in graph.inputs]
    try:
        with torch.no_grad():
            example = tuple(torch.tensor(graph.example[spec.name]) for spec in graph.inputs)
            program = torch.export.export(graph.module, example, dynamic_shapes=axes.dynamic_shapes(specs))
    except Exception as error:
        raise FixedLengthError(
            f"torch.export fails with a dynamic length ({first_line(error, 120)})"
        ) from error
    inputs = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")[-len(specs) :]]
    graph.inputs = axes.granted(specs, [x.shape for x in inputs])
    granted = {spec.name: spec.shape for spec in graph.inputs}
    if any(isinstance(granted[name][axis], int) for time in times for name, axis in time.axes):
        raise FixedLengthError("the model's code depends on that exact length")
    with inputs[0].fake_mode, python_kernels(), torch.no_grad():
        _Retracer(graph.module).run(*inputs)
    joins = TracedJoins(graph.original, graph.example, times)
    tests, _ = size_tests(graph.original, graph.example, graph.inputs, joins.following)
    recorded = graph.conditions + [test for test in tests if test.is_branch]
    graph.conditions = [_after_rolling(condition, graph.example, times) for condition in recorded]
    for time in times:
        graph.conditions += _limit(graph, time, inputs[0].fake_mode)


def _limit(graph: Graph, time: TimeAxis, fake_mode: Any) -> list[Condition]:
    """The file ends before the first length at which the model takes another path, as with `if t == 500`."""

    def batch(length: int) -> Batch:
        return resized(graph.example, time.axes, length)

    def differs(length: int) -> bool:
        if (expected := graph.original.attempt(batch(length))) is None:
            return False
        try:
            return not same(list(expected.values()), graph(batch(length)))
        except Exception:  # the file fails there by itself
            return False

    def fits_memory(length: int) -> bool:
        copy, given = graph.copy(), map(batch(length).__getitem__, (spec.name for spec in graph.inputs))
        inputs = [fake_mode.from_tensor(torch.tensor(x), static_shapes=True) for x in given]
        with contextlib.suppress(Exception), fake_mode, python_kernels(), torch.no_grad():
            _Retracer(copy.module).run(*inputs)
            values = (node.meta["val"] for node in copy.nodes())
            sizes = (map(traced_size, x.shape) for x in values if isinstance(x, torch.Tensor))
            return max(map(math.prod, sizes)) <= _MOST_ELEMENTS
        return False

    def is_allowed(length: int) -> bool:
        return not broken(branches, sizes_of(graph.example) | dict.fromkeys(time.axes, length))

    def is_feasible(length: int) -> bool:
        is_short = length <= max(own, _CHECKED_STEPS[-1] * time.stride)
        return is_short or (length <= _MOST_STEPS * time.stride and fits_memory(length))

    branches = [x for x in graph.conditions if x.is_branch and x.is_computable]
    name, axis = time.axes[0]
    own = max(x[name].shape[axis] for x in (graph.example, graph.sample or graph.example))
    longest = longest_right(Trials(graph.original, batch, time.stride, is_allowed, is_feasible, differs))
    if longest is None:
        return []
    if longest < own:
        raise _unforeseen(f"length {longest + 1}")
    return [Condition(Operation("<=", (time.axes[0], longest)), is_branch=True)]


def _unforeseen(label: str) -> FixedLengthError:
    return FixedLengthError(f"at {label} the model computes something that its first steps did not show")


def _after_rolling(condition: Condition, example: Batch, times: Sequence[TimeAxis]) -> Condition:
    """A test that flips between lengths that `verify` has passed, as a `while` loop's does, is no branch."""
    tried = (dict.fromkeys(time.axes, steps * time.stride) for time in times for steps in _CHECKED_STEPS)
    if condition.is_computable and not all(condition.holds(sizes_of(example) | sizes) for sizes in tried):
        return Condition(condition.term)
    return condition


class _Retracer(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        if node.op == "placeholder":
            self.mode = value.fake_mode
        elif node.op == "get_attr" and isinstance(value, torch.Tensor):
            value = self.mode.from_tensor(value, static_shapes=True)
        node.meta["val"] = value
        return value


def verify(graph: Graph, times: Sequence[TimeAxis]) -> None:
    """Compare with the user's own module, at the data's own lengths and at others, 1 included."""
    cases = [("the captured length", graph.example)]
    for time in times:
        name, axis = time.axes[0]
        own = (graph.sample or graph.example)[name].shape[axis]
        for length in dict.fromkeys((1, *(steps * time.stride for steps in _CHECKED_STEPS), own)):
            cases.append((f"length {length}", resized(graph.example, time.axes, length)))
    for label, batch in cases:
        if (expected := graph.original.attempt(batch)) is None:
            continue
        try:
            actual = graph(batch)
        except Exception as error:
            raise FixedLengthError(f"the rolled loop fails at {label} ({first_line(error, 120)})") from error
        if not same(list(expected.values()), actual):
            raise _unforeseen(label)
