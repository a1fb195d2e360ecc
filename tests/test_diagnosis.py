"""If the float export differs, the warning names the operation whose own error matters."""

import onnx_ir as ir
import onnxruntime
import pytest
import torch

from nnexport.export.diagnosis import why_different
from nnexport.export.exporter import export
from tests.jobs import optimize
from tests.support import Net, captured


def warning(forward, data, folder):
    report = optimize(Net(forward).eval(), data, folder, precision="fp32").report
    (text,) = [text for text in report.warnings if "Even in fp32" in text]
    return text


@pytest.mark.filterwarnings("ignore::nnexport.DriftWarning")
def test_rounding_that_a_sine_amplifies(tmp_path):
    def forward(_, x):
        phase = (x * 0.5).tanh()
        return (phase * 1e6).sin()

    text = warning(forward, torch.randn(4, 200), tmp_path)
    assert "rounds aten.tanh" in text and "phase = " in text


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::nnexport.DriftWarning")
def test_the_phase_of_a_spectrum(tmp_path):
    def forward(_, x):
        spectrum = torch.stft(x, 60, 15, window=torch.hann_window(60), return_complex=True)
        return spectrum.angle()

    assert "spectrum = " in warning(forward, torch.randn(4, 600), tmp_path)


def test_a_wrong_operation_is_told_from_one_whose_error_does_no_harm():
    def forward(_, x):
        faint = 1e-7 * x.sin()
        return (faint + x.tanh()).exp()

    graph = captured(Net(forward), x=torch.randn(2, 50))
    graph.sample, exported = graph.example, export(graph)
    for node in exported.model.graph:
        node.op_type = {"Sin": "Cos", "Tanh": "Atan"}.get(node.op_type, node.op_type)

    def opened(model):
        session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
        names = [y.name for y in session.get_outputs()]
        return lambda batch: dict(zip(names, session.run(None, batch), strict=True))

    assert "other values than PyTorch for aten.tanh" in why_different(graph, exported, opened)
