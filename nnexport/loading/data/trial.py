"""Learns about a model by running it: why a batch fails, and along which axes it counts samples.

An axis counts samples if the model gives one entry of it the same answer alone as among others. The entry
is a later one, because the first time step of a causal model would pass that test too.
"""

import itertools
import math
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from nnexport import structure
from nnexport.compare.closeness import FLOAT_NOISE, difference
from nnexport.errors import InputError, first_line
from nnexport.loading.data.arrays import MAX_TRIAL_BYTES, Array, Axes, byte_size, read_rows
from nnexport.loading.data.binding import Binding
from nnexport.loading.data.specs import fixed_axes, named_batch_axes
from nnexport.loading.messages import raised_at, users_line
from nnexport.loading.model import floats
from nnexport.loading.model.attributes import undone
from nnexport.tensors import Batch, TensorSpec

_NOISE = 1e-5
_WEIGHTED = ("conv", "linear", "addmm", "matmul")
_REARRANGING = ("permute", "transpose", "flatten", "view", "reshape", "contiguous", "relu", "leaky_relu")
_OWN_FAULTS = (NameError, ImportError, OSError, NotImplementedError, RecursionError, AttributeError)
_OF_INPUTS = re.compile(r"'(Tensor|NoneType|tuple|list|dict)' object|not implemented for '")
_DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)
_MAX_GUESSES = 24
_LEADING_AXES = 3


@dataclass
class Trial:
    """What happened in one call of the model."""

    outputs: list[torch.Tensor] = field(default_factory=list)
    error: str | None = None
    own_fault: str | None = None  # the whole message, if no other samples would run
    steps: int = 0  # torch calls that the inputs passed through
    passed_a_layer: bool = False  # whether any of those had weights
    last_inputs: frozenset[str] = frozenset()  # the inputs that fed the last of those calls
    table_sizes: dict[str, int] = field(default_factory=dict)  # of the smallest embedding each input indexes
    bad_index: bool = False  # whether it failed because an input points outside its table
    first_layer_peak: dict[str, float] = field(default_factory=dict)  # largest value that gets that far
    is_normalized: bool = False  # whether a norm takes the scale out of the first layer's output
    first_norm_spread: float | None = None  # at the first BatchNorm, in its own standard deviations
    width_ratio: float | None = None  # features given over features wanted, if the last call refused them
    other_floats: bool = False  # the last call took a float of another type than float32
    bfloat16: bool = False  # any call made such a tensor

    @property
    def ran(self) -> bool:
        return self.error is None


def try_model(module: torch.nn.Module, binding: Binding, batch: Batch) -> Trial:
    """A model that fails on other floats gets float32 from then on. So does one that uses bfloat16."""
    trial = _try_once(module, binding, batch)
    if (trial.bfloat16 or (not trial.ran and trial.other_floats)) and not floats.is_forced(module):
        floats.force_float32(module)
        trial = _try_once(module, binding, batch)
        floats.force_float32(module, trial.ran)
    return trial


def _try_once(module: torch.nn.Module, binding: Binding, batch: Batch) -> Trial:
    tensors = {name: torch.from_numpy(array.copy()) for name, array in batch.items()}
    trial = Trial()
    with torch.no_grad(), torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        try:
            with undone(module) as before:
                with _Watcher(trial, tensors):
                    result = binding.call(module, tensors)
                result = before.detached(result)
        except Exception as error:  # the user's code may raise anything
            trial.error = first_line(error, 200).rstrip(".") + raised_at(error)
            trial.own_fault = _own_fault(error, trial.error)
        else:
            trial.outputs = structure.outputs(result)
    return trial


def _own_fault(error: Exception, text: str) -> str | None:
    if isinstance(error, InputError):
        return str(error)
    if not isinstance(error, _OWN_FAULTS) or _OF_INPUTS.search(text):
        return None
    return (
        f"The model fails for a reason of its own, whatever the samples: {type(error).__name__}: {text}. "
        "Correct that, so that the model runs in PyTorch in eval mode."
    )


class _Watcher(TorchFunctionMode):
    """Follows each input through torch's functions, so it also sees inside an exported program."""

    def __init__(self, trial: Trial, tensors: Mapping[str, torch.Tensor]) -> None:
        self.trial = trial
        self.sources = WeakIdKeyDictionary({tensor: frozenset([name]) for name, tensor in tensors.items()})
        self.first_outputs = WeakIdKeyDictionary()  # of the first layer, and their rearrangements

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DIFFERENTIATING:
            raise InputError(
                f"The model takes a gradient{users_line(traceback.extract_stack())}, and an exported model "
                "has no autograd. Write the derivative in tensor operations, or take it outside forward."
            )
        operands = structure.tensors([args, kwargs])
        names = frozenset().union(*(self.sources.get(tensor, ()) for tensor in operands))
        operation = getattr(func, "__name__", "").partition(".")[0]
        self.trial.other_floats = any(x.dtype in floats.OTHER_FLOATS for x in operands)
        if operation in ("embedding", "embedding_bag"):
            self._observe_lookup(operands)
        follows_first = bool(operands) and operands[0] in self.first_outputs
        is_first = operation.startswith(_WEIGHTED) and bool(names - self.trial.first_layer_peak.keys())
        self.trial.is_normalized |= follows_first and _uses_own_statistics(operation, args, kwargs or {})
        if names:
            self.trial.last_inputs = names
            self.trial.width_ratio = _width_ratio(operation, args)
            if operation.startswith(_WEIGHTED):
                given = next(tensor for tensor in operands if tensor in self.sources)
                for name in names - self.trial.first_layer_peak.keys() if given.numel() else ():
                    self.trial.first_layer_peak[name] = float(given.abs().max())
            if operation == "batch_norm" and self.trial.first_norm_spread is None:
                self.trial.first_norm_spread = _spread(
                    args[0], args[1:3] if func is F.batch_norm else args[3:5]
                )
        result = func(*args, **(kwargs or {}))
        self.trial.bfloat16 |= getattr(result, "dtype", None) is torch.bfloat16
        if names:
            self.trial.steps += 1
            self.trial.passed_a_layer |= any(isinstance(x, torch.nn.Parameter) for x in operands)
            for tensor in structure.tensors(result):
                if tensor.dtype != torch.bool:  # what follows a comparison no longer holds the input's values
                    self.sources[tensor] = names
                if is_first or (follows_first and operation.rstrip("_") in _REARRANGING):
                    self.first_outputs[tensor] = True
        return result

    def _observe_lookup(self, operands: list[torch.Tensor]) -> None:
        indices, table = operands[1::-1] if operands[0].is_floating_point() else operands[:2]
        if indices.is_floating_point():
            raise TypeError("an embedding takes int64 indices, and got floats")
        for name in self.sources.get(indices, ()):
            self.trial.table_sizes[name] = min(len(table), self.trial.table_sizes.get(name, len(table)))
        if indices.numel() and not 0 <= int(indices.min()) <= int(indices.max()) < len(table):
            index = int(indices.min() if indices.min() < 0 else indices.max())
            names = sorted(self.sources.get(indices, ()))
            self.trial.bad_index = bool(names)
            what = " and ".join(names) or "a position"
            raise IndexError(f"{what} reaches {index}, but its embedding only has rows 0 to {len(table) - 1}")


def _width_ratio(operation: str, args: tuple[Any, ...]) -> float | None:
    """How far a linear layer's input, or that of `view(-1, features)`, is from the width that it needs."""
    if operation == "linear" and len(args) > 1 and 0 < args[0].ndim <= 3:
        given, wanted = args[0].shape[-1], args[1].shape[-1]
    elif operation in ("view", "reshape") and len(args) == 3 and isinstance(args[2], int) and args[2] > 0:
        given, wanted = math.prod(args[0].shape[1:]), args[2]
    else:
        return None
    return given / wanted if given != wanted else None


def _uses_own_statistics(operation: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    if operation in ("instance_norm", "batch_norm"):  # unless it has running ones
        flags = [x for x in (*args, *kwargs.values()) if isinstance(x, bool)]
        return any(flags[:1])  # `use_input_stats` or `training`
    return operation in ("group_norm", "layer_norm", "rms_norm")


def _spread(given: torch.Tensor, statistics: tuple[Any, ...]) -> float | None:
    """The root mean square of `given`, normalized by a BatchNorm's running mean and variance."""
    if len(statistics) != 2 or statistics[0] is None:
        return None
    return float(F.batch_norm(given, *statistics).square().mean().sqrt())


def find_batch_axes(
    run: Callable[[Batch], Trial], arrays: Mapping[str, Array], specs: Sequence[TensorSpec] = ()
) -> Axes:
    """The batch axis of every input that has one; empty if the rows are not independent."""
    named, fixed = named_batch_axes(specs), fixed_axes(specs)
    free = (axes for axes in possible_axes(arrays) if not fixed & axes.items())
    guesses = sorted(itertools.islice(free, _MAX_GUESSES), key=lambda axes: not named.items() <= axes.items())
    return next((axes for axes in guesses if rows_are_independent(run, arrays, axes)), {})


def possible_axes(arrays: Mapping[str, Array], first_only: bool = False) -> Iterator[Axes]:
    """Ways to choose equally long axes, with earlier axes and more inputs first."""
    names = list(arrays)
    for position, lead in enumerate(names):
        for axis, count in enumerate(arrays[lead].shape[: 1 if first_only else _LEADING_AXES]):
            if any(arrays[name].shape[:1] == (count,) for name in names[:position]):
                continue  # as with a graph's features and adjacency matrix: both grow with the nodes
            others = names[position + 1 :]
            options = [
                [*(a for a, size in enumerate(arrays[name].shape[:_LEADING_AXES]) if size == count), None]
                for name in others
            ]
            for choice in itertools.islice(itertools.product(*options), _MAX_GUESSES // 2):
                yield {lead: axis} | {n: a for n, a in zip(others, choice, strict=True) if a is not None}


def rows_are_independent(run: Callable[[Batch], Trial], arrays: Mapping[str, Array], axes: Axes) -> bool:
    entry_bytes = sum(byte_size(arrays[name]) // arrays[name].shape[axis] for name, axis in axes.items())
    if any(axes.values()) and 3 * entry_bytes > MAX_TRIAL_BYTES:  # it would cut across a whole data set
        return False
    several = read_rows(arrays, axes, 3)
    for name, axis in axes.items():
        if several[name].shape[axis] == 1:  # make up a different sample to stand before the only one
            several[name] = np.concatenate([np.roll(several[name], 1, -1), several[name]], axis)
    count = next(several[name].shape[axis] for name, axis in axes.items())
    alone = run(read_rows(several, axes, 1, count - 1))
    if not alone.ran:
        return False
    together = run(several)
    if not together.ran or len(together.outputs) != len(alone.outputs):
        return False
    # A residual that is zero but for rounding differs between any two runs.
    sizes = [y.abs().nan_to_num(0, 0).max() for y in together.outputs if y.is_floating_point() and y.numel()]
    is_close = partial(_is_close, _NOISE * min(1.0, float(max(sizes, default=0))))
    pairs = list(zip(together.outputs, alone.outputs, strict=True))
    per_sample = [(full, part) for full, part in pairs if full.shape != part.shape]
    shared = [(full, part) for full, part in pairs if full.shape == part.shape and full.ndim]
    return (
        bool(per_sample)
        and all(any(is_close(part, *x) for x in _entries(full, part, count)) for full, part in per_sample)
        and all(is_close(part, full, full) for full, part in shared)
    )


def _entries(
    full: torch.Tensor, part: torch.Tensor, count: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each place in `full` where the last of `count` samples may have its `part`, and where the first would.

    The batch's axis may be merged with a neighbour, as in (batch * time, classes). An output may be padded to
    the longest sequence of its batch, and each sample may add its own number of rows, as detections do.
    """
    longer = (
        axis for axis in range(part.ndim) if full.ndim == part.ndim and full.shape[axis] > part.shape[axis]
    )
    for y in (full, *(full.narrow(axis, 0, part.shape[axis]) for axis in longer)) if part.numel() else ():
        if y.numel() == count * part.numel():
            for axis in (axis for axis, size in enumerate(y.shape) if size % count == 0):
                before = math.prod(y.shape[:axis])
                for outer in {before, before * y.shape[axis] // count}:
                    entries = y.reshape(outer, count, -1)
                    yield entries[:, -1], entries[:, 0]
        elif part.ndim and y.shape[1:] == part.shape[1:] and len(y) > len(part):
            yield y[-len(part) :], y[: len(part)]


def _is_close(noise: float, value: torch.Tensor, expected: torch.Tensor, neighbour: torch.Tensor) -> bool:
    """Equal up to rounding, which is small beside both the value and the gap between two samples."""
    error, gap = (difference(expected.ravel(), x.ravel(), noise, centred=False) for x in (value, neighbour))
    return error <= FLOAT_NOISE * min(gap, 1) + 2 * _NOISE
