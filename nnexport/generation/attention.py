"""Bring causal self-attention, however it is written, into the one form that has a cache.

    softmax(mask(rope(q) @ repeat(rope(k)).T)) @ repeat(v)   becomes   attend(rotate(q), rotate(k), v)

Only the two products are found by structure. What lies between them, and before them, is run on probes: that
gives the mask, the scale and the rotation. Each replacement is then held to the nodes that it replaces.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from nnexport.compare.closeness import same
from nnexport.generation import operators
from nnexport.generation.timeline import Timeline, is_size, refusal
from nnexport.graph import positions
from nnexport.graph.graph import ancestors, arguments, same_shape, shape

aten = torch.ops.aten

_PRODUCTS = (aten.matmul.default, aten.bmm.default, aten.einsum.default)
_SOFTMAX = (aten.softmax.int, aten._softmax.default)
_VIEWS = {aten.reshape, aten.permute, aten.transpose, aten.unsqueeze, aten.squeeze, aten.clone, aten.alias}
# What rotary positions and repeated heads are written with.
_BEFORE_ATTENTION = {
    *_VIEWS,
    *(aten.expand, aten.repeat_interleave, aten.repeat, aten.index_select, aten._to_copy),
    *(aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.chunk, aten.unbind, operator.getitem),
    *(aten.cat, aten.stack, aten.flip, aten.neg, aten.mul, aten.div, aten.add, aten.sub),
    *(aten.view_as_complex, aten.view_as_real, aten.slice_scatter, aten.select_scatter, aten.copy),
}
_WEIGHTLESS = -500.0  # a key whose bias is this far below that of the query's own position
_MOST_SCORES = 1 << 26  # the mask is computed once at the full context; this bounds it
_PROBE_LENGTH, _ROWS_AT_ONCE = 23, 256
_EXACT = 1e-5  # a few roundings of each value, with no long sum
_NEARLY_ZERO = 1e-20  # some models take a score of exactly zero for masked
_UNKNOWN = "computes its attention in a way for which there is no cache"


class _Mask(NamedTuple):
    window: int  # how many positions a query sees, its own included; 0 for all
    relative: Tensor | None  # the bias of each head at each distance


class _Origin(NamedTuple):
    """Where the queries, keys or values come from, before they are rotated, scaled or repeated."""

    source: fx.Node
    heads: int
    factor: float = 1.0
    rotation: tuple[Tensor, Tensor, int] | None = None  # cos, sin, and whether the pairs are interleaved


@dataclass
class Site:
    """One attention of the sequence to itself. Without `scores`, it is `scaled_dot_product_attention`."""

    result: fx.Node
    query: fx.Node
    key: fx.Node
    value: fx.Node
    scores: fx.Node | None = None  # the product of queries and keys
    logits: fx.Node | None = None  # the softmax's input, or the mask of the fused operator
    normalized: bool = False  # the softmax is written out, so `logits` are the weights themselves


def _family(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", node.target)


def find_sites(line: Timeline) -> list[Site]:
    def is_square(node: fx.Node) -> bool:
        return node in line.stream and len(line.time_axes(node)) == 2

    sites = []
    for node in line.graph.nodes(positions.ATTENTION, *_PRODUCTS):
        operands = node.all_input_nodes
        if node.target is positions.ATTENTION:
            named = arguments(node)
            if named["key"] in line.stream and line.time_axes(named["key"]):
                sites.append(
                    Site(node, named["query"], named["key"], named["value"], None, named["attn_mask"])
                )
        elif len(operands) == 2 and not is_square(node) and sum(map(is_square, operands)) == 1:
            value, weights = sorted(operands, key=is_square)
            sites.append(_written_out(line, node, weights, value))
    for site in sites:
        for x in (site.query, site.key, site.value, site.result):
            if line.time_axis(x) is None or line.batch_axis(x) is None or len(shape(x)) < 3:
                raise refusal(site.result, _UNKNOWN)
        mask = [] if site.logits is None else _needed(site.logits, site.scores)
        if line.tokens in mask or not line.encoded.isdisjoint(x for x in mask if x.op == "placeholder"):
            raise refusal(
                site.result, "has a mask or a bias that depends on the input, not only on positions"
            )
    return sites


def _needed(node: fx.Node, given: fx.Node | None) -> list[fx.Node]:
    return ancestors([node], lambda x: x is given or is_size(x))


def _written_out(line: Timeline, result: fx.Node, weights: fx.Node, value: fx.Node) -> Site:
    def is_scores(node: fx.Node) -> bool:
        return node.target in _PRODUCTS and len(line.time_axes(node)) == 2

    between = ancestors([weights], lambda node: node not in line.stream or is_scores(node))
    scores = {x for node in between for x in node.all_input_nodes if x in line.stream and is_scores(x)}
    if not scores or len((product := max(scores)).all_input_nodes) > 2:
        raise refusal(result, _UNKNOWN)
    query, key = product.all_input_nodes[0], product.all_input_nodes[-1]
    softmax = max((node for node in between if node.target in _SOFTMAX and node > product), default=None)
    logits = weights if softmax is None else softmax.all_input_nodes[0]
    if len(line.time_axes(logits)) != 2:
        raise refusal(result, _UNKNOWN)
    return Site(result, query, key, value, product, logits, softmax is None)


def provable_length(line: Timeline, site: Site) -> int:
    """The longest sequence for which the mask can be computed whole."""
    if site.logits is None:
        return line.context
    heads = len(_bias(line, site, min(_PROBE_LENGTH, line.context)))
    return min(line.context, math.isqrt(_MOST_SCORES // heads) // 256 * 256)


def _bias(line: Timeline, site: Site, length: int, own_score: float = 0.0) -> Tensor:
    """(heads or 1, queries, keys): what the softmax gets if each query has a score with its own key alone."""
    assert site.logits is not None
    if site.scores is None:
        bias = line.value(site.logits, length)
        return bias.expand(*bias.shape[:-2], length, length).reshape(-1, length, length)
    sizes, time = line.sizes(site.scores, length), line.time_axes(site.scores)
    scores = torch.tensor(_NEARLY_ZERO).expand(length, length)
    scores = scores + own_score * torch.eye(length) if own_score else scores
    scores = scores[tuple(slice(None) if n in time else None for n in range(len(sizes)))]
    try:
        bias = line.value(site.logits, length, given={site.scores: scores})
        assert bias.numel() in (length**2, math.prod(sizes))
    except (RuntimeError, AssertionError):  # the heads are reshaped on the way, so all of them are needed
        bias = line.value(site.logits, length, given={site.scores: scores.expand(sizes)})
    bias = bias.movedim(line.time_axes(site.logits), (-2, -1)).reshape(-1, length, length)
    return bias.log() if site.normalized else bias


def _read_mask(line: Timeline, site: Site) -> _Mask:
    """The last query's row says how the bias depends on distance. Every other row has to agree."""
    length, is_causal = line.context, site.scores is None and arguments(site.result)["is_causal"]
    ahead = refusal(site.result, "looks ahead: its mask lets a position see later ones")
    if site.logits is None:
        if not is_causal:
            raise ahead
        return _Mask(0, None)
    bias = _bias(line, site, length)
    floor = -60.0 if site.normalized else _WEIGHTLESS  # a float32 weight can be little smaller

    def rows(start: int, stop: int) -> Tensor:
        block = bias[:, start:stop]
        block = torch.where(block, 0.0, -math.inf) if block.dtype == torch.bool else block.float()
        if is_causal:
            block = block.masked_fill(torch.arange(length) > torch.arange(start, stop)[:, None], -math.inf)
        own = block.diagonal(start, 1, 2)[..., None]
        if not (own > positions.MASKED).all():
            raise refusal(site.result, "hides a position from itself, which the cache's kernel cannot")
        return (block - own).clamp_(min=floor)

    last = rows(length - 1, length)[:, 0]
    shifted = torch.cat([last, torch.full_like(last[:, 1:], floor)], 1).unfold(1, length, 1)
    for start in range(0, length, _ROWS_AT_ONCE):
        stop = min(start + _ROWS_AT_ONCE, length)
        block, expected = rows(start, stop), shifted[:, length - stop : length - start].flip(1)
        if not (block - expected).abs_().max() <= 2e-3:
            if (block > floor).triu(start + 1).any():
                raise ahead
            raise refusal(site.result, "has a mask or a bias that depends on more than how far back a key is")
    line.tabulated, relative = True, last.flip(1)
    window = int((relative > floor).any(0).nonzero().max()) + 1
    relative = relative.masked_fill(relative <= floor, operators.HIDDEN)[:, :window]
    padded = torch.nn.functional.pad(relative, (0, length - window))
    return _Mask(window % length, padded if relative.any() else None)


def _read_scale(line: Timeline, site: Site) -> tuple[float, float]:
    """The factor of the scores, and the bound at which a tanh caps them."""
    if site.scores is None:
        return arguments(site.result)["scale"] or shape(site.query)[-1] ** -0.5, 0.0

    def response(score: float) -> float:
        before, after = (_bias(line, site, 2, x)[0, 1].double() for x in (0.0, score))
        return float((after - before)[1] - ((after - before)[0] if site.normalized else 0))

    small, large = response(8.0), -response(-1e6)
    if 0 < small < large < 1e4 * small:
        return large * math.atanh(small / large) / 8, large
    return small / 8, 0.0


def _signature(node: fx.Node | None, given: fx.Node | None) -> Any:
    """Equal for two layers that compute a mask or a rotation alike from `given`, so that it is read once."""
    numbers: dict[fx.Node, int] = {}
    steps = []

    def name(x: fx.Node) -> str:
        return f"%{numbers[x]}" if x in numbers else str(x.meta["val"] if is_size(x) else shape(x))

    for step in [] if node is None else _needed(node, given):
        steps.append((step.target, str(fx.node.map_arg((step.args, step.kwargs), name))))
        numbers[step] = len(numbers)
    return tuple(steps)


def _head_order(line: Timeline, node: fx.Node) -> list[int]:
    """The axes in the order batch, heads, time, width. It is a guess, which the comparisons test."""
    batch, time = line.batch_axis(node), line.time_axis(node)
    assert batch is not None and time is not None
    *heads, width = (n for n in range(len(shape(node))) if n not in (batch, time))
    return [batch, *heads, time, width]


def _by_head(line: Timeline, node: fx.Node, x: Tensor, rows: int) -> Tensor:
    """The value `x` of an operand of attention, as (batch, time, heads, width)."""
    x = x.permute(_head_order(line, node))
    return x.reshape(rows, -1, *x.shape[-2:]).transpose(1, 2)


def _token_order(line: Timeline, node: fx.Node) -> list[int] | None:
    """An order of the axes that begins with batch and time, if both stand alone."""
    batch, time = line.batch_axis(node), line.time_axis(node)
    if batch is None or time is None or line.sizes(node, 1)[batch] != 1:
        return None
    return [batch, time, *(n for n in range(len(shape(node))) if n not in (batch, time))]


def _inverse(order: list[int]) -> list[int]:
    return [order.index(n) for n in range(len(order))]


@dataclass
class Rewriter:
    line: Timeline
    visible: fx.Node | None = None  # (batch, time): the keys that are not padding
    _masks: dict[Any, _Mask] = field(default_factory=dict)
    _rotations: dict[Any, tuple[Tensor, Tensor, int]] = field(default_factory=dict)
    _tables: list[tuple[Tensor, fx.Node]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._length = min(_PROBE_LENGTH, self.line.context)

    def replace(self, site: Site) -> None:
        line, graph = self.line, self.line.graph
        is_causal = site.scores is None and arguments(site.result)["is_causal"]
        if (key := (_signature(site.logits, site.scores), is_causal)) not in self._masks:
            self._masks[key] = _read_mask(line, site)
        mask, (scale, softcap) = self._masks[key], _read_scale(line, site)
        if not self._agrees(site, mask, scale, softcap):
            site.query, site.key = site.key, site.query
            if not self._agrees(site, mask, scale, softcap):
                raise refusal(site.result, _UNKNOWN)
        query, keys, values = (list(self._origins(x)) for x in (site.query, site.key, site.value))
        pairs = ((k, v) for k in keys for v in values if k.heads == v.heads and v.factor == 1)
        q, (k, v) = query[0], next(pairs)
        with graph.editing(site.result):
            operands = [self._prepared(*x) for x in ((q, site.query), (k, site.key), (v, site.value))]
            settings = (q.heads, k.heads, scale * q.factor * k.factor, mask.window, softcap)
            y = line.call(operators.ATTEND, *operands, mask.relative, self.visible, *settings)
            graph.replace(site.result, self._laid_out(y, site.result, q.heads))
        line.refresh()
        self._skip_views(y)

    def _agrees(self, site: Site, mask: _Mask, scale: float, softcap: float) -> bool:
        line, operands = self.line, (site.query, site.key, site.value)
        if not 0 < scale < math.inf:
            return False
        given = {x: torch.randn(line.sizes(x, self._length, 2)) for x in operands}
        width = shape(site.query)[_head_order(line, site.query)[-1]]
        given[site.query].mul_(4 / scale / width**0.5)  # so that the softmax is far from uniform
        q, k, v = (_by_head(line, x, given[x], 2) for x in operands)
        heads, kv_heads = q.shape[2], k.shape[2]
        if heads % kv_heads or v.shape[2] != kv_heads or q.shape[3] != k.shape[3]:
            return False
        if mask.relative is not None and len(mask.relative) not in (1, heads):
            return False
        settings = (mask.relative, None, heads, kv_heads, scale, mask.window, softcap)
        (actual,) = operators.attend(q.flatten(2), k.flatten(2), v.flatten(2), *settings)
        expected = _by_head(line, site.result, line.value(site.result, self._length, 2, given), 2)
        return same(expected.flatten(2), actual)

    def _origins(self, operand: fx.Node) -> Iterator[_Origin]:
        """The values from which the kernel can make `operand` itself, earliest first."""
        line = self.line
        heads, width = _by_head(line, operand, torch.empty(line.sizes(operand, 1)), 1).shape[2:]

        def passable(node: fx.Node) -> bool:
            return _family(node) in _BEFORE_ATTENTION and not any(
                x in line.encoded and x not in line.stream for x in node.all_input_nodes
            )

        for source in reversed(list(line.dominators(operand, passable))):
            own, rest = divmod(math.prod(line.sizes(source, 1)), width)
            fits = source.meta["val"].dtype == torch.float32 and own and not rest and heads % own == 0
            if fits and _token_order(line, source) and (found := self._explain(source, operand, own)):
                yield found
        yield _Origin(operand, heads)

    def _through(self, source: fx.Node, operand: fx.Node, x: Tensor) -> Tensor:
        """`operand` as (batch, time, heads, width), if `source` is `x` in that layout."""
        line, (rows, length) = self.line, x.shape[:2]
        order, sizes = _token_order(line, source) or [], line.sizes(source, length, rows)
        laid_out = x.reshape([sizes[n] for n in order]).permute(_inverse(order)).contiguous()
        return _by_head(line, operand, line.value(operand, length, rows, {source: laid_out}), rows)

    def _explain(self, source: fx.Node, operand: fx.Node, heads: int) -> _Origin | None:
        length, context = self._length, self.line.context
        x = torch.randn(2, length, heads, math.prod(self.line.sizes(source, 1)) // heads)
        repeated = self._through(source, operand, x)
        group = repeated.shape[2] // heads
        y = repeated[:, :, ::group]
        if not torch.equal(y.repeat_interleave(group, 2), repeated):
            return None
        factor = float((x.double() * y).sum() / x.double().square().sum())
        if torch.equal(x, y) or (factor > 0 and not self._depends_on_position(operand, source)):
            return _Origin(source, heads, factor) if same(y, factor * x, _EXACT) else None
        changed = (x != y).flatten(0, 2).any(0).nonzero()
        half = int(changed.max()) // 2 + 1
        for interleaved in (0, 1) if x.shape[3] % 2 == 0 else ():
            first, second = operators.pair_slices(half, interleaved)
            probe = torch.zeros(x.shape[3]).index_fill(0, torch.arange(x.shape[3])[first], 1)
            if (key := (_signature(operand, source), heads, half, interleaved)) not in self._rotations:
                table = self._through(source, operand, probe.expand(1, context, heads, -1))[0, :, 0]
                self._rotations[key] = table[:, first].clone(), table[:, second].clone(), interleaved
            rotation = self._rotations[key]
            steps = torch.arange(length).expand(2, -1)
            (z,) = operators.rotate(x.flatten(2), steps, *rotation[:2], heads, interleaved)
            if same(y.flatten(2), z, _EXACT):
                return _Origin(source, heads, rotation=rotation)
        return None

    def _depends_on_position(self, operand: fx.Node, source: fx.Node) -> bool:
        line = self.line
        return any(x not in line.stream and line.time_axes(x) for x in _needed(operand, source))

    def _prepared(self, found: _Origin, operand: fx.Node) -> fx.Node:
        """The operand as (batch, time, heads * width)."""
        line, graph = self.line, self.line.graph
        sizes = [graph.size(line.tokens, 0), graph.size(line.tokens, 1)]
        width = math.prod(line.sizes(found.source, 1))
        if found.source is operand and found.rotation is None:
            x = self._permuted(operand, _head_order(line, operand))
            x = graph.call(aten.reshape.default, x, [sizes[0], found.heads, sizes[1], width // found.heads])
            x = self._permuted(x, [0, 2, 1, 3])
        else:
            x = self._permuted(found.source, _token_order(line, found.source) or [])
        x = x if len(shape(x)) == 3 else graph.call(aten.reshape.default, x, [*sizes, width])
        if found.rotation is None:
            return x
        tables = [self._table(found, operand, part) for part in (0, 1)]
        return line.call(operators.ROTATE, x, line.positions(), *tables, found.heads, found.rotation[2])

    def _permuted(self, x: fx.Node, order: list[int]) -> fx.Node:
        return x if order == sorted(order) else self.line.graph.call(aten.permute.default, x, order)

    def _table(self, found: _Origin, operand: fx.Node, part: int) -> fx.Node:
        """The cosines or the sines, as the model's own rotation of a constant. Equal tables are shared."""
        assert found.rotation is not None
        line, graph, values = self.line, self.line.graph, found.rotation[:2][part]
        if known := next((node for x, node in self._tables if torch.equal(x, values)), None):
            return known
        order, sizes = _token_order(line, found.source) or [], line.sizes(found.source, line.context)
        pairs = operators.pair_slices(values.shape[1], found.rotation[2])
        probe = torch.zeros(found.heads, math.prod(sizes) // line.context // found.heads)
        probe[:, pairs[0]] = 1
        everywhere = graph.call(aten.ge.Scalar, line.table_rows(line.context), 0)
        x = graph.call(aten.mul.Tensor, graph.call(aten.unsqueeze.default, everywhere, 1), probe.flatten())
        x = self._permuted(graph.call(aten.reshape.default, x, [sizes[n] for n in order]), _inverse(order))
        y = self._permuted(line.tabulate(operand, {found.source: x}), _head_order(line, operand))
        y = graph.call(aten.reshape.default, y, [-1, line.context, probe.shape[1]])
        y = graph.call(aten.select.int, y, 0, 0)
        table = graph.call(aten.slice.Tensor, y, 1, pairs[part].start, pairs[part].stop, pairs[part].step)
        self._tables.append((values, table))
        return table

    def _laid_out(self, y: fx.Node, result: fx.Node, heads: int) -> fx.Node:
        """`y`, which is (batch, time, heads * width), in the shape of `result`."""
        line, graph = self.line, self.line.graph
        order, rows, length = _head_order(line, result), *(graph.size(line.tokens, n) for n in (0, 1))
        y = graph.call(aten.reshape.default, y, [rows, length, heads, shape(y)[2] // heads])
        sizes = [-1, *(shape(result)[n] for n in order[1:-2]), length, shape(y)[3]]
        y = graph.call(aten.reshape.default, self._permuted(y, [0, 2, 1, 3]), sizes)
        return self._permuted(y, _inverse(order))

    def _skip_views(self, y: fx.Node) -> None:
        """The model merges the heads again, which the kernel has done already."""
        node, x = y, torch.randn(self.line.sizes(y, self._length, 2))
        while len(users := [user for user in node.users if not is_size(user)]) == 1:
            if _family(node := users[0]) not in _VIEWS:
                return
            if same_shape(shape(node), shape(y)) and torch.equal(
                self.line.value(node, self._length, 2, {y: x}), x
            ):
                self.line.graph.replace(node, y)
                return
