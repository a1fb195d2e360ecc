"""Modules that run a flat list of operator calls, nested as the original modules were.

torch.export.unflatten does something similar, but it copies every weight, splits a module that is called
twice in two, and compiles names from the file as Python.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

from torch import nn
from torch.fx.node import map_aggregate

Scope = tuple[tuple[str, str], ...]  # the module calls under way, outermost first: (call's key, module path)


@dataclass(eq=False)
class GraphValue:
    """The result of a step, or an input."""


@dataclass(frozen=True)
class WeightPath:
    path: str


@dataclass(eq=False)
class OperatorCall:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    scope: Scope | None  # None for arithmetic on sizes, which export moves away from its module
    result: GraphValue = field(default_factory=GraphValue)

    def __post_init__(self) -> None:
        self.inputs, self.outputs = values_in(self.args), [self.result]


@dataclass(eq=False)
class ModuleCall:
    """One call of the module at `path`."""

    path: str
    parts: list["OperatorCall | ModuleCall"]
    inputs: list[GraphValue]
    outputs: list[GraphValue]

    def __post_init__(self) -> None:
        self.last_use = {value: part for part in self.parts for value in part.inputs}
        self.last_use |= dict.fromkeys(self.outputs, self)

    def __deepcopy__(self, memo: object) -> "ModuleCall":
        return self  # it never changes, and refers to modules and weights by path

    def run(self, root: nn.Module, inputs: Sequence[Any]) -> list[Any]:
        known = dict(zip(self.inputs, inputs, strict=True))
        for part in self.parts:
            if isinstance(part, OperatorCall):
                known[part.result] = part.function(*fill(part.args, known, root))
            else:
                result = root.get_submodule(part.path)(
                    *map(known.get, part.inputs), call=partial(part.run, root)
                )
                known.update(zip(part.outputs, [result] if len(part.outputs) == 1 else result, strict=True))
            for value in part.inputs:
                if self.last_use[value] is part:
                    del known[value]
        return [known[value] for value in self.outputs]


class Replayed(nn.Module):
    """Holds the weights of one original module, and runs its part of the graph so that hooks fire."""

    def forward(self, *inputs: Any, call: Callable[[Sequence[Any]], list[Any]]) -> Any:
        outputs = call(inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def nest(steps: list[OperatorCall], inputs: list[GraphValue], outputs: list[GraphValue]) -> ModuleCall:
    """A step without a scope joins the calls around it, so that it neither splits a call nor adds one."""
    before: Scope = ()
    waiting: list[OperatorCall] = []
    for step in steps:
        if step.scope is None:
            waiting.append(step)
            continue
        for each in waiting:
            each.scope = tuple(call for call, other in zip(before, step.scope, strict=False) if call == other)
        before, waiting = step.scope, []
    return ModuleCall("", _parts(steps, 0, set(outputs)), inputs, outputs)


def fill(template: Any, known: dict[GraphValue, Any], root: nn.Module) -> Any:
    def look_up(item: Any) -> Any:
        if isinstance(item, WeightPath):
            owner, _, name = item.path.rpartition(".")
            return getattr(root.get_submodule(owner), name)
        return known[item] if isinstance(item, GraphValue) else item

    return map_aggregate(template, look_up)


def values_in(template: Any) -> list[GraphValue]:
    found: list[Any] = []
    map_aggregate(template, found.append)
    return list(dict.fromkeys(item for item in found if isinstance(item, GraphValue)))


def _parts(steps: list[OperatorCall], depth: int, needed: set[GraphValue]) -> list[OperatorCall | ModuleCall]:
    """Group the steps by module call, from the end, since a call returns whatever is needed after it."""
    parts: list[OperatorCall | ModuleCall] = []
    needed = set(needed)
    for call, members in groupby(reversed(steps), key=lambda step: (step.scope or ())[depth : depth + 1]):
        group = list(members)[::-1]
        made = {step.result for step in group}
        used = list(dict.fromkeys(value for step in group for value in step.inputs if value not in made))
        if call:
            results = [step.result for step in group if step.result in needed]
            parts.append(ModuleCall(call[0][1], _parts(group, depth + 1, set(results)), used, results))
        else:
            parts += reversed(group)
        needed.update(used)
    return parts[::-1]
