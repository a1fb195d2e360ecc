"""`nnexport bench A B C` gives all models the same inputs, and says where their rows are not alike."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import transformers
from rich.console import Console

from nnexport.errors import InputError
from nnexport.report.comparison import print_comparison
from nnexport.results.records import Agreement, Data, Gpu, Origin, Output, Settings
from nnexport.runtimes import side_by_side
from nnexport.runtimes.cold_start import ColdStart, cold_start
from nnexport.runtimes.entrants import Entrant, open_entrant
from tests.hub_models import bert
from tests.runtimes.results import DOUBLE, LOOKUP, make_result, onnx_model

STORED = Path(__file__).parents[1] / "stored"
ORIGIN = Origin(weights_sha256="w", samples_sha256="s")
TEXT = "(int64[n, t] input_ids) => (int64[n, t] y) { y = Neg(input_ids) }"


@pytest.fixture(autouse=True)
def fed(tmp_path, monkeypatch):
    """For each model, the inputs of its latest timing. No process is started."""
    monkeypatch.chdir(tmp_path)
    batches, timed = {}, Entrant.timed
    monkeypatch.setattr(Entrant, "timed", lambda x, batch: batches.update({str(x): batch}) or timed(x, batch))
    monkeypatch.setattr(side_by_side, "cold_start", lambda *_, **__: ColdStart(250, 10**8))
    return batches


def file(name, graph):
    onnx.save(onnx_model(graph), name)
    return Path(name)


def folder(name, graph=DOUBLE, **changes):
    return make_result(Path(name), graph, **{"origin": ORIGIN} | changes)


def compare(*paths, **options):
    benchmark = side_by_side.compare(paths, **{"threads": [1], "seconds": 0.001, "batches": [2]} | options)
    benchmark.warnings = [text for text in benchmark.warnings if "busy" not in text]
    return benchmark


def printed(benchmark, width=80):
    console = Console(width=width)
    with console.capture() as capture:
        print_comparison(console, benchmark)
    return capture.get()


def output(name, error, **fields):
    return Output(name=name, error=error, max_abs=1, cosine=1, **fields)


def agreement(task, metric, value):
    return Agreement(task=task, metric=metric, value=value, low=0, high=1, samples=64)


def test_like_results_get_a_row_for_each_combination_and_no_warning():
    a = folder("a", outputs=[output("y", 0.02)], agreement=agreement("classify", "same_label", 0.975))
    benchmark = compare(a, folder("b"), file("c.onnx", DOUBLE), batches=[1, 3], threads=[1, 2])
    assert not benchmark.warnings and not benchmark.notes
    for row in benchmark.models:
        assert [(x.threads, x.batch) for x in row.timings] == [(1, 1), (1, 3), (2, 1), (2, 3)]
        assert row.size_bytes == Path("c.onnx").stat().st_size
    assert (benchmark.model, benchmark.timings) == ("a", benchmark.models[0].timings)
    lines = printed(benchmark, 120).splitlines()
    first, _, plain = (line.split() for line in lines[4:7])
    assert first[:3] + first[-6:] == ["a", "1", "1", "100", "MB", "250", "ms", "0.02", "97.5%"]
    assert plain[0] == "c.onnx" and plain[-2:] == ["-", "-"] and "differs from a by 0." in lines[-1]


def test_each_model_is_timed_on_its_own_calls(monkeypatch):
    """The clock moves only in a call: by 1 ms for `a`, and by 4 ms for `b`."""
    now = [0.0]

    def timed(entrant, _batch):
        return lambda: now.append(now[-1] + {"a": 0.001, "b": 0.004}[str(entrant)])

    monkeypatch.setattr(Entrant, "timed", timed)
    monkeypatch.setattr("nnexport.runtimes.timing.time.perf_counter", lambda: now[-1])
    timings = [row.timings[0] for row in compare(folder("a"), folder("b")).models]
    figures = [value for x in timings for value in (x.p50_ms, x.samples_per_second, x.speedup)]
    assert figures == pytest.approx([1, 2000, 1, 4, 500, 0.25])


def test_long_names_give_way_to_numbers_and_no_figure_is_cut():
    benchmark = compare(folder("a" * 60), folder("b" * 60))
    wide, narrow = (printed(benchmark, width).splitlines() for width in (200, 40))
    assert f"[2] {'b' * 60}" in narrow
    row = next(line for line in reversed(narrow) if line.startswith("[2]"))
    assert row.split()[1:] == wide[5].split()[1:]


def test_other_names_dtypes_and_fixed_sizes_get_the_same_values(fed):
    graph = """(int32[1, 5] tokens, bool[1, 5] valid) => (float[1] a, float[1, 5] b) {
        table = Constant<value = float[4] {10, 11, 12, 13}>()
        axes = Constant<value = int64[1] {1}>()
        b = Gather(table, tokens)
        a = ReduceSum<keepdims = 0>(b, axes)
    }"""
    benchmark = compare(
        file("theirs.onnx", graph.replace("bool", "double")), folder("ours", LOOKUP), batches=[]
    )
    assert [x.shapes for x in benchmark.timings] == [{"tokens": [1, 5], "valid": [1, 5]}]
    assert np.array_equal(fed["theirs.onnx"]["valid"], fed["ours"]["mask"])
    assert benchmark.notes == ["theirs.onnx is given ids as tokens in int32, mask as valid in float64."]
    with pytest.raises(InputError, match=r"theirs\.onnx: mask holds float32 values that bool cannot"):
        compare(file("theirs.onnx", graph), Path("ours"), batches=[])


def test_inputs_that_only_one_model_has_are_named(fed):
    more = TEXT.replace("(int64", "(int64[n, t] token_type_ids, int64[n, t] attention_mask, int64", 1)
    benchmark = compare(file("a.onnx", TEXT), file("b.onnx", more))
    assert {name: x[0, 0] for name, x in fed["b.onnx"].items() if x.shape == (2, 32)} == {
        "input_ids": 1,
        "token_type_ids": 0,
        "attention_mask": 1,
    }
    assert "also takes token_type_ids, filled with 0; attention_mask" in benchmark.notes[0]
    assert "a.onnx does not take token_type_ids" in compare(Path("b.onnx"), Path("a.onnx")).notes[0]


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ("n, 4", {}, r"b\.onnx: It takes x=n,4, but x has the shape \(2, 3\) for a"),
        ("1, 3", {}, r"b\.onnx: It takes x=1,3, but x has the shape \(2, 3\)"),
        ("9, 3", {"batches": []}, r"axis 'batch' suits all .* b\.onnx takes 9, and another takes 1 to 4"),
    ],
)
def test_models_that_take_no_common_size_are_refused(shape, options, message):
    ours = folder("a", gpu=Gpu(profile={"batch": (1, 2, 4)}))
    with pytest.raises(InputError, match=message):
        compare(ours, file("b.onnx", DOUBLE.replace("batch, 3", shape)), **options)


def test_a_plain_file_takes_arrays_or_text_by_the_tokenizer_beside_it(fed):
    np.save("x.npy", np.float32([[1, 2, 3]]))
    compare(file("a.onnx", DOUBLE.replace("batch", "?")), data=Path("x.npy"))
    assert fed["a.onnx"]["x"].tolist() == [[1, 2, 3]] * 2
    bert("export", transformers.BertModel)
    Path("texts.txt").write_text("w0 w1\n")
    compare(file("export/model.onnx", TEXT), data=Path("texts.txt"))
    assert fed["export/model.onnx"]["input_ids"][:, :4].tolist() == [[2, 5, 6, 3]] * 2


@pytest.mark.parametrize(
    ("second", "unrelated"),
    [
        ("Neg(x)", []),
        ("Add(x, x)", ["q"]),
        ("Concat<axis = 1>(x, x)", ["q"]),
        ("Log(x)", ["q"]),
    ],
)
def test_outputs_of_other_names_are_matched_one_to_one(second, unrelated):
    ours = "(float[n, 3] x) => (float[n, 3] y, float[n, 3] z) { y = Add(x, x)\nz = Neg(x) }"
    theirs = f"(float[n, 3] x) => (float[n, ?] q, float[n, 3] p) {{ p = Add(x, x)\nq = {second} }}"
    benchmark = compare(file("a.onnx", ours), file("b.onnx", theirs), batches=[8])
    row = benchmark.models[1]
    assert (row.difference > 1) == bool(unrelated) == any("(q) differ" in x for x in benchmark.warnings)
    assert [x["unrelated"] for x in json.loads(benchmark.model_dump_json())["models"]] == [[], unrelated]


def test_the_same_weights_with_other_code_are_noticed():
    (found,) = compare(folder("a"), folder("b", DOUBLE.replace("Add", "Mul")), batches=[8]).warnings
    assert "outputs of b (y) differ from a's" in found


@pytest.mark.parametrize(
    ("graph", "warning"),
    [
        (DOUBLE.replace("Add", "Sub"), "outputs of b.onnx (y) differ from a's by"),
        ("(float[n, 3] x) => (float[n, 6] y) { y = Concat<axis = 1>(x, x) }", "(y) differ from a's in shape"),
        ("(float[n, 3] x) => (float[n, 3] z, float[n, 3] w) { z = Neg(x)\nw = Add(x, x) }", "computes z, w"),
    ],
)
def test_a_file_that_computes_something_else_is_noticed(graph, warning):
    (found,) = compare(folder("a"), file("b.onnx", graph), batches=[8]).warnings
    assert warning in found


def test_zeros_at_padded_positions_are_no_difference():
    np.savez("x.npz", ids=[[1, 2, 3, 0, 0, 0]], mask=np.float32([[1, 1, 1, 0, 0, 0]]))
    unmasked = LOOKUP.replace("Mul(found, mask)", "Identity(found)\nseen = Mul(found, mask)")
    theirs = file("b.onnx", unmasked.replace("(tokens, axes)", "(seen, axes)"))
    for zeroed in (True, False):
        ours = folder("a", LOOKUP, settings=Settings(zero_padding=zeroed))
        assert (compare(ours, theirs, data=Path("x.npz")).models[1].difference == 0) == zeroed


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"origin": Origin(weights_sha256="other", samples_sha256="s")}, "b was made from other weights"),
        ({"origin": Origin(weights_sha256="w", samples_sha256="other")}, "are from different samples"),
        ({"origin": None}, "may be from different samples"),
        ({"agreement": agreement("embed", "neighbours", 0.9)}, "Agreement is in different measures"),
        ({"ok": False, "problems": ["It drifts."]}, "b failed its checks. It drifts."),
        ({"synthetic": True}, "drift of b is from synthetic samples"),
        ({"float_branch": 0.0}, "slower float branch of b"),
    ],
)
def test_figures_that_are_not_alike_are_pointed_out(changes, warning):
    if changes.keys() <= Data.model_fields.keys():
        counts = dict.fromkeys(("total", "calibration", "search", "held_out", "layers"), 8)
        changes = {"data": Data(**{"synthetic": False} | counts | changes)}
    first = folder("a", agreement=agreement("classify", "same_label", 1))
    benchmark = compare(first, folder("b", **changes))
    assert len(benchmark.warnings) == 1 and warning in benchmark.warnings[0]
    assert ("90.0% embed" in printed(benchmark)) == ("agreement" in changes)


def test_a_file_that_was_replaced_does_not_keep_its_drift_in_silence():
    first, second = folder("a"), folder("b")
    file("b/model.onnx", DOUBLE.replace("Add", "Sum"))
    assert compare(first, second).warnings == ["b: model.onnx has changed since its drift was measured."]


def test_drift_is_that_of_the_outputs_which_all_results_have():
    both = folder("a", outputs=[output("y", 0.01), output("hidden", 0.09), output("ids", 0.5, mismatch=0.1)])
    assert [row.drift for row in compare(both, folder("b", outputs=[output("y", 0.02)])).models] == [
        0.01,
        0.02,
    ]
    assert compare(both, file("c.onnx", DOUBLE)).models[0].drift == 0.09


def test_stored_results_of_every_target_are_compared():
    rows = compare(*(STORED / name / "result" for name in ("format1_labels", "format1_openvino"))).models
    assert [row.provider for row in rows] == ["cpu", "OpenVINO"]
    assert rows[0].agreement_measure == "classify: same_label" and all(0 < x.drift < 0.1 for x in rows)
    benchmark = compare(*(STORED / name / "result" for name in ("format1_no_labels", "format1_tensorrt")))
    assert (
        benchmark.models[1].provider == "cpu" and "runs in ONNX Runtime on the CPU" in benchmark.warnings[-1]
    )


def test_decoders_are_compared_step_by_step_and_only_with_each_other(fed):
    decoders = [STORED / name / "result" for name in ("format1_generate", "format1_generate_answers")]
    benchmark = compare(*decoders)
    first, second = (fed[str(path)]["input_ids"] for path in decoders)
    assert first.shape == (2, 31) and np.array_equal(first, second)  # their context is 32
    assert all(row.timings[0].first_token_ms for row in benchmark.models) and "tokens" in printed(benchmark)
    with pytest.raises(InputError, match="other results of generate=True"):
        compare(decoders[0], decoders[0] / "model.onnx")
    with pytest.raises(InputError, match="Leave out `data=`"):
        compare(*decoders, data=Path("texts.txt"))


def test_a_file_that_cannot_be_used_is_named():
    Path("cut.onnx").write_bytes(b"\x08")
    file("text.onnx", "(string[n] x) => (string[n] y) { y = Identity(x) }")
    for name, message in {"cut": "cannot load", "absent": "no regular file", "text": "only arrays"}.items():
        with pytest.raises(InputError, match=message) as error:
            compare(folder("a"), Path(f"{name}.onnx"))
        assert f"{name}.onnx" in str(error.value)


def test_size_and_memory_follow_the_model_and_not_the_process_that_asks():
    model = onnx_model("(int64[n] ids) => (float[n, 1000] y) { y = Gather(table, ids) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((16000, 1000), "float32"), "table"))
    onnx.save(model, "large.onnx", save_as_external_data=True, location="w" * 200)
    size = open_entrant(Path("large.onnx"), threads=1, provider=None).size()
    assert size == 64_000_000 + Path("large.onnx").stat().st_size
    batches = ({"ids": np.zeros(count, "int64")} for count in (1, 16000))
    few, many = (cold_start(Path("large.onnx"), x, threads=1, provider=None) for x in batches)
    assert many.peak_memory_bytes > few.peak_memory_bytes + 60e6 and few.first_answer_ms > 0
    with pytest.raises(InputError, match=r"fresh process failed: .*out of data bounds"):
        cold_start(Path("large.onnx"), {"ids": np.array([16000])}, threads=1, provider=None)


def test_the_command_works_in_an_install_for_serving():
    Path("absent").mkdir()
    for name in ("torch", "onnx", "onnx_ir", "onnxscript", "scipy", "sklearn", "sympy"):
        Path(f"absent/{name}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(["absent", str(STORED.parents[1])])}
    words = [folder("a"), file("b.onnx", DOUBLE), "--batch", "1", "--threads", "1", "--seconds", "0.01"]
    command = [sys.executable, "-m", "nnexport", "bench", *words, "--json"]
    record = json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)
    assert [row["model"] for row in record["models"]] == ["a", "b.onnx"]
    assert all(row["timings"][0]["peak_memory_bytes"] > 10e6 for row in record["models"])
