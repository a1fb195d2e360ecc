"""Integer arithmetic, rounded quotients and ids: the file gives torch's values, or fails as torch does."""

import itertools
import math

import numpy as np
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nnexport
from tests.jobs import optimize, run_plain
from tests.support import Net, mostly_slow


class Pair(Net):
    def forward(self, a, b):
        return self.function(self, a, b)


def quotients(a, b):
    rounded = [torch.div(a, b, rounding_mode=mode) for mode in ("trunc", "floor")]
    return [*rounded, a // b, a % b, torch.fmod(a, b)]


def assert_exact(forward, data, firsts, seconds, folder):
    a, b = (torch.tensor(x, dtype=data.dtype) for x in zip(*itertools.product(firsts, seconds), strict=True))
    result = optimize(Pair(forward).eval(), {"a": data, "b": data.flip(0)}, folder, precision="fp32")
    for n, (y, actual) in enumerate(zip(forward(None, a, b), run_plain(result, a=a, b=b), strict=True)):
        np.testing.assert_array_equal(actual, y.numpy(), f"output {n}", strict=True)


@pytest.mark.parametrize("dtype", mostly_slow(["int64", "int32", "int16"], ["int64"]))
def test_quotients_of_integers(dtype, tmp_path):
    def forward(_, a, b):
        a, b = a.to(getattr(torch, dtype)), b.to(getattr(torch, dtype))
        return *quotients(a, b), *quotients(a, 3600), *quotients(a, -7), 100 % b

    most = int(np.iinfo(dtype).max)
    firsts = [
        sign * n for sign in (1, -1) for n in (0, 7, 3599, most, most // 3, most // 5 // 3600 * 3600 - 1)
    ]
    assert_exact(forward, torch.arange(1, 9), firsts, [1, -1, 7, -7, 3600, most], tmp_path)


def test_powers_of_integers(tmp_path):
    def forward(_, a, b):
        return a**b, a**0, a**1, a**2, a**5, a**39, 3**b

    assert_exact(
        forward, torch.arange(1, 9), [-3, -1, 0, 1, 2, 7, 10007], [-3, -2, 0, 1, 5, 22, 39, 64], tmp_path
    )


def test_quotients_of_floats(tmp_path):
    def forward(_, a, b):
        return [y for divisor in (b, 0.1, -3.0, 2, 0.25) for y in quotients(a, divisor)]

    firsts = [0, 0.5, 1, -1, 2.5, -1e-9, 6, 1e7 + 1, -16_777_215, 3e9, math.nan]
    assert_exact(forward, torch.arange(1, 9) * 1.37, firsts, [0.1, -0.1, 3, -3, 0, math.inf], tmp_path)


def in_a_loop(m, a, b):
    h = a[:, 0]
    for t in range(a.shape[1]):
        h = (m.linear(h) + a[:, t]).tanh()
        h = h * h.gather(1, b[:, t, None])
    return h


LOOKUPS = {
    "embedding": lambda m, a, b: m.table(b) + a,
    "a computed id": lambda m, a, b: m.table((b + 1) * 2 // 2 - 1) + a,
    "bag": lambda m, a, b: F.embedding_bag(b, m.table.weight) + a[:, 0],
    "index_select": lambda m, a, b: a.index_select(2, b[0]),
    "gather": lambda m, a, b: a.gather(2, b[..., None]),
    "scatter": lambda m, a, b: a.scatter(2, b[..., None], 1.0),
    "index_add": lambda m, a, b: a[0].T.index_add(0, b[0], a[0, :, :1] * a[0, :, 0]),
    "one_hot": lambda m, a, b: F.one_hot(b, 5) * a,
    "one_hot and a layer": lambda m, a, b: m.linear(F.one_hot(b, 5).float()) + a,
    "in a loop": in_a_loop,
}


def lookup(forward, folder):
    model = Pair(forward, table=nn.Embedding(5, 5), linear=nn.Linear(5, 5)).eval()
    data = {"a": torch.randn(8, 6, 5), "b": torch.randint(5, (8, 6))}
    result = optimize(model, data, folder, precision="fp32")
    assert result.report.ok
    return model, result, data["a"], data["b"]


@pytest.mark.parametrize("name", mostly_slow(LOOKUPS, ["embedding", "one_hot"]))
def test_an_id_outside_its_table_fails_in_a_plain_session(name, tmp_path):
    model, result, a, b = lookup(LOOKUPS[name], tmp_path)
    errors = ort.capi.onnxruntime_pybind11_state
    for wrong in (-1, -5, 5):
        b[0, 3] = wrong
        with pytest.raises((IndexError, RuntimeError)):
            model(a, b)
        with pytest.raises((errors.InvalidArgument, errors.Fail, errors.RuntimeException)):
            run_plain(result, a=a, b=b)


def test_indexing_still_counts_from_the_end(tmp_path):
    model, result, a, b = lookup(lambda m, a, b: m.table.weight[b] + a[:, b[0]], tmp_path)
    np.testing.assert_allclose(*run_plain(result, a=a, b=b - 5), model(a, b - 5).detach(), atol=1e-6)


def test_quotients_of_floats_in_openvino(tmp_path):
    pytest.importorskip("openvino")

    def forward(_, a, b):
        return [y for divisor in (b, 0.1, -3.0) for y in (a // divisor, a % divisor, a.fmod(divisor))]

    a = torch.cat([torch.arange(-500, 500) / 10, torch.randn(1000) * 1e4])
    b = torch.tensor([0.1, -0.7, 3, 2 * math.pi]).repeat(500)
    result = optimize(Pair(forward).eval(), {"a": a, "b": b}, tmp_path, target="openvino", precision="fp32")
    outputs = nnexport.load(result.path, threads=1)(a=a.numpy(), b=b.numpy())
    for y, actual in zip(forward(None, a, b), outputs.values(), strict=True):
        np.testing.assert_array_equal(actual, y.numpy())
