"""Per-token layers skip padding only where that is proven, and the file is then right for any mask."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nnexport.jobs.remeasure import drift
from nnexport.targets.cpu import padding
from tests.jobs import ALL_INT8, error, layers, op_types, optimize, run_plain
from tests.support import mostly_slow, shaken

WIDTH, HEADS, LENGTH = 16, 2, 9


@pytest.fixture(autouse=True)
def small_layers_count(monkeypatch):
    monkeypatch.setattr(padding, "_OVERHEAD", 0)


def fused(q, k, v, real):
    return F.scaled_dot_product_attention(q, k, v, real[:, None, None])


def filled(q, k, v, real):
    return (q @ k.transpose(-1, -2) / 3).masked_fill(~real[:, None, None], -1e9).softmax(-1) @ v


def added(q, k, v, real):
    scores = torch.einsum("bhid,bhjd->bhij", q, k) + (1 - real.float())[:, None, None] * -1e4
    return torch.einsum("bhij,bhjd->bhid", scores.softmax(-1), v)


def both_ways(q, k, v, real):
    seen = real[:, None, :, None] & real[:, None, None]
    return torch.where(seen, q @ k.mT, torch.finfo().min).softmax(-1) @ v


def rotary(q, k, v, real):
    angle = torch.arange(q.shape[2])[:, None] * 0.3
    q, k = (x * angle.cos() + torch.cat(x.chunk(2, -1)[::-1], -1) * angle.sin() for x in (q, k))
    return fused(q, k, v, real)


def softly(q, k, v, real):
    return (q @ k.mT + -3.0 * (~real)[:, None, None]).softmax(-1) @ v


def first(x, real):
    return x[:, 0]


def last(x, real):
    return x[:, -1]


def mean(x, real):
    return (x * real[..., None]).sum(1) / real.sum(1, keepdim=True).clamp(min=1)


def weighted(x, real):
    return (x[..., :1].masked_fill(~real[..., None], -1e9).softmax(1) * x).sum(1)


def largest(x, real):
    return x.masked_fill(~real[..., None], -9).amax(1)


class Block(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.norm = attend, nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.feed = nn.Sequential(nn.Linear(WIDTH, 40), nn.GELU(), nn.Linear(40, WIDTH))

    def forward(self, x, real):
        y = self.norm(x)
        q, k, v = (part(y).unflatten(2, (HEADS, -1)).transpose(1, 2) for part in (self.q, self.k, self.v))
        x = x + self.out(self.attend(q, k, v, real).transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Builtin(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 40, batch_first=batch_first)
        self.turn = (lambda x: x) if batch_first else (lambda x: x.transpose(0, 1))

    def forward(self, x, real):
        return self.turn(self.layer(self.turn(x), src_key_padding_mask=~real))


class Encoder(nn.Module):
    def __init__(self, attend, pool):
        super().__init__()
        self.embed, self.pool = nn.Embedding(50, WIDTH), pool
        self.blocks = nn.ModuleList((Block if callable(attend) else Builtin)(attend) for _ in range(2))
        shaken(self)

    def forward(self, ids, mask):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x, mask != 0)
        return self.pool(x, mask != 0)


def samples(count=32):
    mask = (torch.arange(LENGTH) < torch.randint(2, LENGTH + 1, (count, 1))).long()
    return {"ids": torch.randint(1, 50, (count, LENGTH)) * mask, "mask": mask}


def odd_masks():
    """Left padding, holes, an empty row and a full one, at another length."""
    mask = torch.tensor([[0, 0, 0, 1, 1, 1], [1, 0, 1, 0, 0, 1], [0] * 6, [1] * 6, [0, 1, 0, 0, 0, 0]])
    return {"ids": torch.randint(50, mask.shape), "mask": mask}


def outcome(result):
    (entry,) = (x for x in result.report.passes if x.name == "skip_padding")
    return entry


def assert_exact(result, model, inputs):
    with torch.enable_grad():  # keeps torch's own layers off their fused path
        np.testing.assert_allclose(run_plain(result, **inputs)[0], model(**inputs).detach(), atol=3e-5)


CASES = [(fused, first), (filled, mean), (added, last), (both_ways, largest), (rotary, mean)]
CASES += [(True, mean), (False, first), (softly, first), (fused, weighted)]


@pytest.mark.parametrize("case", mostly_slow(CASES, [(fused, first), (filled, mean)]))
def test_the_file_is_right_for_any_mask(tmp_path, case):
    model = Encoder(*case)
    result = optimize(model, samples(), tmp_path, precision="fp32")
    assert outcome(result).applied and "NonZero" in op_types(result)
    for inputs in (odd_masks(), samples(), {name: x[2:3] for name, x in odd_masks().items()}):
        assert_exact(result, model, inputs)
    linears = [x for x in result.report.layers if x.type == "Linear"]
    assert linears and all(x.status == "measured" and x.error < 1e-4 for x in linears)
    assert all(x.error < 1e-4 for x in result.report.layers if x.status == "measured")


def test_the_padding_is_left_out_in_int8_and_each_layer_is_measured(tmp_path):
    model, data = Encoder(filled, mean), samples(96)
    result = optimize(model, data, tmp_path, skip=ALL_INT8)
    assert outcome(result).applied and error(model(**data), run_plain(result, **data)[0]) < 0.03
    for report in (result.report, drift(model, result.path, data=samples())):
        assert all(0 < layers(report)[f"blocks.1.{x}"].local_error < 0.05 for x in ("k", "out", "feed.0"))


@pytest.mark.slow
def test_a_pool_that_ignores_the_mask_is_refused(tmp_path):
    model = Encoder(fused, lambda x, _: x.mean(1))
    result = optimize(model, samples(), tmp_path, precision="fp32")
    assert not outcome(result).applied and "ReduceMean" in outcome(result).reason
    assert_exact(result, model, odd_masks())


def test_padded_outputs_are_kept_until_the_user_gives_them_up(tmp_path):
    model, inputs = Encoder(fused, lambda x, _: x), odd_masks()
    result = optimize(model, samples(), tmp_path, precision="fp32")
    assert not outcome(result).applied and "zero_padding=True" in outcome(result).reason
    assert_exact(result, model, inputs)

    result = optimize(model, samples(), tmp_path, precision="fp32", zero_padding=True)
    assert outcome(result).applied and drift(model, result.path, data=samples()).ok
    assert_exact(result, lambda ids, mask: model(ids, mask) * mask[..., None], inputs)
