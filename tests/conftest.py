import gc
import os
import shutil
from pathlib import Path

import pytest
import torch

from nnexport import optional
from nnexport.drift import baseline


def pytest_collection_finish():
    """Tracing makes much garbage, and each full collection would walk through all of torch's modules."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def caches(tmp_path_factory):
    """No test, fixture or subprocess reaches the user's cache. Models from the hub stay where they are."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(usual / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(folder := tmp_path_factory.mktemp("caches")))
        yield folder / "nnexport"


@pytest.fixture(autouse=True)
def cache_folder(caches):
    """Each test begins with an empty cache, since a test may patch what fills it."""
    shutil.rmtree(caches, ignore_errors=True)
    yield caches
    shutil.rmtree(caches, ignore_errors=True)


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
