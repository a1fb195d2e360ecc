"""Sums over many values are as accurate in the file as in torch, whatever the number of threads."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nnexport.export.exporter import export
from nnexport.precision.plan import Plan
from nnexport.targets.cpu import lower
from tests.graph.rolling.support import Net2
from tests.jobs import ALL_INT8, Residual, error, op_types, optimize
from tests.support import Net, captured, captured_static


def opened(model, threads=1):
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    return ort.InferenceSession(ir.to_proto(model).SerializeToString(), options)


def all_nodes(model):
    return list(ir.traversal.RecursiveGraphIterator(model.graph))


SCALE, SHIFT = torch.tensor([0.5, 2]), torch.tensor([1.0, -1])
SUMS = {
    "sum": lambda x: x.sum(),
    "mean": lambda x: x.mean((2, 3), keepdim=True),
    "mean of axes that lie apart": lambda x: x.mean((0, 2)),
    "mean over tokens": lambda x: x.flatten(2).transpose(1, 2).mean(1),
    "nansum": lambda x: x.nansum((1, 2, 3)),
    "einsum": lambda x: torch.einsum("bchw->bc", x),
    "cumsum": lambda x: x.flatten(2).cumsum(-1),
    "var": lambda x: x.var((2, 3)),
    "std": lambda x: x.std((1, 2, 3), correction=0),
    "L1 norm": lambda x: x.norm(1, (2, 3)),
    "L2 norm": lambda x: F.normalize(x.flatten(1)),
    "logsumexp": lambda x: (x - 305).logsumexp((2, 3)),
    "logsumexp of -inf": lambda x: (x - torch.inf).logsumexp((2, 3)).exp() + 1,
    "adaptive pool": lambda x: F.adaptive_avg_pool2d(x, 1),
    "group norm": lambda x: F.group_norm(x, 1, SCALE.to(x), SHIFT.to(x)),
    "instance norm": lambda x: F.instance_norm(x, weight=SCALE.to(x), bias=SHIFT.to(x)),
    "batch norm without statistics": lambda x: F.batch_norm(x, None, None, training=True),
}


@pytest.fixture(scope="module")
def sums():
    model = Net(lambda _, x: [f(x) for f in SUMS.values()])
    return opened(lower(export(captured(model, x=290 + torch.randn(3, 2, 5, 7))), Plan()))


@pytest.mark.parametrize("size", [(2, 2, 9, 4), (1, 2, 1024, 1536), (1, 2, 1_500_007, 1)], ids=str)
def test_a_sum_over_a_dynamic_axis_keeps_its_digits(sums, size):
    x = 290 + torch.randn(size)
    for (name, f), actual in zip(SUMS.items(), sums.run(None, {"x": x.numpy()}), strict=True):
        # Rounding a mean of 290 to float32 moves a normalized value by 2e-5.
        assert error(f(x.double()), actual) < (1e-4 if "norm" in name and "L" not in name else 2e-6), name


def test_a_long_fixed_axis_needs_no_branch():
    x = 290 + torch.randn(1, 1 << 21)
    model = Net(lambda _, x: [x.mean(1), F.layer_norm(x, [1 << 21]), x.cumsum(1)])
    file = lower(export(captured_static(model, x=x)), Plan())
    assert "If" not in {node.op_type for node in file.graph}
    for expected, actual in zip(model(x.double()), opened(file).run(None, {"x": x.numpy()}), strict=True):
        assert error(expected, actual) < 1e-4


def test_a_short_fixed_axis_stays_one_operation():
    file = lower(
        export(captured(Net(lambda m, x: m.fc(x).mean(1), fc=nn.Linear(4, 64)), x=torch.randn(3, 4))), Plan()
    )
    assert [node.op_type for node in file.graph] == ["Gemm", "ReduceMean"]


def test_a_global_pool_stays_in_int8(tmp_path):
    result = optimize(
        Residual(), torch.randn(40, 3, 32, 32), tmp_path, skip=ALL_INT8, max_drift=1, max_kl="off"
    )
    assert "QLinearGlobalAveragePool" in op_types(result)


def _in_place(x, cell):
    y = x.new_zeros(16, 8)
    y.index_put_((cell,), x, accumulate=True)
    return y


SCATTERS = {
    "rows": lambda x, cell: x.new_ones(16, 8).index_put((cell,), x, accumulate=True),
    "in place": _in_place,
    "from the end": lambda x, cell: x.new_zeros(16, 8).index_put((cell - 16,), x, True),
    "a grid": lambda x, cell: x.new_zeros(4, 4, 8).index_put((cell // 4, cell % 4), x, True),
    "broadcast": lambda x, cell: x.new_zeros(16, 8).index_put((cell[:, None], torch.arange(8)), x, True),
    "one value": lambda x, cell: x.new_zeros(16).index_put((cell,), torch.tensor(1.0), True),
    "columns": lambda x, cell: torch.ops.aten.index_put(x.new_zeros(8, 16), [None, cell], x.T, True),
    "index_add": lambda x, cell: x.new_zeros(16, 8).index_add(0, cell, x),
    "scatter_add": lambda x, cell: x.new_zeros(16, 8).scatter_add(0, cell[:, None].expand_as(x), x),
    "scatter_reduce": lambda x, cell: x.new_zeros(16).scatter_reduce(0, cell, x[:, 0], "amax"),
    "bincount": lambda x, cell: cell.bincount(x[:, 0], minlength=16),
}


def test_threads_lose_nothing_at_a_repeated_index():
    model = Net2(lambda _, x, cell: [f(x, cell) for f in SCATTERS.values()])
    file = lower(export(captured(model, x=torch.randn(20, 8), y=torch.randint(16, (20,)))), Plan())
    assert not [node for node in all_nodes(file) if node.op_type == "ScatterND"]  # its threads share cells
    x, cell, session = torch.randint(9, (50_000, 8)).float(), torch.randint(16, (50_000,)), opened(file, 2)
    for _ in range(5):
        results = session.run(None, {"x": x.numpy(), "y": cell.numpy()})
        for (name, f), actual in zip(SCATTERS.items(), results, strict=True):
            np.testing.assert_array_equal(actual, f(x, cell), name)
