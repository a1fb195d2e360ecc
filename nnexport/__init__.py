"""Turn a PyTorch model into a faster ONNX or TensorRT model, and measure each layer's drift."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from nnexport.errors import DriftWarning, InputError

if TYPE_CHECKING:
    from nnexport.jobs.pipeline import optimize
    from nnexport.jobs.remeasure import assert_within_budget
    from nnexport.pipelines import pipeline
    from nnexport.runtimes.session import load

__all__ = ["DriftWarning", "InputError", "assert_within_budget", "load", "optimize", "pipeline"]

# ONNX Runtime sends usage data unless it finds this when it starts, which is when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that `load` works without torch.
_HOMES = {"optimize": "jobs.pipeline", "assert_within_budget": "jobs.remeasure", "load": "runtimes.session"}
_HOMES["pipeline"] = "pipelines"


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"nnexport.{_HOMES[name]}"), name)
    if name in ("models", "passes"):
        return importlib.import_module(f"nnexport.{name}")
    raise AttributeError(f"module 'nnexport' has no attribute {name!r}")
