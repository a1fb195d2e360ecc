import numpy as np
import pytest

from nnexport.errors import InputError
from nnexport.results.records import Gpu, Speed
from nnexport.runtimes import bench as module
from nnexport.runtimes.bench import bench
from tests.runtimes.results import LOOKUP, make_result

TIME_MAJOR = "(float[time, batch] x) => (float[time, batch] y) { y = Neg(x) }"


@pytest.fixture
def timed_outputs(monkeypatch):
    """Every combination takes 1, 2, ..., 101 ms."""
    outputs = []

    def latencies(call, seconds):
        outputs.append(call())
        return np.arange(1, 102) / 1000

    monkeypatch.setattr(module, "latencies", latencies)
    return outputs


def test_percentiles_and_throughput_of_each_combination(tmp_path, timed_outputs):
    timings = bench(make_result(tmp_path, LOOKUP), batches=[1, 51], threads=[1, 2]).timings
    assert [(timing.threads, timing.batch) for timing in timings] == [(1, 1), (1, 51), (2, 1), (2, 51)]
    last = timings[-1]
    figures = last.p50_ms, last.p90_ms, last.p99_ms, last.samples_per_second, last.calls
    assert figures == pytest.approx((51, 91, 100, 1000, 101))
    assert timed_outputs[-1]["tokens"].shape == (51, 32)


def test_shapes_come_from_the_report(tmp_path, timed_outputs):
    speed = Speed(fp32_ms=1, result_ms=1, speedup=1, shapes={"x": [7, 1]})
    timings = bench(make_result(tmp_path, TIME_MAJOR, speed=speed)).timings
    assert [timing.shapes for timing in timings] == [{"x": [7, 1]}, {"x": [7, 8]}]


def test_data_is_cut_or_repeated_to_the_batch_size(tmp_path, timed_outputs):
    np.save(tmp_path / "x.npy", np.float32([[1, 1, 1], [2, 2, 2]]))
    benchmark = bench(make_result(tmp_path / "result"), batches=[1, 3], data=tmp_path / "x.npy")
    assert [outputs["y"][:, 0].tolist() for outputs in timed_outputs] == [[2], [2, 4, 2]]
    assert not benchmark.synthetic


def test_a_fixed_batch(tmp_path, timed_outputs):
    folder = make_result(tmp_path, "(float[4, 3] x) => (float[4, 3] y) { y = Neg(x) }")
    assert [timing.batch for timing in bench(folder).timings] == [4]
    with pytest.raises(InputError, match="no dynamic batch axis"):
        bench(folder, batches=[8])


def test_default_sizes_stay_inside_an_engines_range(tmp_path, timed_outputs):
    gpu = Gpu(profile={"batch": (2, 2, 4), "time": (1, 5, 9)})
    timings = bench(make_result(tmp_path, TIME_MAJOR, gpu=gpu)).timings
    assert [timing.shapes for timing in timings] == [{"x": [5, 2]}, {"x": [5, 4]}]
