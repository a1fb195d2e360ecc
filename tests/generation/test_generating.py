"""`session.generate` and `nnexport generate`, on one small decoder with a tokenizer."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import nnexport
from nnexport import cli
from nnexport.runtimes.decoder import Decoding
from nnexport.runtimes.decoding.continuation import Continuation
from nnexport.runtimes.decoding.options import make_options
from tests import jobs
from tests.generation import decoders
from tests.generation.decoders import VOCABULARY, greedy

WORDS = [f"w{n}" for n in range(VOCABULARY)]


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return decoders.DECODERS["rotary halves, grouped queries"]().eval()


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    tokenizers = pytest.importorskip("tokenizers")
    place = tmp_path_factory.mktemp("decoder")
    path = jobs.optimize(model, decoders.samples(), place, generate=True, precision="fp32").path
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: n for n, x in enumerate(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(path / "tokenizer.json"))
    return path


@pytest.fixture(scope="module")
def session(folder):
    return nnexport.load(folder, threads=1)


def text(ids):
    return "".join(f" {WORDS[n]}" for n in ids)


def test_rows_with_padding_on_either_side_decode_as_they_do_alone(model, session):
    ids, mask = (
        np.array([[5, 6, 7, 8], [0, 0, 9, 4], [7, 0, 0, 0]]),
        [[1, 1, 1, 1], [0, 0, 1, 1], [1, 0, 0, 0]],
    )
    new = session.generate(input_ids=ids, attention_mask=mask, max_new_tokens=70)
    assert new.tolist() == [greedy(model, prompt, 70) for prompt in ([5, 6, 7, 8], [9, 4], [7])]


def test_a_row_ends_with_its_stop_token(model, session):
    rows = [greedy(model, [n], 30) for n in (5, 9)]
    stop = {rows[0][2], rows[1][6]}
    ends = [next(n for n, x in enumerate(row) if x in stop) + 1 for row in rows]
    new = session.generate(input_ids=[[5], [9]], max_new_tokens=30, stop=stop)
    assert ends[0] != ends[1]
    assert new.tolist() == [
        row[:n] + [row[n - 1]] * (max(ends) - n) for row, n in zip(rows, ends, strict=True)
    ]
    assert session.generate(input_ids=[[5], [9]], max_new_tokens=0).shape == (2, 0)


def test_text_comes_in_pieces_that_make_up_the_answer(model, session):
    pieces = []
    answer = session.generate("w5 w6", max_new_tokens=6, on_text=pieces.append)
    assert answer == "".join(pieces) == text(greedy(model, [5, 6], 6)) and len(pieces) == 6
    assert session.generate(["w5 w6", "w9"], max_new_tokens=6) == [answer, text(greedy(model, [9], 6))]


def test_a_seed_repeats_the_draws(session):
    def draw(**options):
        return session.generate(input_ids=[[5]], max_new_tokens=20, **options).tolist()

    assert draw(temperature=1, seed=1) == draw(temperature=1, seed=1) != draw(temperature=1, seed=2)
    assert draw(temperature=5, top_k=1) == draw(temperature=5, top_p=1e-6) == draw(temperature=1e-9) == draw()


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1, "top_k": 3}, [0, 4, 2, 3]),
        ({"temperature": 1, "top_p": 0.65}, [0, 4, 0, 3]),
        ({"temperature": 1, "min_p": 0.4}, [0, 4, 2, 3]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(options, weights):
    row = Continuation([0], make_options({}, options), None, random=np.random.default_rng(0))
    drawn = [row.extend(np.log(np.float32([0.1, 0.4, 0.2, 0.3]))) for _ in range(3000)]
    shares = np.bincount(drawn, minlength=4) / 3000
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.03)
    assert (shares == 0).tolist() == [weight == 0 for weight in weights]


@pytest.mark.parametrize("options", [{}, {"temperature": 0.02, "seed": 0}, {"repetition_penalty": 1.02}])
def test_guessed_tokens_save_passes_and_change_no_token(model, session, options, monkeypatch):
    fed, feed = [], Decoding.feed
    monkeypatch.setattr(Decoding, "feed", lambda *a, **k: fed.append(a[1].shape[1]) or feed(*a, **k))
    given = {"input_ids": [[5, 6, *greedy(model, [5, 6], 60)]], "max_new_tokens": 120, **options}
    plain = session.generate(**given, prompt_lookup_num_tokens=0)
    assert len(fed) == 120
    fed.clear()
    assert session.generate(**given).tolist() == plain.tolist()
    assert len(fed) < 120 < sum(fed[1:])  # some guesses were right, and some were taken back


def test_no_token_is_guessed_that_costs_more_than_it_can_spare(model, session, monkeypatch):
    fed, feed = [], Decoding.feed
    monkeypatch.setattr(Decoding, "feed", lambda *a, **k: fed.append(a[1].shape[1]) or feed(*a, **k))
    monkeypatch.setattr(session.report.generation, "guess_cost", 1.01)
    session.generate(input_ids=[[5, 6, *greedy(model, [5, 6], 60)]], max_new_tokens=120)
    assert fed[1:] == [1] * 119


def test_guessing_stops_while_guesses_fail(session, monkeypatch):
    fed, feed = [], Decoding.feed
    monkeypatch.setattr(Decoding, "feed", lambda *a, **k: fed.append(a[1].shape[1]) or feed(*a, **k))
    pairs = np.random.default_rng(0).integers(VOCABULARY, size=(1, 2000))  # most endings stand in it
    session.generate(input_ids=pairs, max_new_tokens=200, temperature=100, seed=0)
    assert len(fed) > 190 and sum(count > 1 for count in fed[1:]) < 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": ""}, "prompt is empty"),
        ({"prompt": [5, 6]}, "Give token ids by name"),
        ({"prompt": "w1", "input_ids": [[1]]}, "not both"),
        ({}, "'input_ids' is missing"),
        ({"input_ids": np.zeros((1, 0), int)}, "prompt is empty"),
        ({"input_ids": [[1, 2]], "attention_mask": [[0, 0]]}, "prompt is empty"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, "shape of input_ids"),
        ({"input_ids": [1, 2]}, "add the batch axis"),
        ({"input_ids": [[1.5]]}, "whole numbers"),
        ({"input_ids": [[-1]]}, "ids are 0 to 60"),
        ({"input_ids": [[1] * 4097]}, "4,097 tokens, and the model's context is 4,096"),
        ({"input_ids": [[1] * 4090], "max_new_tokens": 8}, "room for 7 new ones"),
        ({"input_ids": [[1]], "temprature": 1}, "no input 'temprature'"),
        ({"input_ids": [[1]], "temperature": -1}, "temperature takes"),
        ({"input_ids": [[1]], "top_p": 1.5}, "top_p takes"),
        ({"input_ids": [[1]], "max_new_tokens": 2.5}, "max_new_tokens takes"),
        ({"input_ids": [[1]], "stop": "."}, "stop takes token ids"),
        ({"input_ids": [[1]], "penalty_alpha": 0.6}, "sets penalty_alpha, which nnexport cannot apply"),
        ({"input_ids": [[1]], "num_beams": 2, "temperature": 1}, "cannot sample"),
        ({"input_ids": [[1]], "language": "fr"}, "for a speech model"),
        ({"messages": [{"role": "user", "content": "w1"}]}, "takes no chat"),
        ({"messages": "w1"}, "either a prompt or messages"),
    ],
)
def test_a_wrong_request_is_explained(session, arguments, message):
    with pytest.raises(nnexport.InputError, match=message):
        session.generate(**arguments)


def test_a_result_without_a_cache_or_a_tokenizer_says_so(folder, tmp_path):
    with pytest.raises(nnexport.InputError, match="with generate=True"):
        nnexport.load("tests/stored/format1/result").generate("a")
    shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer.json"))
    with pytest.raises(nnexport.InputError, match="takes no text"):
        nnexport.load(tmp_path / "bare").generate("a")


def test_the_command_prints_the_text_without_torch(model, folder):
    code = "import sys; sys.modules['torch'] = None; from nnexport.cli import main; main()"
    command = [sys.executable, "-c", code, "generate", folder, "--prompt", "w5 w6", "--max-new-tokens", "4"]
    command += ["--threads", "1"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed == text(greedy(model, [5, 6], 4)) + "\n"


def test_run_writes_each_prompts_text(model, folder, tmp_path):
    (data := tmp_path / "prompts.txt").write_text("w5 w6\nw9\n")
    out = tmp_path / "out.jsonl"
    with pytest.raises(SystemExit, match="0"):
        cli.main(["run", str(folder), "--data", str(data), "-o", str(out), "--max-new-tokens", "3"])
    assert list(map(json.loads, out.read_text().splitlines())) == [
        {"item": n, "text": text(greedy(model, ids, 3))} for n, ids in enumerate([[5, 6], [9]])
    ]


def test_the_command_prints_json(model, folder, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(
            ["generate", str(folder), "--prompt", "w9", "--max-new-tokens", "3", "--threads", "1", "--json"]
        )
    assert json.loads(capsys.readouterr().out) == {"text": text(greedy(model, [9], 3))}


def test_bench_points_to_generate(folder, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["bench", str(folder)])
    assert "nnexport generate" in capsys.readouterr().err


def test_drift_notices_a_changed_model_and_names_the_layer(model, folder):
    changed = decoders.DECODERS["rotary halves, grouped queries"]()
    changed.load_state_dict(model.state_dict())
    changed.layers[1].v.weight.data.neg_()
    assert nnexport.assert_within_budget(model, folder, decoders.samples(), threads=1).outputs[0].error < 1e-5
    with pytest.raises(AssertionError, match=r"Most local error: layers\.1\.norm1 \+ v"):
        nnexport.assert_within_budget(changed, folder, decoders.samples(), threads=1)


def test_onnxruntime_genai_generates_the_same_tokens(model, folder):
    genai = pytest.importorskip("onnxruntime_genai")
    loaded = genai.Model(str(folder))
    options = genai.GeneratorParams(loaded)
    options.set_search_options(max_length=43)
    generator = genai.Generator(loaded, options)
    generator.append_tokens([5, 6, 7])
    while not generator.is_done():
        generator.generate_next_token()
    expected = greedy(model, [5, 6, 7], 40)
    expected = expected[: [*expected, VOCABULARY - 1].index(VOCABULARY - 1)]  # its stop token
    assert len(expected) > 8 and generator.get_sequence(0).tolist()[3:] == expected
