"""How far the outputs may drift. The search, the verdict and `nnexport drift` all ask here."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, cast

from nnexport import formatting
from nnexport.compare.bounds import WHOLE
from nnexport.compare.parts import POSITIONS, WITHIN
from nnexport.graph.program import Program
from nnexport.keywords import arguments, option
from nnexport.loading.data.split import Part
from nnexport.progress import announce, counted
from nnexport.results.records import Agreement, Answers, Figure, Output, Settings, State, TaskScore
from nnexport.runtimes.decoder import Stepwise
from nnexport.tasks.function import ITEMS_TO_TRY, Function
from nnexport.tasks.scoring import Scoring, ScoringTally
from nnexport.tasks.task import Task
from nnexport.tensors import Batch, Runner
from nnexport.verdict import rule
from nnexport.verdict.agreement import AgreementTally, DerivedTally, compared_items
from nnexport.verdict.answers import Questioner
from nnexport.verdict.expected import Reference
from nnexport.verdict.outputs import REAL, Limits, OutputTally
from nnexport.verdict.purposes import Purposes
from nnexport.verdict.state import Feedback, find_state

_ROUNDING = 1e-9


class Loss(NamedTuple):
    """What --max-loss limits, in points, with its 95% interval."""

    value: float
    low: float
    high: float


class Drift(NamedTuple):
    """What one look at the samples showed."""

    outputs: list[Output]
    task: TaskScore | None = None
    samples: int = 0
    looks: int = 1  # at these samples so far, this one included
    answers: Answers | None = None
    agreements: tuple[Agreement, ...] = ()  # the lowest first
    unlabelled: tuple[Agreement, ...] = ()  # those of them that no labels score

    @property
    def figures(self) -> list[Figure]:
        return [figure for output in self.outputs for figure in output.parts]

    @property
    def loss(self) -> Loss:
        """The worst of all tasks. Where one has no labels, the original's answers stand for them."""
        losses = [[100 * (1 - share) for share in (x.value, x.high, x.low)] for x in self.unlabelled]
        if score := self.task:
            losses.append([rule.severity(x) for x in (score.loss, score.low, score.high)])
        return Loss(*map(max, zip(*losses or [[0.0, 0.0, 100.0]], strict=True)))


@dataclass(frozen=True, kw_only=True)
class Budget(Limits):
    reference: Reference
    function: Task | None = None  # the user's, which reads all outputs
    scoring: Scoring | None = None
    max_loss: float | None = None
    loop: Feedback | None = None
    questioner: Questioner | None = None  # for a decoder, whose runner has to be a `Stepwise`
    looks: int = 0  # that other candidates have had at the held-out samples

    @property
    def state(self) -> State | None:
        return self.loop.state if self.loop else None

    @property
    def answering(self) -> list[Task]:
        """The tasks whose answers can be compared."""
        return [task for task in dict.fromkeys([self.function, *self.tasks.values()]) if task and task.metric]

    def identity(self) -> list | None:
        """What it reads of the outputs, whatever its limits are: for a key of the cache.

        None if a task derives arrays of its own, since the user's function is no part of any key.
        """
        if any(task.derives for task in self.answering):
            return None
        purposes = {name: x.purpose.model_dump(exclude={"reason"}) for name, x in self.tasks.items()}
        return [purposes, self.max_kl is None, self.state]

    def for_purposes(self, purposes: Purposes) -> "Budget":
        tasks = purposes.tasks()
        own = {
            name: task for task in tasks if not isinstance(task, Function) for name in task.purpose.outputs
        }
        function = next((task for task in tasks if isinstance(task, Function)), None)
        return replace(self, tasks={name: own[name] for name in purposes.outputs}, function=function)

    def compare(self, run: Runner, batches: Iterable[Batch]) -> list[Output]:
        """The outputs alone, one call at a time."""
        tally = OutputTally(self)
        for batch in batches:
            tally.add(batch, self.reference(batch), run(batch))
        return tally.record()

    def on_long_samples(self, run: Runner, samples: Part) -> Drift:
        """The error and the KL of each whole output and of its bands of positions, without intervals.

        These samples are few and made up, so they say nothing of a channel or of the spread between items.
        """
        outputs = replace(self, rounded=False).compare(run, samples)
        for output in outputs:
            output.parts = [
                x for x in output.parts if x.part in (WHOLE, REAL, WITHIN) or x.part.startswith(POSITIONS)
            ]
        return Drift(outputs, samples=len(samples))

    def measure(
        self,
        run: Runner,
        samples: Part,
        *,
        scored: bool = True,
        stage: str | None = None,
        provisional: bool = False,
    ) -> Drift:
        """Draws more of `samples` for as long as the verdict is in doubt.

        `scored` adds the agreement and the task's score. With a `stage`, the user is told of its progress.
        A `provisional` model gives way to a more exact one unless it passes, so a no needs no proof.
        """
        tally, late, answers = OutputTally(self), OutputTally(self), _AnswerTally(self, samples, scored)
        for case in self.loop.cases(run, samples, self.rounded) if self.loop else ():
            late.add(*case)
        drawn, looks, batches = 0, self.looks, iter(samples)
        for groups in samples.draws():
            for group, batch in zip(counted(groups, stage) if stage else groups, batches, strict=False):
                expected, actual = self.reference(batch), run(batch)
                tally.add(batch, expected, actual)
                if tally.is_sound:
                    answers.add(group, batch, expected.outputs, actual)
                drawn += len(group)
                del expected, actual
            looks, stage = looks + 1, stage and "Drawing more samples, since the verdict is in doubt"
            further = [*_late_steps(late.record(looks)), *answers.figures(looks)]
            drift = Drift(_with_parts(tally.record(looks), further), None, drawn, looks)
            drift = drift if self.max_loss is None else answers.added_to(drift)
            if not self.is_in_doubt(drift) or (provisional and self._is_out_of_reach(drift, len(samples))):
                break
        drift = answers.added_to(drift) if self.max_loss is None else drift
        if not self.questioner or any(x.value is None for x in drift.figures):
            return drift
        if provisional and not self.passes(drift):
            return drift
        if stage:
            announce("Comparing generated answers")
        decoder, shown = cast(Stepwise, run).decoder, bool(stage)
        generated, figures = self.questioner.judge(decoder, samples, self, self.looks, shown, provisional)
        _with_parts(drift.outputs, [(drift.outputs[0].name, figure) for figure in figures])
        return drift._replace(answers=generated)

    def _is_out_of_reach(self, drift: Drift, samples: int) -> bool:
        """A decoder's figure would be in doubt on all `samples` too: intervals narrow with their root.

        Each of its samples takes about a second and holds many answers, so a few foretell the rest well.
        """
        narrower = math.sqrt(drift.samples / samples)
        ends = ((rule.limit_used(x), rule.bound_used(x)) for x in drift.figures)
        return bool(self.questioner) and any(value + (high - value) * narrower > 1 for value, high in ends)

    def at_best(self, samples: Part, interval: bool = True) -> Drift:
        """The answers of a result that equals the original."""
        answers = _AnswerTally(self, samples, scored=True)
        for group, batch in zip(samples.groups(), samples, strict=True):
            answers.add(group, batch, *[self.reference(batch).outputs] * 2)
        return answers.added_to(Drift([], samples=len(samples)), interval)

    def samples_needed(self, held_out: Part) -> int | None:
        """To show a loss as small as --max-loss, even if no answer changes. None if there are enough."""
        if not (limit := self.max_loss):
            return None
        drift = self.at_best(first := held_out.first(held_out.first_draw or len(held_out)))
        if any(not x.low for x in drift.unlabelled):
            return None  # there was nothing to compare, so no number can be worked out
        lows = (math.log(x.low) / math.log1p(-min(limit, 99) / 100) for x in drift.unlabelled)
        times = max([*lows, rule.severity(drift.task.high) / limit if drift.task else 0])
        needed = math.ceil(len(first) * times - _ROUNDING) if math.isfinite(times) else 0
        return needed if needed > len(held_out) else None

    def passes(self, drift: Drift) -> bool:
        return not any(self.problems(drift))

    def is_in_doubt(self, drift: Drift) -> bool:
        """It does not pass, but more samples could change that."""
        is_over = any(map(rule.is_over, drift.figures)) or not self.allows(drift.loss.low)
        return not is_over and not self.passes(drift)

    def lacks_samples(self, drift: Drift) -> bool:
        """Every figure is within its limit, and only the width of an interval keeps it from passing."""
        is_within = all(rule.limit_used(x) <= 1 for x in drift.figures) and self.allows(drift.loss.value)
        return is_within and not self.passes(drift)

    def allows(self, loss: float) -> bool:
        return self.max_loss is None or loss <= self.max_loss + _ROUNDING

    def notes(self, settings: Settings) -> list[str]:
        """What was assumed of the labels and of a state."""
        labels = self.scoring and self.scoring.labels
        notes = [labels.note] if labels and labels.note else []
        if not (state := self.state):
            return notes
        if inferred := [f"{x}={y}" for x, y in state.pairs.items() if x not in (settings.state or ())]:
            flags = arguments([word for pair in inferred for word in ("--state", pair)])
            notes.append(f"Judged as a stream, with {flags}. If nothing is fed back, give --state off.")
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
        if not self.allows(drift.loss.value):
            score = drift.task if drift.task and not self.allows(rule.severity(drift.task.loss)) else None
            change = rule.task_change(score) if score else drift.unlabelled[0].summary
            what = "The task's score fell too far" if score else "Too many answers changed"
            yield f"{what}: {change}; --max-loss is {self.max_loss:g}."
        elif self.rounded and not self.allows(drift.loss.high):
            most = formatting.figure(drift.loss.high)
            yield f"{too_few}the task's loss could be up to {most}; --max-loss is {self.max_loss:g}."
        for output in drift.outputs:
            failing = sorted((x for x in output.parts if not rule.is_within(x)), key=rule.urgency)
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
        return f"'{name}' has {rule.part_drift(figure)}{interval}; {option(flag)} is {budget:g}{limit}."


def label_warnings(score: TaskScore | None) -> list[str]:
    if not (score and score.mismatched):
        return []
    return [
        f"The labels may not match the model's classes, since even the original's {score.metric} is "
        f"{formatting.figure(score.reference)}%. Then the task's score shows no loss. Check how they are "
        "numbered: ImageFolder sorts 10 before 2."
    ]


class _AnswerTally:
    """All that is measured item by item. Unless it is `scored`, that is only what the budget holds."""

    def __init__(self, budget: Budget, samples: Part, scored: bool) -> None:
        self.budget, self.samples, tasks = budget, samples.samples, budget.answering
        self.derived = [DerivedTally(task, budget) for task in tasks if task.derives]
        self.agreements = [AgreementTally(task, self.samples) for task in tasks if scored]
        self.score = ScoringTally(budget.scoring) if budget.scoring and scored else None

    def add(self, group: list[int], batch: Batch, reference: Batch, result: Batch) -> None:
        if not (self.derived or self.agreements or self.score):
            return
        for item in compared_items(self.samples, group, batch, reference, result, self.budget):
            for derived in self.derived:
                derived.add(item)
            for agreement in self.agreements:
                agreement.add(item)
            if self.score:
                self.score.add(item.original, item.ours, self.score.scoring.label(item.sample, item.row))

    def figures(self, looks: int) -> list[tuple[str, Figure]]:
        return [(x.task.output, figure) for x in self.derived for figure in x.figures(looks)]

    def added_to(self, drift: Drift, interval: bool = True) -> Drift:
        agreements = sorted(filter(None, (x.record() for x in self.agreements)), key=lambda x: x.value)
        score = self.score.record(interval) if self.score and self.score.rows[0] else None
        labelled = self.score.scoring.task.output if self.score and score else None
        unlabelled = tuple(x for x in agreements if labelled not in x.outputs)
        return drift._replace(task=score, agreements=tuple(agreements), unlabelled=unlabelled)


def _late_steps(late: list[Output]) -> Iterator[tuple[str, Figure]]:
    for output in late:
        yield from (
            (output.name, x.model_copy(update={"part": f"{x.part}, late in a stream"})) for x in output.parts
        )


def _with_parts(outputs: list[Output], further: list[tuple[str, Figure]]) -> list[Output]:
    for output in outputs:
        output.parts += [figure for name, figure in further if name == output.name]
        output.worst_part = max(output.parts, key=rule.urgency).part if output.parts else None
    return outputs


def make_budget(
    settings: Settings, program: Program, purposes: Purposes, samples: Part, keep_in: Path | None = None
) -> Budget:
    original, reference = program.original, Reference(program.original, settings.max_drift, keep_in)
    shapes = {spec.name: spec.shape for spec in purposes.specs}
    has_state = not settings.generate and settings.state is not None
    state = find_state(settings.state or {}, program, samples, shapes) if has_state else None
    budget = Budget(
        settings.max_drift,
        settings.max_kl,
        {},
        shapes,
        padding=program.padded,
        states=tuple(state.pairs) if state else (),
        reference=reference,
        scoring=purposes.scoring,
        max_loss=settings.max_loss,
        questioner=Questioner(original, purposes.own.files.folder) if settings.generate else None,
        loop=Feedback(state, reference) if state else None,
    ).for_purposes(purposes)
    if (
        budget.function or budget.scoring
    ):  # so that a mistake in a function or a metric shows before the long work
        is_users = budget.function or (budget.scoring and budget.scoring.is_users)
        budget.at_best(samples.first(ITEMS_TO_TRY if is_users else 1), interval=False)
    return budget
