"""In fp32, `predict` gives the answers of the model's own library, and the class tells the task."""

import csv
import itertools
import json

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image

import nnexport
from nnexport import cli
from tests.hub_models import WORDS, bert, sentences
from tests.jobs import optimize, run_plain
from tests.test_answers import approximately

RANDOM = np.random.default_rng(0)
PICTURES = [
    Image.fromarray(RANDOM.integers(255, size=(4, 4, 3), dtype=np.uint8)).resize(x)
    for x in [(50, 37), (32, 32)]
]

pytestmark = pytest.mark.filterwarnings("ignore:.*were cut")


def made(folder, task, data=None, **options):
    result = optimize(folder / "model", data, folder, precision="fp32", **options)
    assert result.report.ok and result.report.tasks[0].task == task
    return result


def test_entities(tmp_path):
    names = dict(enumerate(["O", "B-PER", "I-PER", "I-LOC", "DATE", "S-ORG"]))
    bert(tmp_path / "model", transformers.BertForTokenClassification, 24, id2label=names)
    texts = [*sentences(12), "w1 Unheard w2 [SEP] w3, w4", " ".join(WORDS)]
    expected = transformers.pipeline(
        "token-classification", tmp_path / "model", aggregation_strategy="simple"
    )(texts)
    answers = nnexport.load(made(tmp_path, "tag").path).predict(texts)
    assert [x["entities"] for x in answers] == approximately(expected) and sum(map(len, expected)) > 20


def best_span(model, tokenizer, question, context):
    """By trying every one, in every window."""
    spans = []
    room = 24 - 3 - len(question.split())
    windows = tokenizer(
        question, context, truncation="only_second", stride=room // 4, return_overflowing_tokens=True
    )
    for window in windows.encodings:
        y = model(torch.tensor([window.ids]), token_type_ids=torch.tensor([window.type_ids]))
        inside = [n for n, text in enumerate(window.sequence_ids) if text == 1]
        starts, ends = y.start_logits[0, inside], y.end_logits[0, inside]
        for a, b in itertools.combinations_with_replacement(range(len(inside)), 2):
            start, end = window.offsets[inside[a]][0], window.offsets[inside[b]][1]
            score = (starts.softmax(0)[a] * ends.softmax(0)[b]).item()
            spans.append(
                (
                    (starts[a] + ends[b]).item(),
                    {"answer": context[start:end], "start": start, "end": end, "score": score},
                )
            )
    return max(spans, key=lambda span: span[0])[1]


def test_spans_from_a_table_to_rows(tmp_path):
    model = bert(tmp_path / "model", transformers.BertForQuestionAnswering, 24)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    pairs = [(f"w{n} w2", context) for n, context in enumerate(sentences(30))]
    long = [("w7", " ".join(RANDOM.choice(WORDS, 90))) for _ in range(4)]
    expected = [best_span(model, tokenizer, *pair) for pair in pairs + long]
    rows = [
        (context, question, x["answer"] if n % 3 else "w0 w0")
        for n, ((question, context), x) in enumerate(zip(pairs + long, expected, strict=True))
    ]
    with (data := tmp_path / "squad.csv").open("w") as file:
        csv.writer(file).writerows([("context", "question", "answer"), *rows[:30]])
    result = made(tmp_path, "span", data)
    assert (result.report.task.metric, result.report.task.reference) == (
        "exact_match",
        pytest.approx(200 / 3),
    )
    assert (
        result.report.agreement.value == 1
        and nnexport.assert_within_budget(tmp_path / "model", result.path, data).ok
    )

    answers = nnexport.load(result.path).predict(pairs + long)
    assert [{key: x[key] for key in expected[0]} for x in answers] == approximately(expected)
    assert max(x["start"] for x in answers) > 100  # beyond the first window
    with pytest.raises(SystemExit, match="0"):
        cli.main(["run", str(result.path), "--data", str(data), "-o", str(out := tmp_path / "answers.csv")])
    assert [row["answer"] for row in csv.DictReader(out.open())] == [x["answer"] for x in expected[:30]]
    padded = tokenizer(*zip(*pairs[:4], strict=True), padding=True, return_tensors="np")
    assert all(((y == -1e4) == (padded.attention_mask == 0)).all() for y in run_plain(result, **padded))
    rounded = optimize(tmp_path / "model", data, tmp_path, skip=["fit_budget"], max_drift=9, max_kl=9)
    assert rounded.report.outputs[0].error > 1e-3  # and not dwarfed by the fill
    with pytest.raises(nnexport.InputError, match="a question and a context"):
        nnexport.load(result.path).predict(["w1"])


@pytest.mark.slow
def test_transcripts(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    sizes |= {
        "conv_dim": [8, 8],
        "conv_stride": [10, 10],
        "conv_kernel": [10, 10],
        "vocab_size": 7,
        "pad_token_id": 2,
    }
    config = transformers.Wav2Vec2Config(**sizes, num_conv_pos_embeddings=4, initializer_range=0.3)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(folder := tmp_path / "model")
    (folder / "vocab.json").write_text(
        json.dumps({x: n for n, x in enumerate(["A", "|", "<pad>", "B", "'", "<unk>", "C"])})
    )
    transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json", do_lower_case=True).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    clips = [RANDOM.uniform(-1, 1, 4000 + 500 * n).astype("float32") for n in range(4)]
    expected = [x["text"] for x in transformers.pipeline("automatic-speech-recognition", folder)(clips)]
    for n, clip in enumerate(clips):
        soundfile.write(tmp_path / f"{n}.wav", clip, 16000, "FLOAT")
    table = "".join(f"{n}.wav,{text.upper()} more\n" for n, text in enumerate(expected))
    (data := tmp_path / "clips.csv").write_text("path,text\n" + table)
    result = made(tmp_path, "transcribe", data)
    assert [x["text"] for x in nnexport.load(result.path).predict(clips)] == expected and " " in expected[0]
    score = result.report.task
    assert score.metric == "wer" and 0 < score.reference == score.result < 50
    assert result.report.agreement.summary.endswith("of the words stay, in 4 held-out recordings")


@pytest.mark.slow
def test_masks(tmp_path):
    sizes = {"hidden_sizes": [8, 16], "depths": [1, 1], "num_attention_heads": [1, 1], "sr_ratios": [2, 1]}
    sizes |= {"patch_sizes": [7, 3], "strides": [4, 2], "mlp_ratios": [1, 1], "num_encoder_blocks": 2}
    config = transformers.SegformerConfig(**sizes, decoder_hidden_size=8, num_labels=5, initializer_range=0.3)
    (model := transformers.SegformerForSemanticSegmentation(config).eval()).save_pretrained(
        tmp_path / "model"
    )
    (processor := transformers.SegformerImageProcessorPil(size={"height": 32, "width": 32})).save_pretrained(
        tmp_path / "model"
    )
    inputs = processor(PICTURES, return_tensors="pt")
    expected = processor.post_process_semantic_segmentation(model(**inputs), [x.size[::-1] for x in PICTURES])
    masks = torch.stack(processor.post_process_semantic_segmentation(model(**inputs), [(32, 32)] * 2))
    masks[:, :3] = 255
    result = made(tmp_path, "segment", {"pixel_values": inputs.pixel_values, "masks": masks})
    for answer, mask in zip(nnexport.load(result.path).predict(PICTURES), expected, strict=True):
        assert answer["mask"].tolist() == mask.tolist() and len(mask.unique()) > 1
    assert (result.report.task.metric, result.report.task.reference) == ("miou", 100)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Detr", "ConditionalDetr"])
def test_boxes(tmp_path, kind):
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_indices=[1])
    sizes = {
        "d_model": 32,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_ffn_dim": 16,
        "decoder_ffn_dim": 16,
    }
    config = getattr(transformers, f"{kind}Config")(
        backbone_config=backbone, num_queries=12, num_labels=3, init_std=0.3, **sizes
    )
    model = getattr(transformers, f"{kind}ForObjectDetection")(config)
    model.class_labels_classifier.bias.data[1] = 5  # or it may be sure of nothing
    model.save_pretrained(folder := tmp_path / "model")
    getattr(transformers, f"{kind}ImageProcessorPil")(size={"height": 32, "width": 32}).save_pretrained(
        folder
    )
    expected = transformers.pipeline("object-detection", folder)(PICTURES)
    (tmp_path / "photos").mkdir()
    for n, picture in enumerate(PICTURES):
        picture.save(tmp_path / f"photos/{n}.png")
    result = made(tmp_path, "detect", tmp_path / "photos")
    for answer, boxes in zip(nnexport.load(result.path).predict(PICTURES), expected, strict=True):
        assert answer["labels"] == [x["label"] for x in boxes] != []
        assert answer["scores"] == pytest.approx([x["score"] for x in boxes], abs=1e-4)
        assert answer["boxes"].tolist() == [list(x["box"].values()) for x in boxes]
    assert result.report.agreement.value == 1
    assert "the matched boxes" in [x.part for x in result.report.outputs[0].parts]


def test_a_regression_gets_no_label(tmp_path):
    bert(
        tmp_path / "model",
        transformers.BertForSequenceClassification,
        problem_type="regression",
        num_labels=1,
    )
    result = made(tmp_path, "regress")
    assert (
        list(nnexport.load(result.path).predict(["w1"])[0]) == ["logits"] and result.report.agreement is None
    )
