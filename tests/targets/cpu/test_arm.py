"""Each form keeps the budget on an emulated Arm CPU, with and without the dot-product instructions."""

import shutil
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from nnexport import models
from nnexport.precision.forms import DYNAMIC, STATIC, WEIGHT_ONLY
from nnexport.targets.cpu import linears
from tests.gpu_models import case
from tests.jobs import ALL_INT8, error, optimize, run_plain

ROOT = Path(__file__).parents[3] / ".venv-arm"
CPUS = {"neoverse-n1": True, "cortex-a72": False}  # whether each has the dot product
RUN = """
import ctypes, sys, numpy, onnxruntime
print(bool(ctypes.CDLL(None).getauxval(16) >> 20 & 1))
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session, feeds = onnxruntime.InferenceSession("model.onnx", options), dict(numpy.load("feeds.npz"))
y, *present = session.run(None, feeds)
if present:  # a decoder takes one step more, through its cache
    feeds |= dict(zip([name for name in feeds if name.startswith("past")], present))
    y = session.run(None, feeds | dict(numpy.load("step.npz")))[0]
numpy.save(sys.argv[1], y)
"""
SCORERS = {
    "convolutions": ("residual", STATIC),
    "static": ("transformer", STATIC),
    "dynamic": ("transformer", DYNAMIC),
    "blockwise": ("transformer", linears.BLOCKWISE),
    "weight-only": ("transformer", WEIGHT_ONLY),
    "dynamic recurrences": ("recurrent", DYNAMIC),
    "blockwise recurrences": ("recurrent", linears.BLOCKWISE),
}
DECODERS = {"int8 decoder": ("int8", 0.1), "int4 decoder": ("int4", 0.3)}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (ROOT.is_dir() and shutil.which("qemu-aarch64")),
        reason="needs qemu-user, and .ci/arm-root run once",
    ),
]


def scorer(folder, name, form):
    model, data = case(name, 64)
    with mock.patch.object(linears, "FORMS", tuple(dict.fromkeys([form, WEIGHT_ONLY]))):
        result = optimize(model, data, folder, skip=ALL_INT8)
    assert form.name in {layer.lowering for layer in result.report.layers}
    inputs = {key: x[:6].clone() for key, x in data.items()}
    if name == "residual":
        inputs["x"][0] *= 3  # it takes the float branch
    np.savez(result.path / "feeds.npz", **inputs)
    return result, model(*inputs.values()).detach().numpy(), run_plain(result, **inputs)[0]


def decoder(folder, precision, max_drift):
    model, ids = (
        models.TransformerLM(200, 128, 4, 1, positions="sinusoidal").eval(),
        torch.randint(200, (48, 16)),
    )
    model.scale = 1.0  # else a token's own logit dwarfs all others
    result = optimize(model, ids, folder, generate=True, precision=precision, max_drift=max_drift)
    assert result.report.precision == precision

    def feeds(start, end):
        spans = {"input_ids": ids[:6, start:end], "position_ids": torch.arange(start, end).expand(6, -1)}
        return spans | {"attention_mask": torch.ones(6, end, dtype=torch.int64)}

    past = {f"past_key_values.0.{part}": np.zeros((6, 4, 0, 32), np.float32) for part in ("key", "value")}
    np.savez(result.path / "feeds.npz", **feeds(0, 15), **past)
    np.savez(result.path / "step.npz", **feeds(15, 16))
    return result, model(ids[:6])[:, -1:].detach().numpy(), run_plain(result, **feeds(0, 16), **past)[0]


@pytest.mark.parametrize("name", [*SCORERS, *DECODERS])
def test_a_form_keeps_the_budget(name, tmp_path):
    made = scorer(tmp_path, *SCORERS[name]) if name in SCORERS else decoder(tmp_path, *DECODERS[name])
    result, expected, on_x86 = made
    environment = {
        "PYTHONHOME": f"{ROOT}/usr",
        "PYTHONPATH": f"{ROOT}/packages",
        "ORT_DISABLE_TELEMETRY": "1",
    }
    for cpu, has_dot_product in CPUS.items():
        emulator = [shutil.which("qemu-aarch64"), "-cpu", cpu, "-L", ROOT, ROOT / "usr/bin/python3.11"]
        done = subprocess.run(
            [*emulator, "-c", RUN, cpu], cwd=result.path, env=environment, capture_output=True, text=True
        )
        assert (done.returncode, done.stdout.strip()) == (0, str(has_dot_product)), done.stderr
        actual, settings = np.load(result.path / f"{cpu}.npy"), result.report.settings
        log_p, log_q = (torch.tensor(y).log_softmax(-1) for y in (expected, actual))
        assert F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1).mean() < settings.max_kl
        assert error(expected, actual) < min(settings.max_drift, 1.5 * error(expected, on_x86))
