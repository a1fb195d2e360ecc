"""From a model and raw files to a result that can be served. The models are tiny, and made here."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import safetensors.torch
import soundfile
import torch
import transformers
from PIL import Image
from torch import nn

import nnexport
from nnexport import cli
from nnexport.export.needs import runtime_needs
from nnexport.runtimes import session as sessions
from tests.hub_models import WORDS, bert, sentences
from tests.jobs import ALL_INT8, error, mlp, op_types, optimize, run_plain


def command(*words):
    with pytest.raises(SystemExit) as stop:
        cli.main([str(word) for word in words])
    return stop.value.code


def test_a_classifier_from_a_table(tmp_path):
    names = {0: "NEGATIVE", 1: "POSITIVE"}
    model = bert(tmp_path / "bert", transformers.BertForSequenceClassification, id2label=names)
    texts, labels = [*sentences(95), " ".join(WORDS)], np.arange(96) % 2
    table = tmp_path / "reviews.csv"
    table.write_text(
        "Text,Label\n" + "".join(f"{x},{names[y].lower()}\n" for x, y in zip(texts, labels, strict=True))
    )
    result = optimize(tmp_path / "bert", table, tmp_path, max_loss=5, min_runtime="1.20")
    report = result.report
    assert report.ok and report.task.samples == report.data.held_out and report.needs.onnxruntime == "1.18"
    assert "1 of 96 texts were longer than the model's 24 tokens" in " ".join(report.warnings)
    assert (result.path / "labels.txt").read_text() == "NEGATIVE\nPOSITIVE\n"

    tokenizer = transformers.AutoTokenizer.from_pretrained(result.path)
    encoded = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    reference, (actual,) = model(**encoded).logits.detach().numpy(), run_plain(result, **encoded)
    again = nnexport.assert_within_budget(tmp_path / "bert", result.path, table, threads=1).task
    assert [again.reference, again.result] == pytest.approx(
        [100 * (y.argmax(1) == labels).mean() for y in (reference, actual)]
    )

    code = (
        "import sys; from nnexport.cli import main\ntry: main()\nfinally: assert 'torch' not in sys.modules"
    )
    arguments = ["run", result.path, "--data", table, "-o", tmp_path / "out.npz"]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)
    assert error(actual, np.load(tmp_path / "out.npz")["logits"]) < 0.02


def test_a_sentence_embedding_is_the_whole_stack(tmp_path):
    folder = tmp_path / "encoder"
    model, dense = bert(folder, transformers.BertModel), nn.Linear(64, 16)
    files = {
        "modules.json": [
            {"type": f"sentence_transformers.models.{x}", "path": x}
            for x in ("Transformer", "Pooling", "Dense", "Normalize")
        ],
        "Pooling/config.json": {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True},
        "Dense/config.json": {"in_features": 64, "out_features": 16, "activation_function": "torch.nn.Tanh"},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    safetensors.torch.save_file(dense.state_dict(prefix="linear."), folder / "Dense/model.safetensors")
    (tmp_path / "lines.txt").write_text("\n".join(sentences(40)))
    result = optimize(folder, tmp_path / "lines.txt", tmp_path, precision="fp32")
    assert [y.name for y in result.report.outputs] == [
        "last_hidden_state",
        "pooler_output",
        "sentence_embedding",
    ]
    assert "encoder.layer.0.output.dense" in [layer.name for layer in result.report.layers]

    encoded = transformers.AutoTokenizer.from_pretrained(folder)(
        sentences(5, 1), padding=True, return_tensors="pt"
    )
    tokens, lengths = model(**encoded).last_hidden_state, encoded["attention_mask"].sum(1)
    pooled = torch.stack([torch.cat([x[0], x[:n].mean(0)]) for x, n in zip(tokens, lengths, strict=True)])
    expected = nn.functional.normalize(dense(pooled).tanh())
    assert error(expected, run_plain(result, **encoded)[2]) < 1e-4
    assert error(expected, result.module(**encoded).sentence_embedding.detach().numpy()) < 1e-4


def test_pictures_go_through_the_models_processor(tmp_path):
    sizes = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "id2label": {0: "cat", 1: "dog"}}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes)).eval()
    processor = transformers.ViTImageProcessorPil(size={"height": 16, "width": 16})
    model.save_pretrained(tmp_path / "net"), processor.save_pretrained(tmp_path / "net")
    pictures = [Image.fromarray(x) for x in torch.randint(255, (12, 20, 30, 3), dtype=torch.uint8).numpy()]
    for n, picture in enumerate(pictures):
        (place := tmp_path / "photos" / ("Cat" if n < 9 else "Dog")).mkdir(parents=True, exist_ok=True)
        picture.save(place / f"{n}.png")
    result = optimize(tmp_path / "net", tmp_path / "photos", tmp_path, precision="fp32")
    expected = model(**processor(pictures, return_tensors="pt")).logits.detach().numpy()
    assert result.report.task.reference == pytest.approx(
        100 * (expected.argmax(1) == (np.arange(12) >= 9)).mean()
    )
    assert command("run", result.path, "--data", tmp_path / "photos", "-o", tmp_path / "out.npz") == 0
    assert error(expected, np.load(tmp_path / "out.npz")["logits"]) < 1e-4


def test_recordings_go_through_the_users_function(tmp_path, capsys):
    (tmp_path / "prep.py").write_text(
        "def features(waveform):\n    return abs(waveform[:320].reshape(20, 16))\n"
    )
    for n in range(16):
        (place := tmp_path / "clips" / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        soundfile.write(place / f"{n}.wav", torch.rand(400).numpy() - 0.5, 8000)
    model, flag = (
        nn.Sequential(nn.Linear(16, 4), nn.Flatten(), nn.Linear(80, 2)),
        f"{tmp_path}/prep.py:features",
    )
    result = optimize(model, tmp_path / "clips", tmp_path, preprocess=flag, precision="fp32")
    assert result.report.data.total == result.report.task.samples == 16
    assert (result.path / "labels.txt").read_text() == "a\nb\n"

    soundfile.write(tmp_path / "one.wav", np.full(1600, 0.25), 16000)
    run = ["run", result.path, "--data", tmp_path / "one.wav", "-o", tmp_path / "out.npz"]
    assert command(*run) == 2 and "Name it again with --preprocess" in capsys.readouterr().err
    assert command(*run, "--preprocess", flag) == 0
    assert error(model(torch.full((1, 20, 16), 0.25)), np.load(tmp_path / "out.npz")["output"]) < 0.05
    assert optimize(model, torch.rand(4, 20, 16), tmp_path, precision="fp32").report.files.keys() == {
        "model.onnx"
    }


def test_an_output_that_is_not_wanted_is_neither_computed_nor_judged(tmp_path):
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.main, self.side = nn.Linear(8, 4), nn.Linear(8, 4)

        def forward(self, x):
            return self.side(x).sin(), self.main(x)

    model, x = Heads(), torch.randn(20, 8)
    with pytest.raises(nnexport.InputError, match="It returns output_0, output_1"):
        optimize(model, x, tmp_path, output="logits")
    result = optimize(model, x, tmp_path, output="output_1", precision="fp32")
    assert [y.name for y in result.report.outputs] == ["output_1"] and "Sin" not in op_types(result)
    assert error(model(x)[1], *run_plain(result, x=x)) < 1e-5
    assert nnexport.assert_within_budget(model, result.path, x, threads=1).ok


def test_the_search_holds_max_loss(tmp_path):
    model, x = mlp(32, 64, 64, 64, 10), torch.randn(1200, 32)
    for layer in model[::2]:
        nn.init.normal_(layer.weight, std=0.4)
    data, loose = {"input": x, "labels": model(x).argmax(1)}, {"max_drift": 1, "max_kl": "off"}
    with pytest.warns(nnexport.DriftWarning, match="`max_loss=` is 2"):
        optimize(model, data, tmp_path, max_loss=2, skip=ALL_INT8, **loose)
    report = optimize(model, data, tmp_path, max_loss=2, **loose).report
    assert report.ok and report.task.reference == 100 and report.task.result >= 98


def test_needs_follows_the_kernels_and_load_explains_an_old_runtime(tmp_path, monkeypatch):
    class Bytes(nn.Module):
        def forward(self, x):
            return x + x

    with pytest.warns(
        nnexport.DriftWarning, match=r"1\.21 for its Add on uint8, and `min_runtime=` is 1\.20"
    ):
        result = optimize(
            Bytes(), torch.randint(9, (8, 4), dtype=torch.uint8), tmp_path, min_runtime="1.20.1"
        )
    assert runtime_needs(result.path / "model.onnx", "1.21") == (result.report.needs, [])
    model = onnx.load(result.path / "model.onnx")
    model.ir_version = 99  # so that this runtime refuses it, as an old one would
    onnx.save(model, result.path / "model.onnx")
    monkeypatch.setattr(sessions, "VERSION", (1, 19))
    with pytest.raises(nnexport.InputError, match=r"needs ONNX Runtime 1\.21 or later.*min_runtime=.1\.19"):
        nnexport.load(result.path)


@pytest.mark.parametrize("version", ["1.17", "new", 1.2, ""])
def test_min_runtime_takes_a_version(version):
    with pytest.raises(nnexport.InputError, match=r"from 1\.18 on"):
        nnexport.optimize(nn.ReLU(), min_runtime=version)
