"""The caller's torch modes neither reach the job nor are changed by it."""

import torch
from torch import nn

import nnexport
from nnexport.jobs import inspection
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
