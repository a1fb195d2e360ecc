"""Give every output its purpose. A fact decides: the flag, the model's class, or the graph. No name does."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nnexport.errors import InputError
from nnexport.loading.importing import import_function
from nnexport.loading.messages import listed
from nnexport.results.records import Purpose
from nnexport.tasks import TASKS
from nnexport.tasks.classify import Classify
from nnexport.tasks.function import Function
from nnexport.tasks.segment import Segment
from nnexport.tasks.task import OutputFacts, Pretrained
from nnexport.tasks.unknown import Features, Unknown

Outputs = Mapping[str, OutputFacts]

# The fields in which transformers returns hidden states.
_HIDDEN = ("last_hidden_state", "encoder_last_hidden_state", "pooler_output", "extract_features")
_HIDDEN_LISTS = ("hidden_states", "encoder_hidden_states", "decoder_hidden_states")


class GivenTasks(NamedTuple):
    """What `--task` says."""

    names: list[str]  # each is NAME or OUTPUT=NAME
    function: Any = None


class Intent(NamedTuple):
    """What the user has said of the model's answers."""

    tasks: GivenTasks
    metric: Callable[..., Any] | None = None  # the user's own


def check_named_again(stored: Sequence[str], given: GivenTasks) -> None:
    """A result folder never makes us run code."""
    if any(name.endswith("()") for name in stored) and not (given.function or given.names):
        raise InputError(
            f"The result's answers come from your function {stored[0]}. Name it again with --task."
        )


def given_tasks(value: Any) -> GivenTasks:
    """From one task, a list of them, or a dict from outputs to tasks."""
    if isinstance(value, Mapping):
        value = [f"{output}={name}" for output, name in value.items()]
    values = [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
    if functions := [x for x in values if not isinstance(x, str) or (":" in x and "=" not in x)]:
        if values[1:]:
            raise InputError("Your own function stands for all tasks. Give --task only once.")
        return GivenTasks([], import_function("--task", functions[0]))
    names = [x.strip() for x in dict.fromkeys(values)]
    for text in names:
        if (name := text.rpartition("=")[2]) not in TASKS:
            raise InputError(f"--task must be one of {', '.join(TASKS)}, FILE.py:NAME, not {name!r}.")
    return GivenTasks(names)


def of_pretrained(model: Pretrained | None, outputs: Outputs) -> list[Purpose]:
    """The purposes that follow from a class of transformers and its configuration."""
    if model is None:
        return []
    found = unclaimed(filter(None, (task.of_model(model, outputs) for task in TASKS.values())))
    hidden = (y for name, y in outputs.items() if name in _HIDDEN or name.rpartition("_")[0] in _HIDDEN_LISTS)
    return unclaimed(
        [*found, *(Features.reading([y], f"{model.name} gives it as a hidden state") for y in hidden)]
    )


def of_flags(given: GivenTasks, outputs: Outputs, known: Sequence[Purpose]) -> list[Purpose]:
    """The user's purposes, and those of `known` that they leave. A function leaves no task of an output."""
    features = [x for x in known if x.task == Features.name]
    if given.function:
        return features
    named, purposes = defaultdict[str, list[str]](list), list[Purpose]()
    for output, _, name in (text.rpartition("=") for text in given.names):
        if output and output not in outputs:
            raise InputError(
                f"--task {output}={name}: the model has no such output. It returns {listed(outputs, 20)}."
            )
        if output and any(output in others for others in named.values()):
            raise InputError(f"--task gives '{output}' two tasks. Keep one.")
        named[name] += [output] * bool(output)
    for name, chosen in sorted(named.items(), key=lambda entry: not entry[1]):
        task, reason = TASKS[name], f"--task {name} was given"
        free = [y for y in outputs.values() if not any(y.name in x.outputs for x in purposes)]
        if same := [x for x in known if x.task == name and (not chosen or set(chosen) == set(x.outputs))]:
            purposes += same
        elif chosen and task.reads == 1:
            purposes += [x for output in chosen for x in task.of_outputs([outputs[output]], reason)]
        elif chosen:
            purposes += task.of_outputs([outputs[output] for output in chosen], reason)
        else:
            read = [y for y in free if task.suits(y) and not any(y.name in x.outputs for x in features)]
            purposes += task.of_outputs(read if len(read) >= task.reads else free, reason)
    return unclaimed([*purposes, *known])


def of_graph(outputs: Outputs, *, picks_tokens: bool, kl_given: bool) -> Iterator[Purpose]:
    """`picks_tokens`: the first output is a language model's. A number for --max-kl says that a softmax
    follows, which is a fact about an output if only one ends in a layer.
    """
    layers = [y for y in outputs.values() if y.ending == "layer" and y.classes != 1]
    for y in outputs.values():
        task = Segment if y.positions > 1 and y.axis == 1 else Classify
        if picks_tokens and y.is_float and y.rank == 2:
            yield Classify.reading([y], "it scores the next token")
        elif y.ending in ("softmax", "log_softmax") and y.classes != 1:
            yield task.reading([y], "it comes from a softmax")
        elif kl_given and layers == [y]:
            yield task.reading([y], "--max-kl was given")


def completed(purposes: Iterable[Purpose], outputs: Outputs, given: GivenTasks) -> list[Purpose]:
    """With one for each output that has none, and one for the user's function."""
    rest = (
        Features.reading([y], "it comes from a normalization" if y.is_float else "it holds no floats")
        if y.ending in ("norm", "integers")
        else Unknown.reading([y], "nothing says how it is read")
        for y in outputs.values()
    )
    function = Purpose(task=Function.name, outputs=list(outputs), reason="--task names a function")
    return [function] * bool(given.function) + unclaimed([*purposes, *rest])


def unclaimed(purposes: Iterable[Purpose]) -> list[Purpose]:
    """An output keeps the first purpose that names it."""
    kept: list[Purpose] = []
    for purpose in purposes:
        kept += [purpose] * (not any(set(purpose.outputs) & set(other.outputs) for other in kept))
    return kept


def likely_tasks(purposes: Sequence[Purpose], outputs: Outputs) -> Iterator[tuple[list[str], list[Purpose]]]:
    """For the summary: each value of --task that the unknown outputs could have, with all purposes then."""
    unknown = [outputs[x.outputs[0]] for x in purposes if x.task == Unknown.name]
    for name, task in TASKS.items() if all(x.task != Function.name for x in purposes) else ():
        if likely := list(filter(task.is_likely, unknown)):
            names = [f"{y.name}={name}" for y in likely] if len(outputs) > 1 else [name]
            yield names, of_flags(GivenTasks(names), outputs, purposes)
