"""How far the outputs may drift. The search, the verdict and `nnexport drift` all ask here."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

from nnexport import formatting
from nnexport.graph.program import Program
from nnexport.loading.data.split import Part
from nnexport.loading.model.huggingface import class_names
from nnexport.progress import announce, counted
from nnexport.results.records import Answers, Figure, Output, Settings, State, TaskScore
from nnexport.runtimes.decoder import Stepwise
from nnexport.tensors import Batch, Runner, TensorSpec
from nnexport.verdict import rule
from nnexport.verdict.answers import Questioner
from nnexport.verdict.expected import Reference
from nnexport.verdict.outputs import Limits, OutputTally, Scores
from nnexport.verdict.state import Feedback, find_state
from nnexport.verdict.task import Task, find_task

_SAMPLES_TO_TRY = 16
_ROUNDING = 1e-9


class Drift(NamedTuple):
    """What one look at the samples showed."""

    outputs: list[Output]
    task: TaskScore | None = None
    samples: int = 0
    looks: int = 1  # at these samples so far, this one included
    answers: Answers | None = None

    @property
    def figures(self) -> list[Figure]:
        return [figure for output in self.outputs for figure in output.parts]


@dataclass(frozen=True, kw_only=True)
class Budget(Limits):
    reference: Reference
    task: Task | None = None
    loop: Feedback | None = None
    questioner: Questioner | None = None  # for a decoder, whose runner has to be a `Stepwise`
    looks: int = 0  # that other candidates have had at the held-out samples

    @property
    def max_loss(self) -> float | None:
        return self.task.max_loss if self.task else None

    @property
    def state(self) -> State | None:
        return self.loop.state if self.loop else None

    def compare(self, run: Runner, batches: Iterable[Batch]) -> list[Output]:
        """The outputs alone, one call at a time."""
        tally = OutputTally(self)
        for batch in batches:
            tally.add(batch, self.reference(batch), run(batch))
        return tally.record()

    def measure(self, run: Runner, samples: Part, *, scored: bool = True, stage: str | None = None) -> Drift:
        """Draws more of `samples` for as long as the verdict is in doubt. `scored` adds the task's score.

        With a `stage`, the user is told of its progress.
        """
        tally, late = OutputTally(self), OutputTally(self)
        task = self.task.tally(samples) if self.task and scored else None
        for case in self.loop.cases(run, samples, self.rounded) if self.loop else ():
            late.add(*case)
        drawn, looks, batches = 0, self.looks, iter(samples)
        for groups in samples.draws():
            for group, batch in zip(counted(groups, stage) if stage else groups, batches, strict=False):
                expected, actual = self.reference(batch), run(batch)
                tally.add(batch, expected, actual)
                if task:
                    task.add(batch, expected.outputs, actual)
                drawn += len(group)
                del expected, actual
            looks, stage = looks + 1, stage and "Drawing more samples, since the verdict is in doubt"
            outputs = _with_late_steps(tally.record(looks), late.record(looks))
            score = task.record() if task and (self.max_loss is not None or drawn == len(samples)) else None
            if not self.is_in_doubt(drift := Drift(outputs, score, drawn, looks)):
                break
        drift = drift._replace(task=score or task.record()) if task else drift
        if not self.questioner or any(x.value is None for x in drift.figures):
            return drift
        if stage:
            announce("Comparing generated answers")
        decoder, shown = cast(Stepwise, run).decoder, bool(stage)
        answers, figures = self.questioner.judge(decoder, samples, self, self.looks, shown)
        drift.outputs[0].parts += figures
        drift.outputs[0].worst_part = max(drift.outputs[0].parts, key=rule.limit_used).part
        return drift._replace(answers=answers)

    def passes(self, drift: Drift) -> bool:
        return not any(self.problems(drift))

    def is_in_doubt(self, drift: Drift) -> bool:
        """It does not pass, but more samples could change that."""
        loss = drift.task.low if drift.task and self.max_loss is not None else 0.0
        is_over = any(map(rule.is_over, drift.figures)) or rule.severity(loss) > (self.max_loss or 0)
        return not is_over and not self.passes(drift)

    def lacks_samples(self, drift: Drift) -> bool:
        """Every figure is within its limit, and only the width of an interval keeps it from passing."""
        loss = drift.task.loss if drift.task and self.max_loss is not None else 0.0
        is_within = all(rule.limit_used(x) <= 1 for x in drift.figures) and rule.severity(loss) <= (
            self.max_loss or 0
        )
        return is_within and not self.passes(drift)

    def notes(self, settings: Settings) -> list[str]:
        """What was assumed of the labels and of a state."""
        notes = [*(self.task.notes if self.task else ())]
        if not (state := self.state):
            return notes
        if inferred := [
            f"--state {x}={y}" for x, y in state.pairs.items() if x not in (settings.state or ())
        ]:
            notes.append(
                f"Judged as a stream, with {' '.join(inferred)}. If nothing is fed back, give --state off."
            )
        if state.exact and settings.lowest_precision != "fp32":
            cause = (
                f"{state.rivals[0]} could be the state too"
                if state.rivals
                else "The model does not forget its state"
            )
            notes.append(
                f"{cause}, so the layers that compute it are not rounded."
                + " Give --state." * bool(state.rivals)
            )
        return notes

    def problems(self, drift: Drift) -> Iterator[str]:
        """For each output and kind of figure that does not pass, one sentence about the worst part."""
        if not drift.outputs:
            yield "No output could be compared with the original's, so nothing is verified."
        too_few = f"Too few samples ({drift.samples:,} held out) to show that the budget holds: "
        if (score := drift.task) and (limit := self.max_loss) is not None:
            if not rule.severity(score.loss) <= limit + _ROUNDING:
                yield f"The task's score fell too far: {rule.task_change(score)}; --max-loss is {limit:g}."
            elif self.rounded and not rule.severity(score.high) <= limit + _ROUNDING:
                most = formatting.figure(score.high)
                yield f"{too_few}the task's loss could be up to {most}; --max-loss is {limit:g}."
        for output in drift.outputs:
            failing = sorted((x for x in output.parts if not rule.is_within(x)), key=rule.limit_used)
            for worst in {figure.metric: figure for figure in failing}.values():
                yield too_few * (rule.limit_used(worst) <= 1) + self._problem(output.name, worst)

    def _problem(self, name: str, figure: Figure) -> str:
        if figure.value is None:
            return f"'{name}' holds NaN or infinity, or its shape is not the original's."
        flag, budget = (
            ("--max-kl", self.max_kl) if figure.metric in ("KL", "gap") else ("--max-drift", self.max_drift)
        )
        interval = f" ({rule.interval_text(figure)})" * (figure.value <= figure.limit)
        limit = "" if figure.limit == budget else f", which allows {figure.limit:.3g} there"
        return f"'{name}' has {rule.part_drift(figure)}{interval}; {flag} is {budget:g}{limit}."


def label_warnings(score: TaskScore | None) -> list[str]:
    if not (score and score.mismatched):
        return []
    return [
        f"The labels may not match the model's classes, since even the original's {score.metric} is "
        f"{formatting.figure(score.reference)}%. Then the task's score shows no loss. Check how they are "
        "numbered: ImageFolder sorts 10 before 2."
    ]


def _with_late_steps(outputs: list[Output], late: list[Output]) -> list[Output]:
    fed_back = {
        x.name: [y.model_copy(update={"part": f"{y.part}, late in a stream"}) for y in x.parts] for x in late
    }
    for output in outputs:
        output.parts += fed_back.get(output.name, [])
        output.worst_part = max(output.parts, key=rule.limit_used).part if output.parts else None
    return outputs


def make_budget(
    settings: Settings,
    program: Program,
    scores: Mapping[str, Scores],
    specs: Iterable[TensorSpec],
    samples: Part,
    metric: Callable[..., Any] | None = None,
    classes: Sequence[str] | None = None,
    keep_in: Path | None = None,
    files: Path = Path(),
) -> Budget:
    """`specs` are the file's inputs and outputs. `classes` name those of a model that has no names.

    `files` is the folder of a decoder's generation configuration and tokenizer.
    """
    original, reference = program.original, Reference(program.original, settings.max_drift, keep_in)
    classes = class_names(original.module) or classes
    task = find_task(settings, metric, samples.samples, program.first_outputs, scores, classes)
    if task and task.output and task.labels and task.axis is not None and not task.function:
        reason = "the labels give each sample one of its classes"
        scores = {
            **scores,
            task.output: scores[task.output]._replace(
                reason=reason, axis=task.axis, kl_axis=task.axis, certain=True
            ),
        }
    shapes = {spec.name: spec.shape for spec in specs}
    state = (
        None
        if settings.generate or settings.state is None
        else find_state(settings.state, program, samples, shapes)
    )
    if task and task.function:  # so that a mistake in it shows before the long work
        tally = task.tally(few := samples.first(_SAMPLES_TO_TRY))
        for batch in few:
            tally.add(batch, *[original(batch)] * 2)
        tally.record(interval=False)
    return Budget(
        settings.max_drift,
        settings.max_kl,
        scores,
        shapes,
        padding=program.padded,
        states=tuple(state.pairs) if state else (),
        reference=reference,
        task=task,
        questioner=Questioner(original, files) if settings.generate else None,
        loop=Feedback(state, reference) if state else None,
    )
