"""The derived cache against PyTorch's own greedy decoding, far beyond the samples' length."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nnexport
from nnexport import models
from nnexport.generation import attention
from tests import jobs
from tests.generation import decoders
from tests.generation.decoders import DECODERS, GPT, VOCABULARY, WIDTH, Apply, greedy, logits_of, samples
from tests.support import mostly_slow

slow = pytest.mark.slow


def optimize(model, data, folder, **options):
    return jobs.optimize(model.eval(), data, folder, generate=True, **{"precision": "fp32"} | options)


@pytest.mark.parametrize(
    "name", mostly_slow(list(DECODERS), ["tril buffer, last logits only", "causal convolution"])
)
def test_greedy_tokens_are_pytorchs_for_prompts_of_different_lengths(name, tmp_path):
    model, ids = DECODERS[name](), samples()
    result = optimize(model, {"input_ids": ids} if hasattr(model, "config") else ids, tmp_path)
    prompts = [ids[0, :9].tolist(), ids[1, :1].tolist(), ids[2, :4].tolist()]

    new = nnexport.load(result.path, threads=1).generate(input_ids=prompts, max_new_tokens=80, stop=())

    assert result.report.ok and result.report.outputs[0].error < 1e-5
    assert new.dtype == np.int64
    assert new.tolist() == [greedy(model, prompt, 80) for prompt in prompts]
    torch.testing.assert_close(result.module(ids)["logits"], logits_of(model, ids), atol=1e-4, rtol=1e-4)


@slow
def test_a_model_that_takes_time_first(tmp_path):
    model, ids = decoders.TimeFirst(), samples()
    result = optimize(model, ids.T, tmp_path, input="src=time,batch:int64")
    new = nnexport.load(result.path, threads=1).generate(input_ids=ids[:1].numpy(), max_new_tokens=50)
    assert new.tolist() == [greedy(lambda x: model(x.T).transpose(0, 1), ids[0].tolist(), 50)]


@slow
@pytest.mark.parametrize("size", [0, 1])
def test_a_state_among_the_inputs_is_needed_only_if_it_is_not_zero(size, tmp_path):
    model, ids, hidden = decoders.GivenState(), samples(), size * torch.randn(2, 16, WIDTH)
    declared = ["x=batch,time:int64", f"hidden=2,batch,{WIDTH}"]
    result = optimize(model, {"x": ids, "hidden": hidden}, tmp_path, input=declared)
    given = {"hidden": hidden[:, :1].numpy()} if size else {}
    new = nnexport.load(result.path, threads=1).generate(input_ids=[[5, 6]], max_new_tokens=30, **given)
    assert new.tolist() == [greedy(lambda x: model(x, hidden[:, :1])[0][None], [5, 6], 30)]


@slow
def test_the_padding_of_samples_is_left_out(tmp_path):
    model, ids = DECODERS["gpt2"](), samples()
    mask = (torch.arange(12) >= torch.arange(16)[:, None] % 5).long()
    report = optimize(model, {"input_ids": ids * mask, "attention_mask": mask}, tmp_path).report
    rows = [row[real == 1][None] for row, real in zip(ids, mask, strict=True)]
    losses = torch.cat([F.cross_entropy(model(x).logits[0, :-1], x[0, 1:], reduction="none") for x in rows])
    assert report.ok and report.task.result == pytest.approx(losses.mean().exp().item(), rel=1e-4)
    assert report.generation.stop == [2]


def test_an_encoder_runs_once_and_shares_its_table_with_the_decoder(tmp_path):
    model, source, target = decoders.Translator(vocabulary=2000), samples(), samples(7)
    source[::2, 8:], target[:, 0] = 0, 1
    result = optimize(model, {"src": source, "tgt": target}, tmp_path)
    session, longer = nnexport.load(result.path, threads=1), source[:2].repeat(1, 2)

    new = session.generate(src=longer.numpy(), max_new_tokens=40)
    forced = session.generate(src=longer[:1].numpy(), decoder_input_ids=[[1, 9, 8]], max_new_tokens=5)

    assert result.report.ok and max(x.local_error or 0 for x in result.report.layers) < 1e-5
    assert new.tolist() == [greedy(lambda x, row=row: model(row[None], x), [1], 40) for row in longer]
    assert forced.tolist() == [greedy(lambda x: model(longer[:1], x), [1, 9, 8], 5)]
    for name in ("model.onnx", "encoder.onnx"):
        onnx.checker.check_model(result.path / name)
    step = onnx.load(result.path / "model.onnx").graph
    products = [node.name for node in step.node if node.op_type == "MatMul"]
    assert products and not any(name.startswith("encoder") for name in products)
    cross_keys_and_values = [(WIDTH, WIDTH), (WIDTH, 2 * WIDTH)]
    assert (
        sum(tuple(x.dims) in cross_keys_and_values for x in step.initializer) == 3
    )  # two outputs, one query
    assert result.report.size.result_bytes < 1.2 * sum(x.nbytes for x in model.parameters())


@slow
@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("kind", ["t5", "bart", "whisper"])
def test_hugging_face_encoder_decoders(kind, precision, tmp_path):
    model, ids = decoders.pretrained(kind, **decoders.TWO_PARTS[kind]), samples()
    mask = (torch.arange(12) < 12 - torch.arange(16)[:, None] % 5).long()
    data = {"input_ids": ids, "attention_mask": mask}
    data = {"input_features": torch.randn(16, 8, 40)} if kind == "whisper" else data
    result = optimize(model, data, tmp_path, precision=precision, max_kl=0.1, max_drift=0.3)
    assert result.report.ok and result.report.precision == precision
    assert nnexport.assert_within_budget(model, result.path, data, threads=1).outputs[0].kl < 0.1

    given = {name: x[:3].numpy() for name, x in data.items()}
    plain = dict.fromkeys(["forced_eos_token_id", "begin_suppress_tokens"])
    new = nnexport.load(result.path, threads=1).generate(**given, **plain, max_new_tokens=60, stop=())

    rows = [{name: x[n : n + 1] for name, x in data.items()} for n in range(3)]
    expected = [greedy(lambda x, row=row: model(**row, decoder_input_ids=x), [1], 60) for row in rows]
    assert new.shape == (3, 60) and (precision == "int8" or new.tolist() == expected)


def mixing(function):
    return lambda: GPT(mix=Apply(function))


REFUSED = {
    "no mask": (lambda: GPT(decoders.unmasked), r"'layers.0' at .*decoders.py.* looks ahead"),
    "one ahead": (lambda: GPT(decoders.one_ahead, last=True), "'layers.0'.* looks ahead"),
    "mean": (mixing(lambda x: x + 0.1 * x.mean(1, keepdim=True)), "'mix'.* looks ahead"),
    "faint mean": (mixing(lambda x: x + 1e-4 * x.mean(1, keepdim=True)), "'mix'.* combines positions"),
    "length": (mixing(lambda x: x / x.shape[1]), "'mix'.* looks ahead"),
    "centred convolution": (lambda: GPT(mix=decoders.Convolution(2, 0)), "'mix.*looks ahead"),
    "running sum": (mixing(lambda x: x.cumsum(1)), "'mix'.* combines positions"),
    "first token": (mixing(lambda x: x + x[:, :1]), "'mix'.* combines positions"),
    "token shift": (mixing(lambda x: x + 1e-6 * F.pad(x, (0, 0, 1, -1))), "'mix'.* combines positions"),
    "an unknown way to mix": (mixing(lambda x: x + x[:, [0]]), "differs from forward"),
    "late scale": (
        lambda: GPT(lambda layer, q, k, v: decoders.fused(layer, q * (1 + q.shape[2] // 90), k, v)),
        "'layers.0'.* changes with the length",
    ),
    "chunks": (lambda: GPT(decoders.in_chunks), "'layers.0'.* more than how far back"),
    "both directions": (
        lambda: nn.Sequential(
            nn.Embedding(VOCABULARY, 8),
            nn.LSTM(8, 8, bidirectional=True, batch_first=True),
            Apply(lambda y: y[0]),
            nn.Linear(16, VOCABULARY),
        ),
        "'1'.* looks ahead",
    ),
    "classifier": (
        lambda: nn.Sequential(nn.EmbeddingBag(VOCABULARY, 8), nn.Linear(8, 3)),
        "returns the scores of the next token",
    ),
}


@pytest.mark.parametrize("name", mostly_slow(list(REFUSED), ["no mask", "running sum", "classifier"]))
def test_what_has_no_cache_is_refused_with_its_layer(name, tmp_path):
    make, message = REFUSED[name]
    with pytest.raises(nnexport.InputError, match=message):
        optimize(make(), samples(), tmp_path)
    assert not (tmp_path / "result").exists()


def test_a_wrong_cache_does_not_pass_the_comparison(tmp_path, monkeypatch):
    """A window of 60 shows neither in the samples nor in the probes."""
    monkeypatch.setattr(attention, "_read_mask", lambda *_: attention._Mask(60, None))
    with pytest.raises(nnexport.InputError, match=r"differs from forward by .* at position 63 of 64"):
        optimize(GPT(), samples(), tmp_path)


@slow
@pytest.mark.parametrize(("other_path", "context"), [(lambda n: n > 50, 50), (lambda n: n == 2000, 1999)])
def test_the_context_ends_where_the_model_takes_a_path_without_a_cache(other_path, context, tmp_path):
    model = GPT(
        rotate=decoders.rotate_halves, mix=Apply(lambda x: x.cumsum(1) if other_path(x.shape[1]) else x)
    )
    assert optimize(model, samples(), tmp_path).report.generation.context == context


@slow
@pytest.mark.parametrize("name", ["dynamic rotary", "longrope"])
def test_the_context_ends_where_rotary_scaling_begins(name, tmp_path):
    model = DECODERS[name]()
    model(torch.ones(1, 200, dtype=torch.int64))  # it changes the frequencies that the model keeps
    report = optimize(model, {"input_ids": samples()}, tmp_path).report
    assert report.ok and report.generation.context == report.generation.proven_length == 128


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int4"}, "Add generate=True"),
        ({"generate": True, "precision": "fp16"}, "no fp16"),
        ({"generate": True, "target": "tensorrt"}, "Leave out `target=`"),
        ({"generate": True, "min_runtime": "1.20"}, "Raise `min_runtime=`"),
        ({"generate": True}, "takes token ids"),
    ],
)
def test_options_and_models_that_do_not_go_with_generation(options, message, tmp_path):
    with pytest.raises(nnexport.InputError, match=message):
        nnexport.optimize(nn.Linear(4, 4), torch.randn(8, 4), tmp_path / "result", **options)


@pytest.mark.parametrize(
    ("precision", "share", "kl"), [pytest.param("int8", 0.33, 1e-3, marks=slow), ("int4", 0.24, 0.02)]
)
def test_integer_weights_are_stored_once_and_measured_through_the_cache(precision, share, kl, tmp_path):
    model, ids = models.TransformerLM(1000, 96, 4, 1, positions="sinusoidal"), torch.randint(1000, (48, 24))
    model.scale = 1.0  # else a token's own logit dwarfs all others
    result = optimize(model, ids, tmp_path, precision=precision, max_drift=0.3)
    report, fresh = result.report, torch.randint(1000, (4, 24))

    actual = torch.tensor(nnexport.load(result.path, threads=1)(fresh.numpy())["logits"]).log_softmax(2)

    measured = F.kl_div(actual, model(fresh).log_softmax(2), reduction="none", log_target=True).sum(2).mean()
    assert report.ok and report.precision == jobs.layers(report)["head"].precision == precision
    assert 0 < report.outputs[0].kl < kl and measured.item() == pytest.approx(report.outputs[0].kl, rel=0.3)
    assert report.size.result_bytes < share * sum(x.nbytes for x in model.parameters())
    assert report.task.metric == "perplexity" and 0 < abs(report.task.loss) < 5


@slow
def test_int4_gives_way_to_int8_where_the_budget_needs_it(tmp_path):
    model, ids = GPT(width=64, depth=2), torch.randint(VOCABULARY, (96, 24))
    report = optimize(model, ids, tmp_path, precision="int4", max_drift=0.04).report
    assert report.ok and {"int4", "int8"} <= {layer.precision for layer in report.layers}


@slow
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_recurrent_model_in_int8(cell, tmp_path):
    report = optimize(models.CharLM(VOCABULARY, 64, cell=cell), samples(), tmp_path, precision="int8").report
    assert report.ok and jobs.layers(report)["layers.0"].precision == "int8"
    assert 0 < report.outputs[0].error < 0.02


@slow
def test_the_file_has_the_usual_names_and_runs_in_plain_onnx_runtime(tmp_path):
    model, ids = DECODERS["alibi"](), samples()[:2]
    file = optimize(model, samples(), tmp_path).path / "model.onnx"
    onnx.checker.check_model(file)
    (one_thread := ort.SessionOptions()).intra_op_num_threads = 1
    session, mask = ort.InferenceSession(file, one_thread), np.array([[1] * 12, [0] * 3 + [1] * 9])
    past = {f"past_key_values.0.{part}": np.zeros((2, 4, 0, 8), np.float32) for part in ("key", "value")}
    for start, end in ((0, 10), (10, 11), (11, 12)):
        feeds = {"input_ids": ids[:, start:end].numpy(), "attention_mask": mask[:, :end]}
        feeds["position_ids"] = (mask.cumsum(1) - 1).clip(0)[:, start:end]
        logits, *present = session.run(["logits", "present.0.key", "present.0.value"], feeds | past)
        past = dict(zip(past, present, strict=True))
        assert logits.shape == (2, 1, VOCABULARY) and present[0].shape == (2, 4, end, 8)
        expected = [logits_of(model, ids[n : n + 1, 3 * n : end])[0, -1:] for n in (0, 1)]
        np.testing.assert_allclose(logits, torch.stack(expected), atol=1e-5)
