"""Find a loop that carries state, by data flow alone.

Two nodes that read neighbouring steps in the same way are compared operand by operand, back to the start of
the sequence. Where the two sides part, one is an initial state and the other is that state after one step.
What lies between that state and the next is the step. It is then looked up again at every position.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from nnexport.graph.graph import Graph, ancestors, same_type
from nnexport.graph.rolling.sequences import MIN_STEPS, Read, operands, read, signature, stride

aten = torch.ops.aten

ACTIVATIONS = (aten.tanh.default, aten.sigmoid.default, aten.relu.default)


@dataclass
class Loop:
    """A loop, described by the nodes of one ordinary step."""

    body: list[fx.Node]
    reads: list[fx.Node]
    initial: dict[fx.Node, fx.Node] = field(default_factory=dict)  # by the state that enters the step
    updated: dict[fx.Node, fx.Node] = field(default_factory=dict)  # likewise: the state that leaves it
    steps: list[dict[fx.Node, fx.Node]] = field(default_factory=list)  # their own nodes, in running order

    @property
    def shared(self) -> list[fx.Node]:
        """The operands that are the same in every step."""
        own = {*self.body, *self.reads, *self.initial}
        return list(dict.fromkeys(x for node in self.body for x in node.all_input_nodes if x not in own))

    @property
    def reverse(self) -> bool:
        return stride([step[self.reads[0]] for step in self.steps]) == -1

    def family(self, node: fx.Node) -> list:
        """`node` in each step, by position in the sequence; None where a step has no use for it."""
        members = [step.get(node) for step in self.steps]
        return members[::-1] if self.reverse else members

    def members(self) -> list[fx.Node]:
        return [step[node] for step in self.steps for node in self.body if node in step]

    def used_outside(self) -> tuple[list[fx.Node], list[fx.Node]]:
        """The states of which only the final value is used, and the nodes of which other steps are."""
        inside, last = set(self.members()), self.steps[-1]
        finals, sequences, fed = [], [], set(self.reads)
        for node in self.body:
            if not fed.isdisjoint(node.all_input_nodes) or node in self.updated.values():
                fed.add(node)
            # What the first step makes of the initial state alone can stay where it is.
            own = self.steps if node in fed else self.steps[1:]
            used = [step for step in own if node in step and not inside.issuperset(step[node].users)]
            if used and used[0] is last and node in self.updated.values():
                finals.append(node)
            elif used:
                sequences.append(node)
        return finals, sequences


def stateless(family: Sequence[fx.Node]) -> Loop:
    """One operation on each step, as a loop without state."""
    node = family[0]
    pairs = [dict(zip([node, *operands(node)], [other, *operands(other)], strict=True)) for other in family]
    return Loop([node], [x for x in node.all_input_nodes if x is not pairs[1][x]], steps=pairs)


def find_loop(graph: Graph) -> Loop | None:
    known = {signature(node): node for node in graph.nodes()}
    reads = {read(node): node for node in graph.nodes(aten.select.int)}
    for earlier, later in _seeds(graph):
        loop = _step_between(earlier, later)
        if loop and _follow(loop, known, reads):
            return loop
    return None


def _seeds(graph: Graph) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Pairs of nodes that use neighbouring steps alike, where the second depends on the first."""
    groups: dict[tuple, dict[int, list[fx.Node]]] = defaultdict(lambda: defaultdict(list))
    for node in graph.nodes():
        for place, x in enumerate(operands(node)):
            if found := read(x):
                groups[signature(node, lambda _: None), place, found[:2]][found.step].append(node)
    for users in groups.values():
        if len(users) < MIN_STEPS:
            continue
        fourth = min(3, len(users) - 1)  # far enough from the start to see a whole ordinary step behind it
        for order in (sorted(users), sorted(users, reverse=True)):
            for later in users[order[fourth]]:
                needed = set(ancestors([later]))
                yield from ((earlier, later) for earlier in users[order[fourth - 1]] if earlier in needed)


def _step_between(earlier: fx.Node, later: fx.Node) -> Loop | None:
    before: dict[fx.Node, fx.Node] = {}  # each node's counterpart one step earlier
    pending, reads, aligned = [(earlier, later)], set(), []
    while pending:
        a, b = pending.pop()
        if b in before:
            if before[b] is not a:
                return None
            continue
        before[b] = a
        if a is not b and stride([a, b]):
            reads |= {a, b}
        elif a is not b and _do_the_same(a, b):
            aligned.append(b)
            pending += zip(operands(a), operands(b), strict=True)
    first = _first_states(before, reads, set(aligned), later)
    after = {a: b for b, a in before.items()}
    if not first or not all(state in after for state in first):
        return None
    updated = {state: after[state] for state in first}

    def is_outside(node: fx.Node) -> bool:
        return node in updated or node in reads or before.get(node, node) is node

    body = ancestors(list(updated.values()), is_outside)
    body += [y for node in body for y in node.users if y.target is operator.getitem and y not in body]
    used = [x for x in dict.fromkeys(x for node in body for x in node.all_input_nodes) if x in reads]
    steady = all(same_type(state, new) for state, new in updated.items())
    if not used or not steady or not set(updated.values()) <= set(body):
        return None
    loop = Loop(body, used, {state: before[state] for state in first}, updated)
    loop.steps = [{x: before.get(x) for x in used}]  # type: ignore[misc]
    return loop if all(loop.steps[0].values()) else None


def _do_the_same(a: fx.Node, b: fx.Node) -> bool:
    """The same operation on the same weights."""
    if a.op != "call_function" or signature(a, lambda _: None) != signature(b, lambda _: None):
        return False
    pairs = zip(operands(a), operands(b), strict=True)
    return all(x is y or y.op != "get_attr" for x, y in pairs)  # `x` may be a learned initial state


def _first_states(
    before: dict[fx.Node, fx.Node], reads: set[fx.Node], aligned: set[fx.Node], root: fx.Node
) -> list[fx.Node]:
    """The states after one step.

    An initial state may by chance be made as the later ones are, by a `tanh` say. It is told from the first
    step's own work by not depending on the sequence, while not being a plain function of one state.
    """
    fed = set(reads)
    for node in ancestors([root], reads.__contains__):
        if not fed.isdisjoint(node.all_input_nodes):
            fed.add(node)

    def is_state(b: fx.Node) -> bool:
        if b not in aligned:
            return b not in reads and before[b] is not b
        varying = sum(before[x] is not x for x in b.all_input_nodes)
        return before[b] not in fed and b in fed and (b.target in ACTIVATIONS or varying > 1)

    inner = ancestors([root], lambda b: is_state(b) or b not in aligned)
    return [x for x in dict.fromkeys(x for node in inner for x in node.all_input_nodes) if is_state(x)]


def _follow(loop: Loop, known: dict[tuple, fx.Node], reads: dict[Read | None, fx.Node]) -> bool:
    """Fill in `loop.steps`, by looking up the step's operations from the initial state on."""
    starts = {x: (read(first), stride([first, x]) or 0) for x, first in loop.steps.pop().items()}
    state = dict(loop.initial)
    while len(state) == len(loop.initial):
        step = dict(state)
        for x, (first, way) in starts.items():
            assert first is not None
            if found := reads.get(first._replace(step=first.step + way * len(loop.steps))):
                step[x] = found
        own = {*loop.body, *loop.reads, *loop.initial}
        for node in loop.body:
            if found := known.get(signature(node, lambda x: step.get(x) if x in own else x)):  # noqa: B023
                step[node] = found
        state = {old: step[new] for old, new in loop.updated.items() if new in step}
        uses_reads = any(node in step for x in loop.reads for node in loop.body if node in x.users)
        if not uses_reads or not all(x in step for x in loop.reads):
            break
        loop.steps.append(step)
    return len(loop.steps) >= MIN_STEPS and not _feeds_itself(loop)


def _feeds_itself(loop: Loop) -> bool:
    """Whether what would be the loop's operands needs a result of the loop."""
    needed = ancestors([*loop.shared, *loop.initial.values(), *loop.reads])
    results = {step[new] for step in loop.steps for new in loop.updated.values() if new in step}
    return not results.isdisjoint(needed)
