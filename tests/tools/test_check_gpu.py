import pytest
from torch import nn

from nnexport.runtimes import tensorrt as nvidia
from tools import check_gpu


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    monkeypatch.setitem(check_gpu.MODELS, "tiny", (lambda: nn.Sequential(nn.Linear(8, 8), nn.Tanh()), (8,)))


def test_a_machine_without_a_runtime_proves_nothing(tmp_path, capsys):
    absent = [backend._replace(obstacle="absent") for backend in check_gpu.backends(rehearse=False)]
    assert check_gpu.run(["tiny"], absent, tmp_path) == 2
    assert capsys.readouterr().out.count("Skipped") == 5


@pytest.mark.slow
def test_a_runtime_that_is_off_or_crashes_fails_and_the_others_go_on(tmp_path, capsys):
    def off(subject, result):
        ours, peer = sound[0].open(subject, result)
        return lambda batch: {"y": 1.01 * ours(batch)["y"]}, peer

    sound = list(check_gpu.backends(rehearse=True))
    assert (
        check_gpu.run(["tiny"], [sound[0]._replace(open=off), sound[0]._replace(open=None), *sound], tmp_path)
        == 1
    )
    verdicts = [line.split(" | ")[-1] for line in capsys.readouterr().out.splitlines()[2:]]
    assert "promised less" in verdicts[0] and "FAILED" in verdicts[1] and verdicts[2:] == ["agrees |"] * 3


@pytest.mark.slow
@pytest.mark.skipif(not nvidia.library(nvidia.RTX), reason="needs tensorrt-rtx")
@pytest.mark.parametrize("name", ["cnn", "transformer", "lstm"])
def test_the_peers_engine_builds(name, tmp_path):
    assert (
        len(check_gpu.stock_engine(nvidia.library(nvidia.RTX), check_gpu.Subject(name, tmp_path).stock)) > 1e5
    )
