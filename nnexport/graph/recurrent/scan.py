"""Any loop as one operation. Its step is an argument, written as JSON, so a saved program is complete."""

import functools
import json
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from nnexport.graph.recurrent.standard import define, stacked

_PYTHON = {
    f.__name__: f for f in (operator.getitem, operator.add, operator.sub, operator.mul, operator.floordiv)
}


def can_encode(node: fx.Node) -> bool:
    return node.target in _PYTHON.values() or hasattr(node.target, "overloadpacket")


def encode(step: fx.Graph) -> str:
    """The text of a step: (*states, *slices, *shared) -> (*next states, *values to stack)."""
    numbers = {node: number for number, node in enumerate(step.nodes)}

    def plain(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return {"value": numbers[value]}
        if isinstance(value, torch.device):
            return str(value)
        return {"torch": str(value).removeprefix("torch.")}  # a dtype, a layout or a memory format

    def name(target: Any) -> str:
        return target.__name__ if target in _PYTHON.values() else str(target)

    return json.dumps(
        [[node.op, name(node.target), node.args, node.kwargs] for node in step.nodes], default=plain
    )


@functools.lru_cache(maxsize=64)
def decode(text: str) -> fx.GraphModule:
    step = fx.Graph()
    nodes: list[fx.Node] = []

    def live(value: Any) -> Any:
        if isinstance(value, dict):
            return nodes[value["value"]] if "value" in value else getattr(torch, value["torch"])
        return [live(item) for item in value] if isinstance(value, list) else value

    for op, target, args, kwargs in json.loads(text):
        if op == "call_function":
            target = _PYTHON.get(target) or operator.attrgetter(target)(torch.ops)
        nodes.append(step.create_node(op, target, tuple(live(args)), {k: live(v) for k, v in kwargs.items()}))
    return fx.GraphModule(torch.nn.Module(), step)


def _scan(
    step: str, initial: list[Tensor], sequences: list[Tensor], shared: list[Tensor], reverse: bool
) -> list[Tensor]:
    """Run `step` along the first axis of `sequences`. Returns [*final states, *stacked values]."""
    function, state = decode(step).forward, initial
    rows = []
    slices = list(zip(*(x.unbind() for x in sequences), strict=True))
    for xs in slices[::-1] if reverse else slices:
        results = function(*state, *xs, *shared)
        state = results[: len(initial)]
        rows.append(results[len(initial) :])
    rows = rows[::-1] if reverse else rows
    like = rows[0] if rows else _one_step(step, initial, sequences, shared)[len(initial) :]
    final = [part.clone(memory_format=torch.contiguous_format) for part in state]
    return [*final, *(stacked([row[k] for row in rows], y) for k, y in enumerate(like))]


def _one_step(
    step: str, initial: Sequence[Tensor], sequences: Sequence[Tensor], shared: Sequence[Tensor]
) -> Any:
    return decode(step).forward(*initial, *(x.new_zeros(x.shape[1:]) for x in sequences), *shared)


def _shapes(
    step: str, initial: list[Tensor], sequences: list[Tensor], shared: list[Tensor], reverse: bool
) -> list[Tensor]:
    values = _one_step(step, initial, sequences, shared)[len(initial) :]
    final = [part.new_empty(part.shape) for part in initial]
    return [*final, *(y.new_empty(sequences[0].shape[0], *y.shape) for y in values)]


SCAN = define("scan", _scan, _shapes)
