"""A bug in an optional stage costs that stage, with a warning, and never the result."""

import pytest
import torch

from nnexport.drift.baseline import Comparison
from nnexport.passes import sequence
from nnexport.results.records import Speed
from tests.jobs import AS_IF_LARGE, error, mlp, optimize, run_plain
from tests.support import mostly_slow

pytestmark = pytest.mark.usefixtures("stages_may_fail")

# The function that breaks, and the precision that the result still has.
STAGES = {
    "sensitivity": ("nnexport.precision.analysis.predict_shares", "int8"),
    "timing of int8": ("nnexport.runtimes.scratch.Stopwatch.slowdown", "int8"),
    "what holds speed back": ("nnexport.jobs.pipeline.suggestion", "int8"),
    "rolling of loops": ("nnexport.prepare.roll_loops", "int8"),
    "fusion of kernels": ("nnexport.targets.cpu._nodes_to_fuse", "int8"),
    "stock export": ("nnexport.jobs.pipeline.compare_with_stock", "int8"),
}


def broken(*_, **__):
    raise KeyError("broken")


def check(folder, stage, **options):
    model, x = mlp(64, 64, 8), torch.randn(3, 64)
    result = optimize(model, torch.randn(100, 64), folder, **options)
    (warning,) = [text for text in result.report.warnings if "KeyError" in text]
    assert result.report.ok and stage in warning
    assert error(model(x), *run_plain(result, input=x)) < 0.05
    return model, result


@pytest.mark.parametrize("stage", mostly_slow(STAGES, ["sensitivity"]))
def test_a_failing_stage_is_left_out(stage, tmp_path, monkeypatch):
    function, precision = STAGES[stage]
    monkeypatch.setattr(function, broken)
    skip = ["weigh_costs"] if "timing" in stage else AS_IF_LARGE
    assert check(tmp_path, stage, skip=skip, stock="stock" in stage)[1].report.precision == precision


def test_a_pass_that_fails_halfway_leaves_no_trace(tmp_path, monkeypatch):
    def halfway(graph):
        for node in graph.nodes(torch.ops.aten.tanh.default):
            graph.replace(node, node.args[0])
        graph.tidy()
        yield broken()

    monkeypatch.setattr(sequence, "EXACT_PASSES", (halfway, *sequence.EXACT_PASSES))
    check(tmp_path, "the pass halfway", precision="fp32")


@pytest.mark.parametrize(
    "job", ["nnexport.precision.choose.quantize", "nnexport.drift.verify.measure_layers"]
)
def test_a_bug_in_the_job_itself_is_an_error(job, tmp_path, monkeypatch):
    monkeypatch.setattr(job, broken)
    with pytest.raises(KeyError, match="This is a bug in nnexport"):
        optimize(mlp(8, 8), torch.randn(20, 8), tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_lost_stage_does_not_hide_that_the_result_is_slower(tmp_path, monkeypatch):
    slower = Speed(fp32_ms=1, result_ms=2, speedup=0.5, shapes={})
    monkeypatch.setattr(STAGES["sensitivity"][0], broken)
    monkeypatch.setattr(STAGES["stock export"][0], lambda *_, **__: Comparison(None, slower, []))
    _, result = check(tmp_path, "sensitivity", stock=True)
    assert any("slower than the stock" in text for text in result.report.warnings)
