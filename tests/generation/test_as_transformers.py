"""In fp32, a result gives the tokens and the text of transformers' own `generate`."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import soundfile
import tokenizers
import torch
import transformers

import nnexport
from nnexport import cli
from nnexport.loading.raw.saved import SavedFiles
from nnexport.runtimes.decoding import options
from nnexport.runtimes.decoding.text import TextStream, Vocabulary
from tests import jobs
from tests.generation.decoders import DECODERS, LIMIT, TWO_PARTS, VOCABULARY, pretrained, samples

slow = pytest.mark.slow

WORDS = ["<pad>", "<s>", "</s>", "<turn>", "<end>", *(f"w{n}" for n in range(5, VOCABULARY))]
TEMPLATE = """{{ bos_token }}{% for turn in messages %}
{% if turn.role not in ('user', 'assistant') %}{{ raise_exception('no such role') }}{% endif %}
<turn> {{ 'w5' if turn.role == 'user' else 'w6' }} {{ turn.content }}<end>
{% endfor %}{% if add_generation_prompt %}<turn> w6{% endif %}"""
SPEECH = {  # of a vocabulary of 30 words, 10 marks and 21 timestamps
    "eos_token_id": 30,
    "pad_token_id": 30,
    "decoder_start_token_id": 31,
    "lang_to_id": {"<|en|>": 32, "<|fr|>": 33, "<|de|>": 34},
    "task_to_id": {"transcribe": 35, "translate": 36},
    "no_timestamps_token_id": 39,
    "is_multilingual": True,
    "forced_decoder_ids": [[1, None], [2, 35]],
    "suppress_tokens": [3, 4, *range(31, 39)],
    "begin_suppress_tokens": [7, 30],
    "max_initial_timestamp_index": 3,
    "max_length": LIMIT,
}


def word_tokenizer(words, marks):
    own = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: n for n, x in enumerate(words)}, words[0]))
    own.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    own.add_special_tokens(marks)
    return own


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A family's model as transformers loads it from its folder, and its result."""

    @cache
    def make(kind):
        torch.manual_seed(0)
        folder = tmp_path_factory.mktemp(kind) / "model"
        model = pretrained(kind, **TWO_PARTS[kind]) if kind in TWO_PARTS else DECODERS[kind]()
        data = {"input_ids": samples(), "attention_mask": torch.ones(16, 12, dtype=torch.int64)}
        if kind == "whisper":
            settings = TWO_PARTS[kind] | {"max_source_positions": 50, "decoder_start_token_id": 31}
            model, data = pretrained(kind, **settings), {"input_features": torch.randn(16, 8, 100)}
            model.generation_config = transformers.GenerationConfig(**SPEECH)
            transformers.WhisperFeatureExtractor(8, chunk_length=1).save_pretrained(folder)
        model.save_pretrained(folder)
        own = word_tokenizer(WORDS, WORDS[30:40] if kind == "whisper" else WORDS[:5])
        marks = {} if kind == "whisper" else {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
        tokenizer = transformers.TokenizersBackend(tokenizer_object=own, **marks)
        tokenizer.chat_template = TEMPLATE if kind == "llama" else None
        tokenizer.save_pretrained(folder)
        result = jobs.optimize(folder, data, folder.parent, generate=True, precision="fp32")
        assert result.report.ok and result.report.answers.equal == result.report.answers.prompts
        return type(model).from_pretrained(folder), tokenizer, result.path

    return make


def with_config(folder, tmp_path, **settings):
    file = shutil.copytree(folder, tmp_path / "copy") / options.CONFIG_FILE
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return nnexport.load(file.parent, threads=1)


def theirs(model, prompt, **settings):
    ids = torch.tensor([prompt])
    tokens = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0].tolist()
    return tokens[1 if model.config.is_encoder_decoder else len(prompt) :]


SETTINGS = [
    {},
    {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
    {"suppress_tokens": list(range(10, 40)), "begin_suppress_tokens": list(range(40, 58))},
    {"bad_words_ids": [[n, m] for n in range(5, 60, 2) for m in range(5, 40)], "sequence_bias": [[[9], 2.0]]},
    {"sequence_bias": [[[2], 3.0]], "min_new_tokens": 7, "forced_bos_token_id": 11},
    {"sequence_bias": [[[2], 3.0]], "min_length": 12},
    {"forced_eos_token_id": 2, "encoder_repetition_penalty": 1.5, "encoder_no_repeat_ngram_size": 2},
    {"num_beams": 3},
    {"num_beams": 4, "sequence_bias": [[[2], 1.5]], "length_penalty": 2.0, "no_repeat_ngram_size": 3},
    {"num_beams": 2, "sequence_bias": [[[2], 2.0]], "early_stopping": True, "repetition_penalty": 1.2},
    {"num_beams": 3, "sequence_bias": [[[2], 2.0]], "early_stopping": "never", "renormalize_logits": True},
]
SLOW_FAMILIES = ("gpt2", "mistral", "qwen3", "gemma2", "gpt_neox", "opt", "bloom", "lfm2", "t5", "bart")


@pytest.mark.parametrize("kind", ["llama", *(pytest.param(x, marks=slow) for x in SLOW_FAMILIES)])
def test_the_settings_of_the_configuration_give_the_same_tokens(made, kind, tmp_path):
    model, _, folder = made(kind)
    for number, settings in enumerate(SETTINGS):
        session = with_config(folder, tmp_path / str(number), **settings, max_new_tokens=20)
        for prompt in ([7], [9, 20, 33, 9, 20], [50, 41, 8, 8, 17, 23]):
            expected = theirs(model, prompt, **settings, max_new_tokens=20)
            assert session.generate(input_ids=[prompt])[0].tolist() == expected, (settings, prompt)


def test_arguments_override_the_configuration_and_what_is_not_applied_is_named(made, tmp_path):
    model, _, folder = made("llama")
    session = with_config(folder, tmp_path, repetition_penalty=2.0, dola_layers="high", do_sample=True)
    given = {"input_ids": [[9, 20]], "max_new_tokens": 20}
    with pytest.raises(nnexport.InputError, match=r"generation_config\.json sets dola_layers"):
        session.generate(**given, temperature=0)
    with pytest.warns(UserWarning, match="asks for sampling, and decoding is greedy"):
        new = session.generate(**given, dola_layers=None, repetition_penalty=1)
    assert new[0].tolist() == theirs(model, [9, 20], max_new_tokens=20)


def test_sampling_draws_from_the_tokens_that_transformers_draws_from(made):
    model, _, folder = made("llama")
    session, settings = nnexport.load(folder, threads=1), {"temperature": 100.0, "max_new_tokens": 1}
    scores = model.generate(
        torch.tensor([[9, 20]]), do_sample=True, output_scores=True, return_dict_in_generate=True, **settings
    ).scores[0][0]
    allowed, prompts = set(scores.isfinite().nonzero()[:, 0].tolist()), [[9, 20]] * 800
    assert len(allowed) < VOCABULARY
    assert set(session.generate(input_ids=prompts, seed=0, **settings)[:, 0]) == allowed
    assert len(set(session.generate(input_ids=prompts, seed=0, top_k=0, **settings)[:, 0])) == VOCABULARY


def test_lengths_count_as_in_transformers_and_the_models_own_ends_with_the_context(made, tmp_path):
    (model, _, folder), prompt = made("llama"), [9, 20, 33, 7]
    session = with_config(folder, tmp_path / "long", max_new_tokens=10 * LIMIT)
    expected = theirs(model, prompt, max_length=6)
    assert session.generate(input_ids=[prompt], max_length=6).tolist() == [expected]
    room = session.report.generation.context + 1 - len(prompt)
    assert session.generate(input_ids=[prompt], stop=()).shape == (1, room)
    with pytest.raises(nnexport.InputError, match="has room for"):
        session.generate(input_ids=[prompt], max_new_tokens=10 * LIMIT)
    with pytest.raises(ValueError, match="max_length"):
        theirs(model, prompt, max_length=4)
    for own, given in ((session, {"max_length": 4}), (with_config(folder, tmp_path, max_length=3), {})):
        with pytest.raises(nnexport.InputError, match="The prompt has 4 tokens, and max_length"):
            own.generate(input_ids=[prompt], **given)


def test_an_edited_stop_token_applies(made, tmp_path):
    model, _, folder = made("llama")
    stop = theirs(model, [9, 20], max_new_tokens=3)[-1]
    new = with_config(folder, tmp_path, eos_token_id=stop).generate(input_ids=[[9, 20]], max_new_tokens=9)
    assert new.tolist() == [theirs(model, [9, 20], eos_token_id=stop, max_new_tokens=9)] and new.size <= 3


def test_without_a_prompt_a_decoder_begins_with_its_first_token(made):
    model, _, folder = made("llama")
    session = nnexport.load(folder, threads=1)
    for settings in ({}, {"bos_token_id": 11}, {"decoder_start_token_id": 11}):
        expected = model.generate(**settings, max_new_tokens=6)[:, 1:].tolist()
        assert session.generate(**settings, max_new_tokens=6).tolist() == expected


@slow
def test_after_an_encoder_the_first_token_may_be_given(made):
    model, _, folder = made("bart")
    session = nnexport.load(folder, threads=1)
    for given in ({"decoder_start_token_id": 11}, {"bos_token_id": 11}):
        settings = given | {"max_new_tokens": 6}
        assert session.generate(input_ids=[[9, 20]], **settings).tolist() == [
            theirs(model, [9, 20], **settings)
        ]


def test_a_result_generates_and_chats_after_its_folder_is_gone(made, tmp_path):
    folder, asked = made("llama")[2], {"messages": [{"role": "user", "content": "w9"}], "max_new_tokens": 6}
    session = with_config(folder, tmp_path, repetition_penalty=5.0)
    shutil.rmtree(tmp_path / "copy")
    assert session.generate(**asked) == nnexport.load(folder, threads=1).generate(
        **asked, repetition_penalty=5.0
    )
    with pytest.raises(nnexport.InputError, match="longer than the model's context"):
        session.generate("w9 " * 300_000)
    with pytest.raises(nnexport.InputError, match="the limit is 1,000,000"):
        session.generate("w9 " * 400_000)


def test_padding_without_a_mask_is_found_as_transformers_finds_it(made, tmp_path):
    model, _, folder = made("llama")
    session, ids = with_config(folder, tmp_path, pad_token_id=0), [[9, 20, 33, 7], [0, 0, 0, 41]]
    settings = {"max_new_tokens": 6, "min_new_tokens": 6, "use_cache": True}
    expected = model.generate(torch.tensor(ids), pad_token_id=0, **settings)[:, 4:].tolist()
    assert session.generate(input_ids=ids, **settings).tolist() == expected
    kept = theirs(model, ids[1], **settings)
    assert kept != expected[1]
    assert session.generate(input_ids=ids[1:], attention_mask=[[1] * 4], **settings)[0].tolist() == kept
    assert session.generate(input_ids=ids[:1], eos_token_id=expected[0][0]).tolist() == [expected[0][:1]]


@slow
def test_an_encoder_takes_lists_of_any_lengths_and_no_negative_id(made):
    model, _, folder = made("t5")
    session, prompts = nnexport.load(folder, threads=1), [[9, 20, 33, 7], [41]]
    settings = {"max_new_tokens": 6, "min_new_tokens": 6}
    new = session.generate(input_ids=prompts, **settings)
    assert new.tolist() == [theirs(model, prompt, **settings) for prompt in prompts]
    with pytest.raises(nnexport.InputError, match="input_ids holds -1"):
        session.generate(input_ids=[[5, -1]])


def test_every_setting_of_transformers_is_applied_or_named_or_leaves_the_tokens_alone():
    harmless = ("cache", "output_", "return_dict", "compile", "assistant", "lookbehind", "version", "_from")
    harmless += (
        "low_memory",
        "remove_invalid",
        "ngram_size",
        "prefill",
        "batching",
        "commit",
        "mtp",
        "specul",
    )
    names = vars(transformers.GenerationConfig()).keys() - options.NAMES
    assert not [name for name in names if not any(part in name for part in harmless)]


def test_a_chat_follows_the_template_and_ends_with_its_turn(made, tmp_path, capsys):
    model, tokenizer, folder = made("llama")
    settings = {"sequence_bias": [[[4], 50.0]], "suppress_tokens": [2], "min_new_tokens": 6}
    session, chat = with_config(folder, tmp_path, **settings), [{"role": "user", "content": "w9 w20"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    new = theirs(model, prompt, **settings, eos_token_id=4, max_new_tokens=30)
    expected = tokenizer.decode(new, skip_special_tokens=True)
    assert len(new) == 7 and session.generate(messages=chat) == expected
    assert session.predict(["w9 w20"], chat=True) == [{"text": expected}]
    with pytest.raises(SystemExit, match="0"):
        cli.main(["generate", str(tmp_path / "copy"), "--chat", "--prompt", "w9 w20"])
    assert capsys.readouterr().out == f"{expected}\n"
    with pytest.warns(UserWarning, match="give `messages=`"):
        session.generate("w9", max_new_tokens=1)
    with pytest.raises(nnexport.InputError, match="no such role"):
        session.generate(messages=[{"role": "tool", "content": "w9"}])


def test_a_template_cannot_reach_python(made, tmp_path):
    folder = shutil.copytree(made("llama")[2], tmp_path / "copy")
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    session = nnexport.load(folder, threads=1)
    with pytest.raises(nnexport.InputError, match="unsafe"):
        session.generate(messages=[{"role": "user", "content": "w9"}])


@pytest.mark.parametrize("cut", range(10))
def test_a_stream_never_splits_a_character(cut, tmp_path):
    vocabulary = {f"<0x{n:02X}>": n for n in range(256)} | {"a": 256}
    own = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    own.decoder = tokenizers.decoders.Sequence(
        [tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()]
    )
    text, pieces = "a\u5c64\U0001f600\u00e9a\u5c64\u5c64\u5c64\U0001f600a", []
    own.save(str(tmp_path / "tokenizer.json"))
    stream = TextStream(Vocabulary(SavedFiles(tmp_path)), own.encode(text[:cut]).ids, pieces.append)
    for token in own.encode(text[cut:]).ids:
        stream.add(token)
    assert stream.finish() == "".join(pieces) == text[cut:] and len(pieces) == len(text[cut:])


@pytest.mark.parametrize("asked", [True, False])
def test_spaces_before_punctuation_are_cleaned_up_as_the_tokenizer_says(asked, tmp_path):
    words = ["it", "is", "n", "'", "t", "n't", "'s", "'ve", "'r", "e", ",", ".", "?"]
    own = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "it"))
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=own, clean_up_tokenization_spaces=asked)
    theirs.save_pretrained(tmp_path)
    for tokens in np.random.default_rng(0).integers(len(words), size=(200, 8)).tolist():
        pieces = []
        stream = TextStream(Vocabulary(SavedFiles(tmp_path)), [], pieces.append)
        for token in tokens:
            stream.add(token)
        assert stream.finish() == "".join(pieces) == theirs.decode(tokens)


@slow
@pytest.mark.parametrize(
    "settings", [{}, {"language": "French"}, {"language": "de", "task": "translate"}, {"num_beams": 2}]
)
@pytest.mark.parametrize("frames", [100, 330])
def test_whisper_has_its_language_and_task_and_hears_a_long_recording_whole(made, settings, frames):
    model, _, folder = made("whisper")
    session = nnexport.load(folder, threads=1)
    for features in torch.randn(4, 1, 8, frames):
        expected = model.generate(features, **settings, return_timestamps=frames > 100)[0].tolist()
        new = session.generate(input_features=features.numpy(), **settings)[0].tolist()
        assert [x for x in new if x != 30] == [x for x in expected if x != 30] and len(new) > 3


@slow
def test_whisper_finds_its_language_and_task_in_the_models_configuration(made, tmp_path):
    folder = shutil.copytree(made("whisper")[2].parent / "model", tmp_path / "model")
    for name, forced in (("config.json", [[1, 34], [2, 36]]), (options.CONFIG_FILE, None)):
        settings = json.loads((folder / name).read_text()) | {"forced_decoder_ids": forced}
        (folder / name).write_text(json.dumps(settings))
    model, features = type(made("whisper")[0]).from_pretrained(folder), torch.randn(16, 8, 100)
    result = jobs.optimize(folder, {"input_features": features}, tmp_path, generate=True, precision="fp32")
    expected = model.generate(features[:1])[0].tolist()
    assert expected != made("whisper")[0].generate(features[:1])[0].tolist()
    new = nnexport.load(result.path, threads=1).generate(input_features=features[:1].numpy())[0].tolist()
    assert [x for x in new if x != 30] == [x for x in expected if x != 30]


@slow
def test_an_example_answer_names_its_recording(made, tmp_path):
    (recordings := tmp_path / "recordings").mkdir()
    for n, sound in enumerate(np.random.default_rng(0).uniform(-1, 1, (4, 8000))):
        soundfile.write(recordings / f"{n}.wav", sound, 16000)
    folder = made("whisper")[2].parent / "model"
    report = jobs.optimize(folder, recordings, tmp_path, generate=True, precision="fp32").report
    items = {pair.item for pair in report.answers.examples}
    assert len(items) == 3 and items < {f"{n}.wav" for n in range(4)}


@slow
def test_run_transcribes_a_folder(made, tmp_path):
    (model, tokenizer, folder), expected = made("whisper"), []
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    (recordings := tmp_path / "recordings").mkdir()
    for name, seconds in (("a.wav", 0.6), ("b.wav", 2.7)):
        sound = np.random.default_rng(0).uniform(-1, 1, int(16000 * seconds)).astype(np.float32)
        soundfile.write(recordings / name, sound, 16000, "FLOAT")
        whole = {"truncation": False, "padding": "longest"} if seconds > 1 else {}
        features = extractor(sound, sampling_rate=16000, return_tensors="pt", **whole).input_features
        tokens = model.generate(features, return_timestamps=seconds > 1)[0]
        expected.append(tokenizer.decode(tokens[tokens < 30]))
    with pytest.raises(SystemExit, match="0"):
        cli.main(["run", str(folder), "--data", str(recordings), "-o", str(out := tmp_path / "out.jsonl")])
    assert [json.loads(line)["text"] for line in out.read_text().splitlines()] == expected
