import functools
import gc

import pytest
import torch
from onnxscript._framework_apis import torch_2_11 as exporter_api
from torch._export import utils as export_utils

from nnexport import optional
from nnexport.drift import baseline


def pytest_collection_finish():
    """Tracing makes much garbage, and each full collection would walk through all of torch's modules."""
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def no_stage_may_fail():
    """A user loses only the stage. Here its bug fails the test, unless that asks for `stages_may_fail`."""

    def fail(_warnings, _stage, error):
        raise error

    with pytest.MonkeyPatch.context() as patch:
        warn = optional._warn
        patch.setattr(optional, "_warn", fail)
        yield warn


@pytest.fixture
def stages_may_fail(no_stage_may_fail, monkeypatch):
    monkeypatch.setattr(optional, "_warn", no_stage_may_fail)


@pytest.fixture(autouse=True, scope="session")
def quick_exports():
    """On tiny models, most of a run goes to tables that torch rebuilds on every export, and to timing."""
    with pytest.MonkeyPatch.context() as patch:
        for module, name in ((exporter_api, "get_torchlib_ops"), (export_utils, "_materialize_cpp_cia_ops")):
            patch.setattr(module, name, functools.cache(getattr(module, name)))
        patch.setattr(baseline, "_TIMING", {"seconds": 0, "min_rounds": 1})
        yield
