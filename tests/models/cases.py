"""Every reference layer, as a case that knows how to build it and what to feed it. A new layer is one line.

model = case.build()                     # eval mode, with no weight left at zero or one
inputs = case.inputs(batch=4, length=7)  # tensors keyed by forward's argument names
model(**inputs, **case.options)          # options: forward's arguments that are not tensors
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn

from nnexport import models

B, T, S = "batch", "time", "source"  # The source is the other sequence in cross-attention.
VOCAB = 11

_NO_BIAS = (
    {"bias": False} if "bias" in inspect.signature(nn.BatchNorm2d).parameters else {}
)  # not in torch 2.11


@dataclass(frozen=True)
class Input:
    shape: tuple  # Numbers, and names for the axes that vary.
    fill: Callable = torch.randn

    def make(self, sizes, dtype, device):
        tensor = self.fill(tuple(sizes.get(axis, axis) for axis in self.shape))
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    def axes(self):
        return {index: axis for index, axis in enumerate(self.shape) if isinstance(axis, str)}


def floats(*shape):
    return Input(shape)


def ids(*shape):
    return Input(shape, lambda shape: torch.randint(VOCAB, shape))


def padding(*shape):
    """True past each sample's length, which is at least one."""
    return Input(shape, lambda s: torch.arange(s[-1]) > torch.randint(s[-1], (*s[:-1], 1)))


def future(*shape):
    return Input(shape, lambda shape: torch.ones(shape, dtype=torch.bool).triu(1))


@dataclass(frozen=True)
class Case:
    name: str
    layer: type
    args: tuple
    kwargs: dict
    specs: dict  # An Input for each tensor argument of forward, or a pair of them for an LSTM's state.
    options: dict = field(default_factory=dict)

    @property
    def twin(self):
        return getattr(nn, self.layer.__name__, None)

    @property
    def loops(self):
        """Whether forward has a Python loop over time, which a plain torch.export unrolls."""
        return self.layer in LOOPING

    def build(self, dtype=torch.float32, device="cpu"):
        torch.manual_seed(0)
        return shaken(self.layer(*self.args, **self.kwargs)).to(device, dtype).eval()

    def build_twin(self, dtype=torch.float32, device="cpu"):
        """The torch.nn layer, with the weights that `build` gives."""
        twin = self.twin(*self.args, **self.kwargs)
        twin.load_state_dict(self.build().state_dict())
        return twin.to(device, dtype).eval()

    def inputs(self, batch=3, length=5, dtype=torch.float32, device="cpu"):
        sizes = {B: batch, T: length, S: length + 2}
        return self.map_specs(lambda spec: spec.make(sizes, dtype, device))

    def axes(self):
        """For each input, {axis: "batch", "time" or "source"}."""
        return self.map_specs(Input.axes)

    def map_specs(self, function):
        return {
            name: tuple(map(function, spec)) if isinstance(spec, tuple) else function(spec)
            for name, spec in self.specs.items()
        }


@torch.no_grad()
def shaken(model):
    """Move the tensors that start constant (biases, scales, statistics), where a mistake would not show."""
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.min() == tensor.max():
            tensor.add_(torch.rand_like(tensor).sub(0.5) / math.sqrt(math.prod(tensor.shape[1:])))
    return model


def case(name, specs, *args, options=None, **kwargs):
    """`name` is the layer's, then any "-variant". A lone Input goes to the argument `input`."""
    layer = getattr(models, name.partition("-")[0])
    return Case(
        name, layer, args, kwargs, specs if isinstance(specs, dict) else {"input": specs}, options or {}
    )


LOOPING = {getattr(models, style + cell) for style in ("", "Textbook") for cell in ("RNN", "LSTM", "GRU")}
LOOPING.add(models.CharLM)

ROWS, SIGNAL, IMAGE = floats(B, 8), floats(B, 4, T), floats(B, 4, 9, 8)
SEQUENCE, TIME_MAJOR, TOKENS = floats(B, T, 8), floats(T, B, 8), {"ids": ids(B, T)}
QKV = {"query": SEQUENCE, "key": floats(B, S, 8), "value": floats(B, S, 8)}
QKV_TIME_MAJOR = {"query": TIME_MAJOR, "key": floats(S, B, 8), "value": floats(S, B, 8)}
QKV_SIZES = {"query": SEQUENCE, "key": floats(B, S, 5), "value": floats(B, S, 3)}
MASKS = {"key_padding_mask": padding(B, S), "attn_mask": future(T, S)}
DECODING = {"tgt": SEQUENCE, "memory": floats(B, S, 8), "tgt_mask": future(T, T)}
DECODING_PADDED = {
    "tgt": TIME_MAJOR,
    "memory": floats(S, B, 8),
    "memory_mask": future(T, S),
    "tgt_key_padding_mask": padding(B, T),
    "memory_key_padding_mask": padding(B, S),
}
H = floats(B, 6)

# One line a case reads better than the formatter's one line an argument.
# fmt: off
# ruff: noqa: E501
CASES = [
    case("Linear", SEQUENCE, 8, 6),
    case("Linear-no_bias", ROWS, 8, 6, bias=False),
    case("LowRankLinear", SEQUENCE, 8, 12, rank=2),
    case("LoRALinear", SEQUENCE, 8, 6, rank=2, alpha=4, dropout=0.1),
    case("Embedding", ids(B, T), VOCAB, 8),
    case("Dropout", SEQUENCE, 0.3),
    case("ReLU", SEQUENCE),
    case("GELU", SEQUENCE),
    case("GELU-tanh", SEQUENCE, "tanh"),
    case("SiLU", SEQUENCE),
    case("Mish", SEQUENCE),

    case("Conv1d", SIGNAL, 4, 6, 3, stride=2, padding=2, dilation=2, groups=2),
    case("Conv1d-same_even", SIGNAL, 4, 6, 4, padding="same"),
    case("Conv1d-circular", SIGNAL, 4, 6, 3, padding=1, padding_mode="circular"),
    case("Conv2d", IMAGE, 4, 6, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2),
    case("Conv2d-depthwise", IMAGE, 4, 4, 3, padding="valid", groups=4, bias=False),
    case("Conv2d-reflect", IMAGE, 4, 6, (2, 3), padding="same", dilation=(1, 2), padding_mode="reflect"),
    case("Conv2d-replicate", IMAGE, 4, 6, 3, padding=(2, 1), padding_mode="replicate"),
    case("UnfoldConv2d", IMAGE, 4, 6, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2),
    case("ConvTranspose1d", SIGNAL, 4, 6, 3, stride=2, padding=1, output_padding=1),
    case("ConvTranspose2d", IMAGE, 4, 6, (3, 2), stride=(2, 1), padding=(1, 0), groups=2, dilation=(1, 2)),
    case("ConvTranspose2d-output_size", IMAGE, 4, 2, 3, stride=2, padding=1, options={"output_size": (18, 15)}),

    case("MaxPool1d", SIGNAL, 2, padding=1),
    case("MaxPool1d-indices", SIGNAL, 2, stride=(3,), dilation=2, return_indices=True, ceil_mode=True),
    case("MaxPool2d", IMAGE, 3, stride=2, padding=1, dilation=(1, 2), ceil_mode=True),
    case("MaxPool2d-indices", IMAGE, 2, return_indices=True),
    case("AvgPool1d", SIGNAL, 3, stride=2, padding=1, count_include_pad=False),
    case("AvgPool2d", IMAGE, (3, 2), stride=2, padding=1, ceil_mode=True),
    case("AdaptiveAvgPool1d", SIGNAL, 3),
    case("AdaptiveAvgPool2d", IMAGE, (3, None)),
    case("AdaptiveMaxPool1d", SIGNAL, 2),
    case("AdaptiveMaxPool2d", IMAGE, (3, 2)),
    case("AdaptiveMaxPool2d-indices", IMAGE, 1, return_indices=True),

    case("BatchNorm1d", SIGNAL, 4, eps=1e-3, momentum=0.3),
    case("BatchNorm1d-cumulative", ROWS, 8, momentum=None, affine=False),
    case("BatchNorm2d", IMAGE, 4),
    case("BatchNorm2d-untracked", IMAGE, 4, track_running_stats=False, **_NO_BIAS),
    case("InstanceNorm1d", SIGNAL, 4),
    case("InstanceNorm2d", IMAGE, 4, affine=True, track_running_stats=True),
    case("GroupNorm", SIGNAL, 2, 4),
    case("LayerNorm", SEQUENCE, 8),
    case("LayerNorm-two_axes", IMAGE, (9, 8), eps=1e-3, bias=False),
    case("RMSNorm", {"x": SEQUENCE}, 8),

    case("RNNCell", {"input": ROWS, "hx": H}, 8, 6, nonlinearity="relu"),
    case("LSTMCell", {"input": ROWS, "hx": (H, H)}, 8, 6),
    case("GRUCell", {"input": ROWS, "hx": H}, 8, 6),
    case("GRUCell-no_state", ROWS, 8, 6, bias=False),
    case("RNN", TIME_MAJOR, 8, 6),
    case("RNN-deep", {"input": SEQUENCE, "hx": floats(4, B, 6)}, 8, 6, 2, "relu", batch_first=True, bidirectional=True),
    case("LSTM", TIME_MAJOR, 8, 6),
    case("LSTM-deep", {"input": SEQUENCE, "hx": (floats(4, B, 6),) * 2}, 8, 6, 2, batch_first=True, bidirectional=True),
    case("LSTM-projected", SEQUENCE, 8, 6, 2, bias=False, batch_first=True, proj_size=4),
    case("GRU", SEQUENCE, 8, 6, batch_first=True, bidirectional=True),
    case("GRU-deep", {"input": TIME_MAJOR, "hx": floats(2, B, 6)}, 8, 6, 2, dropout=0.25),
    case("TextbookRNN", TIME_MAJOR, 8, 6),
    case("TextbookLSTM", {"input": SEQUENCE, "hx": (H, H)}, 8, 6, batch_first=True),
    case("TextbookGRU", SEQUENCE, 8, 6, batch_first=True),

    case("MultiheadAttention", QKV_TIME_MAJOR, 8, 2),
    case("MultiheadAttention-masked", QKV | MASKS, 8, 2, batch_first=True, options={"need_weights": False}),
    case("MultiheadAttention-sizes", QKV_SIZES | {"attn_mask": floats(T, S)}, 8, 2, bias=False, kdim=5, vdim=3, batch_first=True),
    case("MultiheadAttention-extra_keys", QKV | MASKS, 8, 2, add_bias_kv=True, add_zero_attn=True, batch_first=True, options={"average_attn_weights": False}),
    case("SinusoidalPositions", SEQUENCE, 8, batch_first=True),
    case("LearnedPositions", TIME_MAJOR, 64, 8),
    case("TransformerEncoderLayer-post_ln", {"src": TIME_MAJOR, "src_mask": future(T, T)}, 8, 2, 16, 0.0),
    case("TransformerEncoderLayer-pre_ln", {"src": SEQUENCE, "src_key_padding_mask": padding(B, T)}, 8, 2, 16, 0.0, "gelu", batch_first=True, norm_first=True),
    case("TransformerDecoderLayer-post_ln", DECODING, 8, 2, 16, 0.0, batch_first=True),
    case("TransformerDecoderLayer-pre_ln", DECODING_PADDED, 8, 2, 16, 0.0, layer_norm_eps=1e-3, norm_first=True, bias=False),

    case("MLP", {"x": ROWS}, 8, [16, 12], 5, activation="silu", dropout=0.1),
    case("CNN", {"x": IMAGE}, 4, [6, 8], 5),
    case("ResNet", {"x": floats(B, 3, 16, 16)}, (1, 1), num_classes=5, width=4),
    case("ResNet-bottleneck", {"x": floats(B, 3, 16, 16)}, (2,), bottleneck=True, num_classes=5, width=4),
    case("TransformerLM", TOKENS, VOCAB, 8, 2, 2, max_length=64),
    case("TransformerLM-post_ln", TOKENS, VOCAB, 8, 2, 1, positions="sinusoidal", norm_first=False),
    case("CharLM-one_hot", TOKENS, VOCAB, 8),
    case("CharLM-embedded", TOKENS, VOCAB, 8, 2, cell="textbook_gru", embedding_dim=6),
]
# fmt: on

BY_NAME = {case.name: case for case in CASES}
