"""Which plain numbers a run of Python code holds against each other, as in `t > 2 * window`.

Python shows a tracer each instruction, but not the values that it works on. So the tracer keeps a copy of the
interpreter's stack, and repeats there what has no side effects: reading, arithmetic, `len` and the like.
"""

import contextlib
import dis
import math
import operator
import sys
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

Kind = Literal["order", "equality", "division", "bound"]
Pair = tuple[Any, Any]  # two numbers, or one and None for a value that could not be followed


class Test(NamedTuple):
    """One place where numbers meet. A "bound" is a most number of items, beside None."""

    kind: Kind
    place: tuple  # the instruction, the calls that led to it, and the object whose method it is


_UNKNOWN, _NULL, _TENSOR = object(), object(), torch.empty(0)
_MOST_LISTED = 16  # a longer list of numbers holds no steps that someone chose
_NUMBERS: Any = (int, float, np.integer, np.floating)
_ENTRIES = (*_NUMBERS, np.bool_, str)
_LISTS = (list, tuple, deque)
_CONTAINERS = (*_LISTS, torch.Size, dict, set, frozenset, range)
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_ARITHMETIC |= {"//": operator.floordiv, "%": operator.mod, "**": operator.pow, "<<": operator.lshift}
_ARITHMETIC |= {">>": operator.rshift, "&": operator.and_, "|": operator.or_}
_PURE = (len, min, max, abs, int, float, round, divmod, range, sum)
_IDLE = {"PRECALL", "KW_NAMES", "NOP", "NOT_TAKEN", "RESUME", "TO_BOOL", "MAKE_CELL", "COPY_FREE_VARS"}


@contextlib.contextmanager
def tested_numbers(is_followed: Callable[[FrameType], bool]) -> Iterator[dict[Test, list[Pair]]]:
    """Collects the numbers of each test, every time that it runs in a frame that `is_followed`."""
    tests: dict[Test, list[Pair]] = defaultdict(list)

    def entered(frame: FrameType, _event: str, _value: Any) -> Any:
        caller = getattr(frame.f_back, "f_trace", None)
        caller = caller if isinstance(caller, _Follower) else None
        frame.f_trace_lines = False
        if is_followed(frame):
            frame.f_trace = follower = _Follower(frame, caller, tests)
            frame.f_trace_opcodes = True
            return follower
        return caller and caller.hear_return

    debugger = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 reports none unless some frame has asked
    sys.settrace(entered)
    try:
        yield tests
    finally:
        sys.settrace(debugger)


@cache
def _instructions(code: CodeType) -> dict[int, dis.Instruction]:
    """By offset. A prefix for a long argument stands for the instruction behind it."""
    listed: dict[int, dis.Instruction] = {}
    for step in reversed(list(dis.get_instructions(code))):
        listed[step.offset] = listed[step.offset + 2] if step.opname == "EXTENDED_ARG" else step
    return listed


class _Follower:
    """The trace function of one frame. It repeats an instruction once the next one begins."""

    def __init__(self, frame: FrameType, caller: "_Follower | None", tests: dict[Test, list[Pair]]) -> None:
        self._caller, self._tests, self._code = caller, tests, _instructions(frame.f_code)
        owner = frame.f_locals.get("self")
        route = (caller._place, caller._last and caller._last.offset) if caller else None
        self._place: tuple = (frame.f_code, isinstance(owner, torch.nn.Module) and id(owner), route)
        self._stack: list[Any] = []
        self._last: dis.Instruction | None = None
        self._returned: Any = _UNKNOWN  # by a Python function that the last instruction called

    def __call__(self, frame: FrameType, event: str, value: Any) -> Any:
        if event == "opcode" and (step := self._code[frame.f_lasti]) is not self._last:
            if self._last:
                self._repeat(self._last, frame, has_jumped=self._last.argval == frame.f_lasti)
            self._last, self._returned = step, _UNKNOWN
        elif self._caller:
            self._caller.hear_return(frame, event, value)
        return self

    def hear_return(self, _frame: FrameType, event: str, value: Any) -> None:
        if event == "return":
            self._returned = value

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() if self._stack else _UNKNOWN for _ in range(count)][::-1]

    def _repeat(self, step: dis.Instruction, frame: FrameType, has_jumped: bool) -> None:
        name, count = step.opname, step.arg or 0
        growth = -count - 1 if name == "CALL" else dis.stack_effect(step.opcode, step.arg, jump=has_jumped)
        if name in _IDLE:
            return
        if name in ("SWAP", "COPY"):
            top = self._pop(count)
            self._stack += [*top, top[0]] if name == "COPY" else [top[-1], *top[1:-1], top[0]]
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT", "PUSH_NULL"):
            self._stack.append(_NULL if name == "PUSH_NULL" else step.argval)
        elif any(load in name for load in ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")):
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            names = names[len(self._pop("STORE" in name)) :]
            scopes = (frame.f_globals, frame.f_builtins) if "GLOBAL" in name else (frame.f_locals,)
            self._stack += [_NULL] * (growth - len(names))
            self._stack += [next((scope[x] for scope in scopes if x in scope), _UNKNOWN) for x in names]
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            self._stack += [self._attribute(self._pop(1)[0], step.argval), *[_NULL] * growth]
        elif "JUMP" in name or name.startswith(("POP_", "STORE_", "DELETE_")) or growth > 0:
            if "IF_TRUE" in name or "IF_FALSE" in name:
                self._note("equality", _amount(self._stack[-1]) if self._stack else _UNKNOWN, 0)
            self._pop(-growth)
            self._stack += [_UNKNOWN] * growth
        else:
            operands = [x for x in self._pop(1 - growth) if x is not _NULL]
            try:
                self._stack.append(self._result(step, operands))
            except Exception:  # it needs a value that was not followed
                self._stack.append(_UNKNOWN)

    def _attribute(self, owner: Any, name: str) -> Any:
        if owner is _TENSOR or (owner is _UNKNOWN and self._returned is _UNKNOWN):
            return _UNKNOWN if name in ("shape", "size") else owner
        if self._returned is not _UNKNOWN:  # a property, or a module's parameter
            return self._returned
        return getattr(owner, name, _UNKNOWN)

    def _result(self, step: dis.Instruction, operands: list[Any]) -> Any:
        name, symbol, first = step.opname, step.argrepr.removesuffix("="), operands[0]
        if name in ("CALL", "CALL_KW"):
            return self._call(first, operands[1 : -1 if name == "CALL_KW" else None])
        if name in ("BUILD_SLICE", "BUILD_TUPLE", "BUILD_LIST", "BUILD_SET"):
            return slice(*operands) if name == "BUILD_SLICE" else tuple(operands)
        if name == "BINARY_SLICE":
            return self._item(first, slice(*operands[1:]))
        if name == "BINARY_SUBSCR" or symbol == "[]":
            return self._item(*operands)
        if any(isinstance(x, torch.Tensor) for x in operands):  # the trace sees what becomes of it
            return _TENSOR
        if name == "COMPARE_OP":
            self._note("equality" if step.argval in ("==", "!=") else "order", *operands)
        elif name == "CONTAINS_OP":
            self._note_lookup(*operands)
        elif name == "UNARY_NOT":
            self._note("equality", _amount(first), 0)
        elif name == "UNARY_NEGATIVE" and _is_number(first):
            return -first
        elif name == "BINARY_OP" and all(map(_is_number, operands)):
            if symbol in ("%", "//"):
                self._note("division", *operands)
            return _ARITHMETIC[symbol](*operands)
        return _UNKNOWN

    def _item(self, container: Any, index: Any) -> Any:
        if isinstance(container, torch.Tensor):
            return _TENSOR
        if isinstance(index, slice) and type(container) in _LISTS:
            for end in filter(_is_number, (index.start, index.stop)):
                self._note("order", len(container), abs(end))
        if type(container) not in (*_CONTAINERS, np.ndarray):
            return self._returned
        item = container[index]
        if isinstance(item, _ENTRIES) and _is_number(index) and index >= 0:
            if type(container) is dict:
                self._note_lookup(index, container)
            elif len(container) > _MOST_LISTED:  # no shape, but a schedule that holds for many steps
                changes = (n for n in range(index, len(container)) if container[n] != item)
                self._note("order", index, next(changes, None))
        return item

    def _call(self, function: Any, args: list[Any]) -> Any:
        if isinstance(function, FunctionType | MethodType | torch.nn.Module):
            return self._returned
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
        if function in (min, max, divmod):
            values = args[0] if len(args) == 1 and type(args[0]) in _LISTS else args
            for other in islice(values, 1, _MOST_LISTED):
                self._note("division" if function is divmod else "order", values[0], other)
        elif function in (deque, islice, range):
            for limit in filter(_is_number, args):
                self._note("bound", _UNKNOWN, limit)
        elif function in (bisect_left, bisect_right):
            self._note_lookup(args[1], args[0])
        elif name == "get" and isinstance(owner, dict):
            self._note_lookup(args[0], owner)
            return function(*args)
        is_pure = function in _PURE or owner is math or isinstance(function, np.ufunc)
        is_plain = all(_is_number(x) or type(x) in _CONTAINERS for x in args)
        if (is_pure and is_plain) or (
            name in ("size", "numel") and isinstance(owner, torch.Tensor | torch.Size)
        ):
            return function(*args)
        if function is len:
            return self._returned
        has_tensor = any(isinstance(x, torch.Tensor) for x in (function, owner, *args))
        return _TENSOR if has_tensor or getattr(function, "__module__", "") == "torch" else _UNKNOWN

    def _note_lookup(self, key: Any, container: Any) -> None:
        if isinstance(container, range):
            container = (container.start, container.stop)
        for item in islice(container, _MOST_LISTED) if isinstance(container, _CONTAINERS) else [_UNKNOWN]:
            self._note("equality", key, item)

    def _note(self, kind: Kind, *values: Any) -> None:
        if (
            self._last
            and any(map(_is_number, values))
            and all(_is_number(x) or x is _UNKNOWN for x in values)
        ):
            a, b = (None if x is _UNKNOWN else x for x in values)
            self._tests[Test(kind, (self._place, self._last.offset))].append((a, b))


def _is_number(value: Any) -> bool:
    return isinstance(value, _NUMBERS) and not isinstance(value, bool) and abs(value) < sys.maxsize


def _amount(value: Any) -> Any:
    """What decides whether `value` is true; None if no number does."""
    return len(value) if type(value) in _CONTAINERS else value if _is_number(value) else None
