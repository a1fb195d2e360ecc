"""A result is right in the oldest ONNX Runtime that it claims, and claims no newer one than it needs."""

import subprocess
from typing import Any, NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nnexport.results.folder import read_report
from nnexport.runtimes.onnxruntime import VERSION
from nnexport.runtimes.versions import parsed
from tests.generation.decoders import Translator, samples
from tests.jobs import ALL_INT8, Residual, mlp, optimize
from tests.support import Net
from tools import old_runtimes

pytestmark = pytest.mark.slow

INT8 = {"skip": ALL_INT8, "max_drift": 1, "max_kl": "off"}
EXACT = {"precision": "fp32"}


class Case(NamedTuple):
    model: nn.Module
    inputs: dict[str, torch.Tensor]
    options: dict[str, Any]
    needs: str
    tolerance: float


def _wide_integers(_, x):
    gaps = x[:, -1:] - x
    return [
        gaps.clamp(min=0),
        gaps.clamp(-5, 2**32),
        gaps.sign(),
        x.maximum(x.flip(1)),
        x.amax(1),
        -(-x).min(),
    ]


def _pressures(model, x):
    centred = x - x.mean(-1, keepdim=True)
    by_hand = centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()
    return [by_hand, F.layer_norm(x + model.fc(by_hand), [64]), F.instance_norm(x[:, None])]


def _long_sums(_, x):
    return [x.mean(1), x.cumsum(1), x.logsumexp(1), F.avg_pool1d(x, 4, 3, ceil_mode=True)]


def _masked_by_head(model, x):
    x = model.fc(x).unflatten(2, (4, 16)).transpose(1, 2)
    return F.scaled_dot_product_attention(x, x[:, :2, :5], x[:, 2:, :5], x[:1, :, :, :5], enable_gqa=True)


def _cases():
    torch.manual_seed(0)
    times = 1_700_000_000_000 + torch.randint(2**33, (16, 12))
    pressures = Net(_pressures, fc=nn.Linear(64, 64))
    pool = nn.AvgPool1d(3, 2, padding=1, ceil_mode=True)
    attention = Net(_masked_by_head, fc=nn.Linear(6, 64))
    pair = {"src": samples(), "tgt": samples(7)}
    return {
        "wide integers": Case(Net(_wide_integers), {"x": times}, EXACT, "1.18", 0),
        "pressures": Case(pressures, {"x": 1013 + 0.3 * torch.randn(16, 64)}, EXACT, "1.18", 1e-3),
        "long sums": Case(Net(_long_sums), {"x": torch.rand(8, 20_000)}, EXACT, "1.18", 1e-6),
        "fp16": Case(mlp(16, 32, 4), {"input": torch.randn(40, 16)}, {"precision": "fp16"}, "1.18", 3e-3),
        "int8": Case(Residual(), {"x": torch.randn(40, 3, 32, 32)}, INT8, "1.18", 0.02),
        "pool": Case(pool, {"input": torch.randn(8, 2, 10)}, EXACT, "1.21", 1e-6),
        "attention": Case(
            attention, {"x": torch.randn(8, 9, 6)}, EXACT | {"input": "x=batch,9,6"}, "1.23", 1e-5
        ),
        "two files": Case(Translator(), pair, INT8 | {"generate": True}, "1.24", 0.02),
    }


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Each case by its result's folder, and the outputs of those in the installed release."""
    if VERSION < (1, 24):
        pytest.skip("an older ONNX Runtime gets other files")
    cases = {}
    for name, case in _cases().items():
        result = optimize(case.model.eval(), case.inputs, tmp_path_factory.mktemp(name), **case.options)
        assert result.report.ok and result.report.needs.onnxruntime == case.needs, name
        cases[result.path] = case
    return cases, _outputs(None, cases)


def _outputs(packages, cases):
    inputs = {}
    for path, case in cases.items():
        specs = read_report(path).inputs
        inputs[path] = {spec.name: x.numpy() for spec, x in zip(specs, case.inputs.values(), strict=True)}
    return old_runtimes.outputs_in(packages, inputs)


# The oldest that each case claims, and the one before it.
@pytest.mark.parametrize("release", ["1.18.1", "1.20.1", "1.21.1", "1.22.1", "1.23.2", "1.24.4"])
def test_a_release_gives_the_right_values_just_if_the_result_claims_it(results, release):
    try:
        packages = old_runtimes.installed(release, old_runtimes.CACHE)
    except subprocess.CalledProcessError:
        pytest.skip(f"pip cannot install ONNX Runtime {release} here")
    cases, expected = results
    for path, actual in _outputs(packages, cases).items():
        error, case = old_runtimes.worst_error(expected[path], actual), cases[path]
        assert (error <= case.tolerance) == (parsed(release) >= parsed(case.needs)), (path.parent.name, error)
