"""Find the lengths from which a model with a loop computes something that its first steps did not show.

A trace hears the tests of its inputs' sizes. But a loop makes plain numbers of those: its counter, the length
of its list, and the size of the tensor that it stacks.
"""

import bisect
import contextlib
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from nnexport.graph.conditions import is_models
from nnexport.graph.loops import STEPS, TimeAxis, traced_size
from nnexport.graph.original import Original
from nnexport.graph.rolling.tested_numbers import Pair, Test, tested_numbers
from nnexport.loading.model.attributes import undone
from nnexport.tensors import Batch, resized

_NEAR = range(-1, 2)  # the steps around a turn that are tried
_EACH_TRIED = 128  # steps
_NEVER = 2**31

# "open": a longer trial would show that the test has turned. "blind": only one of the very length would.
_Doubt = Literal["open", "blind"]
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


@dataclass
class Trials:
    """The rolled graph beside the original, at any length of one axis."""

    original: Original
    batch: Callable[[int], Batch]
    stride: int
    is_allowed: Callable[[int], bool]  # by the conditions that the file checks already
    is_feasible: Callable[[int], bool]
    differs: Callable[[int], bool]


def longest_right(trials: Trials) -> int | None:
    """The length at which the file has to end, as with `if t == 500`; None if every length is right."""
    turns = _Turns(trials)
    limit = _at_the_turns(trials, turns)
    doubts = turns.doubts()
    if "blind" in doubts:
        return _by_trying_each(trials, min(limit, _EACH_TRIED * trials.stride))
    limit = _by_doubling(trials, turns, limit) if doubts else limit
    return None if limit == _NEVER else limit


def _at_the_turns(trials: Trials, turns: "_Turns") -> int:
    """The file ends before the first turn that changes the outputs, or that is too far to try."""
    right = 0
    while (steps := turns.next_to_try()) is not None:
        if not trials.is_allowed(length := steps * trials.stride):
            continue
        if not trials.is_feasible(length):
            if all(trials.is_allowed((steps + n) * trials.stride) for n in range(len(_NEAR))):
                return length
        elif trials.differs(length):
            return _last_right(right, length, trials.differs)
        else:
            right = length
            turns.note_passed(steps)
    return _NEVER


def _by_trying_each(trials: Trials, limit: int) -> int:
    lengths = range(trials.stride, limit + 1, trials.stride)
    return next((n - trials.stride for n in lengths if trials.is_allowed(n) and trials.differs(n)), limit)


def _by_doubling(trials: Trials, turns: "_Turns", limit: int) -> int:
    """Some test may turn at any length, so the file ends at the longest that could be tried.

    A late step may be forgotten by the end of a long sequence. So code that has not run before counts too.
    """

    def code(length: int) -> set[tuple]:
        return set(+trials.original.instructions(trials.batch(length)))

    def is_new(length: int) -> bool:
        return trials.is_allowed(length) and (not code(length) <= known or trials.differs(length))

    known = set().union(*(code(steps * trials.stride) for steps in {STEPS, *turns.passed}))
    right, end = STEPS * trials.stride, _EACH_TRIED * trials.stride
    while right < limit and trials.is_feasible(end := min(end, limit)):
        length = next(filter(trials.is_allowed, range(end, right, -1)), right)
        if length > right and is_new(length):
            return _last_right(right, length, is_new)
        right, end = end, 2 * end
    return min(right, limit)


def _last_right(right: int, wrong: int, is_wrong: Callable[[int], bool]) -> int:
    return right + bisect.bisect_left(range(right + 1, wrong), True, key=is_wrong)


class _Turns:
    """The numbers of steps at which a test of plain numbers comes out differently, as far as they are known.

    Three runs, each a step longer, show how a test's two numbers move, and so where they will meet. Runs
    around that turn then show the tests behind it.
    """

    def __init__(self, trials: Trials) -> None:
        self.passed: set[int] = set()
        self._trials = trials
        self._pending: set[int] = set()
        self._causes: dict[int, frozenset[Test]] = {}  # each turn, with the tests whose turns led to it
        self._runs: dict[int, dict[Test, list[Pair]] | None] = {}
        self._signs: dict[Test, set[float]] = defaultdict(set)
        self._hidden: set[Test] = set()
        self._unsolved: dict[Test, _Doubt] = {}
        self._look(STEPS, frozenset(), earliest=1)

    def next_to_try(self) -> int | None:
        steps = min(self._pending - self.passed, default=None)
        self._pending -= {steps}
        return steps

    def note_passed(self, steps: int) -> None:
        self.passed.add(steps)
        for start in (steps - 1, steps + 1) if steps in self._causes and steps > STEPS else ():
            self._look(start, self._causes[steps], earliest=steps + 1)

    def doubts(self) -> set[_Doubt]:
        """Of the tests that have always come out the same, and whose turn could not be worked out."""
        return {doubt for test, doubt in self._unsolved.items() if len(self._signs[test]) < 2}

    def _look(self, start: int, causes: frozenset[Test], earliest: int) -> None:
        runs = [run for steps in range(start, start + 3) if (run := self._run(steps)) is not None]
        for test in {test: None for run in runs for test in run} if len(runs) == 3 else ():
            if all(test in run for run in runs):
                turns = list(self._turns_of(test, [run[test] for run in runs], start))
                self._add([] if test in causes else turns, causes | {test}, earliest)
            elif test not in self._hidden:  # behind a test such as `length % 16 == 0`, so no motion shows
                self._hidden.add(test)
                numbers = (x for run in runs for pair in run.get(test, [])[-1:] for x in pair if x)
                self._add([math.ceil(abs(x)) for x in numbers], frozenset([test]), earliest)

    def _add(self, turns: Sequence[int], causes: frozenset[Test], earliest: int) -> None:
        for turn in turns:
            if earliest <= turn < _NEVER and turn not in self._causes:
                self._causes[turn] = causes
                self._pending |= {turn + n for n in _NEAR if turn + n >= earliest}

    def _run(self, steps: int) -> dict[Test, list[Pair]] | None:
        if steps not in self._runs:
            original, self._runs[steps] = self._trials.original, None
            batch = self._trials.batch(steps * self._trials.stride)
            with contextlib.suppress(Exception), undone(original.module), tested_numbers(_is_models) as tests:
                original.run(batch)  # it may not take this size
                self._runs[steps] = tests
            for test, pairs in (self._runs[steps] or {}).items():
                self._signs[test] |= {np.sign(a - b) for a, b in pairs if None not in (a, b)}
        return self._runs[steps]

    def _turns_of(self, test: Test, runs: Sequence[list[Pair]], start: int) -> Iterator[int]:
        """A test in the loop is followed in the first step and in the last one."""
        each_step = max(len(runs[1]) - len(runs[0]), 0)
        count = min(each_step or len(runs[0]), *map(len, runs))
        for place in range(-count, count if each_step else 0):
            left, right = zip(*(run[place] for run in runs), strict=True)
            is_moving = len(set(left)) > 1 or len(set(right)) > 1
            if test.kind == "bound":
                yield from () if is_moving else [math.ceil(abs(right[0]))]
            elif not is_moving:
                continue
            elif None in left + right:
                self._unsolved.setdefault(test, "open")
            elif test.kind == "division":
                yield from _next_multiple(left, right, start)
            elif (gaps := [a - b for a, b in zip(left, right, strict=True)]) and _is_linear(gaps):
                yield from [math.ceil(start - gaps[0] / (gaps[1] - gaps[0]))] if gaps[0] != gaps[1] else ()
            elif not _is_receding(gaps):
                self._unsolved[test] = "blind" if test.kind == "equality" and not each_step else "open"


def _next_multiple(dividends: Sequence[float], divisors: Sequence[float], start: int) -> Iterator[int]:
    """Where a remainder next starts again."""
    if len(set(divisors)) == 1 and divisors[0] and (rate := dividends[2] - dividends[1]):
        period = abs(divisors[0])
        ahead = period - math.copysign(1, rate) * dividends[2] % period
        yield start + 2 + math.ceil(ahead / abs(rate))


def _is_linear(values: Sequence[float]) -> bool:
    return math.isclose(values[1] - values[0], values[2] - values[1], rel_tol=1e-6)


def _is_receding(gaps: Sequence[float]) -> bool:
    """Away from zero: ever faster, or in stairs as a quotient goes."""
    a, b, c = (gap * np.sign(gaps[0]) for gap in gaps)
    return 0 <= b - a <= c - b or a < b == c


def _is_models(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    is_ours = module.startswith("nnexport.") and not module.startswith("nnexport.models")
    return is_models(module) and not is_ours
