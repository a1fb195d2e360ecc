import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.jobs import op_types, optimize, run_plain


class Attend(nn.Module):
    """Every way of calling attention, in one model so that it is exported once."""

    def forward(self, q, k, mask):
        attend, bias = F.scaled_dot_product_attention, torch.where(mask, 0.5, -torch.inf)
        return (
            attend(q, k, k),
            attend(q, k, k, is_causal=True, scale=0.3),
            attend(q, k, k, attn_mask=mask[:, None]),
            attend(q, k, k, attn_mask=mask[:, None, :1]),
            attend(q, k, k, attn_mask=bias[:, None]),
            attend(q, k[:, :2], k[:, 2:], enable_gqa=True),
            attend(q[:, 0], k[:, 0], k[:, 1], attn_mask=mask),
        )


def inputs(batch, queries, keys):
    mask = torch.rand(batch, queries, keys) > 0.4
    mask[0, 0] = False  # this query may attend to nothing
    return {"q": torch.randn(batch, 4, queries, 8), "k": torch.randn(batch, 4, keys, 8), "mask": mask}


@pytest.mark.parametrize("fused", [True, False])
def test_attention_matches_torch_without_a_nan_guard(tmp_path, fused):
    skip = ["tune_speed"] if fused else ["fuse_kernels"]
    shapes = ["q=batch,4,queries,8", "k=batch,4,keys,8", "mask=batch,queries,keys:bool"]
    result = optimize(Attend(), inputs(4, 5, 6), tmp_path, precision="fp32", skip=skip, input=shapes)
    assert op_types(result).count("Attention") == (6 if fused else 0)
    assert "IsNaN" not in op_types(result)
    for given in (inputs(3, 7, 4), inputs(1, 1, 9)):
        for actual, expected in zip(run_plain(result, **given), Attend()(**given), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5)


class Padded(nn.Module):
    """Each way of writing "may not attend", for a causal model."""

    def forward(self, q, real):
        allowed = real[:, None, None] & torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).tril()
        lowest = torch.finfo(q.dtype).min
        masks = [allowed, *(torch.where(allowed, 0.0, fill) for fill in (-torch.inf, lowest, -1e9))]
        masks.append(torch.where(real[:, None, None], 0.0, lowest) + masks[2])  # overflows in places
        return [F.scaled_dot_product_attention(q, q.cos(), q.sin(), mask) for mask in masks]


@pytest.mark.parametrize("skip", ["tune_speed", pytest.param("fuse_kernels", marks=pytest.mark.slow)])
def test_rows_that_see_nothing_match_torch_though_no_sample_has_one(tmp_path, skip):
    data = {"q": torch.randn(4, 2, 5, 8), "real": torch.ones(4, 5, dtype=torch.bool)}
    shapes = ["q=batch,2,time,8", "real=batch,time:bool"]
    result = optimize(Padded(), data, tmp_path, precision="fp32", skip=skip, input=shapes)
    assert op_types(result).count("Attention") == (5 if skip == "tune_speed" else 0)
    given = {"q": torch.randn(3, 2, 7, 8), "real": torch.arange(7) >= torch.tensor([[0], [3], [7]])}
    for actual, expected in zip(run_plain(result, **given), Padded()(**given), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
