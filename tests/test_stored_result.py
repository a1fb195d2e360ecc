"""What users stored with format 1 opens whole. Never regenerate anything in `stored/`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import nnexport
from nnexport import cli
from nnexport.report.html import write_report

MODELS = {
    "format1": ("CNN", {"in_channels": 3, "channels": [8, 16], "num_classes": 4}),
    "format1_transformer": (
        "TransformerLM",
        {"vocab_size": 20, "d_model": 16, "nhead": 2, "num_layers": 1, "max_length": 32},
    ),
    "format1_tensorrt": ("MLP", {"in_features": 16, "hidden_sizes": [24], "out_features": 4}),
    "format1_labels": ("CNN", {"in_channels": 3, "channels": [16, 32], "num_classes": 4}),
    "format1_generate": (
        "TransformerLM",
        {"vocab_size": 20, "d_model": 32, "nhead": 2, "num_layers": 1, "max_length": 32},
    ),
    # Made by 0.2.0.
    "format1_no_labels": ("MLP", {"in_features": 16, "hidden_sizes": [64], "out_features": 5}),
    "format1_openvino": ("CNN", {"in_channels": 3, "channels": [8, 16], "num_classes": 4}),
    "format1_generate_answers": (
        "TransformerLM",
        {"vocab_size": 20, "d_model": 32, "nhead": 2, "num_layers": 1, "max_length": 32},
    ),
}
STORED = Path(__file__).with_name("stored")
DECODERS = ["format1_generate", "format1_generate_answers"]

pytestmark = pytest.mark.filterwarnings("ignore:.*runs on the CPU")


@pytest.fixture(params=MODELS)
def stored(request):
    return STORED / request.param


def example(stored):
    arrays = np.load(stored / "example.npz")
    answers = ("y", "prompt", "continuation", "label", "score")
    return {name: x for name, x in arrays.items() if name not in answers}, arrays["y"]


def command(*arguments):
    with pytest.raises(SystemExit) as exit:
        cli.main([str(argument) for argument in arguments])
    return exit.value.code


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


def test_it_gives_the_same_outputs(stored):
    inputs, expected = example(stored)
    (y,) = nnexport.load(stored / "result")(*inputs.values()).values()
    assert y == pytest.approx(expected, abs=5e-3)


@pytest.mark.parametrize("stored", DECODERS, indirect=True)
def test_a_decoder_continues_its_prompts_as_it_did(stored):
    example = np.load(stored / "example.npz")
    new = nnexport.load(stored / "result").generate(input_ids=example["prompt"], max_new_tokens=8)
    assert new.tolist() == example["continuation"].tolist()


@pytest.mark.parametrize("stored", ["format1_no_labels", "format1_openvino"], indirect=True)
def test_a_classifier_gives_the_labels_and_scores_that_it_gave(stored):
    example = np.load(stored / "example.npz")
    answers = nnexport.load(stored / "result").predict([{"x": x} for x in example["x"]])
    assert [answer["label"] for answer in answers] == example["label"].tolist()
    assert [answer["score"] for answer in answers] == pytest.approx(example["score"], abs=2e-3)


def test_no_field_of_its_report_is_lost(stored, tmp_path):
    shutil.copytree(stored / "result", tmp_path, dirs_exist_ok=True)  # the report lists its files' digests
    write_report(tmp_path, nnexport.load(stored / "result").report)
    old, new = (json.loads((folder / "report.json").read_bytes()) for folder in (stored / "result", tmp_path))
    assert contains(new, old)


def test_its_layers_can_be_measured_against_its_checkpoint(stored):
    before = nnexport.load(stored / "result").report.layers
    name, args = MODELS[stored.name]
    code = {"code": f"nnexport.models:{name}", "args": args}
    after = nnexport.assert_within_budget(
        stored / "model.safetensors", stored / "result", example(stored)[0], **code
    ).layers
    assert [(a.label, a.status, a.precision) for a in after] == [
        (b.label, b.status, b.precision) for b in before
    ]
    for a, b in zip(after, before, strict=True):
        assert (
            a.error is None if b.error is None else (a.error > 0) == (b.error > 0) and a.error <= 3 * b.error
        )


@pytest.mark.parametrize("stored", [name for name in MODELS if name not in DECODERS], indirect=True)
def test_run_and_bench_open_it(stored, tmp_path, capfd):
    (inputs, expected), folder, data = example(stored), stored / "result", tmp_path / "x.npz"
    np.savez(data, **inputs)
    assert command("run", folder, "--data", data, "-o", tmp_path / "y.npz") == 0
    assert np.load(tmp_path / "y.npz")["output"] == pytest.approx(expected, abs=5e-3)

    capfd.readouterr()
    assert command("bench", folder, "--seconds", 0.01, "--json") == 0
    assert [timing["batch"] for timing in json.loads(capfd.readouterr().out)["timings"]] == [1, 8]


def test_drift_opens_it(stored, tmp_path, capfd):
    folder, data = stored / "result", tmp_path / "x.npz"
    np.savez(data, **example(stored)[0])
    name, args = MODELS[stored.name]
    code = ["--code", f"nnexport.models:{name}", "--args", json.dumps(args)]
    assert command("drift", stored / "model.safetensors", folder, "--data", data, *code, "--json") == 0
    assert 0 < json.loads(capfd.readouterr().out)["outputs"][0]["error"] < 0.1


def test_a_few_samples_near_the_limit_neither_fail_it_nor_say_ok(tmp_path, capfd):
    stored, (name, args) = STORED / "format1", MODELS["format1"]
    np.savez(data := tmp_path / "x.npz", **example(stored)[0])
    words = ["drift", stored / "model.safetensors", stored / "result", "--data", data]
    words += ["--code", f"nnexport.models:{name}", "--args", json.dumps(args)]
    assert command(*words) == 0 and capfd.readouterr().out.startswith("UNSURE")
    assert command(*words, "--max-drift", 0.09) == 1 and capfd.readouterr().out.startswith("FAILED")
