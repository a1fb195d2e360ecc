"""Find, by running the model, the input axes that its Python code loops over.

Capture unrolls such a loop, so its cost grows with the length. A few steps show everything there is to see.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nnexport import torch_private
from nnexport.errors import InputError
from nnexport.graph import axes
from nnexport.graph.original import Original
from nnexport.loading.model.attributes import undone
from nnexport.tensors import Axis, Batch, TensorSpec, resized

STEPS = 5  # a first step and a last one, which may be special, and three ordinary ones between them
MAX_UNROLLED = 20_000  # operations; the exporter needs minutes and about 2 GB for this many
_STRIDES = (1, 2, 4, 8, 16, 32, 64, 160, 320, 512)
_MAX_SUBSETS = 64


@dataclass(frozen=True)
class TimeAxis:
    """Input axes of one length, which gives a loop at least one more step for every `stride` positions."""

    axes: tuple[Axis, ...]
    stride: int


def shortened(original: Original, example: Batch, wanted: Sequence[TensorSpec]) -> Batch:
    """`example` with a few steps along each dynamic axis that the model loops over; else `example` itself."""
    for time in time_axes(original, example, wanted):
        example = resized(example, time.axes, STEPS * time.stride)
    return example


def time_axes(original: Original, example: Batch, wanted: Sequence[TensorSpec]) -> list[TimeAxis]:
    """Those of `wanted`'s named axes along which the number of operations grows."""
    by_size: dict[int, list[tuple[Axis, ...]]] = {}
    for group in axes.named_axes(wanted).values():
        name, axis = group[0]
        by_size.setdefault(example[name].shape[axis], []).append(tuple(group))
    found: list[TimeAxis] = []
    for size in sorted(by_size, reverse=True):
        groups = _that_change_the_count(original, example, by_size[size], size)
        together = sum(groups, ())
        if groups and (stride := _stride(original, example, together)):
            example = resized(example, together, STEPS * stride)
            found += _independent(original, example, groups, stride)
    return found


def check_unrollable(original: Original, example: Batch, reason: str) -> None:
    """Refuse to capture a loop that could not be rolled, if it is too long to unroll."""
    count = operation_count(original, example) or 0
    if count > MAX_UNROLLED:
        raise InputError(
            f"The model's loop would unroll into {count:,} operations, and exporting more than "
            f"{MAX_UNROLLED:,} takes gigabytes of memory. It stays unrolled because {reason}. "
            "Use shorter samples, or export one step and keep the loop in your own code."
        )


def operation_count(original: Original, batch: Batch) -> int | None:
    """How many torch functions one run calls; None if the model rejects `batch`."""
    if (shapes := tuple(x.shape for x in batch.values())) not in original.operation_counts:
        original.operation_counts[shapes] = None
        with contextlib.suppress(Exception), undone(original.module), _Counter() as counter:
            original.run(batch)  # the user's code, on a shape that it may not be meant for
            original.operation_counts[shapes] = counter.count
    return original.operation_counts[shapes]


class _Counter(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():  # inside torch.cond, which allows no side effects
            self.count += func.__name__ not in ("__get__", "size", "dim", "__len__")
        return func(*args, **(kwargs or {}))


def _subsets(groups: Sequence[tuple[Axis, ...]], sizes: range) -> Iterator[tuple[tuple[Axis, ...], ...]]:
    subsets = (subset for size in sizes for subset in itertools.combinations(groups, size))
    return itertools.islice(subsets, _MAX_SUBSETS)


def _that_change_the_count(
    original: Original, example: Batch, groups: list[tuple[Axis, ...]], size: int
) -> tuple[tuple[Axis, ...], ...]:
    """The most axes of one size that can be resized together, if a shorter input takes fewer operations.

    A count that differs at a few positions but not at half the size comes from a shortcut, not from a loop.
    """
    lengths = (STEPS, size // 2) if size > 2 * STEPS else (size // 2 or 3, 2 * size + 1)
    for subset in _subsets(groups, range(len(groups), 0, -1)):
        counts = (operation_count(original, resized(example, sum(subset, ()), n)) for n in lengths)
        accepted = (other for other in counts if other is not None)
        if (first := next(accepted, None)) is not None:
            count = operation_count(original, example)
            return subset if first != count and next(accepted, first) != count else ()
    return ()


def _stride(original: Original, example: Batch, together: Sequence[Axis]) -> int | None:
    """More than 1 where a strided convolution, say, comes before the loop. None if there is no loop."""
    name, axis = together[0]
    for stride in _STRIDES:
        if stride > example[name].shape[axis]:
            break
        previous = 0
        for steps in range(2, STEPS + 2):
            count = operation_count(original, resized(example, together, steps * stride))
            if count is None or count <= previous:
                break
            previous = count
        else:
            return stride
    return None


def _independent(
    original: Original, example: Batch, groups: Sequence[tuple[Axis, ...]], stride: int
) -> Iterator[TimeAxis]:
    """Tell a source and a target that happen to be equally long from a sequence and its mask."""
    count = operation_count(original, example) or 0
    taken: set[Axis] = set()
    for subset in _subsets(groups, range(1, len(groups) + 1)):
        together = sum(subset, ())
        if taken.isdisjoint(together):
            longer = resized(example, together, (STEPS + 1) * stride)
            if (operation_count(original, longer) or 0) > count:
                taken.update(together)
                yield TimeAxis(together, stride)


def traced_size(size: Any) -> int:
    """A size as it was in the example. Unlike `int`, this never fixes a dynamic axis."""
    return torch_private.example_size(size, fallback=STEPS)
