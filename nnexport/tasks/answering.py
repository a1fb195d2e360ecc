"""Finished answers from a stored result: the outputs of an item, and what its tasks make of them."""

from collections.abc import Sequence
from typing import Any

from nnexport.errors import InputError
from nnexport.loading.raw.processors import Processors
from nnexport.results.records import Report
from nnexport.tasks import TASKS, choice, make_tasks
from nnexport.tasks.items import ItemOutputs
from nnexport.tasks.stored import answering_purposes, judged_purposes, stored_facts
from nnexport.tasks.task import Answer, Task
from nnexport.tasks.unknown import Unknown
from nnexport.tensors import TensorSpec


def answering_tasks(
    report: Report,
    own: Processors,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    task: Any = None,
) -> list[Task]:
    """`task` is what --task says. It may name any for an output that was judged by every reading."""
    given, specs = choice.given_tasks(task), [*inputs, *outputs]
    choice.check_named_again(report.settings.task, given)
    if not (given.names or given.function):
        return make_tasks(answering_purposes(report, own, outputs), own, specs)
    facts, judged = stored_facts(report, inputs, outputs), judged_purposes(report)
    purposes = choice.completed(choice.of_flags(given, facts, judged), facts, given)
    for purpose in (x for x in purposes if x.task in TASKS and x not in judged):
        if other := next(
            (x for x in judged if x.task != Unknown.name and set(x.outputs) & set(purpose.outputs)), None
        ):
            raise InputError(
                f"'{other.outputs[0]}' was judged as {other.task}, which does not show that it is right for "
                f"{purpose.task}. Optimize again, with --task {purpose.task}."
            )
    paddings = {x.outputs[0]: x.padding for x in judged}
    purposes = [x.model_copy(update={"padding": paddings.get(x.outputs[0])}) for x in purposes]
    return make_tasks(purposes, own, specs, given.function)


def finished(tasks: Sequence[Task], windows: Sequence[ItemOutputs]) -> Answer:
    """A key that an output or an earlier task has taken gets the name of its own output before it."""
    item = next((task.best(windows) for task in tasks if task.has_windows), windows[0])
    answer: Answer = dict(item.outputs)
    for task in tasks:
        answer |= {
            f"{task.output}_{key}" if key in answer else key: x for key, x in task.answer(item).items()
        }
    return answer
