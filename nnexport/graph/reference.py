"""Before the private copy serves as the reference: it answers like the caller's model, and keeps no state.

Both are decided by running the model.
"""

import contextlib
import itertools
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from nnexport import structure, torch_private
from nnexport.compare.closeness import difference
from nnexport.errors import InputError
from nnexport.graph.original import Original, inference
from nnexport.loading.data.samples import Samples
from nnexport.loading.messages import listed, users_line
from nnexport.loading.model import Source, floats, huggingface
from nnexport.loading.model.attributes import Place, Snapshot, reachable, undone
from nnexport.loading.model.private_copy import clear_training_flags, unwrap
from nnexport.tensors import Batch

Outputs = list[torch.Tensor] | None  # None: the call failed

_ROUNDING = 1e-5  # relative, between two runs of the same code
_OTHER_KERNELS = 1e-2  # between devices, or float64 and float32
_HALF_PRECISION = 0.25
_COMPARED_SAMPLES = 3
_BRANCH_SAMPLES = 8
_CALLS, _LARGER, _LONG_HISTORY = 4, 16, 1024
_JUMPS = (720_719, 10**9 - 1)  # for a counter: one short of a multiple of 1 to 16, and of the powers of ten


def checked_original(source: Source, samples: Samples) -> Original:
    """Raises `InputError` if no stateless export could stand for the caller's model."""
    original = Original(source.module, samples.binding)
    _refuse_state(original, samples)
    if floats.is_forced(source.module):
        source.notes.append("The tensors that forward makes in other float types are float32 too.")
    if source.given is not None:
        _refuse_unlike_copy(original, source.given, samples)
        source.given = None  # converted weights need not stay in memory twice
    _choose_export_branch(original, samples)
    return original


def _choose_export_branch(original: Original, samples: Samples) -> None:
    """Code under `is_in_onnx_export()` is captured if it gives the model's own outputs.

    Often it does not: it may leave out the last steps, or return placeholders.
    """
    lines: list[str] = []

    class Yes(int):
        def __bool__(self) -> bool:
            lines.append(users_line(traceback.extract_stack()))
            return True

    for index in range(min(len(samples), _BRANCH_SAMPLES)):
        with torch_private.in_onnx_export(Yes(1)), undone(original.module):
            actual = _outputs(partial(original.run, samples[index]))
        if not lines:
            return
        if _differ(_outputs(partial(original.call, samples[index])), actual, 100 * _ROUNDING):
            original.other_branch = lines[0]
            return
    original.export_branch = True


def _refuse_unlike_copy(original: Original, given: torch.nn.Module, samples: Samples) -> None:
    """The caller's model runs on its own device and in its own precision, and is then put back as it was."""
    given = unwrap(given)
    weight = next((x for x in given.parameters() if x.is_floating_point()), torch.zeros(()))
    is_alike = (weight.dtype, weight.device.type) == (torch.float32, "cpu")
    limit = 100 * _ROUNDING if is_alike else _HALF_PRECISION if weight.itemsize < 4 else _OTHER_KERNELS
    if floats.is_forced(original.module):  # the caller's model still rounds where its code says so
        is_alike, limit = False, _HALF_PRECISION
    for index in range(min(len(samples), _COMPARED_SAMPLES)):
        inputs = {name: torch.tensor(x, device=weight.device) for name, x in samples[index].items()}
        inputs = {name: x.to(weight.dtype) if x.dtype == torch.float32 else x for name, x in inputs.items()}
        with undone(given, keep_new_layers=False), inference():
            huggingface.adapt(clear_training_flags(given.eval()))
            expected = _outputs(partial(original.binding.call, given, inputs))
        if expected is None:  # as with weights of several types, which only the copy can run
            return
        actual = _outputs(partial(original.call, samples[index]))
        if not is_alike and actual is not None:  # rounding may flip a discrete result
            expected, actual = ([y for y in ys if y.is_floating_point()] for ys in (expected, actual))
        if _differ(expected, actual, limit):
            raise InputError(
                "nnexport works on a copy of the model, and that answers differently from the model itself "
                f"on {samples.place(index)}. A hook or function probably reaches the model through something "
                "that cannot be copied, such as a class attribute or an object that holds a lock. Keep what "
                "they share in a plain attribute, or return it from forward."
            )


def _refuse_state(original: Original, samples: Samples) -> None:
    """State is what one call leaves behind and changes the answer of a later call, on inputs of one shape.

    So a cache that depends on sizes alone is none, nor is what `forward` only writes, or writes first.
    """
    sample, other = samples[0], _other_values(original, samples)
    with undone(original.module) as before:
        for earlier, later in ((other, sample), (sample, other)):
            fresh, writes = _after(original, before, [later]), bool(before.changes())
            _after(original, before, [earlier])
            if _differ(fresh, _after(original, before, [later]), _ROUNDING):
                raise InputError(
                    "The model answers differently when it is given the same input again, and none of its "
                    "attributes explains that. It keeps state in a global or class variable, or draws random "
                    "numbers outside torch. Pass that value to forward, and return the new one."
                )
            if not writes:
                return
            large = {
                name: np.asarray(x * _LARGER) if x.dtype.kind == "f" else x for name, x in earlier.items()
            }
            # A delay line has to fill up first, and a running peak to be exceeded.
            for history in ([earlier], [later, *[earlier] * _CALLS], [large]):
                _after(original, before, history)
                if places := _read_again(original, before.changes(), later, fresh):
                    raise _has_state(places)


def _after(original: Original, before: Snapshot, batches: Sequence[Batch]) -> Outputs:
    """The last answer, when the model as it was `before` is called on `batches` in turn."""
    before.restore()
    return [_outputs(partial(original.run, batch)) for batch in batches][-1]


def _read_again(original: Original, places: list[Place], batch: Batch, fresh: Outputs) -> list[Place]:
    """Those of the `places` that earlier calls wrote, which make the answer to `batch` other than `fresh`."""
    left = {place: place.get() for place in places}
    usual = _outputs(partial(original.run, batch))
    moving = [place for place in places if not _equal(left[place], place.get())]

    def answer(values: Mapping[Place, Any]) -> Outputs:
        with contextlib.suppress(RuntimeError):  # a tensor has been resized in place
            for place, value in {**left, **values}.items():
                place.set(value)
        return _outputs(partial(original.run, batch))

    def is_read(place: Place) -> bool:
        answers = (answer({place: value}) for value in _exaggerated(left[place]))
        return any(each is not None and _differ(usual, each, _ROUNDING) for each in answers)

    read = list(filter(is_read, moving))
    return (read or moving or places) if _differ(fresh, usual, _ROUNDING) else read


def _exaggerated(value: Any) -> Iterator[Any]:
    """`value` far from what it is, so that a slow average or a rare count shows, even behind an argmax."""
    if isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 1:
        yield 1e4 * torch.randn(value.shape, generator=torch.Generator().manual_seed(0)).to(value)
    elif isinstance(value, torch.Tensor) and value.numel() == 1 and value.dtype != torch.bool:
        yield from (torch.full_like(value, jump) for jump in _JUMPS if value.itemsize >= 4)
    elif isinstance(value, np.ndarray) and value.dtype.kind in "if" and value.itemsize >= 4:
        yield from (np.full_like(value, jump) for jump in _JUMPS)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield from map(type(value), _JUMPS)
    elif isinstance(value, dict | list | tuple) and not hasattr(value, "_fields"):
        entries = dict(value) if isinstance(value, dict) else dict(enumerate(value))
        if entries and list(entries) == list(range(len(entries))) and not isinstance(value, tuple):
            history = {n: entries[n % len(entries)] for n in range(_LONG_HISTORY)}
            yield history if isinstance(value, dict) else list(history.values())
        for key, item in itertools.islice(entries.items(), _CALLS):
            for other in _exaggerated(item):
                changed = entries | {key: other}
                yield changed if isinstance(value, dict) else type(value)(changed.values())


def _other_values(original: Original, samples: Samples) -> Batch:
    """Inputs of the first sample's shapes that the model accepts, with other values if it can be done."""
    first = samples[0]
    alike = (samples[n] for n in range(1, min(len(samples), 16)) if samples.shapes(n) == samples.shapes(0))
    real = next((x for x in alike if any(not np.array_equal(x[name], first[name]) for name in x)), None)
    rolled = {name: np.roll(x, 1) for name, x in first.items()}
    shifted = {
        name: np.asarray(x / 2 + 0.25, x.dtype) if x.dtype.kind == "f" else x for name, x in rolled.items()
    }
    return real or next((x for x in (shifted, rolled) if original.attempt(x) is not None), first)


def _outputs(call: Callable[[], Any]) -> Outputs:
    """Every call draws the same random numbers; capture tells of those."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        try:
            return [y.detach().to("cpu", copy=True) for y in structure.outputs(call())]
        except Exception:  # the user's code may raise anything
            return None


def _differ(expected: Outputs, actual: Outputs, limit: float) -> bool:
    if expected is None or actual is None:
        return expected is not actual
    return difference(expected, actual, centred=False) > limit


def _equal(a: Any, b: Any) -> bool:
    def numbers(value: Any) -> list[Any]:
        arrays = (x for _, x in reachable(value) if isinstance(x, torch.Tensor | np.ndarray))
        return [x.detach().cpu().numpy().tobytes() if torch.is_tensor(x) else x.tobytes() for x in arrays]

    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    return a == b if isinstance(a, int | float | str) and type(a) is type(b) else numbers(a) == numbers(b)


def _has_state(places: Sequence[Place]) -> InputError:
    paths = list(dict.fromkeys(place.path for place in places))
    name = paths[0].rpartition(".")[2].partition("[")[0] or "state"
    return InputError(
        f"The model changes {listed(map(repr, paths), 4)} when it runs, even in eval mode, and a later call "
        "reads that. An exported model keeps no state, so make it an input and an output: "
        f"`def forward(self, x, {name}): ...; return y, new_{name}`, with `{name}` in the sample data. "
        "If each input is meant to start afresh, reset it at the top of forward."
    )
