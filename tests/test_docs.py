"""The manual's `sh` and `python` blocks run as written, and its links lead somewhere."""

import json
import re
import shlex
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image

from nnexport import cli, models, passes
from tests.generation.decoders import TWO_PARTS, pretrained
from tests.hub_models import bert, sentences
from tests.runtimes.results import onnx_model

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
QUICK = {"README.md", "usage.md", "architecture.md"}
NET = "from nnexport import models\n\ndef Net():\n    return models.CNN(3, [8], 4)\n"


def examples(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """The files that the examples name."""
    monkeypatch.chdir(tmp_path)
    model = models.CNN(3, [8], 4)
    torch.save(model, "model.pt")
    torch.save({"model": models.CNN(3, [8], 4).state_dict(), "ema": model.state_dict()}, "last.ckpt")
    Path("net.py").write_text(NET)
    np.savez("samples.npz", x=torch.randn(32, 3, 32, 32).numpy())
    other = "(float[N, 3, 32, 32] image) => (float[N, 3, 1, 1] y) { y = GlobalAveragePool(image) }"
    Path("other.onnx").write_bytes(onnx_model(other).SerializeToString())
    hub_stand_ins()
    torch.save(torch.nn.Sequential(torch.nn.Conv1d(1, 8, 9)), "keywords.pt")
    Path("prep.py").write_text("def features(waveform):\n    return waveform[None]\n")
    random, texts = np.random.default_rng(0), sentences(64)
    for name in ("texts.txt", "text.txt"):
        Path(name).write_text("\n".join(texts))
    Path("reviews.csv").write_text("text,label\n" + "".join(f"{x},{len(x) % 2}\n" for x in texts))
    for name in ("clips", "photos/cat", "photos/dog"):
        Path(name).mkdir(parents=True)
    for n in range(24):
        soundfile.write(f"clips/{n}.wav", random.uniform(-1, 1, 200), 8000)
        picture = Image.fromarray(random.integers(256, size=(3, 3, 3), dtype=np.uint8)).resize((40, 40))
        picture.save(f"photos/{'cat' if n % 2 else 'dog'}/{n}.png")


def hub_stand_ins():
    """A folder of the same name is found before the hub is asked."""
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16], depths=[1], id2label={0: "cat", 1: "dog"}
    )
    transformers.ResNetForImageClassification(config).save_pretrained("microsoft/resnet-50")
    settings = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}}
    Path("microsoft/resnet-50/preprocessor_config.json").write_text(json.dumps(settings))
    bert(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        transformers.BertForSequenceClassification,
    )
    bert(encoder := Path("sentence-transformers/all-MiniLM-L6-v2"), transformers.BertModel)
    bert(name := "HuggingFaceTB/SmolLM2-135M-Instruct", transformers.BertModel)  # for its tokenizer
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=45, max_position_embeddings=64, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(name)
    Path(name, "chat_template.jinja").write_text("{{ messages[0].content }}")
    bert(name := "openai/whisper-tiny", transformers.BertModel)
    sizes = {"max_source_positions": 50, "vocab_size": 45, "begin_suppress_tokens": None}
    pretrained("whisper", **TWO_PARTS["whisper"] | sizes).save_pretrained(name)
    transformers.WhisperFeatureExtractor(8, chunk_length=1).save_pretrained(name)
    stack = [{"type": f"sentence_transformers.models.{x}", "path": x} for x in ("Transformer", "Pooling")]
    (encoder / "modules.json").write_text(json.dumps(stack))
    (encoder / "Pooling").mkdir()
    (encoder / "Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in PAGES
        if examples(PAGES[name])
    ],
)
def test_the_examples_run(name, readers_folder):
    names = {"__name__": "example"}
    for language, code in examples(PAGES[name]):
        if language == "python":
            exec(code, names)
            continue
        for line in code.splitlines():
            program, *arguments = shlex.split(line, comments=True)
            with pytest.raises(SystemExit) as exit:
                cli.main(arguments)
            assert (program, exit.value.code) == ("nnexport", 0), line


@pytest.mark.parametrize("name", PAGES)
def test_any_other_block_says_what_runs_it_or_that_nothing_has(name):
    paragraphs = PAGES[name].read_text("utf-8").split("\n\n")
    for before, block in pairwise(paragraphs):
        if re.match(r"```(?!sh\n|python\n|text\n)", block):
            assert re.search(r"never run|`\.ci/", before), block


@pytest.mark.parametrize("name", PAGES)
def test_the_links_lead_somewhere(name):
    page = PAGES[name]
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", title).replace(" ", "-").lower() for title in titles}
    assert name == "README.md" or f"(docs/{name})" in PAGES["README.md"].read_text("utf-8")


def test_every_step_that_can_be_skipped_is_described():
    usage = PAGES["usage.md"].read_text("utf-8")
    assert [name for name in passes.NAMES if f"`{name}`" not in usage] == []
