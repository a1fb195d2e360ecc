"""Replace hand-written GELU, hard-swish and LayerNorm by the single operations that runtimes have."""

import math
import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from nnexport.graph.graph import Graph, ancestors, arguments, layers_of, same, same_type, shape
from nnexport.graph.outcome import Applied, Outcome, Refused

aten = torch.ops.aten

_ADD = (aten.add.Tensor, aten.add.Scalar)
_SUBTRACT = (aten.sub.Tensor, aten.sub.Scalar)
_MULTIPLY = (aten.mul.Tensor, aten.mul.Scalar)
_DIVIDE = (aten.div.Tensor, aten.div.Scalar)
_ARITHMETIC = (*_ADD, *_SUBTRACT, *_MULTIPLY, *_DIVIDE, aten.pow.Tensor_Scalar, aten.square.default)

# A polynomial in x and g: {(i, j): c} is the sum of c * x**i * g**j.
_Coefficients = dict[tuple[int, int], float]
_X: _Coefficients = {(1, 0): 1.0}
_G: _Coefficients = {(0, 1): 1.0}

_DEEPEST = 10  # operations between a formula's result and its variables
_ROUNDING = torch.finfo(torch.float32).eps  # how far a constant may be from the true one
_NEAR_MISS = 0.01
_LONGEST = 8  # operations that are tried on each side of a formula's core


class _Formula(NamedTuple):
    """`result(x, g)` with `g = core(inner(x))` equals `target(x, **options)`."""

    name: str
    inner: _Coefficients
    result: _Coefficients
    target: Any
    options: dict[str, str]


_SLOPE = math.sqrt(2 / math.pi)
_HALF_X_TIMES_ONE_PLUS_G = {(1, 0): 0.5, (1, 1): 0.5}
_GELU = _Formula("GELU", {(1, 0): math.sqrt(0.5)}, _HALF_X_TIMES_ONE_PLUS_G, aten.gelu.default, {})
_TANH_GELU = _GELU._replace(
    inner={(1, 0): _SLOPE, (3, 0): _SLOPE * 0.044715}, options={"approximate": "tanh"}
)
_HARDSWISH = _Formula("hard-swish", {(1, 0): 1, (0, 0): 3}, {(1, 1): 1 / 6}, aten.hardswish.default, {})
_BY_CORE: dict[Any, _Formula] = {
    aten.erf.default: _GELU,
    aten.tanh.default: _TANH_GELU,
    aten.relu6.default: _HARDSWISH,
    aten.hardsigmoid.default: _HARDSWISH._replace(inner=_X, result={(1, 1): 1}),
}
_CLAMPS = (aten.clamp.default, aten.hardtanh.default)
_VARIANCES = (aten.var.dim, aten.var.correction)
_VARIANCES_WITH_MEAN = (aten.var_mean.dim, aten.var_mean.correction)


def fuse_activations(graph: Graph) -> Iterator[Outcome]:
    """0.5 * x * (1 + erf(x / sqrt(2)))              becomes   gelu(x), and so does the tanh form
    x * relu6(x + 3) / 6                          becomes   hardswish(x)
    (x - mean) / sqrt(variance + eps) * w + b     becomes   layer_norm(x, w, b, eps)
    """
    for core in graph.nodes(*_BY_CORE, *_CLAMPS):
        yield from _fuse_activation(graph, core)
    for spread in graph.nodes(*_ADD):
        yield from _fuse_layer_norm(graph, spread)


def _fuse_activation(graph: Graph, core: fx.Node) -> Iterator[Outcome]:
    if core.target in _CLAMPS and core.args[1:] != (0, 6):
        return
    formula = _BY_CORE.get(core.target, _HARDSWISH)
    for x in _sources(core.all_input_nodes[0]):
        inner = _mismatch(_polynomial(graph, core.args[0], {x: _X}), formula.inner)
        for result in _chain(core) if inner < _NEAR_MISS else ():
            found = _polynomial(graph, result, {x: _X, core: _G})
            outer = _mismatch(found, formula.result)
            if outer < _NEAR_MISS and same_type(result, x):
                parts = _between(x, result)
                if max(inner, outer) > _ROUNDING:
                    reason = f"its constants differ from {formula.name}'s by more than float32 rounding"
                    yield Refused(layers_of(*parts), reason)
                else:
                    yield _fuse(graph, formula.name, parts, formula.target, x, **formula.options)
                return


def _sources(node: fx.Node) -> list[fx.Node]:
    """`node` and what it is computed from by arithmetic, nearest first."""
    found = [node]
    for current in found:
        if current.target in _ARITHMETIC and len(found) < 2 * _LONGEST:
            found += [arg for arg in current.all_input_nodes if arg not in found]
    return found


def _chain(node: fx.Node) -> list[fx.Node]:
    """Its only user, that one's only user, and so on."""
    chain = [node]
    while len(chain[-1].users) == 1 and len(chain) <= _LONGEST:
        chain += chain[-1].users
    return [link for link in chain[1:] if link.op != "output"]


def _between(x: fx.Node, result: fx.Node) -> list[fx.Node]:
    """The nodes that make `result` from `x`, in order."""
    parts: list[fx.Node] = []
    for node in sorted(ancestors([result], lambda node: not node > x)):
        if any(arg is x or arg in parts for arg in node.all_input_nodes):
            parts.append(node)
    return parts


def _fuse(graph: Graph, name: str, parts: list[fx.Node], target: Any, *args: Any, **options: Any) -> Outcome:
    names = layers_of(*parts)
    with graph.editing(parts[-1], doing=parts):
        graph.replace(parts[-1], graph.call(target, *args, **options))
    return Applied(names, f"a spelled-out {name} became one operation")


def _fuse_layer_norm(graph: Graph, spread: fx.Node) -> Iterator[Outcome]:
    """`spread` may be `variance + eps`.

    A variance over n - 1 is k times the plain one, and 1 / sqrt(k v + eps) = k**-0.5 / sqrt(v + eps / k).
    """
    for variance, addend in _both_ways(spread, _ADD):
        found, eps = _variance_of(variance), _number(graph, addend)
        if found is None or eps is None or eps < 0:
            continue
        x, k = found
        for result in reversed(_chain(spread)):
            weight = _norm_weight(graph, result, x, spread)
            if weight is not None and same_type(result, x):
                result, bias = _with_bias(graph, result, x)
                weight, bias = (vector.to(x.meta["val"].dtype) for vector in (weight / math.sqrt(k), bias))
                args = (x, [len(weight)], weight, bias, eps / k)
                yield _fuse(graph, "LayerNorm", _between(x, result), aten.layer_norm.default, *args)
                return


def _both_ways(node: Any, targets: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    return [node.args[:2], node.args[1::-1]] if _is_plain(node, targets) else []


def _over_last_axis(node: Any, targets: tuple[Any, ...], piece: int) -> fx.Node | None:
    """The statistic that `node` is (or is this piece of), if it spans a fixed last axis and keeps it."""
    if not isinstance(node, fx.Node):
        return None
    if node.target is operator.getitem and node.args[1] == piece:
        node, targets = node.all_input_nodes[0], _VARIANCES_WITH_MEAN
    if node.target not in targets:
        return None
    named = arguments(node)
    sizes = shape(named["input"])
    last = bool(sizes) and list(named["dim"] or ()) in ([-1], [len(sizes) - 1])
    return node if last and named["keepdim"] and isinstance(sizes[-1], int) else None


def _centred(node: Any) -> fx.Node | None:
    """The `x` of `x - mean(x)`."""
    mean = _over_last_axis(node.args[1], (aten.mean.dim,), piece=1) if _is_plain(node, _SUBTRACT) else None
    return mean.all_input_nodes[0] if mean and mean.args[0] is node.args[0] else None


def _variance_of(node: Any) -> tuple[fx.Node, float] | None:
    """`x` and `k`, where `node` is `k` times the variance of `x` over its last axis."""
    statistic = _over_last_axis(node, (aten.mean.dim, *_VARIANCES), piece=0)
    if statistic is None:
        return None
    named = arguments(statistic)
    source = named["input"]
    if statistic.target is aten.mean.dim:
        squared = _exponent(source) == 2 or (source.target in _MULTIPLY and len(set(source.args)) == 1)
        x = _centred(source.args[0]) if squared else None
        return (x, 1.0) if x else None
    correction = named.get("correction", named.get("unbiased"))
    count, lost = shape(source)[-1], 1 if correction is None else correction
    return (_centred(source) or source, count / (count - lost)) if count > lost else None


def _norm_weight(graph: Graph, result: fx.Node, x: fx.Node, spread: fx.Node) -> torch.Tensor | None:
    """`w`, where `result` is `w * (x - mean) / sqrt(spread)` in any order."""
    weight, centred, others = torch.ones(shape(x)[-1], dtype=torch.float64), [], []
    for factor, power in _factors(result, spread, 1):
        if _centred(factor) is x:
            centred.append(power)
        elif (vector := _per_feature(graph, factor, x)) is not None:
            weight = weight * vector**power
        else:
            others.append((factor, power))
    return weight if centred == [1] and others == [(spread, -0.5)] and weight.isfinite().all() else None


def _factors(arg: Any, spread: fx.Node, power: float) -> list[tuple[Any, float]]:
    """A product's factors with their powers. Only `spread` is known to be positive, and so to have roots."""
    if not isinstance(arg, fx.Node):
        return [(arg, power)]
    if arg.target in (*_MULTIPLY, *_DIVIDE):
        sign = 1 if arg.target in _MULTIPLY else -1
        return _factors(arg.args[0], spread, power) + _factors(arg.args[1], spread, sign * power)
    exponent = _exponent(arg)
    if exponent == -1 or (isinstance(exponent, float) and arg.args[0] is spread):
        return _factors(arg.args[0], spread, power * exponent)
    return [(arg, power)]


def _with_bias(graph: Graph, result: fx.Node, x: fx.Node) -> tuple[fx.Node, torch.Tensor]:
    for user in _chain(result)[:1]:
        for own, other in _both_ways(user, _ADD):
            if own is result and (bias := _per_feature(graph, other, x)) is not None and same_type(user, x):
                return user, bias
    return result, torch.zeros(shape(x)[-1])


def _per_feature(graph: Graph, arg: Any, x: fx.Node) -> torch.Tensor | None:
    """A constant that varies along the last axis at most, as one float64 number for each feature."""
    value = torch.tensor(arg, dtype=torch.float64) if isinstance(arg, int | float) else graph.constant(arg)
    if value is None or math.prod(value.shape[:-1]) != 1:
        return None
    features = shape(x)[-1]
    return value.double().flatten().expand(features).clone() if value.numel() in (1, features) else None


def _number(graph: Graph, arg: Any) -> float | None:
    """The value of a Python number, or of a constant tensor with one element."""
    if isinstance(arg, int | float):
        return float(arg)
    value = arg.meta.get("val") if isinstance(arg, fx.Node) else None
    if not isinstance(value, torch.Tensor) or not all(same(size, 1) for size in shape(arg)):
        return None
    constant = graph.constant(arg)
    return None if constant is None or constant.is_complex() else float(constant)


def _exponent(node: Any) -> Any:
    """The power to which this node raises its first argument; None if it does something else."""
    powers = {aten.square.default: 2, aten.sqrt.default: 0.5, aten.rsqrt.default: -0.5}
    if node.target is aten.pow.Tensor_Scalar:
        return node.args[1]
    return -1 if node.target is aten.reciprocal.default else powers.get(node.target)


def _is_plain(node: Any, targets: tuple[Any, ...]) -> bool:
    """One of `targets`, without a factor such as `alpha`."""
    return isinstance(node, fx.Node) and node.target in targets and arguments(node).get("alpha", 1) == 1


def _polynomial(
    graph: Graph, arg: Any, known: dict[fx.Node, _Coefficients], depth: int = 0
) -> _Coefficients | None:
    """`arg` in terms of the `known` nodes; None if it depends on anything else, or is no polynomial."""
    if arg in known:
        return known[arg]
    if (value := _number(graph, arg)) is not None:
        return {(0, 0): value}
    if depth > _DEEPEST or not _is_plain(arg, _ARITHMETIC):
        return None
    left = _polynomial(graph, arg.args[0], known, depth + 1)
    if left is None:
        return None
    if (power := _exponent(arg)) is not None:
        return {2: _times(left, left), 3: _times(left, _times(left, left))}.get(power)
    if arg.target in _DIVIDE:
        divisor = _number(graph, arg.args[1])
        return _times(left, {(0, 0): 1 / divisor}) if divisor else None
    right = _polynomial(graph, arg.args[1], known, depth + 1)
    if right is None:
        return None
    if arg.target in _MULTIPLY:
        return _times(left, right)
    sign = 1 if arg.target in _ADD else -1
    return {term: left.get(term, 0) + sign * right.get(term, 0) for term in left | right}


def _mismatch(found: _Coefficients | None, wanted: _Coefficients) -> float:
    """The largest relative difference between their coefficients; infinite if the terms differ."""
    if found is None or found.keys() != wanted.keys():
        return float("inf")
    return float(torch.tensor([abs(found[term] / c - 1) for term, c in wanted.items()]).max())


def _times(left: _Coefficients, right: _Coefficients) -> _Coefficients:
    product: _Coefficients = defaultdict(float)
    for (i, j), a in left.items():
        for (m, n), b in right.items():
            product[i + m, j + n] += a * b
    return dict(product)
