"""`--output`: keep only some of what `forward` returns. What the others alone need is then never captured."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from nnexport.errors import InputError
from nnexport.graph import structure
from nnexport.graph.original import Original
from nnexport.loading.data.samples import Samples
from nnexport.loading.messages import listed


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
