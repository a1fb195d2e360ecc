"""Tell whether a candidate model is safely inside the budget, on the samples set aside for searching."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir

from nnexport.drift.outputs import Scores, compare_outputs, over_budget
from nnexport.graph.original import Original
from nnexport.loading.data.split import Part
from nnexport.report.records import Settings
from nnexport.runtimes.scratch import Scratch
from nnexport.tensors import Batch

# The search spends only these shares of the budget, because other samples will give other figures. KL gets
# the wider margin: most of it comes from the few samples near a decision boundary.
_DRIFT_SHARE, _KL_SHARE = 0.8, 0.6
_ENOUGH = 24  # samples; with fewer, the margins widen as the standard error does
_LARGER_SHARE = 0.9  # repeated samples are not real ones, so they bind only where the size matters


@dataclass
class Judge:
    original: Original
    samples: Part
    scores: Mapping[str, Scores]
    settings: Settings
    scratch: Scratch
    _expected: dict[tuple[int, int], Path] = field(default_factory=dict)

    def fits(self, model: ir.Model) -> bool:
        run = self.scratch.open(model)
        doubt = max(1, _ENOUGH / len(self.samples)) ** 0.5
        tests = [(self.samples, _DRIFT_SHARE**doubt, _KL_SHARE**doubt)]
        if self.samples.larger:
            tests.append((self.samples.larger, _LARGER_SHARE**doubt, _LARGER_SHARE**doubt))
        return not any(
            any(over_budget(compare_outputs(run, self._cases(part), self.scores), self.settings, *shares))
            for part, *shares in tests
        )

    def _cases(self, part: Part) -> Iterator[tuple[Batch, Batch]]:
        """The original runs once. Its outputs wait on disk, since a language model's are large."""
        for number, batch in enumerate(part):
            if (key := (id(part), number)) not in self._expected:
                self._expected[key] = self.scratch.path("expected.npz")
                np.savez(self._expected[key], *self.original(batch).values())
            with np.load(self._expected[key]) as stored:
                yield batch, dict(zip(self.scores, stored.values(), strict=True))
