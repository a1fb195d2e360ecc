import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import nnexport
from nnexport import models
from nnexport.export.editing import array
from nnexport.export.exporter import export
from nnexport.precision.calibrate import Calibration
from nnexport.precision.candidates import candidates
from nnexport.precision.forms import DYNAMIC, WEIGHT_ONLY
from nnexport.precision.plan import Plan
from nnexport.precision.weights import find_weights
from nnexport.results.records import Settings
from nnexport.targets import cpu
from nnexport.targets.cpu.linears import BLOCKWISE
from tests.graph.rolling.support import TIME, Net2, packed
from tests.jobs import error, optimize


def lowered(exported, form):
    kernels = cpu.Cpu(Settings()).kernels
    weights = find_weights(exported, kernels)
    return cpu.lower(
        exported, Plan({w.name: candidates(w, [form], Calibration(), kernels)[form] for w in weights})
    )


def test_no_two_neighbouring_products_of_an_lstm_overflow_16_bits():
    model = nn.LSTM(65, 64, bidirectional=True)
    with torch.no_grad():
        model.weight_ih_l0.abs_()  # the worst case: neighbours never cancel
        model.weight_hh_l0[5] = 0
    graph, _ = packed(model, input=torch.randn(TIME, 2, 65))
    nodes = ir.traversal.RecursiveGraphIterator(lowered(export(graph), DYNAMIC).graph)
    products = [node for node in nodes if node.op_type == "MatMulIntegerToFloat"]
    assert len(products) == 4
    for node in products:
        values = array(node.inputs[1]).astype(np.int64)  # (input, output)
        assert np.abs(255 * (values[0:64:2] + values[1:64:2])).max() <= np.iinfo(np.int16).max
        assert np.median(np.abs(values).max(0)) > 64, "seven bits would have done as much"
        assert array(node.inputs[3]).shape == (256,) and (array(node.inputs[3]) > 0).all()


def _mixed(self, x, lengths):
    y = pack_padded_sequence(self.first(x)[0], lengths, enforce_sorted=False)
    y, state = self.gru(self.rnn(self.lstm(y)[0])[0])
    return pad_packed_sequence(y, total_length=x.shape[0])[0], state


@pytest.fixture(scope="module")
def mixed():
    torch.manual_seed(0)
    parts = {"lstm": nn.LSTM(8, 8), "rnn": nn.RNN(8, 8), "gru": nn.GRU(8, 8, bidirectional=True)}
    model = Net2(_mixed, first=models.TextbookGRU(3, 8), **parts)
    graph, _ = packed(model, x=torch.randn(TIME, 2, 3), y=torch.tensor([4, 2]))
    return graph, export(graph), {"x": torch.randn(20, 3, 3).numpy(), "y": np.array([20, 1, 7])}


def run(file, batch):
    return onnxruntime.InferenceSession(ir.to_proto(file).SerializeToString()).run(None, batch)


@pytest.mark.parametrize("form", [DYNAMIC, BLOCKWISE, WEIGHT_ONLY], ids=str)
def test_every_form_stays_close_to_the_original(mixed, form):
    graph, exported, batch = mixed
    file = lowered(exported, form)
    assert sum(node.op_type == "Scan" for node in file.graph) == (5 if form.integer else 0)
    for expected, actual in zip(graph.original(batch).values(), run(file, batch), strict=True):
        assert 1e-5 < error(expected, actual) < 0.02


@pytest.mark.parametrize("form", [DYNAMIC, BLOCKWISE], ids=str)
def test_a_row_depends_neither_on_the_others_nor_on_its_padding(mixed, form):
    _, exported, batch = mixed
    file, x = lowered(exported, form), batch["x"].copy()
    x[:, :2] *= 1000
    x[7:, 2] = -999
    for before, after in zip(run(file, batch), run(file, batch | {"x": x}), strict=True):
        np.testing.assert_array_equal(before[:, 2], after[:, 2])


@pytest.mark.parametrize("start", [0.0, 0.5])
def test_only_a_state_of_zeros_is_left_to_the_kernel(start):
    def forward(self, x, y):
        h = x.new_full((4, x.shape[1], 8), start)
        return self.lstm(x + y, (h, torch.zeros_like(h)))[1]

    model = Net2(forward, lstm=nn.LSTM(3, 8, num_layers=2, bidirectional=True))
    graph, _ = packed(model, x=torch.randn(TIME, 2, 3), y=torch.randn(TIME, 2, 3))
    file = cpu.lower(export(graph), Plan())
    states = [sum(x is not None for x in node.inputs[5:]) for node in file.graph if node.op_type == "LSTM"]
    assert states == [int(start != 0)] * 2
    batch = {name: torch.randn(3, 5, 3).numpy() for name in "xy"}
    outputs = onnxruntime.InferenceSession(ir.to_proto(file).SerializeToString()).run(None, batch)
    for expected, actual in zip(graph.original(batch).values(), outputs, strict=True):
        assert error(expected, actual) < 1e-5


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = models.TextbookLSTM(16, 64, batch_first=True)
        self.mix, self.head = nn.Linear(128, 64), nn.Linear(64, 8)

    def forward(self, x, state):
        y, state = self.rnn(x, state)
        h, out = torch.zeros_like(y[:, 0]), []
        for step in y.flip(1).unbind(1)[::-1]:
            h = self.mix(torch.cat([step, h], 1)).sin()
            out.append(self.head(h))
        return y, state, torch.stack(out, 1)


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("tagger")
    data = [
        {"x": torch.randn(4, 12, 16), "state": (torch.randn(4, 64), torch.randn(4, 64))} for _ in range(32)
    ]
    return optimize(Tagger().eval(), data, folder).report, folder / "result"


def test_the_report_lists_each_gate_once_and_shows_the_error_at_each_step(tagger):
    report, _ = tagger
    layers = {layer.name: layer for layer in report.layers}
    assert len(layers) == len(report.layers)
    for gate in models.TextbookLSTM.gate_names:
        layer = layers[f"rnn.{gate}"]
        assert (layer.status, layer.into, layer.precision) == ("absorbed", "rnn", "int8")
    assert layers["mix"].precision == "int8"
    for name in ("rnn", "head"):
        layer = layers[name]
        assert layer.status == "measured" and 0 < layer.error < 0.05
        as_stored = float(f"{layer.error:.3g}")  # a step's error has three digits
        assert len(layer.step_error) == 12 and min(layer.step_error) <= as_stored <= max(layer.step_error)


def test_chunks_that_pass_the_state_on_equal_the_whole_sequence(tagger):
    session = nnexport.load(tagger[1])
    x, h = torch.randn(1, 30, 16).numpy(), np.zeros((1, 64), np.float32)
    whole, *_ = session(x=x, state_0=h, state_1=h).values()
    c, chunks = h, []
    for chunk in np.split(x, [1, 11], axis=1):
        y, h, c, _ = session(x=chunk, state_0=h, state_1=c).values()
        chunks.append(y)
    assert error(whole, np.concatenate(chunks, 1)) < 0.02
