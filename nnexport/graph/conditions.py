"""Conditions on input sizes, under which the captured path through the model's code is the right one."""

import dis
import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from types import FrameType
from typing import Any

import torch
from torch.export import ExportedProgram

from nnexport import torch_private
from nnexport.tensors import Axis, Batch, TensorSpec

Sizes = Mapping[Axis, int]

LARGEST = 2**62  # no axis is longer
OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "abs": operator.abs,
    "float": torch.sym_float,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "sqrt": math.sqrt,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": operator.and_,
    "or": operator.or_,
    "not": torch.sym_not,
}
_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_PRECEDENCE = {"or": 0, "and": 1, **dict.fromkeys(_COMPARISONS, 2), "+": 3, "**": 5}
_PRECEDENCE |= dict.fromkeys(("*", "/", "//", "%"), 4)
_MONOTONIC = {"+", "*", "/", "//", "min", "max", "float", "floor", "ceil", "trunc", "round", "sqrt"}


@dataclass(frozen=True)
class Operation:
    name: str  # one of `OPERATIONS`, or torch's name for a function that is not among them
    operands: tuple["Term", ...]


Term = Operation | Axis | int | float  # an axis stands for its size


@dataclass(frozen=True)
class Condition:
    term: Operation
    is_branch: bool = field(default=False, compare=False)  # the model's code tested it, not one of torch's

    @property
    def axes(self) -> list[Axis]:
        return list(dict.fromkeys(part for part in _parts(self.term) if isinstance(part, tuple)))

    @property
    def is_computable(self) -> bool:
        return all(part.name in OPERATIONS for part in _parts(self.term) if isinstance(part, Operation))

    @property
    def is_bound(self) -> bool:
        """A limit on a size or a product of sizes: what holds at two corners of a range holds in between."""
        size, limit = self.term.operands[0], self.term.operands[-1]
        return self.term.name in ("<=", ">=") and _is_product(size) and isinstance(limit, int)

    def holds(self, sizes: Sizes) -> bool:
        try:
            return bool(evaluate(self.term, sizes))
        except (ArithmeticError, ValueError):  # a divisor is zero there, say
            return False

    def text(self, specs: Sequence[TensorSpec]) -> str:
        """As Python, with the axes' names. Two axes of one name are told apart by their places."""
        shapes = {spec.name: spec.shape for spec in specs}
        names = {axis: str(shapes[axis[0]][axis[1]]) for axis in self.axes}
        if len(set(names.values())) < len(names):
            names = {axis: f"{axis[0]}.shape[{axis[1]}]" for axis in names}
        return f"({_text(self.term, names)})" if self.term.name == "or" else _text(self.term, names)


def sizes_of(shapes: Mapping[str, Sequence[int]] | Batch) -> dict[Axis, int]:
    return {(name, n): size for name, x in shapes.items() for n, size in enumerate(getattr(x, "shape", x))}


def broken(conditions: Iterable[Condition], sizes: Sizes) -> list[Condition]:
    return [condition for condition in conditions if not condition.holds(sizes)]


def requirement(conditions: Iterable[Condition], specs: Sequence[TensorSpec]) -> list[str]:
    """The conditions as text, each once."""
    return list(dict.fromkeys(condition.text(specs) for condition in conditions))


def evaluate(term: Term, sizes: Sizes) -> Any:
    if isinstance(term, Operation):
        return OPERATIONS[term.name](*(evaluate(operand, sizes) for operand in term.operands))
    return sizes[term] if isinstance(term, tuple) else term


@contextmanager
def branches(reads_cache: Callable[[FrameType], bool]) -> Iterator[dict[Any, bool]]:
    """Collects the tests of traced sizes that the model's own code makes, each as it came out.

    With each goes whether it is a branch. A cache's test is none: it is made to miss.
    """
    taken: dict[Any, bool] = {}

    def hear(expression: Any, is_branch: bool) -> None:
        taken[expression] = is_branch or taken.get(expression, False)

    with torch_private.watching_branches(hear, is_models, reads_cache, _expects_unhashable):
        yield taken


def _expects_unhashable(frame: FrameType | None) -> bool:
    """Whether the code runs under `except TypeError`, by which einops and others get past their caches.

    A handler outside the layer that is running, or one for other errors too, is not meant for that.
    """
    while frame and is_models(frame.f_globals.get("__name__", "")):
        code: Any = dis.Bytecode(frame.f_code)
        for block in code.exception_entries:
            if block.start <= frame.f_lasti < block.end:
                _, caught, match, *_ = (step for step in code if step.offset >= block.target)
                if (caught.argval, match.opname) == ("TypeError", "CHECK_EXC_MATCH"):
                    return True
        frame = frame.f_back
    return False


def is_models(module: str) -> bool:
    """Code that torch generates belongs to no module."""
    library = module.partition(".")[0]
    is_library = library in ("", "torch", "sympy", *sys.stdlib_module_names)
    return not is_library and not module.startswith("nnexport.graph.")


def traced_inputs(program: ExportedProgram, inputs: Sequence[TensorSpec]) -> dict[str, torch.Tensor]:
    placeholders = program.graph.find_nodes(op="placeholder")[-len(inputs) :]
    return {spec.name: node.meta["val"] for spec, node in zip(inputs, placeholders, strict=True)}


def recorded(inputs: Mapping[str, torch.Tensor], taken: Mapping[Any, bool] | None = None) -> list[Condition]:
    """The `branches` that were taken, then all else that the trace has assumed of its `inputs`' sizes."""
    symbols, guards = {}, list[Any]()
    for name, x in inputs.items():
        for axis, size in enumerate(x.shape):
            if (symbol := torch_private.size_symbol(size)) is not None:
                symbols[symbol] = (name, axis)
                guards = guards or torch_private.size_guards(size)
    return [
        Condition(_term(expression, symbols), is_branch)
        for expression, is_branch in (*(taken or {}).items(), *dict.fromkeys(guards, False).items())
        # Other symbols are sizes that depend on values, which the graph computes as it runs.
        if expression.free_symbols and expression.free_symbols <= symbols.keys()
    ]


def _term(expression: Any, symbols: Mapping[Any, Axis]) -> Any:
    if expression.is_Symbol:
        return symbols[expression]
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    kind = type(expression).__name__
    name, parts = torch_private.SIZE_OPERATIONS.get(kind, kind), expression.args
    operands = [_term(x, symbols) for x in (expression.as_ordered_terms() if name == "+" else parts)]
    if len(operands) < 2:
        return Operation(name, tuple(operands))
    return reduce(lambda a, b: Operation(name, (a, b)), operands)


def simplified(conditions: Iterable[Condition], specs: Sequence[TensorSpec]) -> list[Condition]:
    """The same requirement on the dynamic axes, each part once, and as a plain bound where it is one.

    `length // 16 <= 8` becomes `length <= 143`, and `length / 100 <= 3.0` becomes `length <= 300`.
    """
    fixed = {(x.name, n): size for x in specs for n, size in enumerate(x.shape) if isinstance(size, int)}
    found: dict[Condition, None] = {}
    for condition in sorted(conditions, key=lambda each: not each.is_branch):
        if isinstance(term := _substituted(condition.term, fixed), Operation):
            parts = _bounds(term) if condition.is_computable else [term]
            found |= dict.fromkeys(replace(condition, term=part) for part in parts)
    return list(found)


def tightest(conditions: Sequence[Condition]) -> list[Condition]:
    """Without the bounds that follow from another."""

    def implies(a: Operation, b: Operation) -> bool:
        alike = a != b and (a.name, a.operands[0]) == (b.name, b.operands[0])
        return alike and OPERATIONS[a.name](a.operands[1], b.operands[1])

    bounds = [each.term for each in conditions if each.is_bound]
    return [each for each in conditions if not (each.is_bound and any(implies(x, each.term) for x in bounds))]


def _substituted(term: Term, values: Mapping[Any, Term]) -> Term:
    """With `values` in place of those parts, and with constants worked out."""
    if isinstance(term, int | float) or term in values or not isinstance(term, Operation):
        return values.get(term, term)
    operands = tuple(_substituted(operand, values) for operand in term.operands)
    if all(isinstance(operand, int | float) for operand in operands):
        return OPERATIONS[term.name](*operands) if term.name in OPERATIONS else math.nan
    return Operation(term.name, operands)


def _bounds(term: Operation) -> list[Operation]:
    """Solve a comparison between a constant and a monotonic function of one size, or of a product of sizes.

    Bisection runs the very arithmetic that the model ran, so the bound is exact for floats too.
    """
    if term.name == "and":
        return [bound for part in term.operands if isinstance(part, Operation) for bound in _bounds(part)]
    varying = [operand for operand in term.operands if not isinstance(operand, int | float)]
    if term.name not in _COMPARISONS or term.name == "!=" or len(varying) != 1:
        return [term]
    core = varying[0]
    while isinstance(core, Operation) and core.name in _MONOTONIC:
        inner = [operand for operand in core.operands if not isinstance(operand, int | float)]
        if len(inner) != 1 or (core.name in ("/", "//") and inner[0] != core.operands[0]):
            break
        core = inner[0]
    if not _is_product(core):
        return [term]
    if term.name == "==":
        return [bound for name in (">=", "<=") for bound in _bounds(Operation(name, term.operands))]
    unknown = ("", 0)
    solved = Condition(Operation(term.name, tuple(_substituted(x, {core: unknown}) for x in term.operands)))
    at_one = solved.holds({unknown: 1})
    if at_one == solved.holds({unknown: LARGEST}):
        return [] if at_one else [term]
    last = _last(lambda size: solved.holds({unknown: size}) == at_one, 1, LARGEST)
    return [Operation("<=", (core, last)) if at_one else Operation(">=", (core, last + 1))]


def _is_product(term: Term) -> bool:
    return all(isinstance(part, tuple) or getattr(part, "name", None) == "*" for part in _parts(term))


def _last(holds: Callable[[int], bool], good: int, bad: int) -> int:
    """A size at which `holds` is true, next to one nearer to `bad` at which it is not."""
    while abs(bad - good) > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds(middle) else (good, middle)
    return good


def counterexamples(
    condition: Condition, sizes: Sizes, groups: Iterable[Sequence[Axis]], kept: Sequence[Condition] = ()
) -> Iterator[dict[Axis, int]]:
    """Sizes that break `condition` and none of `kept`: `sizes` with a group of axes changed, or all.

    On each side: the nearest, and the nearest multiple or fraction, which a model with strides accepts too.
    """
    own_axes = condition.axes
    touched = [tuple(group) for group in groups if set(group) & set(own_axes)]
    for axes in dict.fromkeys((*touched, sum(touched, ()), *((axis,) for axis in own_axes))):
        own = sizes[axes[0]]

        def holds(size: int, axes: Sequence[Axis] = axes) -> bool:
            changed = {**sizes, **dict.fromkeys(axes, size)}
            return condition.holds(changed) or bool(broken(kept, changed))

        numbers = (abs(x) for x in _parts(condition.term) if isinstance(x, int) and abs(x) < LARGEST)
        near = sorted({*range(own - 32, own + 33), *range(1, 33), *itertools.chain(numbers)})
        upward = ([n for n in near if n > own], [own << step for step in range(1, 62)])
        downward = (
            [n for n in reversed(near) if 0 < n < own],
            [own >> n for n in range(1, own.bit_length())],
        )
        for tried in (*upward, *downward):
            if (size := next((n for n in tried if not holds(n)), None)) is not None:
                edge = _last(lambda n: not holds(n), size, own) if holds(own) else size
                for each in dict.fromkeys((edge, size)):
                    yield {**sizes, **dict.fromkeys(axes, each)}


def _parts(term: Term) -> Iterator[Term]:
    yield term
    for operand in term.operands if isinstance(term, Operation) else ():
        yield from _parts(operand)


def _text(term: Term, names: Mapping[Axis, str], outer: int = 0) -> str:
    if not isinstance(term, Operation):
        return names[term] if isinstance(term, tuple) else str(term)
    if term.name == "float":
        return _text(term.operands[0], names, outer)
    if (level := _PRECEDENCE.get(term.name)) is None:
        return f"{term.name}({', '.join(_text(operand, names) for operand in term.operands)})"
    left, right = _text(term.operands[0], names, level), _text(term.operands[1], names, level + 1)
    text = f"{left} {term.name} {right}".replace("+ -1 * ", "- ").replace("+ -", "- ")
    return f"({text})" if level < outer else text
