"""Merge summed convolutions of one input into one: the re-parameterization of RepVGG (Ding et al., 2021)."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from nnexport.graph.affine import NormAffine, read_affine
from nnexport.graph.graph import Graph, arguments, layers_of, shape, taps
from nnexport.graph.outcome import Applied, Outcome, Refused

aten = torch.ops.aten

_SIGNS: dict[Any, int] = {aten.add.Tensor: 1, aten.sub.Tensor: -1}
_REDUCTIONS = (aten.sum.dim_IntList, aten.mean.dim)


class _Window(NamedTuple):
    """Along one axis, output `i` reads the input at `i * stride + offset`, for each of `offsets`."""

    offsets: range
    stride: int
    after: int  # the padding at the end. That at the start is `-offsets[0]`

    @property
    def grid(self) -> tuple[int, int]:
        """Equal for windows whose outputs have one length, whatever the input's."""
        return self.stride, self.after - self.offsets[-1]


class _Term(NamedTuple):
    node: fx.Node
    factor: float


@dataclass(eq=False)
class _Branch:
    """scale * conv(x, weight) + shift. The identity is a depthwise 1x1 convolution, without `convolution`."""

    term: _Term
    nodes: list[fx.Node]
    x: fx.Node
    convolution: fx.Node | None
    weight: torch.Tensor
    scale: torch.Tensor
    shift: torch.Tensor
    windows: tuple[_Window, ...]
    groups: int
    padding_mode: str | None = None  # None if it does not pad

    @property
    def cost(self) -> int:
        """Multiplications for each output position."""
        return self.weight.numel() if self.convolution else 0


def merge_convolutions(graph: Graph) -> Iterator[Outcome]:
    """bn(conv(x, W3)) + bn(conv(x, W1)) + bn(x)   becomes   conv(x, W, b)

    Each kernel is scaled by its BatchNorm and added into W at the offsets that it reads, in float64.
    """
    made: list[torch.Tensor] = []
    for root in graph.nodes(*_SIGNS, *_REDUCTIONS):
        if not _operands(root) or _is_inner_sum(root):
            continue
        terms = list(_terms(root))
        merges = []
        for family in _families(graph, terms):
            for branches in _cheaper_groups(family):
                if _is_left_alone(branches):
                    continue
                weight, bias = (_stored_once(x.to(root.meta["val"].dtype), made) for x in _summed(branches))
                if weight.isfinite().all() and bias.isfinite().all():
                    merges.append((branches, weight, bias))
                else:
                    yield Refused(_names(branches), "the merged weights would not be finite")
            if len(kept := _separate(family)) > 1:
                yield Refused(_names(kept), _obstacle(kept))
        if merges:
            outcomes = [
                Applied(_names(merge[0]), "summed branches became one convolution") for merge in merges
            ]
            _rebuild(graph, root, terms, merges)
            yield from outcomes


def _operands(node: fx.Node) -> list[_Term]:
    """What `a + b`, `a - b` or `stack(...).sum(0)` adds up; nothing if `node` is no sum of float tensors."""
    args: Any = node.args
    terms = []
    if node.target in _SIGNS and isinstance(alpha := node.kwargs.get("alpha", 1), int | float):
        terms = [_Term(args[0], 1), _Term(args[1], _SIGNS[node.target] * alpha)]
    elif node.target in _REDUCTIONS and args[0].target is aten.stack.default and len(args[0].users) == 1:
        stack, reduction, rank = arguments(args[0]), arguments(node), len(shape(args[0]))
        if not reduction["keepdim"] and [n % rank for n in reduction["dim"] or ()] == [stack["dim"] % rank]:
            factor = 1 / len(stack["tensors"]) if node.target is aten.mean.dim else 1
            terms = [_Term(x, factor) for x in stack["tensors"]]
    nodes = [term.node for term in terms]
    if not terms or not all(isinstance(x, fx.Node) for x in nodes) or len(set(nodes)) < len(nodes):
        return []
    dtype = node.meta["val"].dtype
    is_alike = all(getattr(x.meta["val"], "dtype", None) == dtype for x in nodes)
    return terms if is_alike and dtype.is_floating_point else []


def _is_inner_sum(node: fx.Node) -> bool:
    """A sum that is a module's output is merged by itself, so that it can still be measured."""
    if len(node.users) != 1 or any(tap.side == "out" for tap in taps(node)):
        return False
    return bool(_operands(node) and _operands(next(iter(node.users))))


def _terms(root: fx.Node) -> Iterator[_Term]:
    pending = _operands(root)[::-1]
    while pending:
        term = pending.pop()
        if _is_inner_sum(term.node):
            pending += [_Term(x, factor * term.factor) for x, factor in _operands(term.node)[::-1]]
        else:
            yield term


def _families(graph: Graph, terms: Sequence[_Term]) -> list[list[_Branch]]:
    """The branches that read the same input, and give outputs of one shape."""
    families: dict[Hashable, list[_Branch]] = defaultdict(list)
    for term in terms:
        if len(sizes := shape(term.node)) > 2 and isinstance(sizes[1], int):
            branch = _branch(graph, term, sizes[1])
            families[branch.x, sizes[1], tuple(window.grid for window in branch.windows)].append(branch)
    return [family for family in families.values() if any(branch.convolution for branch in family)]


def _branch(graph: Graph, term: _Term, channels: int) -> _Branch:
    def varies(arg: Any) -> bool:
        return isinstance(arg, fx.Node) and graph.constant(arg) is None

    node, nodes = term.node, list[fx.Node]()
    scale = torch.full((channels,), term.factor, dtype=torch.float64)
    shift = torch.zeros_like(scale)
    while len(node.users) == 1 and (affine := read_affine(graph, node, varies)):
        if isinstance(affine, NormAffine) or affine.axis not in (None, 1):
            break
        shift = shift if affine.shift is None else shift + scale * affine.shift
        scale = scale if affine.scale is None else scale * affine.scale
        node, nodes = affine.x, [node, *nodes]

    args: Any = node.args
    rank = len(shape(node)) - 2
    is_convolution = node.target is aten.convolution.default and len(node.users) == 1 and not args[6]
    if not is_convolution or any(map(varies, args[1:3])) or node.all_input_nodes[1:2] != [args[1]]:
        ones = torch.ones(channels, *[1] * (rank + 1))
        return _Branch(
            term, nodes, node, None, ones, scale, shift, (_Window(range(1), 1, 0),) * rank, channels
        )
    weight, bias = graph.constant(args[1]), graph.constant(args[2])
    assert weight is not None
    x, pads, mode = _padded_input(node)
    strides, dilations = (list(sizes) * (rank // len(sizes)) for sizes in (args[3], args[5]))
    windows = tuple(
        _Window(range(-before, size * dilation - before, dilation), stride, after)
        for size, stride, dilation, (before, after) in zip(
            weight.shape[2:], strides, dilations, pads, strict=True
        )
    )
    shift = shift if bias is None else shift + scale * bias
    return _Branch(term, [node, *nodes], x, node, weight, scale, shift, windows, args[8], mode)


def _padded_input(convolution: fx.Node) -> tuple[fx.Node, list[tuple[int, int]], str | None]:
    """The input, the padding at both ends of each axis, and its mode, with that of an `F.pad` in front."""
    args: Any = convolution.args
    x, rank = args[0], len(shape(convolution)) - 2
    pads = [(n, n) for n in list(args[4]) * (rank // len(args[4]))]
    mode = "constant" if any(args[4]) else None
    while x.target in (aten.pad.default, aten.constant_pad_nd.default):
        named = arguments(x)
        sizes, its_mode = list(named["pad"]), named.get("mode", "constant")
        is_plain = len(sizes) <= 2 * rank and all(isinstance(n, int) and n >= 0 for n in sizes)
        if not is_plain or named["value"] or (any(sizes) and mode and {mode, its_mode} != {"constant"}):
            break
        mode = its_mode if any(sizes) else mode
        sizes += [0] * (2 * rank - len(sizes))  # they count from the last axis
        pads = [(a + c, b + d) for (a, b), c, d in zip(pads, sizes[-2::-2], sizes[::-2], strict=True)]
        x = named["input"]
    return x, pads, mode


def _covering(branches: Sequence[_Branch]) -> tuple[list[_Window], int]:
    """The smallest windows, and the most groups, that hold every branch's kernel."""
    windows = []
    for along in zip(*(branch.windows for branch in branches), strict=True):
        offsets = sorted({offset for window in along for offset in window.offsets})
        step = math.gcd(*(offset - offsets[0] for offset in offsets)) or 1
        after = max(window.after for window in along)
        windows.append(_Window(range(offsets[0], offsets[-1] + 1, step), along[0].stride, after))
    return windows, math.gcd(*(branch.groups for branch in branches))


def _modes(branches: Sequence[_Branch]) -> set[str]:
    return {branch.padding_mode for branch in branches if branch.padding_mode}


def _obstacle(branches: Sequence[_Branch]) -> str:
    windows, groups = _covering(branches)
    first = branches[0]
    channels = len(first.weight) * first.weight.shape[1] * first.groups // groups
    if len(_modes(branches)) > 1:
        return "the branches pad in different ways"
    if channels * math.prod(len(window.offsets) for window in windows) > sum(x.cost for x in branches):
        return "one kernel that covers every branch would be larger and slower"
    return ""


def _cheaper_groups(family: Sequence[_Branch]) -> list[list[_Branch]]:
    """All branches together if that is cheaper. Else each joins the first larger ones that it can."""
    if not _obstacle(family):
        return [list(family)]
    groups: list[list[_Branch]] = []
    for branch in sorted(family, key=lambda branch: -branch.cost):
        if group := next((group for group in groups if not _obstacle([*group, branch])), None):
            group.append(branch)
        else:
            groups.append([branch])
    return groups


def _separate(family: Sequence[_Branch]) -> list[_Branch]:
    """The convolutions that cannot join each other."""
    return [group[0] for group in _cheaper_groups(family) if group[0].convolution and _obstacle(family)]


def _is_left_alone(branches: Sequence[_Branch]) -> bool:
    """Kernels of one geometry are for `merge_linears`. A plain residual `x` around them stays an addition,
    unless they are depthwise: it costs little, and in int8 its ones would set the scale of many weights.
    """
    convolutions = [branch for branch in branches if branch.convolution]
    if len({(branch.windows, branch.groups) for branch in convolutions}) != 1:
        return not convolutions
    identities = [branch for branch in branches if not branch.convolution]
    is_depthwise = convolutions[0].weight.shape[1] == 1
    return not any(branch.nodes or is_depthwise for branch in identities)


def _summed(branches: Sequence[_Branch]) -> tuple[torch.Tensor, torch.Tensor]:
    windows, groups = _covering(branches)
    outputs, inputs = len(branches[0].weight), branches[0].weight.shape[1] * branches[0].groups
    sizes = [len(window.offsets) for window in windows]
    weight = torch.zeros(outputs, inputs // groups, *sizes, dtype=torch.float64)
    for branch in branches:
        places = [
            slice(whole.index(own[0]), whole.index(own[-1]) + 1, max(own.step // whole.step, 1))
            for own, whole in ((a.offsets, b.offsets) for a, b in zip(branch.windows, windows, strict=True))
        ]
        scaled = branch.weight * branch.scale.view(-1, *[1] * (len(sizes) + 1))
        height, width = outputs // branch.groups, inputs // branch.groups
        for number, block in enumerate(scaled.split(height)):
            row, column = number * height, number * width % (inputs // groups)
            weight[row : row + height, column : column + width, *places] += block
    return weight, torch.stack([branch.shift for branch in branches]).sum(0)


def _stored_once(tensor: torch.Tensor, made: list[torch.Tensor]) -> torch.Tensor:
    """A block that runs several times keeps one set of weights."""
    made.append(tensor)
    return next(x for x in made if x is tensor or (x.dtype == tensor.dtype and torch.equal(x, tensor)))


def _rebuild(
    graph: Graph,
    root: fx.Node,
    terms: Sequence[_Term],
    merges: Sequence[tuple[list[_Branch], torch.Tensor, torch.Tensor]],
) -> None:
    parts = []
    for branches, weight, bias in merges:
        with graph.editing(root, doing=[node for branch in branches for node in branch.nodes]):
            parts.append(_Term(_convolution(graph, branches, weight, bias), 1))
        terms = [term for term in terms if all(term is not branch.term for branch in branches)]
    total = parts[0].node
    with graph.editing(root):
        for node, factor in [*parts[1:], *terms]:
            total = graph.call(aten.add.Tensor, total, node, **({} if factor == 1 else {"alpha": factor}))
    graph.replace(root, total)


def _convolution(
    graph: Graph, branches: Sequence[_Branch], weight: torch.Tensor, bias: torch.Tensor
) -> fx.Node:
    windows, groups = _covering(branches)
    x, (mode,) = branches[0].x, _modes(branches) or {"constant"}
    ends = [(-window.offsets[0], window.after) for window in windows]
    padding = [min(pair) if mode == "constant" else 0 for pair in ends]
    rest = [n - own for pair, own in zip(ends[::-1], padding[::-1], strict=True) for n in pair]
    if any(rest):
        x = graph.call(aten.pad.default, x, rest, mode)
    strides, dilations = [window.stride for window in windows], [window.offsets.step for window in windows]
    options = strides, padding, dilations, False, [0] * len(windows), groups
    return graph.call(aten.convolution.default, x, weight, bias, *options)


def _names(branches: Sequence[_Branch]) -> list[str]:
    names = layers_of(*(node for branch in branches for node in branch.nodes))
    return [name for name in names if name] or names
