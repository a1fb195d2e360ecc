"""Layer identity: which call of which module a value belongs to."""

import fnmatch
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Call(NamedTuple):
    """One call of one module: `Call("fc", 1)` is the second time that `fc` runs."""

    name: str
    number: int = 0


ROOT = Call("")
TokenOrder = Literal["batch_first", "time_first"]


@dataclass
class LayerInfo:
    type: str
    parent: Call | None
    unmeasured: str | None = None  # why no value stands for this call, where that is known early


class Rows(NamedTuple):
    """The slice `start:stop` of one axis."""

    axis: int
    start: int
    stop: int | None


@dataclass(frozen=True)
class Tap:
    """A tag on a value: it is tensor number `slot` among the inputs or the outputs of `call`.

    `absorbed` says instead that the call's output no longer exists, and that its work ends in this value.
    """

    call: Call
    side: Literal["in", "out", "absorbed"]
    slot: int = 0
    rows: tuple[Rows, ...] = ()  # the part of the tensor that is still computed; empty for all of it
    steps: int = 0  # 1 or -1: the value stacks every call of the module on axis 0, in or against their order
    tokens: TokenOrder | None = (
        None  # the value is right at the kept tokens alone; the module's order of axes
    )
    packed: bool = False  # and it holds no others
    channels: tuple[int, ...] | None = None  # those that pruning has left, along the last axis


def lineage(name: str) -> list[str]:
    """`a.0.b` gives `a`, `a.0` and `a.0.b`: a list of modules is never called, but it can be named."""
    parts = name.split(".")
    return [".".join(parts[: n + 1]) for n in range(len(parts))]


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)
