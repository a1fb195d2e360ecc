"""`--output` and `--zero-padding` give up some of what `forward` returns, and with it the work for that."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from nnexport.errors import InputError
from nnexport.graph import structure
from nnexport.graph.original import Original
from nnexport.loading.data.samples import Samples
from nnexport.loading.messages import listed
from nnexport.tensors import resized

_TRIED = 64  # samples


def keep_outputs(module: torch.nn.Module, samples: Samples, wanted: Sequence[str]) -> None:
    """From now on, calling the model through `samples.binding` gives a dict of the `wanted` outputs."""
    if not wanted:
        return
    names = list(Original(module, samples.binding)(samples[0]))
    if unknown := [name for name in wanted if name not in names]:
        raise InputError(
            f"--output {unknown[0]}: the model has no such output. It returns {listed(names, 20)}."
        )
    if len(wanted) < len(names):
        samples.binding = replace(samples.binding, select=_Selection(wanted, list(samples.binding.paths)))


class _Selection:
    def __init__(self, wanted: Collection[str], inputs: Collection[str]) -> None:
        self.wanted, self.inputs = wanted, inputs

    def __call__(self, result: Any) -> dict[str, torch.Tensor]:
        named = zip(structure.output_names(result, self.inputs), structure.tensors(result), strict=True)
        return {name: y for name, y in named if name in self.wanted}


def zero_padding(module: torch.nn.Module, samples: Samples, value: int | None = None) -> int:
    """From now on, outputs that follow the mask are zero where it has `value`. Returns that value."""
    sample, original = samples[0], Original(module, samples.binding)
    masks = [
        name
        for name, x in sample.items()
        if "mask" in name.lower() and x.ndim == 2 and len(x) == 1 and np.isin(x, (0, 1)).all()
    ]
    if len(masks) != 1:
        raise InputError(
            "--zero-padding needs one input with `mask` in its name that holds a 0 or 1 for each position "
            f"of each row. The model is given {listed(masks or list(sample))}."
        )
    mask, length = masks[0], sample[masks[0]].shape[1]
    is_padding = _marks_padding(original, samples, mask) if value is None else bool(value)
    along = [(name, n) for name, x in sample.items() for n, size in enumerate(x.shape) if size == length]
    outputs, shorter = original(sample), original.attempt(resized(sample, along, length - 1))
    orders = {
        name: y.shape[0] != 1
        for name, y in outputs.items()
        if y.shape[:2] in ((1, length), (length, 1)) and (shorter is None or shorter[name].shape != y.shape)
    }
    if not orders:
        raise InputError(f"--zero-padding: no output has a value for each position of {mask}. Leave it out.")
    samples.binding = replace(samples.binding, finish=_Zeroing(mask, is_padding, orders))
    samples.notes.append(f"{listed(orders)}: zero where {mask} is {int(is_padding)}, as --zero-padding asks.")
    return int(is_padding)


def _marks_padding(original: Original, samples: Samples, mask: str) -> bool:
    """Whether 1 means padding. The other inputs at the real positions move the outputs at more than those."""
    for index in range(min(len(samples), _TRIED)):
        sample = samples[index]
        if len(np.unique(flags := sample[mask][0] != 0)) < 2:
            continue
        before, reach = original(sample), []
        for chosen in (flags, ~flags):
            changed = {name: _replaced_at(x, chosen) if name != mask else x for name, x in sample.items()}
            after = original.attempt(changed) or before
            others = (_at(y != after[name], ~chosen) for name, y in before.items())
            reach.append(any(x is not None and x.any() for x in others))
        if reach[0] != reach[1]:
            return reach[1]
    raise InputError(
        f"--zero-padding: the samples do not show which value of {mask} hides a position. Give --data some "
        "with padding."
    )


def _at(x: np.ndarray, chosen: np.ndarray) -> np.ndarray | None:
    """One sample's values at some positions; None if it has no such axis."""
    return x.reshape(len(chosen), -1)[chosen] if x.shape[:2] in ((1, len(chosen)), (len(chosen), 1)) else None


def _replaced_at(x: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """With other values at the `chosen` positions: those of a position that is not chosen."""
    if (others := _at(x, ~chosen)) is None:
        return x
    return np.where(chosen[:, None], others[-1], x.reshape(len(chosen), -1)).reshape(x.shape)


@dataclass(frozen=True)
class _Zeroing:
    mask: str
    is_padding: bool
    time_first: Mapping[str, bool]  # by output

    def __call__(self, result: Any, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        outputs = dict(zip(structure.output_names(result, inputs), structure.tensors(result), strict=True))
        padded = inputs[self.mask] != 0 if self.is_padding else inputs[self.mask] == 0
        for name, time_first in self.time_first.items():
            where = (padded.T if time_first else padded)[(..., *[None] * (outputs[name].ndim - 2))]
            outputs[name] = outputs[name].masked_fill(where, 0)
        return outputs
