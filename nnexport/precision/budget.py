"""How far the outputs may drift. The search, the verdict and `nnexport drift` all ask here."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from nnexport.drift.outputs import Scores, compare_outputs
from nnexport.graph.original import Original
from nnexport.loading.data.split import Part
from nnexport.report.records import Output
from nnexport.runtimes.scratch import Scratch
from nnexport.tensors import Batch, Runner

# The search spends only these shares of the budget, because other samples will give other figures. KL gets
# the wider margin: most of it comes from the few samples near a decision boundary.
_DRIFT_SHARE, _KL_SHARE = 0.8, 0.6
_ENOUGH = 24  # samples; with fewer, the margins widen as the standard error does
_LARGER_SHARE = 0.9  # repeated samples are not real ones, so they bind only where the size matters


@dataclass(frozen=True)
class Budget:
    max_drift: float
    max_kl: float | None
    scores: Mapping[str, Scores]  # for each output, whether KL applies to it

    def measure(self, run: Runner, cases: Iterable[tuple[Batch, Batch]]) -> list[Output]:
        """`cases` are inputs, each with the original's outputs."""
        return compare_outputs(run, cases, self.scores)

    def problems(self, outputs: list[Output]) -> Iterator[str]:
        """One sentence for each limit that is broken, with the figure that breaks it."""
        if not outputs:
            yield "No output could be compared with the original's, so nothing is verified."
        for output in outputs:
            limit = f"--max-drift is {self.max_drift:g}"
            if output.mismatch is not None:
                if output.mismatch > self.max_drift:
                    yield f"{output.mismatch:.1%} of '{output.name}' differs; {limit}."
            elif output.error is None:
                yield f"'{output.name}' holds NaN or infinity, or its shape is not the original's."
            elif output.error > self.max_drift:
                yield f"'{output.name}' has error {output.error:.3g}; {limit}."
            if output.class_axis is None or self.max_kl is None or output.error is None:
                continue
            if (kl := math.inf if output.kl is None else output.kl) > self.max_kl:
                yield f"'{output.name}' has KL {kl:.3g}; --max-kl is {self.max_kl:g}."

    def share(self, drift: float, kl: float) -> "Budget":
        return replace(self, max_drift=self.max_drift * drift, max_kl=self.max_kl and self.max_kl * kl)


@dataclass
class Validation:
    """Tells whether a candidate is safely inside the budget, on the samples set aside for the search."""

    budget: Budget
    original: Original
    samples: Part
    scratch: Scratch
    _expected: dict[tuple[int, int], Path] = field(default_factory=dict)

    def fits(self, model: ir.Model) -> bool:
        run = self.scratch.open(model)
        doubt = max(1, _ENOUGH / len(self.samples)) ** 0.5
        tests = [(self.samples, self.budget.share(_DRIFT_SHARE**doubt, _KL_SHARE**doubt))]
        if self.samples.larger:
            tests.append((self.samples.larger, self.budget.share(_LARGER_SHARE**doubt, _LARGER_SHARE**doubt)))
        return not any(any(share.problems(share.measure(run, self._cases(part)))) for part, share in tests)

    def _cases(self, part: Part) -> Iterator[tuple[Batch, Batch]]:
        """The original runs once. Its outputs wait on disk, since a language model's are large."""
        for number, batch in enumerate(part):
            if (key := (id(part), number)) not in self._expected:
                self._expected[key] = self.scratch.path("expected.npz")
                np.savez(self._expected[key], *self.original(batch).values())
            with np.load(self._expected[key]) as stored:
                yield batch, dict(zip(self.budget.scores, stored.values(), strict=True))
