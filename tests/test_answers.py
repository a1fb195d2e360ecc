"""A raw item gets the same answer from a result as from the model's own library."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
import sentence_transformers
import soundfile
import tokenizers
import torch
import transformers
from PIL import Image
from sentence_transformers.sentence_transformer import modules

import nnexport
from nnexport.loading.companions import Companions
from nnexport.loading.model import load_model
from nnexport.loading.raw.preparing import find_preparer
from nnexport.loading.raw.processors import Processors
from tests.hub_models import WORDS, bert, sentences
from tests.jobs import mlp, optimize
from tests.support import mostly_slow

TEXTS = [*sentences(9, 1), "W3 w4", " ".join(WORDS)]  # the last is longer than the models take
PAIRS = list(zip(TEXTS, reversed(TEXTS), strict=True))
NAMES = {0: "one", 1: "two", 2: "three"}
RANDOM = np.random.default_rng(0)

pytestmark = pytest.mark.filterwarnings("ignore:.*were cut")


def loaded_and_deleted(result, **options):
    """All answers come from a session whose folder is gone."""
    session = nnexport.load(copy := shutil.copytree(result, result.with_name("copy")), **options)
    shutil.rmtree(copy)
    return session


def same_as_pipeline(task, folder, result, items, **options):
    expected = transformers.pipeline(task, folder)(items, **options)
    with mock.patch("nnexport.pipelines.load", loaded_and_deleted):
        assert nnexport.pipeline(result)(items, **options) == approximately(expected)
    return expected


def approximately(value):
    if isinstance(value, dict):
        return {key: approximately(item) for key, item in value.items()}
    return list(map(approximately, value)) if isinstance(value, list) else pytest.approx(value, abs=1e-4)


def decisions(result, items):
    return [{"label": x["label"], "score": x["score"]} for x in loaded_and_deleted(result).predict(items)]


def single_label(folder, build):
    bert(folder, transformers.BertForSequenceClassification, 24, id2label=NAMES)
    expected = same_as_pipeline("text-classification", folder, result := build(), TEXTS, truncation=True)
    assert decisions(result, TEXTS) == approximately(expected)


def multi_label(folder, build):
    settings = {"id2label": NAMES, "problem_type": "multi_label_classification"}
    bert(folder, transformers.BertForSequenceClassification, 24, **settings)
    options = {"truncation": True, "top_k": None}
    scored = same_as_pipeline("text-classification", folder, result := build(), TEXTS, **options)
    expected = [{key + "s": [x[key] for x in row if x["score"] > 0.5] for key in row[0]} for row in scored]
    answers = loaded_and_deleted(result).predict(TEXTS)
    assert [{key: x[key] for key in ("labels", "scores")} for x in answers] == approximately(expected)
    assert any(x["labels"] for x in answers)


def reranker(folder, build):
    bert(folder, transformers.BertForSequenceClassification, num_labels=1)
    model = sentence_transformers.CrossEncoder(str(folder), activation_fn=torch.nn.Tanh())
    model.save_pretrained(str(folder), create_model_card=False)
    scores = [x["score"] for x in loaded_and_deleted(build()).predict(PAIRS)]
    assert scores == pytest.approx(model.predict(PAIRS), abs=1e-4)


def saved_embedder(folder, kind=transformers.BertModel, mode="mean", include_prompt=False, **options):
    bert(folder, kind)
    stack = [
        modules.Transformer(str(folder), max_seq_length=20),
        modules.Pooling(32, mode, include_prompt),
        modules.Dense(32, 16, use_residual=True),
        modules.Normalize(),
    ]
    sentence_transformers.SentenceTransformer(modules=stack, **options).save(
        str(folder), create_model_card=False
    )


def embeddings(folder, build):
    saved_embedder(folder, prompts={"query": "w1 w2 "}, default_prompt_name="query", truncate_dim=12)
    result, model = build(), sentence_transformers.SentenceTransformer(str(folder))
    answers = nnexport.load(result).predict(TEXTS)
    assert np.stack([x["sentence_embedding"] for x in answers]) == pytest.approx(
        model.encode(TEXTS), abs=1e-4
    )
    assert [len(x["last_hidden_state"]) for x in answers] == [min(len(x.split()) + 4, 20) for x in TEXTS]
    assert "label" not in answers[0] and (result / "2_Dense/model.safetensors").is_file()


def entities(folder, build):
    bert(folder, transformers.BertForTokenClassification, 24, id2label={0: "O", 1: "B-PER", 2: "I-PER"})
    assert any(
        same_as_pipeline("token-classification", folder, build(), TEXTS, aggregation_strategy="simple")
    )


def masks(folder, build):
    bert(folder, transformers.BertForMaskedLM)
    same_as_pipeline("fill-mask", folder, build(), ["w1 [MASK] w2", "[MASK] w9"])


def pictures(folder, build):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], id2label=NAMES)
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    items = [Image.fromarray(RANDOM.integers(255, size=(9 + n, 20, 3), dtype=np.uint8)) for n in range(4)]
    items[0].save(path := folder.parent / "first.png")
    expected = same_as_pipeline("image-classification", folder, result := build(), items, top_k=1)
    forms = [str(path), path.read_bytes(), np.asarray(items[0]), *items]
    assert decisions(result, forms) == approximately([x[0] for x in expected[:1] * 3 + expected])


def audio(folder, build):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    sizes |= {"conv_dim": [8, 8], "conv_stride": [20, 20], "conv_kernel": [20, 20], "id2label": NAMES}
    config = transformers.Wav2Vec2Config(**sizes, num_conv_pos_embeddings=4, initializer_range=0.2)
    transformers.Wav2Vec2ForSequenceClassification(config).save_pretrained(folder)
    extractor = transformers.Wav2Vec2FeatureExtractor().to_dict()
    (folder / "processor_config.json").write_text(json.dumps({"feature_extractor": extractor}))
    items = [RANDOM.uniform(-1, 1, size).astype("float32") for size in (4000, 9000, 4000)]
    soundfile.write(path := folder.parent / "first.wav", items[0], 16000, "FLOAT")
    expected = same_as_pipeline("audio-classification", folder, result := build(), items, top_k=1)
    assert decisions(result, [*items, path]) == approximately([x[0] for x in expected + expected[:1]])


KINDS = [single_label, multi_label, reranker, embeddings, entities, masks, pictures, audio]


@pytest.mark.parametrize("kind", mostly_slow(KINDS, [single_label]))
def test_the_answers_are_the_librarys(kind, tmp_path):
    kind(tmp_path / "model", lambda: optimize(tmp_path / "model", None, tmp_path, precision="fp32").path)


def embedded(folder, scratch):
    """By the module and the files that a result would be made of."""
    source = load_model(folder)
    own = Processors(Companions(source, scratch).folder())
    batches = (own.padded(own.tokenize(text, "")[0], 24) for text in TEXTS)
    outputs = (source.module(**{name: torch.tensor(x) for name, x in batch.items()}) for batch in batches)
    return np.concatenate([y.sentence_embedding.detach() for y in outputs])


def configure(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("mode", ["cls", "max", "weightedmean", "lasttoken", "mean_sqrt_len_tokens"])
def test_each_pooling_leaves_out_the_prompt(mode, tmp_path):
    saved_embedder(folder := tmp_path / "model", mode=mode, prompts={"a": "w7 "}, default_prompt_name="a")
    expected = sentence_transformers.SentenceTransformer(str(folder)).encode(TEXTS)
    assert embedded(folder, tmp_path / "files") == pytest.approx(expected, abs=1e-5)


def test_an_early_releases_folder_with_a_head_and_lower_case(tmp_path):
    bert(encoder := tmp_path / "model/0_Transformer", transformers.BertForMaskedLM)
    configure(encoder / "tokenizer_config.json", do_lower_case=False, model_max_length=8)
    (encoder / "sentence_distilbert_config.json").write_text('{"max_seq_length": 16, "do_lower_case": true}')
    (tmp_path / "model/1_Pooling").mkdir()
    (tmp_path / "model/1_Pooling/config.json").write_text('{"word_embedding_dimension": 32}')
    stack = [
        {"name": str(n), "path": f"{n}_{kind}", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(["Transformer", "Pooling"])
    ]
    (tmp_path / "model/modules.json").write_text(json.dumps(stack))
    expected = sentence_transformers.SentenceTransformer(str(tmp_path / "model")).encode(TEXTS)
    assert embedded(tmp_path / "model", tmp_path / "files") == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("file", "change", "name"),
    [
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"padding": "max_length"}}}, "padding"),
        ("sentence_bert_config.json", {"config_args": {"is_causal": False}}, "is_causal"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "modality_config.message"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("2_Dense/config.json", {"activation_function": "mine.Swish"}, "mine.Swish"),
    ],
)
def test_a_setting_that_is_not_applied_is_refused_by_name(file, change, name, tmp_path):
    saved_embedder(tmp_path)
    configure(tmp_path / file, **change)
    with pytest.raises(nnexport.InputError, match=f"{name}.*which nnexport cannot apply"):
        load_model(tmp_path)


@pytest.mark.parametrize(("place", "name"), [(0, "Transformer"), (1, "own_layers.Pooling"), (2, "my.Dense")])
def test_a_repositorys_own_layer_is_not_taken_for_the_stock_one(place, name, tmp_path):
    saved_embedder(tmp_path)
    stack = json.loads((tmp_path / "modules.json").read_text())
    stack[place]["type"] = name
    (tmp_path / "modules.json").write_text(json.dumps(stack))
    with pytest.raises(nnexport.InputError, match=f"the layer {name}, which nnexport cannot apply"):
        load_model(tmp_path)


def test_the_saved_tokenizer_alone_gives_the_ids_of_transformers(tmp_path):
    bert(folder := tmp_path / "model", transformers.BertModel)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer("w1", padding="max_length", truncation="only_first", max_length=7)
    tokenizer.save_pretrained(folder)
    saved = Companions(load_model(folder), tmp_path / "files").folder() / "tokenizer.json"
    for items in (TEXTS[:3], TEXTS, PAIRS):
        found = tokenizers.Tokenizer.from_file(str(saved)).encode_batch(items)
        expected = tokenizer(items, padding=True, truncation=True, max_length=24)
        assert [x.ids for x in found] == expected.input_ids
        assert [x.type_ids for x in found] == expected.token_type_ids


def test_a_recording_that_is_cut_is_counted(tmp_path):
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(tmp_path / "files")
    for name, length in {"a": 9000, "b": 20000, "c": 16000}.items():
        soundfile.write(tmp_path / f"{name}.wav", RANDOM.uniform(-1, 1, length), 16000)
    (warning,) = find_preparer(tmp_path, None, lambda: tmp_path / "files").sampled().warnings
    assert "1 of 3 recordings were longer than the model's 1 seconds" in warning and "b.wav" in warning


def test_a_table_of_numbers_from_optimize_to_rows(tmp_path):
    model, x = mlp(4, 8, 1), RANDOM.normal(size=(60, 4)).round(3)
    y = model(torch.tensor(x).float()).detach().numpy()[:, 0]
    table = np.column_stack([np.arange(60), x, y + 0.5])
    np.savetxt(data := tmp_path / "rows.csv", table, "%.7f", ",", header="id,a,b,c,d,price", comments="")
    with pytest.raises(nnexport.InputError, match=r"Each row fed id, a, b, c, d, price\. .*columns="):
        optimize(model, data, tmp_path)
    result = optimize(model, data, tmp_path, precision="fp32", columns="a,b,c,d", label="price")
    assert (result.report.task.metric, result.report.task.reference) == ("mse", pytest.approx(0.25, 1e-3))
    assert nnexport.assert_within_budget(model, result.path, data).task.samples == 60
    answers = nnexport.load(result.path).predict([dict(zip("dcba", row[::-1], strict=True)) for row in x])
    assert np.concatenate([answer["output"] for answer in answers]) == pytest.approx(y, abs=1e-5)
