"""--shape-range: the file is checked up to MAX, refuses other sizes, and is timed at OPT."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import nnexport
from nnexport.runtimes.inference import batches_to_run
from nnexport.runtimes.openvino import openvino_obstacle
from tests.jobs import error, optimize, run_plain
from tests.support import mostly_slow

OPTIONS = {"input": "input=batch,4,time", "shape_range": ["batch=2:3:5", "time=8:24:40"]}


@pytest.fixture(scope="module", params=mostly_slow(["cpu", "openvino", "tensorrt"], ["cpu"]))
def ranged(request, tmp_path_factory):
    if request.param == "openvino" and (obstacle := openvino_obstacle()):
        pytest.skip(obstacle)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(4, 16, 3), nn.ReLU(), nn.Conv1d(16, 4, 3))
    data = [torch.randn(8, 4, length) for length in (*[16, 20] * 6, 50)]
    folder = tmp_path_factory.mktemp("ranged")
    return model, optimize(model, data, folder, stock=True, target=request.param, **OPTIONS)


def test_it_is_checked_at_the_ends_and_timed_at_the_usual_size(ranged):
    report = ranged[1].report
    assert report.ok and report.precision == "int8"
    assert {"batch of size 5", "time of size 8", "time of size 40"} <= {check.name for check in report.checks}
    assert report.size_conditions == ["batch >= 2", "batch <= 5", "time >= 8", "time <= 40"]
    assert [text for text in report.warnings if text.startswith("Left out 8 of 104 samples")]
    assert report.simulated or report.speed.shapes == {"input": [3, 4, 24]}


def test_the_file_takes_the_range_and_nothing_else(ranged):
    model, result = ranged
    for x in (torch.randn(2, 4, 8), torch.randn(5, 4, 40)):
        assert error(model(x), run_plain(result, input=x)[0]) < 0.05
    session = nnexport.load(result.path, provider="cpu")
    for shape in ((1, 4, 16), (6, 4, 16), (3, 4, 7), (3, 4, 41)):
        with pytest.raises(nnexport.InputError, match=r"only for batch >= 2 .* `shape_range=`"):
            session(np.zeros(shape, np.float32))


def test_drift_predict_and_run_keep_to_the_range(ranged, tmp_path):
    (model, result), x = ranged, torch.randn(13, 4, 30)
    assert nnexport.assert_within_budget(model, result.path, x, threads=1).ok
    session = nnexport.load(result.path, provider="cpu")
    answers = session.predict([{"input": row} for row in x[:11].numpy()])
    assert error(model(x[:11]), np.stack([answer["output"] for answer in answers])) < 0.05
    np.save(tmp_path / "x.npy", x.numpy())
    assert [len(batch["input"]) for batch in batches_to_run(session, tmp_path / "x.npy", None)] == [5, 5, 3]


def test_lengths_are_cut_with_the_timed_sample(tmp_path):
    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(4, 8, batch_first=True)

        def forward(self, x, lengths):
            return self.rnn(pack_padded_sequence(x, lengths, True, False))[1][0]

    data = {"x": torch.randn(16, 12, 4), "lengths": torch.randint(8, 13, (16,))}
    options = {"shape_range": ["x_1=2:6:20", "batch=1:1:1"], "precision": "fp32"}
    report = optimize(Packed(), data, tmp_path, stock=True, **options).report
    assert report.ok and report.speed.shapes["x"] == [1, 6, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape_range": "time=30:30:40"}, "No sample fits `shape_range=`"),
        ({"shape_range": "time=1:20:40"}, "size 1, at which the model itself fails"),
        ({"shape_range": "width=1:2:3"}, "The dynamic axes are: batch, time"),
        ({"shape_range": "time=3:20:40", "generate": True}, "Leave out `shape_range=`"),
    ],
)
def test_a_range_that_cannot_work_is_refused(options, message, tmp_path):
    with pytest.raises(nnexport.InputError, match=message):
        optimize(nn.Conv1d(4, 4, 3), torch.randn(8, 4, 20), tmp_path, input=OPTIONS["input"], **options)
