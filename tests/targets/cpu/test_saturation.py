"""The shipped file must give the same answers on CPUs with and without VNNI."""

import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from tests.jobs import ALL_INT8, op_types, optimize, run_plain
from tests.support import Net

RUN = """
import sys, numpy, onnxruntime
for folder in sys.argv[1:]:
    session = onnxruntime.InferenceSession(folder + "/model.onnx")
    numpy.save(folder + "/y.npy", session.run(None, {"x": numpy.load(folder + "/x.npy")})[0])
"""


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """Weights of one sign and inputs near the top of their range: the worst case for 16-bit sums."""
    torch.manual_seed(0)
    convolutions = [
        nn.Conv2d(3, 5, 7, 2, 3),
        nn.Conv2d(5, 32, 3),
        nn.Conv2d(32, 32, 3, groups=32),
        nn.Conv2d(32, 16, 3, groups=2),
        nn.Conv2d(16, 16, 1),
    ]
    body = nn.Sequential(*(part for conv in convolutions for part in (conv, nn.ReLU())), nn.Flatten())

    def forward(m, x):
        features = m.body(x)
        return torch.cat([features, m.head(features)], 1)

    model = Net(forward, body=body, head=nn.Linear(64, 8))
    with torch.no_grad():
        for weight in model.parameters():
            weight.uniform_(0.8, 1).div_(weight[0].numel())
    x = 1 - torch.rand(32, 3, 16, 16) / 4
    return optimize(model, x, tmp_path_factory.mktemp("saturation"), skip=ALL_INT8, max_kl="off"), x[:2]


def test_no_pair_of_stored_weights_can_saturate(shipped):
    graph = onnx.load(shipped[0].path / "model.onnx").graph
    tensors = {t.name: onnx.numpy_helper.to_array(t).astype(int) for t in graph.initializer}
    rows = [tensors[n.input[1]].T for n in graph.node if n.op_type == "MatMulIntegerToFloat"]
    weights = [tensors[n.input[3]] for n in graph.node if n.op_type == "QLinearConv"]
    rows += [np.moveaxis(w, 1, -1).reshape(len(w), -1) for w in weights if w.shape[1] > 1]
    assert len(rows) == 5
    for weight in rows:
        pairs = weight[:, : weight.shape[1] // 2 * 2].reshape(len(weight), -1, 2)
        assert 100 < np.abs(pairs.sum(-1)).max() <= 128


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"),
    reason="needs qemu-x86_64 to emulate a CPU without VNNI",
)
def test_an_emulated_cpu_without_vnni_agrees(shipped, tmp_path):
    result, x = shipped
    assert op_types(result).count("QLinearConv") == 5
    ours, doubled = (shutil.copytree(result.path, tmp_path / name) for name in ("ours", "doubled"))
    # The control: the same model with weights that use all 8 bits must go wrong there.
    model = onnx.load(doubled / "model.onnx")
    last = [node for node in model.graph.node if node.op_type == "QLinearConv"][-1]
    for tensor in model.graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        if tensor.name in last.input[3:5]:
            changed = (array * 2.0).clip(-127, 127) if array.dtype == np.int8 else array / 2
            tensor.CopyFrom(onnx.numpy_helper.from_array(changed.astype(array.dtype), tensor.name))
    onnx.save(model, doubled / "model.onnx")
    for folder in (ours, doubled):
        np.save(folder / "x.npy", x.numpy())
    subprocess.run(
        ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", RUN, ours, doubled],
        check=True,
        capture_output=True,
    )

    (here,) = run_plain(result, x=x)
    np.testing.assert_allclose(np.load(ours / "y.npy"), here, rtol=1e-5)
    assert not np.allclose(np.load(doubled / "y.npy"), here, rtol=0.03)
