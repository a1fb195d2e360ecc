"""Every flag and file argument of every command, with wrong values: one message, exit 2, nothing lost."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from nnexport.cli import main
from tests.jobs import optimize

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs pipes, links and permissions")

PATHS = ["", "loop", "n" * 300, "m.pt/x.npz", "pipe.npz", "locked/x.npz"]
FILES = [*PATHS, "absent.npz", "folder", "empty.npz", "cut.npz", "cut.pt", "locked.npz", "~nobody0/x.py"]
RESULTS = [*FILES, "cut-model", "cut-report", "piped-report"]
NUMBERS = ["", " ", "-1", "nan", "inf", "1e999", "9" * 5000, "two"]
COUNTS = [*NUMBERS, "0", "1.5", "9" * 15]
WORDS = ["", "[", "\udcff"]
SHAPES = [*WORDS, "input=" + "1," * 70, *(f"input=batch,{n}" for n in ("-1", "0", "9" * 15, "9" * 5000))]
OPENING = {"--code": FILES, "--args": [*WORDS, "[" * 5000, "1"], "--weights": WORDS}
BUDGET = {"--max-drift": NUMBERS, "--max-kl": NUMBERS}
RUNNING = {"--data": FILES, "--threads": COUNTS}
CHOICES = dict.fromkeys(("--target", "--precision", "--keep-float", "--skip", "--shape-range"), WORDS)
FOLDERS_OUT = [*PATHS, ".", "m.pt", "mine", "\udcff"]
# A command that works, and the wrong values for each of its words or further flags.
COMMANDS = {
    "optimize m.pt": {"m.pt": FILES, "-o": FOLDERS_OUT, "--input": SHAPES}
    | (OPENING | BUDGET | RUNNING | CHOICES),
    "inspect m.pt": {"m.pt": FILES, "--input": SHAPES} | OPENING,
    "drift m.pt result --data x.npz": {"m.pt": FILES, "-o": [*FOLDERS_OUT, "result"], "--provider": WORDS}
    | {"result": [*RESULTS, "other-report", "cut-map"]}
    | (OPENING | BUDGET | RUNNING),
    "run result --data x.npz -o y.npz": {"result": RESULTS, "--provider": WORDS}
    | {"-o": [*PATHS, "folder", "x.npz", "cut.npz", "y.txt"]}
    | RUNNING,
    "bench result": {"result": RESULTS, "--provider": WORDS, "--batch": COUNTS}
    | {"--seconds": [*NUMBERS, "0", "1e30"]}
    | RUNNING,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("wrong"))
        torch.save(nn.Linear(3, 2), "m.pt")
        np.savez("x.npz", input=np.random.default_rng(0).random((8, 3), "float32"))
        optimize("m.pt", "x.npz", folder, precision="fp32")
        for name in ("cut-model", "cut-report", "cut-map", "piped-report", "other-report", "mine"):
            shutil.copytree("result", name)
        for name in ("cut-model/model.onnx", "cut-report/report.json"):
            os.truncate(name, 100)
        model = onnx.load("result/model.onnx")
        onnx.helper.set_model_props(model, {"nnexport.layers": "{"})
        onnx.save(model, "cut-map/model.onnx")
        report = Path("other-report/report.json")
        report.write_text(report.read_text().replace('"input"', '"other"'))
        os.remove("piped-report/report.json")
        for name in ("pipe.npz", "piped-report/report.json"):
            os.mkfifo(name)
        for whole, cut in (("m.pt", "cut.pt"), ("x.npz", "cut.npz")):
            os.truncate(shutil.copy(whole, cut), 200)
        shutil.copy("m.pt", "mine/model.pt2")
        os.symlink("loop", "loop")
        os.mkdir("folder")
        Path("empty.npz").touch()
        os.mkdir("locked", 0)
        os.chmod(shutil.copy("x.npz", "locked.npz"), 0)
    yield folder
    (folder / "locked").chmod(0o700)


def refusal(words, capfd):
    with pytest.raises(SystemExit) as exit:
        main([*words, "--json"])
    out, err = capfd.readouterr()
    assert (exit.value.code, err.count("\nError: ") + err.startswith("Error: ")) == (2, 1), words
    return json.loads(out)["error"]


@pytest.mark.parametrize(("line", "word"), [(line, word) for line in COMMANDS for word in COMMANDS[line]])
def test_each_is_refused(folder, line, word, capfd, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr("nnexport.loading.model.load.could_be_hub_name", lambda _: False)
    before = sorted(os.listdir())
    for value in COMMANDS[line][word]:
        if value.startswith("locked") and not os.geteuid():  # nothing is locked to root
            continue
        words = line.split()
        words = [*words, word, value] if word[0] == "-" else [value if x == word else x for x in words]
        assert refusal(words, capfd)
    assert sorted(os.listdir()) == before


@pytest.mark.parametrize(
    "line", ["optimize mine/model.pt2 -o mine", "drift m.pt result --data x.npz -o result"]
)
def test_a_command_never_replaces_what_it_reads(folder, line, capfd, monkeypatch):
    monkeypatch.chdir(folder)
    assert "this run reads it" in refusal(line.split(), capfd)
    assert Path("mine/model.pt2").exists() and Path("result/model.onnx").exists()
