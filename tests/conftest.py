import gc

import pytest
import torch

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
def quick_timing():
    """On tiny models, most of a run would go to timing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(baseline, "_TIMING", {"seconds": 0, "min_rounds": 1})
        yield
