"""The caller's torch modes neither reach the job nor are changed by it."""

import torch
from torch import nn

import nnexport
from nnexport.jobs import inspection
from nnexport.workspace import ordinary_torch
from tests.jobs import mlp, optimize


def test_inference_mode_changes_nothing(tmp_path):
    def job():
        torch.manual_seed(0)
        model, x = nn.Sequential(mlp(32, 64, 64, 8), nn.BatchNorm1d(8)).eval(), torch.randn(64, 32)
        result = optimize(model, x, tmp_path, max_drift=0.02)  # tight, so that the search takes gradients
        nnexport.assert_within_budget(model, result.path, x, max_drift=0.1)
        torch.testing.assert_close(result.module(x), model(x))
        assert inspection.inspect(model).layers
        return result.report

    with torch.inference_mode():
        inside = job()
        assert torch.is_inference_mode_enabled()
    assert inside.ok
    assert inside.layers == job().layers  # which also replaces the first result


def test_the_reference_multiplies_in_float32_whatever_the_caller_chose():
    torch.set_float32_matmul_precision("medium")
    try:
        with ordinary_torch():
            assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
        assert torch.get_float32_matmul_precision() == "medium"
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    finally:
        torch.set_float32_matmul_precision("highest")
