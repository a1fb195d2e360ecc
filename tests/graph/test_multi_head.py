import itertools

import numpy as np
import pytest
import torch
from torch import nn

from nnexport.graph.substitutes import Substitutes
from tests.jobs import op_types, optimize, run_plain
from tests.support import Net


def masks(queries, keys):
    padding = torch.arange(keys) >= torch.tensor([[keys], [2], [0]])
    causal = torch.ones(queries, keys, dtype=torch.bool).triu(1)
    yield from ({}, {"key_padding_mask": padding}, {"key_padding_mask": torch.randn(3, keys)})
    yield from ({"attn_mask": x} for x in (causal, torch.randn(queries, keys), torch.randn(6, queries, keys)))
    for hint in (False, True):
        yield {"attn_mask": causal, "is_causal": hint}
        yield {"attn_mask": causal, "is_causal": hint, "key_padding_mask": padding}


LAYERS = [{}, {"bias": False}, {"kdim": 6, "vdim": 6}, {"add_bias_kv": True}, {"add_zero_attn": True}]


@pytest.mark.parametrize(("options", "crossed"), list(itertools.product(LAYERS, (False, True))), ids=str)
def test_the_substitute_equals_torch(options, crossed):
    layer, x = nn.MultiheadAttention(8, 2, dropout=0.5, **options).eval(), torch.randn(5, 3, 8)
    for weight in layer.parameters():
        weight.data.normal_()
    memory = torch.randn(4, 3, layer.kdim) if crossed or layer.kdim != 8 else x
    for given in masks(len(x), len(memory)):
        expected, _ = layer(x, memory, memory, need_weights=False, **given)
        with Substitutes(for_speed=True):
            actual, _ = layer(x, memory, memory, need_weights=False, **given)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_an_encoder_layer_moves_no_data_around_its_attention(tmp_path):
    model = Net(lambda m, x: m.layer(x), layer=nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)).eval()
    result = optimize(model, torch.randn(8, 6, 16), tmp_path, precision="fp32")
    assert op_types(result).count("Attention") == 1 and not {"Reshape", "Transpose"} & set(op_types(result))
    x = torch.randn(3, 9, 16)
    np.testing.assert_allclose(*run_plain(result, x=x), model(x).detach(), atol=1e-5)
