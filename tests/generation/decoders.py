"""Small language models, written as their authors write them. None has code for a cache."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from nnexport import models

VOCABULARY, WIDTH, HEADS, LIMIT = 61, 32, 4, 96


def future(length):
    return torch.arange(length) > torch.arange(length)[:, None]


def fused(_, q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def tril_buffer(layer, q, k, v):
    length = q.size(2)
    scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
    return F.softmax(scores.masked_fill(layer.tril[:, :, :length, :length] == 0, float("-inf")), dim=-1) @ v


def added_triu(_, q, k, v):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    mask = torch.full((q.shape[2], q.shape[2]), -math.inf).triu(1)
    return torch.matmul(F.softmax((q @ k.mT / 3 + mask).float(), -1).type_as(q), v)


def einsum_where(_, q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q * 0.5, k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k)
    weights = torch.where(future(q.shape[1]), torch.finfo(q.dtype).min, scores).softmax(-1)
    return torch.einsum("bhqk,bkhd->bhqd", weights, v)


def heads_in_batch(_, q, k, v):
    shape = q.shape
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    scores = torch.baddbmm(future(shape[2]) * -1e4, q, k.transpose(1, 2), alpha=0.3)
    return torch.bmm(scores.softmax(2), v).view(shape)


def written_softmax(_, q, k, v):
    scores = q @ k.mT - 1e9 * torch.ones(q.shape[2], q.shape[2]).triu(1)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def window(_, q, k, v):
    distance = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
    return F.scaled_dot_product_attention(q, k, v, (distance >= 0) & (distance < 7), enable_gqa=True)


def window_when_long(layer, q, k, v):
    if q.shape[2] <= 40:
        return fused(layer, q, k, v)
    return F.scaled_dot_product_attention(q, k, v, torch.ones(q.shape[2], q.shape[2]).tril().triu(-39).bool())


def alibi(_, q, k, v):
    slopes = 2.0 ** -torch.arange(1, HEADS + 1)
    scores = q @ k.mT / 3 + slopes[:, None, None] * torch.arange(q.shape[2])
    return scores.masked_fill(future(q.shape[2]), -math.inf).softmax(-1) @ v


def capped(_, q, k, v):
    return (5 * torch.tanh(q @ k.mT / 5)).masked_fill(future(q.shape[2]), -1e30).softmax(-1) @ v


def unmasked(_, q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


def one_ahead(_, q, k, v):
    return (q @ k.mT + torch.full((q.shape[2], q.shape[2]), -math.inf).triu(2)).softmax(-1) @ v


def in_chunks(_, q, k, v):
    chunk = torch.arange(q.shape[2]) // 70
    return F.scaled_dot_product_attention(q, k, v, (chunk == chunk[:, None]) & ~future(q.shape[2]))


def angles(x, width):
    return torch.outer(torch.arange(x.shape[2]).float(), 100 ** -(torch.arange(0, width, 2) / width))


def rotate_halves(x):
    both = torch.cat([angles(x, x.shape[3])] * 2, -1)
    first, second = x.chunk(2, -1)
    return x * both.cos() + torch.cat([-second, first], -1) * both.sin()


def rotate_pairs(x):
    cos, sin = angles(x, x.shape[3]).cos(), angles(x, x.shape[3]).sin()
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def rotate_complex(x):
    turns = torch.polar(torch.ones_like(angles(x, x.shape[3])), angles(x, x.shape[3]))
    return torch.view_as_real(
        torch.view_as_complex(x.reshape(*x.shape[:3], -1, 2).contiguous()) * turns
    ).flatten(3)


def rotate_first_half(x):
    return torch.cat([rotate_halves(x[..., :4]), x[..., 4:]], -1)


def rotate_last_half(x):
    return torch.cat([x[..., :4], rotate_halves(x[..., 4:])], -1)


class Layer(nn.Module):
    def __init__(self, attend, rotate, kv_heads, width):
        super().__init__()
        self.attend, self.rotate, self.head_width = attend, rotate or (lambda x: x), width // HEADS
        self.norm1, self.norm2 = nn.RMSNorm(width), nn.LayerNorm(width)
        self.q, self.out = nn.Linear(width, width), nn.Linear(width, width)
        self.k, self.v = (nn.Linear(width, kv_heads * self.head_width) for _ in range(2))
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        if attend is tril_buffer:
            self.register_buffer("tril", torch.ones(LIMIT, LIMIT).tril().view(1, 1, LIMIT, LIMIT))

    def forward(self, x):
        rows, length, width = x.shape
        h = 2 * self.norm1(x)
        q, k, v = (
            f(h).view(rows, length, -1, self.head_width).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        y = self.attend(self, self.rotate(q), self.rotate(k), v)
        x = x + self.out(y.transpose(1, 2).contiguous().view(rows, length, width))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    """Its positions are learned unless they are rotary. `mix` is applied after the first layer."""

    def __init__(self, attend=fused, rotate=None, kv_heads=HEADS, width=WIDTH, depth=1, mix=None, last=False):
        super().__init__()
        self.tokens, self.mix, self.last = nn.Embedding(VOCABULARY, width), mix, last
        self.positions = None if rotate else nn.Embedding(LIMIT, width)
        self.layers = nn.ModuleList(Layer(attend, rotate, kv_heads, width) for _ in range(depth))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, idx, targets=None):
        x = self.tokens(idx)
        if self.positions:
            x = x + self.positions(torch.arange(0, idx.size(1), dtype=torch.long, device=idx.device))
        for layer in self.layers:
            x = self.mix(layer(x)) if self.mix else layer(x)
        return self.head(x[:, [-1], :] if self.last else x), None


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class TimeFirst(nn.Module):
    """torch's own layers, with the mask as an argument and flat log-probabilities."""

    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(VOCABULARY, WIDTH), models.SinusoidalPositions(WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 48)
        self.decoder = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, src):
        mask = nn.Transformer.generate_square_subsequent_mask(src.size(0))
        return F.log_softmax(self.decoder(self.layer(self.positions(self.embedding(src)), mask)), dim=-1)


class HidesPadding(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.positions = models.LearnedPositions(LIMIT, WIDTH, batch_first=True)
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)

    def forward(self, ids):
        x = self.positions(self.embedding(ids))
        return self.head(x + self.attention(x, x, x, ids == 3, attn_mask=future(ids.shape[1]))[0])


class Recurrent(nn.Module):
    """It starts from a learned state."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(WIDTH, VOCABULARY)
        self.gru = nn.GRU(16, WIDTH, 2, batch_first=True)
        self.start = nn.Parameter(torch.randn(2, 1, WIDTH))

    def forward(self, x):
        y, state = self.gru(self.embedding(x), self.start.expand(-1, x.shape[0], -1).contiguous())
        return self.head(y), state


class GivenState(Recurrent):
    def forward(self, x, hidden):
        y, hidden = self.gru(self.embedding(x), hidden)
        return self.head(y.reshape(-1, WIDTH)), hidden


class OwnCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.cell = nn.Linear(WIDTH, WIDTH)

    def forward(self, ids):
        x, steps = self.embedding(ids), []
        h = x.new_zeros(x.shape[0], WIDTH)
        for t in range(x.shape[1]):
            h = 0.7 * h + torch.sin(self.cell(h) + x[:, t])
            steps.append(h)
        return self.head(torch.stack(steps, 1))


class Convolution(nn.Module):
    """Along the sequence. It looks only back if 4 zeros stand before the first position."""

    def __init__(self, padding, before):
        super().__init__()
        self.conv, self.before = nn.Conv1d(WIDTH, WIDTH, 3, padding=padding, dilation=2, groups=4), before

    def forward(self, x):
        y = F.pad(x.mT, (self.before, 0)) if self.before else x.mT
        return x + self.conv(y)[..., : x.shape[1]].mT


class Translator(nn.Module):
    """The reference blocks, with one table for both languages and the head."""

    def __init__(self, width=WIDTH, vocabulary=VOCABULARY):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.positions = models.SinusoidalPositions(width, batch_first=True)
        self.encoder = models.TransformerEncoderLayer(width, HEADS, 48, batch_first=True)
        self.decoder = models.TransformerDecoderLayer(width, HEADS, 48, batch_first=True)

    def forward(self, src, tgt):
        memory = self.encoder(self.positions(4 * self.embedding(src)), src_key_padding_mask=src == 0)
        x = self.positions(4 * self.embedding(tgt))
        x = self.decoder(x, memory, memory_key_padding_mask=src == 0, tgt_is_causal=True)
        return x @ self.embedding.weight.T


def pretrained(kind, **settings):
    """A small Hugging Face model with random weights, large enough that positions and masks matter."""
    import transformers

    sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": 2}
    sizes |= {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    task = "SpeechSeq2Seq" if kind == "whisper" else "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    for weight in model.parameters():
        if weight.ndim == 2:
            nn.init.normal_(weight, std=0.2)
    return model


LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 128}
DECODERS = {
    "fused": GPT,
    "tril buffer, last logits only": lambda: GPT(tril_buffer, last=True),
    "rotary halves, grouped queries": lambda: GPT(added_triu, rotate_halves, kv_heads=2, depth=2),
    "rotary pairs, window": lambda: GPT(window, rotate_pairs, kv_heads=1),
    "complex rotary": lambda: GPT(fused, rotate_complex),
    "partly rotary": lambda: GPT(einsum_where, rotate_first_half),
    "rotary in the last features": lambda: GPT(heads_in_batch, rotate_last_half),
    "written softmax, odd width": lambda: GPT(written_softmax, width=20),
    "window only when long": lambda: GPT(window_when_long),
    "alibi": lambda: GPT(alibi),
    "capped scores": lambda: GPT(capped),
    "hides its padding": HidesPadding,
    "causal convolution": lambda: GPT(mix=Convolution(0, 4)),
    "convolution that is cut": lambda: GPT(mix=Convolution(4, 0)),
    "reference, learned": lambda: models.TransformerLM(VOCABULARY, WIDTH, HEADS, 1, max_length=LIMIT),
    "reference, sinusoidal": lambda: models.TransformerLM(
        VOCABULARY, WIDTH, HEADS, 1, positions="sinusoidal"
    ),
    **{
        cell: lambda cell=cell: models.CharLM(VOCABULARY, WIDTH, 2, cell=cell)
        for cell in ("rnn", "lstm", "gru", "textbook_rnn", "textbook_lstm", "textbook_gru")
    },
    "learned start": Recurrent,
    "own cell": OwnCell,
    "gpt2": lambda: pretrained("gpt2", n_positions=LIMIT),
    "llama": lambda: pretrained("llama", **LLAMA),
    "mistral": lambda: pretrained("mistral", **LLAMA, sliding_window=30),
    "qwen3": lambda: pretrained("qwen3", **LLAMA, head_dim=16),
    "gemma2": lambda: pretrained(
        "gemma2", **LLAMA, head_dim=8, sliding_window=30, attn_implementation="eager"
    ),
    "gpt_neox": lambda: pretrained("gpt_neox", intermediate_size=48, max_position_embeddings=128),
    "opt": lambda: pretrained("opt", ffn_dim=48, word_embed_proj_dim=WIDTH, max_position_embeddings=LIMIT),
    "bloom": lambda: pretrained("bloom"),
    "lfm2": lambda: pretrained("lfm2", **LLAMA, layer_types=["conv", "full_attention"], block_multiple_of=8),
    "dynamic rotary": lambda: pretrained(
        "llama", **LLAMA, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    ),
    "longrope": lambda: pretrained(
        "phi3",
        **LLAMA | {"max_position_embeddings": 512, "original_max_position_embeddings": 128},
        rope_parameters={
            "rope_type": "longrope",
            "short_factor": [1.0, 1.5, 2.0, 3.0],
            "long_factor": [4.0] * 4,
        },
    ),
}
_LAYERS = {"encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
_LAYERS |= {"decoder_attention_heads": HEADS, "decoder_start_token_id": 1}
TWO_PARTS = {
    "t5": {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 2, "decoder_start_token_id": 1},
    "bart": _LAYERS | {"max_position_embeddings": LIMIT},
    "whisper": _LAYERS | {"num_mel_bins": 8, "max_source_positions": 20, "max_target_positions": LIMIT},
}


def samples(length=12):
    return torch.randint(4, VOCABULARY, (16, length))


@torch.no_grad()
def logits_of(model, ids):
    y = model(ids)
    return y if torch.is_tensor(y) else y[0]


def greedy(model, prompt, count):
    """Without any cache."""
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(logits_of(model, torch.tensor([ids]))[0, -1].argmax()))
    return ids[len(prompt) :]
