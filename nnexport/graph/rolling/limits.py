"""Find the lengths from which a model with a loop computes something that its first steps did not show.

A trace hears the tests of its inputs' sizes. But a loop makes plain numbers of those: its counter, the length
of its list, and the size of the tensor that it stacks.
"""

import contextlib
import dis
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nnexport.graph.conditions import is_models
from nnexport.graph.loops import TimeAxis, traced_size
from nnexport.graph.original import Original
from nnexport.loading.model.attributes import undone
from nnexport.tensors import Batch, resized

_REPEATING = {"%", "%=", "divmod"}
_LIMITING = {"COMPARE_OP", "CONTAINS_OP", "BUILD_SLICE", "BINARY_SLICE", "min", "max", "deque", *_REPEATING}
_NEAR = range(-1, 3)  # a counter starts at 0 or 1, and a loop may leave out a step or add one
_MOST_LISTED = 16  # a longer list of numbers holds no steps that someone chose

_Site = tuple[Any, int]  # a code object, and the place of an instruction in it


class _Joins(TorchFunctionMode):
    """Notes the shape that each `stack` or `cat` in the model's code gave last."""

    def __init__(self) -> None:
        self.shapes: dict[_Site, torch.Size] = {}

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_dynamo_compiling():  # inside torch.cond, which allows no side effects
            return result
        parts = args[0] if args else (kwargs or {}).get("tensors")
        if not isinstance(parts, list | tuple) or not isinstance(result, torch.Tensor):
            return result
        frame = sys._getframe(1)
        while frame.f_back and not _is_models(frame):
            frame = frame.f_back
        return self.joined((frame.f_code, frame.f_lasti), result)

    def joined(self, site: _Site, result: torch.Tensor) -> torch.Tensor:
        self.shapes[site] = result.shape
        return result


class TracedJoins(_Joins):
    """In a trace, gives a tensor of a loop's steps a size that follows the input's, so that tests are heard.

    The tensor loses its values, so this suits only a trace that listens.
    """

    def __init__(self, original: Original, example: Batch, times: Sequence[TimeAxis]) -> None:
        self._inputs: Mapping[str, torch.Tensor] = {}
        self.shapes = _joined_shapes(original, example)
        self._longer: dict[TimeAxis, dict[_Site, torch.Size]] = {}
        for time in times:
            name, axis = time.axes[0]
            longer = resized(example, time.axes, example[name].shape[axis] + time.stride)
            self._longer[time] = _joined_shapes(original, longer)

    def following(self, inputs: Mapping[str, torch.Tensor]) -> "TracedJoins":
        self._inputs = inputs
        return self

    def joined(self, site: _Site, result: torch.Tensor) -> torch.Tensor:
        sizes, own = list(result.shape), self.shapes.get(site, ())
        if tuple(map(traced_size, sizes)) != own:  # an earlier step of a tensor that grows
            return result
        plain, is_changed = [isinstance(size, int) for size in sizes], False
        for time, shapes in self._longer.items():
            length = self._inputs[time.axes[0][0]].shape[time.axes[0][1]]
            further_steps = (length - traced_size(length) + time.stride - 1) // time.stride  # at most
            for axis, (before, after) in enumerate(zip(own, shapes.get(site, own), strict=False)):
                if plain[axis] and after > before:
                    sizes[axis], is_changed = sizes[axis] + (after - before) * further_steps, True
        return result.new_empty(sizes) if is_changed else result


def _joined_shapes(original: Original, batch: Batch) -> dict[_Site, torch.Size]:
    joins = _Joins()
    with contextlib.suppress(Exception), undone(original.module), joins:  # it may not take this size
        original.run(batch)
    return joins.shapes


def telling_steps(original: Original, batch: Batch) -> list[int]:
    """The numbers of steps at which a branch may show, as in `t > 500`, `len(out) == 30` or `t % 16 == 0`.

    They lie around each number in a line that compares, slices or bounds something, and around the next
    multiple of each number in a line that takes a remainder.
    """
    numbers: set[int] = set()
    periods: set[int] = set()
    seen: set[tuple[Any, int]] = set()

    def trace(frame: FrameType, event: str, _value: Any) -> Any:
        if event == "line" and (place := (frame.f_code, frame.f_lineno)) not in seen:
            seen.add(place)
            code = dis.get_instructions(frame.f_code)
            line = [x for x in code if x.positions and x.positions.lineno == frame.f_lineno]
            words = {word for x in line for word in (x.opname, x.argrepr.rpartition(" ")[2])}
            if words & _LIMITING:
                read = {number for value in _read_in(line, frame) for number in _numbers_in(value)}
                numbers.update(read)
                periods.update(read - {0} if words & _REPEATING else ())
        return trace if _is_models(frame) else None

    debugger = sys.gettrace()
    with undone(original.module):
        sys.settrace(trace)
        try:
            original.run(batch)
        finally:
            sys.settrace(debugger)
    numbers |= {(number // period + 1) * period for number in numbers for period in periods}
    return sorted({number + offset for number in numbers for offset in _NEAR if number + offset > 0})


def _numbers_in(value: Any) -> list[int]:
    is_listed = type(value) in (list, tuple, set, frozenset, dict) and len(value) <= _MOST_LISTED
    values = value if is_listed else [value.start, value.stop] if isinstance(value, range) else [value]
    return [int(abs(x)) for x in values if isinstance(x, int | float) and abs(x) < sys.maxsize]


def _read_in(line: Sequence[dis.Instruction], frame: FrameType) -> Iterator[Any]:
    """The constants, variables and attributes of the line that is about to run."""
    variables, value = frame.f_globals | dict(frame.f_locals), None
    for step in (step for step in line if "LOAD" in step.opname):
        for operand in step.argval if type(step.argval) is tuple else [step.argval]:
            if not isinstance(operand, str):
                value = operand
            elif step.opname == "LOAD_ATTR":
                with contextlib.suppress(Exception):  # `value` may be another object than the code reads
                    value = getattr(value, operand)
            elif "CONST" in step.opname:  # a key, as in `self.settings["window"]`
                value = value.get(operand) if isinstance(value, dict) else None
            else:
                value = variables.get(operand)
            yield value


def _is_models(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    is_ours = module.startswith("nnexport.") and not module.startswith("nnexport.models")
    return is_models(module) and not is_ours
