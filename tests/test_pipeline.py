import copy
import dataclasses
import json

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nnexport
from nnexport.jobs import pipeline
from nnexport.runtimes import scratch
from tests.jobs import Residual, error, mlp, optimize, run_plain
from tests.support import Net


@dataclasses.dataclass
class Prediction:
    logits: torch.Tensor
    extras: dict


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.fc = nn.Embedding(20, 8), nn.Linear(8, 5)

    def forward(self, ids, state, *, mask, unused=None):
        hidden = (self.table(ids) * mask[..., None]).sum(1) + state[0] * state[1]
        logits = self.fc(hidden)
        return Prediction(logits, {"best": logits.argmax(-1), "pair": (hidden, None, state[0])})


def several_inputs(batch, length):
    state = (torch.randn(batch, 8), torch.randn(batch, 8))
    return {
        "ids": torch.randint(20, (batch, length)),
        "state": state,
        "mask": torch.rand(batch, length) > 0.3,
    }


def test_nested_integer_and_keyword_inputs_and_outputs(tmp_path):
    model = Several()
    result = optimize(model, [several_inputs(3, 6), several_inputs(2, 4)], tmp_path, precision="fp32")
    assert [entry.name for entry in result.report.inputs] == ["ids", "state_0", "state_1", "mask"]
    given = several_inputs(5, 9)
    expected = model(**given)
    flat = {
        "ids": given["ids"],
        "mask": given["mask"],
        "state_0": given["state"][0],
        "state_1": given["state"][1],
    }
    outputs = nnexport.load(result.path)(**{name: x.numpy() for name, x in flat.items()})
    assert list(outputs) == ["logits", "extras_best", "extras_pair_0", "extras_pair_2"]
    assert error(expected.logits, outputs["logits"]) < 1e-5
    np.testing.assert_array_equal(outputs["extras_best"], expected.extras["best"])
    rewritten = result.module(**given)
    assert isinstance(rewritten, Prediction)
    torch.testing.assert_close(rewritten.extras, expected.extras)


def test_the_callers_model_is_left_alone_and_the_result_runs_in_torch(tmp_path):
    model = Residual().train()
    before = copy.deepcopy(model)
    result = optimize(model, torch.randn(16, 3, 16, 16), tmp_path)
    x = torch.randn(3, 3, 20, 20)
    expected = before.eval()(x)
    torch.testing.assert_close(result.module(x), expected)
    torch.testing.assert_close(torch.compile(result.module, fullgraph=True, backend="aot_eager")(x), expected)
    program = torch.export.export(result.module, (x,), dynamic_shapes={"x": {0: torch.export.Dim("n")}})
    torch.testing.assert_close(program.module()(x[:2]), expected[:2])
    for weight in result.module.buffers():
        weight.zero_()
    assert model.training
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_the_report_agrees_with_an_outside_measurement(tmp_path):
    model, x = mlp(32, 64, 10), torch.randn(2000, 32)
    result = optimize(model, x[:1000], tmp_path, stock=True)
    stored = json.loads((result.path / "report.json").read_text())
    assert stored["format"] == 1 and sorted(p.name for p in result.path.iterdir()) == [
        "model.onnx",
        "report.html",
        "report.json",
    ]
    (y,) = run_plain(result, input=x[1000:])
    kl = F.kl_div(torch.tensor(y).log_softmax(1), model(x[1000:]).softmax(1), reduction="batchmean").item()
    assert stored["outputs"][0]["error"] == pytest.approx(error(model(x[1000:]), y), rel=0.2)
    assert stored["outputs"][0]["kl"] == pytest.approx(kl, rel=0.3)
    assert {"pass", "layers", "applied", "reason"} <= set(stored["passes"][0])
    assert any(check["name"] == "batch of size 3" and check["passed"] for check in stored["checks"])


def test_the_same_inputs_give_the_same_file(tmp_path):
    model = nn.Sequential(nn.Conv1d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(48, 64))
    x = torch.randn(16, 3, 8)
    files = [
        (optimize(model, x, tmp_path, input="input=batch,3,8").path / "model.onnx").read_bytes()
        for _ in range(2)
    ]
    assert files[0] == files[1]


def test_ragged_data_on_an_axis_that_must_be_fixed(tmp_path):
    model = Net(lambda m, x: m.fc(x) / int(x.shape[1]), fc=nn.Linear(4, 4))
    with pytest.raises(nnexport.InputError, match="Axis 1 of x has to be fixed"):
        optimize(model, [torch.randn(2, 5, 4), torch.randn(2, 7, 4)], tmp_path)


def test_a_batch_size_that_the_code_freezes_becomes_one(tmp_path):
    model = Net(lambda m, x: m.fc(x.reshape(int(x.shape[0]), -1)), fc=nn.Linear(6, 4))
    report = optimize(model, torch.randn(8, 2, 3), tmp_path, precision="fp32").report
    assert report.ok and report.inputs[0].shape[0] == 1 and "int(x.shape[0])" in report.inputs[0].fixed[0]


def test_declared_axes_are_kept(tmp_path):
    result = optimize(Residual(), None, tmp_path, input="x=n,3,16,width", precision="fp32")
    dims = onnx.load(result.path / "model.onnx").graph.input[0].type.tensor_type.shape.dim
    assert [dim.dim_param or dim.dim_value for dim in dims] == ["n", 3, 16, "width"]


def test_a_model_that_gives_nan_fails(tmp_path):
    model = Net(lambda m, x: (m.fc(x) + 1).sqrt(), fc=nn.Linear(4, 4))
    x = torch.randn(16, 4) * torch.linspace(0.01, 30, 16)[:, None]
    with pytest.warns(nnexport.DriftWarning, match="NaN"):
        assert not optimize(model, x, tmp_path, precision="fp32").report.ok


def test_an_interrupted_run_leaves_the_earlier_result(tmp_path, monkeypatch):
    result = optimize(mlp(4, 4), torch.randn(4, 4), tmp_path, precision="fp32")
    before = {file.name: file.read_bytes() for file in result.path.iterdir()}

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(pipeline, "assembled", interrupt)
    with pytest.raises(KeyboardInterrupt):
        optimize(mlp(4, 8), torch.randn(4, 4), tmp_path, precision="fp32")
    assert {file.name: file.read_bytes() for file in result.path.iterdir()} == before
    assert [path.name for path in tmp_path.iterdir()] == ["result"]


def test_a_result_with_external_data_can_be_moved(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "_INLINE_BYTES", 0)
    model, x = mlp(64, 64, 8), torch.randn(32, 64)
    moved = optimize(model, x, tmp_path).path.rename(tmp_path / "elsewhere")
    assert (moved / "model.onnx.data").stat().st_size >= 64 * 64
    assert nnexport.assert_within_budget(model, moved, x).layers[0].status == "measured"


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"precision": "int4"}, "precision="),
        ({"target": "tpu"}, "target="),
        ({"skip": ["fold"]}, "fold_batchnorm"),
        ({"max_drift": float("nan")}, "max_drift="),
        ({"max_kl": "tight"}, "max_kl="),
        ({"threads": 0}, "threads="),
    ],
)
def test_bad_options(tmp_path, option, message):
    with pytest.raises(nnexport.InputError, match=message):
        nnexport.optimize(mlp(4, 4), out=tmp_path / "result", **option)


def test_a_model_that_adapts_itself_to_a_small_input_is_not_spoilt_by_probes(tmp_path):
    def forward(m, x):
        if x.shape[1] < m.window:
            m.window = x.shape[1]
        return m.fc(x[:, : m.window]).sum(1)

    model, x = Net(forward, fc=nn.Linear(4, 4)), torch.randn(8, 12, 4)
    model.window = 6
    result = optimize(model, x, tmp_path, precision="fp32")
    assert result.report.ok and error(model(x), *run_plain(result, x=x)) < 1e-5


def test_a_loop_with_a_mask_is_compared_with_its_stock_export(tmp_path):
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.RNNCell(4, 6)

        def forward(self, x, mask):
            h = x.new_zeros(x.shape[0], 6)
            for t in range(x.shape[1]):
                h = torch.where(mask[:, t, None], self.cell(x[:, t], h), h)
            return h

    data = {"x": torch.randn(8, 12, 4), "mask": torch.rand(8, 12) < 0.7}
    report = optimize(Masked(), data, tmp_path, stock=True, precision="fp32").report
    assert report.ok and report.speed.shapes == {"x": [1, 5, 4], "mask": [1, 5]}


def test_an_output_padded_to_the_longest_sequence_leaves_the_rows_independent(tmp_path):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(4, 6)

        def forward(self, x, lengths):
            packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
            return nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]

    data = {"x": torch.randn(8, 12, 4), "lengths": torch.tensor([9, 12, 4, 7, 1, 12, 3, 8])}
    report = optimize(Tagger(), data, tmp_path, precision="fp32").report
    assert report.ok and report.data.total == 8
    assert [entry.shape[0] for entry in report.inputs] == ["batch", "batch"]


def test_a_size_that_a_flattening_head_sets_is_fixed(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(4 * 7 * 7, 5))
    x = torch.randn(8, 3, 16, 16)
    (entry,) = optimize(model, x, tmp_path, precision="fp32").report.inputs
    assert entry.shape == ["batch", 3, 16, 16] and "fails at other sizes" in entry.fixed[2]
    assert entry.largest == x.abs().max()


def test_drift_tells_of_a_changed_layer_inside_the_budget(tmp_path):
    model, x = mlp(16, 16, 16), torch.randn(32, 16)
    result = optimize(model, x, tmp_path, precision="fp32")
    assert not nnexport.assert_within_budget(model, result.path, x, threads=1).warnings
    model[0].weight.data *= 1.05
    (warning,) = nnexport.assert_within_budget(model, result.path, x, threads=1).warnings
    assert warning.startswith("0 adds 0.04") and "weights have changed" in warning
