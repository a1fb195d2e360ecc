"""`predict` and `run -o OUT.csv`, on graphs small enough to work out by hand."""

import csv
import json
import re
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import nnexport
from nnexport import InputError, cli
from nnexport.results.records import Input, Output, Pass, Settings, TaskScore
from nnexport.runtimes import predicting
from tests.runtimes.results import DOUBLE, make_result

# Each token's id, and as logits their sum and their count.
COUNTING = """(int64[{0}] input_ids, int64[{0}] attention_mask)
    => (float[{0}, 1] tokens, float[{1}, 2] logits) {{
    one = Constant<value = int64[1] {{1}}>()
    two = Constant<value = int64[1] {{2}}>()
    ids = Cast<to = 1>(input_ids)
    mask = Cast<to = 1>(attention_mask)
    tokens = Unsqueeze(ids, two)
    total = ReduceSum(ids, one)
    count = ReduceSum(mask, one)
    logits = Concat<axis = 1>(total, count)
}}"""
TEXTS = ["b c c", "a", "a a a a", "c", "b a c"]


def text_result(folder, shape="batch, sequence", **config):
    make_result(folder, COUNTING.format(shape, shape.partition(",")[0]))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"pad_token": "a", "model_max_length": 6}')
    config = {"id2label": {0: "=sum", 1: "few"}} | config
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def row_result(folder, **changes):
    scores = Output(name="y", error=0, max_abs=0, cosine=1, class_axis=1)
    inputs = [Input(name="x", shape=["batch", 3], dtype="float32")]
    return make_result(folder, DOUBLE, outputs=[scores], inputs=inputs, **changes)


def run(*words):
    with pytest.raises(SystemExit) as stop:
        cli.main(["run", *map(str, words)])
    return stop.value.code


@pytest.mark.parametrize("shape", ["batch, sequence", "2, 6", "1, sequence"])
def test_each_text_gets_its_own_outputs_in_order_and_without_padding(tmp_path, shape):
    answers = nnexport.load(text_result(tmp_path, shape)).predict(TEXTS)
    assert [x["tokens"][:, 0].tolist() for x in answers] == [[1, 2, 2], [0], [0] * 4, [2], [1, 0, 2]]
    assert [x["logits"].tolist() for x in answers] == [[5, 3], [0, 1], [0, 4], [2, 1], [3, 3]]
    assert [x["label"] for x in answers] == ["=sum", "few", "few", "=sum", "=sum"]
    assert [x["score"] for x in answers] == pytest.approx(1 / (1 + np.exp([-2, -1, -4, -1, 0])))


def test_a_dict_gives_its_text_and_not_its_label(tmp_path):
    items = [{"label": "c", "text": "b"}, {"text_pair": "c", "text": "b"}]
    assert [x["tokens"].tolist() for x in nnexport.load(text_result(tmp_path)).predict(items)] == [
        [[1]],
        [[1], [2]],
    ]


@pytest.mark.parametrize(("skips", "calls"), [(False, [(1, 4), (2, 1), (2, 3)]), (True, [(5, 4)])])
def test_texts_are_padded_only_where_the_result_skips_padding(tmp_path, monkeypatch, skips, calls):
    session, shapes = nnexport.load(text_result(tmp_path)), []
    session.report.passes = [Pass(name="skip_padding", layers=[], applied=skips, reason="")]
    runner = session._runner
    monkeypatch.setattr(type(runner), "__call__", spying(type(runner).__call__, shapes))
    assert [len(x["tokens"]) for x in session.predict(TEXTS)] == [3, 1, 4, 1, 3]
    assert sorted(shapes) == calls


def spying(call, shapes):
    return lambda runner, batch: shapes.append(batch["input_ids"].shape) or call(runner, batch)


@pytest.mark.parametrize(
    ("config", "score"),
    [
        ({"problem_type": "regression"}, 5),
        ({"problem_type": "multi_label_classification"}, 1 / (1 + np.exp(-5))),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, 5),
    ],
)
def test_the_score_has_the_activation_that_the_configuration_asks_for(tmp_path, config, score):
    (answer,) = nnexport.load(text_result(tmp_path, **config)).predict(TEXTS[:1])
    assert answer["score"] == pytest.approx(score)


def test_a_long_text_is_named_and_a_pair_needs_its_token_types(tmp_path):
    session = nnexport.load(text_result(tmp_path, type_vocab_size=2))
    with pytest.warns(UserWarning, match="1 of 2 texts were longer than the model's 6 tokens.*item 1"):
        session.predict(["a", "b " * 7])
    with pytest.raises(InputError, match="need token_type_ids"):
        session.predict([("a", "b")])


@pytest.mark.parametrize(
    ("items", "cause"),
    [("a b", "a list of items"), (["a", None], "item 1 is a NoneType"), ([" "], "no token of item 0")],
)
def test_what_is_no_list_of_texts_is_named(tmp_path, items, cause):
    with pytest.raises(InputError, match=cause):
        nnexport.load(text_result(tmp_path)).predict(items)


def test_rows_are_lists_arrays_or_dicts(tmp_path):
    session = nnexport.load(row_result(tmp_path, settings=Settings(columns=["a", "b", "c"])))
    for items in (
        [[1, 3, 2]],
        np.array([[1, 3, 2]]),
        [{"c": 2, "id": "z", "a": 1, "b": 3}],
        [{"x": [1, 3, 2]}],
    ):
        (answer,) = session.predict(items)
        assert (answer["y"].tolist(), answer["label"]) == ([2, 6, 4], 1)
    assert session.predict(["132"], preprocess=lambda text: list(map(float, text)))[0]["label"] == 1
    assert session.predict([]) == []
    with pytest.raises(InputError, match="2 numbers in item 0"):
        session.predict([[1, 2]])


class Series:
    """Like pandas', it has keys, and iterates over its values."""

    def __init__(self, **values):
        self.keys, self._values = values.keys, values.values()

    def __iter__(self):
        return iter(self._values)


def named_forms(**values):
    record = np.array([tuple(values.values())], [(name, object) for name in values])[0]
    return [values, Series(**values), namedtuple("Row", values)(**values), record]


def test_named_values_are_matched_by_name(tmp_path):
    session = nnexport.load(row_result(tmp_path, settings=Settings(columns=["T", "t", "c"])))
    rows = [*named_forms(Index=9, C=3, t=2, T=1), {2: 3, 0: 1, 1: 2}]
    assert [x["y"].tolist() for x in session.predict(rows)] == [[2, 4, 6]] * 5
    with pytest.raises(InputError, match="no T in item 0"):
        session.predict([{"t": 2, "c": 3}])


@pytest.mark.parametrize("row", named_forms(b=2, a=1, c=3))
def test_names_are_refused_where_the_result_knows_none(tmp_path, row):
    with pytest.raises(InputError, match="made without names"):
        nnexport.load(row_result(tmp_path)).predict([row])


def test_a_question_is_fed_before_its_context(tmp_path):
    answers = nnexport.load(text_result(tmp_path)).predict(named_forms(context="c", answer="a", question="b"))
    assert [x["tokens"].tolist() for x in answers] == [[[1], [2]]] * 4


@pytest.mark.parametrize(
    ("metric", "bounded", "expected"),
    [("auc", False, (1, 1 / (1 + np.exp(-0.2)))), ("accuracy", True, (0, 0.8)), ("mse", False, (None, None))],
)
def test_one_output_is_a_yes_or_no_if_the_labels_were(tmp_path, metric, bounded, expected):
    task = TaskScore(metric=metric, reference=1, result=1, samples=9, loss=0, low=0, high=0)
    outputs = [Output(name="y", error=0, max_abs=0, cosine=1, bounded=bounded)]
    make_result(tmp_path, DOUBLE.replace("3", "1"), outputs=outputs, task=task)
    (answer,) = nnexport.load(tmp_path).predict([[0.1]])
    assert (answer.get("label"), answer.get("score")) == pytest.approx(expected)


def test_run_writes_a_row_for_each_item_without_torch_or_transformers(tmp_path):
    (data := tmp_path / "texts.csv").write_text("id,text\n1,b c c\n2,\n3,a\n")
    code = "import sys; from nnexport.cli import main\ntry: main()\nfinally: print(*sys.modules)"
    words = ["run", text_result(tmp_path / "result"), "--data", data, "-o", tmp_path / "out.csv"]
    process = subprocess.run([sys.executable, "-c", code, *words], check=True, capture_output=True, text=True)
    assert not {"torch", "transformers"} & set(process.stdout.split())
    rows = list(csv.DictReader((tmp_path / "out.csv").open()))
    assert [(x["item"], x["logits"], x["label"]) for x in rows] == [
        ("0", "[5.0, 3.0]", "'=sum"),
        ("2", "[0.0, 1.0]", "few"),
    ]


@pytest.mark.parametrize("name", ["rows.tsv", "rows.npy"])
def test_run_takes_numbers_from_a_table_or_an_array(tmp_path, name):
    x = np.arange(-100, 110).reshape(70, 3)
    np.save(tmp_path / "rows.npy", x)
    np.savetxt(tmp_path / "rows.tsv", x, delimiter="\t")
    out = tmp_path / "y.jsonl"
    assert run(row_result(tmp_path / "r"), "--data", tmp_path / name, "-o", out) == 0
    rows = list(map(json.loads, out.read_text().splitlines()))
    assert [(row["item"], row["y"], row["label"]) for row in rows] == [
        (n, y, 2) for n, y in enumerate((2 * x).tolist())
    ]


def test_rows_are_written_before_the_data_is_read_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(predicting, "_WINDOW", 8)
    session = nnexport.load(text_result(tmp_path))
    preparer = predicting.python_preparer(TEXTS * 40, None, session.predictor.own, session.report)
    ahead = [preparer.count - n for n, _ in enumerate(session.predictor.answers(preparer, {}))]
    assert len(ahead) == 200 and max(ahead[32:]) == 8


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_run_replaces_only_its_own_rows_and_only_whole(tmp_path, suffix, capfd):
    words = [row_result(tmp_path / "r"), "--data", data := tmp_path / "in.tsv", "-o"]
    data.write_text("1\t2\t3\n" * 50)
    out = tmp_path / f"out{suffix}"
    assert [run(*words, out) for _ in range(2)] == [0, 0]
    before = out.read_bytes()
    (other := tmp_path / f"mine{suffix}").write_text(mine := '{"item": 1}\n')
    assert run(*words, other) == 2 and other.read_text() == mine
    data.write_text("1\t2\t3\n" * 50 + "1\t2\tx\n")
    assert run(*words, out) == 2 and "line 51" in capfd.readouterr().err and out.read_bytes() == before
    assert len(list(tmp_path.iterdir())) == 4


def test_the_manuals_server_answers(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/deploying.md").read_text("utf-8")
    text_result(tmp_path / "model.nnexport")
    monkeypatch.chdir(tmp_path)
    exec(re.search("```python\n(import flask.*?)```", page, re.DOTALL)[1], names := {"__name__": "serve"})
    client = names["app"].test_client()
    answers = client.post("/predict", json=["b c c", ["a", "a"]]).json
    assert [(x["label"], x["logits"]) for x in answers] == [("=sum", [5, 3]), ("few", [0, 2])]
    assert [client.post("/predict", json=x).status_code for x in ({"a": 1}, [3], [{}], [[]], 7)] == [400] * 5
    nested = [{"y": np.array([1, np.nan]), "entities": [{"word": "NaN", "score": np.float32("inf")}]}]
    monkeypatch.setattr(names["session"], "predict", lambda _: nested)
    assert client.post("/predict", json=["a"]).json == [
        {"y": [1, None], "entities": [{"word": "NaN", "score": None}]}
    ]


def test_a_failed_result_loads_with_a_warning(tmp_path):
    with pytest.warns(nnexport.DriftWarning, match=r"failed its checks\. It drifts\."):
        nnexport.load(make_result(tmp_path, ok=False, problems=["It drifts."]))


def test_a_result_of_the_release_predicts():
    stored = Path(__file__).parents[1] / "stored/format1_labels"
    session, example = nnexport.load(stored / "result"), np.load(stored / "example.npz")
    answers = session.predict(example[session.inputs[0].name])
    assert [x["label"] for x in answers] == example["y"].argmax(1).tolist()
