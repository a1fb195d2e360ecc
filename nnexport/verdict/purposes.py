"""Find what each output is for, from the flags, the model's class, the labels and the graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from nnexport.errors import InputError
from nnexport.graph.program import Program, with_padding_filled
from nnexport.loading.data.samples import Samples
from nnexport.loading.model.huggingface import class_names
from nnexport.loading.raw.processors import Processors
from nnexport.results.records import Purpose, Settings
from nnexport.tasks import TASKS, choice, make_tasks
from nnexport.tasks.choice import GivenTasks, Intent
from nnexport.tasks.items import split_batch
from nnexport.tasks.regress import Regress
from nnexport.tasks.scoring import Scoring
from nnexport.tasks.task import OutputFacts, Pretrained, Task, output_facts
from nnexport.tasks.unknown import Unknown
from nnexport.tensors import BATCH, TensorSpec
from nnexport.verdict.labels import GivenLabels
from nnexport.verdict.padding import padding_of


@dataclass(frozen=True)
class Purposes:
    """`specs` are the file's inputs and outputs."""

    found: list[Purpose]
    outputs: Mapping[str, OutputFacts]
    specs: Sequence[TensorSpec]
    own: Processors
    function: Callable[..., Any] | None = None
    scoring: Scoring | None = None

    def tasks(self) -> list[Task]:
        return make_tasks(self.found, self.own, self.specs, self.function)


def find_purposes(
    settings: Settings,
    intent: Intent,
    program: Program,
    samples: Samples,
    outputs: Mapping[str, OutputFacts],
    specs: Sequence[TensorSpec],
    own: Processors,
    stored: Sequence[Purpose] | None = None,
    classes: Sequence[str] | None = None,
) -> Purposes:
    """`stored` are those of a result that is measured again, and `classes` the names that it has."""

    def made(purpose: Purpose) -> Task:
        return make_tasks([purpose], own, specs)[0]

    known = choice.of_pretrained(_pretrained(own), outputs) if stored is None else stored
    known = [x for x in known if x.task != Unknown.name]  # new labels or flags may tell
    found = choice.of_flags(intent.tasks, outputs, known)
    shapes, first = {spec.name: spec.shape for spec in specs}, samples[0]
    rows = 1 if samples.batch_axes else next((len(x) for x in first.values() if x.ndim), 1)
    item = next(split_batch(first, program.first_outputs, shapes, rows))
    labels = GivenLabels(samples, item, class_names(program.original.module) or classes)
    free = {name: y for name, y in outputs.items() if not any(name in x.outputs for x in found)}
    has_scored_task = any(TASKS[x.task].scorers for x in found if x.task in TASKS)
    inferred = [] if has_scored_task else labels.purpose(free, settings, made)
    picks_tokens = settings.generate or settings.metric == "perplexity"
    inferred += choice.of_graph(free, picks_tokens=picks_tokens, kl_given=settings.kl_forced)
    # Any output can be scored as numbers. With the user's function, nothing else loosens the verdict.
    scored = choice.unclaimed([*found, *inferred])
    taken = {name for x in scored if x.task in TASKS and settings.metric is None for name in x.outputs}
    scored += [Regress.reading([y], "") for y in outputs.values() if y.name not in taken]
    scoring = labels.scoring([made(x) for x in scored], settings, intent.metric)
    found = choice.completed([*found, *([] if intent.tasks.function else inferred)], outputs, intent.tasks)
    found = [x.model_copy(update={"padding": padding_of(made(x), program, samples)}) for x in found]
    purposes = Purposes(found, outputs, specs, own, intent.tasks.function, scoring)
    if settings.max_loss is not None and not scoring and not any(task.metric for task in purposes.tasks()):
        raise InputError(
            "--max-loss needs labels that fit an output, or a task whose answers can be compared with the "
            "original's, which a regression's cannot. Give such a --task, or subfolders, a `label` column "
            "(or --label NAME) or a `labels` array."
        )
    return purposes


def without_unread_padding(
    program: Program,
    samples: Samples,
    intent: Intent,
    own: Processors,
    stored: Sequence[Purpose] | None = None,
) -> Program:
    """Where a task never reads the padding, the model gives a constant there, so that it can be skipped.

    This comes before the capture, so it knows the outputs only from the first sample.
    """
    batched = [TensorSpec("", (BATCH,), "")]
    specs = (TensorSpec(name, y.shape, y.dtype.name) for name, y in program.first_outputs.items())
    outputs = {spec.name: output_facts(spec, batched, None, "other") for spec in specs}
    filling = [x for x in intent.tasks.names if TASKS[x.rpartition("=")[2]].padding_fill is not None]
    if stored is None:
        known = (
            []
            if intent.tasks.names or intent.tasks.function
            else choice.of_pretrained(_pretrained(own), outputs)
        )
        stored = choice.of_flags(GivenTasks(filling), outputs, known)
    fills = {name: TASKS[x.task].padding_fill for x in stored if x.task in TASKS for name in x.outputs}
    return with_padding_filled(program, samples, {name: x for name, x in fills.items() if x is not None})


def _pretrained(own: Processors) -> Pretrained | None:
    """From the configuration that was saved with the model, which names its class in transformers."""
    config = own.files.settings("config.json")
    if not (name := (config.get("architectures") or [None])[0]):
        return None
    return Pretrained(name, _heads(name), config, own)


@cache
def _heads(name: str) -> set[str]:
    """The kinds of model that transformers lists this class under, such as SEQUENCE_CLASSIFICATION."""
    from transformers.models.auto import modeling_auto

    return {
        title.removeprefix("MODEL_FOR_").removesuffix("_MAPPING_NAMES").replace("MODEL", "BASE")
        for title, classes in vars(modeling_auto).items()
        if title.endswith("_MAPPING_NAMES") and title.startswith("MODEL_")
        if any(name == x or (isinstance(x, tuple) and name in x) for x in classes.values())
    }
