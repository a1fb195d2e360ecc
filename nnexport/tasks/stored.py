"""The purposes of a stored result. A report from before `tasks` was a field has them in other fields."""

from collections.abc import Sequence

from nnexport.loading.raw.processors import Processors, cross_encoder_activation
from nnexport.results.records import Ending, Output, Purpose, Report
from nnexport.tasks.classify import Classify
from nnexport.tasks.function import Function
from nnexport.tasks.task import OutputFacts, output_facts
from nnexport.tasks.unknown import Features, Unknown
from nnexport.tensors import TensorSpec


def judged_purposes(report: Report) -> list[Purpose]:
    """Those of its outputs, by which it was judged."""
    if report.tasks is not None:
        return [purpose for purpose in report.tasks if purpose.task != Function.name]
    purposes = []
    for y in report.outputs:
        # A report without `kl_axis` has `logits` for a guess too.
        certain = y.logits and (y.kl_axis is not None or y.scores_reason == "it comes from a softmax")
        axis = y.class_axis if y.kl_axis is None else y.kl_axis
        task = Classify if certain else Features if axis is None else Unknown
        purposes.append(
            Purpose(task=task.name, outputs=[y.name], reason=y.scores_reason, axis=axis, ending=_ending(y))
        )
    return purposes


def stored_facts(
    report: Report, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> dict[str, OutputFacts]:
    endings = {name: (x.axis, x.ending) for x in judged_purposes(report) for name in x.outputs}
    return {y.name: output_facts(y, inputs, *endings.get(y.name, (None, "other"))) for y in outputs}


def answering_purposes(report: Report, own: Processors, outputs: Sequence[TensorSpec]) -> list[Purpose]:
    """Those from which `predict` answers. An earlier result gave a label wherever it saw class scores."""
    if report.tasks is not None:
        return report.tasks
    last = {y.name: len(y.shape) - 1 for y in outputs if len(y.shape) > 1}
    if not (config := own.files.settings("config.json")):
        metric = report.task.metric if report.task else None
        found = [y for y in report.outputs if y.class_axis is not None and metric != "mse"]
        if metric in ("accuracy", "f1", "auc"):  # the first release did not say if a sigmoid ends the model
            found += [y for y in report.outputs if y.dtype == "float32" and "bounded" in y.model_fields_set]
        return [_classifier(y.name, y.class_axis or last.get(y.name), _ending(y)) for y in found[:1]]
    if not any(y.name == "logits" and y.shape and isinstance(y.shape[-1], int) for y in outputs):
        return []
    problem, single = config.get("problem_type"), len(config.get("id2label", "ab")) == 1
    independent = single or problem == "multi_label_classification"
    usual = "Identity" if problem == "regression" else "Sigmoid" if independent else "Softmax"
    activation = cross_encoder_activation(config, own.sentence_settings) or usual
    return [_classifier("logits", last.get("logits"), "layer", activation.rpartition(".")[2])]


def _classifier(name: str, axis: int | None, ending: Ending, activation: str | None = None) -> Purpose:
    return Purpose(
        task=Classify.name, outputs=[name], reason="", axis=axis, ending=ending, activation=activation
    )


def _ending(y: Output) -> Ending:
    if not y.dtype.startswith("float"):
        return "integers"
    if y.probabilities or y.bounded:
        return "sigmoid" if not y.probabilities else "softmax" if y.logits else "mixture"
    return "other" if y.class_axis is None else "layer"
