"""NAME@REVISION, and what a result records of its origin. The hub is offline, with a cache made here."""

import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import nnexport
from nnexport import cli
from nnexport.errors import InputError
from nnexport.jobs.remeasure import drift
from nnexport.loading.companions import Companions
from nnexport.loading.fingerprints import origin_of, weights_fingerprint
from nnexport.loading.model import load_model
from nnexport.results.folder import read_report
from tests.hub_models import bert, sentences
from tests.jobs import ALL_INT8, mlp, optimize

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Gives the folder of a commit, and points a branch or a tag at it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def commit(name, sha, ref):
        root = tmp_path / "cache" / f"models--{name.replace('/', '--')}"
        (root / "refs").mkdir(parents=True, exist_ok=True)
        (root / "refs" / ref).write_text(sha)
        (root / "snapshots" / sha).mkdir(parents=True, exist_ok=True)
        return root / "snapshots" / sha

    return commit


def sentence_model(folder, longest, pooling):
    bert(folder, transformers.BertModel, longest)
    stack = [{"type": f"sentence_transformers.models.{x}", "path": x} for x in ("Transformer", "Pooling")]
    (folder / "modules.json").write_text(json.dumps(stack))
    (folder / "Pooling").mkdir()
    (folder / "Pooling/config.json").write_text(json.dumps({"pooling_mode": pooling}))


def picture_model(folder, size):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.ResNetModel(config).save_pretrained(folder)
    settings = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": size}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))


def loaded(name, place):
    """Its weights' hash, and the contents of the files that would go into its result."""
    source = load_model(name)
    folder = Companions(source, place).folder()
    files = {str(x.relative_to(folder)): json.loads(x.read_text()) for x in folder.rglob("*.json")}
    files.get("tokenizer_config.json", {}).pop("is_local", None)
    shutil.rmtree(folder)
    assert not [note for note in source.notes if "Left out" in note]
    return weights_fingerprint(source.module), files


@pytest.mark.parametrize(
    ("make", "old", "new", "differing"),
    [
        (sentence_model, (10, "mean"), (20, "cls"), {"tokenizer_config.json", "1_Pooling/config.json"}),
        (picture_model, (32,), (40,), {"preprocessor_config.json"}),
    ],
)
def test_every_file_comes_from_the_revision(publish, tmp_path, make, old, new, differing):
    make(first := publish("me/net", OLD, "v1.0"), *old)
    make(second := publish("me/net", NEW, "main"), *new)
    before, after = (loaded(folder, tmp_path / "files") for folder in (first, second))
    assert before[0] != after[0] and all(before[1][name] != after[1][name] for name in differing)
    for name, expected in {"me/net@v1.0": before, f"me/net@{OLD}": before, "me/net": after}.items():
        assert loaded(name, tmp_path / "files") == expected
    assert load_model("me/net@v1.0").name == "net"


def test_a_timm_model_at_a_revision(publish):
    timm = pytest.importorskip("timm")
    for sha, ref, classes in ((OLD, "v1", 3), (NEW, "main", 5)):
        folder = publish("timm/net", sha, ref)
        settings = {"architecture": "test_resnet", "num_classes": classes, "pretrained_cfg": {}}
        (folder / "config.json").write_text(json.dumps(settings))
        model = timm.create_model("test_resnet", num_classes=classes)
        save_file(model.state_dict(), folder / "model.safetensors")
    sources = [load_model(name) for name in ("timm/net@v1", "timm/net")]
    assert [(x.repository.commit, x.module.num_classes) for x in sources] == [(OLD, 3), (NEW, 5)]


def test_the_command_and_drift_keep_to_the_revision_when_the_branch_moves_on(publish, tmp_path):
    bert(publish("me/net", OLD, "main"), transformers.BertForSequenceClassification)
    (tmp_path / "texts.txt").write_text("\n".join(sentences(12)))
    report = nnexport.optimize("me/net", data="texts.txt", precision="fp32", threads=1).report
    assert (report.origin.hub_name, report.origin.revision) == ("me/net", OLD)
    bert(publish("me/net", NEW, "main"), transformers.BertForSequenceClassification)

    with pytest.raises(SystemExit, match="0"):
        cli.main(report.command[1:])
    again = read_report("net.nnexport")
    assert (again.origin, again.files, again.command) == (report.origin, report.files, report.command)

    same = drift("me/net", "net.nnexport", data="texts.txt", threads=1)
    assert same.ok and not same.warnings and OLD in same.notes[0]
    newest = drift("me/net@main", "net.nnexport", data="texts.txt", threads=1)
    assert not newest.ok and "weights have changed" in newest.warnings[-1]


def test_an_unknown_revision_is_named(publish):
    picture_model(publish("me/net", NEW, "main"), 32)
    with pytest.raises(InputError, match=r"me/net@v2 is not a file, .* that name and revision"):
        load_model("me/net@v2")


def test_a_file_or_folder_with_an_at_sign_is_no_revision(publish, tmp_path):
    torch.save(mlp(2, 2), "net@best")
    picture_model(tmp_path / "me/net@v1", 32)
    picture_model(publish("me/net", OLD, "v1"), 32)
    assert load_model("net@best").repository is None
    assert load_model("me/net@v1").repository.is_folder
    with pytest.raises(InputError, match="only a hub model has revisions"):
        load_model(f"me/net@v1@{OLD}")


def test_a_weight_that_the_checkpoint_lacks_does_not_change_the_hash(tmp_path):
    bert(tmp_path / "net", transformers.BertModel)
    weights = load_file(file := tmp_path / "net/model.safetensors")
    save_file({key: x.clone() for key, x in weights.items() if "pooler" not in key}, file)
    origins = []
    for place in "ab":
        source = load_model(tmp_path / "net")
        origins.append(origin_of(source, Companions(source, tmp_path / place).samples(None, (), None)))
    assert origins[0] == origins[1] and origins[0].revision is None


def test_drift_knows_the_samples_and_the_weights_again(tmp_path):
    model, data = mlp(16, 16, 16), torch.randn(64, 16)
    folder = optimize(model, data, tmp_path, skip=ALL_INT8).path
    same = drift(model, folder, data=data, threads=1)
    assert "these very samples" in " ".join(same.notes) and not same.warnings
    model[0].bias.data[0] += 1e-4
    other = drift(model, folder, data=torch.randn(64, 16), threads=1)
    assert "these very samples" not in " ".join(other.notes)
    assert other.ok and "not those that the result was made from" in other.warnings[0]
