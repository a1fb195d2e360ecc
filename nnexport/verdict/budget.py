"""How far the outputs may drift. The search, the verdict and `nnexport drift` all ask here."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nnexport import formatting
from nnexport.graph.original import Original
from nnexport.loading.data.split import Part
from nnexport.loading.model.huggingface import class_names
from nnexport.report import wording
from nnexport.results.records import Figure, Output, Settings, TaskScore
from nnexport.tensors import Batch, Dims, Runner, TensorSpec
from nnexport.verdict.expected import Expected, Reference
from nnexport.verdict.outputs import Scores, compare_outputs
from nnexport.verdict.scores import confirmed
from nnexport.verdict.task import Task, TaskTally, find_task

_SAMPLES_TO_CONFIRM = 16
_ROUNDING = 1e-9
_NEGLIGIBLE = 1e-3  # of a limit: such a figure leaves no doubt, however few samples it comes from


@dataclass(frozen=True)
class Budget:
    max_drift: float
    max_kl: float | None
    scores: Mapping[str, Scores]  # for each output, whether KL applies to it
    shapes: Mapping[str, Dims] = field(default_factory=dict)  # of the file's inputs and outputs
    task: Task | None = None

    @property
    def max_loss(self) -> float | None:
        return self.task.max_loss if self.task else None

    def reference(self, original: Original) -> Reference:
        return Reference(original, self.max_drift)

    def measure(self, run: Runner, original: Original, batches: Iterable[Batch]) -> list[Output]:
        reference = self.reference(original)
        return self.compare(run, ((batch, reference(batch)) for batch in batches))

    def measure_with_task(
        self, run: Runner, original: Original, samples: Part
    ) -> tuple[list[Output], TaskScore | None]:
        reference, tally = self.reference(original), self.task.tally(samples) if self.task else None
        outputs = self.compare(run, ((batch, reference(batch)) for batch in samples), tally)
        return outputs, tally.record() if tally else None

    def compare(
        self, run: Runner, cases: Iterable[tuple[Batch, Expected]], tally: TaskTally | None = None
    ) -> list[Output]:
        def results() -> Iterator[tuple[Batch, Expected, Batch]]:
            for batch, expected in cases:
                actual = run(batch)
                if tally:
                    tally.add(batch, expected.outputs, actual)
                yield batch, expected, actual

        return compare_outputs(results(), self.scores, self.shapes, (self.max_drift, self.max_kl))

    def problems(self, outputs: list[Output], score: TaskScore | None = None) -> Iterator[str]:
        """For each output and kind of figure that breaks its limit, one sentence about the worst part."""
        if not outputs:
            yield "No output could be compared with the original's, so nothing is verified."
        if (
            score
            and self.max_loss is not None
            and not wording.severity(score.loss) <= self.max_loss + _ROUNDING
        ):
            yield (
                f"The task's score fell too far: {wording.task_change(score)}; --max-loss is "
                f"{self.max_loss:g}."
            )
        for output in outputs:
            over = sorted(filter(wording.is_over, output.parts), key=wording.limit_used)
            for worst in {figure.metric: figure for figure in over}.values():
                yield self._problem(output.name, worst)

    def _problem(self, name: str, figure: Figure) -> str:
        if figure.value is None:
            return f"'{name}' holds NaN or infinity, or its shape is not the original's."
        flag, budget = ("--max-kl", self.max_kl) if figure.metric == "KL" else ("--max-drift", self.max_drift)
        limit = "" if figure.limit == budget else f", which allows {figure.limit:.3g} there"
        return f"'{name}' has {wording.part_drift(figure)}; {flag} is {budget:g}{limit}."

    def task_doubts(self, score: TaskScore | None) -> list[str]:
        if score and score.mismatched:
            return [
                f"The labels may not match the model's classes, since even the original's {score.metric} is "
                f"{formatting.figure(score.reference)}%. Then the task's score shows no loss. Check how "
                "they are numbered: ImageFolder sorts 10 before 2."
            ]
        if (
            not score
            or self.max_loss is None
            or not wording.severity(score.loss) <= self.max_loss + _ROUNDING
        ):
            return []
        return [
            f"Too few samples ({score.samples:,} held out) to show a loss as small as --max-loss "
            f"{self.max_loss:g}: it could be up to {formatting.figure(score.high)}. Give --data more of them."
        ] * (wording.severity(score.high) > self.max_loss)

    def doubts(self, outputs: list[Output], samples: int) -> list[str]:
        """A warning if the result passes, but these samples cannot show that it is within the budget."""
        doubtful = [(output.name, x) for output in outputs for x in output.parts if _is_doubtful(x)]
        if not doubtful or any(self.problems(outputs)):
            return []
        name, figure = max(doubtful, key=lambda entry: wording.limit_used(entry[1]))
        return [
            f"Too few samples ({samples} held out) to know whether the budget holds: '{name}' has "
            f"{wording.part_drift(figure)} ({wording.interval(figure)}), and the limit is "
            f"{figure.limit:.3g}. Give --data more of them."
        ]


def make_budget(
    settings: Settings,
    scores: Mapping[str, Scores],
    specs: Iterable[TensorSpec],
    original: Original,
    samples: Part,
    metric: Callable[..., Any] | None = None,
    classes: Sequence[str] | None = None,
) -> Budget:
    """`specs` are the file's inputs and outputs. `classes` name those of a model that has no names."""
    scores = confirmed(scores, map(original, samples.first(_SAMPLES_TO_CONFIRM)))
    data = samples.samples
    task = find_task(
        settings, metric, data, original(data[0]), scores, class_names(original.module) or classes
    )
    if task and task.function:  # so that a mistake in it shows before the long work
        tally = task.tally(few := samples.first(_SAMPLES_TO_CONFIRM))
        for batch in few:
            tally.add(batch, *[original(batch)] * 2)
        tally.record(interval=False)
    return Budget(
        settings.max_drift, settings.max_kl, scores, {spec.name: spec.shape for spec in specs}, task
    )


def _is_doubtful(figure: Figure) -> bool:
    used = wording.limit_used(figure)
    if used < _NEGLIGIBLE and (figure.metric != "mismatch" or figure.picked):
        return False
    return used > 1 or figure.high is None or figure.high > figure.limit * (2 if figure.picked else 1)
