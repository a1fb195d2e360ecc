"""Tiny models in the formats of the Hugging Face hub, and text for them."""

import numpy as np
import transformers

WORDS = [f"w{n}" for n in range(40)]


def sentences(count, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS, random.integers(2, 12))) for _ in range(count)]


def bert(folder, kind, longest=None, **settings):
    vocabulary = {word: n for n, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(
        vocab_size=45, max_position_embeddings=24, initializer_range=0.2, **sizes, **settings
    )
    model = kind(config).eval()
    model.save_pretrained(folder)
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=longest).save_pretrained(folder)
    return model
