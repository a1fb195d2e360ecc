"""Which linear layers may have a fixed scale, and which read the raw input."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nnexport.export.exporter import export
from nnexport.precision.weights import Weight, find_weights
from nnexport.results.records import Settings
from nnexport.targets.cpu import Cpu
from tests.support import Net, captured


def _root_mean_square(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def _standardized(x):
    return 2 * (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6)


def _attended(x):
    return (x @ x.mT).softmax(-1) @ x


# What each layer reads. `x` is the model's input, `h` a linear layer's result, `n` that after a LayerNorm.
NORMALIZED = {
    "layer_norm": lambda x, h, n: n,
    "activation": lambda x, h, n: F.gelu(n) * n.sigmoid(),
    "rms_norm": lambda x, h, n: _root_mean_square(h),
    "written_out": lambda x, h, n: _standardized(h),
    "unit_length": lambda x, h, n: F.normalize(h, dim=-1),
    "attention": lambda x, h, n: _attended(n),
    "gated_by_input": lambda x, h, n: F.layer_norm(h * (x > 0), (8,)),
    "mean": lambda x, h, n: n.mean(1),
}
UNBOUNDED = {
    "hidden": lambda x, h, n: h.relu(),
    "residual": lambda x, h, n: n + h,
    "norm_of_input_and_block": lambda x, h, n: F.layer_norm(F.layer_norm(x + h, (8,)) + n, (8,)),
    "rms_norm_of_input_and_block": lambda x, h, n: _root_mean_square(2 * x + h),
    "sum": lambda x, h, n: n.sum(1),
    "product_over_time": lambda x, h, n: n.mT @ n,
    "exponential": lambda x, h, n: n.exp(),
    "quotient": lambda x, h, n: n / n.flip(-1),
    "other_norm": lambda x, h, n: h * torch.rsqrt(n.pow(2).mean(-1, keepdim=True)),
    "squared_norm": lambda x, h, n: h / h.pow(2).mean(-1, keepdim=True),
}
RAW = {
    "scaled": lambda x, h, n: ((x - 3) / 2).flip(1),
    "norm_of_input": lambda x, h, n: F.layer_norm(x, (8,)),
    "joined": lambda x, h, n: torch.cat([x[..., :4], n[..., :4]], -1),
}
READS = NORMALIZED | UNBOUNDED | RAW


@pytest.fixture(scope="module")
def exported():
    def forward(m, x):
        h = m.first(x)
        return [getattr(m, f"on_{name}")(read(x, h, m.norm(h))) for name, read in READS.items()]

    heads = {f"on_{name}": nn.Linear(8, 4) for name in READS}
    return export(
        captured(Net(forward, first=nn.Linear(8, 8), norm=nn.LayerNorm(8), **heads), x=torch.randn(2, 5, 8))
    )


def found(exported, calibrated):
    return list(find_weights(exported, Cpu(Settings()).kernels, calibrated=calibrated))


def test_only_what_follows_a_normalization_counts_as_bounded(exported):
    assert {x.layers[0] for x in found(exported, True) if x.normalized} == {f"on_{x}" for x in NORMALIZED}


def test_without_data_no_layer_on_the_raw_input_is_rounded(exported):
    refused = {x.layers[0] for x in found(exported, False) if not isinstance(x, Weight)}
    assert refused == {"first", *(f"on_{name}" for name in RAW)}
