"""Check a call's inputs against those of the model, and say what is wrong with them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np

from nnexport.errors import InputError, first_line
from nnexport.runtimes.refusals import NEGATIVE_ID, refused_conditions
from nnexport.tensors import Batch, TensorSpec


class Runtime(Protocol):
    """A runtime with a model loaded. It need not check its inputs."""

    inputs: list[TensorSpec]
    outputs: list[TensorSpec]

    def __call__(self, batch: Batch) -> Batch: ...


def run_checked(runner: Runtime, values: dict[str, Any]) -> Batch:
    """The outputs, or an `InputError` that says what is wrong with the inputs."""
    batch = checked_batch(values, runner.inputs)
    with failures_explained(batch):
        return runner(batch)


def checked_batch(values: dict[str, Any], specs: list[TensorSpec]) -> Batch:
    batch = {spec.name: _as_array(values[spec.name], spec) for spec in specs}
    _check_shapes(batch, specs)
    return batch


@contextmanager
def failures_explained(batch: Batch) -> Iterator[None]:
    try:
        yield
    except (InputError, Warning):
        raise
    except Exception as error:  # the runtimes' exceptions share no other base
        shapes = ", ".join(f"{name} {array.shape}" for name, array in batch.items())
        if conditions := refused_conditions(error):
            raise InputError(
                f"The model was captured only for {conditions}, and got {shapes}. For other sizes, "
                "run `nnexport optimize` on samples of those, within any --shape-range that you give."
            ) from error
        message = f"The model failed on {shapes or 'the prompt'}: {first_line(error, 500)}"
        if "out of data bounds" in str(error):
            message += " An id or a position lies outside its table: check the tokenizer and the length."
        if str(NEGATIVE_ID) in str(error):
            message += f" The file puts {NEGATIVE_ID} in place of a negative id, which torch refuses too."
        raise InputError(message) from error


def is_ordinary(x: np.ndarray) -> bool:
    """Whether `x` is free of NaN, infinity, and numbers that overflow when they are multiplied."""
    if x.dtype == np.float32:
        return math.isfinite(np.vdot(x, x))  # the quickest pass over it
    return x.dtype.kind != "f" or bool(np.isfinite(x).all())


def _as_array(value: Any, spec: TensorSpec) -> np.ndarray:
    """Python's numbers and lists have no width of their own and take the input's. An array must match."""
    try:
        array = np.asarray(value)
        if type(value) in (list, tuple, bool, int, float) and _holds(spec.dtype, array.dtype):
            array = np.asarray(value, dtype=spec.dtype)
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise InputError(
            f"Input {spec.name!r} cannot be read as {spec.dtype}: {first_line(error)}"
        ) from error
    if array.dtype == spec.dtype:
        return array
    if array.dtype.name == spec.dtype:  # the other byte order, which the runtime would misread
        return array.astype(spec.dtype)
    if array.dtype.kind not in "biuf":
        raise InputError(f"Input {spec.name!r} must be an array of {spec.dtype}, not {_kind(value, array)}.")
    raise InputError(
        f"Input {spec.name!r} must be {spec.dtype}, not {array.dtype}. "
        f"If the values are right, convert them with .astype({spec.dtype!r})."
    )


def _holds(wanted: str, given: np.dtype) -> bool:
    both_integers = given.kind in "iu" and np.dtype(wanted).kind in "iu"
    return both_integers or np.can_cast(given, wanted, "same_kind")


def _kind(value: Any, array: np.ndarray) -> str:
    return f"an array of {array.dtype}" if value is array else f"a {type(value).__name__}"


def _check_shapes(batch: Batch, specs: list[TensorSpec]) -> None:
    first_seen: dict[str, tuple[int, str]] = {}  # a dynamic axis -> its size, and the input that set it
    for spec in specs:
        shape = batch[spec.name].shape
        if not _fits(shape, spec.shape):
            wanted = ", ".join(map(str, spec.shape))
            hint = " Add the batch axis with array[None]." if _fits((1, *shape), spec.shape) else ""
            raise InputError(f"Input {spec.name!r} must have shape ({wanted}), not {shape}.{hint}")
        for axis, size in zip(spec.shape, shape, strict=True):
            if isinstance(axis, str):
                earlier, source = first_seen.setdefault(axis, (size, spec.name))
                if earlier != size:
                    raise InputError(
                        f"Axis {axis!r} is {earlier} in input {source!r} but {size} in input {spec.name!r}. "
                        "They must be equal."
                    )


def _fits(shape: tuple[int, ...], declared: tuple[int | str, ...]) -> bool:
    return len(shape) == len(declared) and all(
        isinstance(axis, str) or axis == size for axis, size in zip(declared, shape, strict=True)
    )
