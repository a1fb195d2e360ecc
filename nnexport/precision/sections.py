"""Run the float model on the samples one section after another, so that memory follows one section."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir
import torch

from nnexport.export import standard
from nnexport.export.editing import FED, SEEN, extracted
from nnexport.graph.positions import dependents
from nnexport.loading.data.split import Part
from nnexport.progress import counted
from nnexport.runtimes.scratch import Scratch, store, stored

_BATCH_BYTES = 48 << 20  # of the values that one call returns


class Sections:
    """Each section ends at the last value that is asked for. What crosses that end waits on disk."""

    def __init__(self, model: ir.Model, samples: Part, scratch: Scratch) -> None:
        self._model, self._scratch = standard.lowered(model), scratch
        self._parts = [samples, *([samples.larger] if samples.larger else [])]
        self._folder = scratch.new_folder()
        self._given: list[str] = []
        self._batch_size = 0

    def run(
        self, inside: Collection[str], stage: str, beyond: Collection[str] = ()
    ) -> Iterator[tuple[int, dict[str, torch.Tensor]]]:
        """For one batch after another, its number of samples and the named values.

        Those `beyond` the section are computed too, but do not move its end.
        """
        if not (names := dict.fromkeys([*beyond, *inside])):
            return
        given, self._given = self._given, _crossing(self._model.graph, inside)
        run = self._scratch.open(extracted(self._model, dict.fromkeys([*names, *self._given]), given))
        if not self._batch_size:
            size = sum(y.nbytes for y in run(self._parts[0].sample()).values())
            self._batch_size = min(self._parts[0].batch_size, _BATCH_BYTES // max(size, 1)) or 1
        parts = [replace(part, batch_size=min(part.batch_size, self._batch_size)) for part in self._parts]
        counts = [len(group) for part in parts for group in part.groups()]
        for number, batch in enumerate(counted((x for part in parts for x in part), stage, len(counts))):
            file = Path(self._folder, str(number))
            seen = run(batch | (stored(file) if given else {}))
            store({name + FED: seen[name + SEEN] for name in self._given}, file)
            yield counts[number], {name: torch.from_numpy(seen[name + SEEN]) for name in names}
            del seen


def _crossing(graph: ir.Graph, names: Collection[str]) -> list[str]:
    """The activations that later nodes read. Whatever is not among them is computed again."""
    nodes = list(graph)
    ends = (n + 1 for n, node in enumerate(nodes) if any(y.name in names for y in node.outputs))
    earlier = nodes[: max(ends, default=0)]
    varying = dependents(graph.inputs, ((node.inputs, node.outputs) for node in earlier))
    read = {x for node in nodes[len(earlier) :] for x in node.inputs}
    made = (y for node in earlier for y in node.outputs if y in varying and y in read)
    return [str(y.name) for y in made if y.dtype == ir.DataType.FLOAT and y.shape is not None]
