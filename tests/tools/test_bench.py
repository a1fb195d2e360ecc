import sys

import numpy as np
import pytest

from tools import bench_tables, measure, tasks


def result(metric, reference, **recipes):
    """Each recipe is given as (seconds a call, task metric)."""
    return {
        "reference": {"metric": metric, "task": reference, "samples": 10},
        "recipes": {name: {"task": task, "bytes": 100} for name, (_, task) in recipes.items()},
        "rounds": {1: {name: [seconds] * 3 for name, (seconds, _) in recipes.items()}},
    }


def test_the_peer_is_the_fastest_that_keeps_accuracy():
    found = result("accuracy", 90, stock=(8, 90), good=(4, 88.5), broken=(1, 87.5), nnexport=(2, 90))
    found |= bench_tables.peers(found)
    assert (found["peer"], found["fastest"]) == ("good", "broken")
    assert "Peer: good. At batch 1, nnexport runs at 2.00x" in bench_tables.markdown("model", found)


def test_a_higher_perplexity_is_worse():
    found = result("perplexity", 50, stock=(8, 50), broken=(1, 51.5))
    assert bench_tables.peers(found) == {"peer": "stock", "fastest": "broken", "ort": None}


def test_onnx_runtime_s_fastest_recipe_is_a_rival_of_each_of_ours():
    recipes = {"ort-a": (4, 90), "ort-b": (2, 80), "nncf": (1, 90), "nnexport-task": (1, 90)}
    found = result("accuracy", 90, stock=(8, 90), **recipes)
    found |= bench_tables.peers(found)
    assert "recipe: ort-b. At batch 1, nnexport-task runs at 2.00x" in bench_tables.markdown("model", found)


def test_perplexity_is_the_geometric_mean_over_batches():
    metric, scores = tasks.Perplexity(), np.log([[[0.5, 0.125, 0.375]]]) + 7
    for label in (0, 1):
        metric.add({}, scores, np.array([[label]]))
    assert metric.value() == pytest.approx(4)


def test_an_embedding_does_not_vote_for_itself():
    metric, points = tasks.CentroidAccuracy(), np.array([[1, 0], [1, 0.1], [1, 0.2], [-1, 0], [0.5, 1]])
    metric.add({"attention_mask": np.ones((5, 1))}, points[:, None], np.array([0, 0, 0, 1, 1]))
    assert metric.value() == 80


def test_a_command_s_status_and_output_are_kept(tmp_path):
    cost = measure.run([sys.executable, "-c", "print('hello'); raise SystemExit(3)"], tmp_path / "log")
    assert cost["status"] == 3
    assert (tmp_path / "log").read_text() == "hello\n"
