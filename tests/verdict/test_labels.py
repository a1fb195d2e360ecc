"""The task's score, held to computations of its own."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn

from nnexport import InputError
from nnexport.graph.original import Original
from nnexport.graph.program import Program
from nnexport.loading.data.batches import Label, RawBatch, RawData
from nnexport.loading.data.labels import numbered
from nnexport.loading.data.samples import load_samples
from nnexport.loading.data.split import Part
from nnexport.loading.model import load_model
from nnexport.results.records import Settings
from nnexport.settings import with_task
from nnexport.tasks.task import output_facts
from nnexport.tensors import TensorSpec
from nnexport.verdict.budget import label_warnings, make_budget
from nnexport.verdict.purposes import find_purposes
from tests.purposes import NO_FILES

X = torch.randn(120, 8, generator=torch.Generator().manual_seed(0))
LABELS = (X + X.roll(1, 0)).argmax(1)


def moved(y):
    return y + 0.7 * np.sin(40 * y)


def purposes_of(samples, program, ending="layer", **options):
    """Every output has its classes last."""
    settings, intent = with_task(
        Settings(), **{"max_loss": None, "metric": None, "preprocess": None} | options
    )
    arrays = samples[0] | program.first_outputs
    specs = {name: TensorSpec(name, ("batch", *y.shape[1:]), y.dtype.name) for name, y in arrays.items()}
    facts = {
        name: output_facts(specs[name], [specs["input"]], y.ndim - 1, ending)
        for name, y in program.first_outputs.items()
    }
    return settings, find_purposes(settings, intent, program, samples, facts, [*specs.values()], NO_FILES)


def found(data, outputs, **options):
    samples = load_samples(source := load_model(nn.Identity()), data)
    program = Program(Original(source.module, samples.binding), {x: y.numpy() for x, y in outputs.items()})
    return purposes_of(samples, program, **options)[1], samples.notes


def scored(data, model=None, **options):
    source = load_model(model or nn.Identity())
    samples = load_samples(source, data)
    original, part = Original(source.module, samples.binding), Part(samples, range(len(samples))[::-1], 7)
    settings, purposes = purposes_of(samples, program := Program(original, original(samples[0])), **options)
    budget = make_budget(settings, program, purposes, part)
    drift = budget.measure(lambda x: {"output": moved(original(x)["output"])}, part)
    problems = [text for text in budget.problems(drift) if "task" in text]
    return (
        drift.task,
        [x for x in problems if "Too few" not in x],
        [x for x in problems if "Too few" in x] + label_warnings(drift.task),
    )


def accuracy(y, labels):
    return (y.argmax(1) == labels).mean()


def macro_f1(y, labels):
    return f1_score(labels, y.argmax(1), average="macro")


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        (None, accuracy),
        ("Top-5", lambda y, labels: (np.argsort(-y)[:, :5] == labels[:, None]).any(1).mean()),
        ("f1", macro_f1),
        (accuracy, accuracy),
        (lambda y_true, y_score: 100 * macro_f1(y_score, y_true), macro_f1),
        (lambda y: (y.max(1) > 1).mean(), lambda y, _: (y.max(1) > 1).mean()),
    ],
)
def test_scores_are_in_percent_with_an_interval_and_the_changed_answers(metric, expected):
    score, _, _ = scored({"input": X, "labels": LABELS}, metric=metric)
    before, after = X.numpy(), moved(X.numpy())
    assert [score.reference, score.result] == pytest.approx(
        [100 * expected(y, LABELS.numpy()) for y in (before, after)]
    )
    assert score.low < score.loss == pytest.approx(score.reference - score.result) and score.loss < score.high
    assert (score.samples, score.changed) == (120, (before.argmax(1) != after.argmax(1)).sum())


def written(x, labels):
    return RawData([RawBatch("rows", x.numpy(), tuple(Label(str(y), "a line") for y in labels))])


def test_f1_follows_the_models_classes_and_not_those_that_occur():
    x = X * torch.tensor([1, 1, *[0] * 6]) - torch.tensor([0, 0, *[9] * 6])
    labels = (X[:, 2] + X[:, 1] > X[:, 0] + 1).long()
    assert scored({"input": x, "labels": labels}, metric="f1")[0].reference == pytest.approx(
        100 * macro_f1(x.numpy(), labels)
    )
    assert scored({"input": x[:, :2], "labels": labels}, metric="f1")[0].reference == pytest.approx(
        100 * f1_score(labels, x.argmax(1))
    )


def test_a_regression_gets_its_mean_squared_error():
    x, target = X[:, :1], (X[:, 0] + X[:, 1]).numpy()
    before, after = (np.mean((y[:, 0] - target) ** 2) for y in (x.numpy(), moved(x.numpy())))
    for data in (written(x, target), {"input": x, "y": target}):
        score, problems, _ = scored(data, max_loss=1)
        assert (score.metric, score.changed) == ("mse", None) and problems
        assert [score.reference, score.result, score.loss] == pytest.approx(
            [before, after, 100 * (after / before - 1)], 1e-4
        )


@pytest.mark.parametrize("width", [1, 2])
def test_a_ranker_gets_its_auc(width):
    x, labels = X[:, :width], (X[:, 0] + X[:, 3] > 0).long().numpy()
    score, _, _ = scored(written(x, labels), metric="auc")
    both = [y[:, 1] - y[:, 0] if width == 2 else y for y in (x.numpy(), moved(x.numpy()))]
    assert [score.reference, score.result] == pytest.approx([100 * roc_auc_score(labels, y) for y in both])


def test_a_second_output_of_one_value_does_not_make_a_regression():
    scoring = found(written(X, LABELS.tolist()), {"value": X[:1, :1], "y": X[:1]})[0].scoring
    assert (scoring.metric, scoring.task.output) == ("accuracy", "y")


@pytest.mark.parametrize(
    ("labels", "output", "ending", "expected"),
    [
        (None, X[:1], "layer", ("unknown", None)),
        (LABELS, X[:1], "layer", ("classify", "accuracy")),
        (LABELS, X[:1], "other", ("classify", "accuracy")),
        (LABELS % 3, X[:1], "other", ("unknown", None)),  # as an embedding, with its items' categories
        (LABELS % 2, X[:1, :1], "layer", ("classify", "accuracy")),
        (LABELS, X[:1, :1], "layer", ("unknown", "mse")),
        ((X > 0).long(), X[:1], "layer", ("multilabel", "f1")),
        (X, X[:1], "layer", ("unknown", "mse")),
        (LABELS.reshape(-1, 1, 1).expand(-1, 3, 5), torch.zeros(1, 3, 5, 8), "other", ("segment", "miou")),
    ],
)
def test_class_labels_tell_the_task_and_other_numbers_do_not(labels, output, ending, expected):
    purposes, _ = found(
        {"input": X} | ({} if labels is None else {"labels": labels}), {"y": output}, ending=ending
    )
    assert (purposes.found[0].task, purposes.scoring and purposes.scoring.metric) == expected


def test_written_labels_give_a_score_or_a_note():
    assert scored(written(X[:, :1], (X[:, 0] > 0).int().tolist()))[0].reference == 100
    assert scored(written(X, X.argmax(1, keepdim=True).tolist()))[0].reference == 100
    purposes, notes = found(written(X, [[1], [0, 2]] * 60), {"y": X[:1]})
    assert purposes.scoring is None and "The labels were not used" in notes[-1]


def test_labels_follow_their_samples_through_a_loader():
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, LABELS), 32)
    assert scored(loader)[0].reference == pytest.approx(100 * accuracy(X.numpy(), LABELS.numpy()))


def test_perplexity_needs_no_labels():
    model, ids = nn.Embedding(20, 20), torch.randint(20, (30, 9))
    score, _, _ = scored(ids, model, metric="perplexity")
    logits = model(ids).detach()[:, :-1].flatten(0, 1)
    both = [
        F.cross_entropy(torch.as_tensor(y), ids[:, 1:].flatten()).exp().item()
        for y in (logits, moved(logits.numpy()))
    ]
    assert [score.reference, score.result] == pytest.approx(both, 1e-4)
    assert score.loss == pytest.approx(100 * (both[1] / both[0] - 1), abs=0.01)


def test_max_loss_fails_above_it_and_doubts_where_the_samples_cannot_tell():
    data = {"input": X, "label": X.argmax(1)}
    score, _, _ = scored(data)
    assert "--max-loss is 1." in scored(data, max_loss=1)[1][0]
    _, problems, doubts = scored(data, max_loss=score.loss + 0.1)
    assert not problems and "Too few samples (120 held out)" in doubts[0]
    assert scored(data, max_loss=90)[1:] == ([], [])


@pytest.mark.parametrize("labels", [{}, {"labels": X[:, 0]}, {"labels": LABELS + 5}, {"labels": LABELS[:9]}])
def test_without_class_labels_there_is_no_score_unless_one_is_asked_for(labels):
    assert scored({"input": X} | labels)[0] is None
    with pytest.raises(InputError, match="The task's score, which `max_loss=` and `metric=` ask for, needs"):
        scored({"input": X} | labels, metric="accuracy")
    with pytest.raises(InputError, match="`max_loss=` needs labels that fit an output, or a task"):
        scored({"input": X} | labels, max_loss=1)


def numbers(written, names):
    raw = RawBatch(
        "rows", np.zeros((len(written), 3), "f"), tuple(Label(x, f"line {n}") for n, x in enumerate(written))
    )
    labels = numbered(load_samples(load_model(nn.Linear(3, 3)), RawData([raw])), 3, names)
    return [int(labels[n][0]) for n in range(len(written))]


NAMES = ["tench, Tinca tinca", "great white shark, white shark", "HEN"]


@pytest.mark.parametrize(
    ("written", "names"),
    [
        (["hen", "Tench", "great_white_shark"], NAMES),
        (["2", "000", "1.0"], NAMES),
        (["2.00e+00", "0E+00", "10e-1"], None),
        (["n03", "n01", "n02"], None),
        (["n01514859", "n01440764", "n01484850"], NAMES),
        (["3", "1", "2"], ["1", "2", "3"]),
        (["LABEL_2", "0", "1"], None),
    ],
)
def test_labels_are_names_or_numbers(written, names):
    assert numbers(written, names) == [2, 0, 1]


@pytest.mark.parametrize(
    ("written", "names", "cause"),
    [
        (["hen", "cat", "tench"], NAMES, "The label 'cat' at line 1"),
        (["1", "2", "3"], None, "The label '3' at line 2"),
        (["cat", "dog"], None, "The label 'cat' at line 0"),
        (["1", ""], None, "no label at line 1"),
    ],
)
def test_an_unknown_label_is_named(written, names, cause):
    with pytest.raises(InputError, match=cause):
        numbers(written, names)


@pytest.mark.parametrize("order", [[1, 2, 3, 4, 5, 6, 7, 0], [0, 1, 2, 3, 7, 4, 5, 6]])
def test_labels_in_another_order_get_a_warning(order):
    _, _, doubts = scored({"input": X, "label": torch.tensor(order)[X.argmax(1)]})
    assert "may not match the model's classes" in doubts[0]


def test_one_hot_labels_are_labels():
    score, _, doubts = scored({"input": X, "labels": F.one_hot(LABELS).float()})
    assert score == scored({"input": X, "labels": LABELS})[0] and not doubts
