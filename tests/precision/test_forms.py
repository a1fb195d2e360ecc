import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch

from nnexport.precision.forms import QParams, QuantizedWeight, WeightFormat
from nnexport.precision.plan import Plan
from nnexport.precision.rounding import round_weight
from nnexport.targets import cpu
from nnexport.targets.cpu.linears import FORMS
from tests.jobs import error, lone_linear


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_the_error_that_a_form_predicts_is_that_of_its_lowering(form):
    matrix, x = torch.randn(24, 256).numpy(), torch.randn(40, 256) * torch.linspace(0.1, 2, 256)
    values, scale = round_weight(matrix, np.arange(256).reshape(-1, 2))
    weight = QuantizedWeight(form, values, scale, input=QParams.spanning(-4, 5))
    model = ir.to_proto(cpu.lower(lone_linear(matrix), Plan({"weight": weight}))).SerializeToString()
    (actual,) = onnxruntime.InferenceSession(model).run(None, {"x": x.numpy()})

    predicted = form.round_input(x, weight).numpy() @ (values * weight.row_scale()).T
    assert error(predicted, actual) < 0.1 * error(x.numpy() @ matrix.T, actual)


def test_rounding_keeps_to_the_formats_bits():
    matrix = np.float32([[1, -0.5, 0.26, -1]])
    values, scale = round_weight(matrix, np.zeros((0, 2), int), weight_format=WeightFormat(bits=3))
    assert values.tolist() == [[3, -2, 1, -3]] and scale == pytest.approx(1 / 3)
