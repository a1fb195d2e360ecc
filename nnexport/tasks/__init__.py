"""What a model is for. Each task is one file here, and is listed in `TASKS`. None imports torch."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nnexport.loading.raw.processors import Processors
from nnexport.results.records import Purpose
from nnexport.tasks.classify import Classify
from nnexport.tasks.detect import Detect
from nnexport.tasks.embed import Embed
from nnexport.tasks.function import Function
from nnexport.tasks.multilabel import Multilabel
from nnexport.tasks.rank import Rank
from nnexport.tasks.regress import Regress
from nnexport.tasks.segment import Segment
from nnexport.tasks.span import Span
from nnexport.tasks.tag import Tag
from nnexport.tasks.task import Task
from nnexport.tasks.transcribe import Transcribe
from nnexport.tasks.unknown import Features, Unknown
from nnexport.tensors import TensorSpec

TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (Classify, Multilabel, Regress, Embed, Rank, Segment, Tag, Span, Transcribe, Detect)
}
METRICS = {name: scorer.kind for task in TASKS.values() for name, scorer in task.scorers.items()}

_OTHERS: dict[str, type[Task]] = {task.name: task for task in (Function, Features, Unknown)}


def make_tasks(
    purposes: Sequence[Purpose],
    own: Processors,
    specs: Iterable[TensorSpec],
    function: Callable[..., Any] | None = None,
) -> list[Task]:
    """`specs` are the file's inputs and outputs. A task of a later release counts as unknown."""
    shapes = {spec.name: spec.shape for spec in specs}
    tasks = [(TASKS | _OTHERS).get(purpose.task, Unknown)(purpose, own, shapes) for purpose in purposes]
    for task in tasks:
        if isinstance(task, Function) and function:
            task.function = function
    return tasks
