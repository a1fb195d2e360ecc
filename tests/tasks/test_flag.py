"""`--task` on users' own modules, from the flag to the summary and the answers."""

import io
import itertools
import json

import numpy as np
import pytest
import torch
from rich.console import Console
from torch import nn

import nnexport
from nnexport import InputError, cli
from nnexport.report.terminal import print_summary
from nnexport.tasks import TASKS
from tests.jobs import ALL_INT8, mlp, optimize, run_plain
from tests.support import Net
from tests.test_docs import PAGES, examples

X = torch.randn(400, 16, generator=torch.Generator().manual_seed(1))


def summary(report):
    print_summary(Console(file=(text := io.StringIO()), width=120), report)
    return text.getvalue().splitlines()


def two_heads():
    return Net(lambda m, x: {"logits": m.a(x), "embedding": m.b(x)}, a=mlp(16, 32, 5), b=mlp(16, 32, 32))


def test_without_a_task_there_are_only_outputs_whatever_their_names(tmp_path):
    result = optimize(two_heads(), X, tmp_path, precision="fp32")
    session, rows = nnexport.load(result.path), X[:2].tolist()
    assert [x.task for x in result.report.tasks] == ["unknown"] * 2 and result.report.agreement is None
    assert (
        list(session.predict(rows)[0]) == ["logits", "embedding"] and "no task" in summary(result.report)[1]
    )
    (first, _) = session.predict(rows, task="logits=classify")  # every reading was held
    assert first["label"] == first["logits"].argmax()


def test_each_output_has_its_task_and_the_lowest_agreement_leads(tmp_path):
    result = optimize(model := two_heads(), X, tmp_path, task={"logits": "classify", "embedding": "embed"})
    stored = json.loads((result.path / "report.json").read_text())
    assert {"task", "metric", "value", "low", "high", "samples"} <= stored["agreement"].keys()
    worst, other = result.report.agreement, *result.report.other_agreements
    assert {worst.task, other.task} == {"classify", "embed"} and worst.low < worst.value <= other.value
    assert summary(result.report)[1].startswith(f"Answers {worst.outputs[0]}: ")
    again = nnexport.assert_within_budget(model, result.path, X)
    same = (run_plain(result, x=X)[0].argmax(1) == model(X)["logits"].argmax(1).numpy()).mean()
    assert {x.task: x.value for x in (again.agreement, *again.other_agreements)}["classify"] == pytest.approx(
        same
    )
    with pytest.raises(InputError, match="'embedding' was judged as embed"):
        nnexport.load(result.path).predict(X[:1].tolist(), task="embedding=classify")


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ("cluster", "`task=` must be one of classify, "),
        ("classify", "could mean logits, embedding. Say which, as in task=.logits=classify"),
        ("scores=rank", "no such output. It returns logits, embedding"),
        ("logits=segment", r"needs class scores for each pixel. For one item, the model gives logits \(5\)"),
        (["logits=rank", "logits=embed"], "two tasks"),
        ("detect", "a function that returns a dict with boxes"),
        (lambda outputs: outputs["y"], "`task=` fails.*KeyError"),
        (lambda outputs: {1, 2}, "returns a set"),
    ],
)
def test_a_task_that_does_not_fit_is_named(tmp_path, task, cause):
    with pytest.raises(InputError, match=cause):
        optimize(two_heads(), X[:8], tmp_path, precision="fp32", task=task)


def close_values():
    """Its three outputs share a level that is far larger than their differences."""
    model = mlp(16, 256, 256, 3)
    model[-1].weight.data = 20 * model[-1].weight.data[:1] + 0.1 * model[-1].weight.data
    model[-1].bias.data *= 0
    return model


def changed(model, result):
    fresh = torch.randn(5000, 16)
    return (run_plain(result, input=fresh)[0].argmax(1) != model(fresh).argmax(1).numpy()).mean()


def test_a_close_decision_is_kept_and_the_summary_says_what_a_task_would_buy(tmp_path):
    result = optimize(model := close_values(), X, tmp_path)
    assert result.report.ok and changed(model, result) < 0.05
    numbers = optimize(model, X, tmp_path, task="regress")
    assert numbers.report.ok and changed(model, numbers) > 0.1  # which nobody reads


@pytest.mark.parametrize("task", ["classify", "regress"])
def test_the_first_lines_name_the_task_that_would_buy_speed(task, tmp_path):
    model, data = mlp(16, 512, 512, 4), X
    if task == "classify":  # the scores hardly vary, so as numbers they drown in the rounding
        data = 1 + X / 30
    else:  # a softmax would turn on the least error
        model[-1].weight.data *= 3000
    report = optimize(model, data, tmp_path).report
    assert report.suggestion.cause == "task" and report.advice[0].flags == ["--task", task]
    assert any(f'as fast with task="{task}"' in line for line in summary(report)[:5])
    told = optimize(model, data, tmp_path, task=task).report
    assert told.suggestion is None and told.ok and report.arithmetic.int8 < 0.1 < 0.9 < told.arithmetic.int8


@pytest.mark.filterwarnings("ignore::nnexport.DriftWarning")
def test_max_loss_limits_the_changed_answers_and_the_page_shows_some(tmp_path):
    options = {"task": "classify", "max_drift": 100, "max_loss": 5}
    forced = optimize(model := close_values(), X, tmp_path, skip=ALL_INT8, **options)
    assert not forced.report.ok and "Too many answers changed: same label for" in forced.report.problems[0]
    change = forced.report.agreement.examples[0]
    x = X[[int(change.item.removeprefix("sample "))]]
    assert (change.reference[0], change.result[0]) == (
        str(model(x).argmax().item()),
        str(run_plain(forced, input=x)[0].argmax()),
    )
    assert change.item in (forced.path / "report.html").read_text()
    result = optimize(model, X, tmp_path, **options)
    assert result.report.ok and changed(model, result) < 0.05


@pytest.mark.parametrize(("labels", "needed"), [({}, "368"), ({"labels": X[:100, :5].argmax(1)}, "300")])
def test_too_few_samples_for_max_loss_are_named_before_the_long_work(tmp_path, labels, needed):
    lines = []
    report = optimize(
        mlp(16, 64, 5),
        {"input": X[:100]} | labels,
        tmp_path,
        task="classify",
        max_loss=1,
        progress=lines.append,
    ).report
    assert report.ok and report.precision == "fp32" and report.warnings[-1] in lines
    assert f"takes {needed} held-out samples" in report.warnings[-1] and not any(
        "alibrat" in x for x in lines
    )


def differences(outputs):
    return np.diff(outputs["output"])


def test_a_functions_array_is_held_and_the_function_is_named_again(tmp_path):
    model = mlp(16, 256, 40)
    model[-1].weight.data = 20 * model[-1].weight.data[:1] + 0.1 * model[-1].weight.data
    result = optimize(model, X, tmp_path, task=differences)
    assert any(x.part.endswith("of the answer") for x in result.report.outputs[0].parts)
    session, expected = nnexport.load(result.path), model(X).diff().detach().numpy()
    answers = np.stack([x["answer"] for x in session.predict(X.numpy(), task=differences)])
    assert np.linalg.norm(answers - expected) < 0.1 * np.linalg.norm(expected - expected.mean(0))
    for call in (
        lambda: session.predict(X.numpy()),
        lambda: nnexport.assert_within_budget(model, result.path, X),
    ):
        with pytest.raises(InputError, match=r"your function differences\(\)\. Name it again"):
            call()
    np.save(data := tmp_path / "x.npy", X[:3].numpy())
    (code := tmp_path / "mine.py").write_text(
        "def word(outputs):\n    return '=a' if outputs['output'][0] > 0 else 'b'\n"
    )
    with pytest.raises(SystemExit, match="0"):
        cli.main(
            [
                "run",
                str(result.path),
                "--data",
                str(data),
                "--task",
                f"{code}:word",
                "-o",
                str(out := tmp_path / "y.jsonl"),
            ]
        )
    assert [json.loads(line)["answer"] for line in out.open()] == [
        "=a" if y > 0 else "b" for y in model(X[:3])[:, 0]
    ]


@pytest.mark.parametrize(
    ("function", "metric"),
    [
        (lambda y: int(y["output"].argmax()), "same_label"),
        (lambda y: " ".join(map(str, y["output"].argsort())), "words"),
        (lambda y: y["output"] > 0, "same_values"),
        (lambda y: np.flatnonzero(y["output"] > 0), "same_values"),
        (lambda y: {"boxes": [[0, 0, *np.exp(y["output"][:2])]], "scores": [1], "labels": ["a"]}, "f1"),
    ],
)
def test_a_functions_agreement_follows_its_answers_type(tmp_path, function, metric):
    found = optimize(mlp(16, 8, 4), X[:30], tmp_path, precision="fp32", task=function).report.agreement
    assert (found.task, found.metric, found.value, found.samples) == ("function", metric, 1, 30)


def test_one_value_for_each_row_of_a_fixed_batch(tmp_path):
    model = Net(lambda m, x: m.head(x).squeeze(-1), head=mlp(16, 32, 1))
    report = optimize(model, list(X.split(8)), tmp_path, input="x=8,16", task="rank").report
    assert report.ok and report.agreement.samples == 8 * report.data.held_out


def test_a_final_softmax_and_max_kl_are_facts(tmp_path):
    for model, options in (
        (nn.Sequential(mlp(16, 8, 4), nn.Softmax(1)), {}),
        (mlp(16, 8, 4), {"max_kl": 0.02}),
    ):
        (answer,) = nnexport.load(optimize(model, X[:9], tmp_path, precision="fp32", **options).path).predict(
            X[:1].numpy()
        )
        scores = model(X[:1])[0] if not options else model(X[:1])[0].softmax(0)
        assert (answer["label"], answer["score"]) == (
            scores.argmax().item(),
            pytest.approx(scores.max().item()),
        )


def test_the_manuals_new_task_needs_only_its_entry_in_the_list(tmp_path, monkeypatch):
    exec(next(code for _, code in examples(PAGES["architecture.md"]) if "(Task)" in code), names := {})
    monkeypatch.setitem(TASKS, "count", names["Count"])
    model = mlp(16, 64, 1)
    model[-1].weight.data *= 10
    result = optimize(model, X, tmp_path, task="count")
    assert result.report.ok and result.report.agreement.summary.startswith("same count for")
    answers = nnexport.load(result.path).predict(X[:20].tolist())
    assert [x["count"] for x in answers] == [round(x["output"].item()) for x in answers]
    assert len({x["count"] for x in answers}) > 2


def test_channels_last_and_a_probability_that_is_no_lone_sigmoid(tmp_path):
    def forward(m, x):
        y = m.conv(x)
        return {"parts": y.permute(0, 2, 3, 1), "yes": (9 * y[:, :1].amax((2, 3)) - 12).sigmoid().clamp(1e-6)}

    model, x = Net(forward, conv=nn.Conv2d(3, 5, 1)), torch.randn(40, 3, 6, 6)
    tasks = {"parts": "segment", "yes": "classify"}
    result = optimize(model, x, tmp_path, task=tasks, input="x=batch,3,6,6", precision="fp32")
    answers, expected = nnexport.load(result.path).predict([{"x": row} for row in x.numpy()]), model(x)
    assert np.array_equal([x["mask"] for x in answers], expected["parts"].argmax(-1))
    assert [x["label"] for x in answers] == (expected["yes"][:, 0] > 0.5).tolist()
    assert len({x["label"] for x in answers}) == 2


@pytest.mark.parametrize(
    ("ending", "task", "cause"),
    [(lambda y: y[:, :1].abs(), "classify", "never changes"), (lambda y: y.view(-1, 2, 3), "tag", "reshape")],
)
def test_an_output_whose_decision_cannot_be_read_is_refused(tmp_path, ending, task, cause):
    with pytest.raises(InputError, match=cause):
        optimize(Net(lambda m, x: ending(m.fc(x)), fc=nn.Linear(16, 6)), X, tmp_path, task=task)


@pytest.mark.parametrize(("stride", "context"), [(1, 0), (1, 1), (2, 1)])
def test_a_transcript_ends_with_its_length(tmp_path, stride, context):
    def forward(m, x, lengths):
        x = x * (torch.arange(x.shape[1]) < lengths[:, None])[..., None]
        y = m.fc(x[:, ::stride] + context * x.mean(1, True))
        return (y, (lengths + 1) // 2) if m.tells else y

    model = type("Speech", (nn.Module,), {"forward": forward})()
    model.fc, x, lengths = nn.Linear(4, 6), torch.randn(40, 20, 4), torch.randint(4, 21, (40,))
    model.fc.bias.data[3], model.tells, data = 0.9, False, {"x": x, "lengths": lengths}
    if stride == 2:
        with pytest.raises(InputError, match="return each item's number of positions"):
            optimize(model, data, tmp_path, task="transcribe")
    best, model.tells = model(x, lengths).argmax(-1).tolist(), stride == 2
    result = optimize(model, data, tmp_path, task="transcribe", precision="fp32")
    np.savez(file := tmp_path / "data.npz", **data)
    with pytest.raises(SystemExit, match="0"):
        cli.main(["run", str(result.path), "--data", str(file), "-o", str(out := tmp_path / "texts.jsonl")])
    kept = (row[: -(-length // stride)] for row, length in zip(best, lengths.tolist(), strict=True))
    expected = [" ".join(str(n) for n, _ in itertools.groupby(row) if n) for row in kept]
    assert [json.loads(line)["text"] for line in out.read_text().splitlines()] == expected


@pytest.mark.filterwarnings("ignore::nnexport.DriftWarning")
def test_labels_for_one_output_leave_max_loss_on_the_other(tmp_path):
    model = Net(lambda m, x: {"a": 50 * x[:, :2], "b": m.close(x)}, close=close_values())
    options = {"task": {"a": "classify", "b": "classify"}, "max_drift": 100, "max_loss": 5, "skip": ALL_INT8}
    report = optimize(model, {"x": X, "labels": X[:, :2].argmax(1)}, tmp_path, **options).report
    assert report.task.loss == 0 and "Too many answers changed" in report.problems[0]


def test_labels_that_name_no_class_give_a_note_and_no_other_metric(tmp_path):
    data = {"input": X[:60], "labels": X[:60, 0].sign().long()}
    report = optimize(mlp(16, 8, 1), data, tmp_path, task="classify", precision="fp32").report
    assert report.task is None and any("Classes count from 0" in note for note in report.notes)
