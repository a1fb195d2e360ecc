"""The command line itself. The commands that need torch are given stand-ins for the pipeline."""

import json
import logging
import os
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from nnexport import jobs
from nnexport.cli import main
from nnexport.errors import DriftWarning, InputError
from nnexport.results.records import Input, Report
from tests.report.samples import make_report
from tests.runtimes.results import make_result


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_result(tmp_path / "result")
    np.savez("data.npz", x=np.arange(210.0).reshape(70, 3))

    def cli(line, *more):
        with pytest.raises(SystemExit) as exit:
            main([*line.split(), *more])
        return (exit.value.code, *capfd.readouterr())

    return cli


@pytest.fixture
def stand_in(monkeypatch):
    """Replaces one function with a noisy one, and returns the arguments that it then receives."""

    def stand_in(module, function, outcome):
        received = {}

        def noisy(*positional, progress, **named):
            received.update(named, positional=positional)
            progress("Working [hard]")
            print("the user's print")
            os.write(1, b"a C library's print\n")
            warnings.warn("noise", DriftWarning, stacklevel=1)
            logging.getLogger("library").error("noise")
            if isinstance(outcome, BaseException):
                raise outcome
            return outcome

        monkeypatch.setattr(jobs, module, SimpleNamespace(**{function: noisy}), raising=False)
        return received

    return stand_in


def result(**changes):
    return SimpleNamespace(report=make_report(**changes), path=Path("out"))


def test_optimize_passes_on_every_flag(cli, stand_in):
    received = stand_in("pipeline", "optimize", result())
    status, out, _ = cli(
        'optimize m.pt -o out --data d --input a=1 --input b=2 --code c.py:Net --args {"n":1} --trust-pickle '
        "--weights ema --target tensorrt --precision fp16 --max-drift 0.3 --max-kl 0.5 --keep-float fc* "
        "--skip quantize --threads 3 --shape-range batch=1:2:3 --preprocess p.py:f --max-loss 1 --metric f1 "
        "--output y --min-runtime 1.20 --prune --zero-padding --generate --columns a,b --label c --state h=g "
        "--task y=rank --no-cache"
    )
    assert (status, out.split()[0]) == (0, "OK")
    assert received == {
        "positional": ("m.pt",),
        "out": Path("out"),
        "data": Path("d"),
        "input": ("a=1", "b=2"),
        "code": "c.py:Net",
        "args": {"n": 1},
        "trust_pickle": True,
        "weights": "ema",
        "target": "tensorrt",
        "precision": "fp16",
        "max_drift": 0.3,
        "max_kl": 0.5,
        "keep_float": ("fc*",),
        "skip": ("quantize",),
        "threads": 3,
        "shape_range": ("batch=1:2:3",),
        "preprocess": "p.py:f",
        "max_loss": 1.0,
        "metric": "f1",
        "output": ("y",),
        "min_runtime": "1.20",
        "prune": True,
        "generate": True,
        "zero_padding": True,
        "no_cache": True,
        "columns": "a,b",
        "label": "c",
        "state": ("h=g",),
        "task": ["y=rank"],
    }


def test_over_budget_is_exit_1_and_json_is_alone_on_stdout(cli, stand_in, recwarn, monkeypatch):
    monkeypatch.setattr(logging.getLogger("library"), "handlers", [logging.StreamHandler()])
    received = stand_in("pipeline", "optimize", result(ok=False))
    status, out, err = cli("optimize m.pt --json")
    assert status == 1
    assert Report.model_validate_json(out) == make_report(ok=False)
    assert "Working [hard]" in err
    assert "noise" not in err and not recwarn.list
    defaults = [received[name] for name in ("target", "precision", "max_drift", "max_kl", "out")]
    assert defaults == ["cpu", "int8", 0.1, "auto", None]


def test_drift_keeps_the_stored_budget_unless_told(cli, stand_in):
    received = stand_in("remeasure", "drift", make_report(ok=False))
    status, out, _ = cli("drift m.pt result --data d")
    assert (status, out.split()[0], received["max_drift"], received["max_kl"]) == (1, "FAILED", None, None)
    assert "report.html" not in out
    assert "report.html" in cli("drift m.pt result --data d --max-kl off -o again")[1]
    assert received["max_kl"] == "off"


def test_an_input_error_is_one_message(cli, stand_in):
    stand_in("pipeline", "optimize", InputError("No [/such] file."))
    status, out, err = cli("optimize m.pt")
    assert (status, out, err.splitlines()[-1]) == (2, "", "Error: No [/such] file.")


def test_ctrl_c_is_exit_130(cli, stand_in):
    stand_in("pipeline", "optimize", KeyboardInterrupt())
    assert cli("optimize m.pt")[:2] == (130, "")


def test_a_bug_keeps_its_traceback_and_still_prints_json(cli, stand_in, capfd):
    stand_in("pipeline", "optimize", KeyError("oops"))
    with pytest.raises(KeyError, match="This is a bug in nnexport") as raised:
        cli("optimize m.pt --json")
    (note,) = raised.value.__notes__
    assert json.loads(capfd.readouterr().out) == {"error": f"Internal error: KeyError: 'oops'\n{note}"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("optimize", "Missing argument"),
        ("optimize m.pt --precison int8", "--precision"),
        ("optimize m.pt --target gpu", "tensorrt"),
        ("optimize m.pt --args {n:1}", "not JSON"),
        ("optimize m.pt --args [1]", "JSON object"),
        ("optimize m.pt --max-kl none", "auto or off"),
        ("optimize m.pt --max-drift nan", "--max-drift takes a number"),
        ("optimize m.pt --threads 0", "--threads"),
        ("run absent --data data.npz -o out.npz", "Cannot read absent"),
        ("run result/model.onnx --data data.npz -o out.npz", "not a result folder"),
        ("run result --data absent.npz -o out.npz", "absent.npz"),
        ("run result --data data.npz -o ./data.npz", "would change the data"),
        ("bench result --batch 0", "--batch"),
        ("bench result --seconds inf", "--seconds"),
    ],
)
def test_mistakes_are_exit_2_in_text_and_in_json(cli, line, message):
    status, out, err = cli(line, "--json")
    assert status == 2
    assert message in json.loads(out)["error"]
    assert err == f"Error: {json.loads(out)['error']}\n"


def test_run(cli):
    assert cli("run result --data data.npz -o out.npz") == (0, "Wrote out.npz: y (70, 3)\n", "")
    assert np.array_equal(np.load("out.npz")["y"], 2 * np.load("data.npz")["x"])


def test_run_replaces_only_its_own_outputs(cli):
    Path("out.npz").touch()
    assert [cli("run result --data data.npz -o out.npz")[0] for _ in range(2)] == [0, 0]
    np.savez("released.npz", **np.load("out.npz"))  # without the mark
    assert cli("run result --data data.npz -o released.npz")[0] == 0
    np.savez("labels.npz", y=np.ones(3))  # named like the model's output
    os.symlink("result/model.onnx", "link.npz")
    os.link("data.npz", "alias.npz")
    for name, cause in (("labels.npz", "not marked"), ("link.npz", "reads it"), ("alias.npz", "reads it")):
        before = Path(name).read_bytes()
        status, _, err = cli(f"run result --data data.npz -o {name}")
        assert (status, Path(name).read_bytes()) == (2, before) and cause in err


@pytest.mark.parametrize(("given", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_usage_data_is_switched_off_before_onnx_runtime_starts(given, expected):
    environment = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"} | given
    script = "import os,sys,nnexport; print(os.getenv('ORT_DISABLE_TELEMETRY'), 'onnxruntime' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.split() == [expected, "False"]


def test_a_bug_names_its_stage(cli, monkeypatch):
    monkeypatch.setattr("nnexport.runtimes.inference.run_to_file", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError, match='a bug in nnexport, in the stage "Running the samples"'):
        cli("run result --data data.npz -o out.npz")


def test_run_says_when_the_result_had_failed(cli):
    make_result(Path("result"), ok=False, problems=["It drifts."])
    status, out, err = cli("run result --data data.npz -o out.npz --json")
    assert (status, err) == (0, "Warning: result failed its checks. It drifts.\n")
    assert json.loads(out)["arrays"] == [{"name": "y", "shape": [70, 3], "dtype": "float32"}]


def test_bench(cli):
    line = "bench result --batch 2 --batch 5 --threads 1 --seconds 0.01"
    assert [row.split()[:2] for row in cli(line)[1].splitlines()[3:5]] == [["2", "1"], ["5", "1"]]
    timings = json.loads(cli(line, "--json")[1])["timings"]
    assert [timing["shapes"] for timing in timings] == [{"x": [2, 3]}, {"x": [5, 3]}]


@pytest.mark.parametrize(
    "line", ["--help", "--version", "run result --data data.npz -o out.npz", "bench result --seconds 0.01"]
)
def test_serving_imports_nothing_that_its_install_leaves_out(cli, line):
    command = [sys.executable, "-X", "importtime", "-m", "nnexport", *line.split()]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in process.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "onnx", "onnx_ir", "onnxscript", "scipy", "sklearn", "sympy"}


def test_run_refuses_nan_and_warns_of_values_far_beyond_the_samples(cli):
    np.savez("nan.npz", x=np.array([[0, np.nan, 1]]))
    status, _, err = cli("run result --data nan.npz -o out.npz")
    assert status == 2 and "x in nan.npz holds NaN" in err and not Path("out.npz").exists()
    for largest, warned in ((2.6, True), (209, False)):
        make_result(
            Path("result"), inputs=[Input(name="x", shape=["batch", 3], dtype="float32", largest=largest)]
        )
        status, _, err = cli("run result --data data.npz -o out.npz")
        assert status == 0 and ("well outside the scale" in err) == warned
