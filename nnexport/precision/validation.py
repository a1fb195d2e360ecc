"""Hold the search's candidates to the budget, with a margin for the samples that it has not seen."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from nnexport.export import standard
from nnexport.graph.original import Original
from nnexport.loading.data.split import Part
from nnexport.report import wording
from nnexport.results.records import Figure, TaskScore
from nnexport.runtimes.scratch import Scratch
from nnexport.tensors import Batch, Runner
from nnexport.verdict.budget import Budget
from nnexport.verdict.expected import Expected
from nnexport.verdict.task import Task

# The search spends only these shares of the budget, because other samples will give other figures. KL gets
# the wider margin: most of it comes from the few samples near a decision boundary.
_DRIFT_SHARE, _KL_SHARE = 0.8, 0.6
_LOSS_SHARE = 0.5
_ENOUGH = 24  # samples; with fewer, the margins widen as the standard error does
_LARGER_SHARE = 0.9  # repeated samples are not real ones, so they bind only where the size matters
_TO_AGREE, _UNNOTICED = 2, 1e-3  # on this many samples, the float export may spend this share of a limit


def _keeps_score(score: TaskScore, task: Task) -> bool:
    """Answers that changed for the better here may change for the worse elsewhere, so those count too."""
    assert task.max_loss is not None
    counts_answers = task.labels is not None and task.metric != "top5"
    changed = 100 * (score.changed or 0) / max(score.answers, 1) if counts_answers else 0
    return wording.severity(score.loss) <= _LOSS_SHARE * task.max_loss + 1e-9 and changed <= task.max_loss


@dataclass
class Validation:
    """Tells whether a candidate is safely inside the budget, on the samples set aside for the search."""

    budget: Budget
    original: Original
    samples: Part
    scratch: Scratch
    float_export: ir.Model | None = None  # if it agrees with the original, it stands in: it is faster
    used: Figure | None = None  # the latest candidate's worst figure
    _expected: dict[int, list[tuple[Expected, list[Path]]]] = field(default_factory=dict)  # by part

    def fits(self, model: ir.Model) -> bool:
        self._expect()  # first, so that the two sessions are not in memory together
        return self.holds(self.scratch.open(model), _DRIFT_SHARE, _KL_SHARE)

    def holds(self, run: Runner, drift_share: float, kl_share: float) -> bool:
        """Whether it spends at most these shares of the limits."""
        self._expect()
        doubt = max(1, _ENOUGH / len(self.samples)) ** 0.5
        if not self._within(run, self.samples, drift_share**doubt, kl_share**doubt):
            return False
        share = _LARGER_SHARE**doubt
        return not self.samples.larger or self._within(run, self.samples.larger, share, share)

    def _within(self, run: Runner, part: Part, drift_share: float, kl_share: float) -> bool:
        """Where the interval of an error is wider than the margin, as for one value a sample, it binds."""
        task = self.budget.task if self.budget.max_loss is not None and part is self.samples else None
        outputs = self.budget.compare(run, self._cases(part), tally := task.tally(part) if task else None)
        figures = [figure for output in outputs for figure in output.parts]
        self.used = max(figures, key=wording.limit_used, default=None) if part is self.samples else self.used
        if tally and not _keeps_score(tally.record(interval=False), tally.task):
            return False
        values = (x for output in outputs if not output.logits for x in output.parts)  # KL has a wide margin
        bounded = [x for x in values if x.metric == "error" and not x.picked and len(part) >= _ENOUGH]
        return (
            bool(outputs)
            and all(wording.limit_used(x) <= (kl_share if x.metric == "KL" else drift_share) for x in figures)
            and all((x.high or 0) <= x.limit for x in bounded)
        )

    def _expect(self) -> None:
        """The reference runs once. Its outputs wait on disk, since a language model's are large."""
        if self._expected:
            return
        reference, run = self.budget.reference(self.original), self._stand_in() or self.original

        def stored(batch: Batch) -> tuple[Expected, list[Path]]:
            expected = reference(batch, run(batch))
            files = [self._save(outputs) for outputs in (expected.outputs, *expected.alternatives)]
            return replace(expected, outputs={}, alternatives=[]), files

        parts = (part for part in (self.samples, self.samples.larger) if part is not None)
        self._expected = {id(part): list(map(stored, part)) for part in parts}

    def _stand_in(self) -> Runner | None:
        """Only the search relies on it. The verdict is always against the original."""
        if self.float_export is None:
            return None
        run = self.scratch.open(standard.lowered(self.float_export))
        outputs = self.budget.measure(run, self.original, self.samples.first(_TO_AGREE))
        used = [wording.limit_used(x) for output in outputs for x in output.parts]
        return run if used and max(used) <= _UNNOTICED else None

    def _cases(self, part: Part) -> Iterator[tuple[Batch, Expected]]:
        for batch, (expected, files) in zip(part, self._expected[id(part)], strict=True):
            outputs, *alternatives = map(self._load, files)
            yield batch, replace(expected, outputs=outputs, alternatives=alternatives)

    def _save(self, outputs: Batch) -> Path:
        np.savez(file := self.scratch.path("expected.npz"), *outputs.values())
        return file

    def _load(self, file: Path) -> Batch:
        with np.load(file) as stored:
            return dict(zip(self.budget.scores, stored.values(), strict=True))
