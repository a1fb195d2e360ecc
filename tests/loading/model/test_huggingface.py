"""Hugging Face folders and names. Nothing here reaches the hub."""

import json
import sys

import pytest
import torch

from nnexport.errors import InputError
from nnexport.loading.model import huggingface, load_model
from nnexport.loading.model.hub import could_be_hub_name
from tests.jobs import optimize
from tests.loading.files import PAYLOADS, write_zeros_over

transformers = pytest.importorskip("transformers")


@pytest.fixture
def saved(tmp_path):
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=11, n_positions=8)
    model = transformers.GPT2LMHeadModel(config).eval().half()
    model.save_pretrained(tmp_path / "tiny")
    return model.float(), tmp_path / "tiny"


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_folder_gives_the_same_result_as_the_model(saved):
    model, folder = saved
    configure(folder, attn_implementation="someone/kernel", _attn_implementation="someone/kernel")
    ids = torch.arange(6).reshape(2, 3)
    for source in (load_model(folder), load_model(model)):
        result = source.module(input_ids=ids)
        assert list(result) == ["logits"]
        torch.testing.assert_close(result.logits, model(ids).logits)
        assert source.module.lm_head.weight is source.module.transformer.wte.weight
        assert [spec.name for spec in source.hints] == ["input_ids", "attention_mask"]
    assert model.config.use_cache


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_weights_that_are_written_over_later_stay_as_they_were_read(saved, name):
    model, folder = saved
    model.save_pretrained(folder)  # in float32, so that no conversion copies them
    if name.endswith(".bin"):
        (folder / "model.safetensors").unlink()
        torch.save(model.state_dict(), folder / name)
    module = load_model(folder).module
    write_zeros_over(folder / name)
    torch.testing.assert_close(module.state_dict(), model.state_dict())


@pytest.mark.parametrize("kind", PAYLOADS)
def test_a_pickle_in_the_folder_runs_nothing(saved, kind):
    folder = saved[1]
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(PAYLOADS[kind](folder / "ran"))
    with pytest.raises(InputError, match="Cannot load"):
        load_model(folder)
    assert not (folder / "ran").exists()


def test_an_image_models_hint():
    config = transformers.ViTConfig(
        hidden_size=4, num_hidden_layers=0, num_attention_heads=1, image_size=32, num_channels=1
    )
    assert list(map(str, load_model(transformers.ViTModel(config)).hints)) == ["pixel_values=batch,1,32,32"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 12}, "no fitting weights for .*wte.weight"),
        ({"architectures": ["Own"], "auto_map": {"AutoModel": "own.Own"}}, "own code is never run"),
        ({"quantization_config": {"bits": 4}}, "already quantized"),
    ],
)
def test_a_folder_that_cannot_be_used(saved, changes, message):
    configure(saved[1], **changes)
    with pytest.raises(InputError, match=message):
        load_model(saved[1])


def test_a_missing_head_is_refused(saved, tmp_path):
    configure(saved[1], architectures=["GPT2ForSequenceClassification"], pad_token_id=0)
    with pytest.raises(InputError, match=r"no fitting weights for score\.weight, which the model reads"):
        optimize(saved[1], torch.randint(11, (8, 4)), tmp_path)


def test_a_folder_with_only_an_export_is_named_as_one(saved):
    (saved[1] / "model.safetensors").unlink()
    with pytest.raises(InputError, match="files are complete"):
        load_model(saved[1])
    (saved[1] / "onnx").mkdir()
    (saved[1] / "onnx/model.onnx").touch()
    with pytest.raises(InputError, match="holds only ONNX files"):
        load_model(saved[1])


def test_a_tokenizer_that_exists_only_in_python_is_named_as_one(saved, tmp_path):
    transformers.ByT5Tokenizer().save_pretrained(saved[1])
    (tmp_path / "texts.txt").write_text("one text\nand another\n")
    with pytest.raises(InputError, match=r"^The model's ByT5Tokenizer exists only as Python .*preprocess="):
        optimize(saved[1], tmp_path / "texts.txt", tmp_path)


def test_without_transformers(saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match="pip install"):
        load_model(saved[1])


@pytest.mark.parametrize(
    "name",
    [
        "model.pt",
        "out/m.safetensors",
        "runs/best",
        "./m",
        "a/b/c",
        "resnet18",
        "m.pt2",
        "m@v2.pt",
        "m.pt@v2",
        "runs/best@3",
        "runs@main",
        "m@",
    ],
)
def test_a_mistyped_path_is_not_looked_up(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface, "load_pretrained", lambda _: pytest.fail("looked up"))
    (tmp_path / "runs").mkdir()
    (tmp_path / "resnet18.pt").touch()
    with pytest.raises(InputError, match="There is no file"):
        load_model(name)


@pytest.mark.parametrize(
    "name",
    [
        "distilgpt2",
        "microsoft/resnet-50",
        "Qwen/Qwen2.5-0.5B",
        "a/mobilenet_1.0_224",
        "a/b@v1.0",
        "b@refs/pr/1",
    ],
)
def test_hub_names_are_recognized(name):
    assert could_be_hub_name(name)
