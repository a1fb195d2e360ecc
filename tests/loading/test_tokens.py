"""Long texts get the ids of the library's own truncation, from a small part of the text."""

import random
from functools import cache

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from nnexport.loading.raw.tokens import truncated

PIECES = ["the", "quick", "brown", "foxes", "jumped", "over", "12345", "67", "naïve", "東京", "。", ","]
PIECES += ["...", "<s>", "🙂", "\n", "  ", "a" * 130]
KINDS = ["wordpiece", "bytes", "unigram", "no_words"]


def text(words, seed=0, joint=" "):
    return joint.join(random.Random(seed).choices(PIECES, k=words))


@cache
def trained(kind):
    options = {"vocab_size": 120, "special_tokens": ["<u>", "<s>", "</s>"], "show_progress": False}
    if kind == "wordpiece":
        own, trainer = Tokenizer(models.WordPiece(unk_token="<u>")), trainers.WordPieceTrainer(**options)
        own.normalizer, own.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        own.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 1))
    elif kind == "unigram":
        own, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(unk_token="<u>", **options)
        own.pre_tokenizer = pre_tokenizers.Metaspace()
        own.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 1))
    else:
        own, trainer = Tokenizer(models.BPE(unk_token="<u>")), trainers.BpeTrainer(**options)
        own.pre_tokenizer = pre_tokenizers.ByteLevel() if kind == "bytes" else pre_tokenizers.Metaspace()
    own.train_from_iterator([text(300)], trainer)
    if kind == "no_words":
        own.pre_tokenizer = pre_tokenizers.Metaspace(split=False, prepend_scheme="first")
    return own.to_str()


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("longest", [64, 65])
@pytest.mark.parametrize("kind", KINDS)
def test_the_ids_are_those_of_the_librarys_truncation(kind, longest, side):
    ours, theirs = Tokenizer.from_str(trained(kind)), Tokenizer.from_str(trained(kind))
    theirs.enable_truncation(longest, direction=side)
    texts = ["", text(3), text(18), text(400, 1), text(450, 2), text(300, 3, ""), "a" * 1501, "fox " * 500]
    texts += [" " * 3000 + "fox", "123" * 500 + "4", "東京" * 1500, "." * 3001, "<s>" * 1000]
    for item in [*([x] for x in texts), *([x, y] for x in texts[:5] for y in texts[:6])]:
        (actual, cut), expected = truncated(ours, item, longest, side), theirs.encode(*item)
        assert (actual.ids, actual.type_ids) == (expected.ids, expected.type_ids)
        assert cut == (len(ours.encode(*item)) > longest)
        assert len(actual.overflowing) <= 3


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", KINDS)
def test_little_of_a_long_text_is_tokenized(kind, side):
    own, sizes = Tokenizer.from_str(trained(kind)), []

    class Watched:
        num_special_tokens_to_add, post_process = own.num_special_tokens_to_add, own.post_process

        def encode(self, *texts, **options):
            sizes.append(sum(map(len, texts)))
            return own.encode(*texts, **options)

    encoding, cut = truncated(Watched(), ["the fox", text(50_000)], 64, side)
    assert (len(encoding), cut) == (64, True) and sum(sizes) < 20_000
