"""Rewrite a graph until only attention and recurrences connect its positions, and show that this is so."""

import bisect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from nnexport.compare.closeness import same
from nnexport.generation import attention, operators
from nnexport.generation.convolutions import cache_convolutions
from nnexport.generation.timeline import Timeline, is_size, is_tensor, refusal
from nnexport.graph import positions
from nnexport.graph.graph import Graph, absorbed, ancestors, arguments, shape, taps
from nnexport.graph.recurrent.scan import SCAN
from nnexport.graph.recurrent.standard import RECURRENCE

aten = torch.ops.aten

_FILLS = {aten.zeros_like: 0, aten.ones_like: 1, aten.new_zeros: 0, aten.new_ones: 1}
_FILLS |= dict.fromkeys((aten.empty_like, aten.new_empty, aten.full_like, aten.new_full), 0)
_LIKE_ANOTHER = {
    aten.expand_as.default: aten.expand.default,
    aten.view_as.default: aten.reshape.default,
    aten.reshape_as.default: aten.reshape.default,
}
_SHORT = 24  # the length of the experiments


@dataclass
class Derived:
    context: int | None  # the most tokens that it takes
    recurrences: set[str]  # the nodes whose state is carried from step to step
    padding_token: int | None  # the model hides it from attention by itself


def derive(graph: Graph, tokens: str, vocabulary: int, limit: int | None, longest: int) -> Derived:
    """`limit` is the model's own, if one is known. Tables and masks are made for at most `longest` tokens."""
    _separate_sizes_from_values(graph)
    line = Timeline(graph, tokens, vocabulary)
    line.context = _longest_that_runs(line, min(limit or longest, longest))
    is_limited = limit is not None or line.context < longest
    _refuse_looking_ahead(line)
    _refuse_factors_of_length(line)
    padding_token, visible = _take_out_padding(line)
    sites = attention.find_sites(line)
    line.context = min([line.context, *(attention.provable_length(line, site) for site in sites)])
    rewriter = attention.Rewriter(line, visible)
    for number in range(len(sites)):  # an operand may have been the result of the one before
        rewriter.replace(sites[number] if _is_intact(sites[number]) else attention.find_sites(line)[0])
    _look_up_positions(line)
    recurrences = [node for node in graph.nodes(RECURRENCE, SCAN) if _runs_along_time(line, node)]
    _refuse_other_mixing(line, cache_convolutions(line))
    _mark_wanted_logits(line)
    graph.tidy()
    context = line.context if is_limited or line.tabulated else None
    return Derived(context, {node.name for node in recurrences}, padding_token)


def _is_intact(site: attention.Site) -> bool:
    return all(x.users for x in (site.query, site.key, site.value))


def _separate_sizes_from_values(graph: Graph) -> None:
    """`ones_like(x)` depends on no value of `x`, and `baddbmm` hides a mask inside a product."""
    for node in graph.nodes():
        family = getattr(node.target, "overloadpacket", None)
        args: Any = node.args
        with graph.editing(node):
            if family in _FILLS:
                named, value = arguments(node), node.meta["val"]
                sizes = named["size"] if "size" in named else _sizes(graph, args[0])
                fill = named.get("fill_value", _FILLS[family])
                new = graph.call(aten.full.default, sizes, fill, dtype=value.dtype, device=value.device)
            elif node.target in _LIKE_ANOTHER:
                new = graph.call(_LIKE_ANOTHER[node.target], args[0], _sizes(graph, args[1]))
            elif node.target is aten.type_as.default:
                new = graph.call(aten._to_copy.default, args[0], dtype=node.meta["val"].dtype)
            elif node.target is aten.baddbmm.default:
                named = arguments(node)
                new = graph.call(aten.mul.Tensor, graph.call(aten.bmm.default, *args[1:3]), named["alpha"])
                if named["beta"]:
                    new = graph.call(
                        aten.add.Tensor, new, graph.call(aten.mul.Tensor, args[0], named["beta"])
                    )
            else:
                continue
            graph.replace(node, new)


def _sizes(graph: Graph, x: fx.Node) -> list[Any]:
    return [graph.size(x, axis) for axis in range(len(shape(x)))]


def _positional(line: Timeline) -> list[fx.Node]:
    """The values that depend on the length but not on the tokens, where they meet those that do."""
    return [
        node
        for node in line.graph.nodes()
        if node in line.timed and node not in line.stream and is_tensor(node)
        if not line.stream.isdisjoint(node.users)
    ]


def _longest_that_runs(line: Timeline, longest: int) -> int:
    """A table of positions ends somewhere."""
    rows = [node for node in _positional(line) if len(line.time_axes(node)) == 1]

    def fails(length: int) -> bool:
        try:
            found = ((node, x) for node, x in line.run(rows, length) if node in rows)
            return any(list(x.shape) != line.sizes(node, length) for node, x in found)
        except (IndexError, RuntimeError):
            return True

    known = line.graph.example[line.name].shape[1]
    return known + bisect.bisect(range(known + 1, longest), False, key=fails) if fails(longest) else longest


def _refuse_looking_ahead(line: Timeline) -> None:
    """In a causal model, what is computed for the first tokens stays the same when more of them follow."""
    length, logits = min(_SHORT, line.context), line.graph.results()[0]
    tokens, fewer = line.random_tokens(2, length), length // 2

    def first_positions(count: int) -> dict[fx.Node, Tensor]:
        values = line.run([logits], count, 2, {line.tokens: tokens[:, :count]})
        found = ((node, x, line.time_axis(node)) for node, x in values if node in line.stream)
        return {node: x.narrow(axis, 0, fewer).clone() for node, x, axis in found if axis is not None}

    try:
        short, long = first_positions(fewer), first_positions(length)
    except (IndexError, RuntimeError):  # it takes only some lengths, and the later checks will say so
        return
    changed = [node for node in short if not same(short[node], long[node])]
    if logits in changed or (logits not in short and any(map(taps, changed))):
        raise refusal(changed[0], "looks ahead: its result at a position changes with the tokens after it")


def _refuse_factors_of_length(line: Timeline) -> None:
    """Attention's scale is read once, and a cached key keeps its own, so neither may follow the length."""
    lengths = sorted({min(_SHORT, line.context), line.context // 2 + 1, line.context})
    for node in line.graph.nodes():
        users = [user for user in node.users if user in line.stream and positions.is_pointwise(user)]
        if users and node in line.timed and node not in line.stream and not line.time_axes(node):
            found = (
                line.size(node.meta["val"], n) if is_size(node) else line.value(node, n) for n in lengths
            )
            first, *others = map(torch.as_tensor, found)
            if not all(same(first, other) for other in others):
                raise refusal(users[0], "uses a value that changes with the length of the sequence")


def _take_out_padding(line: Timeline) -> tuple[int | None, fx.Node | None]:
    """`ids != pad` in a mask: the attention mask will say that, so the model need not see the comparison."""
    graph, found = line.graph, dict[fx.Node, int]()
    for node in graph.nodes(aten.eq.Scalar, aten.ne.Scalar):
        between = ancestors(node.all_input_nodes, lambda x: x not in line.stream)
        views = (aten.unsqueeze.default, aten.reshape.default, aten.transpose.int, aten.slice.Tensor)
        if between and all(x is line.tokens or x.target in views for x in between):
            token = node.args[1]
            found |= {node: token} if isinstance(token, int) and _only_masks(line, node) else {}
    if len(tokens := set(found.values())) != 1:
        return None, None
    for node in found:
        with graph.editing(node):
            sizes, fill = _sizes(graph, node.all_input_nodes[0]), node.target is aten.ne.Scalar
            graph.replace(node, graph.call(aten.full.default, sizes, fill, dtype=torch.bool))
    with graph.editing(next(graph.nodes()), doing=[line.tokens]):
        visible = graph.call(aten.ne.Scalar, line.tokens, min(tokens))
    line.refresh()
    return min(tokens), visible


def _only_masks(line: Timeline, start: fx.Node) -> bool:
    """Whether it ends in the masks of attention, and nowhere else."""
    pending, seen = [start], {start}
    while pending:
        node = pending.pop()
        for user in (x for x in node.users if x not in seen and not is_size(x)):
            is_mask = user.target is positions.ATTENTION and arguments(user)["attn_mask"] is node
            if is_mask or len(line.time_axes(user)) == 2:
                continue
            if user.op == "output" or len(line.stream.intersection(user.all_input_nodes)) > 1:
                return False
            seen.add(user)
            pending.append(user)
    return True


def _look_up_positions(line: Timeline) -> None:
    """f(arange(length))   becomes   f(arange(context))[position_ids]"""
    graph, short = line.graph, min(_SHORT, line.context) // 2
    for node in _positional(line):
        users = sorted(line.stream.intersection(node.users))
        axis, whole, part = line.time_axis(node), line.value(node, line.context), line.value(node, short)
        if not line.time_axes(node) and same(whole, part):
            continue
        if axis is None or not same(whole.narrow(axis, 0, short), part):
            raise refusal(users[0], "uses a value that changes with the length of the sequence")
        if torch.equal(whole, whole.narrow(axis, 0, 1).expand_as(whole)):
            continue
        if node in line.encoded:
            raise refusal(users[0], "uses a value that depends on both the position and the other inputs")
        for user in users:
            with graph.editing(user, doing=[node]):
                user.replace_input_with(node, rows := _looked_up(line, node, user))
        if not node.users:
            graph.replace(node, rows)
            rows.meta["taps"] = absorbed(taps(rows))  # it has a row for each sequence, where `node` had one
    graph.tidy()
    line.refresh()


def _looked_up(line: Timeline, node: fx.Node, user: fx.Node) -> fx.Node:
    """Each row has its own positions, so the value gains the batch axis along which `user` broadcasts it."""
    graph, time, batch = line.graph, line.time_axis(node), line.batch_axis(node)
    assert time is not None
    sizes, repeats = line.sizes(node, line.context), 1
    if batch is None and is_tensor(user) and (batch := line.batch_axis(user)) is not None:
        added = len(shape(user)) - len(sizes)
        sizes, time, repeats = [1] * added + sizes, time + added, line.sizes(user, 1)[batch]
    if batch is None or batch == time or time < 0 or (repeats > 1 and sizes[batch] > 1):
        raise refusal(user, "uses its positions in a way that cannot be looked up for each row")
    table = graph.call(aten.reshape.default, line.tabulate(node), sizes)
    order = [time, batch, *(n for n in range(len(sizes)) if n not in (time, batch))]
    table = graph.call(
        aten.reshape.default, graph.call(aten.permute.default, table, order), [line.context, -1]
    )
    rows, length = _sizes(graph, line.tokens)
    y = graph.call(aten.embedding.default, table, line.positions())
    y = graph.call(aten.reshape.default, y, [rows, length, *(sizes[n] for n in order[1:])])
    if (merged := max(repeats, sizes[batch])) > 1:  # the heads share that axis
        y = graph.call(aten.expand.default, y, [rows, length, merged, *shape(y)[3:]])
        y = graph.call(aten.transpose.int, y, 0, 1)
        y = graph.call(aten.reshape.default, y, [length, -1, *shape(y)[3:]])
    else:
        y, order = graph.call(aten.squeeze.dim, y, 2), [batch, time, *order[2:]]
    return graph.call(aten.permute.default, y, [order.index(n) for n in range(len(order))])


def _runs_along_time(line: Timeline, node: fx.Node) -> bool:
    args: Any = node.args
    sequence, forward = (args[2][0], not args[4]) if node.target is SCAN else (args[0], args[7] == "forward")
    if line.time_axis(sequence) == 0 and not forward:
        raise refusal(node, "looks ahead: it reads the sequence backwards")
    return line.time_axis(sequence) == 0


def _refuse_other_mixing(line: Timeline, cached: set[fx.Node]) -> None:
    """Apart from attention, recurrences and what is `cached`, every node has to treat each position alone.

    What an operation without a formula does shows when the decoder is compared with `forward`.
    """
    for node in (node for node in line.graph.nodes() if node in line.stream and node not in cached):
        sizes = [shape(node)[axis] for axis in line.time_axes(node)]
        is_resized = any(line.size(n, 1 << 20) != line.size(n, 1) << 20 for n in sizes)
        if len(sizes) > 1 or is_resized or _mixes_positions(line, node):
            raise refusal(node, "combines positions in a way for which there is no cache")


def _mixes_positions(line: Timeline, node: fx.Node) -> bool:
    """What keeps their number only moves them, if it reshapes, joins or slices. A step has `x[:, -1]`."""
    if node.target in (aten.reshape.default, aten.cat.default) or not (formula := positions.formula(node)):
        return False
    if node.target in (aten.select.int, aten.slice.Tensor):
        first = arguments(node)["index" if node.target is aten.select.int else "start"]
        if line.time_axes(node) or isinstance(first, fx.Node) or first == -1:
            return False
    return any(
        formula.destination(labels[axis]) is None
        for arg, labels in zip(node.args, formula.operands, strict=False)
        for x in (arg if isinstance(arg, list | tuple) else [arg])
        if labels and isinstance(x, fx.Node) and x in line.stream
        for axis in line.time_axes(x)
    )


def _mark_wanted_logits(line: Timeline) -> None:
    """head(x)   becomes   head(kept(x)), so that a prompt costs the logits of its last position alone."""
    graph, logits = line.graph, line.graph.results()[0]
    if not line.time_axes(logits):
        return

    def takes_any_length(node: fx.Node) -> bool:
        sized = any(x in line.timed and x not in line.stream for x in node.all_input_nodes)
        mixes = node.target in (operators.ATTEND, operators.POSITIONS, aten.conv1d.default, RECURRENCE, SCAN)
        return not mixes and (not sized or node.target is aten.reshape.default)

    start, tail = logits, list[fx.Node]()
    for node in line.dominators(logits, takes_any_length):
        if line.time_axis(node) is not None and node is not line.tokens:
            start, tail = node, ancestors([logits], lambda x, node=node: x is node or x not in line.stream)  # type: ignore[misc]
            if any(x.target is aten.linear.default for x in tail):
                break
    for node in (node for node in tail if node.target is aten.reshape.default):
        sizes = zip(arguments(node)["shape"], shape(node), strict=True)
        with graph.editing(node):
            known = [
                -1
                if line.counts_time(size)
                else size
                if isinstance(size, int)
                else graph.size(line.tokens, 0)
                for _, size in sizes
            ]
        node.args = (node.args[0], known)
    with graph.editing(start.next, doing=[start]):
        kept = line.call(operators.KEPT, start, line.time_axis(start))
    for user in tail or [graph.module.graph.output_node()]:
        user.replace_input_with(start, kept)
