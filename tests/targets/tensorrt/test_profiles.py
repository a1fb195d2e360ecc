import pytest
import torch
from torch import nn

from nnexport.errors import InputError
from nnexport.graph.original import Original
from nnexport.loading.data.samples import load_samples
from nnexport.loading.model import load_model
from nnexport.prepare import prepare
from nnexport.results.records import Settings
from nnexport.settings import make_settings
from nnexport.targets.tensorrt.profiles import make_profile
from nnexport.workspace import workspace


class Bounded(nn.Module):
    """Takes lengths from 3 to 24."""

    def __init__(self):
        super().__init__()
        self.positions, self.conv = nn.Embedding(24, 2), nn.Conv1d(2, 2, 3)

    def forward(self, x):
        return self.conv(x + self.positions(torch.arange(x.shape[2])).T)


@pytest.fixture(scope="module")
def profile():
    source = load_model(Bounded().eval())
    samples = load_samples(source, [torch.randn(2, 2, n) for n in (12, 14, 20)], ["x=batch,2,time"])
    with workspace(1, None) as scratch:
        graph = prepare(Original(source.module, samples.binding), samples, Settings(), scratch).graph
    return lambda **given: make_profile(graph, samples, given)


def test_ranges_come_from_the_data_and_stop_where_the_model_does(profile):
    assert profile() == {"batch": (1, 8, 32), "time": (3, 14, 20)}


def test_the_user_sets_one_axis_and_the_data_the_rest(profile):
    assert profile(time=(4, 8, 24)) == {"batch": (1, 8, 32), "time": (4, 8, 24)}
    assert profile(batch=(2, 64, 4096))["batch"] == (2, 64, 4096)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"time": (4, 8, 25)}, "size 25, at which the model itself fails"),
        ({"time": (2, 8, 24)}, "size 2, at which the model itself fails"),
        ({"length": (4, 8, 24)}, "The dynamic axes are: batch, time"),
    ],
)
def test_a_range_that_cannot_work_is_refused(profile, given, message):
    with pytest.raises(InputError, match=message):
        profile(**given)


def ranges(texts, target="tensorrt"):
    rest = {
        "precision": "int8",
        "max_drift": 0.1,
        "max_kl": "auto",
        "keep_float": (),
        "skip": (),
        "threads": 1,
    }
    return make_settings(target=target, shape_range=texts, **rest).shape_range


def test_the_flag_is_parsed():
    assert ranges(["batch=1:2:3", "time = 4:4:4"]) == {"batch": (1, 2, 3), "time": (4, 4, 4)}
    assert ranges("batch=1:2:3") == {"batch": (1, 2, 3)}


@pytest.mark.parametrize(
    "texts", [["b=1:2"], ["1:2:3"], ["b=0:1:2"], ["b=3:2:4"], ["b=1:2:x"], ["b=1:1:1"] * 2]
)
def test_a_malformed_flag_is_refused(texts):
    with pytest.raises(InputError, match="shape_range="):
        ranges(texts)
