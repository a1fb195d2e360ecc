"""A second run reuses the analysis, and the cache never changes a result."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from nnexport import models
from nnexport.cache import Cache
from nnexport.graph.original import Original
from nnexport.jobs import keys
from nnexport.precision import analysis
from nnexport.precision.mix import Mix
from tests.jobs import AS_IF_LARGE, Residual, optimize

pytestmark = pytest.mark.filterwarnings("ignore::nnexport.errors.DriftWarning")

ROUNDED, MIXES = "rounded weights", "measured mixes"
OFFSET = torch.zeros(32)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm = nn.Linear(16, 32), nn.LayerNorm(32)
        self.inner, self.last = nn.Linear(32, 32), nn.Linear(32, 5)
        self.eval()

    def forward(self, x):
        return self.last(torch.tanh(self.inner(self.norm(self.first(x))) * 1.0001 + OFFSET))


class Edited(Net):
    def forward(self, x):
        return self.last(torch.tanh(self.inner(self.norm(self.first(x))) * 1.0002 + OFFSET))


def rows():
    return torch.randn(80, 16, generator=torch.Generator().manual_seed(1))


def outcome(result):
    """The file, and all that the report says but for times."""
    report = result.report.model_dump(exclude={"seconds", "reused", "command", "speed", "warnings", "advice"})
    return (result.path / "model.onnx").read_bytes(), report


@pytest.fixture
def run(tmp_path):
    def run(model=None, data=None, **options):
        (folder := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        options.setdefault("no_cache", False)
        return optimize(model or Net(), rows() if data is None else data, folder, **options)

    return run


@pytest.mark.parametrize(
    "options",
    [
        {"max_drift": 0.02, "max_kl": 1e-4},
        {"keep_float": "inner"},
        {"task": "classify"},
        {"min_runtime": "1.20"},
        pytest.param({"max_drift": 0.5}, marks=pytest.mark.slow),
        pytest.param({"task": "classify", "max_loss": 20}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_other_options_find_the_analysis_and_give_what_they_would_without_it(run, options, monkeypatch):
    assert run().report.reused == []
    alone = run(no_cache=True, **options)
    monkeypatch.setattr(analysis, "round_weights", None)
    again = run(**options)
    assert ROUNDED in again.report.reused and alone.report.reused == []
    assert outcome(again) == outcome(alone)


def test_another_budget_measures_no_mix_again_that_was_measured(run, monkeypatch):
    run(max_drift=0.4)
    monkeypatch.setattr(Mix, "lowered", None)
    monkeypatch.setattr(analysis, "predict_shares", None)
    report = run(max_drift=0.3, max_kl="auto").report
    assert report.precision == "int8" and report.reused == [ROUNDED, "sensitivities", MIXES]


def test_the_file_is_the_same_with_the_cache_without_it_and_with_damaged_entries(run, cache_folder):
    model, data = Residual().eval(), torch.randn(40, 3, 24, 24)

    def build(**options):
        return run(model, data, stock=True, task="classify", max_drift=0.3, **options)

    without = build(no_cache=True)
    assert not cache_folder.exists()
    assert b"QLinearConv" in outcome(without)[0]
    first, second = build(), build()
    assert {ROUNDED, MIXES, "stock export"} <= set(second.report.reused)
    entries = sorted(cache_folder.iterdir())
    for file in entries:
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    damaged = build()
    assert damaged.report.reused == []
    assert all(outcome(x) == outcome(without) for x in (first, second, damaged))
    assert not {x.name for x in entries} & {x.name for x in second.path.rglob("*")}

    kept = build(keep_float=["block.conv1", "pool"])  # the damaged entries have been replaced
    assert ROUNDED in kept.report.reused and kept.report.ok
    precisions = {layer.name: layer.precision for layer in kept.report.layers}
    assert (precisions["block.conv1"], precisions["block.conv2"]) == ("fp32", "int8")


def changed_weight(_):
    model = Net()
    with torch.no_grad():
        model.last.weight[0, 0] += 1e-4
    return {"model": model}


def changed_sample(_):
    data = rows()
    data[-1, -1] += 1e-4
    return {"data": data}


def changed_line(_):
    return {"model": Edited()}


def changed_global(monkeypatch):
    monkeypatch.setitem(globals(), "OFFSET", torch.full((32,), 1e-4))
    return {}


def changed_source(monkeypatch):
    monkeypatch.setattr(keys, "_SOURCE", "edited")
    return {}


def changed_library(monkeypatch):
    machine = keys.describe_machine()
    machine.versions["onnxruntime"] += ".1"
    monkeypatch.setattr(keys, "describe_machine", lambda: machine)
    return {}


def changed_option(_):
    return {"skip": [*AS_IF_LARGE, "merge_linears"]}


def test_whatever_shapes_the_analysis_is_in_the_key(run):
    run()
    changes = (changed_weight, changed_sample, changed_line, changed_global)
    for change in (*changes, changed_source, changed_library, changed_option):
        with pytest.MonkeyPatch.context() as patch:
            assert run(**change(patch)).report.reused == [], change.__name__
    assert ROUNDED in run().report.reused


def test_wrong_entries_cannot_make_a_wrong_ok(run, monkeypatch):
    """The kept weights are spoiled, while the kept figures say that they fit."""
    assert run(max_drift=0.4).report.precision == "int8"
    read = Cache.read

    def spoiled(cache):
        if (value := read(cache)) and cache.stage == ROUNDED:
            for weight in (x for forms in value["weights"].values() for x in forms.values()):
                weight["scale"] = -weight["scale"]
        return value

    monkeypatch.setattr(Cache, "read", spoiled)
    report = run(max_drift=0.4).report
    assert MIXES in report.reused and report.precision == "fp32" and report.outputs[0].error < 1e-4


def test_the_verdict_runs_the_module_on_every_sample_that_it_judges(run, monkeypatch):
    run(max_drift=0.4)
    seen, call = set(), Original.call
    monkeypatch.setattr(Original, "call", lambda self, x: seen.update(x["x"][:, 0].tolist()) or call(self, x))
    report = run(max_drift=0.4).report
    assert report.data.held_out <= len(seen) < report.data.held_out + report.data.search


def test_an_interrupted_run_keeps_the_stages_that_it_finished(run):
    def interrupt(stage):
        if stage.startswith("Searching"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(progress=interrupt)
    assert run().report.reused == [ROUNDED]


def test_a_decoder_is_the_same_from_the_cache(run):
    model, data = models.TransformerLM(32, 64, 2, 1).eval(), torch.randint(32, (24, 12))
    first, second = (run(model, data, generate=True, max_drift=0.5) for _ in range(2))
    assert first.report.precision == "int8" and MIXES in second.report.reused
    assert outcome(first)[0] == outcome(second)[0]


@pytest.mark.slow
def test_two_commands_at_once_and_then_one_on_copies_of_the_files(tmp_path, cache_folder):
    torch.save(nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 5)).eval(), tmp_path / "model.pt")
    np.save(tmp_path / "rows.npy", rows().numpy())

    def start(folder, out, *flags):
        skips = [word for name in AS_IF_LARGE for word in ("--skip", name)]
        words = [folder / "model.pt", "--data", folder / "rows.npy", "-o", tmp_path / out, "--threads", "1"]
        command = [sys.executable, "-m", "nnexport", "optimize", *words, *skips, *flags]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[1])

    for process in [start(tmp_path, "a", "--json"), start(tmp_path, "b", "--json")]:
        assert json.loads(process.communicate()[0])["precision"] == "int8"
    assert {file.suffix for file in cache_folder.iterdir()} == {".zip"}
    (elsewhere := tmp_path / "elsewhere").mkdir()
    for name in ("model.pt", "rows.npy"):
        shutil.copy(tmp_path / name, elsewhere)
    assert "Cache   reused work from an earlier run" in start(elsewhere, "c").communicate()[0]
    assert len({(tmp_path / out / "model.onnx").read_bytes() for out in "abc"}) == 1
